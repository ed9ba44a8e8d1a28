"""Talk to a model. Each line of standard input is a turn; an empty line starts a new conversation."""

import sys
from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from libs.data import RecordError
from libs.errors import UserError
from libs.finetuning import ModelSource
from libs.kernels import Kernels
from libs.models import generate
from libs.parallel import Mesh
from libs.training import ComputeType, Flags, choose_dtype, main


class TalkFlags(Flags):
    checkpoint: str
    """A run's folder, one of its checkpoints, an adapter, or any model's folder or Hub name."""
    prompt: str | None = None
    """Answer this, and exit."""
    system: str | None = None
    """A system prompt; by default the template's own, if it has one."""
    max_new_tokens: PositiveInt = 256
    """The longest answer."""
    temperature: NonNegativeFloat = 0.0
    """0 takes the likeliest token."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that make up this much probability."""
    seed: NonNegativeInt = 0
    """Decides the samples."""
    base_model: str | None = None
    """Where a checkpoint's or an adapter's base model is, if it has moved."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    dtype: ComputeType = "auto"
    """The compute type."""

    def unused(self) -> dict[str, str]:
        return {} if self.temperature else dict.fromkeys(["top_p", "seed"], "add a --temperature above 0")


def chat(flags: TalkFlags) -> None:
    from transformers import TextStreamer

    mesh = Mesh.from_env(flags.device)
    source = ModelSource.open(flags.checkpoint, flags.base_model, flags.trust_remote_code)
    tokenizer, template = source.tokenizer, source.template
    dtype = choose_dtype(flags.dtype, mesh.device)
    model = source.load(Kernels("auto", mesh.device), dtype, source.settings.seq_len)
    generator = torch.Generator().manual_seed(flags.seed)

    opening = [{"role": "system", "content": flags.system}] if flags.system else []
    messages = list(opening)
    for turn in _turns() if flags.prompt is None else [flags.prompt]:
        if not turn.strip():
            messages = list(opening)
            continue
        messages.append({"role": "user", "content": turn})
        try:
            prompt = tokenizer.encode(template.render(messages, prompt=True), add_special_tokens=False)
        except RecordError as error:
            raise UserError(f"This conversation cannot be rendered: {error}.") from None
        answer, streamer = [], TextStreamer(tokenizer, skip_special_tokens=True)
        for token in generate(
            model,
            prompt,
            mesh,
            stop_ids={template.stop_token_id, tokenizer.eos_token_id},
            max_new_tokens=flags.max_new_tokens,
            temperature=flags.temperature,
            top_p=flags.top_p,
            vocab_size=len(tokenizer),
            generator=generator,
        ):
            answer.append(token)
            streamer.put(torch.tensor([token]))
        streamer.end()
        messages.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True).strip()})


def _turns() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield line.rstrip("\r\n")


if __name__ == "__main__":
    main(chat, TalkFlags)

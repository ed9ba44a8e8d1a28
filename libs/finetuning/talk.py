"""Talk to a model in the terminal.

Type a message and press Enter. An empty line starts a new conversation, and Ctrl-D exits. With --prompt, the model
answers that one message. Answers go to standard output, and everything else to standard error.
"""

import logging
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from libs.data import ChatTemplate, RecordError
from libs.errors import UserError, printable
from libs.finetuning.other_runs import is_expert_adapter, open_expert_adapter
from libs.finetuning.positions import max_positions
from libs.finetuning.source import ModelSource
from libs.generation import generate
from libs.models import CausalLM, MoeLM
from libs.parallel import Mesh
from libs.training import ComputeFlags

logger = logging.getLogger(__name__)


class TalkFlags(ComputeFlags):
    checkpoint: str
    """The model: a run's folder, one of its checkpoints, an adapter, or a transformers model's folder or Hub name."""
    prompt: str | None = None
    """Answer this one message and exit, instead of reading messages from standard input."""
    system: str | None = None
    """The system prompt. Without this flag, the chat template's own default is used, if it has one."""
    max_new_tokens: PositiveInt = 256
    """The most tokens in an answer."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature. With 0, the most likely token is always chosen."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only from the most likely tokens whose probabilities add up to this value."""
    seed: NonNegativeInt = 0
    """The random seed for sampling."""
    base_model: str | None = None
    """The base model of the checkpoint or adapter, if it is no longer where it was during training."""
    trust_remote_code: bool = False
    """Allow transformers to run the Python code that comes with the model."""

    def unused(self) -> dict[str, str]:
        return {} if self.temperature else dict.fromkeys(["top_p", "seed"], "add a --temperature above 0")


def run_chat(flags: TalkFlags) -> None:
    """What `ladle chat` does."""
    if flags.prompt is not None and not flags.prompt.strip():
        raise UserError("--prompt is empty. Give a message, or leave the flag out to type messages.")
    mesh = Mesh.from_env(flags.device)
    load = _load_expert_adapter if is_expert_adapter(flags.checkpoint) else _load
    model, template, stop_ids = load(flags, mesh.device)
    tokenizer = template.tokenizer
    options = flags.model_dump(include={"temperature", "top_p"})
    options |= {"vocab_size": len(tokenizer), "generator": torch.Generator().manual_seed(flags.seed)}

    opening = [{"role": "system", "content": flags.system}] if flags.system else []
    messages = list(opening)
    for turn in _read_turns() if flags.prompt is None else [flags.prompt]:
        if not turn.strip():
            messages = list(opening)
            continue
        messages.append({"role": "user", "content": turn})
        try:
            prompt = tokenizer.encode(template.render(messages, prompt=True), add_special_tokens=False)
        except RecordError as error:
            raise UserError(f"This conversation cannot be rendered: {error}.") from None
        length = _room_for_answer(model.config, len(prompt), flags.max_new_tokens)
        tokens = generate(model, prompt, mesh, stop_ids=stop_ids, max_new_tokens=length, **options)
        answer = _print_as_it_comes(tokens, tokenizer)
        messages.append({"role": "assistant", "content": answer.strip()})


def _load(flags: TalkFlags, device: torch.device) -> tuple[CausalLM, ChatTemplate, set[int]]:
    """The model, its chat template, and the token ids that end an answer."""
    source = ModelSource.open(flags.checkpoint, flags.base_model, flags.trust_remote_code)
    seq_len = min(source.settings.seq_len, max_positions(source.base) or source.settings.seq_len)
    model = source.load(flags.kernels_on(device), flags.dtype_on(device), seq_len)
    return model, source.template, source.stop_token_ids


def _load_expert_adapter(flags: TalkFlags, device: torch.device) -> tuple[CausalLM, ChatTemplate, set[int]]:
    adapter, base, _ = open_expert_adapter(flags.checkpoint, flags.base_model)
    model = MoeLM(base.config, flags.kernels_on(device), dtype=flags.dtype_on(device))
    adapter.apply(model, base)
    model.load(base, device, adapter.weights)
    tokenizer = base.tokenizer()
    if adapter.origin and adapter.origin.chat_template:
        tokenizer.chat_template = adapter.origin.chat_template
    template = ChatTemplate(tokenizer)
    stop_ids = {*base.stop_token_ids, *template.stop_token_ids, tokenizer.eos_token_id}
    return model.eval(), template, {token for token in stop_ids if token is not None}


def _room_for_answer(config: Any, prompt_tokens: int, wanted: int) -> int:
    """A model with learned positions, such as GPT-2, cannot run past the last one. A model with RoPE can."""
    positions = getattr(config, "max_position_embeddings", None)
    if not positions or getattr(config, "rope_parameters", None) or prompt_tokens + wanted <= positions:
        return wanted
    if prompt_tokens >= positions:
        raise UserError(
            f"This conversation has {prompt_tokens} tokens, and the model has only {positions} positions. Use shorter "
            "messages, or enter an empty line sooner to start a new conversation."
        )
    logger.warning("The model has %d positions, so this answer gets %d tokens.", positions, positions - prompt_tokens)
    return positions - prompt_tokens


def _print_as_it_comes(tokens: Iterable[int], tokenizer: Any) -> str:
    """Print each word as soon as it is complete, and return the whole text."""
    from transformers import TextStreamer

    class Streamer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            super().on_finalized_text(printable(text), stream_end)

    ids, streamer = [], Streamer(tokenizer, skip_special_tokens=True)
    for token in tokens:
        ids.append(token)
        streamer.put(torch.tensor([token]))
    streamer.end()
    return tokenizer.decode(ids, skip_special_tokens=True)


def _read_turns() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield line.rstrip("\r\n")

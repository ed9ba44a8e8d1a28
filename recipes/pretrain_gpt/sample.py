"""Continue a prompt with a trained model: a run's folder, one of its checkpoints, or a CS336 or LightGPT file."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from libs.data import Tokenizer
from libs.errors import UserError
from libs.kernels import Kernels
from libs.parallel import choose_device
from libs.training import ComputeType, Flags, KernelChoice, choose_dtype, main
from model import GPT, KVCache
from storage import open_model


class SampleFlags(Flags):
    checkpoint: str
    """A run's folder, one of its checkpoints/step-N, or a CS336 or LightGPT checkpoint."""
    prompt: str | None = None
    """The text to continue; by default a new line."""
    prompt_ids: list[NonNegativeInt] | None = None
    """The prompt as token ids, for a model with no tokenizer. Ids are then printed too."""
    tokenizer: str | None = None
    """By default the model's own."""
    max_new_tokens: PositiveInt = 256
    """The sample ends sooner at the end-of-text token."""
    temperature: NonNegativeFloat = 0.8
    """0 always takes the likeliest token."""
    top_k: NonNegativeInt = 0
    """Draw from this many of the likeliest tokens; 0 is all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw from the fewest tokens whose probabilities add up to this."""
    seed: NonNegativeInt = 0
    """The same seed gives the same sample."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    dtype: ComputeType = "auto"
    """The compute type."""
    kernels: KernelChoice = "auto"
    """Triton kernels or PyTorch."""
    trust_remote_code: bool = False
    """Let a transformers tokenizer run its own code."""

    alternatives = ((("prompt",), ("prompt_ids",)),)


def sample(flags: SampleFlags) -> None:
    device = choose_device(flags.device)
    stored = open_model(flags.checkpoint)
    model = stored.build(Kernels(flags.kernels, device), choose_dtype(flags.dtype, device))
    tokenizer = stored.tokenizer(flags.tokenizer, flags.trust_remote_code)
    options = flags.model_dump(include={"max_new_tokens", "temperature", "top_k", "top_p", "seed"})
    if flags.prompt_ids:
        if max(flags.prompt_ids) >= model.config.vocab_size:
            raise UserError(
                f"--prompt_ids has {max(flags.prompt_ids)}, and the vocabulary {model.config.vocab_size} ids."
            )
        print(*flags.prompt_ids, *generate(model, flags.prompt_ids, tokenizer, **options))
    elif tokenizer:
        print(sample_text(model, tokenizer, "\n" if flags.prompt is None else flags.prompt, **options))
    else:
        raise UserError(f"{flags.checkpoint} has no tokenizer. Give --tokenizer, or the prompt as --prompt_ids 1,2,3.")


def sample_text(model: GPT, tokenizer: Tokenizer, prompt: str, **options: Any) -> str:
    """The prompt and what the model makes of it. An empty prompt starts a new document."""
    prompt_ids = tokenizer.encode(prompt)
    return tokenizer.decode([*prompt_ids, *generate(model, prompt_ids or [tokenizer.eot_id], tokenizer, **options)])


@torch.no_grad()
def generate(
    model: GPT,
    prompt_ids: Sequence[int],
    tokenizer: Tokenizer | None = None,
    *,
    max_new_tokens: int,
    temperature: float = 0.8,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int = 0,
) -> Iterator[int]:
    """New ids, one at a time, up to the end-of-text token."""
    config, device = model.config, model.kernels.device
    generator = torch.Generator().manual_seed(seed)
    ids = list(prompt_ids)
    caches: list[KVCache] = []
    for _ in range(max_new_tokens):
        # The cache serves until the context is full. From then on the window slides, which changes every key.
        cached = bool(caches) and len(ids) <= config.seq_len
        caches = caches if cached else [[] for _ in model.blocks]
        window = torch.tensor([ids[-1:] if cached else ids[-config.seq_len :]], device=device)
        with torch.autocast(device.type, model.dtype, enabled=model.dtype != torch.float32):
            logits = model(window, caches=caches)[0, -1].float().cpu()
        if tokenizer:  # A padded vocabulary, and some encodings, have ids that stand for nothing.
            logits[tokenizer.vocab_size :] = logits[list(tokenizer.unassigned_ids)] = -torch.inf
        ids.append(draw(logits, temperature, top_k, top_p, generator))
        if tokenizer and ids[-1] == tokenizer.eot_id:
            return
        yield ids[-1]


def draw(logits: Tensor, temperature: float, top_k: int, top_p: float, generator: torch.Generator) -> int:
    """logits: [vocab]."""
    if temperature == 0:
        return int(logits.argmax())
    scaled, ids = ((logits - logits.max()) / temperature).topk(min(top_k or len(logits), len(logits)))
    probabilities = scaled.softmax(0)
    if top_p < 1:
        probabilities[probabilities.cumsum(0) - probabilities >= top_p] = 0
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])


if __name__ == "__main__":
    main(sample, SampleFlags)

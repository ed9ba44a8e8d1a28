"""A pretraining recipe's sample.py, apart from opening and building the model."""

import sys
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from libs.data import Tokenizer
from libs.errors import UserError, printable
from libs.generation import Sampling, complete
from libs.training import ComputeFlags

_LONGEST_PROMPT = 2**20
_TEMPERATURE = 0.8


class SampleFlags(ComputeFlags):
    checkpoint: str
    """A run's folder, or one of its checkpoints/step-N."""
    prompt: str | None = None
    """The text to continue. The default is a single newline."""
    prompt_ids: list[NonNegativeInt] | None = None
    """The prompt as token ids, such as 1,2,3, for a model that has no tokenizer. The output is then token ids too."""
    max_new_tokens: Annotated[int, Field(ge=1, le=2**20)] = 256
    """The most tokens to generate. Generation also stops at the end-of-text token."""
    temperature: NonNegativeFloat = _TEMPERATURE
    """The sampling temperature. With 0, the most likely token is always chosen."""
    top_k: NonNegativeInt = 0
    """Sample only from this many of the most likely tokens. 0 means no limit."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only from the most likely tokens whose probabilities add up to this value."""
    seed: NonNegativeInt = 0
    """The random seed. The same seed gives the same sample."""
    trust_remote_code: bool = False
    """Allow a transformers tokenizer to run the Python code that comes with it."""

    alternatives = ((("prompt",), ("prompt_ids",)),)

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if len(self.prompt or "") > _LONGEST_PROMPT:
            raise ValueError(f"--prompt has over {_LONGEST_PROMPT:,} characters. Give only its end")
        return self


def print_sample(model: Any, tokenizer: Tokenizer | None, flags: SampleFlags) -> None:
    """`model` has `next_logits`, `kernels`, `dtype`, and a `config` with `seq_len` and `vocab_size`."""
    options = flags.model_dump(include={"max_new_tokens", "temperature", "top_k", "top_p", "seed"})
    if flags.prompt_ids:
        if max(flags.prompt_ids) >= model.config.vocab_size:
            raise UserError(
                f"--prompt_ids has {max(flags.prompt_ids)}, and the vocabulary {model.config.vocab_size} ids."
            )
        print(*flags.prompt_ids, *generate(model, flags.prompt_ids, tokenizer, **options))
    elif tokenizer:
        text = sample_text(model, tokenizer, "\n" if flags.prompt is None else flags.prompt, **options)
        print(printable(text) if sys.stdout.isatty() else text)  # A file gets exactly what the model wrote.
    else:
        other = "--tokenizer, or " * ("tokenizer" in type(flags).model_fields)
        raise UserError(f"{flags.checkpoint} has no tokenizer. Give {other}the prompt as --prompt_ids 1,2,3.")


def sample_text(model: Any, tokenizer: Tokenizer, prompt: str, **options: Any) -> str:
    """The prompt followed by the model's continuation. An empty prompt starts a new document."""
    prompt_ids = tokenizer.encode(prompt)
    return tokenizer.decode([*prompt_ids, *generate(model, prompt_ids or [tokenizer.eot_id], tokenizer, **options)])


def generate(
    model: Any, prompt_ids: Sequence[int], tokenizer: Tokenizer | None = None, *, max_new_tokens: int, **options: Any
) -> Iterator[int]:
    """Yield new token ids until the end-of-text token, which is not yielded. `options` are fields of `Sampling`."""
    options.setdefault("temperature", _TEMPERATURE)
    if tokenizer:  # A padded vocabulary, and some encodings, have ids that belong to no token.
        options |= {"vocab_size": tokenizer.vocab_size, "banned_ids": tokenizer.unassigned_ids}
        options["stop_ids"] = [tokenizer.eot_id]
    ids, end = list(prompt_ids), len(prompt_ids) + max_new_tokens
    # A completion ends when the context is full. The window then slides, which changes every key and value. So each
    # later token is a completion of its own, with random numbers of its own.
    while len(ids) < end:
        sampling = Sampling(end - len(ids), **options)
        (done,) = complete(model, [ids[-model.config.seq_len :]], None, sampling, prompt_indices=[len(ids)])
        if done.stopped:
            yield from done.ids[:-1]
            return
        yield from done.ids
        ids += done.ids

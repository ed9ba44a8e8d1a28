"""`ladle.load`: a model in this process, to generate with."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ladle.exporting import PRETRAINING, opened
from libs.arguments import path_fault
from libs.data import RecordError
from libs.data.chat.parsing.conversations import parse_conversation
from libs.data.chat.parsing.keys import Account
from libs.errors import UserError
from libs.finetuning import ModelSource, sampling_for
from libs.generation import Generator, answer_prompts
from libs.models import CausalLM
from libs.parallel import choose_device
from libs.training import ComputeFlags
from libs.training.flags.parsing import parse_flags

Messages = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Model:
    module: CausalLM = field(repr=False)
    tokenizer: Any = field(repr=False)
    plain_text: bool
    """Whether a string is continued as it is, and not sent as a user's message."""
    _source: ModelSource = field(repr=False)

    def generate(self, prompts: Iterable[str | Messages], max_new_tokens: int = 256, **sampling: Any) -> list[str]:
        """One answer to each prompt, which is a string or a list of messages.

        `sampling` may have a `temperature` (0 by default, for the most likely tokens), `top_k`, `top_p` and `seed`.
        """
        if hasattr(prompts, "columns") or hasattr(prompts, "column_names"):  # A DataFrame would yield its headings.
            raise UserError('generate takes a list of prompts. Of a table, give one column, as in table["prompt"].')
        listed = list(prompts)  # An iterator can be read only once.
        if isinstance(prompts, str | dict) or any(isinstance(prompt, dict) for prompt in listed):
            raise UserError("generate takes a list of prompts. For one string or conversation, write [prompt].")
        for index, prompt in enumerate(listed):
            if not isinstance(prompt, Iterable):
                raise UserError(f"prompts[{index}] is {prompt!r}, and must be a string or a list of messages.")
        choice = sampling_for(self._source, self._source.template, max_new_tokens, **sampling)
        # With no mesh, since the ranks of a run may each call this with their own prompts, as a reward function does.
        answers = answer_prompts(self._generator, self.tokenizer, list(map(self._encode, listed)), None, choice)
        return [answer.text for (answer,) in answers]

    @cached_property
    def _generator(self) -> Generator:
        """It stays open, so a later call computes only the tokens that are new."""
        return Generator(self.module)

    def _encode(self, prompt: str | Messages) -> list[int]:
        if isinstance(prompt, str) and self.plain_text:
            return self.tokenizer.encode(prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        add_image = partial(self._source.images.add, folder=Path()) if self._source.images else None
        account = Account(add_image=add_image, system=self._source.settings.system)
        try:
            if not messages:
                raise RecordError("it has no messages")
            messages = parse_conversation({"messages": messages}, ("messages",), {}, account, False).messages
            return self._source.template.prompt_ids(messages)
        except RecordError as error:
            raise UserError(f"This conversation cannot be rendered: {error}.") from None


def load(
    path: str | os.PathLike[str],
    *,
    base_model: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    plain_text: bool | None = None,
    **compute: str,
) -> Model:
    """Open a run, a checkpoint, an adapter, or a transformers model's folder or Hub name.

    Give `base_model` if the base has moved. `plain_text` is true by default for a run that pretrained or had that flag.
    `compute` may have the flags `device`, `dtype` and `kernels`.
    """
    flags = parse_flags(ComputeFlags, [f"--{name}={value}".replace("=torch.", "=") for name, value in compute.items()])
    if fault := path_fault(path := os.fspath(path), is_written=False):
        raise UserError(f"The model's path {fault}.")
    device = choose_device(flags.device)
    with opened(path, os.fspath(base_model) if base_model else None, trust_remote_code) as source:
        is_plain = source.kind in PRETRAINING or source.run_settings.get("plain_text", False)
        module = source.load(flags.kernels_on(device), flags.dtype_on(device))
        return Model(module, source.tokenizer, is_plain if plain_text is None else plain_text, source)

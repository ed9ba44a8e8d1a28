"""The prompts of chat data, each with what a reward function needs to score an answer to it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from libs.data.chat.conversation import Message
from libs.data.chat.loaded_source import LoadedSource


class Prompt(NamedTuple):
    """One record to generate an answer for."""

    ids: list[int]
    """The tokens that the model continues, with the chat template applied. Empty if a training record, such as a
    plain text, has no prompt."""
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    text: str | None
    """The prompt, if the record wrote it as a string. None if it wrote a list of messages."""
    reference: str | None
    """The record's own answer, if it has one."""
    reference_calls: list[dict[str, Any]]
    """The tool calls in that answer, each with a "name" and "arguments"."""
    record: dict[str, Any]
    """The record as it is in the file."""
    where: str
    """The file and the line, for messages."""


class Prompts(Sequence[Prompt]):
    """Reads each `Prompt` from the cache when it is asked for. `records` is as in `Examples`."""

    def __init__(self, sources: Sequence[LoadedSource], records: np.ndarray) -> None:
        self._sources, self._records = sources, records

    def __len__(self) -> int:
        return len(self._records)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...

    @overload
    def __getitem__(self, index: slice) -> "Prompts": ...

    def __getitem__(self, index: int | slice) -> "Prompt | Prompts":
        if isinstance(index, slice):
            return Prompts(self._sources, self._records[index])
        source, record = self._sources[self._records[index, 0]], int(self._records[index, 1])
        return Prompt._make([*source.store.prompt_fields(record), source.where(record)])

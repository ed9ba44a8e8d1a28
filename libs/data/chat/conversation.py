"""The form that every fine-tuning record is parsed into, whichever way its file wrote it."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Message = dict[str, Any]
"""A message as transformers' chat templates take it.

"role" and "content" are always there, and "content" is a string. An assistant's message may also have
"tool_calls", in OpenAI's form with the arguments as an object, and "reasoning_content". An image is a
mark in the content.
"""

IMAGE_MARK = re.compile("\ufffc<image (-[0-9a-f]{16})>")


def image_mark(key: int) -> str:
    return f"\ufffc<image {key:017x}>"


def image_keys(messages: Iterable[Message]) -> list[int]:
    """The keys of the images in `messages`, in order."""
    texts = (text for message in messages if isinstance(text := message.get("content"), str) and "\ufffc" in text)
    return [int(key, 16) for text in texts for key in IMAGE_MARK.findall(text)]


AnswerTurn = Literal["last", "tool_call"]
"""Which assistant turn of a conversation the model has to generate: the last, or the first that calls a tool."""

NO_PAIR_PROMPT = (
    'it has no prompt for its answers, and they do not start alike. Use the key "prompt", or name yours with '
    "--columns prompt=KEY"
)


class RecordError(ValueError):
    """What is wrong with one record. The code that reads the file adds the file's name and the line."""


class JsonText(str):
    """A tool result that the file gave as an object or a list, written out as JSON."""


class Untrained(NamedTuple):
    """A piece of a trained message that the file marks as not to be trained: `message[key][start:stop]`."""

    key: Literal["content", "reasoning_content", "tool_calls"]
    start: int
    stop: int


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    trained: list[int]
    """The indices of the assistant messages that are in the loss."""
    tools: list[dict[str, Any]] | None = None
    untrained: Mapping[int, Sequence[Untrained]] = field(default_factory=dict)
    """For some indices in `trained`, the pieces of that message that stay out of the loss."""

    def first_call(self) -> int | None:
        """The index of the first trained message that calls a tool."""
        return next((index for index in self.trained if "tool_calls" in self.messages[index]), None)


class Pair(NamedTuple):
    """Two answers to one prompt. Each side is the whole conversation, or a plain text as (prompt, answer)."""

    chosen: Conversation | tuple[str, str]
    rejected: Conversation | tuple[str, str]


class Question(NamedTuple):
    """A record to generate an answer for."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    reference: Message | None
    """The record's own answer, if it has one."""
    text: str | None
    """The prompt as the record wrote it, if that was a string and not a list of messages."""
    continues: bool = False
    """Whether the last message is the start of the assistant's turn, which the model continues."""
    is_blank: bool = False
    """Whether the record has no prompt, so that the message is only a placeholder."""


class Prompt(NamedTuple):
    """One record to generate an answer for."""

    ids: list[int]
    """The tokens that the model continues, with the chat template applied. Empty if a training record, such as a
    plain text, has no prompt."""
    messages: list[Message]
    """If the record gives the start of the assistant's turn, that is the last message, and `ids` end with it."""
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
    template_kwargs: Mapping[str, Any] = {}
    """All the chat template's variables, if the record sets any."""

    @classmethod
    def parse(cls, stored: bytes, where: str) -> "Prompt":
        fields = json.loads(stored)
        return cls._make([*fields[:7], where, *(fields[7:] or [{}])])

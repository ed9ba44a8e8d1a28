"""Made-up messages for finding out what a chat template does.

Each piece of text is a marker that no template writes by itself. Rendering these messages and looking for the
markers shows what the template keeps, and what it writes around each piece.
"""

import re
from itertools import takewhile
from typing import Any

from libs.data.chat.conversation import Message

SYSTEM: Message = {"role": "system", "content": "marker_system"}
USER: Message = {"role": "user", "content": "marker_user"}
ANSWER: Message = {"role": "assistant", "content": "marker_answer"}
REASONING = "marker_reasoning"


def call(id_: str, name: str, argument: str) -> dict[str, Any]:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": {"query": argument}}}


def tool(name: str, description: str) -> dict[str, Any]:
    properties = {"query": {"type": "string", "description": "A query."}}
    parameters = {"type": "object", "properties": properties, "required": ["query"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


_CALL_ID = "call00001"  # Mistral's templates insist on nine letters or digits.
CALLER: Message = {"role": "assistant", "content": "", "tool_calls": [call(_CALL_ID, "marker_tool", "marker_argument")]}
RESULT: Message = {"role": "tool", "name": "marker_tool", "tool_call_id": _CALL_ID, "content": "marker_result"}
TOOLS = [tool("marker_tool", "marker_purpose")]

TAG = r"(?:<[^<>\s]+>|\[/?[A-Z_]+\])"
"""A regular expression for the markup that templates write, such as <think>, <|im_end|> or [/INST]."""

_UNIT = re.compile(rf"{TAG}|\w+|.", re.DOTALL)


def shared_start(first: str, second: str) -> int:
    """The length of the texts' common prefix, in whole tags and words: "<think>" and "</think>" share nothing."""
    return _shared_length(_UNIT.findall(first), _UNIT.findall(second))


def shared_end(first: str, second: str) -> int:
    """The length of the texts' common suffix, in whole tags and words."""
    return _shared_length(_UNIT.findall(first)[::-1], _UNIT.findall(second)[::-1])


def _shared_length(ours: list[str], theirs: list[str]) -> int:
    return sum(len(unit) for unit, _ in takewhile(lambda both: both[0] == both[1], zip(ours, theirs, strict=False)))

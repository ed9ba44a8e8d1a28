"""Made-up messages for finding out what a chat template does.

Each piece of text is a marker that no template writes by itself. Rendering these messages and looking for the
markers shows what the template keeps, and what it writes around each piece.
"""

import re

from libs.data.chat.conversation import Message

SYSTEM: Message = {"role": "system", "content": "marker_system"}
USER: Message = {"role": "user", "content": "marker_user"}
ANSWER: Message = {"role": "assistant", "content": "marker_answer"}
REASONING = "marker_reasoning"

_CALL_ID = "call00001"  # Mistral's templates insist on nine letters or digits.
_CALL = {"name": "marker_tool", "arguments": {"query": "marker_argument"}}
CALLER: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _CALL}],
}
RESULT: Message = {"role": "tool", "name": "marker_tool", "tool_call_id": _CALL_ID, "content": "marker_result"}
PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "A query."}},
    "required": ["query"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "marker_tool", "description": "marker_purpose", "parameters": PARAMETERS},
    }
]

TAG = r"(?:<[^<>\s]+>|\[/?[A-Z_]+\])"
"""A regular expression for the markup that templates write, such as <think>, <|im_end|> or [/INST]."""

_UNIT = re.compile(rf"{TAG}|\w+|.", re.DOTALL)


def shared_start(first: str, second: str) -> int:
    """The length of the texts' common prefix, in whole tags and words: "<think>" and "</think>" share nothing."""
    length = 0
    for ours, theirs in zip(_UNIT.finditer(first), _UNIT.finditer(second), strict=False):
        if ours[0] != theirs[0]:
            break
        length = ours.end()
    return length


def shared_end(first: str, second: str) -> int:
    """The length of the texts' common suffix, in whole tags and words."""
    length = 0
    for ours, theirs in zip(reversed(_UNIT.findall(first)), reversed(_UNIT.findall(second)), strict=False):
        if ours != theirs:
            break
        length += len(ours)
    return length

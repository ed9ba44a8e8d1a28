"""The built-in reward functions. Each compares a completion with the record's own answer, and gives 1 or 0."""

import json
import re
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"(?:(?<![\w)])[-−])?[$€£]?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")


def exact(completions: list[Any], reference: list[str | None], **_: Any) -> list[float | None]:
    """Whether the completion is the reference answer, apart from white space at its ends."""
    pairs = zip(map(_answer_of, completions), reference, strict=True)
    return [None if wanted is None else float(answer == _answer_of(wanted)) for answer, wanted in pairs]


def last_number(completions: list[Any], reference: list[str | None], **_: Any) -> list[float | None]:
    """Whether the last number in the completion is the last in the reference, as in GSM8K. 1,200 equals $1200.00."""
    pairs = ((_last_number(_answer_of(c)), _last_number(r or "")) for c, r in zip(completions, reference, strict=True))
    return [None if wanted is None else float(number == wanted) for number, wanted in pairs]


def tool_calls(
    completions: list[Any], reference: list[str | None], reference_calls: list[list[dict[str, Any]]], **_: Any
) -> list[float | None]:
    """Whether the completion makes the reference's calls with the same arguments, in any order, and no others.

    Calls are found as JSON objects with a "name". Where the chat template writes calls in another form, the completion
    has to be the reference's text, apart from white space.
    """
    rewards: list[float | None] = []
    for answer, text, calls in zip(map(_answer_of, completions), reference, reference_calls, strict=True):
        if text is None:
            rewards.append(None)
        elif calls and "".join(answer.split()) == "".join(_answer_of(text).split()):
            rewards.append(1.0)
        else:
            wanted = [(call["name"], call["arguments"]) for call in calls]
            made = [call[1:] for call in find_calls(answer)]
            same = len(made) == len(wanted) and all(made.count(call) == wanted.count(call) for call in wanted)
            rewards.append(float(same and (bool(calls) or "<tool_call>" not in answer)))
    return rewards


BUILTIN = {function.__name__: function for function in (exact, last_number, tool_calls)}


def _answer_of(completion: str | list[dict[str, Any]]) -> str:
    """The text of a completion, without any reasoning in front of it."""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return text.rpartition("</think>")[2].strip()


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(re.sub("[,$€£]", "", numbers[-1]).replace("−", "-")) if numbers else None


def find_calls(text: str) -> list[tuple[int, str, Any]]:
    """The tool calls that `text` has as JSON objects: where each starts, its name and its arguments."""
    calls, position = [], 0
    while (start := text.find("{", position)) >= 0:
        try:
            value, position = json.JSONDecoder().raw_decode(text, start)
            arguments = value.get("arguments", value.get("parameters"))
            if "name" in value and (arguments is not None or len(value) == 1):
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments or {}
                calls.append((start, value["name"], arguments))
        except (ValueError, RecursionError):
            position = start + 1
    return calls

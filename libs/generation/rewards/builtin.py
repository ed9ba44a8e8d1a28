"""The built-in reward functions. Each compares an answer, without its reasoning, with the record's own.

They have TRL's signature, and give 1, 0, or None where they cannot read the reference or the answer. The references are
the argument `reference` or, failing that, `solution`, `answer` or `ground_truth`.
"""

import re
import threading
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

from libs.errors import UserError
from libs.generation.messages import find_calls, split_reasoning

_UNSIGNED = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3}(?!\d))?"
_NUMBER = re.compile(
    rf"(?P<minus>(?<![A-Za-z\d)}}])-)?[$€£¥]?(?:\\[dt]?frac\{{(?P<top>-?{_UNSIGNED})\}}\{{(?P<bottom>{_UNSIGNED})\}}"
    rf"|(?P<number>{_UNSIGNED})(?: ?/ ?(?P<divisor>{_UNSIGNED}))?)"
)
# A number that has one of these in front of it, or behind it, is only a part of something that is not understood.
_IN_FRONT = re.compile(
    r"""(?: [\d)}]\ *[-+*·]\ *[({]? | [=({$]\ *-\ + | [+/^×÷±√≤≥≠]\ *[({]? | \s[<>]\ *   # 2 + 3, x = - 3, 2^{3}, x > 3
          | \d[:.,\ ]? | _\{? | \}\{                                                  # 1:30, 2 1/2, a_3, \frac{x}{3}
          | (?:^|[(\[{$])(?:-?[\d.]+,\ *)+                                            # (2, 3)
          | \\(?!boxed|text|math|approx|displaystyle|quad|Rightarrow|implies)[a-zA-Z]+\ *[({]? | sqrt\(  # \sqrt{3}
        )\Z""",
    re.VERBOSE,
)
_BEHIND = re.compile(r"\}? *(?:\^(?!\{?\\circ)|\\(?:pi|sqrt|frac)|[π²³√½¼¾万亿]|[xyi]\b|thousand|[mb]illion|trillion)")
_WORD = re.compile(r"[a-zA-Z]{3}|[a-zA-Z]{2} \w|[^\x00-\x7f]")


def exact(completions: list[Any], reference: list[Any] | None = None, **columns: Any) -> list[float | None]:
    """Whether the answer is the reference, apart from white space at its ends."""
    return [
        _same_calls(answer, made, wanted, calls) if calls else float(answer == wanted and not made) if wanted else None
        for (answer, made), wanted, calls, _ in _cases(completions, reference, columns)
    ]


def last_number(completions: list[Any], reference: list[Any] | None = None, **columns: Any) -> list[float | None]:
    """Whether the answer's last number is the reference's, as in GSM8K. $1,200.00 equals 1200, and 3/8 equals 0.375."""
    return _compare(_last_number, lambda wanted, number: wanted == number, _cases(completions, reference, columns))


def math(completions: list[Any], reference: list[Any] | None = None, **columns: Any) -> list[float | None]:
    r"""Whether the final answer equals the reference by math-verify: 2\sqrt{2} equals \boxed{\sqrt{8}}."""
    return _compare(_formula, _same_formula, _cases(completions, reference, columns))


def tool_calls(completions: list[Any], reference: list[Any] | None = None, **columns: Any) -> list[float | None]:
    """Whether the answer makes the calls in `reference_calls` with the same arguments, in any order, and no others."""
    if reference is None and "reference_calls" in columns:
        reference = [""] * len(completions)
    return [
        None if wanted is None else _same_calls(answer, made, wanted, calls)
        for (answer, made), wanted, calls, _ in _cases(completions, reference, columns)
    ]


BUILTIN: dict[str, Callable[..., Any]] = {each.__name__: each for each in (exact, last_number, math, tool_calls)}


def _cases(completions: list[Any], reference: list[Any] | None, columns: dict[str, Any]) -> Iterator[Any]:
    """For each completion: its text and calls, the reference's text, the reference's calls, and whether it ended."""
    given = (reference, *map(columns.get, ("solution", "answer", "ground_truth")))
    if (reference := next((values for values in given if values is not None), None)) is None:
        raise TypeError("a built-in reward needs one of the arguments reference, solution, answer and ground_truth")
    texts = [None if each is None else _parts_of(each)[0] for each in reference]
    calls, stopped = (
        columns.get(name, [usual] * len(texts)) for name, usual in (("reference_calls", []), ("stopped", 1))
    )
    return zip(map(_parts_of, completions), texts, calls, stopped, strict=True)


def _parts_of(value: Any) -> tuple[str, list[dict[str, Any]]]:
    """The text and the calls of a string, a number or a list of messages. Any other list has no text."""
    message = value[-1] if isinstance(value, list) and value and isinstance(value[-1], dict) else {"content": value}
    content = message.get("content")
    text = split_reasoning("" if isinstance(content, list | dict | None) else str(content))[1] or ""
    return text.strip(), [call["function"] for call in message.get("tool_calls") or ()]


def _same_calls(answer: str, made: list[dict[str, Any]], text: str, calls: list[dict[str, Any]]) -> float:
    if calls and answer and "".join(answer.split()) == "".join(text.split()):  # The calls' form cannot be parsed.
        return 1.0
    ours, theirs = ([(call["name"], call["arguments"]) for call in each] for each in (made, calls))
    ours = ours or [call[1:] for call in find_calls(answer)]
    same = len(ours) == len(theirs) and all(ours.count(call) == theirs.count(call) for call in theirs)
    return float(same and (bool(calls) or "<tool_call>" not in answer))


def _compare(read: Callable[[str], Any], same: Callable[[Any, Any], Any], cases: Iterator[Any]) -> list[float | None]:
    """`read` gives a list of values, which is empty if a text has none, and None if it has one that is unclear."""
    rewards: list[float | None] = []
    for (answer, _), reference, _, stopped in cases:
        # Whatever an answer ends with when it is cut off, that is not its result.
        wanted, found = read(reference or ""), read(answer if stopped else "")
        verdict = None if not wanted or found is None else bool(found) and same(wanted, found)
        rewards.append(None if verdict is None else float(verdict))
    return rewards


def _last_number(text: str) -> list[Fraction] | None:
    text = re.sub(r"\\[!$]|\\(?=%)", "", re.sub(r"\{,\}|(?<=\d)\\,(?=\d{3})", ",", re.sub("[−–－]", "-", text)))
    if not (matches := list(_NUMBER.finditer(text))):
        return []
    last = matches[-1]
    if _IN_FRONT.search(text, max(0, last.start() - 80), last.start()) or _BEHIND.match(text, last.end()):
        return None
    parts = last["top"] or last["number"], last["bottom"] or last["divisor"] or "1"
    top, bottom = (Fraction(Decimal(part.replace(",", ""))) for part in parts)
    return [(-top if last["minus"] else top) / bottom] if bottom else None


@lru_cache(maxsize=4096)
def _formula(text: str) -> list[Any] | None:
    try:
        from math_verify import parse
    except ImportError:
        raise UserError("--reward math needs the math-verify package: pip install math-verify.") from None

    text = text.rpartition("####")[2].strip()  # GSM8K's mark for the final answer.
    text = re.sub(r"\b(\d+(?:\.\d+)?)e([-+]?\d{1,2})\b", lambda number: f"{Decimal(number[0]):f}", text)
    if text and not re.search(r"\\boxed|\\[(\[]|(?<!\\)\$", text):
        # Outside a formula's delimiters, math-verify would read 2\sqrt{3} as 2. So a text with no words gets them.
        if not _WORD.search(re.sub(r"\\(?:text|begin|end)\{.*?\}|\\[a-zA-Z]+", "+", text)):
            text = f"${text.removesuffix('.')}$"
        elif "\\" in text:
            return None
    found = _within_time(partial(parse, text, fallback_mode="no_fallback"), "parsing_timeout")
    return found if found or not re.search(r"\d", text) else None


def _same_formula(wanted: list[Any], found: list[Any]) -> bool | None:
    from math_verify import verify

    # math-verify compares six decimals, to which all small numbers are equal. Count them from the first digit.
    is_number = getattr(wanted[0], "is_Float", False) or getattr(wanted[0], "is_Rational", False)
    decimals = 6 + (max(0, -1 - Decimal(str(wanted[0].evalf())).adjusted()) if is_number else 0)
    return _within_time(partial(verify, wanted, found, decimals), "timeout_seconds")


def _within_time(work: Callable[..., Any], limit: str) -> Any:
    """None if sympy fails, or takes too long over something like 9^{9^{9^9}}. Only the main thread can be timed."""
    from math_verify.errors import TimeoutException

    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    try:
        return work(**{limit: seconds}, raise_on_error=True)
    except (Exception, TimeoutException):
        return None

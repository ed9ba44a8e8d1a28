"""Small conversions that every level of a record needs: keys, JSON inside strings, numbers and switches."""

import json
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from libs.data.chat.conversation import RecordError
from libs.data.files.text_files import encoding_fault, nests_too_deeply

_SWITCH_VALUES = {
    **dict.fromkeys(["0", "0.0", "false", "no", "bad", "rejected"], False),
    **dict.fromkeys(["1", "1.0", "true", "yes", "good", "chosen"], True),
}


def plain_keys(record: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `record` with its keys in lower case and without surrounding spaces.

    Keys whose value is null or NaN are left out, because that is how tables and pandas write a missing value.
    """
    plain: dict[str, Any] = {}
    for key, value in record.items():
        is_missing = value is None or (isinstance(value, float) and value != value)
        if not is_missing and plain.setdefault(key.strip().lower(), value) != value:
            raise RecordError(f'the key "{key.strip().lower()}" is there twice, in different letter case')
    return plain


def as_switch(value: Any) -> bool | None:
    """True for 1, true, "yes" or "good", False for their opposites, and None for any other value."""
    is_short = isinstance(value, int | float) or (isinstance(value, str) and len(value) < 16)
    return _SWITCH_VALUES.get(str(value).strip().lower()) if is_short else None


def as_text(value: Any) -> str | None:
    """A string as it is, and a number as its file spelt it (3.10, not 3.1). None for any other value."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return getattr(value, "spelling", None) or json.dumps(value)
    return str(value) if isinstance(value, Decimal) else None


def as_list(value: Any, key: str) -> list[Any]:
    value = decoded(value, f'"{key}"')
    if value is not None and not isinstance(value, list):
        raise RecordError(f'"{key}" must be a list, not {brief(value)}')
    return value or []


def decoded(value: Any, what: str) -> Any:
    """Parses `value` if it is a string: CSV cells and several data formats hold JSON that way."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError):
        raise RecordError(f"{what} must be JSON, not {brief(value)}") from None
    if nests_too_deeply(value) or encoding_fault(json.dumps(value, ensure_ascii=False)):
        raise RecordError(f"{what} is nested too deeply, or has half of a \\uD800-\\uDFFF pair")
    return value


def json_list(value: Any) -> list[Any] | None:
    """The list that `value` is, or spells in JSON. None if it is neither."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = decoded(value, "")
        except RecordError:
            return None
    return value if isinstance(value, list) else None


def texts_in(value: Any) -> Iterator[str]:
    """The strings and numbers in `value`, at any depth, without the roles of messages and the types of their parts."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key.lower() not in ("role", "from", "type")]
    if isinstance(value, list | tuple):
        for item in value:
            yield from texts_in(item)
    elif text := as_text(value):
        yield text


def repeats(value: Any, others: list[Any]) -> bool:
    """Whether all the text in `value` is also somewhere in `others`."""
    known = "\0".join(texts_in([json_list(other) or other for other in others]))
    return all(text.strip() in known for text in texts_in(json_list(value) or value))


def brief(value: Any) -> str:
    """The start of `value` as JSON, for an error message."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:60]}..."

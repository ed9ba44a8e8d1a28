"""Turns a user's file into text, and reads small JSON and YAML files.

A file may be compressed, start with a byte-order mark, be UTF-16 or UTF-32, and use any line ending. A legacy code
page such as Windows-1252 is refused: its bytes do not say which code page it is, and a wrong guess would train on
garbled text.
"""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import yaml

from libs.data.files.opening import file_form, open_bytes
from libs.errors import UserError, printable

MAX_RECORD_CHARS = 2**26
"""The longest record, and the largest file that is read whole."""
MAX_NESTING = 64
TOO_DEEP = f"is nested over the limit of {MAX_NESTING} levels"
MAX_YAML_CHARS = 2**20
MAX_YAML_VALUES = 100_000
"""Counted with every alias expanded, because a few lines of nested aliases can expand to gigabytes."""

_NO_BREAK_SYNTAX = re.compile(r"^[ \xa0]*([\w-]+:[ \xa0]*)?", re.MULTILINE)
_UNDECODED = re.compile("[\x00\ud800-\udfff]")


@contextmanager
def open_text(path: str | Path, *, keep_line_ends: bool = False) -> Iterator[IO[str]]:
    """The file as text. Every line end becomes "\\n", unless `keep_line_ends` is set.

    Bytes that are not valid UTF-8 raise no error here. They are kept as surrogates, so that a reader can name their
    line or skip it. Check what you read with `encoding_fault` or `require_text`.
    """
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        try:
            yield io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="" if keep_line_ends else None)
        except UnicodeDecodeError as error:
            raise UserError(f"{path}: is not valid {encoding} ({error.reason}). Save it as UTF-8.") from None


def encoding_fault(text: str) -> str | None:
    """A message about the first NUL or undecodable byte in `text`, or None if it is clean."""
    try:
        # This check is several times faster than the search below, and clean text needs nothing more.
        if "\0" not in text and (text.isascii() or text.encode()):
            return None
    except UnicodeEncodeError:
        pass
    if (first := next(_UNDECODED.finditer(text))[0]) == "\0":
        return "has a NUL byte, which does not occur in text. The file is binary, or is damaged at this line"
    return (
        f"byte 0x{ord(first) & 0xFF:02x} is not UTF-8: the file's encoding may be Windows-1252 or another "
        'code page. Save it as UTF-8 (in Excel, "CSV UTF-8"), or convert it with iconv'
    )


def require_text(text: str, path: str | Path, first_line: int = 1) -> str:
    """Returns `text`, or raises a UserError with the line of its first NUL or undecodable byte."""
    if fault := encoding_fault(text):
        line = first_line + _UNDECODED.split(text, 1)[0].count("\n")
        raise UserError(f"{path}:{line}: {fault}.")
    return text


def nests_too_deeply(value: Any) -> bool:
    """Whether `value` nests lists and dicts more than MAX_NESTING levels deep."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def read_text(path: str | Path, max_chars: int = MAX_RECORD_CHARS) -> str:
    """The whole text of a small file. A file longer than `max_chars` is refused."""
    if file_form(path) not in ("text", "json", "csv"):
        raise UserError(f"{path}: is a binary file, and text is needed here. Check that it is the right file.")
    with open_text(path) as file:
        text = file.read(max_chars + 1)
    if len(text) > max_chars:
        raise UserError(f"{path}: is over the limit of {max_chars:,} characters. Is it the right file?")
    return require_text(text, path)


def read_json(path: str | Path) -> Any:
    """The value in a small JSON file. A key that is given twice with different values is refused."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if result.setdefault(key.strip(), value) not in [value]:  # `in` also lets a NaN equal itself.
                raise UserError(f'{path}: the key "{printable(key)}" is given twice. Keep one.')
        return result

    try:
        value = json.loads(read_text(path), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        line = f":{error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise UserError(f"{path}{line}: {describe_json_error(error)}.") from None
    if nests_too_deeply(value):
        raise UserError(f"{path}: {TOO_DEEP}.")
    return value


def describe_json_error(error: ValueError | RecursionError, with_column: bool = True) -> str:
    """A message for `error` that names the likely mistake, such as a trailing comma, where there is a common one."""
    if not isinstance(error, json.JSONDecodeError):
        return TOO_DEEP if isinstance(error, RecursionError) else f"is not valid JSON: {error}"
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 8]
    if not error.doc.strip():
        cause = "it is empty"
    elif after.startswith("```"):
        cause = "remove the Markdown fence"
    elif after.startswith(("//", "/*", "#")):
        cause = "remove the comment"
    elif "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("}", "]"))):
        cause = "remove the comma before the closing bracket"  # Python 3.13 names it, and earlier versions do not.
    elif after.startswith(("'", "“", "”", "‘")):
        cause = 'use straight double quotes (")'
    elif after.lower().startswith(("true", "false", "none", "null")):
        cause = "write true, false and null in lower case, after a comma or colon"
    else:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return f"is not valid JSON: {cause}" + (f" (column {error.colno})" if with_column else "")


class _TypedLoader(yaml.SafeLoader):
    """Reads 1e-5 as a number. PyYAML follows YAML 1.1, which reads it as a string."""


_TypedLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


class _RawLoader(yaml.SafeLoader):
    """Leaves scalars as they were typed, so that a folder called 007, 1.10 or no keeps its name."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
        if first  # A value that was left blank stays "", so that it can be told from null.
    }


def read_yaml(path: str | Path, *, raw: bool = False, dumped: bool = False) -> Any:
    """The value in a small YAML file; None if the file is empty. Tags that would run code are refused.

    With `raw`, every scalar except null stays the string that was typed, for a caller that converts the types itself.
    Set `dumped` for a file that PyYAML wrote. There, an unquoted 12e34 is a string (a hex id, say), never a number.
    """
    # Text copied from a web page has no-break spaces where YAML needs plain ones: in indents, and after a key.
    text = _NO_BREAK_SYNTAX.sub(lambda found: found[0].replace("\xa0", " "), read_text(path, MAX_YAML_CHARS))
    try:
        loader = (_RawLoader if raw else yaml.SafeLoader if dumped else _TypedLoader)(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_yaml(root, path)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if "'\\t'" in cause:
            cause = "it has a tab where YAML takes only spaces"
        elif "'`'" in cause:
            cause = "remove the Markdown fence"
        elif "double-quoted" in cause and "escape" in cause:
            cause += ". Put a path with backslashes in single quotes"
        raise UserError(f"{path}{line}: is not valid YAML: {cause}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path}: is not valid YAML: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise UserError(f"{path}: {TOO_DEEP}.") from None


def _check_yaml(root: yaml.Node, path: str | Path) -> None:
    """Refuses repeated keys, and a document that is too deep or too large once its aliases are expanded."""
    pending, seen = [(root, 0)], 1
    while pending:
        node, depth = pending.pop()
        if isinstance(node, yaml.ScalarNode):
            continue
        if depth >= MAX_NESTING:
            raise UserError(f"{path}: {TOO_DEEP}.")
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
            keys: set[str] = set()
            for key in children[::2]:
                if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                    if key.value in keys:
                        line = key.start_mark.line + 1
                        raise UserError(f'{path}:{line}: the key "{printable(key.value)}" is given twice. Keep one.')
                    keys.add(key.value)
        seen += len(children)
        if seen > MAX_YAML_VALUES:
            raise UserError(f"{path}: with its aliases expanded, is over the limit of {MAX_YAML_VALUES:,} values.")
        pending += [(child, depth + 1) for child in children]

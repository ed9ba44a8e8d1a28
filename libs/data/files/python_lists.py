"""Reads a list of messages from a CSV or Excel cell, written as JSON or as pandas writes it.

pandas writes a list with Python's `repr`: [{'role': 'user', 'content': None}]. If the table came from Parquet or from
the `datasets` library, the list is a NumPy array. Its items then have no commas between them, and inner lists look
like array([...], dtype=object), so `ast.literal_eval` cannot read the cell as a whole. No code in the cell is run.
"""

import ast
import json
import re
import warnings
from typing import Any

from libs.data.files.text_files import encoding_fault, nests_too_deeply

_LIST_COLUMNS = {"messages", "conversations", "conversation", "history", "tools", "functions", "tool_calls"}
_ROLES = {"system", "developer", "user", "human", "assistant", "gpt", "model"}
_CONSTANTS = {"None": "null", "nan": "null", "True": "true", "False": "false", "np.True_": "true", "np.False_": "false"}
_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<string>'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+")
      | (?P<number>-?\d++\.?\d*+(?:e[-+]?\d++)?)
      | (?P<call>(?:array|np\.\w+)\()
      | (?P<ignored>dtype=(?:\w++|'[^']*+')|,)
      | (?P<constant>None|nan|True|False|np\.True_|np\.False_)
      | (?P<bracket>[][{}():])
    )""",
    re.VERBOSE,
)


def parse_list_cell(cell: str, column: str) -> Any:
    """The value of a table's cell.

    A list in a column such as "messages" or "tools" is given as a JSON string, which the chat schemas parse. In any
    other column, a list of messages is given as a list. Every other cell stays as it is, since an answer may well be
    JSON or Python code.
    """
    text, holds_lists = cell.strip(), column.lower() in _LIST_COLUMNS
    if not (text.startswith(("[", "{") if holds_lists else "[") and text.endswith(("]", "}"))):
        return cell
    try:
        try:
            as_json, value = cell, json.loads(text, strict=False)
        except ValueError:
            as_json = _to_json(text)
            value = json.loads(as_json)
    except (ValueError, SyntaxError, IndexError, RecursionError):
        return cell
    if holds_lists:
        return as_json
    usable = _is_conversation(value) and not nests_too_deeply(value)
    return value if usable and not encoding_fault(json.dumps(value, ensure_ascii=False)) else cell


def _is_conversation(items: list[Any]) -> bool:
    if not all(isinstance(item, dict) for item in items):
        return False
    messages = [{key.lower(): value for key, value in item.items()} for item in items]
    return any(
        str(message.get("role", message.get("from"))).lower() in _ROLES and message.keys() & {"content", "value"}
        for message in messages
    )


def _to_json(text: str) -> str:
    parts: list[str] = []
    closers: list[str] = []  # What each open parenthesis ends with in JSON: "]" for a tuple, nothing for a call.
    position, after_value = 0, False
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None or token.lastgroup is None:
            raise ValueError("not a Python literal")
        position, kind, source = token.end(), token.lastgroup, token[token.lastgroup]
        if kind == "ignored":
            continue
        if source in ("]", "}", ")", ":"):
            parts.append(closers.pop() if source == ")" else source)
            after_value = source != ":"
            continue
        if after_value:
            parts.append(", ")
        after_value = kind in ("string", "number", "constant")
        if kind == "call" or source == "(":
            closers.append("" if kind == "call" else "]")
            parts.append("" if kind == "call" else "[")
        elif kind == "string":
            with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes such as \d.
                parts.append(json.dumps(ast.literal_eval(source)))
        elif kind == "number":
            parts.append(re.sub(r"\.(?!\d)", ".0", source))  # NumPy writes 1.0 as "1.".
        else:
            parts.append(_CONSTANTS.get(source, source))
    return "".join(parts)

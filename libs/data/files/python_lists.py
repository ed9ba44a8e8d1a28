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
_NUMPY_WORDS = {"nan": "None", "np.True_": "True", "np.False_": "False"}
# Strings are matched too, so that nothing inside one is rewritten.
_NUMPY_SYNTAX = re.compile(
    r"""(?P<value>'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+"|[]})])(?P<gap>\s++(?=['"[{a]))?
      | (?:array|np\.\w+)(?=\() | ,\s*+dtype=(?:\w++|'[^']*+') | nan | np\.True_ | np\.False_""",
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
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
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
    def as_python(found: re.Match[str]) -> str:
        """Adds the commas that NumPy leaves out, and turns array([1], dtype=object) into ([1])."""
        return found["value"] + "," * bool(found["gap"]) if found["value"] else _NUMPY_WORDS.get(found[0], "")

    with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes such as \d.
        return json.dumps(ast.literal_eval(_NUMPY_SYNTAX.sub(as_python, text)))

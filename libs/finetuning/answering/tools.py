"""Tools in `ladle chat`: reading their definitions, and turning calls and results into messages.

The model writes a call as text. It goes back into the history as a structured call, so that the chat template renders
it exactly as it did in training.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from libs.data import RecordError, read_json
from libs.data.chat.conversation import JsonText, Message
from libs.data.chat.parsing.tools import Tool, parse_tools
from libs.errors import UserError
from libs.generation.messages import tool_name


def read_tools(name: str) -> list[Tool]:
    """The definitions in a JSON file: a list of them, a single one, or an object that has them under "tools"."""
    value = read_json(Path(name).expanduser())
    try:
        tools = parse_tools(value.get("tools", value) if isinstance(value, dict) else value)
    except RecordError as error:
        raise UserError(f"--tools {name}: {error}.") from None
    if not tools or not all(isinstance(tool_name(tool), str) for tool in tools):
        raise UserError(
            f'--tools {name}: every tool needs a name. Write [{{"name": ..., "description": ..., "parameters": ...}}].'
        )
    return tools


def describe_call(call: dict[str, Any]) -> str:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    return f"{name}({', '.join(f'{key}={json.dumps(value, ensure_ascii=False)}' for key, value in arguments.items())})"


def result_message(call: dict[str, Any], text: str) -> Message:
    with suppress(ValueError, RecursionError):
        text = JsonText(text) if isinstance(json.loads(text), dict | list) else text
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": text}

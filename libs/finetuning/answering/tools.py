"""Tools in `ladle chat`: reading their definitions, and turning calls and results into messages.

The model writes a call as text. It goes back into the history as a structured call, so that the chat template renders
it exactly as it did in training.
"""

import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from libs.data import ChatTemplate, RecordError, read_json
from libs.data.chat.conversation import JsonText, Message
from libs.data.chat.parsing.tools import Tool, parse_tools
from libs.data.chat.rendering.probes import CALLER, TOOLS, USER
from libs.errors import UserError
from libs.generation.rewards.builtin import find_calls

logger = logging.getLogger(__name__)

# What templates write in front of a call's JSON, such as <tool_call>, [TOOL_CALLS][ or ```json.
_OPENER = re.compile(r"(?:<(?!/)[^<>\s]+>|\[[A-Z_]+\]|```(?:json)?|[\[\s])*\Z")


def read_tools(name: str) -> list[Tool]:
    """The definitions in a JSON file: a list of them, a single one, or an object that has them under "tools"."""
    value = read_json(Path(name).expanduser())
    try:
        tools = parse_tools(value.get("tools", value) if isinstance(value, dict) else value)
    except RecordError as error:
        raise UserError(f"--tools {name}: {error}.") from None
    if not tools or not all(isinstance(_name_of(tool), str) for tool in tools):
        raise UserError(
            f'--tools {name}: every tool needs a name. Write [{{"name": ..., "description": ..., "parameters": ...}}].'
        )
    return tools


def require_tool_template(template: ChatTemplate) -> None:
    if not (template.renders_tools and template.renders_calls and template.renders_results):
        raise UserError(
            f"--tools: the {template.name} would leave out the tools, their calls or their results. Pass a "
            "--chat_template that renders them, such as chatml."
        )
    if not any(arguments == {"query": "marker_argument"} for *_, arguments in find_calls(_example_call(template))):
        logger.warning(
            "The %s does not write a call as a JSON object with a name. So the model's calls are shown as text, and "
            "you are not asked for their results.",
            template.name,
        )


def assistant_message(text: str, tools: list[Tool] | None, history: list[Message]) -> Message:
    """The model's answer as a message, with any calls of `tools` in it as `tool_calls`."""
    names, reasoning_end = [_name_of(tool) for tool in tools or ()], text.rfind("</think>")
    found = [call for call in find_calls(text) if call[0] > reasoning_end and isinstance(call[2], dict)]
    # A model may call a tool that it was not given, and should hear so. But {"name": "Ann"} alone is no call.
    found = [call for call in found if names and (call[1] in names or (call[2] and isinstance(call[1], str)))]
    if not found:
        return {"role": "assistant", "content": text}
    earlier = sum(len(message.get("tool_calls", ())) for message in history)
    calls = [
        # Mistral's templates insist on an id of nine letters or digits.
        {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (_, name, arguments) in enumerate(found, earlier + 1)
    ]
    return {"role": "assistant", "content": _OPENER.sub("", text[: found[0][0]]), "tool_calls": calls}


def describe_call(call: dict[str, Any]) -> str:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    return f"{name}({', '.join(f'{key}={json.dumps(value, ensure_ascii=False)}' for key, value in arguments.items())})"


def result_message(call: dict[str, Any], text: str) -> Message:
    with suppress(ValueError, RecursionError):
        text = JsonText(text) if isinstance(json.loads(text), dict | list) else text
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": text}


def _name_of(tool: Tool) -> Any:
    return (tool["function"] if isinstance(tool.get("function"), dict) else tool).get("name")


def _example_call(template: ChatTemplate) -> str:
    with suppress(RecordError):
        return template.render([USER, CALLER], TOOLS)
    return ""

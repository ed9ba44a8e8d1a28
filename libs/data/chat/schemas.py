"""The ways that people write a fine-tuning record, all read into one form: transformers' messages."""

import json
from collections.abc import Mapping
from typing import Any

from libs.data.chat.conversation import Conversation, Message, RecordError, Untrained
from libs.data.files.text_files import encoding_fault, nests_too_deeply

__all__ = ["FIELDS", "Conversation", "Message", "RecordError", "Untrained", "parse_record", "plain_keys"]

MAX_MESSAGES = 4096
"""Each turn is rendered with all that came before it, so the work grows with the square of this."""

# The keys that each schema needs. The first that a record has is taken.
_SCHEMAS = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("text",),
)
FIELDS = sorted({key for schema in _SCHEMAS for key in schema} | {"system", "history", "tools", "input", "context"})
"""What a user's own column can be mapped to."""

_OPENING_KEYS = {schema[0] for schema in _SCHEMAS} - {"text"}
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_SWITCHES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


def plain_keys(record: Mapping[str, Any]) -> dict[str, Any]:
    """Keys in lower case without stray spaces. A null is a missing key, as tables cannot tell them apart."""
    plain: dict[str, Any] = {}
    for key, value in record.items():
        if value is not None and plain.setdefault(key.strip().lower(), value) != value:
            raise RecordError(f'the key "{key.strip().lower()}" is there twice, in different letter case')
    return plain


def parse_record(record: Mapping[str, Any], columns: Mapping[str, str]) -> Conversation | str:
    """A conversation, or plain text. `columns` maps fields to the user's own keys, in lower case."""
    plain = plain_keys(record)
    mapped = {field: plain[column] for field, column in columns.items() if column in plain}
    fields = {key: value for key, value in plain.items() if key not in columns.values()} | mapped
    found = [schema for schema in _SCHEMAS if all(key in fields for key in schema)]
    # A broken question and answer must not pass for plain text because the record has a "text" too.
    half_written = found == [("text",)] and any(key.strip().lower() in _OPENING_KEYS for key in record)
    if not found or (half_written and "text" not in mapped):
        keys = ", ".join(f"{key} (null)" if value is None else key for key, value in record.items())
        raise RecordError(
            f"its keys ({keys[:200]}) fit no schema. Use messages, conversations, instruction and output, "
            "prompt and completion, question and answer, or text; or name your own keys with "
            "--columns prompt=KEY,completion=KEY"
        )
    schema = max(found, key=lambda keys: len(mapped.keys() & keys))
    if schema == ("text",):
        return _plain_text(fields, on_request="text" in mapped)

    turns = [_message(raw) for raw in _raw_messages(fields, schema)]
    system = _text(fields.get("system", ""), "system")
    if system.strip() and not (turns and turns[0][0]["role"] == "system"):
        turns.insert(0, ({"role": "system", "content": system}, False))
    messages = [message for message, _ in turns]
    if not any(message["role"] == "assistant" for message in messages):
        raise RecordError("it has no assistant message, so there is nothing to train on")
    trained = [index for index, (_, in_loss) in enumerate(turns) if in_loss]
    return Conversation(messages, trained, _tools(fields.get("tools", fields.get("functions"))))


def _plain_text(fields: dict[str, Any], on_request: bool) -> str:
    if not on_request and fields.keys() >= {"relation", "h", "t"}:
        raise RecordError(
            "it is an OpenNRE relation record. The sft_llama_fsdp recipe reads files that have only those"
        )
    text = _text(fields["text"], "text")
    if not text.strip():
        raise RecordError('"text" is empty')
    return text


def _raw_messages(fields: dict[str, Any], schema: tuple[str, ...]) -> list[Any]:
    if len(schema) == 1:
        messages = _list(fields[schema[0]], schema[0])
    else:
        asks, answers = schema
        messages = []
        for pair in _list(fields.get("history", []), "history"):
            if not (isinstance(pair, list) and len(pair) == 2):
                raise RecordError('"history" must be a list of [question, answer] pairs')
            messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        messages += _prompt(fields, asks)
        if _is_messages(fields[answers]):
            messages += fields[answers]
        else:
            messages.append({"role": "assistant", "content": _text(fields[answers], answers)})
    if len(messages) > MAX_MESSAGES:
        raise RecordError(f"it has {len(messages):,} messages, over the limit of {MAX_MESSAGES:,}")
    return messages


def _prompt(fields: dict[str, Any], key: str) -> list[Any]:
    if _is_messages(fields[key]):  # Assistant turns inside a prompt are context.
        return [plain_keys(message) | {"weight": 0} for message in fields[key]]
    keys = (key, "input", "context")
    parts = [text for name in keys if (text := _text(fields.get(name, ""), name)).strip()]
    if not parts:
        raise RecordError(f'"{key}" is empty')
    return [{"role": "user", "content": "\n\n".join(parts)}]


def _is_messages(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, dict) and plain_keys(item).keys() & {"role", "from"} for item in value)
    )


def _message(raw: Any) -> tuple[Message, bool]:
    """The message, and whether it is in the loss. Keys such as `reasoning_content` go on to the template."""
    if not isinstance(raw, dict):
        raise RecordError(f'a message must be an object with "role" and "content", not {_brief(raw)}')
    message = plain_keys(raw)
    written = message.pop("role", None) or message.pop("from", None)
    if written is None:
        raise RecordError(f'a message has no "role": {_brief(raw)}')
    name = str(written).strip().lower()
    if name not in _ROLES:
        raise RecordError(f"role {_brief(written)} is not one of system, user, assistant, tool")
    role = _ROLES[name]
    content = message.pop("content") if "content" in message else message.pop("value", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if name == "function_call":
        content, calls = "", content
    if content is None and not calls and not {key.strip().lower() for key in raw} & {"content", "value"}:
        raise RecordError(f'a message has no "content": {_brief(raw)}')
    in_loss = _switch(message, "weight", default=True) & (not _switch(message, "mask", default=False))
    if role == "tool" and content is not None and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    message |= {"role": role, "content": _text("" if content is None else content, "content")}
    if calls := _tool_calls(calls):
        if role != "assistant":
            raise RecordError(f"a {role} message has tool calls, which only the assistant makes")
        message["tool_calls"] = calls
    return message, in_loss and role == "assistant"


def _switch(message: Message, key: str, default: bool) -> bool:
    if key not in message:
        return default
    value = message.pop(key)
    if (switch := _SWITCHES.get(str(value).strip().lower())) is None:
        raise RecordError(f'a message\'s "{key}" must be 0 or 1, not {_brief(value)}')
    return switch


def _tool_calls(value: Any) -> list[dict[str, Any]]:
    """Calls in OpenAI's form, with the arguments as an object whichever way they came."""
    value = _decoded(value, "a tool call") or []
    calls = []
    for raw in value if isinstance(value, list) else [value]:
        call = plain_keys(raw) if isinstance(raw, dict) else {}
        function = plain_keys(call["function"]) if isinstance(call.get("function"), dict) else call
        name = function.get("name")
        if not (name and isinstance(name, str)):
            raise RecordError(f'a tool call has no "name": {_brief(raw)}')
        arguments = function.get("arguments", function.get("parameters"))
        arguments = _decoded(arguments, f"the arguments of {name}")
        if arguments is not None and not isinstance(arguments, dict):
            raise RecordError(f"the arguments of {name} must be a JSON object, not {_brief(arguments)}")
        identity = {"id": call["id"]} if "id" in call else {}
        calls.append(identity | {"type": "function", "function": {"name": name, "arguments": arguments or {}}})
    return calls


def _tools(value: Any) -> list[dict[str, Any]] | None:
    value = _decoded(value, '"tools"') or []
    tools = value if isinstance(value, list) else [value]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RecordError(f'"tools" must be a list of JSON schemas, not {_brief(value)}')
    # Templates expect a function's schema inside this wrapper, which ShareGPT files leave out.
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _text(value: Any, key: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    if not _is_parts(value):
        raise RecordError(f'"{key}" must be text or a list of text parts, not {_brief(value)}')
    parts = [plain_keys(part) for part in value]
    for part in parts:
        if str(part.get("type", "text")).lower() not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise RecordError(f'"{key}" has a part that is not text: {_brief(part)}')
    return "".join(part["text"] for part in parts)


def _is_parts(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(part, dict) and plain_keys(part).keys() & {"type", "text"} for part in value
    )


def _list(value: Any, key: str) -> list[Any]:
    value = _decoded(value, f'"{key}"')
    if value is not None and not isinstance(value, list):
        raise RecordError(f'"{key}" must be a list, not {_brief(value)}')
    return value or []


def _decoded(value: Any, what: str) -> Any:
    """CSV cells, and several schemas, hold JSON as a string."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError):
        raise RecordError(f"{what} must be JSON, not {_brief(value)}") from None
    if nests_too_deeply(value) or encoding_fault(json.dumps(value, ensure_ascii=False)):
        raise RecordError(f"{what} is nested too deeply, or has half of a \\uD800-\\uDFFF pair")
    return value


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:60]}..."

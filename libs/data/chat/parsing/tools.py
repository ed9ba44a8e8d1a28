"""Tool definitions and tool calls, converted to OpenAI's form, which is what chat templates expect."""

from collections.abc import Iterator, Sequence
from typing import Any

from libs.data.chat.conversation import RecordError
from libs.data.chat.parsing.keys import Account
from libs.data.chat.parsing.values import brief, decoded

Tool = dict[str, Any]

_ARGUMENTS = ("arguments", "parameters", "args", "input")
CALL_KEYS = ("type", "id", "function", "name", *_ARGUMENTS)
"""The keys that make up a call. `--ignore_keys input` is about a record's "input", and must not empty its calls."""
ARROW_NULLS = "had nulls that Arrow adds to tool definitions and arguments, which were removed"

_NULLABLE_KEYWORDS = ("default", "const", "example", "strict", "examples")
_GEMINI_DECLARATIONS = ("functionDeclarations", "function_declarations")


def parse_tools(value: Any, flat_parameters: bool = False) -> list[Tool]:
    """With `flat_parameters`, a tool's "parameters" may be xLAM's: the properties, without a schema around them."""
    value = decoded(value, '"tools"') or []
    given = value if isinstance(value, list) else [value]
    if not all(isinstance(tool, dict) for tool in given):
        raise RecordError(f'"tools" must be a list of JSON schemas, not {brief(value)}')
    tools = []
    for tool in given:
        declarations = next((tool[key] for key in _GEMINI_DECLARATIONS if tool.get(key)), None)
        if declarations is not None:
            others = {key: item for key, item in tool.items() if key not in _GEMINI_DECLARATIONS and item is not None}
            tools += parse_tools(declarations) + parse_tools([others] if others else [])
        elif "input_schema" in tool:  # Anthropic's name for the parameters.
            function = {"parameters" if key == "input_schema" else key: tool[key] for key in tool if key != "type"}
            tools.append({"type": "function", "function": function})
        elif "type" in tool:
            tools.append(tool)
        else:
            parameters = tool.get("parameters")
            if flat_parameters and isinstance(parameters, dict) and not isinstance(parameters.get("type"), str):
                tool = tool | {"parameters": {"type": "object", "properties": parameters}}
            tools.append({"type": "function", "function": tool})
    return tools


class CallParser:
    """Parses the tool calls of one record.

    Arrow gives each object in a column the keys of all the others, as nulls, and `Dataset.to_json` writes those
    nulls out. A call would then teach the model the arguments of every other tool. So nulls are removed where
    the record shows that it went through Arrow. Elsewhere a null argument is meant, and is kept.
    """

    def __init__(self, account: Account, tools: list[Tool], went_through_arrow: bool) -> None:
        self._account, self._tools, self._went_through_arrow = account, tools, went_through_arrow
        self.names: dict[str, str] = {}
        """The tool's name for each call id so far."""

    def parse(self, value: Any) -> Iterator[tuple[dict[str, Any], bool]]:
        """Each call in `value`, and whether it is trained. `value` is a call or a list of calls, or either as JSON."""
        in_string = isinstance(value, str)
        value = decoded(value, "a tool call") or []
        for raw in value if isinstance(value, list) else [value]:
            yield self._call(raw, in_string)

    def _call(self, raw: Any, in_string: bool) -> tuple[dict[str, Any], bool]:
        account = self._account
        call = account.open(raw, keep=CALL_KEYS) if isinstance(raw, dict) else {}
        is_nested = isinstance(call.get("function"), dict)
        function = account.open(call.pop("function"), keep=CALL_KEYS) if is_nested else call
        name = function.pop("name", None)
        if not (name and isinstance(name, str)):
            raise RecordError(f'a tool call has no "name": {brief(raw)}')
        given = account.take(function, "arguments", *_ARGUMENTS)
        arguments = decoded(given, f"the arguments of {name}")
        if arguments is not None and not isinstance(arguments, dict):
            raise RecordError(f"the arguments of {name} must be a JSON object, not {brief(arguments)}")
        if self._went_through_arrow and isinstance(given, dict) and not in_string:  # Arrow leaves strings alone.
            arguments = _without_nulls(given, self._parameters(name))
            if arguments != given:
                account.notes.append(ARROW_NULLS)
        identity = {"id": call.pop("id")} if "id" in call else {}
        if identity:
            self.names[str(identity["id"])] = name
        call.pop("type", None)
        trained = account.take_switches(call)
        account.unused("tool call", call | function, {} if given is not None else {"arguments": "arguments"})
        return identity | {"type": "function", "function": {"name": name, "arguments": arguments or {}}}, trained

    def _parameters(self, name: str) -> Any:
        functions = (tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in self._tools)
        return next((function.get("parameters") for function in functions if function.get("name") == name), None)


def shows_arrow_nulls(messages: Sequence[Any], tools: Any) -> bool:
    """Whether a record has nulls that no person or API would write, and that Arrow does."""
    if _has_invalid_null(tools):
        return True
    if not all(isinstance(message, dict) and message.keys() == messages[0].keys() for message in messages):
        return False
    return any(message.get("role") == "user" and message.get("tool_calls", ()) is None for message in messages)


def without_arrow_nulls(value: Any, as_released: bool = False) -> Any:
    """`value` without any key that is null, at any depth. A message's null "content" stays."""
    if isinstance(value, list):
        return [without_arrow_nulls(item, as_released) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {"content"} if "role" in value or "from" in value else set()
    cleaned = {k: without_arrow_nulls(item, as_released) for k, item in value.items() if item is not None or k in kept}
    for key in () if as_released else _ARGUMENTS:
        if isinstance(cleaned.get(key), dict):  # A tool's "from" and "content" do not make a message.
            cleaned[key] = _without_nulls(cleaned[key], None)
    return cleaned


def _has_invalid_null(schema: Any) -> bool:
    if isinstance(schema, dict):
        return any(
            key not in _NULLABLE_KEYWORDS and (item is None or _has_invalid_null(item)) for key, item in schema.items()
        )
    return isinstance(schema, list) and any(map(_has_invalid_null, schema))


def _without_nulls(value: Any, schema: Any) -> Any:
    """Arguments without their nulls, except those that the tool's `schema` requires to be given."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [_without_nulls(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    return {
        key: _without_nulls(item, properties.get(key))
        for key, item in value.items()
        if item is not None or key in required
    }

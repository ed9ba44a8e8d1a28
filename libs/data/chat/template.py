"""A chat template, and what can be learnt about it by rendering a few made-up conversations.

Templates declare nothing: not where a turn ends, nor whether they render tool calls. So each of those is
found by looking for marker text in what they produce.
"""

import inspect
import json
import logging
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from libs.data.chat.schemas import Message, RecordError
from libs.data.files.text_files import read_json, read_text
from libs.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

logger = logging.getLogger(__name__)

BUILTIN_TEMPLATES = {path.stem: path for path in sorted(Path(__file__).parent.glob("templates/*.jinja"))}
_DEFAULT_TEMPLATE = "esft"

_SYSTEM = {"role": "system", "content": "marker_system"}
_USER = {"role": "user", "content": "marker_user"}
_ANSWER = {"role": "assistant", "content": "marker_answer"}
_CALL_ID = "call00001"  # Mistral's templates insist on nine letters or digits.
_CALL = {"name": "marker_tool", "arguments": {"query": "marker_argument"}}
_CALLER = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _CALL}],
}
_RESULT = {"role": "tool", "name": "marker_tool", "tool_call_id": _CALL_ID, "content": "marker_result"}
_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "A query."}},
    "required": ["query"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "marker_tool", "description": "marker_purpose", "parameters": _PARAMETERS},
    }
]


class ChatTemplate:
    """Sets the template on `tokenizer`, so that saving the tokenizer exports the one that training used.

    `source` is a built-in name, a file, or a model's name or folder. Without it, the tokenizer keeps its own.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerFast",
        source: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not tokenizer.is_fast:
            raise UserError(f"{tokenizer.name_or_path}: chat data needs a model that has a tokenizer.json.")
        if not source and not tokenizer.chat_template:
            source = _DEFAULT_TEMPLATE
            logger.info('The model has no chat template, so turns are "User: ..." and "Assistant: ...".')
        if source:
            tokenizer.chat_template = read_template(source)
        self.tokenizer, self.kwargs = tokenizer, dict(kwargs or {})
        self.name = f"chat template {source}" if source else "model's chat template"
        self.added_ids = frozenset(tokenizer.added_tokens_decoder)
        self._check_kwargs()
        self._arguments_as_text = self._content_as_null = False
        self.stop_token, self.after_stop = self._find_stop()
        self.renders_calls = self._choose_call_form()

    def render(
        self, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None, prompt: bool = False
    ) -> str:
        """The conversation as text; with `prompt`, followed by the header of the assistant's next turn."""
        messages = [self._in_call_form(message) if "tool_calls" in message else message for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False, **self.kwargs
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RecordError(f"the {self.name} fails on it: {error}") from None

    @property
    def stop_token_id(self) -> int | None:
        return self.tokenizer.convert_tokens_to_ids(self.stop_token) if self.stop_token else None

    @cached_property
    def start_token_id(self) -> int | None:
        """The token that only opens a sequence. SmolLM2's `bos_token` opens every turn, so it is not one."""
        repeats = self._ids(self._try([_USER, _ANSWER, _USER, _ANSWER])).count(self.tokenizer.bos_token_id) > 1
        return None if repeats else self.tokenizer.bos_token_id

    @cached_property
    def token_ids(self) -> list[int]:
        """The added tokens that the template writes."""
        texts = [self._try(messages) for messages in ([_USER, _ANSWER], [_SYSTEM, _USER, _ANSWER])]
        texts.append(self._try([_USER, _CALLER, _RESULT, _ANSWER], _TOOLS))
        return sorted(self.added_ids.intersection(self._ids("".join(texts))))

    @cached_property
    def renders_results(self) -> bool:
        return "marker_result" in self._try([_USER, _CALLER, _RESULT, _ANSWER], _TOOLS)

    @cached_property
    def renders_tools(self) -> bool:
        return "marker_purpose" in self._try([_USER, _ANSWER], _TOOLS)

    @cached_property
    def renders_system(self) -> bool:
        return _SYSTEM["content"] in self._try([_SYSTEM, _USER, _ANSWER])

    def _check_kwargs(self) -> None:
        reserved = {"messages", *inspect.signature(self.tokenizer.apply_chat_template).parameters}
        words = set(re.findall(r"\w+", str(self.tokenizer.chat_template)))
        for key in self.kwargs:
            if key in reserved - {"documents"}:
                raise UserError(f'--chat_template_kwargs: "{key}" is set for each example. Remove it.')
            if key not in words:
                raise UserError(f'--chat_template_kwargs: the {self.name} never reads "{key}". Remove it.')

    def _find_stop(self) -> tuple[str, str]:
        """The token that ends an assistant turn, if any, and the text that follows it."""
        try:
            text = self.render([_USER, _ANSWER])
        except RecordError as error:
            raise UserError(f"A question and its answer cannot be rendered: {error}.") from None
        if _USER["content"] not in text or _ANSWER["content"] not in text:
            raise UserError(f"The {self.name} leaves out the messages. Pass a Jinja chat template.")
        tail = text.rpartition(_ANSWER["content"])[2]
        added = [self.tokenizer.convert_ids_to_tokens(id_) for id_ in self._ids(tail) if id_ in self.added_ids]
        added = [token for token in added if token.strip() and token in tail]
        if not added:
            if unknown := re.search(r"<[^<>\s]+>", tail):
                raise UserError(
                    f"The {self.name} ends a turn with {unknown[0]}, which is not one of this model's "
                    f"tokens, so it would not learn to stop. Use --chat_template {_DEFAULT_TEMPLATE}, or a "
                    "template that ends turns with eos_token."
                )
            return "", ""
        # Some templates add eos_token after the last turn only. That ends the text, not the turn.
        between_turns = self._try([_USER, _ANSWER, _USER], prompt=True).partition(_ANSWER["content"])[2]
        eos = self.tokenizer.eos_token
        stop = eos if eos in added and eos in between_turns else added[0]
        return stop, tail.partition(stop)[2]

    def _choose_call_form(self) -> bool:
        """Finds a form of tool call whose arguments come out once as JSON, not quoted again or as Python."""
        for self._arguments_as_text in (False, True):
            for self._content_as_null in (False, True):
                text = self._try([_USER, _CALLER], _TOOLS)
                if "marker_argument" in text and not re.search(r"""{'query': 'marker|\\"marker_argument""", text):
                    return True
        return False

    def _in_call_form(self, message: Message) -> Message:
        if self._content_as_null and not message["content"]:
            message = message | {"content": None}
        if self._arguments_as_text:
            message = message | {"tool_calls": [_with_text_arguments(call) for call in message["tool_calls"]]}
        return message

    def _try(self, messages: Sequence[Message], tools: Any = None, prompt: bool = False) -> str:
        try:
            return self.render(messages, tools, prompt)
        except RecordError:
            return ""

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def read_template(source: str) -> str | dict[str, str]:
    """What `--chat_template` names. A model may have several templates, by name."""
    path = Path(source).expanduser()
    if source in BUILTIN_TEMPLATES:
        return read_text(BUILTIN_TEMPLATES[source])
    if path.is_file() and path.suffix.lower() != ".json":
        return read_text(path)
    if path.is_file():
        config = read_json(path)
        template = config.get("chat_template") if isinstance(config, dict) else None
        if not isinstance(template, str):
            raise UserError(f'--chat_template {source}: has no "chat_template" string.')
        return template
    choices = f"Give a Jinja file, a model's name or folder, or one of {', '.join(BUILTIN_TEMPLATES)}."
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and path.suffix not in (".jinja", ".j2", ".json")
    if not (path.is_dir() or is_hub_name):
        raise UserError(f"--chat_template {source}: no such file. {choices}")
    if template := _template_of_model(str(path)):
        return template
    raise UserError(f"--chat_template {source}: that model has no chat template. {choices}")


def _template_of_model(name: str) -> str | dict[str, str] | None:
    from transformers import AutoTokenizer

    for offline in (True, False):  # The cache first: without a network, asking the Hub takes minutes to fail.
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=offline, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
        else:
            return tokenizer.chat_template
    raise UserError(f"--chat_template {name}: is no file, and cannot be loaded as a model: {cause}")

"""Parses a generated answer into a message: its reasoning, its content and its tool calls.

A tokenizer that has a `response_template` is parsed by transformers. For any other, made-up turns are rendered to see
what the chat template writes around reasoning, and calls are found as JSON objects.
"""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any

from libs.data import ChatTemplate
from libs.data.chat.conversation import Message
from libs.data.chat.rendering.probes import ANSWER, CALLER, REASONING, TAG, TOOLS, USER, shared_start
from libs.data.images.processor import text_ids

logger = logging.getLogger(__name__)

Tools = list[dict[str, Any]] | None

# Models write these whether or not their template knows them.
_THINK_TAGS = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]
# What templates write in front of a call's JSON, such as <tool_call>, [TOOL_CALLS][ or ```json.
_CALL_OPENER = re.compile(r"(?:<(?!/)[^<>\s]+>|\[[A-Z_]+\]|```(?:json)?|[\[\s])*\Z")


def parse_answer(tokenizer: Any, prompt_ids: Sequence[int], ids: list[int], stopped: bool, tools: Tools) -> Message:
    """The message has "content", and may have "reasoning_content" and "tool_calls". `ids` include the stop token.

    Reasoning that never ends leaves no content. Where TRL would not parse at all, because there is neither a response
    template nor a tool, a finished <think> block also stays in the content: rewards for the format look for it there.
    """
    form, written = _form_of(tokenizer, str(tokenizer.chat_template)), ids[: len(ids) - stopped]
    prompt_ids = text_ids(prompt_ids)
    marked, text = tokenizer.decode(written), tokenizer.decode(written, skip_special_tokens=True)
    reasoning, rest = split_reasoning(form.open_reasoning(tokenizer.decode(prompt_ids)) + marked, form.markers)
    template = tokenizer.response_template or (form.trl_template if tools else None)
    if template and rest is not None:
        # A malformed call stays in the content, as text.
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            message = tokenizer.parse_response(ids, template, prefix=list(prompt_ids), tools=tools)
            for function in (call["function"] for call in message.get("tool_calls", ())):
                function.update(name=str(function["name"]), arguments=dict(function.get("arguments") or {}))
            _require_encodable(message)
            stop = tokenizer.decode(ids[len(written) :])
            return {"role": "assistant"} | message | {"content": message.get("content", "").removesuffix(stop)}

    message = {"role": "assistant", "content": text}
    if reasoning is not None:
        message |= {"reasoning_content": form.without_special_tokens(reasoning)} if reasoning.strip() else {}
        if rest is None or form.answer_lead not in rest:
            message["content"] = ""
        elif template or tools or "</think>" not in text:
            message["content"] = form.content_of(rest)
    elif form.answer_lead and form.answer_lead in marked:
        message["content"] = form.content_of(marked)
    return _with_calls(message, tools) if tools else message


def for_history(answer: Message, history: list[Message]) -> Message:
    """The parsed answer as the chat template takes it: with its reasoning only once, and an id for each call."""
    if "</think>" in answer["content"]:
        answer.pop("reasoning_content", None)
    earlier = sum(len(message.get("tool_calls", ())) for message in history)
    for number, call in enumerate(answer.get("tool_calls", ()), earlier + 1):
        call.setdefault("id", f"call{number:05}")  # Mistral's templates insist on nine letters or digits.
    return answer | {"content": answer["content"].strip()}


def with_variables(template: ChatTemplate, variables: Mapping[str, Any]) -> ChatTemplate:
    """`template`, with a record's or a request's own chat_template_kwargs on top of its own."""
    merged = {**template.kwargs, **variables}
    return template if merged == template.kwargs else ChatTemplate(template.tokenizer, None, merged)


def split_reasoning(text: str, markers: Sequence[tuple[str, str]] = _THINK_TAGS) -> tuple[str | None, str | None]:
    """The reasoning, or None if there is none, and the text after it, or None if the reasoning never ends."""
    for opener, closer in markers:
        # A prompt may end with <think>, and then the answer has only the closing tag.
        start = text.rfind(opener)
        if start < 0 and not (closer in text and (opener, closer) in _THINK_TAGS):
            continue
        end = text.rfind(closer) if (opener, closer) in _THINK_TAGS else text.find(closer, start)
        if end < start:
            return text.partition(opener)[2], None
        return text[:end].split(opener, 1)[-1], text[end + len(closer) :]
    return None, text


def find_calls(text: str) -> list[tuple[int, str, Any]]:
    """The tool calls that `text` has as JSON objects: where each starts, its name and its arguments."""
    calls, position = [], 0
    while (start := text.find("{", position)) >= 0:
        try:
            value, position = json.JSONDecoder().raw_decode(text, start)
            arguments = value.get("arguments", value.get("parameters"))
            if "name" in value and (arguments is not None or len(value) == 1):
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments or {}
                _require_encodable([value["name"], arguments])
                calls.append((start, value["name"], arguments))
        except (ValueError, RecursionError):
            position = start + 1
    return calls


def tool_name(tool: dict[str, Any]) -> Any:
    return (tool["function"] if isinstance(tool.get("function"), dict) else tool).get("name")


def _require_encodable(parsed: Any) -> None:
    r"""JSON can spell half of a surrogate pair, as in "\ud83d", on which a tokenizer fails. That is a `ValueError`."""
    json.dumps(parsed, ensure_ascii=False, default=str).encode()


def _with_calls(message: Message, tools: list[dict[str, Any]]) -> Message:
    text, names = message["content"], list(map(tool_name, tools))
    found = [call for call in find_calls(text) if isinstance(call[1], str) and isinstance(call[2], dict)]
    # A model may call a tool that it was not given, and should hear so. But {"name": "Ann"} alone is no call.
    if not (found := [call for call in found if call[1] in names or call[2]]):
        return message
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}} for _, name, arguments in found]
    return message | {"content": _CALL_OPENER.sub("", text[: found[0][0]]), "tool_calls": calls}


class _Form:
    """What a chat template writes in an assistant's turn. The examples are gpt-oss's."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        prompt, plain = self._render(add_generation_prompt=True), self._render(ANSWER)
        self._header = prompt[: shared_start(prompt, plain)]
        """What comes between the question and the answer: <|end|><|start|>assistant"""
        self.markers = _THINK_TAGS
        """What opens and closes reasoning: <|channel|>analysis<|message|> and <|end|>"""
        self.answer_lead = ""
        """What opens the content: <|channel|>final<|message|>"""
        reasoned = dict.fromkeys(("reasoning_content", "thinking", "reasoning", "thought"), REASONING)
        for turn in (ANSWER, CALLER):  # Gemma 4 keeps reasoning only in a turn that calls a tool.
            opener, _, after = self._render(turn | reasoned).removeprefix(self._header).partition(REASONING)
            if (closer := re.match(rf"\s*({TAG})", after)) and opener.strip() and closer[1] != "</think>":
                self.markers = [(opener.strip(), closer[1]), *_THINK_TAGS]
                self.answer_lead = plain.removeprefix(self._header).partition(ANSWER["content"])[0].strip()
                break

    def open_reasoning(self, prompt: str) -> str:
        """The reasoning, with its opening marker, that `prompt` ends in. Empty if the prompt ends outside any."""
        turn = prompt.rpartition(self._header.removesuffix("<think>") or "\n")[2].lstrip()
        for opener, closer in self.markers:
            if turn.startswith(opener) and closer not in turn:
                return turn
            if prompt.rstrip().endswith(opener):
                return opener
        return ""

    def content_of(self, text: str) -> str:
        return self.without_special_tokens(text.rpartition(self.answer_lead)[2] if self.answer_lead else text)

    def without_special_tokens(self, text: str) -> str:
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return self._tokenizer.decode(ids, skip_special_tokens=True).strip()

    @cached_property
    def trl_template(self) -> dict[str, Any] | None:
        """For a template that does not write calls as JSON, the response template that TRL has for it, if any."""
        call = CALLER["tool_calls"][0]["function"]
        if any(found[1:] == (call["name"], call["arguments"]) for found in find_calls(self._render(CALLER))):
            return None
        try:
            from trl.chat_template_utils import add_response_schema

            return add_response_schema(SimpleNamespace(chat_template=self._tokenizer.chat_template)).response_template
        except (ImportError, ValueError):
            logger.warning(
                "The model's tool calls stay text, because its chat template does not write them as JSON and its "
                "tokenizer has no response_template. `pip install trl` adds one for many models."
            )
            return None

    def _render(self, *turns: Message, **options: bool) -> str:
        """What follows the user's message."""
        tools = TOOLS if any("tool_calls" in turn for turn in turns) else None
        try:
            text = self._tokenizer.apply_chat_template([USER, *turns], tools=tools, tokenize=False, **options)
        except Exception:  # There may be no template, and a template can refuse a turn in any way.
            return ""
        return text.partition(USER["content"])[2]


@lru_cache(maxsize=2)
def _form_of(tokenizer: Any, chat_template: str) -> _Form:
    """A tokenizer's `chat_template` can be replaced, so it is part of the cache's key."""
    return _Form(tokenizer)

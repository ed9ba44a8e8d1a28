"""Messages and their content parts, as OpenAI, ShareGPT, Anthropic, Gemini and LLaMA-Factory write them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from libs.data.chat.conversation import JsonText, Message, RecordError, Untrained
from libs.data.chat.parsing.keys import REASONING_KEYS, Account, advice
from libs.data.chat.parsing.tools import CALL_KEYS, CallParser, parse_tools
from libs.data.chat.parsing.values import as_list, as_switch, as_text, brief, plain_keys
from libs.data.images.files import source_of

IMAGE_TAG = "<image>"
"""Stands in a text for the next of the record's images."""

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
}
_CONTENT_KEYS = ("content", "value", "parts")
_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("reasoning", "thinking")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_CALL_TYPES = ("tool_call", "tool_use", "function_call")
# Gemini's parts have no "type": the key that they have says what they are.
_GEMINI_CALLS, _GEMINI_RESULTS = ("functioncall", "function_call"), ("functionresponse", "function_response")
_PART_KEYS = (*CALL_KEYS, "text", "value", "content", "response")
_TEXT_PART_KEYS = {"type", "text", "value", "cache_control", "annotations", "citations", "_meta"}
_MEDIA_PAYLOADS = {"image", "image_url", "audio", "audio_url", "input_audio", "video", "video_url", "source", "data"}
_ANSWER_HAS_IMAGE = "an assistant message has an image, and a model can write only text"
_MISSING_FROM_MESSAGE = {"reasoning": "reasoning", "tool_calls": "tool_calls", "tools": "tools"}


@dataclass
class Turn:
    """One parsed message, built up piece by piece, and what the file says about training it."""

    message: Message
    trained: bool = False
    untrained: list[Untrained] = field(default_factory=list)

    def add(self, key: Literal["content", "reasoning_content", "tool_calls"], piece: Any, trained: bool = True) -> None:
        """Appends text, or a list of calls, to `message[key]`."""
        if not piece:
            return
        before = self.message.get(key) or piece[:0]
        if before and key == "reasoning_content":
            before += "\n\n"
        self.message[key] = before + piece
        if not trained:
            self.untrained.append(Untrained(key, len(before), len(before) + len(piece)))

    def start_with(self, text: str) -> None:
        """Puts `text`, which is not trained, in front of the content."""
        self.message["content"] = text + self.message["content"]
        for at, (key, start, stop) in enumerate(self.untrained):
            if key == "content":
                self.untrained[at] = Untrained(key, start + len(text), stop + len(text))
        if text:
            self.untrained.insert(0, Untrained("content", 0, len(text)))

    @property
    def has_trained_piece(self) -> bool:
        if not (self.trained and self.untrained):
            return self.trained
        for key in ("content", "reasoning_content", "tool_calls"):
            whole = self.message.get(key) or ""
            gaps = _outside([piece[1:] for piece in self.untrained if piece.key == key], len(whole))
            if any(key == "tool_calls" or whole[start:stop].strip() for start, stop in gaps):
                return True
        return False


class MessageParser:
    """Parses the messages of one record, in order."""

    def __init__(self, account: Account, calls: CallParser) -> None:
        self._account, self._calls = account, calls
        self.tools: list[dict[str, Any]] = []
        """Tool definitions that were inside messages, under the key of `--columns tools=KEY`."""
        self.expects_images = False
        """Whether a content part stands for one of the record's images."""

    def parse(self, raw: Any) -> list[Turn]:
        """Usually one turn. Anthropic and Gemini put tool results inside a user's message, and each becomes a turn."""
        if not isinstance(raw, dict):
            raise RecordError(f'a message must be an object with "role" and "content", not {brief(raw)}')
        account = self._account
        keys = account.open(raw)
        written = account.take(keys, "role", "role") or keys.pop("from", "user" if "parts" in keys else None)
        if written is None:
            raise RecordError(
                f'a message has no "role": {brief(raw)}. If another key holds the role, pass --columns role=KEY'
            )
        name = str(written).strip().lower()
        if name not in _ROLES:
            raise RecordError(f"role {brief(written)} is not one of system, user, assistant, tool")
        role = _ROLES[name]
        content = account.take(keys, "content", *_CONTENT_KEYS)
        calls = account.take(keys, "tool_calls", "tool_calls") or keys.pop("function_call", None)
        if name == "function_call":
            content, calls = "", content or calls
        spellings = {*_CONTENT_KEYS, account.columns.get("content")}
        if content is None and not calls and not {key.strip().lower() for key in raw} & spellings:
            raise RecordError(
                f'a message has no "content": {brief(raw)}. If another key holds the text, pass --columns content=KEY'
            )

        turn = Turn({"role": role, "content": ""})
        if role == "assistant" and keys:
            self.add_reasoning(turn, account.take(keys, "reasoning"))
            self._take_reasoning(turn, keys)
        marks = account.take_images(keys) if keys else []
        results = self._add_content(turn, content) if content is not None else []
        if marks:
            place_images([turn.message], marks)
        self.add_calls(turn, calls)
        if role != "assistant" and (len(turn.message) > 2):
            what = "tool calls" if "tool_calls" in turn.message else "reasoning"
            raise RecordError(f"a {role} message has {what}, which only the assistant's messages can have")
        turn.trained = role == "assistant"
        if keys:
            self._take_other_keys(turn, keys)
        if role == "assistant" and (turn.untrained or not turn.trained):
            account.remarks.append("have assistant turns, or parts of turns, that the file switches off")
        if not results:
            return [turn]
        if role == "assistant":
            raise RecordError("an assistant message has a tool result, which belongs in a user or tool message")
        if turn.message["content"]:
            return [*results, turn]
        return [Turn(turn.message | result.message) for result in results]

    def text(self, value: Any, key: str) -> str:
        """The text of a value that may hold nothing else: a string, a number, or a list of text parts."""
        if (text := as_text(value)) is not None:
            return text
        if not isinstance(value, list):
            raise RecordError(f'"{key}" must be text or a list of text parts, not {brief(value)}')
        turn = Turn({"role": "user", "content": ""})
        if self._add_parts(turn, value, key) or len(turn.message) > 2:
            raise RecordError(f'"{key}" has a part that is not text: {brief(value)}')
        return turn.message["content"]

    def add_reasoning(self, turn: Turn, value: Any) -> None:
        if value is not None:
            turn.add("reasoning_content", self.text(value, "reasoning"))

    def add_calls(self, turn: Turn, value: Any, trained: bool = True) -> None:
        if value:
            for call, call_trained in self._calls.parse(value):
                turn.add("tool_calls", [call], trained and call_trained)

    def _take_reasoning(self, turn: Turn, keys: dict[str, Any]) -> None:
        for key in REASONING_KEYS:
            value = keys.get(key)
            # Servers often write the same reasoning under two of these keys.
            if value and isinstance(value, str) and turn.message.setdefault("reasoning_content", value) == value:
                del keys[key]

    def _take_other_keys(self, turn: Turn, keys: dict[str, Any]) -> None:
        account, role = self._account, turn.message["role"]
        account.refuse_media(keys)
        self.tools += parse_tools(account.take(keys, "tools"))
        if role == "assistant":
            turn.trained = account.take_switches(keys)
            if details := account.take(keys, "", "train_detail", "training_details"):
                turn.untrained += _outside_trained_ranges(as_list(details, "train_detail"), turn.message["content"])
        else:
            account.take_context_switches(keys)
        if keys.get("reasoning_content") not in (None, "") or "reasoning_content" in keys.keys() & turn.message.keys():
            # It is not text, or not the assistant's, or not the reasoning that was taken. The template must not see it.
            account.unused("message", {"reasoning_content": keys.pop("reasoning_content")})
        fields = _MISSING_FROM_MESSAGE if role == "assistant" else {"tools": "tools"}
        if not turn.message["content"]:
            fields = fields | {"answer": "content", "context": "content"}
        for key, value in keys.items():
            if key in ("role", "content", "tool_calls"):  # The user mapped another key to take this one's place.
                account.unused("message", {key: value})
                continue
            turn.message[key] = value
            if value not in ("", [], {}) and not account.template_keys.get((role, key)):
                account.template_keys[role, key] = advice("message", key, value, fields)

    def _add_content(self, turn: Turn, content: Any) -> list[Turn]:
        """Adds `content` to `turn`, and returns the tool results that were among its parts."""
        role = turn.message["role"]
        if role == "tool" and not _has_result_parts(content):
            turn.message["content"] = self._result_text(content)
        elif isinstance(content, list):
            return self._add_parts(turn, content, "content")
        else:
            turn.add("content", self.text(content, "content"))
        return []

    def _add_parts(self, turn: Turn, parts: list[Any], key: str) -> list[Turn]:
        account, results = self._account, []
        for raw in parts:
            if not isinstance(raw, dict):
                if len(parts) > 1 or (text := as_text(raw)) is None:
                    raise RecordError(f'"{key}" must be text or a list of text parts, not {brief(parts)}')
                raw = {"text": text}
            part = account.open(raw, keep=_PART_KEYS)
            kind = str(part.pop("type", "")).lower()
            if as_switch(part.get("thought")) is not None and as_switch(part.pop("thought")):
                kind = "thinking"
            if account.ignores(kind) or (account.ignored and not (kind or part)):
                continue
            trained = True
            if turn.message["role"] == "assistant":
                trained = account.take_switches(part)
            else:
                account.take_context_switches(part)

            if kind in _CALL_TYPES:  # The part is the call itself, unless it wraps one.
                wrapped = account.take(part, "", "value", kind)
                self.add_calls(turn, wrapped or part or raw, trained)
                part = part if wrapped else {}
            elif not kind and (call := account.take(part, "", *_GEMINI_CALLS)):
                self.add_calls(turn, call, trained)
            elif kind == "tool_result":
                results.append(self._result(part, "tool_use_id", "content"))
            elif not kind and isinstance(response := account.take(part, "", *_GEMINI_RESULTS), dict):
                inner = account.open(response, keep=_PART_KEYS)
                results.append(self._result(inner, "id", "response"))
                part |= inner
            elif kind in _IMAGE_TYPES and account.add_image:
                if turn.message["role"] == "assistant":
                    raise RecordError(_ANSWER_HAS_IMAGE)
                turn.add("content", account.mark(part) if source_of(part) else IMAGE_TAG)
                self.expects_images |= not source_of(part)
                continue
            elif kind == "redacted_thinking":
                account.notes.append("have encrypted reasoning (redacted_thinking), which was left out")
                continue
            else:
                is_reasoning = kind in _REASONING_TYPES
                text = account.take(part, "", "text", "value", *(_REASONING_TYPES if is_reasoning else ()))
                if not (isinstance(text, str) and (is_reasoning or kind in ("", *_TEXT_TYPES))):
                    name = kind or next(iter(part), "")
                    way_out = f". To train without such parts, pass --ignore_keys {name}" if name else ""
                    raise RecordError(f'"{key}" has a part that is not text: {brief(raw)}{way_out}')
                turn.add("reasoning_content" if is_reasoning else "content", text, trained)
            account.refuse_media(part)
            account.unused("content part", part)
        return results

    def _result(self, part: dict[str, Any], id_key: str, content_key: str) -> Turn:
        content = self._account.take(part, "", content_key, "value")
        message = {"role": "tool", "content": "" if content is None else self._result_text(content)}
        if id_key in part:
            message["tool_call_id"] = part.pop(id_key)
        if name := part.pop("name", None) or self._calls.names.get(str(message.get("tool_call_id"))):
            message["name"] = name
        return Turn(message)

    def _result_text(self, content: Any) -> str:
        """A tool's result as text. Rows of data become JSON, whole, even if they have a column named "text"."""
        if isinstance(content, str):
            return content
        if isinstance(content, list) and content and all(isinstance(item, dict) for item in content):
            parts = [plain_keys(item) for item in content]
            if all(_is_text_part(part, alone=len(parts) == 1) for part in parts) or any(map(_is_media_part, parts)):
                return self.text(content, "content")
        text = json.dumps(content, ensure_ascii=False, default=str)
        return JsonText(text) if isinstance(content, dict | list) else text


def place_images(messages: list[Message], marks: list[str]) -> None:
    """Puts `marks` where the messages have tags, or else in front of the first question."""
    asked = [message for message in messages if message["role"] != "assistant"]
    if not asked:
        raise RecordError(_ANSWER_HAS_IMAGE)
    if not (tags := sum(message["content"].count(IMAGE_TAG) for message in asked)):
        first = next((message for message in asked if message["role"] == "user"), asked[0])
        first["content"] = "".join(marks) + first["content"]
    elif tags != len(marks):
        raise RecordError(f"it has {len(marks)} image(s), but its messages have places for {tags}")
    else:
        left = iter(marks)
        for message in asked:
            if IMAGE_TAG in message["content"]:
                message["content"] = re.sub(IMAGE_TAG, lambda _: next(left), message["content"])


def is_messages(value: Any, account: Account) -> bool:
    """Whether `value` is a list of objects that each have a role."""
    if not (isinstance(value, list) and value):
        return False
    role_keys = {"role", "from", account.columns.get("role")}
    return all(isinstance(item, dict) and plain_keys(item).keys() & role_keys for item in value)


def is_conversation(value: Any, account: Account) -> bool:
    """A stricter test, for a key of unknown meaning: a list of flights has "from" too, but no assistant."""
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        return False
    return any(role_of(item, account) == "assistant" for item in value)


def ends_with_answer(value: Any, account: Account) -> bool:
    return isinstance(value, list) and is_conversation(value[-1:], account)


def role_of(message: dict[str, Any], account: Account) -> str | None:
    """The role of a message that has not been parsed, under its usual name."""
    role_keys = {"role", "from", account.columns.get("role")}
    written = (role for key, role in message.items() if key.strip().lower() in role_keys and isinstance(role, str))
    return next(filter(None, (_ROLES.get(role.strip().lower()) for role in written)), None)


def _has_result_parts(content: Any) -> bool:
    parts = [plain_keys(item) for item in content if isinstance(item, dict)] if isinstance(content, list) else []
    return any(part.get("type") == "tool_result" or part.keys() & _GEMINI_RESULTS for part in parts)


def _is_text_part(part: dict[str, Any], alone: bool) -> bool:
    is_typed = str(part.get("type")).lower() in _TEXT_TYPES
    has_text = isinstance(part.get("text", part.get("value")), str)
    return has_text and (part.keys() <= _TEXT_PART_KEYS if is_typed else alone and part.keys() == {"text"})


def _is_media_part(part: dict[str, Any]) -> bool:
    kind = str(part.get("type")).lower()
    is_media = any(word in kind for word in ("image", "audio", "video"))
    return is_media and (len(part) == 1 or bool(part.keys() & {"value", *_MEDIA_PAYLOADS}))


def _outside_trained_ranges(details: list[Any], content: str) -> list[Untrained]:
    """Axolotl's "train_detail" lists character ranges, with inclusive ends. Only those marked "train" are trained."""
    ranges = []
    for detail in details:
        keys = plain_keys(detail) if isinstance(detail, dict) else {}
        start, last, trained = keys.get("begin_offset"), keys.get("end_offset"), as_switch(keys.get("train"))
        if not (isinstance(start, int) and isinstance(last, int) and 0 <= start <= last) or trained is None:
            raise RecordError(f'"train_detail" needs "begin_offset", "end_offset" and "train", not {brief(detail)}')
        if trained:
            ranges.append((min(start, len(content)), last + 1))
    return [Untrained("content", *gap) for gap in _outside(ranges, len(content))]


def _outside(ranges: list[tuple[int, int]], length: int) -> Iterator[tuple[int, int]]:
    """The stretches of `range(length)` that none of `ranges` covers."""
    position = 0
    for start, stop in [*sorted(ranges), (length, length)]:
        if position < start:
            yield position, start
        position = max(position, stop)

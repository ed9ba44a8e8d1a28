"""Checks that every piece of a conversation is in the text that the chat template made of it.

A template can lose a piece in two ways, and each has its own check:

- By its place in the conversation: a second system message, or the text beside a tool call. Searching for the real
  text would miss this whenever the same words stand elsewhere. So a conversation of the same shape, with a unique
  marker for each piece, is rendered too. Most data has few shapes, so the result is kept for the next record.
- By what it says: a template may cut a long text, or remove what stands between two tags. So the real text is
  searched for as well.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

from libs.data.chat.conversation import IMAGE_MARK, Conversation, Message, RecordError
from libs.data.chat.rendering import probes
from libs.data.chat.rendering.reasoning import CLOSE_TAG, inline_block, split_inline
from libs.data.chat.rendering.renderer import Renderer
from libs.data.chat.rendering.turns import Layout, render_turn
from libs.errors import UserError

_MAX_KEPT_SHAPES, _MAX_KEPT_MESSAGES = 4096, 128
_MARKER = re.compile(r"marker_(\d+)_([a-z]+)_(\d+)_")
_UNICODE_ESCAPE = re.compile(r"\\+u([0-9a-fA-F]{4})")
_PUNCTUATION = re.compile(r"\\+[nrtbf]|&#?\w{1,6};|[\W_]")

_NAMES = {
    "system": "a system message",
    "user": "a user message",
    "assistant": "an answer",
    "tool": "a tool result",
    "beside": "text beside a tool call",
    "reasoning": "reasoning",
    "call": "a tool call",
    "arguments": "a tool call with arguments",
}
_INLINE = (
    "have reasoning, for which the template has no place, so it is written between <think> and </think> in front of "
    "the answer"
)


# These two are made for every message of every record, and plain tuples are the quickest to make.
_Shape = tuple[str, bool, str, int]
"""A message without its words: its role, whether it has text, where its reasoning is ("key", "inline" or ""), and
its number of tool calls."""
_Piece = tuple[str, int, str]
"""A key of `_NAMES`, the number of the tool call that the piece belongs to (otherwise 0), and the piece's text."""


class CoverageCheck:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._kept_markers = lru_cache(_MAX_KEPT_SHAPES)(self._markers)
        self._knows_reasoning = bool(renderer.reasoning.key) or "think>" in str(renderer.tokenizer.chat_template)

    def check(self, example: Conversation, layouts: Sequence[Layout], notes: list[str]) -> None:
        """Adds a note for each kind of piece that is missing. Missing reasoning or calls that are trained raise."""
        described = [_describe(message) for message in example.messages[: layouts[-1].turns[-1].message + 1]]
        if not self._knows_reasoning and "key" in [reasoning for (_, _, reasoning, _), _ in described]:
            notes.append(_INLINE)
        for layout in layouts:
            self._check_layout(example, described[: layout.turns[-1].message + 1], layout, notes)

    def _check_layout(
        self, example: Conversation, described: list[tuple[_Shape, list[_Piece]]], layout: Layout, notes: list[str]
    ) -> None:
        tools = example.tools or []
        find_markers = self._kept_markers if len(described) <= _MAX_KEPT_MESSAGES else self._markers
        markers = find_markers(tuple([shape for shape, _ in described]), len(tools))
        whole = _Text(layout.text)
        turns = {turn.message: turn for turn in layout.turns}
        trained = set(example.trained)
        for index, (_, pieces) in enumerate(described):
            turn = turns.get(index)
            text = _Text(layout.text[turn.start : turn.stop]) if turn else whole
            for kind, number, words in pieces:
                has_place = markers is None or (index, kind, number) in markers
                if has_place and text.contains(self._renderer.unwrap_result(words) if kind == "tool" else words):
                    continue
                if turn and kind == "reasoning":
                    raise self._lost_reasoning(index, has_place)
                if turn and kind == "call":
                    raise RecordError(
                        f"the {self._renderer.name} drops its call of {words} (--chat_template chatml keeps every call)"
                    )
                if kind == "reasoning" and index in trained:
                    continue  # The turn's own text has the reasoning. A server drops it from later prompts too.
                where = " in an earlier turn" if not turn and example.messages[index]["role"] == "assistant" else ""
                fate = "alters" if has_place else "leaves out"
                notes.append(f"have {_NAMES[kind]}{where}, which the template {fate}")
        for number, tool in enumerate(tools):
            if markers is not None and (0, "definition", number) not in markers:
                notes.append("define tools, which the template leaves out")
            elif not all(map(whole.contains, _definition_texts(tool))):
                notes.append("define a tool, of which the template leaves out a parameter or a description")

    def _lost_reasoning(self, index: int, has_place: bool) -> Exception:
        name = self._renderer.name
        if has_place:
            return RecordError(f"the {name} drops part of the reasoning in message {index + 1}")
        return UserError(
            f"the {name} would drop the reasoning in message {index + 1}, so it could not be trained. Pass a "
            "--chat_template that renders it, such as chatml, or train without it by passing --ignore_keys reasoning."
        )

    def _markers(self, shapes: tuple[_Shape, ...], tools: int) -> frozenset[tuple[int, str, int]] | None:
        """The (message, kind, number) of each piece that the template writes in a conversation of this shape."""
        try:
            text, _, stop = render_turn(self._renderer, _marked(shapes, tools), len(shapes) - 1, [])
        except RecordError:  # The template needs something that only the real messages have.
            return None
        return frozenset((int(at), kind, int(number)) for at, kind, number in _MARKER.findall(text, 0, stop))


class _Text:
    """Rendered text, searched for pieces that mostly come in order."""

    def __init__(self, text: str) -> None:
        self._text, self._position = text, 0

    def contains(self, piece: str) -> bool:
        piece = piece.strip()
        position = self._text.find(piece, self._position)
        if position >= 0:
            self._position = position
            return True
        return piece in self._text or _letters(piece) in self._letters

    @cached_property
    def _letters(self) -> str:
        return _letters(self._text)


def _letters(text: str) -> str:
    """The letters and digits of `text`, which stay the same when a template escapes it as JSON, Python or XML."""
    return _PUNCTUATION.sub("", _UNICODE_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), text))


def _describe(message: Message) -> tuple[_Shape, list[_Piece]]:
    role, texts, calls = message["role"], [message["content"]], message.get("tool_calls", ())
    if "\ufffc" in texts[0]:
        texts = IMAGE_MARK.split(texts[0])[::2]
    pieces: list[_Piece] = []
    form = ""
    if role == "assistant":
        if message.get("reasoning_content", "").strip():
            pieces, form = [("reasoning", 0, message["reasoning_content"])], "key"
        elif CLOSE_TAG in message["content"]:
            before, reasoning, after = split_inline(message["content"])
            texts = [before, after]
            if reasoning.strip():
                pieces, form = [("reasoning", 0, reasoning)], "inline"
    said = [("beside" if calls else role, 0, text) for text in texts if text.strip()]
    pieces += said
    for number, call in enumerate(calls):
        pieces.append(("call", number, call["function"]["name"]))
        pieces += [("arguments", number, text) for text in _strings(call["function"]["arguments"])]
    return (role, bool(said), form, len(calls)), pieces


def _strings(value: Any) -> Iterator[str]:
    """The keys, strings and whole numbers in a call's arguments. Templates spell other values in several ways."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from _strings(item)
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield str(value)


def _definition_texts(schema: Any) -> Iterator[str]:
    """The names, descriptions and allowed values in a tool's JSON schema. Templates may reword the rest."""
    if isinstance(schema, dict):
        for key, value in schema.items():
            if key in ("name", "description", "enum") and not isinstance(value, dict):
                yield from _strings(value)
            elif isinstance(value, dict):
                yield from value if key == "properties" else ()
                yield from _definition_texts(value)


def _marked(shapes: Sequence[_Shape], tools: int) -> Conversation:
    """A conversation of the given shape, in which every piece is a marker that names the piece."""

    def marker(index: int, kind: str, number: int = 0) -> str:
        return f"marker_{index}_{kind}_{number}_"

    messages: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    for index, (role, has_text, reasoning, calls) in enumerate(shapes):
        message: Message = {"role": role, "content": marker(index, "beside" if calls else role) if has_text else ""}
        if reasoning == "key":
            message["reasoning_content"] = marker(index, "reasoning")
        elif reasoning:
            message["content"] = inline_block(marker(index, "reasoning")) + message["content"]
        if calls:
            message["tool_calls"] = [
                probes.call(f"c{index:04}{at:04}", marker(index, "call", at), marker(index, "arguments", at))
                for at in range(calls)
            ]
            unanswered = message["tool_calls"][::-1]
        elif role == "tool" and unanswered:
            message["tool_call_id"] = unanswered.pop()["id"]
        messages.append(message)
    definitions = [probes.tool(marker(0, "definition", number), "A tool.") for number in range(tools)]
    return Conversation(messages, [], definitions or None)

"""Finds out whether a Jinja chat template is simple enough to be written in another language, by running it.

A prompt is taken as a row of pieces: a system message, tools, questions, answers, calls and results. In most templates
the text between two pieces depends only on their kinds. In ChatML, "<|im_end|>\\n<|im_start|>user\\n" always lies
between an answer and a question. If one table of such texts gives every sample's prompt, that table is the layout.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, Literal

from libs.data import ChatTemplate, RecordError
from libs.data.chat.conversation import Message

Layout = dict[tuple[str, str], str]
"""The text between two kinds of piece. A prompt begins with the kind "start" and ends with "end"."""

Reasoning = Literal["always", "since the last question", "never"]
"""Which earlier turns a prompt shows the reasoning of."""

# One letter for each message: system, user, answer and result, or an assistant's turn with one call (c), with text and
# a call (t) or with two calls (p). A capital has reasoning. A 1 or a 2 at the start gives that many tools.
CHATS = ("u", "uau", "uauau", "uauauau")
WITH_SYSTEM = ("su", "suau", "suauau")
WITH_TOOLS = ("1u", "2u", "2su", "1suau", "1ucr", "2utr", "2suprr", "1ucrcr", "2ucrau", "2uprrautrau", "1ucrucr")
WITH_REASONING = ("uAu", "uAuau", "uauAu")
WITH_BOTH = ("1uCr", "1uTrCr", "1uCrAu", "2uTrauCr")


def learn_layout(
    template: ChatTemplate, samples: Iterable[str], reasoning: Reasoning = "never", padding: str = ""
) -> Layout | None:
    """None if no layout gives the prompts of all `samples`. A sample that the template refuses is passed over."""
    layout: Layout = {}
    numbers = count(100)
    for sample in samples:
        messages, tools = sample_chat(sample, numbers, padding)
        try:
            rest, before = template.render(messages, tools or None, prompt=True), "start"
        except RecordError:
            continue
        for kind, piece in [*_pieces(messages, tools, reasoning), ("end", "")]:
            text, found, rest = rest.partition(piece) if piece else (rest, "end", "")
            if not found or "marker" in text or layout.setdefault((before, kind), text) != text:
                return None
            before = kind
    return layout or None


def sample_chat(sample: str, numbers: Iterator[int], padding: str = "") -> tuple[list[Message], list[dict[str, Any]]]:
    """The messages and the tools that `sample` spells. Every text in them is different."""

    def text() -> str:
        return f'{padding}marker{next(numbers)} <é> & "x"\n{{y}}.{padding}'

    def call() -> dict[str, Any]:
        function = {"name": f"marker{next(numbers)}", "arguments": {"query": text(), "x": [1, {"y": True}]}}
        return {"id": f"marker{next(numbers)}", "type": "function", "function": function}

    parameters = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
    tools = [
        {"type": "function", "function": {"name": f"marker{name}", "description": text(), "parameters": parameters}}
        for name in "ab"[: int(sample[0]) if sample[0].isdigit() else 0]
    ]
    messages: list[Message] = []
    waiting: list[dict[str, Any]] = []
    for letter in sample.lstrip("12"):
        role = {"s": "system", "u": "user", "r": "tool"}.get(letter, "assistant")
        message: Message = {"role": role, "content": "" if letter in "cCp" else text()}
        if letter.isupper():
            message["reasoning_content"] = text().strip()
        if letter in "cCtTp":
            message["tool_calls"] = [call() for _ in range(1 + (letter == "p"))]
            waiting += message["tool_calls"]
        if letter == "r":
            answered = waiting.pop(0)
            message |= {"name": answered["function"]["name"], "tool_call_id": answered["id"]}
        messages.append(message)
    return messages, tools


def _pieces(messages: list[Message], tools: list[dict[str, Any]], reasoning: Reasoning) -> Iterator[tuple[str, str]]:
    """Each piece's kind and text, in the order in which the template in modelfile.py writes them."""
    last_question = max(index for index, message in enumerate(messages) if message["role"] == "user")
    for index, message in enumerate(messages):
        role = message["role"]
        if role != "system":
            yield from (("definition", json.dumps(tool["function"], ensure_ascii=False)) for tool in tools)
            tools = []
        is_shown = reasoning == "always" or (reasoning != "never" and index > last_question)
        if "reasoning_content" in message and is_shown:
            yield "reasoning", message["reasoning_content"]
        if message["content"]:
            yield role, message["content"]
        for call in message.get("tool_calls", ()):
            yield "call", call["function"]["name"]
            yield "arguments", json.dumps(call["function"]["arguments"], ensure_ascii=False)

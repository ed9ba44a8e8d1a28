"""Where a chat template expects an assistant turn's reasoning.

A parsed message has its reasoning in "reasoning_content", or inline, as `<think>...</think>` at the start of its
content. Qwen3's template reads either form, gpt-oss's reads a key named "thinking", and SmolLM2's has no place for
reasoning at all. `ReasoningFormat.find` tries each form on the template to see which one comes out.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from libs.data.chat.conversation import Message
from libs.data.chat.rendering.probes import ANSWER, CALLER, REASONING, TAG

OPEN_TAG, CLOSE_TAG = "<think>", "</think>"

_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")


def inline_block(reasoning: str) -> str:
    """Reasoning as DeepSeek-R1 and Qwen3 write it in front of an answer."""
    return f"{OPEN_TAG}\n{reasoning.strip()}\n{CLOSE_TAG}\n\n"


def split_inline(content: str) -> tuple[str, str, str]:
    """Splits an assistant's content into the text before its inline reasoning, the reasoning, and the text after it.

    The opening tag is optional, because a model whose prompt ends with that tag never writes it.
    """
    head, closed, after = content.partition(CLOSE_TAG)
    if not closed:
        return "", "", content
    before, opened, reasoning = head.partition(OPEN_TAG)
    return (before, reasoning, after) if opened else ("", head, after)


@dataclass(frozen=True)
class ReasoningFormat:
    key: str | None = None
    """The message key that the template reads. If it reads none, reasoning is written inline."""
    opener: str = f"{OPEN_TAG}\n"
    """What the template writes just before the reasoning."""
    closer: str = f"\n{CLOSE_TAG}\n\n"
    """What the template writes just after the reasoning."""
    move_inline: bool = False
    """Whether inline reasoning has to move to `key`, since the template would drop it or add a second block."""
    writes_open_tag: bool = False
    """Whether the template starts each answer with <think>, and expects the content to hold the rest of the block."""

    @staticmethod
    def find(render_turn: Callable[[Message], str]) -> "ReasoningFormat":
        """`render_turn` renders a question followed by the given assistant message."""
        for key in _KEYS:
            for message in (ANSWER, CALLER):  # Some templates keep reasoning only in a turn that calls a tool.
                before, found, after = render_turn(message | {key: REASONING}).partition(REASONING)
                if not found:
                    continue
                inline = render_turn(ANSWER | {"content": inline_block(REASONING) + ANSWER["content"]})
                follows_empty_block = inline.partition(REASONING)[0].count(CLOSE_TAG) > before.count(CLOSE_TAG)
                move_inline = REASONING not in inline or follows_empty_block
                opener, closer = re.search(rf"{TAG}\w*\s*$", before), re.match(rf"\s*{TAG}\s*", after)
                if opener and closer:
                    return ReasoningFormat(key, opener[0], closer[0], move_inline)
                return ReasoningFormat(key, move_inline=move_inline)
        header = render_turn(ANSWER).partition(ANSWER["content"])[0]
        return ReasoningFormat(writes_open_tag=header.rstrip().endswith(OPEN_TAG))

    def place(self, message: Message) -> Message:
        """The assistant message with its reasoning where the template will read it."""
        content = message.get("content")
        if reasoning := message.get("reasoning_content"):
            message = {key: value for key, value in message.items() if key != "reasoning_content"}
            if self.key:
                return message | {self.key: reasoning}
            content = inline_block(reasoning) + (content or "")
            message["content"] = content
        if self.writes_open_tag and isinstance(content, str):
            return message | {"content": content.removeprefix(OPEN_TAG)}
        if self.key and self.move_inline and isinstance(content, str) and CLOSE_TAG in content:
            before, reasoning, after = split_inline(content)
            if not before.strip():
                return message | {self.key: reasoning.strip(), "content": after.lstrip("\n")}
        return message

    def is_opened_by(self, prompt: str) -> bool:
        """Whether the prompt ends inside a reasoning block, so that the model starts by reasoning."""
        return prompt.rstrip().endswith(self.opener.strip())

    def is_closed_by(self, prompt: str) -> bool:
        """Whether the prompt ends with a finished reasoning block, which is how templates turn reasoning off."""
        return prompt.rstrip().endswith(self.closer.strip())

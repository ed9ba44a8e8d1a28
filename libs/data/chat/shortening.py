"""Shortening a huge record before it is tokenized, since tokenizing takes about 170 bytes for each character.

Training reads at most the first `--seq_len` tokens of an example. So a huge record only needs enough text to show
that it is too long and, for `--overlong cut`, to give the same first tokens.
"""

import json
import re
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from libs.data.chat.conversation import Conversation, Message, Pair, Question, Untrained
from libs.data.chat.parsing.values import texts_in
from libs.data.chat.rendering.probes import ANSWER

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_SMALLEST_LIMIT = 2**15
_HUGE_CHARS_PER_TOKEN = 32
_SPARE_TOKENS = 256  # The last tokens before a cut can differ from those of the whole text.
_UNREAD_CHARS = 64


def token_limit(seq_len: int) -> int:
    """How many tokens of a huge record to keep. It is rounded up, so that most values of `seq_len` share a cache."""
    return max(_SMALLEST_LIMIT, 1 << (seq_len - 1).bit_length())


def is_huge(chars: int, limit: int) -> bool:
    return chars > _HUGE_CHARS_PER_TOKEN * limit


def count_chars(value: Any) -> int:
    """The characters in all the strings of an example."""
    parts = [value.messages, value.tools] if isinstance(value, Conversation | Question) else value
    return sum(map(len, texts_in(parts)))


class Shortener:
    """Removes only text that lies more than `limit` tokens into every sequence that contains it."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", limit: int) -> None:
        self._backend, self._limit = tokenizer.backend_tokenizer, limit
        # A template may keep only what follows a tag such as </think>, so each side is shortened on its own.
        tags = sorted(set(re.findall(r"</\w+>", str(tokenizer.chat_template))))
        self._tag = re.compile(f"({'|'.join(tags) or '(?!)'})")

    def shorten(self, example: Any) -> Any:
        """`example` is a conversation, a question, a text, a plain (prompt, answer), or a pair of those."""
        if isinstance(example, str):
            return self._prefix(example)
        if isinstance(example, Pair):
            return Pair(*map(self.shorten, example))
        if type(example) is tuple:
            return tuple(map(self._prefix, example))
        if isinstance(example, Question):
            short = self.shorten(Conversation([*example.messages, ANSWER], [len(example.messages)], example.tools))
            text = example.text and self._prefix(example.text)
            return example._replace(messages=short.messages[:-1], tools=short.tools, text=text)
        # Every turn after message `last` starts past the limit. One is kept, to make the example too long.
        lasting = [self._lasting_text(message) for message in example.messages]
        needed = len(self._prefix("".join(lasting)))
        ends = list(accumulate(map(len, lasting)))
        last = bisect_left(ends, needed) if needed < ends[-1] else len(ends)
        trained = example.trained[: bisect_right(example.trained, last) + 1]

        messages, untrained = [], dict[int, list[Untrained]]()
        for index, message in enumerate(example.messages[: trained[-1] + 1]):
            if index > last:
                keys = filter(message.get, ("content", "reasoning_content"))
                texts = {key: message[key][:_UNREAD_CHARS] for key in keys}
                messages.append(self._strings(message | texts, by_tags=False))
                continue
            # Character ranges stay valid only if nothing before them is removed.
            messages.append(short := self._strings(message, by_tags=index not in example.untrained))
            for key, start, stop in example.untrained.get(index, ()):
                if start < (stop := min(stop, len(short[key]))):
                    untrained.setdefault(index, []).append(Untrained(key, start, stop))
        return Conversation(messages, trained, self._strings(example.tools, by_tags=False), untrained)

    def _lasting_text(self, message: Message) -> str:
        """What later turns still see of `message`. Many templates drop the reasoning of earlier turns."""
        content = self._tag.split(message["content"])[-1] if message["role"] == "assistant" else message["content"]
        calls = (call["function"]["arguments"] for call in message.get("tool_calls", ()))
        return content + "".join(json.dumps(call, ensure_ascii=False, default=str) for call in calls)

    def _strings(self, value: Any, by_tags: bool) -> Any:
        if isinstance(value, dict):
            return {key: self._strings(item, by_tags) for key, item in value.items()}
        if isinstance(value, list):
            return [self._strings(item, by_tags) for item in value]
        if not isinstance(value, str) or len(value) <= self._limit:
            return value
        short = "".join(map(self._prefix, self._tag.split(value) if by_tags else [value]))
        return short if len(short) < len(value) else value

    def _prefix(self, text: str) -> str:
        """A start of `text` that has more tokens than the limit, or all of `text`."""
        chars = 2 * self._limit
        while chars < len(text):
            tokens = len(self._backend.encode(text[:chars].strip(), add_special_tokens=False))
            if tokens > self._limit + _SPARE_TOKENS:
                return text[:chars]
            chars *= 2
        return text

"""From a conversation to token ids, with the tokens that the model must generate marked as trained.

A turn is found by rendering twice: the conversation before it, as a prompt, and the conversation through it.
What the second adds, up to the end-of-turn token, is what the model writes. That needs no markers in the
template and searches for no token, so text that spells a role header cannot move it.
"""

import json
import re
from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np

from libs.data.chat.schemas import Conversation, RecordError
from libs.data.chat.template import ChatTemplate
from libs.data.forest import Branch, common_prefix
from libs.errors import UserError

_OTHER_ANSWER = {
    "role": "assistant",
    "content": "\ue000",
}  # No real answer starts with this private character.


class ChatEncoder:
    def __init__(self, template: ChatTemplate, last_turn_only: bool = False) -> None:
        self.template, self.last_turn_only = template, last_turn_only
        self._backend = template.tokenizer.backend_tokenizer
        self._backend.no_truncation()  # A tokenizer.json can ask for both.
        self._backend.no_padding()
        added = template.tokenizer.added_tokens_decoder.values()
        self._special = re.compile("|".join(re.escape(token.content) for token in added if token.special) or "(?!)")

    def encode(self, example: Conversation | str) -> list[Branch]:
        """One branch, plus one for each turn that the template writes differently once the chat goes on."""
        if isinstance(example, str):
            return [self._encode_text(example)]
        self._check_tools(example)
        texts: list[tuple[str, list[tuple[int, int]]]] = []
        for turn in reversed(example.trained[-1:] if self.last_turn_only else example.trained):
            text, start, stop = self._render_turn(example, turn)
            # BPE never merges across an added token, so there a prefix of the text is a prefix of the ids.
            ends_cleanly = self.template.stop_token and text.endswith(self.template.stop_token, 0, stop)
            if texts and ends_cleanly and texts[-1][0].startswith(text[:stop]):
                texts[-1][1].append((start, stop))
            else:
                texts.append((text, [(start, stop)]))
        return [self._encode_spans(text, spans, parts=len(texts)) for text, spans in reversed(texts)]

    def oddities(self, example: Conversation | str) -> list[str]:
        """What to tell the user about an example that trains all the same. Each completes "N examples"."""
        spells = "spell a special token in their text, which the model reads as that token"
        if isinstance(example, str):
            return [spells] if self._special.search(example) else []
        messages = example.messages
        found = {
            spells: self._special.search(json.dumps([messages, example.tools], ensure_ascii=False, default=str)),
            "have an empty question or answer": any(
                message["role"] in ("user", "assistant") and not (message["content"].strip() or "tool_calls" in message)
                for message in messages
            ),
            "define tools, which the template leaves out": example.tools and not self.template.renders_tools,
            "have a system message, which the template leaves out": (
                messages[0]["role"] == "system" and not self.template.renders_system
            ),
        }
        return [note for note, applies in found.items() if applies]

    def _check_tools(self, example: Conversation) -> None:
        """Not a bad record that could be skipped: it is the template that has to change."""
        for message in example.messages:
            drops_calls = "tool_calls" in message and not self.template.renders_calls
            if drops_calls or (message["role"] == "tool" and not self.template.renders_results):
                what = "calls" if drops_calls else "results"
                raise UserError(
                    f"the {self.template.name} would drop this record's tool {what}. "
                    "Pass a --chat_template that renders them, such as chatml."
                )

    def _render_turn(self, example: Conversation, turn: int) -> tuple[str, int, int]:
        """The conversation through `turn`, and where in that text the model's own part starts and stops."""
        template, before = self.template, example.messages[:turn]
        text = template.render(example.messages[: turn + 1], example.tools)
        prompt = template.render(before, example.tools, prompt=True) if before else None
        if prompt is None or not text.startswith(prompt):
            # The prompt is laid out differently, so see where another answer would first differ.
            prompt = template.render([*before, _OTHER_ANSWER], example.tools)
            start = common_prefix(*(np.frombuffer(x.encode("utf-32-le"), "<u4") for x in (text, prompt)))
        else:
            start = len(prompt)
        stop = len(text.removesuffix(template.after_stop))
        for call in example.messages[turn].get("tool_calls", ()):
            name = call["function"]["name"]
            if name not in text[start:] and json.dumps(name) not in text[start:]:
                raise RecordError(f"the {template.name} drops its call of {name}")
        if start >= stop:
            raise RecordError(f"the {template.name} writes nothing for message {turn + 1}")
        return text, start, stop

    def _encode_spans(self, text: str, spans: list[tuple[int, int]], parts: int) -> Branch:
        encoding: Any = self._backend.encode(text, add_special_tokens=False)
        ids = np.array(encoding.ids, dtype=np.int64)
        trained = np.zeros(len(ids), dtype=bool)
        length = 0
        for start, stop in spans:
            # A token that BPE merged across the prompt's end holds part of the answer, so it is trained.
            first = bisect_right(range(len(ids)), start, key=lambda at: encoding.token_to_chars(at)[1])
            last = bisect_left(range(len(ids)), stop, key=lambda at: encoding.token_to_chars(at)[0])
            # But a role header is not, even if it swallowed the answer's leading space.
            if first < last and ids[first] in self.template.added_ids:
                first += encoding.token_to_chars(first)[0] < start
            trained[max(first, 1) : last] = True
            length = max(length, last)
        if not trained.any():
            raise RecordError("its answer has no token that can be trained")
        return Branch(ids[:length], trained[:length], parts)

    def _encode_text(self, text: str) -> Branch:
        tokenizer = self.template.tokenizer
        has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        ids = self._backend.encode(text, add_special_tokens=not has_start).ids
        if tokenizer.eos_token_id is not None and ids[-1:] != [tokenizer.eos_token_id]:
            ids.append(tokenizer.eos_token_id)
        if len(ids) < 2:
            raise RecordError('"text" is too short to train on')
        return Branch(np.array(ids, dtype=np.int64), np.arange(len(ids)) > 0)

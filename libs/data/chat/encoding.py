"""Turns a conversation into token ids, and marks the tokens that the model must generate as trained.

There are three steps. `lay_out` renders the conversation and finds each turn in the text. `CoverageCheck` makes
sure that the template lost nothing. Then the text is tokenized, and character positions become token positions.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from libs.data.chat.conversation import IMAGE_MARK, NO_PAIR_PROMPT, Conversation, Message, Question, RecordError
from libs.data.chat.rendering.coverage import CoverageCheck
from libs.data.chat.rendering.probes import ANSWER
from libs.data.chat.rendering.reasoning import CLOSE_TAG, split_inline
from libs.data.chat.rendering.renderer import Renderer
from libs.data.chat.rendering.turns import Layout, lay_out
from libs.data.forest import Branch, common_prefix
from libs.data.tokens.documents import cut_text
from libs.errors import UserError

_SPELLS_TOKEN = "spell a special token in their text, which the model reads as that token"
_LEAD_CHARS = 32


class ChatEncoder:
    def __init__(self, template: Renderer, last_turn_only: bool = False) -> None:
        self.template, self.last_turn_only = template, last_turn_only
        self._coverage = CoverageCheck(self.template)
        self._backend = template.tokenizer.backend_tokenizer
        # A tokenizer.json can turn on truncation and padding, and either would change the ids.
        self._backend.no_truncation()
        self._backend.no_padding()
        added = template.tokenizer.added_tokens_decoder.values()
        self._special = re.compile("|".join(re.escape(token.content) for token in added if token.special) or "(?!)")

    def encode(self, example: Conversation | str, notes: list[str] | None = None) -> list[Branch]:
        """The token sequences ("branches") that train a conversation or a plain text.

        Most conversations give one branch. A turn gets a branch of its own if the template writes that turn
        differently once the conversation goes on.

        What the template drops or changes is added to `notes`, each as a phrase that completes "N examples ...".
        A fault of this record raises RecordError. A fault that calls for another template raises UserError.
        """
        notes = [] if notes is None else notes
        if isinstance(example, str):
            notes += [_SPELLS_TOKEN] * bool(self._special.search(example))
            return [self._encode_text(example)]
        if self.last_turn_only:
            example = replace(example, trained=example.trained[-1:])
        layouts = self._lay_out(example, notes, notes)
        return [self._encode_layout(layout, example.messages, parts=len(layouts)) for layout in layouts]

    def encode_prompt(self, question: Question, notes: list[str]) -> Sequence[int]:
        """The ids that a server would give the model for `question`, up to where the model has to go on."""
        self._lay_out(example := _answered(question, ANSWER), [], notes)
        if question.continues:  # As with transformers' continue_final_message.
            text = self.template.render(example.messages, example.tools).rpartition(ANSWER["content"])[0]
        else:
            text = self.template.render(question.messages, question.tools, True)
        return self.template.keyed(self._ids(text), question.messages)

    def reference_text(self, question: Question) -> str | None:
        """The record's own answer. Tool calls are in the form in which the model would write them."""
        if question.reference is None:
            return None
        if "tool_calls" not in question.reference:
            return question.reference["content"]
        ids, trained, _ = self.encode(_answered(question, question.reference))[-1]
        return self.template.tokenizer.decode(ids[trained].tolist(), skip_special_tokens=True)

    def encode_plain(self, text: Any) -> list[int]:
        """The ids of a text that is to be continued, with no chat template and no end token."""
        ids = self._text_ids(text)
        return ids[:-1] if ids[1:] and ids[-1] == self.template.tokenizer.eos_token_id else ids

    def encode_plain_pair(self, chosen: tuple[str, str], rejected: tuple[str, str]) -> list[Branch]:
        """Each side is (prompt, answer), with no chat template. With an empty prompt, what both start with is it."""
        sides = [self._encode_text("".join(side)).ids for side in (chosen, rejected)]
        prompts = [np.array(self.encode_plain(chosen[0]))] if chosen[0] else []
        # A token that BPE merged across the end of the prompt belongs to the answer.
        start = min(common_prefix(first, second) for first in sides for second in [*sides, *prompts])
        if not start:
            raise RecordError(NO_PAIR_PROMPT)
        return [Branch(ids, np.arange(len(ids)) >= min(start, len(ids) - 1)) for ids in sides]

    def encode_document(self, text: str, notes: list[str]) -> Branch:
        """`encode` for a text of any length. It is tokenized in pieces, each behind the end of the piece before it."""
        first, *rest = (piece.text for piece in cut_text([text]))
        notes += [_SPELLS_TOKEN] * bool(self._special.search(text))
        if not rest:
            return self._encode_text(text)
        parts, end = [np.array(self.encode_plain(first))], self.template.tokenizer.eos_token_id
        for before, piece in pairwise([first, *rest]):
            lead = self._ids(before[-_LEAD_CHARS:])
            ids = self._ids(before[-_LEAD_CHARS:] + piece)
            parts.append(np.array(ids[len(lead) :] if ids[: len(lead)] == lead else self._ids(piece), int))
        whole = np.concatenate(parts)
        whole = whole if end in (None, whole[-1]) else np.append(whole, end)
        return Branch(whole, np.arange(len(whole)) > 0)

    def encode_scored(self, example: Conversation | Branch | tuple[str, str] | str, notes: list[str]) -> Branch:
        """The ids that transformers' classifiers would get, up to the one that they score. The answer is "trained"."""
        if isinstance(example, Conversation):
            self._lay_out(example, [], notes)
            messages, tools = example.messages[: example.trained[-1] + 1], example.tools
            ids = self._ids(self.template.render(messages, tools))
            prompt = self._ids(self.template.try_render(messages[: example.trained[0]], tools, True))
        elif isinstance(example, Branch):
            ids, prompt = example.ids.tolist(), example.ids[: example.trained.argmax()].tolist()
        else:
            question, answer = ("", example) if isinstance(example, str) else example
            ids, prompt = self._text_ids(question + answer), self.encode_plain(question)
        if not (ids := without_padding(ids, self.template.tokenizer.pad_token_id)):
            raise RecordError("it has no token to score")
        start = max(1, min(common_prefix(np.array(ids), np.array(prompt)), len(ids) - 1))
        return Branch(np.array(ids), np.arange(len(ids)) >= start)

    def _lay_out(self, example: Conversation, answer_notes: list[str], notes: list[str]) -> list[Layout]:
        """Also checks the example. What only matters if its answers are trained goes to `answer_notes`."""
        self._check_tools(example)
        layouts = lay_out(self.template, example, answer_notes)
        self._coverage.check(example, layouts, notes)
        values = [value for message in example.messages for value in _own_text(message).values()]
        values.append(example.tools or "")
        if any(self._special.search(value if isinstance(value, str) else repr(value)) for value in values):
            notes.append(_SPELLS_TOKEN)
        for message in example.messages:
            if message["role"] in ("user", "assistant") and not (message["content"].strip() or "tool_calls" in message):
                notes.append("have an empty question or answer")
        return layouts

    def _check_tools(self, example: Conversation) -> None:
        """Refuses a template that has no tool calls or results. Skipping such records would not be a remedy."""
        for message in example.messages:
            drops_calls = "tool_calls" in message and not self.template.renders_calls
            if drops_calls or (message["role"] == "tool" and not self.template.renders_results):
                what = "calls" if drops_calls else "results"
                raise UserError(
                    f"the {self.template.name} would drop this record's tool {what}. "
                    "Pass a --chat_template that renders them, such as chatml."
                )

    def _encode_layout(self, layout: Layout, messages: list[Message], parts: int) -> Branch:
        # Nothing after the last stop token is needed, and no token can reach across an added token.
        end = layout.turns[-1].stop
        text = layout.text[:end] if layout.text.endswith(self.template.turn_endings, 0, end) else layout.text
        encoding: Any = self._backend.encode(text, add_special_tokens=False)
        ids = np.fromiter(encoding.ids, np.int64)
        trained = np.zeros(len(ids), dtype=bool)
        length = 0
        for turn in layout.turns:
            # A token that BPE merged across the end of the prompt holds part of the answer, so it is trained.
            first, last = _overlapping_tokens(encoding, turn.start, turn.stop)
            # A role header is never trained, even if that token has absorbed the answer's leading space.
            if first < last and ids[first] in self.template.added_ids:
                first += encoding.token_to_chars(first)[0] < turn.start
            trained[max(first, 1) : last] = True
            length = max(length, last)
            for start, stop in turn.untrained:
                start, stop = turn.start + start, turn.start + stop
                for token in range(*_overlapping_tokens(encoding, start, stop)):
                    # A trained word stays trained if its token only takes a space from the untrained part.
                    left, right = encoding.token_to_chars(token)
                    inside = text[max(left, start) : min(right, stop)]
                    trained[token] &= inside.isspace() and not text[left:right].isspace()
        if not trained.any():
            raise RecordError("its answer has no token that can be trained")
        ids = self.template.keyed(ids[:length], messages)
        if ids[trained[:length]].min() < 0:
            raise RecordError("its answer spells the model's image token")
        return Branch(ids, trained[:length], parts)

    def _ids(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def _text_ids(self, text: str) -> list[int]:
        if IMAGE_MARK.search(text):
            raise RecordError("it is read as a plain text, and only conversations can have images")
        start = self.template.tokenizer.bos_token
        return self._backend.encode(text, add_special_tokens=not (start and text.startswith(start))).ids

    def _encode_text(self, text: str) -> Branch:
        ids, end = self._text_ids(text), self.template.tokenizer.eos_token_id
        if end is not None and ids[-1:] != [end]:
            ids.append(end)
        if len(ids) < 2:
            raise RecordError('"text" is too short to train on')
        return Branch(np.array(ids, dtype=np.int64), np.arange(len(ids)) > 0)


def without_padding(ids: list[int], pad_id: int | None) -> list[int]:
    """transformers' classifiers score the last token that is not the padding token, which is often the stop token."""
    return ids[: max((at + 1 for at, token in enumerate(ids) if token != pad_id), default=0)]


def _own_text(message: Message) -> Message:
    """`message` without the tags around its inline reasoning, which are meant to be read as tokens."""
    has_tags = message["role"] == "assistant" and CLOSE_TAG in message["content"]
    return message | {"content": "\0".join(split_inline(message["content"]))} if has_tags else message


def _answered(question: Question, answer: Message) -> Conversation:
    messages = list(question.messages)
    if question.continues:
        answer = answer | {"content": messages.pop()["content"] + answer["content"]}
    return Conversation([*messages, answer], [len(messages)], question.tools)


def _overlapping_tokens(encoding: Any, start: int, stop: int) -> tuple[int, int]:
    """The range of the tokens that hold any of the characters from `start` to `stop`."""
    tokens = range(len(encoding))
    first = bisect_right(tokens, start, key=lambda token: encoding.token_to_chars(token)[1])
    if tokens and encoding.token_to_chars(tokens[-1])[0] < stop:
        return first, len(tokens)
    return first, bisect_left(tokens, stop, key=lambda token: encoding.token_to_chars(token)[0])

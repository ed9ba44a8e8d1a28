"""One answer to a request, as OpenAI's "choice": whole, or as the part that a stream has not sent yet.

Each part comes from decoding and parsing the whole answer so far. So a stream needs no parser of its own, and it only
has to hold back the text whose meaning later tokens could still change.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from libs.data import ChatTemplate
from libs.data.chat.conversation import Message
from libs.generation.api.bodies import ChatBody, CompletionBody
from libs.generation.messages import Tools, parse_answer
from libs.generation.sampling import Request, Token
from libs.parallel import derive_seed

Json = dict[str, Any]

_LEAST_LOG_PROB = -9999.0  # JSON has no infinity. OpenAI writes this.
_UNFINISHED_TAG = re.compile(r"[<\[][^\s>\]]{0,20}\Z")
_MAY_OPEN_CALL = re.compile(r"[<\[{`]")


class Choice:
    """What a text completion and a chat's answer share: stop strings, and what has been sent."""

    def __init__(self, request: Request, template: ChatTemplate, body: CompletionBody | ChatBody) -> None:
        self.request, self._template, self._body = request, template, body
        self.prompt: list[int] = request.prompt  # The generator puts an array in its place.
        if images := template.images:
            self.prompt = [images.token_id if each < 0 else each for each in self.prompt]
        self._tokenizer = template.tokenizer.backend_tokenizer
        self.tokens: list[Token] = []
        """The answer so far. It ends with the stop token, or with the token that completes a stop string."""
        self.finish_reason: str | None = None
        self._sent_tokens = 0
        self._sent: dict[str, str] = {}

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    def extend(self, tokens: Sequence[Token]) -> None:
        before = len(self.tokens)
        self.tokens += tokens
        if not self._body.stop:
            return
        # No token is shorter than a byte, so a new stop string cannot start earlier than this.
        start, ids = max(0, before - max(len(stop.encode()) for stop in self._body.stop)), self.ids

        def has_stop(count: int) -> bool:
            text = self._continuation(ids[:start][-4:] or self.prompt[-4:], ids[start:count], special=True)
            return self._before_stop(text) != text

        if has_stop(len(ids)):
            del self.tokens[bisect_left(range(len(ids)), True, lo=before, key=has_stop) :]
            self.finish_reason = "stop"

    def finish(self) -> None:
        self.finish_reason = self.finish_reason or ("stop" if self._has_stop_token else "length")

    @property
    def is_due(self) -> bool:
        """Whether to send a part now. The parts of a long answer grow, so that parsing it again stays cheap."""
        return bool(self.finish_reason) or len(self.tokens) - self._sent_tokens > len(self.tokens) // 256

    def part(self) -> Json:
        """What has not been sent. If this is first called after the answer has ended, that is all of it."""
        tokens, self._sent_tokens = self.tokens[self._sent_tokens :], len(self.tokens)
        ids = {"token_ids": [token.id for token in tokens]} if self._body.return_token_ids else {}
        return self._describe(tokens) | ids | {"finish_reason": self.finish_reason}

    def _describe(self, tokens: list[Token]) -> Json:
        raise NotImplementedError

    @property
    def _has_stop_token(self) -> bool:
        return bool(self.tokens) and self.tokens[-1].id in self.request.sampling.stop_ids

    def _unsent(self, key: str, text: str) -> str:
        if not self.finish_reason:  # The end may be the start of a stop string, or a part of a character's bytes.
            text = text.rstrip("\ufffd")
            text = text[: max(0, len(text) + 1 - max(map(len, self._body.stop), default=1))]
        sent = self._sent.setdefault(key, "")
        if sent.startswith(text):
            return ""
        self._sent[key] = text
        return text.removeprefix(sent)

    def _before_stop(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self._body.stop if stop in text), default=None)]

    def _continuation(self, before: Sequence[int], ids: Sequence[int], special: bool) -> str:
        """The text that `ids` add. SentencePiece would drop their first space if they were decoded alone."""
        start, whole = (self._tokenizer.decode([*before, *more], skip_special_tokens=not special) for more in ((), ids))
        return whole[len(start if whole.startswith(start) else start.rstrip("\ufffd")) :]

    def _spell(self, token_id: int) -> str:
        return self._continuation([min(self._template.added_ids, default=0)], [token_id], special=True)


class TextChoice(Choice):
    _body: CompletionBody
    _offset = 0

    def extend(self, tokens: Sequence[Token]) -> None:
        super().extend(tokens[: self._body.max_tokens])  # To only score a prompt, one token is generated and dropped.

    def _describe(self, tokens: list[Token]) -> Json:
        body, prompt, is_first = self._body, self.prompt, not self._sent
        written = self.ids[: len(self.tokens) - self._has_stop_token]
        text = self._unsent("text", self._before_stop(self._continuation(prompt[-4:], written, special=False)))
        echoes = body.echo and is_first
        part: Json = {"text": (self._tokenizer.decode(prompt) if echoes else "") + text, "logprobs": None}
        if body.logprobs is not None:
            tokens = [*self.request.prompt_tokens, *tokens] if echoes else tokens
            unscored = prompt[:1] if echoes else []  # Nothing comes before the first token.
            words = [self._spell(id_) for id_ in [*unscored, *(token.id for token in tokens)]]
            *offsets, self._offset = accumulate(map(len, words), initial=self._offset)
            part["logprobs"] = {
                "tokens": words,
                "text_offset": offsets,
                "token_logprobs": [None] * len(unscored) + [max(token.log_prob, _LEAST_LOG_PROB) for token in tokens],
                "top_logprobs": [None] * len(unscored) + list(map(self._alternatives, tokens)),
            }
        return part | ({"prompt_token_ids": prompt} if body.return_token_ids and is_first else {})

    def _alternatives(self, token: Token) -> dict[str, float]:
        found: dict[str, float] = {}
        for id_, log_prob in [*token.top, token[:2]]:  # Of two tokens that are spelled alike, the likelier is kept.
            found.setdefault(self._spell(id_), max(log_prob, _LEAST_LOG_PROB))
        return found


class ChatChoice(Choice):
    _body: ChatBody

    def __init__(self, request: Request, template: ChatTemplate, body: ChatBody, tools: Tools) -> None:
        super().__init__(request, template, body)
        self._tools = tools

    def message(self) -> Message:
        """The answer so far, as `parse_answer` gives it, but with its reasoning only under "reasoning_content"."""
        ids, stopped = self.ids, self._has_stop_token
        if self._body.stop and self.finish_reason:
            text = self._tokenizer.decode(ids[: len(ids) - stopped], skip_special_tokens=False)
            if (kept := self._before_stop(text)) != text:
                ids, stopped = self._template.ids_of(kept), False
        # The end of the prompt is enough to tell whether the answer starts inside reasoning.
        message = parse_answer(self._template.tokenizer, self.prompt[-64:], ids, stopped, self._tools)
        _, closer, after = message["content"].rpartition("</think>")
        return message | {"content": after.lstrip()} if closer else message

    def _describe(self, tokens: list[Token]) -> Json:
        delta: Json = {} if self._sent else {"role": "assistant", "content": ""}
        # What follows a special token may be the rest of a header, such as gpt-oss's <|channel|>final<|message|>.
        is_clear = self.finish_reason or self._template.added_ids.isdisjoint(token.id for token in self.tokens[-4:])
        message = self.message() if is_clear else {}
        for key in ("reasoning_content", "content"):
            text = message.get(key) or ""
            if not self.finish_reason:
                doubtful = _MAY_OPEN_CALL if self._tools and key == "content" else _UNFINISHED_TAG
                text = doubtful.split(text.rstrip("\ufffd"), maxsplit=1)[0].rstrip()
            delta |= {key: new} if (new := self._unsent(key, text)) else {}
        if self.finish_reason and (calls := message.get("tool_calls")):
            calls = calls if self._body.parallel_tool_calls else calls[:1]
            delta["tool_calls"] = [self._call(index, call["function"]) for index, call in enumerate(calls)]
            delta |= {} if delta.get("content") else {"content": None}
            self.finish_reason = "tool_calls" if self.finish_reason == "stop" else self.finish_reason
        entries = (self._entry(*token[:2]) | {"top_logprobs": [self._entry(*x) for x in token.top]} for token in tokens)
        logprobs = {"content": list(entries)} if self._body.logprobs else None
        return {"delta" if self._body.stream else "message": delta, "logprobs": logprobs}

    def _call(self, index: int, function: Json) -> Json:
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        # Mistral's templates insist on nine letters or digits. With one seed, each turn still needs ids of its own.
        identity = f"c{derive_seed(self.request.seed, len(self.prompt), index) % 16**8:08x}"
        return call | {"id": identity} | ({"index": index} if self._body.stream else {})

    def _entry(self, token_id: int, log_prob: float) -> Json:
        word = self._spell(token_id)
        spelled = None if "\ufffd" in word else list(word.encode())
        return {"token": word, "logprob": max(log_prob, _LEAST_LOG_PROB), "bytes": spelled}

"""From records to token arrays: the work that each worker process does while the cache is written."""

import copy
import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from libs.data.chat.conversation import Conversation, Pair, Question, RecordError
from libs.data.chat.encoding import ChatEncoder
from libs.data.chat.items import Item, Skipped
from libs.data.chat.options import ChatOptions
from libs.data.chat.parsing.keys import Account
from libs.data.chat.parsing.pairs import parse_pair
from libs.data.chat.parsing.questions import parse_question
from libs.data.chat.parsing.ratings import parse_rated
from libs.data.chat.parsing.values import plain_keys
from libs.data.chat.rendering.renderer import Renderer
from libs.data.chat.report import Finding, Tally, quoted
from libs.data.chat.schemas import FIELDS, parse_record
from libs.data.chat.shortening import Shortener, count_chars, is_huge, token_limit
from libs.data.chat.template import ChatTemplate, variable_fault
from libs.data.forest import Branch, common_prefix
from libs.data.images.files import Stamps, as_url
from libs.data.images.processor import Known
from libs.errors import UserError

Converter = Callable[[dict[str, Any]], dict[str, Any]]
"""Turns a record into one of a known schema, or raises RecordError. Its pickle is part of the cache's key."""

Example = Conversation | Branch | str | Pair | Question | tuple[str, str]

NEVER = 2**62
TRAINED_BIT = np.uint32(1 << 31)
IMAGE_BIT = np.uint32(1 << 30)
DTYPES = {"tokens": "<u4", "branches": "<i8", "examples": "<i8", "details": "<i8", "prompts": "u1", "images": "<i8"}
NO_PROMPT = "it has no prompt for the model to answer"

_VERDICT_FIELDS = {"labels": ["label"], "ratings": ["label", "score"]}
_ESTIMATED = "are so long that only their start was tokenized, so their lengths are estimates"


class Details(NamedTuple):
    """What the cache keeps about an example for reports and checks, beside its tokens."""

    file: Any
    line: Any
    position: Any
    """Its index among the source's candidates: the records that would be trained if every tokenizer took them."""
    length: Any
    """Tokens in its longest branch. An estimate if the record was shortened."""
    largest_id: Any
    digest: Any
    """Equal for examples that have the same tokens."""
    chosen_branches: Any
    """In a pair, how many of the branches are the chosen answer's. They come first. Of a single answer with a
    verdict: none if it is labelled bad, and otherwise all."""
    last_needed: Any
    """A cut must keep the token at this position, or nothing is left to train on. `NEVER` for two equal answers."""
    prompt_bytes: Any
    """The size of its entry in prompts.bin."""
    trained: Any
    """Its trained tokens."""
    is_document: Any
    """Whether it is a plain text that is split into rows if it is too long."""


@dataclass
class EncodedChunk:
    read: int
    candidates: int = 0
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    faults: list[Skipped] = field(default_factory=list)
    findings: Tally = field(default_factory=Tally)
    images: dict[int, Known] = field(default_factory=dict)
    stamps: Stamps = field(default_factory=dict)
    seen: dict[str, set[Any]] = field(default_factory=lambda: defaultdict(set))
    """What any record has: of the "columns" that the user named, the tokenizer's "added_ids", the "text_keys", the
    "forms" of its verdict, and in "templated", whether it was written with the chat template."""


class RecordTokenizer:
    """Everything that decides a record's tokens."""

    def __init__(self, options: ChatOptions, template: ChatTemplate, convert: Converter | None = None) -> None:
        self.options, self.template, self.convert = options, template, convert
        self.columns = {name.strip().lower(): key.strip().lower() for name, key in options.columns.items()}
        fields = [*FIELDS, *_VERDICT_FIELDS.get(options.kind, ())]
        if unknown := self.columns.keys() - fields:
            raise UserError(f'--columns takes FIELD=YOUR_KEY, and "{min(unknown)}" is not one of {", ".join(fields)}.')
        self.ignored = {key.strip().lower() for key in options.ignore_keys}
        self.keeps_prompts = options.keep_prompts or options.kind == "prompts"
        self.as_released = options.reader_version == 1
        self.splits_documents = options.kind == "answers" and not self.as_released
        self.token_limit = token_limit(options.seq_len) if options.data_version > 1 else None
        """A huge record is tokenized only a little further than this. With None, every record is tokenized whole."""
        self._plain_encoder = ChatEncoder(template, options.last_turn_only)
        self._encoder_with = lru_cache(64)(self._new_encoder)

    def encode(self, record: dict[str, Any]) -> list[Branch]:
        """One record's tokens. The list is empty if the record is marked as not to be trained."""
        account = self._account("", False, {})
        example = self._parse(self._converted(record)[0], account)
        return [] if account.left_out else self._encode(example, len(repr(record)), self._encoder(account), [])[1]

    def encode_chunk(self, items: Sequence[Item | Skipped]) -> EncodedChunk:
        chunk = EncodedChunk(len(items))
        tokens, branches, examples, details = [np.zeros(0, np.uint32)], [], [], []
        prompts, images = bytearray(), list[tuple[int, int]]()
        reads: dict[Any, bool] = {}  # Whether the converter reads a record's key, or the template a message's.
        for item in items:
            if isinstance(item, Skipped):
                chunk.faults.append(item)
                continue
            record, account = item.record, self._account(item.record.file, item.from_table, chunk.stamps)
            try:
                self._find_unconverted_keys(record.data, account, reads)
                converted, label = self._converted(record.data)
                example = self._parse(converted, account)
                chunk.seen["columns"] |= account.columns_seen
                if account.left_out:
                    chunk.findings.add(Finding("left out", account.left_out, record.where))
                    continue
                chunk.candidates += 1
                encoder = self._encoder(account)
                example, encoded, scale = self._encode(example, item.chars, encoder, account.notes)
                prompt = self._stored_prompt(example, record.data, encoded, encoder) if self.keeps_prompts else b""
            except RecordError as error:
                chunk.faults.append(Skipped(record.where, str(error).rstrip(".")))
                continue
            except UserError as error:
                raise UserError(f"{record.where}: {error}") from None

            for side in _sides(example):
                if isinstance(side, Conversation | Question):
                    _find_unread_keys(side, account, encoder.template, reads)
            if self.options.system and not self._is_templated(example):
                account.notes.append("are not conversations, so --system does not apply to them")
            account.remarks += [_ESTIMATED] * (scale > 1)
            _report(account, record.where, chunk.findings)
            chunk.seen["templated"].add(self._is_templated(example))
            chunk.seen["forms"].add(account.form)
            if prompt:
                chunk.seen["text_keys"].update(record.data if self.as_released else item.text_keys())

            digest = hashlib.blake2b(digest_size=7)
            for ids, trained, _ in encoded:
                tokens.append(ids.astype(np.uint32) | trained * TRAINED_BIT)
                branches.append((len(ids), int(trained.argmax())))
                digest.update(tokens[-1].tobytes())
                if self.template.images and (is_image := ids < 0).any():
                    keys, rows = np.unique(ids[is_image], return_inverse=True)
                    tokens[-1][is_image] = IMAGE_BIT + len(images) + rows
                    images += [(chunk.candidates - 1, key) for key in keys.tolist()]
                    chunk.images |= {key: self.template.images.known[key] for key in keys.tolist()}
            mark = np.float32(account.value).view(np.uint32) if account.form else zlib.crc32(label.encode())
            examples.append((len(encoded), mark))
            length = round(scale * max(len(branch.ids) for branch in encoded))
            largest_id = max(branch.ids.max() for branch in encoded)
            chosen = encoded[0].parts if isinstance(example, Pair) else 0
            needed = _last_needed(encoded, chosen)
            if account.form == "score" or (account.form == "label" and account.value):
                chosen = len(encoded)
            facts = (length, largest_id, int.from_bytes(digest.digest()), chosen, needed, len(prompt))
            sizes = (sum(np.count_nonzero(branch.trained) for branch in encoded), self._is_document(example))
            details.append(Details(item.file, record.line, chunk.candidates - 1, *facts, *sizes))
            prompts += prompt

        table = np.reshape(details, (-1, len(Details._fields)))
        arrays: list[Any] = [np.concatenate(tokens), branches, examples, table, prompts, np.reshape(images, (-1, 2))]
        chunk.arrays = {name: np.asarray(array, DTYPES[name]) for name, array in zip(DTYPES, arrays, strict=True)}
        chunk.seen["added_ids"] = set(np.unique(arrays[0] & ~TRAINED_BIT).tolist()) & self.template.added_ids
        return chunk

    def _account(self, file: str, from_table: bool, stamps: Stamps) -> Account:
        images = self.template.images
        add_image = partial(images.add, folder=Path(file).parent, stamps=stamps) if images else None
        return Account(self.columns, self.ignored, from_table, self.as_released, add_image, self.options.system)

    def _converted(self, record: dict[str, Any]) -> tuple[dict[str, Any], str]:
        """The record from the converter, and the label that it gave for `max_per_label`."""
        if not self.convert:
            return record, ""
        label_before, record = record.get("label"), self.convert(record)
        if (label := record.get("label", "")) != label_before:  # It is a class, never a verdict on the answer.
            record = {key: value for key, value in record.items() if key != "label"}
        return record, str(label)

    def _parse(self, record: dict[str, Any], account: Account) -> Example:
        options = self.options
        if options.kind == "answers":
            return parse_record(record, account)
        if options.kind == "pairs":
            return parse_pair(record, account, options.plain_text)
        if options.kind in _VERDICT_FIELDS:
            return parse_rated(record, account, options.plain_text, options.kind == "ratings")
        return parse_question(record, account, options.plain_text, options.answer_turn, options.optional_prompt)

    def _encoder(self, account: Account) -> ChatEncoder:
        """A record's own template variables may change how turns start and end, so they need their own encoder."""
        if not account.template_kwargs:
            return self._plain_encoder
        encoder, notes = self._encoder_with(json.dumps(account.template_kwargs, default=str))
        account.notes += notes
        return encoder

    def _new_encoder(self, variables: str) -> tuple[ChatEncoder, list[str]]:
        tokenizer, kwargs, notes = self.template.tokenizer, dict(self.template.kwargs), []
        for key, value in json.loads(variables).items():
            if fault := variable_fault(tokenizer, key):
                notes.append(f"have {quoted(key)} in their chat_template_kwargs, which {fault}")
            else:
                kwargs[key] = value
        return ChatEncoder(Renderer(tokenizer, self.template.name, kwargs), self.options.last_turn_only), notes

    def _encode(
        self, example: Any, chars: int, encoder: ChatEncoder, notes: list[str]
    ) -> tuple[Example, list[Branch], float]:
        """The example as it was encoded, its branches, and how many times longer the whole record is than that."""
        if isinstance(example, Branch):
            return example, self._render(example, encoder, notes) if self.options.kind == "ratings" else [example], 1
        if self._is_document(example):
            return example, [encoder.encode_document(example, notes)], 1
        if isinstance(example, Pair) and isinstance(example.chosen, Conversation):
            chosen, rejected = (self._encode(side, chars, encoder, notes) for side in example)
            return example, chosen[1] + rejected[1], max(chosen[2], rejected[2])
        may_shorten = not (self.as_released and isinstance(example, Pair | Question))
        if self.token_limit and may_shorten and is_huge(chars, self.token_limit):
            short = Shortener(self.template.tokenizer, self.token_limit).shorten(example)
            short_notes: list[str] = []
            encoded = self._render(short, encoder, short_notes)
            # If the template left the long text out, the record may fit after all, and nothing may be missing.
            if max(len(branch.ids) for branch in encoded) > self.token_limit:
                notes += short_notes
                return short, encoded, count_chars(example) / count_chars(short)
        return example, self._render(example, encoder, notes), 1

    def _render(self, example: Any, encoder: ChatEncoder, notes: list[str]) -> list[Branch]:
        if self.options.kind == "ratings" and not isinstance(example, Question):
            return [encoder.encode_scored(side, notes) for side in _sides(example)]
        if isinstance(example, Pair):
            return encoder.encode_plain_pair(*example)  # type: ignore[arg-type]
        if type(example) is tuple:
            return encoder.encode_plain_pair(example, example)[:1]
        if not isinstance(example, Question):
            return encoder.encode(example, notes)
        is_templated = self._is_templated(example)
        ids = encoder.encode_prompt(example, notes) if is_templated else encoder.encode_plain(example.text)
        if not len(ids):
            raise RecordError(NO_PROMPT)
        return [Branch(np.array(ids), np.zeros(len(ids), bool))]

    def _stored_prompt(
        self, example: Example, record: dict[str, Any], encoded: list[Branch], encoder: ChatEncoder
    ) -> bytes:
        """The fields of the example's `Prompt`, as JSON.

        A training example with no prompt gets no ids. It is no fault, since keeping prompts must not change training.
        """

        def fields_of(question: Question, branch: Branch) -> list[Any]:
            calls = [call["function"] for call in (question.reference or {}).get("tool_calls", ())]
            reference = encoder.reference_text(question)
            messages = [{"role": "user", "content": ""}] if question.is_blank else question.messages
            return [branch.ids.tolist(), messages, question.tools, question.text, reference, calls]

        fields = fields_of(example, encoded[0]) if isinstance(example, Question) else [[], [], None, None, None, []]
        if isinstance(example, Conversation):
            call = example.first_call() if self.options.answer_turn == "tool_call" else None
            if turn := example.trained[-1] if call is None else call:
                is_text = turn == 1 and not any(isinstance(value, list) for value in record.values())
                text = example.messages[0]["content"] if is_text else None
                question = Question(example.messages[:turn], example.tools, example.messages[turn], text)
                with suppress(RecordError):
                    fields = fields_of(question, *self._render(question, encoder, []))
        # These bytes are in the data's fingerprint, so a record without variables must keep those of earlier releases.
        own = [] if encoder is self._plain_encoder else [encoder.template.kwargs]
        return json.dumps([*fields, record, *own], default=_as_text if encoded[0].ids.min() < 0 else str).encode()

    def _is_document(self, example: Example) -> bool:
        return self.splits_documents and isinstance(example, str)

    def _is_templated(self, example: Example) -> bool:
        if isinstance(example, Question):
            return not (self.options.plain_text and example.text is not None)
        if isinstance(example, Branch):  # Ids that teach the template's stop token were made with that template.
            return any(stop in example.ids[example.trained] for stop in self.template.stop_token_ids[:1])
        return isinstance(_sides(example)[0], Conversation)

    def _find_unconverted_keys(self, record: dict[str, Any], account: Account, reads: dict[Any, bool]) -> None:
        """The converter uses a key, or passes it on, if its result changes when the key is removed."""
        if (convert := self.convert) is None:
            return

        def result(without: str | None) -> Any:
            try:
                return convert(copy.deepcopy({key: value for key, value in record.items() if key != without}))
            except Exception:  # A converter may fail in any way on a record that lacks a key that it needs.
                return None

        if unknown := [key for key, value in record.items() if key not in reads and value is not None]:
            whole = result(None)
            reads.update({key: result(key) != whole or whole is None for key in unknown})
        if unread := {key: value for key, value in record.items() if not reads.get(key, True)}:
            # --columns applies to what the converter returns, so there is no mapping to advise.
            names = (key for key in plain_keys(unread) if not account.ignores(key))
            account.unused_keys.update(dict.fromkeys((("record", key) for key in names), ""))


def split_trained(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turns tokens from the cache into their ids, and says which are trained. It works in place: a step may be huge."""
    trained = tokens >= TRAINED_BIT
    return np.bitwise_xor(tokens, TRAINED_BIT, out=tokens, where=trained), trained


def _sides(example: Example) -> Sequence[Any]:
    return example if isinstance(example, Pair) else [example]


def _as_text(value: Any) -> str:
    return as_url(value) if isinstance(value, bytes) else str(value)


def _find_unread_keys(
    example: Conversation | Question, account: Account, template: Renderer, reads: dict[Any, bool]
) -> None:
    """A message's extra keys go to the template. It reads a key if the text changes when the key is removed."""

    def text(without: tuple[str, str] | None) -> str | None:
        messages = [{key: each[key] for key in each if (each["role"], key) != without} for each in example.messages]
        with suppress(RecordError):
            return template.render(messages, example.tools)
        return None

    for (role, key), advice in account.template_keys.items():
        if (role, key) not in reads:
            reads[role, key] = text(None) != text((role, key))
        if not reads[role, key]:
            account.unused_keys["message", key] = account.unused_keys.get(("message", key)) or advice


def _report(account: Account, where: str, findings: Tally) -> None:
    for note in dict.fromkeys(account.notes):
        findings.add(Finding("warning", note, where))
    for remark in dict.fromkeys(account.remarks):
        findings.add(Finding("remark", remark, where))
    for (level, key), advice in account.unused_keys.items():
        findings.add(Finding("unused key", key, where, level=level))
        if advice:
            text = f"have the {level} key {quoted(key)}, which is not used. {advice}. "
            text += "If it does not matter, name it in --ignore_keys"
            findings.add(Finding("advice", text, where, level=level))


def _last_needed(branches: list[Branch], chosen_branches: int) -> int:
    """The position of the first trained token. In a pair, of the later answer's, or where the answers first differ."""
    sides = [branches[:chosen_branches], branches[chosen_branches:]] if chosen_branches else [branches]
    needed = max(min(int(branch.trained.argmax()) for branch in side) for side in sides)
    if not chosen_branches:
        return needed
    same = min(map(len, sides))
    differences = [int(branch.trained.argmax()) for side in sides for branch in side[same:]]
    for first, second in zip(*sides, strict=False):
        if not np.array_equal(first.ids, second.ids):
            differences.append(common_prefix(first.ids, second.ids))
    return max(needed, min(differences, default=NEVER))

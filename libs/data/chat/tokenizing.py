"""From records to token arrays: the work that each worker process does while the cache is written."""

import copy
import hashlib
import json
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from libs.data.chat.conversation import AnswerTurn, Conversation, Pair, Question, RecordError
from libs.data.chat.encoding import ChatEncoder
from libs.data.chat.parsing.keys import Account
from libs.data.chat.parsing.pairs import parse_pair
from libs.data.chat.parsing.questions import parse_question
from libs.data.chat.parsing.values import plain_keys
from libs.data.chat.report import Finding, Place, Tally
from libs.data.chat.schemas import parse_record
from libs.data.chat.shortening import Shortener, count_chars, is_huge
from libs.data.files.records import Record
from libs.data.forest import Branch, common_prefix
from libs.errors import UserError

Converter = Callable[[dict[str, Any]], dict[str, Any]]
"""Turns a record into one of a known schema, or raises RecordError. Its pickle is part of the cache's key."""

Kind = Literal["answers", "pairs", "prompts"]
Example = Conversation | Branch | str | Pair | Question

NEVER = 2**62
TRAINED_BIT = np.uint32(1 << 31)
DTYPES = {"tokens": "<u4", "branches": "<i8", "examples": "<i8", "details": "<i8", "prompts": "u1"}
NO_PROMPT = "it has no prompt for the model to answer"

_ESTIMATED = "are so long that only their start was tokenized, so their lengths are estimates"


class Item(NamedTuple):
    """A record on its way to a worker."""

    record: Record
    place: Place
    from_table: bool
    chars: int

    @classmethod
    def of(cls, record: Record, file: int, from_table: bool) -> "Item":
        return cls(record, Place(file, record.line), from_table, len(repr(record.data)))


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
    """In a pair, how many of the branches are the chosen answer's. They come first."""
    last_needed: Any
    """A cut must keep the token at this position, or nothing is left to train on. `NEVER` for two equal answers."""
    prompt_bytes: Any
    """The size of its entry in prompts.bin."""


@dataclass
class EncodedChunk:
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    faults: list[tuple[str, str]] = field(default_factory=list)
    findings: Tally = field(default_factory=Tally)
    columns_seen: set[str] = field(default_factory=set)
    added_ids: set[int] = field(default_factory=set)
    conversations: int = 0
    candidates: int = 0


@dataclass(frozen=True)
class RecordTokenizer:
    """Everything that decides a record's tokens."""

    encoder: ChatEncoder
    columns: Mapping[str, str]
    ignored: Collection[str]
    convert: Converter | None
    token_limit: int | None
    """A huge record is tokenized only a little further than this. With None, every record is tokenized whole."""
    kind: Kind = "answers"
    plain_text: bool = False
    keeps_prompts: bool = False
    answer_turn: AnswerTurn = "last"

    def encode(self, record: dict[str, Any]) -> list[Branch]:
        """All of one record's tokens. The list is empty if the record is marked as not to be trained."""
        account = Account(self.columns, self.ignored)
        example, _ = self._parse(record, account)
        return [] if account.left_out else self._encode(example, 0, [])[1]

    def encode_chunk(self, items: list[Item]) -> EncodedChunk:
        chunk = EncodedChunk()
        tokens, branches, examples, details = [np.zeros(0, np.uint32)], [], [], []
        prompts = bytearray()
        template_reads: dict[tuple[str, str], bool] = {}
        converter_reads: dict[str, bool] = {}
        for record, place, from_table, chars in items:
            account = Account(self.columns, self.ignored, from_table)
            try:
                self._find_unconverted_keys(record.data, account, converter_reads)
                example, label = self._parse(record.data, account)
                chunk.columns_seen |= account.columns_seen
                if account.left_out:
                    chunk.findings.add(Finding("left out", account.left_out, "", 1, place))
                    continue
                chunk.candidates += 1
                example, encoded, scale = self._encode(example, chars, account.notes)
                prompt = self._stored_prompt(example, record.data, encoded) if self.keeps_prompts else b""
            except RecordError as error:
                chunk.faults.append((record.where, str(error)))
                continue
            except UserError as error:
                raise UserError(f"{record.where}: {error}") from None

            for side in example if isinstance(example, Pair) else [example]:
                if isinstance(side, Conversation | Question):
                    self._find_unread_keys(side, account, template_reads)
            for note in dict.fromkeys(account.notes):
                chunk.findings.add(Finding("warning", note, "", 1, place))
            for remark in dict.fromkeys(account.remarks + [_ESTIMATED] * (scale > 1)):
                chunk.findings.add(Finding("remark", remark, "", 1, place))
            for (level, key), advice in account.unused_keys.items():
                chunk.findings.add(Finding("unused key", key, level, 1, place, advice))

            digest = hashlib.blake2b(digest_size=7)
            for ids, trained, _ in encoded:
                tokens.append(ids.astype(np.uint32) | trained * TRAINED_BIT)
                branches.append((len(ids), int(trained.argmax())))
                digest.update(tokens[-1].tobytes())
            examples.append((len(encoded), zlib.crc32(label.encode())))
            length = round(scale * max(len(branch.ids) for branch in encoded))
            largest_id = max(branch.ids.max() for branch in encoded)
            chosen = encoded[0].parts if isinstance(example, Pair) else 0
            facts = (length, largest_id, int.from_bytes(digest.digest()), chosen, _last_needed(encoded, chosen))
            details.append(Details(*place, chunk.candidates - 1, *facts, len(prompt)))
            prompts += prompt
            chunk.conversations += self._is_conversation(example)

        arrays: list[Any] = [
            np.concatenate(tokens),
            branches,
            examples,
            np.reshape(details, (-1, len(Details._fields))),
            prompts,
        ]
        chunk.arrays = {name: np.asarray(array, DTYPES[name]) for name, array in zip(DTYPES, arrays, strict=True)}
        chunk.added_ids = set(np.unique(arrays[0] & ~TRAINED_BIT).tolist()) & self.encoder.template.added_ids
        return chunk

    def _parse(self, record: dict[str, Any], account: Account) -> tuple[Example, str]:
        """The example, and the label that the converter gave it for `max_per_label`."""
        label = ""
        if self.convert:
            label_before, record = record.get("label"), self.convert(record)
            label = record.get("label", "")
            if label != label_before:  # The converter's own label is a class, never a verdict on the answer.
                record = {key: value for key, value in record.items() if key != "label"}
        if self.kind == "answers":
            return parse_record(record, self.columns, account), str(label)
        if self.kind == "pairs":
            return parse_pair(record, account, self.plain_text), str(label)
        return parse_question(record, account, self.plain_text, self.answer_turn), str(label)

    def _encode(self, example: Example, chars: int, notes: list[str]) -> tuple[Example, list[Branch], float]:
        """The example as it was encoded, its branches, and how many times longer the whole record is than that."""
        if isinstance(example, Branch):
            return example, [example], 1
        if isinstance(example, Question):
            if not len(ids := np.array(self._prompt_ids(example, notes))):
                raise RecordError(NO_PROMPT)
            return example, [Branch(ids, np.zeros(len(ids), bool))], 1
        if isinstance(example, Pair):
            chosen, rejected = example
            if isinstance(chosen, tuple) or isinstance(rejected, tuple):
                return example, self.encoder.encode_plain_pair(chosen, rejected), 1  # type: ignore[arg-type]
            _, branches, scales = zip(*(self._encode(side, chars, notes) for side in (chosen, rejected)), strict=True)
            return example, [*branches[0], *branches[1]], max(scales)
        if self.token_limit and is_huge(chars, self.token_limit):
            short = Shortener(self.encoder.template.tokenizer, self.token_limit).shorten(example)
            short_notes: list[str] = []
            encoded = self._render(short, short_notes)
            # If the template left the long text out, the record may fit after all, and nothing may be missing.
            if max(len(branch.ids) for branch in encoded) > self.token_limit:
                notes += short_notes
                return short, encoded, count_chars(example) / count_chars(short)
        return example, self._render(example, notes), 1

    def _render(self, example: Conversation | str, notes: list[str]) -> list[Branch]:
        encoded = self.encoder.encode(example, notes)
        notes += self.encoder.oddities(example)
        return encoded

    def _prompt_ids(self, question: Question, notes: list[str]) -> list[int]:
        if self.plain_text and question.text is not None:
            return self.encoder.encode_plain_prompt(question.text)
        notes += self.encoder.oddities(Conversation(question.messages, [], question.tools))
        return self.encoder.encode_prompt(question, notes)

    def _stored_prompt(self, example: Example, record: dict[str, Any], encoded: list[Branch]) -> bytes:
        """The fields of the example's `Prompt`, as JSON.

        A training example with no prompt gets no ids. It is no fault, since keeping prompts must not change training.
        """
        fields: list[Any] = [[], [], None, None, None, []]
        if isinstance(example, Question):
            fields = self._prompt_fields(example, encoded[0].ids.tolist())
        elif isinstance(example, Conversation):
            call = example.first_call() if self.answer_turn == "tool_call" else None
            if turn := example.trained[-1] if call is None else call:
                is_text = turn == 1 and not any(isinstance(value, list) for value in record.values())
                text = example.messages[0]["content"] if is_text else None
                question = Question(example.messages[:turn], example.tools, example.messages[turn], text)
                with suppress(RecordError):
                    fields = self._prompt_fields(question, self._prompt_ids(question, []))
        return json.dumps([*fields, record], default=str).encode()

    def _prompt_fields(self, question: Question, ids: list[int]) -> list[Any]:
        calls = [call["function"] for call in (question.reference or {}).get("tool_calls", ())]
        return [ids, question.messages, question.tools, question.text, self.encoder.reference_text(question), calls]

    def _is_conversation(self, example: Example) -> bool:
        if isinstance(example, Pair):
            return isinstance(example.chosen, Conversation)
        if isinstance(example, Question):
            return not (self.plain_text and example.text is not None)
        if isinstance(example, Branch):  # Ids that teach the template's stop token were made with that template.
            return bool(np.isin(self.encoder.template.stop_token_ids[:1], example.ids[example.trained]).any())
        return isinstance(example, Conversation)

    def _find_unconverted_keys(self, record: dict[str, Any], account: Account, reads: dict[str, bool]) -> None:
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

    def _find_unread_keys(
        self, example: Conversation | Question, account: Account, reads: dict[tuple[str, str], bool]
    ) -> None:
        """A message's extra keys go to the template. It reads a key if the text changes when the key is removed."""
        for (role, key), advice in account.template_keys.items():
            if (role, key) not in reads:
                without = [
                    {name: value for name, value in message.items() if (message["role"], name) != (role, key)}
                    for message in example.messages
                ]
                with_text, without_text = (
                    self._try(messages, example.tools) for messages in (example.messages, without)
                )
                reads[role, key] = with_text != without_text
            if not reads[role, key]:
                account.unused_keys["message", key] = account.unused_keys.get(("message", key)) or advice

    def _try(self, messages: list[dict[str, Any]], tools: Any) -> str | None:
        try:
            return self.encoder.template.render(messages, tools)
        except RecordError:
            return None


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

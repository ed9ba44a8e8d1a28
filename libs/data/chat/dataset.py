"""Fine-tuning data, from files to packed steps: tokenize, drop or cut, split, cap, chain, mix."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from libs.data.batches import Batching
from libs.data.chat.batches import SAMPLE_STREAM, ChatBatches, Examples
from libs.data.chat.cache import ALL_MASKED, ChatTokenizer, Converter, TokenizedChats
from libs.data.chat.encoding import ChatEncoder
from libs.data.chat.schemas import FIELDS, parse_record
from libs.data.chat.template import ChatTemplate
from libs.data.files.records import BadRecords
from libs.data.files.sources import Source, parse_sources, weights_of
from libs.data.forest import Branch
from libs.data.order import permute, random_bits
from libs.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

logger = logging.getLogger(__name__)

# Each use of the seed has its own stream, apart from the epoch orders' too.
_CAP, _CHAINS = SAMPLE_STREAM - 1, SAMPLE_STREAM - 2


@dataclass(frozen=True)
class ChatOptions:
    data_path: str | None = None
    """Files, folders or globs; "a.jsonl:0.7,b.jsonl:0.3" mixes by weight. None is the built-in task."""
    dev_path: str | None = None
    val_set_size: float = 0
    """Without `dev_path`, the number of examples to hold out or, below 1, their share."""
    seq_len: int = 2048
    seed: int = 0
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    last_turn_only: bool = False
    columns: Mapping[str, str] = field(default_factory=dict)
    """From a schema's field to the user's own key, such as {"prompt": "query"}."""
    overlong: Literal["drop", "cut"] = "drop"
    skip_bad_records: bool = False
    max_per_label: int | None = None
    """Caps the training examples that have one "label", which the converter gives them."""
    random_concat_ratio: float = 0.0
    """The chance that a training example continues the one before it, if both fit in `seq_len`."""
    share_prefixes: bool = True


class ChatData:
    """The training and validation examples that `options` describe.

    Every rank may build it at once: one tokenizes, and the others wait. The template is set on `tokenizer`.
    """

    def __init__(
        self, options: ChatOptions, tokenizer: "PreTrainedTokenizerFast", convert: Converter | None = None
    ) -> None:
        self.options = options
        sources = parse_sources(options.data_path) if options.data_path is not None else []
        dev_sources = parse_sources(options.dev_path) if options.dev_path else []
        if weights_of(dev_sources):
            raise UserError("--dev_path takes no weights, since evaluation counts each example once.")
        self.template = ChatTemplate(tokenizer, options.chat_template, options.chat_template_kwargs)
        encoder = ChatEncoder(self.template, options.last_turn_only)
        self._tokenizer = ChatTokenizer(encoder, _checked(options.columns), convert, options.skip_bad_records)
        self._stores: list[TokenizedChats] = []
        self._lengths: list[np.ndarray] = []
        self._lines: list[str] = []

        records = self._load(sources or [None])
        train_stores = list(self._stores)
        if dev_sources:
            dev_records = self._load(dev_sources)
        else:
            records, dev_records = self._split(records)
        self._check_columns()
        self.train = _weighted(self._chained(self._examples(train_stores, self._capped(records))), sources)
        self.dev = self._examples(self._stores, dev_records) if len(dev_records) else None
        self._has_conversations = any(store.report["conversations"] for store in train_stores)
        if self._has_conversations and not self.template.stop_token:
            logger.warning("The %s ends a turn with no special token, so none is taught.", self.template.name)

    @property
    def stop_token_id(self) -> int | None:
        """The token that ends what training teaches the model to write."""
        return self.template.stop_token_id if self._has_conversations else self.template.tokenizer.eos_token_id

    @property
    def template_token_ids(self) -> list[int]:
        """The added tokens that the template writes into this data. A base model may never have learnt them."""
        used = {token for store in self.train.stores for token in store.report["added_ids"]}
        return [token for token in self.template.token_ids if token in used and self._has_conversations]

    def batches(self, batching: Batching) -> tuple[ChatBatches, ChatBatches | None]:
        """The training steps, and the validation steps, which are never shuffled."""
        train = self.train.batches(batching)
        if self.options.share_prefixes and logger.isEnabledFor(logging.INFO):
            logger.info("%s", train.describe_sharing())
        return train, self.dev.batches(replace(batching, shuffle=False)) if self.dev else None

    def encode(self, record: dict[str, Any]) -> list[Branch]:
        """One more record, tokenized as the files' were, at whatever length. A bad one raises RecordError."""
        tokenizer = self._tokenizer
        record = tokenizer.convert(record) if tokenizer.convert else record
        return tokenizer.encoder.encode(parse_record(record, tokenizer.columns))

    def summary(self) -> str:
        lengths = self.train.lengths
        total = (
            f"Training on {len(lengths):,} examples of {lengths.mean():,.0f} tokens on average and "
            f"{lengths.max():,} at most; validating on {len(self.dev or ()):,}."
        )
        return "\n".join([*self._lines, total])

    def _load(self, sources: Sequence[Source | None]) -> np.ndarray:
        """[records, 2] The store and index of each record that has something to train on within seq_len."""
        seq_len, records = self.options.seq_len, []
        for source in sources:
            name = source.name if source else "The built-in task"
            store = self._tokenizer.tokenize(source.files if source else None)
            _report(name, store)
            lengths = store.per_example(np.maximum, store.branch_lengths)
            overlong = lengths > seq_len
            kept = ~overlong
            if self.options.overlong == "cut":
                kept = store.per_example(np.minimum, store.first_trained) < seq_len
            if not kept.any():
                raise UserError(self._why_empty(name, store, lengths))
            line = f"{name}: {kept.sum():,} examples"
            line += f", weight {source.weight:g}." if source and source.weight else "."
            if overlong.any():
                logger.warning(
                    f"{name}: {overlong.sum():,} example(s) are longer than --seq_len {seq_len} (the longest "
                    f"has {lengths.max():,} tokens): {(~kept).sum():,} dropped, "
                    f"{(overlong & kept).sum():,} cut."
                )
            self._lines.append(line)
            indices = np.flatnonzero(kept)
            records.append(np.stack([np.full_like(indices, len(self._stores)), indices], axis=1))
            self._stores.append(store)
            self._lengths.append(np.minimum(lengths, seq_len))
        return np.concatenate(records)

    def _why_empty(self, name: str, store: TokenizedChats, lengths: np.ndarray) -> str:
        seq_len = self.options.seq_len
        if len(store) and self.options.overlong == "drop":
            cause = f"all {len(store):,} examples are longer than --seq_len {seq_len}"
            cause += f" (the shortest has {lengths.min():,} tokens). Raise it, or pass --overlong cut"
        elif len(store):
            cause = f"every answer starts past --seq_len {seq_len}. Raise it over {store.first_trained.min():,}"
        elif store.report["bad_count"]:
            cause = f"no record is usable, such as {store.report['bad_examples'][0].rstrip('.')}"
        elif ALL_MASKED in store.report["notes"]:
            cause = 'every assistant turn has "weight": 0 or "mask": 1'
        else:
            cause = "it has no records"
        return f"{name}: there is nothing to train on: {cause}."

    def _check_columns(self) -> None:
        seen = {column for store in self._stores for column in store.report["columns_seen"]}
        for column in self._tokenizer.columns.values():
            if column not in seen:
                raise UserError(f'--columns: no record has the key "{column}". Check its spelling.')

    def _split(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = self.options.val_set_size
        count = max(1, round(size * len(records))) if 0 < size < 1 else int(size)
        if count >= len(records):
            raise UserError(
                f"--val_set_size {size:g} leaves none of the {len(records):,} examples to train on. "
                "Lower it (0 holds out none), or pass --dev_path."
            )
        # Left in shuffled order, so that an evaluation that stops early still sees every source and label.
        held_out = permute(np.arange(count), len(records), self.options.seed, SAMPLE_STREAM)
        return np.delete(records, held_out, axis=0), records[held_out]

    def _capped(self, records: np.ndarray) -> np.ndarray:
        cap = self.options.max_per_label
        if cap is None:
            return records
        labels = _gather([store.labels for store in self._stores], records)
        order = np.lexsort((random_bits(np.arange(len(records)), self.options.seed, _CAP), labels, records[:, 0]))
        groups = records[order, 0] << 32 | labels[order]
        place_in_group = np.arange(len(order)) - np.searchsorted(groups, groups)
        kept = np.sort(order[place_in_group < cap])
        self._lines.append(f"The cap of {cap:,} for each label leaves out {len(records) - len(kept):,} examples.")
        return records[kept]

    def _examples(self, stores: list[TokenizedChats], records: np.ndarray) -> Examples:
        starts, lengths = np.arange(len(records) + 1), _gather(self._lengths, records)
        seq_len, share = self.options.seq_len, self.options.share_prefixes
        return Examples(stores, records, starts, lengths, seq_len, share, self.template.start_token_id)

    def _chained(self, examples: Examples) -> Examples:
        """Joins neighbours once, by seed, so that a chain is one example to everything after this."""
        ratio, seq_len = self.options.random_concat_ratio, self.options.seq_len
        if not ratio:
            return examples
        records, start_id = examples.records, self.template.start_token_id
        unbranched = _gather([np.diff(store.branch_starts) == 1 for store in self._stores], records)
        chances = random_bits(np.arange(len(records)), self.options.seed, _CHAINS) / 2.0**64
        wanted = (chances[1:] < ratio) & unbranched[1:] & unbranched[:-1] & (records[1:, 0] == records[:-1, 0])
        continues = np.zeros(len(records), bool)
        so_far = examples.lengths.copy()  # The length of each record's chain, through that record.
        for index in (np.flatnonzero(wanted) + 1).tolist():
            store, record = records[index]
            has_start = self._stores[store].branches(record, seq_len)[0][0] == start_id
            length = so_far[index - 1] + so_far[index] - has_start
            if length <= seq_len:
                continues[index], so_far[index] = True, length
        starts = np.append(np.flatnonzero(~continues), len(records))
        self._lines.append(f"{continues.sum():,} examples continue the one before them.")
        return replace(examples, starts=starts, lengths=so_far[starts[1:] - 1])


def _weighted(examples: Examples, sources: list[Source]) -> Examples:
    weights = weights_of(sources)
    if not weights:
        return examples
    sizes = np.bincount(examples.records[examples.starts[:-1], 0], minlength=len(sources)).tolist()
    if 0 in sizes:
        name = sources[sizes.index(0)].name
        raise UserError(f"{name}: --val_set_size leaves none of its examples to train on. Lower it.")
    return replace(examples, mix=list(zip(sizes, weights, strict=True)))


def _checked(columns: Mapping[str, str]) -> dict[str, str]:
    columns = {name.strip().lower(): key.strip().lower() for name, key in columns.items()}
    for name in columns:
        if name not in FIELDS:
            raise UserError(f'--columns takes FIELD=YOUR_KEY, and "{name}" is not one of {", ".join(FIELDS)}.')
    return columns


def _report(name: str, store: TokenizedChats) -> None:
    """From the cache too: a run that reuses it hears the same as the run that made it."""
    BadRecords(True, store.report["bad_count"], store.report["bad_examples"]).log()
    for note, (count, first) in store.report["notes"].items():
        logger.warning("%s: %s example(s) %s. The first is at %s.", name, f"{count:,}", note, first)


def _gather(values_of_stores: Sequence[np.ndarray], records: np.ndarray) -> np.ndarray:
    offsets = np.cumsum([0, *map(len, values_of_stores)])
    return np.concatenate(values_of_stores)[offsets[records[:, 0]] + records[:, 1]]

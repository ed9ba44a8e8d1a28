"""Fine-tuning data, from files to training steps.

`ChatData` tokenizes each source, drops or cuts the examples that are too long, holds some out for validation, and
then applies the optional cap, chaining and mixing. `summary` says what became of every record.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from libs.data.batches import Batching
from libs.data.chat.cache import TokenizedChats
from libs.data.chat.conversation import Prompt
from libs.data.chat.examples import SAMPLE_STREAM, Examples, Prompts, image_uses
from libs.data.chat.loaded_source import LoadedSource
from libs.data.chat.options import ChatOptions
from libs.data.chat.report import quoted
from libs.data.chat.template import ChatTemplate
from libs.data.chat.tokenizing import Converter, RecordTokenizer, split_trained
from libs.data.files.sources import Source, parse_sources, source_names, weights_of
from libs.data.forest import Branch
from libs.data.groups import GroupBatches
from libs.data.shuffling import permute, random_bits
from libs.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

logger = logging.getLogger(__name__)

# Each use of the seed has its own random stream, which also differs from the streams that shuffle the epochs.
_CAP, _CHAINS = SAMPLE_STREAM - 1, SAMPLE_STREAM - 2
_SAMPLED_STEPS = 8


class ChatData:
    """The training and validation examples that `options` describe, as `train` and `dev`.

    Every rank may build it at once: one tokenizes, and the others wait. The chat template is set on `tokenizer`.
    `convert`, if given, is called on each record first, and returns a record in one of the known schemas.
    """

    def __init__(
        self, options: ChatOptions, tokenizer: "PreTrainedTokenizerFast", convert: Converter | None = None
    ) -> None:
        self.options = options
        sources = parse_sources(options.data_path, split=options.data_split) if options.data_path is not None else []
        dev_sources = parse_sources(options.dev_path, split="validation") if options.dev_path else []
        if weights_of(dev_sources):
            raise UserError("--dev_path takes no weights, since evaluation counts each example once.")
        self.template = ChatTemplate(tokenizer, options.chat_template, options.chat_template_kwargs)
        self._tokenizer = RecordTokenizer(options, self.template, convert)
        self._sources: list[LoadedSource] = []
        self._stores: list[TokenizedChats] = []
        self._lines: list[str] = []

        # Below, `records` is [records, 2]: the index of the source, and the index in its store (-1 if dropped).
        records = self._load(sources or [None])
        train_sources = len(self._sources)
        records, dev_records = (records, self._load(dev_sources)) if dev_sources else self._split(records)
        if missing := {*self._tokenizer.columns.values()} - _seen("columns", self._stores):
            raise UserError(f'--columns: no record has the key "{min(missing)}". Check its spelling.')
        self._count(dev_records, "used for validation" if dev_sources else "held out for validation")
        records = self._capped(records)
        self._count(records, "trained")
        self._count_overlap(records, dev_records)

        self.train = replace(
            self._weighted(self._chained(self._examples(records, train_sources)), sources),
            store_names=source_names(sources),
            read_with=lambda changes: ChatData(replace(options, **changes), tokenizer, convert).train,
        )
        self.dev = self._examples(dev_records, len(self._sources)) if len(dev_records) else None
        if self.dev and len(dev_sources) > 1:
            self.dev = replace(self.dev, names=dict(enumerate(source_names(dev_sources), train_sources)))
        self.images = (self.dev and self.dev.images) or self.train.images
        """None if no record has an image."""
        self.has_conversations = True in _seen("templated", self.train.stores)
        if self.has_conversations and not self.template.stop_token and options.kind != "ratings":
            logger.warning(
                "The %s does not end a turn with a special token, so the model learns no token to stop on.",
                self.template.name,
            )

    @property
    def stop_token_ids(self) -> list[int]:
        """The token that training teaches the model to end its answers with, then any other that ends a tool call."""
        ids = self.template.stop_token_ids if self.has_conversations else [self.template.tokenizer.eos_token_id]
        return [id_ for id_ in ids if id_ is not None]

    @property
    def template_token_ids(self) -> list[int]:
        """The added tokens that the template writes into this data. A base model may never have learnt them."""
        used = _seen("added_ids", self.train.stores)
        return [token for token in self.template.token_ids if token in used and self.has_conversations]

    @property
    def uncut_lengths(self) -> np.ndarray:
        """The tokens in every example, training or validation, before any was dropped or cut for its length."""
        return np.concatenate([store.details.length for store in self._stores])

    @property
    def forms(self) -> set[str]:
        """How the records of the kinds "labels" and "ratings" judge answers: as a "pair", by "label" or by "score"."""
        return _seen("forms", self._stores)

    def batches(self, batching: Batching) -> tuple[GroupBatches, GroupBatches | None]:
        """The training steps, and the validation steps, which are never shuffled."""
        if self.options.share_prefixes and logger.isEnabledFor(logging.INFO):
            logger.info("%s", describe_sharing(self.train.batches(batching)))
        return GroupBatches.of(self, batching, replace(batching, shuffle=False))

    def prompts(self, examples: Examples) -> Sequence[Prompt]:
        """What to generate from, and to score, for each of `examples`, which are `train`, `dev` or a part of them."""
        if not self._tokenizer.keeps_prompts:
            raise ValueError('Prompts need ChatOptions with kind="prompts" or keep_prompts=True.')
        return Prompts(examples.stores, examples.records[examples.starts[:-1]])

    def encode(self, record: dict[str, Any]) -> list[Branch]:
        """Tokenizes one more record, also if it is longer than `seq_len`. A bad one raises RecordError."""
        return self._tokenizer.encode(record)

    def require_vocabulary(self, size: int, advice: str = "") -> None:
        """Raises a `UserError` if an example has a token id that a model with `size` embedding rows lacks.

        `advice`, if given, ends the message, in place of the general advice.
        """
        for source in self._sources:
            for index in np.flatnonzero(source.kept & (source.store.details.largest_id >= size)).tolist():
                ids, _ = split_trained(np.concatenate(source.store.branches(index, self.options.seq_len)))
                if not len(missing := ids[ids >= size].tolist()):
                    continue  # The id lay beyond the cut.
                token = self.template.tokenizer.convert_ids_to_tokens(missing[0])
                if token is None:
                    what, advice = f"the token id {missing[0]}", "Were its ids made with another model's tokenizer?"
                else:
                    what = f"the token {quoted(token)} (id {missing[0]})"
                    advice = advice or "Resize the model's embedding to fit its tokenizer, or remove the token."
                where = source.store.where(index)
                raise UserError(f"{where}: {what} has no row in the model's embedding, of {size:,} rows. {advice}")

    def summary(self) -> str:
        """A table for each source that says what was read, trained, left out and not used; then the totals."""
        lengths = self.train.lengths
        total = (
            f"Training on {len(lengths):,} examples of {lengths.mean():,.0f} tokens on average and "
            f"{lengths.max():,} at most; validating on {len(self.dev or ()):,}."
        )
        lines = [*(str(source.table) for source in self._sources), *self._lines]
        if self.images:
            keys = np.unique(np.concatenate([store.image_keys for store in self._stores])).tolist()
            tokens = np.array([self.images.known[key].tokens for key in keys])
            lines.append(
                f"{len(keys):,} different images, of {tokens.min():,} to {tokens.max():,} tokens each "
                f"({tokens.mean():,.0f} on average). The processor's size, in --processor_kwargs, changes that."
            )
        return "\n".join([*lines, total])

    def _load(self, sources: Sequence[Source | None]) -> np.ndarray:
        records = []
        for source in sources:
            self._stores.append(store := TokenizedChats(self._tokenizer, source.files if source else []))
            self._sources.append(loaded := LoadedSource(source, store, self.options))
            indices = loaded.candidates()
            records.append(np.stack([np.full_like(indices, len(self._sources) - 1), indices], axis=1))
        return np.concatenate(records)

    def _split(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draws from all the records, dropped or not, so that every tokenizer holds out the same ones."""
        size, fitting = self.options.val_set_size, _kept(records)
        if not size or (size < 1 and len(fitting) == 1):  # One example has no share to spare.
            return records, records[:0]
        most = self.options.max_val_set_size if self.options.reader_version > 1 else None
        has_images = any(store.images for store in self._stores)
        # If that draw leaves nothing on one side, the only choice is to draw from the records that fit.
        for pool in (records, fitting) if self.options.data_version > 1 else (fitting,):
            count = min(max(1, round(size * len(pool))), most or len(pool)) if size < 1 else int(size)
            # Left in shuffled order, so that an evaluation that stops early still sees every source and label.
            drawn = permute(np.arange(min(count, len(pool))), len(pool), self.options.seed, SAMPLE_STREAM)
            if has_images:
                drawn = self._with_whole_images(pool, len(drawn))
            train, dev = np.delete(pool, drawn, axis=0), pool[drawn]
            if len(_kept(train)) and len(_kept(dev)):
                if len(pool) < len(records):
                    self._lines.append(
                        "The validation examples were drawn from those that fit --seq_len, so a model with another "
                        "tokenizer may hold out different ones."
                    )
                elif lost := len(dev) - len(_kept(dev)):
                    self._lines.append(
                        f"{lost:,} of the {len(dev):,} records drawn for validation are among those left out above. "
                        "To compare models that have different tokenizers, choose a --seq_len that keeps them all."
                    )
                return train, dev
        raise UserError(
            f"--val_set_size {size:g} leaves none of the {len(fitting):,} examples to train on. "
            + "Examples that share an image are held out together. " * has_images
            + "Lower it (0 holds out none), or pass --dev_path."
        )

    def _with_whole_images(self, pool: np.ndarray, count: int) -> np.ndarray:
        """About `count` indices into `pool`. Records that share an image, also through others, are drawn together."""
        users, keys = image_uses(self._stores, pool)
        labels, images = np.arange(len(pool)), np.unique(keys, return_inverse=True)[1]
        while True:  # Each record takes the lowest label among the users of its images, until none changes.
            lowest, before = np.full(len(images), len(pool)), labels.copy()
            np.minimum.at(lowest, images, labels[users])
            np.minimum.at(labels, before[users], lowest[images])
            if np.array_equal(labels := labels[labels], before):
                break
        bits = random_bits(labels, self.options.seed, SAMPLE_STREAM)
        order = np.argsort(bits, kind="stable")
        return order[: np.searchsorted(bits[order], bits[order[count - 1]], side="right")]

    def _capped(self, records: np.ndarray) -> np.ndarray:
        cap = self.options.max_per_label
        if cap is None:
            return records
        records = _kept(records)
        labels = _gather([store.labels for store in self._stores], records)
        order = np.lexsort((random_bits(np.arange(len(records)), self.options.seed, _CAP), labels, records[:, 0]))
        groups = records[order, 0] << 32 | labels[order]
        place_in_group = np.arange(len(order)) - np.searchsorted(groups, groups)
        self._count(records[order[place_in_group >= cap]], f"left out by the cap of {cap:,} for each label", True)
        return records[np.sort(order[place_in_group < cap])]

    def _count(self, records: np.ndarray, text: str, with_place: bool = False) -> None:
        records = _kept(records)
        for at, source in enumerate(self._sources):
            source.count(records[records[:, 0] == at, 1], text, with_place)

    def _count_overlap(self, records: np.ndarray, dev_records: np.ndarray) -> None:
        records, dev_records = _kept(records), _kept(dev_records)
        if not len(dev_records):
            return
        if any(store.images for store in self._stores):
            users, keys = image_uses(self._stores, dev_records)
            if len(seen := dev_records[np.unique(users[np.isin(keys, image_uses(self._stores, records)[1])])]):
                logger.warning(
                    f"{len(seen):,} of the examples in --dev_path have an image that is also trained on. The first is "
                    f"at {self._stores[seen[0, 0]].where(seen[0, 1])}. --val_set_size would hold out whole images."
                )
        digests = [store.details.digest for store in self._stores]
        repeated = dev_records[np.isin(_gather(digests, dev_records), _gather(digests, records))]
        self._count(repeated, "of the validation examples are also in the training data", True)
        if len(repeated) and self.options.dev_path:
            source, index = repeated[0]
            logger.warning(
                f"{len(repeated):,} of the {len(dev_records):,} examples in --dev_path are also in the training data, "
                "so the validation loss will look better than it is. "
                f"The first is at {self._stores[source].where(index)}."
            )

    def _examples(self, records: np.ndarray, source_count: int) -> Examples:
        is_kept, records = records[:, 1] >= 0, _kept(records)
        return Examples(
            stores=self._stores[:source_count],
            records=records,
            starts=np.arange(len(records) + 1),
            lengths=_gather([source.lengths for source in self._sources], records),
            seq_len=self.options.seq_len,
            share_prefixes=self.options.share_prefixes,
            start_token_id=self.template.start_token_id,
            candidates=None if is_kept.all() else np.where(is_kept, np.cumsum(is_kept) - 1, -1),
        )

    def _chained(self, examples: Examples) -> Examples:
        """Joins neighbouring examples once, by seed. From here on, a chain of them is one example."""
        ratio, seq_len = self.options.random_concat_ratio, self.options.seq_len
        if not ratio:
            return examples
        records, start_id = examples.records, self.template.start_token_id
        unbranched = _gather([np.diff(store.branch_starts) == 1 for store in examples.stores], records)
        chances = random_bits(np.arange(len(records)), self.options.seed, _CHAINS) / 2.0**64
        wanted = (chances[1:] < ratio) & unbranched[1:] & unbranched[:-1] & (records[1:, 0] == records[:-1, 0])
        continues = np.zeros(len(records), bool)
        so_far = examples.lengths.copy()  # The length of each record's chain, up to and including that record.
        for index in (np.flatnonzero(wanted) + 1).tolist():
            store, record = records[index]
            has_start = examples.stores[store].branches(record, seq_len)[0][0] == start_id
            length = so_far[index - 1] + so_far[index] - has_start
            if length <= seq_len:
                continues[index], so_far[index] = True, length
        starts = np.append(np.flatnonzero(~continues), len(records))
        self._lines.append(f"{continues.sum():,} examples continue the one before them.")
        return replace(examples, starts=starts, lengths=so_far[starts[1:] - 1], candidates=None)

    def _weighted(self, examples: Examples, sources: list[Source]) -> Examples:
        if not (weights := weights_of(sources)):
            return examples
        records, stores = examples.records, examples.stores
        sizes = np.bincount(records[examples.starts[:-1], 0], minlength=len(sources)).tolist()
        if 0 in sizes:
            name = sources[sizes.index(0)].name
            raise UserError(f"{name}: --val_set_size leaves none of its examples to train on. Lower it.")
        if any(store.details.is_document.any() for store in stores):
            # A row of text has many times a chat's trained tokens, so a share of the examples would say little.
            trained = _gather([source.trained_tokens for source in self._sources[: len(stores)]], records)
            means = np.bincount(records[:, 0], trained) / sizes
            weights = [float(f"{weight / mean:.6g}") for weight, mean in zip(weights, means, strict=True)]
            shares = ", ".join(f"{weight / sum(weights):.1%}" for weight in weights)
            self._lines.append(f"With plain text, the weights are shares of the trained tokens. In examples: {shares}.")
        return replace(examples, mix=list(zip(sizes, weights, strict=True)))


def describe_sharing(batches: GroupBatches) -> str:
    steps = [batches[step] for step in range(1, min(len(batches), _SAMPLED_STEPS) + 1)]
    whole = sum(batch.input_tokens for batch in steps)
    saved = whole - sum(batch.computed_tokens or 0 for batch in steps)
    return (
        f"Sharing prefixes saves {saved:,} of {whole:,} tokens ({saved / whole:.0%}) in the first {len(steps)} step(s)."
    )


def _seen(name: str, stores: Sequence[TokenizedChats]) -> set[Any]:
    return set().union(*(store.seen[name] for store in stores))


def _kept(records: np.ndarray) -> np.ndarray:
    return records[records[:, 1] >= 0]


def _gather(values_of_stores: Sequence[np.ndarray], records: np.ndarray) -> np.ndarray:
    offsets = np.cumsum([0, *map(len, values_of_stores)])
    return np.concatenate(values_of_stores)[offsets[records[:, 0]] + records[:, 1]]

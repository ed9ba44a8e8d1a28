"""One source of chat data after tokenizing: which of its examples fit `seq_len`, and what to tell the user."""

import logging

import numpy as np

from libs.data.chat.cache import TokenizedChats
from libs.data.chat.options import ChatOptions
from libs.data.chat.parsing.conversations import ALL_MASKED
from libs.data.chat.report import Finding, SourceTable
from libs.data.chat.tokenizing import NEVER
from libs.data.files.records import BadRecords
from libs.data.files.sources import Source
from libs.errors import UserError

logger = logging.getLogger(__name__)

_TIES = "have the same chosen and rejected answer, and were left out"


class LoadedSource:
    """Logs the source's warnings, and refuses it if no example is left.

    All that it reports comes from the cache entry, so a run that reuses the cache hears the same as the first run.
    """

    def __init__(self, source: Source | None, store: TokenizedChats, options: ChatOptions) -> None:
        reserved = options.max_new_tokens if options.kind == "prompts" else 0
        self._limit = f"--seq_len {options.seq_len}" + (f" less --max_new_tokens {reserved}" if reserved else "")
        self.store, self._options, seq_len = store, options, options.seq_len - reserved
        name, notes = (source.name, source.notes) if source else ("The built-in task", ())
        title = name + (f", weight {source.weight:g}" if source and source.weight else "")
        self.table = SourceTable(name, [title, *(f"  {note}" for note in notes)], len(store.files) == 1)

        whole_lengths = np.maximum.reduceat(store.branch_lengths, store.branch_starts[:-1])
        self._is_tie = store.details.last_needed == NEVER
        too_long = (whole_lengths > seq_len) & ~self._is_tie
        self.lengths = np.minimum(whole_lengths, seq_len)
        """[examples] Tokens in each example's longest branch, after any cut."""
        self.kept = store.details.last_needed < seq_len if options.overlong == "cut" else ~too_long & ~self._is_tie
        """[examples] Whether each example has something to train on within `seq_len`."""
        BadRecords(True, store.report["bad_count"], store.report["bad_examples"]).log()
        self.table.add([Finding("fate", "read", count=store.report["read"]), *store.findings])
        self.count(store.split, f"are long texts, split into rows of {self._limit}. Each row counts as one example")
        self.count(np.flatnonzero(store.details.is_document), "are plain text, trained whole with no chat template")
        if len(ties := np.flatnonzero(self._is_tie)):
            text = f"{_TIES} ({self._share(store.details.length[ties].sum())})"
            self.table.add([Finding("left out", text, store.where(ties[0]), len(ties))])
        if not self.kept.any():
            raise UserError(f"{name}: there is nothing to train on: {self._why_empty()}.")
        if too_long.any():
            self._count_overlong(np.flatnonzero(too_long & ~self.kept), np.flatnonzero(too_long & self.kept))

    @property
    def trained_tokens(self) -> np.ndarray:
        """[examples] For an example that was cut, this is an estimate."""
        details = self.store.details
        return np.maximum(1, details.trained - (details.length - self.lengths))

    def candidates(self) -> np.ndarray:
        """For each record that any tokenizer could be given, its index in the store, or -1 if this one drops it."""
        indices = np.full(self.store.candidates, -1)
        indices[self.store.details.position[self.kept]] = np.flatnonzero(self.kept)
        return indices

    def count(self, indices: np.ndarray, text: str, with_place: bool = True) -> None:
        """Adds a row about the examples at `indices` of the store to the table."""
        where = self.store.where(indices.min()) if with_place and len(indices) else ""
        self.table.add([Finding("fate", text, where, len(indices))])

    def _count_overlong(self, dropped: np.ndarray, cut: np.ndarray) -> None:
        lengths = self.store.details.length
        longest = f"the longest has {lengths.max():,} tokens"
        lost = lengths[dropped].sum() + (lengths[cut] - self.lengths[cut]).sum()
        logger.warning(
            f"{self.table.name}: {len(dropped) + len(cut):,} example(s) are longer than {self._limit} ({longest}): "
            f"{len(dropped):,} dropped, {len(cut):,} cut. That leaves out {self._share(lost)}."
        )
        if self._options.overlong == "cut" and (self._options.kind == "pairs" or "pair" in self.store.seen["forms"]):
            self.count(dropped, f"dropped: chosen and rejected do not differ within {self._limit}")
        else:
            self.count(dropped, f"dropped: longer than {self._limit}" + ("" if len(cut) else f" ({longest})"))
        self.count(cut, f"cut to {self._limit}, and kept ({longest})")

    def _share(self, tokens: int) -> str:
        """An example with several sequences, such as a pair, counts by its longest."""
        total = self.store.details.length.sum()
        return f"{tokens:,} of its {total:,} tokens, or {tokens / total:.1%}"

    def _why_empty(self) -> str:
        store = self.store
        left_out = [finding.text for finding in store.findings if finding.kind == "left out"]
        if len(store) and self._is_tie.all():
            return f"its records {_TIES}"
        if len(store) and self._options.overlong == "drop":
            advice = "Raise --seq_len" + ("" if self._options.kind == "prompts" else ", or pass --overlong cut")
            return (
                f"all {len(store):,} examples are longer than {self._limit} (the shortest has "
                f"{store.details.length.min():,} tokens). {advice}"
            )
        if len(store):
            return f"every answer starts past {self._limit}. Raise it over {store.details.last_needed.min():,}"
        if store.report["bad_count"]:
            return f"no record is usable, such as {store.report['bad_examples'][0].rstrip('.')}"
        if left_out == [ALL_MASKED]:
            return 'every assistant turn is switched off, with "weight": 0, "mask": 1 or the like'
        return f"its records {', or '.join(left_out)}" if left_out else "it has no records"

"""One source of chat data after tokenizing: which of its examples fit `seq_len`, and what to tell the user."""

import logging
from typing import Literal

import numpy as np

from libs.data.chat.cache import TokenizedChats
from libs.data.chat.report import Finding, Place, SourceTable, quoted
from libs.data.chat.schemas import ALL_MASKED
from libs.data.chat.tokenizing import NEVER
from libs.data.files.records import BadRecords
from libs.data.files.sources import Source
from libs.errors import UserError, printable

logger = logging.getLogger(__name__)

_TIES = "have the same chosen and rejected answer, and were left out"


def warn_about(finding: Finding, name: str, first: str) -> None:
    """Logs `finding` if it deserves a warning. `name` is its source's, and `first` the place of its first record."""
    start = f"{name}: {finding.count:,} example(s)"
    if finding.kind in ("left out", "warning"):
        logger.warning("%s", printable(f"{start} {finding.text}. The first is at {first}."))
    elif finding.advice:
        key = f"the {finding.level} key {quoted(finding.text)}"
        silence = "If it does not matter, name it in --ignore_keys."
        text = f"{start} have {key}, which is not used. {finding.advice}. {silence} The first is at {first}."
        logger.warning("%s", printable(text))


class LoadedSource:
    """Logs the source's warnings, and refuses it if no example is left.

    All that it reports comes from the cache entry, so a run that reuses the cache hears the same as the first run.
    """

    def __init__(
        self,
        source: Source | None,
        store: TokenizedChats,
        seq_len: int,
        overlong: Literal["drop", "cut"],
        reserved: int = 0,
    ) -> None:
        """`reserved` of the `seq_len` tokens are kept free, for the answer that will be generated."""
        self._limit = f"--seq_len {seq_len}" + (f" less --max_new_tokens {reserved}" if reserved else "")
        self._advice = "Raise --seq_len" + ("" if reserved else ", or pass --overlong cut")  # A prompt cannot be cut.
        seq_len -= reserved
        self.name, self.store = source.name if source else "The built-in task", store
        title = self.name + (f", weight {source.weight:g}" if source and source.weight else "")
        self.table = SourceTable(title, source.files, source.notes) if source else SourceTable(title, ())
        whole_lengths = store.per_example(np.maximum, store.branch_lengths)
        self._is_tie = store.details.last_needed == NEVER
        too_long = (whole_lengths > seq_len) & ~self._is_tie
        self.lengths = np.minimum(whole_lengths, seq_len)
        """[examples] Tokens in each example's longest branch, after any cut."""
        self.kept = store.details.last_needed < seq_len if overlong == "cut" else ~too_long & ~self._is_tie
        """[examples] Whether each example has something to train on within `seq_len`."""
        self._warn()
        if not self.kept.any():
            raise UserError(f"{self.name}: there is nothing to train on: {self._why_empty(overlong)}.")
        self._count_left_out()
        if too_long.any():
            self._count_overlong(too_long, overlong)

    def candidates(self) -> np.ndarray:
        """For each record that any tokenizer could be given, its index in the store, or -1 if this one drops it."""
        indices = np.full(self.store.report["candidates"], -1)
        indices[self.store.details.position[self.kept]] = np.flatnonzero(self.kept)
        return indices

    def count(self, indices: np.ndarray, text: str) -> None:
        """Adds a row about the examples at `indices` of the store to the table."""
        if len(indices):
            self.table.add(len(indices), text, self.store.place(indices.min()))

    def where(self, index: int) -> str:
        return self.table.where(self.store.place(index))

    def _warn(self) -> None:
        report = self.store.report
        BadRecords(True, report["bad_count"], report["bad_examples"]).log()
        for finding in self.store.findings:
            warn_about(finding, self.name, self.table.where(finding.first))

    def _count_left_out(self) -> None:
        report = self.store.report
        left_out = [finding for finding in self.store.findings if finding.kind == "left out"]
        self.table.add(len(self.store) + report["bad_count"] + sum(finding.count for finding in left_out), "read")
        if report["bad_count"]:
            place, cause = report["first_bad"]
            self.table.add(report["bad_count"], f"skipped as bad. The first: {cause}", Place(*place))
        self.table.add_findings(left_out)
        if len(ties := np.flatnonzero(self._is_tie)):
            self.count(ties, _TIES)
            logger.warning(
                "%s", f"{self.name}: {len(ties):,} example(s) {_TIES}. The first is at {self.where(ties[0])}."
            )

    def _count_overlong(self, too_long: np.ndarray, overlong: str) -> None:
        longest = f"the longest has {self.store.details.length.max():,} tokens"
        dropped, cut = np.flatnonzero(too_long & ~self.kept), np.flatnonzero(too_long & self.kept)
        logger.warning(
            "%s",
            f"{self.name}: {too_long.sum():,} example(s) are longer than {self._limit} ({longest}): "
            f"{len(dropped):,} dropped, {len(cut):,} cut.",
        )
        if overlong == "cut" and self.store.details.chosen_branches.any():
            self.count(dropped, f"dropped: chosen and rejected do not differ within {self._limit}")
        else:
            self.count(dropped, f"dropped: longer than {self._limit}" + ("" if len(cut) else f" ({longest})"))
        self.count(cut, f"cut to {self._limit}, and kept ({longest})")

    def _why_empty(self, overlong: str) -> str:
        store = self.store
        left_out = [finding.text for finding in store.findings if finding.kind == "left out"]
        if len(store) and self._is_tie.all():
            return f"its records {_TIES}"
        if len(store) and overlong == "drop":
            return (
                f"all {len(store):,} examples are longer than {self._limit} (the shortest has "
                f"{store.details.length.min():,} tokens). {self._advice}"
            )
        if len(store):
            return f"every answer starts past {self._limit}. Raise it over {store.details.last_needed.min():,}"
        if store.report["bad_count"]:
            return f"no record is usable, such as {store.report['bad_examples'][0].rstrip('.')}"
        if left_out == [ALL_MASKED]:
            return 'every assistant turn is switched off, with "weight": 0, "mask": 1 or the like'
        return f"its records {', or '.join(left_out)}" if left_out else "it has no records"

"""Finds validation documents that are also in the training data, which make the validation loss look too good."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from libs.data.files.cache import cache_entry
from libs.data.files.text_files import read_json
from libs.data.tokens.files import TokenStream

_CHUNK_TOKENS = 2**20
_VERSION = 1


class Overlap(NamedTuple):
    """How much of one validation source is also in the training data."""

    documents: int
    """All documents of the validation source."""
    shared: int
    first: int
    """The number of the first shared document, counted from 1. It is 0 if none is shared."""


def find_overlap(train: Sequence[TokenStream], dev: Sequence[TokenStream], eot_id: int) -> list[Overlap]:
    """One result for each of `dev`. Documents end at `eot_id`, and count as shared only if all their tokens agree."""
    dev_documents = [list(_document_digests(stream, eot_id)) for stream in dev]
    wanted = {digest for digests in dev_documents for digest in digests}
    shared = {digest for stream in train for digest in _document_digests(stream, eot_id) if digest in wanted}
    results = []
    for digests in dev_documents:
        numbers = [number for number, digest in enumerate(digests, start=1) if digest in shared]
        results.append(Overlap(len(digests), len(numbers), numbers[0] if numbers else 0))
    return results


def cached_overlap(train: Sequence[TokenStream], dev: Sequence[TokenStream], eot_id: int) -> list[Overlap]:
    """`find_overlap`, computed by the first process that asks and then kept in the cache."""

    def build(folder: Path) -> None:
        (folder / "overlap.json").write_text(json.dumps(find_overlap(train, dev, eot_id)))

    key = [_VERSION, [stream.fingerprint for stream in train], [stream.fingerprint for stream in dev], eot_id]
    return [Overlap(*values) for values in read_json(cache_entry("overlap", key, build) / "overlap.json")]


def _document_digests(stream: TokenStream, eot_id: int) -> Iterator[bytes]:
    """A digest of each document that is not empty. A document may span any number of chunks."""
    digest, is_empty = hashlib.sha256(), True
    for start in range(0, len(stream), _CHUNK_TOKENS):
        ids = stream.read([start], [min(_CHUNK_TOKENS, len(stream) - start)])[0].astype(np.uint32)
        begin = 0
        for end in np.flatnonzero(ids == eot_id).tolist():
            if end > begin or not is_empty:
                digest.update(ids[begin:end].data)
                yield digest.digest()[:12]
            digest, is_empty, begin = hashlib.sha256(), True, end + 1
        digest.update(ids[begin:].data)
        is_empty = is_empty and begin == len(ids)
    if not is_empty:
        yield digest.digest()[:12]

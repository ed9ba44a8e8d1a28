"""Finds validation documents that are also in the training data, which make the validation loss look too good."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from libs.data.files.cache import cache_entry
from libs.data.files.text_files import read_json
from libs.data.tokens.files import TokenStream

logger = logging.getLogger(__name__)

_CHUNK_TOKENS = 2**20
_VERSION = 1


def warn_of_overlap(train: Sequence[TokenStream], dev: Sequence[TokenStream], eot_id: int, *, cached: bool) -> None:
    """Documents end at `eot_id`, and count as shared only if all their tokens agree."""

    def build(folder: Path) -> None:
        (folder / "overlap.json").write_text(json.dumps(list(_count(train, dev, eot_id))))

    key = [_VERSION, [stream.fingerprint for stream in train], [stream.fingerprint for stream in dev], eot_id]
    counts = read_json(cache_entry("overlap", key, build) / "overlap.json") if cached else _count(train, dev, eot_id)
    for stream, (documents, shared, first) in zip(dev, counts, strict=True):
        if shared:
            logger.warning(
                f"--dev_path {stream.name}: {shared:,} of its {documents:,} document(s) are also in the training data, "
                f"so the validation loss will look better than it is. The first is document {first:,}. Remove them "
                "from one side."
            )


def _count(train: Sequence[TokenStream], dev: Sequence[TokenStream], eot_id: int) -> Iterator[tuple[int, int, int]]:
    """For each of `dev`: its documents, how many are also in `train`, and the number of the first of those."""
    dev_documents = [list(_document_digests(stream, eot_id)) for stream in dev]
    wanted = {digest for digests in dev_documents for digest in digests}
    shared = {digest for stream in train for digest in _document_digests(stream, eot_id) if digest in wanted}
    for digests in dev_documents:
        numbers = [number for number, digest in enumerate(digests, start=1) if digest in shared]
        yield len(digests), len(numbers), min(numbers, default=0)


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

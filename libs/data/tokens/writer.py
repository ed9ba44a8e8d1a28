"""Tokenizes text into token files, on all cores and with memory that does not grow with the text."""

import hashlib
import json
import logging
import os
import shutil
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from libs.data.files.atomic import publish
from libs.data.files.cache import cache_entry, locked
from libs.data.files.sources import Source, source_names
from libs.data.files.workers import chunked, map_in_order
from libs.data.tokens.checksums import DIGEST_CHARS, digest_of_json, read_chunks, table_path, write_table
from libs.data.tokens.documents import PIECE_CHARS, Corpus, Piece
from libs.data.tokens.files import FORMAT_VERSION, HEADER_BYTES, TokenFile, pack_header
from libs.data.tokens.progress import PROGRESS_FILE, Progress
from libs.data.tokens.tokenizer import ByteTokenizer, Tokenizer, is_saved_in
from libs.errors import UserError

logger = logging.getLogger(__name__)

TRAIN_FILE, DEV_FILE = "train.bin", "dev.bin"
SOURCES_FILE = "dev_sources.json"
"""If dev.bin is from several sources: each one's name and its number of tokens there, in order."""

_PROGRESS_SECONDS = 5


def cached_tokens(corpus: Corpus, tokenizer: Tokenizer) -> TokenFile:
    """The corpus as a token file in the cache, written by the first process that asks."""

    def build(folder: Path) -> None:
        path = folder / TRAIN_FILE
        digest = write_tokens(path, tokenize(corpus.pieces(), tokenizer, chars=corpus.chars()), tokenizer)
        _require_tokens(path, corpus.name)
        finish_header(path, tokenizer, digest=digest, skipped_records=corpus.bad.count)
        corpus.bad.log()

    key = [FORMAT_VERSION, corpus.key(), tokenizer.fingerprint]
    return TokenFile.open(cache_entry("tokens", key, build) / TRAIN_FILE)


def prepare_folder(
    corpora: Sequence[Corpus],
    tokenizer: Tokenizer,
    folder: Path,
    *,
    val_fraction: float = 0.0,
    max_tokens: int | None = None,
    workers: int | None = None,
) -> tuple[TokenFile, TokenFile | None]:
    """Writes train.bin, the last `val_fraction` of each corpus as dev.bin, and the tokenizer into `folder`.

    Nothing is ever overwritten. If the files are already there from the same data and settings, this does nothing, and
    otherwise it raises a UserError. train.bin is moved into place last, so its presence means that the folder is whole.
    """
    request = [[corpus.key() for corpus in corpora], tokenizer.fingerprint, val_fraction, max_tokens]
    source = digest_of_json(request)
    train, dev = folder / TRAIN_FILE, folder / DEV_FILE
    with staging_folder(folder) as staging:
        for path in (train, dev):
            if os.path.lexists(path) and _source_of(path) != source:
                raise UserError(
                    f"{path}: is there already, from other data or settings. Delete it, or choose another --output_dir."
                )
        if train.exists() and (dev.exists() or not val_fraction):
            logger.info("%s is prepared already.", folder)
        else:
            is_saved_in(tokenizer, folder)  # Refuses a tokenizer/ that is in the way now, before the long work.
            progress = Progress(staging / TRAIN_FILE, corpora, source)
            sizes = [corpus.chars() or 0 for corpus in corpora]
            chars = sum(sizes) if all(sizes) and not progress.tokens else None
            blocks = tokenize(progress.pieces(), tokenizer, workers, chars, max_tokens, progress)
            digest = write_tokens(staging / TRAIN_FILE, blocks, tokenizer, kept=progress.tokens)
            _require_tokens(staging / TRAIN_FILE, corpora[0].name)
            if val_fraction:
                dev_digest, held = _move_tails(staging, progress.documents, val_fraction, tokenizer)
                several = {"sources": len(corpora)} if len(corpora) > 1 else {}
                finish_header(staging / DEV_FILE, tokenizer, digest=dev_digest, source=source, **several)
                if several:
                    names = source_names([Source(corpus.name, (Path(corpus.name),)) for corpus in corpora])
                    (staging / SOURCES_FILE).write_text(json.dumps(dict(zip(names, held, strict=True))))
            skipped = sum(corpus.bad.count for corpus in corpora)
            finish_header(staging / TRAIN_FILE, tokenizer, digest=digest, source=source, skipped_records=skipped)
            for corpus in corpora:
                corpus.bad.log()
            tokenizer.save(folder)
            publish_tokens(staging, [SOURCES_FILE, DEV_FILE, TRAIN_FILE] if val_fraction else [TRAIN_FILE])
    return TokenFile.open(train), TokenFile.open(dev) if val_fraction else None


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """A hidden folder inside `folder` for unfinished files. One process holds it at a time, and then removes it.

    After an error or an interruption the folder stays, if it has a record of `Progress` to continue from.
    """
    staging = folder / ".ladle.partial"
    try:
        with locked(folder / ".ladle.lock"):
            staging.mkdir(exist_ok=True)
            try:
                yield staging
                (staging / PROGRESS_FILE).unlink(missing_ok=True)
            finally:
                if (staging / PROGRESS_FILE).exists():
                    logger.info("The work so far is kept in %s. The same command continues it.", staging)
                else:
                    shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise UserError(f"{folder}: cannot be written: {error.strerror or error}.") from None


def publish_tokens(staging: Path, names: Sequence[str]) -> None:
    """Moves finished token files out of a staging folder in the given order, each after its block checksums."""
    for name in names:
        for path in filter(Path.exists, (table_path(staging / name), staging / name)):
            publish(path, staging.parent / path.name)


def tokenize(
    pieces: Iterable[Piece],
    tokenizer: Tokenizer,
    workers: int | None = None,
    chars: int | None = None,
    max_tokens: int | None = None,
    progress: Progress | None = None,
) -> Iterator[NDArray[np.integer]]:
    """Arrays of ids, with the end-of-text token after each document. `chars` is used only to estimate the time left.

    With `progress`, the `pieces` must be its own, and each array must be written before the next is asked for.
    """
    dtype = _dtype(tokenizer)
    end = np.array([tokenizer.eot_id], dtype)

    def encode(group: list[Piece]) -> tuple[NDArray[np.integer], int]:
        parts = []
        for piece in group:
            parts += [tokenizer.encode_array(piece.text), end[: int(piece.ends_document)]]
        return np.concatenate(parts, dtype=dtype, casting="unsafe"), sum(len(piece.text) for piece in group)

    if isinstance(tokenizer, ByteTokenizer):
        workers = 1  # Sending text to a worker would cost more than encoding it.
    bookmarks: deque[dict[str, Any] | None] = deque()  # The reader runs ahead of the writer.

    def groups() -> Iterator[list[Piece]]:
        for group in chunked(pieces, lambda piece: len(piece.text), 2 * PIECE_CHARS):
            bookmarks.append(progress.bookmark() if progress and group[-1].ends_document else None)
            yield group

    tokens = earlier = progress.tokens if progress else 0
    chars_done = 0
    began = reported = time.monotonic()
    # The encoders release the GIL, but threads would still wait for it while the reader parses. So use processes.
    for ids, length in map_in_order(encode, groups(), workers):
        if max_tokens is not None and tokens + len(ids) >= max_tokens:
            yield ids[: max_tokens - tokens]
            return
        yield ids
        tokens, chars_done, now = tokens + len(ids), chars_done + length, time.monotonic()
        if (bookmark := bookmarks.popleft()) and progress:
            progress.save_if_due(tokens, bookmark)
        if now - reported > _PROGRESS_SECONDS:
            rate = (tokens - earlier) / (now - began)
            done = min(max(chars_done / chars if chars else 0, tokens / max_tokens if max_tokens else 0), 0.99)
            left = f", {done:.0%}, about {tokens / rate * (1 / done - 1):,.0f} s left" if done and rate else ""
            logger.info("Tokenizing: %s tokens at %s a second%s", f"{tokens:,}", f"{rate:,.0f}", left)
            reported = now


def write_tokens(
    path: Path, blocks: Iterable[NDArray[np.integer]], tokenizer: Tokenizer, *, header: bool = True, kept: int = 0
) -> str:
    """Writes ids as uint16, or as uint32 if the vocabulary needs it, and returns their digest.

    The header marks the file as unfinished until `finish_header`. `kept` continues such a file, after that many ids.
    """
    dtype, digest, start = _dtype(tokenizer), hashlib.sha256(), pack_header() if header else b""
    with open(path, "r+b" if kept else "wb") as file:
        file.write(start)
        file.truncate(file.seek(len(start) + kept * dtype.itemsize))
        for data in read_chunks(path, len(start)):
            digest.update(data)
        for block in blocks:
            data = block.astype(dtype, copy=False).tobytes()
            file.write(data)
            file.flush()
            digest.update(data)
    return digest.hexdigest()[:DIGEST_CHARS]


def finish_header(path: Path, tokenizer: Tokenizer, **fields: Any) -> None:
    """Completes the header, with `fields` in it, and writes the block checksums. The ids must not change after this."""
    header = pack_header(
        dtype=_dtype(tokenizer).name,
        tokens=(path.stat().st_size - HEADER_BYTES) // _dtype(tokenizer).itemsize,
        vocab_size=tokenizer.vocab_size,
        eot_id=tokenizer.eot_id,
        tokenizer=tokenizer.name.encode("ascii", "replace").decode()[-200:],
        tokenizer_signature=tokenizer.signature,
        checksum=write_table(path, HEADER_BYTES),
        **fields,
    )
    with open(path, "r+b") as file:
        file.write(header)


def _source_of(path: Path) -> str | None:
    """The digest of the data and settings that `prepare_folder` made this file from; None for any other file."""
    try:
        return TokenFile.open(path).header.get("source")
    except UserError:
        return None


def _dtype(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")


def _require_tokens(path: Path, name: str) -> None:
    if path.stat().st_size == HEADER_BYTES:
        raise UserError(f"{name}: has no text to train on.")


def _move_tails(staging: Path, documents: list[int], fraction: float, tokenizer: Tokenizer) -> tuple[str, list[int]]:
    """Moves the last `fraction` of each corpus from train.bin to dev.bin. Only now are their lengths known.

    `documents` has each corpus's number of documents. Returns dev.bin's digest, and each corpus's tokens in it.
    """
    source, dtype = staging / TRAIN_FILE, _dtype(tokenizer)
    tokens = (source.stat().st_size - HEADER_BYTES) // dtype.itemsize

    def ids(start: int, stop: int) -> Iterator[NDArray[np.integer]]:
        for at in range(start, stop, 2**20):
            yield np.fromfile(source, dtype, min(2**20, stop - at), offset=HEADER_BYTES + at * dtype.itemsize)

    ahead = np.cumsum(documents[:-1], dtype=np.int64)  # The documents from here to the end of each corpus but the last.
    ends, at = np.where(ahead > 0, tokens, 0), 0
    for chunk in ids(0, tokens if len(ahead) else 0):
        marks = np.flatnonzero(chunk == tokenizer.eot_id)
        here = (ahead > 0) & (ahead <= len(marks))
        ends[here] = at + marks[ahead[here] - 1] + 1
        ahead, at = ahead - len(marks), at + len(chunk)
    spans = [(a, a + int((b - a) * (1 - fraction)), b) for a, b in pairwise([0, *ends.tolist(), tokens])]
    if not 0 < sum(stop - cut for _, cut, stop in spans) < tokens:
        raise UserError(f"--val_fraction {fraction} of {tokens:,} tokens leaves one of the splits empty.")
    digest = write_tokens(staging / DEV_FILE, (part for _, cut, stop in spans for part in ids(cut, stop)), tokenizer)
    if len(spans) > 1:  # Ids are about to move, so an interrupted preparation could not continue from this file.
        (staging / PROGRESS_FILE).unlink(missing_ok=True)
    with open(source, "r+b") as file:
        file.seek(HEADER_BYTES + spans[0][1] * dtype.itemsize)
        file.writelines(part.tobytes() for start, cut, _ in spans[1:] for part in ids(start, cut))
        file.truncate()
    return digest, [stop - cut for _, cut, stop in spans]

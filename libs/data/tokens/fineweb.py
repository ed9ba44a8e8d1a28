"""Prepares FineWeb under LightGPT's file names, so that token files made by LightGPT can be reused."""

import logging
from collections.abc import Iterator
from pathlib import Path

from libs.data.tokens.documents import HubCorpus, Piece
from libs.data.tokens.files import TokenFile
from libs.data.tokens.progress import Progress
from libs.data.tokens.vocabularies import ENCODINGS, load_tokenizer
from libs.data.tokens.writer import finish_header, publish_tokens, staging_folder, tokenize, write_tokens
from libs.errors import UserError

logger = logging.getLogger(__name__)

_DATASET = "HuggingFaceFW/fineweb"
_WIDE_ENCODINGS = ("cl100k_base", "o200k_base")
_TAIL_TOKENS = 256


def prepare_lightgpt(
    dataset_path: str | Path, subset: str | None, encoding: str, test_documents: int, workers: int | None = None
) -> tuple[str, str]:
    """The paths of the train and test token files. If they do not exist, FineWeb is streamed from the Hub to make them.

    The test file has the data set's first `test_documents` documents. Every rank may call this at the same time.
    If it is interrupted, the next call continues.
    """
    if encoding not in ENCODINGS:
        raise UserError(f"--token_encoding {encoding}: is not one of {', '.join(ENCODINGS)}.")
    folder, wide = Path(dataset_path).expanduser(), encoding in _WIDE_ENCODINGS
    paths = [folder / f"fineweb-{subset}-{split}-{encoding}.bin" for split in ("train", "test")]
    if wide:
        narrow, paths = paths, [path.with_suffix(".uint32.bin") for path in paths]
        for old, new in zip(narrow, paths, strict=True):
            if old.exists():
                logger.warning("Refusing %s: %s's ids do not fit in its uint16. Using %s.", old, encoding, new.name)
    train, test = paths
    if not (train.exists() and test.exists()):
        with staging_folder(folder) as staging:
            if train.exists() != test.exists():
                there, missing = (train, test) if train.exists() else (test, train)
                raise UserError(
                    f"{missing}: is missing, and a new one could share documents with {there.name}. "
                    "Restore it, or delete both to prepare them again."
                )
            if not train.exists():  # Another rank may have written them while this one waited.
                logger.info("Streaming %s (%s) into %s.", _DATASET, subset or "all of it", folder)
                progress = Progress(staging / train.name, [HubCorpus(_DATASET, subset)], test_documents)
                tokenizer, pieces = load_tokenizer(encoding), progress.pieces()
                parts = [(test, _first_documents(pieces, test_documents), None)] if not progress.tokens else []
                for path, text, its_progress in [*parts, (train, pieces, progress)]:
                    blocks = tokenize(text, tokenizer, workers, progress=its_progress)
                    digest = write_tokens(staging / path.name, blocks, tokenizer, header=wide, kept=progress.tokens)
                    if wide:
                        finish_header(staging / path.name, tokenizer, digest=digest)
                publish_tokens(staging, [test.name, train.name])
    for path in paths:
        _require_finished(TokenFile.open(path))
    return str(train), str(test)


def _first_documents(pieces: Iterator[Piece], count: int) -> Iterator[Piece]:
    while count and (piece := next(pieces, None)):
        count -= piece.ends_document
        yield piece


def _require_finished(file: TokenFile) -> None:
    """LightGPT creates its file at full size and then fills it, so an interrupted file ends in zeros."""
    (tail,) = file.read([(max(file.tokens - _TAIL_TOKENS, 0), file.tokens)])
    if not tail.any():
        raise UserError(f"{file.path}: ends in zeros, so it was only half written. Delete it to prepare it again.")

"""How far the writing of a token file has got, so that an interrupted preparation can continue."""

import json
import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from libs.data.files.atomic import flush_to_disk, write_atomically
from libs.data.tokens.documents import Corpus, HubCorpus, Piece

logger = logging.getLogger(__name__)

PROGRESS_FILE = "progress.json"
_FORMAT_VERSION = 1
_SAVE_SECONDS = 30


class Progress:
    """The progress of writing `path` from `corpora`. `settings` is a JSON value with all else that decides the ids.

    `path` is in a staging folder. If that holds the work of another preparation, the folder is emptied.
    """

    def __init__(self, path: Path, corpora: Sequence[Corpus], settings: object) -> None:
        self._path, self._file, self._corpora = path, path.with_name(PROGRESS_FILE), corpora
        self._request = json.dumps([_FORMAT_VERSION, path.name, [corpus.key() for corpus in corpora], settings])
        self._hub = corpora[0] if len(corpora) == 1 and isinstance(corpora[0], HubCorpus) else None
        self._saved_at = time.monotonic()
        self.tokens, self._pieces, self._position = 0, 0, None
        """How many tokens an earlier process wrote, from how many pieces, and where that left the Hub's stream."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(self._file.read_text())
            if saved["request"] == self._request and path.stat().st_size >= saved["bytes"]:
                tokens, pieces = int(saved["tokens"]), int(saved["pieces"])
                self.tokens, self._pieces, self._position = tokens, pieces, saved["position"]
        self.documents = [0] * len(corpora)
        """How many documents of each corpus `pieces` has passed."""
        if self.tokens:
            logger.info("Continuing an interrupted preparation, after %s tokens.", f"{self.tokens:,}")
        else:
            shutil.rmtree(path.parent)
            path.parent.mkdir()

    def pieces(self) -> Iterator[Piece]:
        """The text that is left. Files are read again up to that point, but the Hub's finished shards are not."""
        if self._hub and self._position:
            self._hub.start = self._position
        every_piece = ((index, piece) for index, corpus in enumerate(self._corpora) for piece in corpus.pieces())
        for count, (index, piece) in enumerate(every_piece, self._pieces if self._position else 0):
            self.documents[index] += piece.ends_document
            if count == self._pieces:
                self._pieces += 1
                yield piece

    def bookmark(self) -> dict[str, Any]:
        """The place after the piece that was read last, which must end a document."""
        return {"pieces": self._pieces, "position": self._hub and self._hub.position()}

    def save_if_due(self, tokens: int, bookmark: dict[str, Any]) -> None:
        """Call this once the `tokens` before `bookmark` have been written."""
        if time.monotonic() - self._saved_at < _SAVE_SECONDS:
            return
        for path in self._path.parent.iterdir():
            flush_to_disk(path)
        sizes = {"tokens": tokens, "bytes": self._path.stat().st_size}
        write_atomically(self._file, json.dumps({"request": self._request} | sizes | bookmark))
        self._saved_at = time.monotonic()

"""reference_log_probs.jsonl: what the reference model gave each example, kept in the run's folder.

    {"format": "ladle reference log-probabilities", "version": 1, "model": "9f2c..."}
    {"log_probs": {"5d1e...": [-31.25, -48.5], ...}, "checksum": "c0a8..."}
    ...

An example is named by a hash of its tokens, and has one summed log-probability for each of its branches. So the file
does not depend on the order of the data or the number of ranks. Lines are only ever appended. A line that was cut off
or damaged fails its checksum, and its examples are computed again.
"""

import json
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from libs.data import Group
from libs.errors import UserError, check_format_version

logger = logging.getLogger(__name__)

FILE_NAME = "reference_log_probs.jsonl"
_FORMAT, _VERSION = "ladle reference log-probabilities", 1

LogProbs = dict[str, list[float]]


def key_of(group: Group) -> str:
    digest = xxhash.xxh3_128()
    for ids, trained, _ in group.branches:
        digest.update(np.concatenate([[len(ids)], ids, trained]).astype("<i8").tobytes())
    return digest.hexdigest()


def read_file(path: Path) -> tuple[str | None, LogProbs]:
    """The hash of the model that wrote the file, and the file's sound lines. None and nothing if there is no file."""
    if not path.exists():
        return None, {}
    first, *lines = path.read_bytes().splitlines() or [b""]
    header = _parse(first)
    if header.get("format") != _FORMAT:
        raise UserError(f"{path} is damaged, or was not written by this run. Move it away, and run again.")
    check_format_version(header.get("version"), _VERSION, path)
    rows = [_parse(line) for line in lines if line]
    sound = [row["log_probs"] for row in rows if row.get("checksum") == _checksum(row.get("log_probs"))]
    if len(sound) < len(rows):
        logger.info("%s: skipping %d line(s) that are cut off or damaged.", path, len(rows) - len(sound))
    return header.get("model"), {key: values for row in sound for key, values in row.items()}


def header_of(model: str) -> str:
    return json.dumps({"format": _FORMAT, "version": _VERSION, "model": model})


def append(path: Path, log_probs: LogProbs) -> None:
    with path.open("a") as file:
        # The newline goes first, so that a line that was cut off cannot spoil this one.
        file.write("\n" + json.dumps({"log_probs": log_probs, "checksum": _checksum(log_probs)}))
        file.flush()
        os.fsync(file.fileno())


def _checksum(log_probs: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(log_probs).encode())


def _parse(line: bytes) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except ValueError:
        return {}
    return row if isinstance(row, dict) else {}

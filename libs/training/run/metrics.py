"""metrics.jsonl, and the speed and memory figures that go into it."""

import json
import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from libs.training.planning.machines import real_device

Row = dict[str, Any]


class MetricsFile:
    """metrics.jsonl or completions.jsonl: one JSON object on each line, in the order of their "step".

    Opening it deletes the rows after `last_step`. A run that was killed logged steps after its last checkpoint, and
    those steps are about to be run again.
    """

    def __init__(self, path: Path, last_step: int) -> None:
        self._path = path
        self._file = path.open("a+b", buffering=0)  # The run's lock is on this file, so it is never replaced.
        kept = 0
        with path.open("rb") as lines:
            for line in lines:
                row = _parse(line)
                if row is None or row["step"] > last_step:
                    break
                kept += len(line)
        self._file.truncate(kept)

    def write(self, row: Row) -> None:
        # JSON has no infinity, so the gradient norm of a float16 step that overflowed is written as null.
        row = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
        }
        line = json.dumps(row, default=str).encode() + b"\n"
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from None

    def make_durable(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def read_metrics(path: Path) -> list[Row]:
    """The complete rows of a metrics.jsonl, which a live run may be writing."""
    return list(iter_rows(path))


def iter_rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as lines:
        yield from filter(None, map(_parse, lines))


def has_training_step(path: Path) -> bool:
    """Whether a metrics.jsonl holds more than the evaluation that comes before the first step."""
    return path.is_file() and not all(map(is_evaluation, iter_rows(path)))


def is_evaluation(row: Row) -> bool:
    return any(name.startswith("eval_") for name in row)


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int) else None


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # Without the cap, a diverged model's loss would overflow.


def peak_memory_gib(device: torch.device) -> float:
    """This process's peak memory so far: the memory allocated on its GPU, or on a CPU its resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype == torch.float32:
        return None
    tflops = real_device(device).tflops
    return tflops and tflops * 1e12

"""metrics.jsonl, and the speed and memory figures that go into it."""

import json
import math
import os
import resource
import sys
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first name that the card's own contains is taken.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312, "L40S": 362}


class MetricsFile:
    """One JSON object a line. Opening it at a step drops what a dead run logged after that step."""

    def __init__(self, path: Path, last_step: int) -> None:
        self._path = path
        self._file = path.open("a+b", buffering=0)  # Never replaced: the run's lock is on this file.
        kept = 0
        with path.open("rb") as lines:
            for line in lines:
                row = _parse(line)
                if row is None or row["step"] > last_step:
                    break
                kept += len(line)
        self._file.truncate(kept)

    def write(self, row: Row) -> None:
        # JSON has no infinity, which is the gradient norm of a step that float16 skips.
        row = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
        }
        line = json.dumps(row).encode() + b"\n"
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
    with path.open("rb") as lines:
        return [row for row in map(_parse, lines) if row is not None]


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int) else None


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # A diverged model's would overflow.


def peak_memory_gib(device: torch.device) -> float:
    """The most that this process has held: allocated on a GPU, else resident in RAM."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype == torch.float32:
        return None
    card = torch.cuda.get_device_name(device)
    return next((tflops * 1e12 for name, tflops in _PEAK_TFLOPS.items() if name in card), None)

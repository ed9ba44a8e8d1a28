"""The public data sets that the CPU benchmarks run on. The repository holds none of them."""

import os
from pathlib import Path

from libs.errors import UserError


def data_file(name: str, origin: str) -> Path:
    path = Path(os.environ.get("LADLE_BENCH_DATA", "data"), name)
    if not path.is_file():
        raise UserError(f"{path} is missing. Save {origin} on GitHub there, or set LADLE_BENCH_DATA to its folder.")
    return path

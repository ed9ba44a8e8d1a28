"""What the simulated GPU was asked to do."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).resolve().parents[2]
_SOURCES = tuple(f"{_ROOT / folder}/" for folder in ("libs", "ladle", "recipes"))


class Launch(NamedTuple):
    """One kernel, copy or fill."""

    name: str
    bytes: float
    """Read from the GPU's memory and written to it."""
    flops: float = 0
    """Only those of matmuls and attention."""
    place: str = ""
    follows: bool = False
    """Whether the same call to an operator launched the kernel before it. The host then has next to nothing to do."""


@dataclass
class Trace:
    launches: list[Launch] = field(default_factory=list)
    """Those in a CUDA graph are listed each time that it is replayed."""
    waits: list[str] = field(default_factory=list)
    """The `place` of each call in which the host waited for the GPU."""
    launches_before_waits: list[int] = field(default_factory=list)
    captures: int = 0
    replays: int = 0

    @property
    def calls(self) -> int:
        """The calls to operators that launch anything. Flash attention's backward is one call and five launches."""
        return sum(not launch.follows for launch in self.launches)

    @property
    def gigabytes(self) -> float:
        return sum(launch.bytes for launch in self.launches) / 1e9

    @property
    def teraflops(self) -> float:
        return sum(launch.flops for launch in self.launches) / 1e12

    def describe(self) -> str:
        """The launches by place and name, most frequent first."""
        counts = Counter((launch.place, launch.name) for launch in self.launches)
        return "\n".join(f"{count:5} {name:32} {where}" for (where, name), count in counts.most_common())


open_traces: list[Trace] = []


@contextmanager
def recording() -> Iterator[Trace]:
    """Gives a trace of everything that any thread does on the simulated GPU inside the block."""
    trace = Trace()
    open_traces.append(trace)
    try:
        yield trace
    finally:
        open_traces.pop()


def place() -> str:
    """The innermost of Ladle's functions that is running, such as "libs/training/totals.py:Totals.take"."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code.co_filename.startswith(_SOURCES):
            function = frame.f_code.co_qualname.partition(".<locals>")[0]
            return f"{frame.f_code.co_filename.removeprefix(f'{_ROOT}/')}:{function}"
    return "outside Ladle"

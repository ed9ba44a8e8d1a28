"""What a training loop reads. The batch of step k depends only on k, the seed, the data and where the run began.

There is no data loader whose state belongs to a rank, so a run resumes on any number of ranks.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from libs.data.files.workers import map_ahead

MicroBatch = dict[str, Any]
"""The keyword arguments of one forward pass. Values that have a `to` method follow the model's device."""

_STEPS_AHEAD = 2


@dataclass(frozen=True)
class Batching:
    """How data is cut into steps, and which part of each step is this data-parallel rank's."""

    global_batch_size: int
    micro_batch_size: int
    seq_len: int
    seed: int = 0
    shuffle: bool = True
    rank: int = 0
    ranks: int = 1


@dataclass(frozen=True)
class Batch:
    """This rank's share of one optimizer step, with the counts of the whole step."""

    micro_batches: list[MicroBatch]
    """Every rank has equally many, because FSDP2 and ZeRO communicate in each pass."""
    tokens: int
    """Trained tokens over all ranks. The engine divides each per-token term of the loss by this."""
    examples: int
    """Examples (or groups) over all ranks. The engine divides each per-example term of the loss by this."""
    input_tokens: int
    """Tokens over all ranks, trained or not."""
    computed_tokens: int | None = None
    """The tokens that the model really runs on, which are fewer when sequences share prefixes."""
    read_ahead: Callable[[], None] | None = None
    """Starts to decode this rank's images."""

    def to(self, device: torch.device) -> "Batch":
        """The same batch with its tensors on `device`."""
        return _call_on_values(self, "to", device, non_blocking=device.type == "cuda")


class Batches(Protocol):
    """A data set cut into steps."""

    @property
    def fingerprint(self) -> str:
        """A hash of the data. A run refuses to continue on data with another fingerprint."""

    def __len__(self) -> int:
        """Steps in one epoch. The last may be short."""

    def __getitem__(self, step: int) -> Batch:
        """The batch of `step`. Steps count from 1, and keep counting through later epochs."""


def prefetch(batches: Batches, steps: Iterable[int], device: torch.device) -> Iterator[Batch]:
    """The batches of `steps`, on `device`. A thread reads the next two while the current one trains."""

    def read(step: int) -> Batch:
        batch = batches[step]
        if batch.read_ahead:
            batch.read_ahead()
        if device.type != "cuda":
            return batch
        with torch.cuda.device(device):  # Pinning would otherwise open a context on GPU 0 from every rank.
            return _call_on_values(batch, "pin_memory")

    # Closing drops the reads that have not begun. If the storage is down, each of them would wait for it again.
    with closing(map_ahead(ThreadPoolExecutor(1, "prefetch"), read, steps, _STEPS_AHEAD)) as ready:
        for batch in ready:
            yield batch.to(device)


def _call_on_values(batch: Batch, method: str, *args: Any, **kwargs: Any) -> Batch:
    def call(value: Any) -> Any:
        return getattr(value, method)(*args, **kwargs) if hasattr(value, method) else value

    micro_batches = [{key: call(value) for key, value in micro.items()} for micro in batch.micro_batches]
    return replace(batch, micro_batches=micro_batches)

"""A finished model's loss on a data set, for the scripts that have no engine."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch import nn

from libs.data import Batches, prefetch
from libs.parallel import Mesh

T = TypeVar("T")


@torch.no_grad()
def mean_loss(model: nn.Module, batches: Batches, mesh: Mesh, dtype: torch.dtype) -> tuple[float, int]:
    """The loss of a token over one epoch of `batches`, and the number of tokens. Every rank must call it."""
    total, tokens = 0.0, 0
    with torch.autocast(mesh.device.type, dtype, enabled=dtype != torch.float32):
        for batch in prefetch(batches, with_progress(range(1, len(batches) + 1), "Loss", mesh), mesh.device):
            total += sum(model(**micro_batch).item() for micro_batch in batch.micro_batches)
            tokens += batch.tokens
    return sum(mesh.gather(total)) / tokens, tokens


def with_progress(items: Sequence[T], title: str, mesh: Mesh) -> Iterable[T]:
    """`items`, with a bar on rank 0's terminal."""
    console = Console(stderr=True)
    return track(items, title, console=console, transient=True, disable=not (mesh.is_main and console.is_terminal))

"""Passes over a whole data set that train nothing."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from libs.data import Batch, Batches, Batching, Group, GroupBatches, MicroBatch
from libs.data.batches import prefetch
from libs.parallel import Mesh
from libs.training.engine import Engine, evaluated_parts
from libs.training.loss import terms_of

T = TypeVar("T")


@torch.no_grad()
def mean_loss(model: nn.Module, batches: Batches, mesh: Mesh, dtype: torch.dtype) -> tuple[float, int]:
    """The mean loss per token over one epoch of `batches`, and the number of tokens. Every rank must call it."""
    total, tokens, was_training = 0.0, 0, model.training
    model.eval()
    with torch.autocast(mesh.device.type, dtype, enabled=dtype != torch.float32):
        for batch in prefetch(batches, with_progress(range(1, len(batches) + 1), "Loss", mesh), mesh.device):
            total += sum(terms_of(model(**micro))[0]["loss"].sum.item() for micro in batch.micro_batches)
            tokens += batch.tokens
    model.train(was_training)
    return sum(mesh.gather(total)) / tokens, tokens


def group_log_probs(engine: Engine, groups: Sequence[Group], batching: Batching) -> list[list[Tensor]]:
    """The log-probabilities that the engine's model, a `CausalLM`, now gives to the trained tokens of `groups`.

    `result[g][b]` belongs to branch b of group g, and is [that branch's trained tokens], on the CPU. The work is split
    over the ranks, all of which must call this with the same groups. Every rank gets the whole result.
    """
    mesh, batches = engine.mesh, GroupBatches(groups, replace(batching, shuffle=False))

    def by_branch(model: nn.Module, micro_batch: MicroBatch) -> list[tuple[int, list[float]]]:
        forest = micro_batch["forest"]
        parts = model(forest, output="log_probs").cpu().split(forest.trained_counts.tolist())
        return [(group, part.tolist()) for group, part in zip(micro_batch["group_ids"].tolist(), parts, strict=True)]

    result: list[list[Tensor]] = [[] for _ in groups]
    for step in with_progress(range(1, len(batches) + 1), "Log-probabilities", mesh):
        indices = batches.indices(step)
        mine = [branch for branches in engine.predict(batches[step], by_branch) for branch in branches]
        for of_rank in mesh.gather(mine):
            for group, log_probs in of_rank:
                result[indices[group]].append(torch.tensor(log_probs))
    return result


def evaluated_batches(batches: Batches | None, eval_iters: int | None) -> Iterator[Batch]:
    """The batches that an evaluation of `batches` reads."""
    for part in evaluated_parts(batches).values() if batches else ():
        yield from (part[step] for step in range(1, min(len(part), eval_iters or len(part)) + 1))


def with_progress(items: Sequence[T], title: str, mesh: Mesh) -> Iterable[T]:
    """Iterates over `items`, and shows a progress bar if this is rank 0 and standard error is a terminal."""
    console = Console(stderr=True)
    return track(items, title, console=console, transient=True, disable=not (mesh.is_main and console.is_terminal))

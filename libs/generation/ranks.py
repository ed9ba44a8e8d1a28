"""Dividing prompts among the ranks. A `mesh` of None stands for this process alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from libs.errors import UserError
from libs.parallel import Mesh

T = TypeVar("T")


def own_places(count: int, mesh: Mesh | None) -> range:
    """This rank's places in a list of `count` items. Rank 1 of 3 has 1, 4, 7, ..."""
    return range(mesh.rank, count, mesh.world_size) if mesh else range(count)


def in_order(shares: Sequence[Sequence[T]]) -> list[T]:
    """The whole list, from what each rank has for its `own_places`."""
    return [shares[at % len(shares)][at // len(shares)] for at in range(sum(map(len, shares)))]


@contextmanager
def failing_together(mesh: Mesh | None) -> Iterator[list[Any]]:
    """One rank's `UserError` in the block is raised on every rank, so that none waits and the run can save.

    Results travel in the same exchange: after the block, the list that this gives has what every rank appended to it.
    """
    message, results = None, list[Any]()
    try:
        yield results
    except UserError as error:
        if mesh is None or mesh.world_size == 1:
            raise
        message = str(error)
    if mesh:
        messages, of_ranks = zip(*mesh.gather((message, results)), strict=True)
        if first := next(filter(None, messages), None):
            raise UserError(first)
        results[:] = [result for own in of_ranks for result in own]

"""Dividing prompts among the ranks. A `mesh` of None stands for this process alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from libs.errors import UserError
from libs.parallel import Mesh

T = TypeVar("T")


def own_places(count: int, mesh: Mesh | None) -> range:
    """This rank's places in a list of `count` items. Rank 1 of 3 has 1, 4, 7, ..."""
    return range(mesh.rank, count, mesh.world_size) if mesh else range(count)


def gather_in_order(own: Sequence[T], mesh: Mesh | None) -> list[T]:
    """The whole list, from what each rank has for its `own_places`."""
    shares = mesh.gather(own) if mesh else [own]
    return [shares[at % len(shares)][at // len(shares)] for at in range(sum(map(len, shares)))]


@contextmanager
def failing_together(mesh: Mesh | None) -> Iterator[None]:
    """One rank's `UserError` in the block is raised on every rank, so that none waits and the run can save."""
    message = None
    try:
        yield
    except UserError as error:
        if mesh is None or mesh.world_size == 1:
            raise
        message = str(error)
    if mesh and (messages := list(filter(None, mesh.gather(message)))):
        raise UserError(messages[0])

"""Giving each matrix one owner, for work that needs the whole matrix, such as Muon's orthogonalisation.

A matrix may be replicated, or cut up by FSDP2 and tensor parallelism. The ranks that hold its pieces send them to one
of their number, the owner. The owner does the work, and sends each holder its piece of the result. A stack of experts
counts as one matrix for each expert.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from libs.parallel.mesh import Mesh
from libs.parallel.shards import local_slices

ELEMENTS_AT_A_TIME = 2**26
"""An owner works on about this many elements at once, which bounds the memory that the work needs."""
MOST_REPLICAS = 8
"""An owner serves at most this many replicas. For more, repeating the work is faster than sending the result."""

_Box = tuple[tuple[int, int], ...]
"""The start and the stop of a piece, along each dimension."""
_Parts = list[tuple[int, Tensor]]
"""Tensors to send or to fill, each with the rank at the other end."""


@dataclass(eq=False)
class _Matrix:
    name: str
    expert: int
    """Its index in this rank's part of a stack, or 0 if it is not in a stack."""
    shape: tuple[int, ...]
    boxes: dict[int, _Box]
    """The piece that each holder has, by rank."""
    owner: int
    senders: list[int]
    """One holder of each piece. The owner is among them."""

    def piece(self, whole: Tensor, rank: int) -> Tensor:
        return whole[tuple(slice(*bounds) for bounds in self.boxes[rank])]


class Owners:
    """The owner of each matrix in `tensors`, which are 2-D or 3-D. Every rank must build this, and call `map`.

    Ranks may hold different names, as pipeline stages do. A name means the same tensor on all the ranks that have it.
    """

    def __init__(self, tensors: Mapping[str, Tensor], mesh: Mesh) -> None:
        self._rank, self._device = mesh.rank, mesh.device
        held = mesh.gather({name: _box_of(tensor) for name, tensor in tensors.items()})
        loads: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        rounds: dict[int, list[_Matrix]] = defaultdict(list)
        for name in sorted(tensors, key=lambda name: (tensors[name].shape[-2:], name)):
            own, shape = held[mesh.rank][name], tuple(tensors[name].shape[-2:])
            same_experts = {rank: has[name][1:] for rank, has in enumerate(held) if has.get(name, (None,))[0] == own[0]}
            boxes = _team_of(mesh.rank, same_experts)
            load = loads[tuple(boxes)]
            for expert in range(own[0][1] - own[0][0] if boxes else 0):
                owner = min(boxes, key=load.__getitem__)
                senders = ({box: rank for rank, box in boxes.items()} | {boxes[owner]: owner}).values()
                rounds[load[owner] // ELEMENTS_AT_A_TIME].append(_Matrix(name, expert, shape, boxes, owner, [*senders]))
                load[owner] += math.prod(shape)
        self._rounds = [rounds[index] for index in sorted(rounds)]

    def map(
        self,
        function: Callable[[Tensor], Tensor],
        read: Callable[[str, int], Tensor],
        names: Iterable[str],
        dtype: torch.dtype,
    ) -> Iterator[tuple[str, int, Tensor]]:
        """Apply `function` to the whole matrices of `names`. It gets them as [count, rows, columns], in `dtype`.

        `read(name, expert)` gives this rank's piece of an input. Yields `name`, `expert` and that piece of the result.
        """
        rank, names = self._rank, set(names)
        for planned in self._rounds:
            matrices = [each for each in planned if each.name in names]
            mine = [each for each in matrices if each.owner == rank]
            # Every team then makes the same batches, so replicas in different teams stay equal bit for bit.
            batches = defaultdict(list)
            for each in mine:
                batches[each.shape, *each.boxes].append(each)
            stacks = [self._empty((len(batch), *batch[0].shape), dtype) for batch in batches.values()]
            wholes: dict[_Matrix, Tensor] = {}
            for batch, stack in zip(batches.values(), stacks, strict=True):
                wholes |= dict(zip(batch, stack, strict=True))

            self._exchange(
                [(each.owner, read(each.name, each.expert)) for each in matrices if rank in each.senders],
                [(sender, each.piece(wholes[each], sender)) for each in mine for sender in each.senders],
                dtype,
            )
            for stack in stacks:
                stack.copy_(function(stack))
            results = [self._empty([stop - start for start, stop in each.boxes[rank]], dtype) for each in matrices]
            self._exchange(
                [(holder, each.piece(wholes[each], holder)) for each in mine for holder in each.boxes],
                [(each.owner, result) for each, result in zip(matrices, results, strict=True)],
                dtype,
            )
            yield from ((each.name, each.expert, result) for each, result in zip(matrices, results, strict=True))

    def _exchange(self, outgoing: _Parts, incoming: _Parts, dtype: torch.dtype) -> None:
        """Two ranks exchange one message each way, in which the pieces are in the order of the matrices."""
        sent, targets = _by_rank(outgoing), _by_rank(incoming)
        for target, piece in zip(targets.pop(self._rank, []), sent.pop(self._rank, []), strict=True):
            target.copy_(piece)
        sizes = {rank: [target.numel() for target in pieces] for rank, pieces in targets.items()}
        arrived = {rank: self._empty([sum(counts)], dtype) for rank, counts in sizes.items()}
        transfers = [dist.P2POp(dist.irecv, message, rank) for rank, message in arrived.items()]
        for rank, pieces in sent.items():
            message = torch.cat([piece.to(self._device, dtype).flatten() for piece in pieces])
            transfers.append(dist.P2POp(dist.isend, message, rank))
        for transfer in dist.batch_isend_irecv(transfers) if transfers else []:
            transfer.wait()
        for rank, message in arrived.items():
            for target, piece in zip(targets[rank], message.split(sizes[rank]), strict=True):
                target.copy_(piece.view(target.shape))

    def _empty(self, shape: Iterable[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device=self._device)


def _box_of(tensor: Tensor) -> _Box:
    """This rank's experts, rows and columns."""
    return ((0, 1),) * (tensor.ndim == 2) + tuple((part.start, part.stop) for part in local_slices(tensor))


def _team_of(rank: int, boxes: dict[int, _Box]) -> dict[int, _Box]:
    """The ranks among which the owner of `rank`'s matrix is chosen, with their pieces. Empty if `rank` has no piece.

    Say ranks 0 and 2 hold a matrix's top half, and 1 and 3 its bottom half. All four are then one team. With
    MOST_REPLICAS = 1, the teams would be ranks 0 and 1, and ranks 2 and 3, and each team would do the work once.
    """
    holders = defaultdict(list)
    for holder, box in boxes.items():
        if all(stop > start for start, stop in box):  # FSDP2 can leave a rank no rows of a small matrix.
            holders[box].append(holder)
    if boxes[rank] not in holders:
        return {}
    replicas = len(holders[boxes[rank]])
    size = max(count for count in range(1, MOST_REPLICAS + 1) if replicas % count == 0)
    first = holders[boxes[rank]].index(rank) // size * size
    team = sorted(holder for ranks in holders.values() for holder in ranks[first : first + size])
    return {holder: boxes[holder] for holder in team}


def _by_rank(parts: _Parts) -> dict[int, list[Tensor]]:
    by_rank = defaultdict(list)
    for rank, tensor in parts:
        by_rank[rank].append(tensor)
    return by_rank

"""Bringing tensors that are spread over the ranks to rank 0, which writes them."""

from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from libs.parallel.mesh import Mesh
from libs.parallel.shards import whole


def gather_to_main(tensors: Mapping[str, Tensor], mesh: Mesh) -> Iterator[tuple[str, Tensor]]:
    """Every rank's named `tensors`, whole and one at a time, on rank 0. The other ranks get nothing.

    Every rank must iterate to the end. The tensors may be sharded, and ranks may hold different names, as pipeline
    stages and expert-parallel ranks do. A name that several ranks hold is taken from the first of them.
    """
    first_holders: dict[str, tuple[int, torch.Size, torch.dtype]] = {}
    for rank, held in enumerate(mesh.gather({name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})):
        for name, (shape, dtype) in held.items():
            first_holders.setdefault(name, (rank, shape, dtype))
    for name, (holder, shape, dtype) in first_holders.items():
        tensor = whole(tensors[name]) if name in tensors else None
        if mesh.is_main:
            if tensor is None:
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
                dist.recv(tensor, holder, group=mesh.host_group)
            yield name, tensor
        elif mesh.rank == holder and tensor is not None:
            dist.send(tensor.cpu().contiguous(), 0, group=mesh.host_group)
        # Rank 0 may take long to write a tensor. The other ranks wait here, where no GPU collective can time out.
        mesh.barrier()

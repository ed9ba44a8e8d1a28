"""Parameters of which a rank may hold only a slice.

A model's parameters start on the meta device, where they have shapes but no memory. They are sharded there, and only
then allocated and filled, so no rank ever holds more than its own share.
"""

import hashlib
import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

logger = logging.getLogger(__name__)

# Random weights are drawn in blocks of rows with a seed each, so a shard needs only the blocks it overlaps.
_BLOCK_ELEMENTS = 2**20


def is_dtensor(tensor: Tensor) -> TypeGuard["DTensor"]:
    # The module is slow to import, and until something has imported it there are no DTensors.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """The elements that this rank holds, sharing memory with `tensor`, outside autograd."""
    return tensor._local_tensor.detach() if is_dtensor(tensor) else tensor.detach()


def whole(tensor: Tensor) -> Tensor:
    """All of `tensor`, outside autograd. Every rank that holds a part of it must make this call."""
    if not is_dtensor(tensor):
        return tensor.detach()
    with torch.no_grad():
        # An offloaded shard is in host memory, which NCCL cannot send from.
        shard = cast("DTensor", tensor.detach().to(tensor.device_mesh.device_type))
        return shard.full_tensor().to(local(tensor).device)


def local_slices(tensor: Tensor) -> tuple[slice, ...]:
    """Where this rank's elements lie in the whole: `whole(tensor)[local_slices(tensor)]` is `local(tensor)`."""
    if not is_dtensor(tensor):
        return tuple(slice(0, size) for size in tensor.shape)
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    shape, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Modules that are built inside this block have their parameters on the meta device, and real buffers.

    `torch.device("meta")` would put the buffers there too, and so lose the values that `__init__` gives them.
    """

    def to_meta(module: nn.Module, name: str, parameter: Any) -> nn.Parameter | None:
        # One that is there already stays the same object, so that tied weights stay tied.
        return None if parameter.is_meta else nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def allocate(model: nn.Module, device: torch.device) -> None:
    """Allocate the parameters that are on the meta device, without values, and move everything else to `device`.

    Unlike `to_empty`, this keeps tied parameters tied and buffers' values as they are.
    """
    for parameter in model.parameters():
        if parameter.is_meta or local(parameter).device != device:
            moved = torch.empty_like(parameter, device=device) if parameter.is_meta else parameter.to(device)
            replacement = nn.Parameter(moved.detach(), parameter.requires_grad)
            del moved
            torch.utils.swap_tensors(parameter, replacement)
    move_buffers(model, device)


def move_buffers(model: nn.Module, device: torch.device) -> None:
    if lost := [name for name, buffer in model.named_buffers() if buffer.is_meta]:
        logger.warning(
            "The buffer %s was made on the meta device, which keeps no values, so it starts at 0. To keep them, build "
            'the model under libs.parallel.meta_parameters() instead of torch.device("meta").',
            lost[0],
        )
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device=device) if buffer.is_meta else buffer.to(device))


def fill(model: nn.Module, read: Callable[[str, tuple[slice, ...]], Tensor]) -> None:
    """Set each parameter's local elements to `read(name, slices)`."""
    for name, parameter in model.named_parameters():
        if local(parameter).numel():
            local(parameter).copy_(read(name, local_slices(parameter)))


def initialize(model: nn.Module, seed: int, std_of_name: Callable[[str], float]) -> None:
    """Draw each matrix from N(0, std_of_name(name)²). Biases start at 0, and other vectors at 1."""
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def read(name: str, slices: tuple[slice, ...]) -> Tensor:
        if len(shapes[name]) < 2:
            return torch.tensor(0.0 if name.endswith("bias") else 1.0)
        return seeded_normal(seed, name, shapes[name], slices) * std_of_name(name)

    fill(model, read)


def seeded_normal(seed: int, name: str, shape: torch.Size, slices: tuple[slice, ...]) -> Tensor:
    """A slice of the standard normal tensor that `seed` and `name` define, whatever the device and layout."""
    block_rows = max(1, _BLOCK_ELEMENTS // math.prod(shape[1:]))
    rows, pieces = slices[0], []
    for start in range(rows.start - rows.start % block_rows, rows.stop, block_rows):
        generator = torch.Generator().manual_seed(derive_seed(seed, name, start))
        block = torch.randn(min(block_rows, shape[0] - start), *shape[1:], generator=generator, device="cpu")
        pieces.append(block[(slice(max(rows.start - start, 0), rows.stop - start), *slices[1:])])
    return torch.cat(pieces)


def derive_seed(*parts: int | str) -> int:
    """A seed that is the same for the same parts in every process, and unrelated for others."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")

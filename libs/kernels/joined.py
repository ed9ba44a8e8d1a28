"""Tensors that lie side by side in one buffer, so that one matmul can serve them all.

The weights of q, k and v stay three parameters. But if their copies in the compute type are rows of one matrix, a
single matmul gives q, k and v, as columns of one output. RoPE and SwiGLU notice inputs that are joined like that, and
return their gradients joined too. So backward also needs one matmul for the input's gradient, and one for the weights'.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from libs.kernels.matmul import matmul_into

# Inside `across_passes`, this has one dictionary: a call to `cast` -> its weights, their versions and its result.
_kept: list[dict[Any, tuple[list[Tensor], list[int], list[Tensor]]]] = []


@contextmanager
def across_passes() -> Iterator[None]:
    """A block for the passes of one update. It keeps each `cast`, and lets `weight_gradients` add in place."""
    _kept.append({})
    try:
        yield
    finally:
        _kept.pop()


def as_joined(tensors: Sequence[Tensor], dim: int) -> Tensor | None:
    """`torch.cat(tensors, dim)` as a view, if they already lie that way in memory. Otherwise None."""
    first, size = tensors[0], 0
    if len(tensors) == 1:
        return first
    for each in tensors:
        follows = each.storage_offset() == first.storage_offset() + size * first.stride(dim)
        if not (follows and each.stride() == first.stride() and each.untyped_storage() is first.untyped_storage()):
            return None
        size += each.shape[dim]
    shape = list(first.shape)
    shape[dim] = size
    return first.detach().as_strided(shape, first.stride())


@torch.no_grad()
def cast(dtype: torch.dtype, *groups: Sequence[Tensor]) -> list[Tensor]:
    """Each group of weights as one tensor of `dtype`, joined along the first dimension. It is outside autograd."""
    weights = [weight for group in groups for weight in group]
    # Weights that are already in the compute type may be FSDP2's, whose copies must not outlive their block.
    keeps = _kept and all(isinstance(weight, nn.Parameter) and weight.dtype != dtype for weight in weights)
    key, versions = (dtype, len(groups), *map(id, weights)), [weight._version for weight in weights if keeps]
    if keeps and key in _kept[-1] and _kept[-1][key][1] == versions:
        return _kept[-1][key][2]
    results, targets, sources = [], list[Tensor](), list[Tensor]()
    for group in groups:
        if len(group) == 1 and (len(groups) == 1 or group[0].dtype == dtype):
            results.append(group[0].detach().to(dtype))
        else:
            rows = [len(weight) for weight in group]
            results.append(group[0].new_empty(sum(rows), *group[0].shape[1:], dtype=dtype))
            targets += results[-1].split(rows)
            sources += group
    if sources:
        torch._foreach_copy_(targets, sources)
    if keeps and not torch.is_inference_mode_enabled():
        _kept[-1][key] = weights, versions, results
    return results


def weight_gradients(node: Any, weights: Sequence[Tensor], dout: Tensor, x: Tensor) -> Sequence[Tensor]:
    """What the backward pass `node` should return for `weights`: `dout.T @ x` in their type, split by rows.

    Autograd would add that to the gradients of the earlier passes, which reads and writes them all once more. Where
    that is sure to happen, the matmul adds to them instead. They are taken from the weights, and autograd puts the sum
    back, so that hooks such as DDP's run as usual.
    """
    earlier = [w.grad for w in weights if _kept and w.is_leaf and w.grad is not None and not w._backward_hooks]
    total = as_joined(earlier, 0) if len(earlier) == len(weights) and _fills_every_grad(node) else None
    adds = total is not None
    if total is None:
        total = x.new_empty(dout.shape[1], x.shape[1], dtype=weights[0].dtype)
    for weight in weights if adds else ():
        weight.grad = None
    matmul_into(total, dout.T, x, accumulate=adds)
    return total.split([len(weight) for weight in weights])


def _fills_every_grad(node: Any) -> bool:
    """True in a plain `backward()`, and false in `autograd.grad` or `backward(inputs=)`."""
    try:
        return all(torch._C._will_engine_execute_node(each) for each, _ in node.next_functions if each is not None)
    except RuntimeError:  # autograd.grad refuses the question about a weight whose gradient it returns.
        return False

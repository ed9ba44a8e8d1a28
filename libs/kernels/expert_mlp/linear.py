"""One grouped matmul over an MoE layer's experts. Experts with biases, another activation or LoRA are built from it.

    x [tokens, n] -> [rows, m]    with `gather`: each row is its token times its expert's matrix
    x [rows, n] -> [tokens, m]    without: each token is the sum of its rows, each times its expert's matrix
    frozen, trained [experts, m, n], or [experts, n, m] if `transposed`

A row is one pair of a token and an expert that it chose. Rows are sorted by expert: `order` and `offsets` come from
`sort_by_expert`. Expert ids number the frozen experts first, and only `trained` gets a gradient. Each of the two
directions is the other's backward pass.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from libs.kernels.expert_mlp.loops import spans
from libs.kernels.expert_mlp.op import sort_by_expert
from libs.kernels.op import Op, Random, accumulation_dtype, custom_op


def reference(
    x: Tensor,
    frozen: Tensor,
    trained: Tensor,
    order: Tensor,
    offsets: Tensor,
    top_k: int,
    gather: bool,
    transposed: bool,
) -> Tensor:
    stack = torch.cat([frozen.to(x.dtype), trained.to(x.dtype)])
    rows = (x[order // top_k] if gather else x).split(offsets.diff().tolist())
    out = torch.cat([part @ (matrix if transposed else matrix.T) for part, matrix in zip(rows, stack, strict=True)])
    return out if gather else out[order.argsort()].unflatten(0, (-1, top_k)).sum(1)


def example(
    random: Random, dtype: torch.dtype, height: int, width: int, top_k: int, gather: bool, transposed: bool
) -> tuple[Any, ...]:
    """`height` and `width` are those of a stored matrix."""
    tokens = 19
    order, offsets = sort_by_expert((random(tokens, top_k, dtype=torch.float32) > 0).long(), 2)
    x = random(tokens if gather else len(order), height if transposed else width, dtype=dtype)
    frozen, trained = (random(1, height, width, dtype=dtype).detach() * x.shape[1] ** -0.5 for _ in range(2))
    return x, frozen, trained.requires_grad_(), order, offsets, top_k, gather, transposed


def _apply(use_triton: bool, *args: Any) -> Tensor:
    return _Linear.apply(*args, use_triton)


OP = Op("expert_linear", reference, partial(_apply, False), partial(_apply, True), example)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, frozen: Tensor, trained: Tensor, order: Tensor, offsets: Tensor, *options: Any
    ) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(x if len(trained) else None, frozen, trained, order, offsets)
        return _product(x, frozen, trained, order, offsets, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, frozen, trained, order, offsets = ctx.saved_tensors
        top_k, gather, transposed, use_triton = ctx.options
        grad_x = grad_trained = None
        if ctx.needs_input_grad[0]:
            grad_x = _product(grad, frozen, trained, order, offsets, top_k, not gather, not transposed, use_triton)
        if ctx.needs_input_grad[2] and x is not None:
            left, right = (x, grad) if transposed else (grad, x)
            grad_trained = _outer(left, right, order, offsets, len(frozen), top_k, gather == transposed, use_triton)
        return grad_x, None, grad_trained, *[None] * 6


def _empty_product(x: Tensor, frozen: Tensor, trained: Tensor, order: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    top_k, gather, transposed, _ = options
    return x.new_empty(order.shape[0] // (1 if gather else top_k), frozen.shape[2 if transposed else 1])


@custom_op("expert_linear", _empty_product)
def _product(
    x: Tensor,
    frozen: Tensor,
    trained: Tensor,
    order: Tensor,
    offsets: Tensor,
    top_k: int,
    gather: bool,
    transposed: bool,
    use_triton: bool,
) -> Tensor:
    x, stacks = x.contiguous(), [stack.to(x.dtype).contiguous() for stack in (frozen, trained)]
    if use_triton:
        from libs.kernels.expert_mlp.launch import Groups, tiles_for

        return Groups(order, offsets, len(frozen)).linear(tiles_for(x).down, x, stacks, top_k, not transposed, gather)

    tokens, matrices = order // top_k, [matrix for stack in stacks for matrix in (stack if transposed else stack.mT)]
    out = _empty_product(x, frozen, trained, order, offsets, top_k, gather, transposed, use_triton)
    if not gather:
        out = torch.zeros_like(out, dtype=accumulation_dtype(x.dtype))
    for expert, own, rows in spans(offsets, x):
        if gather:  # Later experts overwrite the extra rows.
            torch.mm(x.index_select(0, tokens[rows]), matrices[expert], out=out[rows])
        else:
            result = torch.mm(x[rows], matrices[expert], out=x.new_empty(0))  # With `out`, autocast leaves it alone.
            out.index_add_(0, tokens[own], result[: own.stop - own.start].to(out.dtype))
    return out.to(x.dtype)


def _empty_outer(left: Tensor, right: Tensor, order: Tensor, offsets: Tensor, frozen: int, *_: Any) -> Tensor:
    shape = offsets.shape[0] - 1 - frozen, left.shape[1], right.shape[1]
    return left.new_empty(shape, dtype=accumulation_dtype(left.dtype))


@custom_op("expert_linear_weight_gradient", _empty_outer)
def _outer(
    left: Tensor,
    right: Tensor,
    order: Tensor,
    offsets: Tensor,
    frozen: int,
    top_k: int,
    gather_left: bool,
    use_triton: bool,
) -> Tensor:
    """left.T @ right over each trained expert's rows. One operand holds tokens, and the other holds sorted rows."""
    left, right = left.contiguous(), right.contiguous()
    if use_triton:
        from libs.kernels.expert_mlp.launch import Groups, tiles_for

        groups = Groups(order, offsets, frozen)
        return groups.weight_gradient(tiles_for(left).weight_gradient, left, right, top_k, gather_left)

    tokens, out = order // top_k, left.new_zeros(len(offsets) - 1 - frozen, left.shape[1], right.shape[1])
    for expert, own, rows in spans(offsets, left, frozen):
        gathered = (left if gather_left else right).index_select(0, tokens[rows])
        gathered[own.stop - own.start :] = 0  # The extra rows belong to other experts, and must add nothing.
        a, b = (gathered, right[rows]) if gather_left else (left[rows], gathered)
        torch.mm(a.T, b, out=out[expert - frozen])
    return out.to(accumulation_dtype(left.dtype))

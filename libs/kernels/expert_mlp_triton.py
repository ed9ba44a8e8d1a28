"""The expert MLP as grouped matrix products.

A row is one (token, chosen expert) pair, and rows are sorted by expert. Each program finds its expert
from the offsets on the device, and the grid is sized for the worst case, so the host never waits for
a count. Tokens are gathered as tiles are loaded. Results go to their pair's own row and are summed
afterwards, with no atomics, so the same input gives the same bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from libs.kernels.launch import launch, power_of_two


class Tile(NamedTuple):
    """One program's share of a matrix product, and how it is scheduled."""

    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int
    maxnreg: int | None = None


class Tiles(NamedTuple):
    up: Tile
    down: Tile
    down_backward: Tile
    up_backward: Tile
    weight_gradient: Tile


HOPPER_TILES = Tiles(
    up=Tile(128, 256, 64, 8, 4),
    down=Tile(128, 256, 64, 8, 4),
    down_backward=Tile(128, 128, 64, 8, 3, 128),
    up_backward=Tile(128, 256, 64, 8, 4),
    weight_gradient=Tile(128, 128, 64, 8, 3),
)
# These fit the 99 KiB of shared memory that the smallest cards since Ampere give a program.
PORTABLE_TILES = Tiles(
    *[Tile(128, 128, 64, 8, 3)] * 2, Tile(128, 64, 64, 8, 3), *[Tile(128, 128, 64, 8, 3)] * 2
)
FLOAT32_TILES = Tiles(*[Tile(64, 64, 32, 8, 2)] * 5)
# These differ from layer to layer, which must not mean a build for each.
_COUNTS = ["first_expert", "frozen", "experts"]


@triton.jit
def _find_rows(offsets_ptr, tile, first_expert, experts, BLOCK_M: tl.constexpr, BLOCK_E: tl.constexpr):
    """The expert of a row tile, the tile's first row, and the expert's end. A spare tile gets no rows."""
    ids = tl.arange(0, BLOCK_E)
    live = (ids >= first_expert) & (ids < experts)
    starts = tl.load(offsets_ptr + ids, mask=live, other=0)
    ends = tl.load(offsets_ptr + ids + 1, mask=live, other=0)
    tiles = tl.cdiv(ends - starts, BLOCK_M)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (within >= 0) & (within < tiles)
    start = tl.sum(tl.where(mine, starts + within * BLOCK_M, 0))
    return tl.sum(tl.where(mine, ids, 0)), start, tl.sum(tl.where(mine, ends, 0))


@triton.jit
def _matrix(frozen_ptr, trained_ptr, expert, frozen, SIZE: tl.constexpr):
    if expert < frozen:
        matrix = frozen_ptr + expert.to(tl.int64) * SIZE
    else:
        matrix = trained_ptr + (expert - frozen).to(tl.int64) * SIZE
    return matrix


@triton.jit
def _dot(a, b, total, WIDEN: tl.constexpr):
    if WIDEN:  # The interpreter has no bfloat16 arithmetic.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _product(
    a_rows, b_columns, K: tl.constexpr, B_STRIDE: tl.constexpr, BLOCK_K: tl.constexpr, WIDEN: tl.constexpr
):
    """A tile of a @ b in fp32, given pointers to the start of each row of a and each column of b."""
    ks = tl.arange(0, BLOCK_K)
    a_ptrs = a_rows[:, None] + ks[None, :]
    b_ptrs = b_columns[None, :] + ks[:, None] * B_STRIDE
    total = tl.zeros((a_rows.shape[0], b_columns.shape[0]), tl.float32)
    for k in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            a, b = tl.load(a_ptrs), tl.load(b_ptrs)
        else:
            a = tl.load(a_ptrs, mask=ks[None, :] < K - k, other=0.0)
            b = tl.load(b_ptrs, mask=ks[:, None] < K - k, other=0.0)
        total = _dot(a, b, total, WIDEN)
        a_ptrs += BLOCK_K
        b_ptrs += BLOCK_K * B_STRIDE
    return total


@triton.jit
def _halves(tile):
    """The left and right columns. A whole tile's temporaries would not fit the registers."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _swiglu(
    both, routing, gate_up_ptr, activation_ptr, rows, first_column, INNER: tl.constexpr, KEEP: tl.constexpr
):
    M: tl.constexpr = both.shape[0]
    N: tl.constexpr = both.shape[1] // 2
    if N > 64:
        left, right = _halves(both)
        _swiglu(left, routing, gate_up_ptr, activation_ptr, rows, first_column, INNER, KEEP)
        _swiglu(right, routing, gate_up_ptr, activation_ptr, rows, first_column + N // 2, INNER, KEEP)
    else:
        dtype = activation_ptr.dtype.element_ty
        gate, up = tl.split(tl.reshape(both, (M, N, 2)))
        ms, ns = tl.arange(0, M)[:, None], first_column + tl.arange(0, N)[None, :]
        inside, gates = (ms < rows) & (ns < INNER), ms * (2 * INNER) + ns
        if KEEP:
            tl.store(gate_up_ptr + gates, gate.to(dtype), mask=inside)
            tl.store(gate_up_ptr + gates + INNER, up.to(dtype), mask=inside)
        activation = gate * tl.sigmoid(gate) * up * routing
        tl.store(activation_ptr + ms * INNER + ns, activation.to(dtype), mask=inside)


@triton.jit(do_not_specialize=_COUNTS)
def up_kernel(
    hidden_ptr, routing_ptr, gate_up_ptr, activation_ptr,
    frozen_ptr, trained_ptr, order_ptr, offsets_ptr, first_expert, frozen, experts,
    WIDTH: tl.constexpr, INNER: tl.constexpr, TOP_K: tl.constexpr, KEEP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_E: tl.constexpr,
    WIDEN: tl.constexpr,
):  # fmt: skip
    """Gather, the gate and up projections, SwiGLU and the routing weight."""
    HALF: tl.constexpr = BLOCK_N // 2
    across: tl.constexpr = (INNER + HALF - 1) // HALF
    tile, first_column = tl.program_id(0) // across, tl.program_id(0) % across * HALF
    expert, start, end = _find_rows(offsets_ptr, tile, first_expert, experts, BLOCK_M, BLOCK_E)
    if start >= end:
        return
    rows = start + tl.arange(0, BLOCK_M)
    pairs = tl.load(order_ptr + tl.minimum(rows, end - 1)).to(tl.int32)
    # Gate and up columns alternate, so one wide product leaves each pair in one thread's registers.
    both = tl.arange(0, BLOCK_N)
    weight_rows = both % 2 * INNER + (first_column + both // 2) % INNER
    weight = _matrix(frozen_ptr, trained_ptr, expert, frozen, 2 * INNER * WIDTH)
    total = _product(
        hidden_ptr + (pairs // TOP_K).to(tl.int64) * WIDTH,
        weight + weight_rows * WIDTH,
        WIDTH,
        1,
        BLOCK_K,
        WIDEN,
    )
    routing, first = tl.load(routing_ptr + pairs).to(tl.float32)[:, None], start.to(tl.int64) * INNER
    _swiglu(
        total,
        routing,
        gate_up_ptr + 2 * first,
        activation_ptr + first,
        end - start,
        first_column,
        INNER,
        KEEP,
    )


@triton.jit(do_not_specialize=_COUNTS)
def scatter_kernel(
    sorted_ptr, out_ptr,
    frozen_ptr, trained_ptr, order_ptr, offsets_ptr, first_expert, frozen, experts,
    WIDTH: tl.constexpr, K: tl.constexpr, TRANSPOSE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_E: tl.constexpr,
    WIDEN: tl.constexpr,
):  # fmt: skip
    """Sorted rows times their expert's matrix, stored in token order: the output, or the input's gradient."""
    across: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    tile, first_column = tl.program_id(0) // across, tl.program_id(0) % across * BLOCK_N
    expert, start, end = _find_rows(offsets_ptr, tile, first_expert, experts, BLOCK_M, BLOCK_E)
    if start >= end:
        return
    rows = start + tl.arange(0, BLOCK_M)
    read = tl.minimum(rows, end - 1).to(tl.int64)
    columns = first_column + tl.arange(0, BLOCK_N)
    weight = _matrix(frozen_ptr, trained_ptr, expert, frozen, WIDTH * K)
    if TRANSPOSE:
        total = _product(sorted_ptr + read * K, weight + columns % WIDTH * K, K, 1, BLOCK_K, WIDEN)
    else:
        total = _product(sorted_ptr + read * K, weight + columns % WIDTH, K, WIDTH, BLOCK_K, WIDEN)
    pairs = tl.load(order_ptr + read)
    inside = (rows < end)[:, None] & (columns < WIDTH)[None, :]
    tl.store(
        out_ptr + pairs[:, None] * WIDTH + columns[None, :], total.to(out_ptr.dtype.element_ty), mask=inside
    )


@triton.jit
def _swiglu_backward(
    grad,
    routing,
    gate_up_ptr,
    grad_gate_up_ptr,
    activation_ptr,
    rows,
    first_column,
    trains,
    INNER: tl.constexpr,
):
    """Stores a tile's gate and up gradients, and returns its share of the routing weights' gradient."""
    M: tl.constexpr = grad.shape[0]
    N: tl.constexpr = grad.shape[1]
    if M * N > 4096:
        left, right = _halves(grad)
        dots = _swiglu_backward(
            left, routing, gate_up_ptr, grad_gate_up_ptr, activation_ptr, rows, first_column, trains, INNER
        )
        first_column += N // 2
        dots += _swiglu_backward(
            right, routing, gate_up_ptr, grad_gate_up_ptr, activation_ptr, rows, first_column, trains, INNER
        )
    else:
        dtype = grad_gate_up_ptr.dtype.element_ty
        ms, ns = tl.arange(0, M)[:, None], first_column + tl.arange(0, N)[None, :]
        inside, gates = (ms < rows) & (ns < INNER), ms * (2 * INNER) + ns
        gate = tl.load(gate_up_ptr + gates, mask=inside, other=0.0).to(tl.float32)
        up = tl.load(gate_up_ptr + gates + INNER, mask=inside, other=0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        # <grad of output, expert's output> equals this sum over the inner width: no output is kept.
        dots = tl.sum(grad * silu * up, 1)
        grad *= routing
        grad_gate = grad * up * (sigmoid + silu * (1 - sigmoid))
        tl.store(grad_gate_up_ptr + gates, grad_gate.to(dtype), mask=inside)
        tl.store(grad_gate_up_ptr + gates + INNER, (grad * silu).to(dtype), mask=inside)
        if trains:  # Only a weight gradient reads it.
            tl.store(activation_ptr + ms * INNER + ns, (silu * up * routing).to(dtype), mask=inside)
    return dots


@triton.jit(do_not_specialize=_COUNTS)
def down_backward_kernel(
    grad_ptr, routing_ptr, gate_up_ptr, grad_gate_up_ptr, grad_routing_ptr, activation_ptr,
    frozen_ptr, trained_ptr, order_ptr, offsets_ptr, first_expert, frozen, experts,
    WIDTH: tl.constexpr, INNER: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_E: tl.constexpr,
    WIDEN: tl.constexpr,
):  # fmt: skip
    """Gather the output's gradient, and take it back through the down projection and SwiGLU."""
    across: tl.constexpr = (INNER + BLOCK_N - 1) // BLOCK_N
    tile, column_tile = tl.program_id(0) // across, tl.program_id(0) % across
    expert, start, end = _find_rows(offsets_ptr, tile, first_expert, experts, BLOCK_M, BLOCK_E)
    if start >= end:
        return
    rows = start + tl.arange(0, BLOCK_M)
    pairs = tl.load(order_ptr + tl.minimum(rows, end - 1)).to(tl.int32)
    columns = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    weight = _matrix(frozen_ptr, trained_ptr, expert, frozen, WIDTH * INNER)
    grad = _product(
        grad_ptr + (pairs // TOP_K).to(tl.int64) * WIDTH,
        weight + columns % INNER,
        WIDTH,
        INNER,
        BLOCK_K,
        WIDEN,
    )

    first = start.to(tl.int64) * INNER
    dots = _swiglu_backward(
        grad, tl.load(routing_ptr + pairs).to(tl.float32)[:, None],
        gate_up_ptr + 2 * first, grad_gate_up_ptr + 2 * first, activation_ptr + first,
        end - start, column_tile * BLOCK_N, expert >= frozen, INNER,
    )  # fmt: skip
    tl.store(grad_routing_ptr + pairs.to(tl.int64) * across + column_tile, dots, mask=rows < end)


@triton.jit(do_not_specialize=["frozen"])
def weight_gradient_kernel(
    left_ptr, right_ptr, out_ptr, order_ptr, offsets_ptr, frozen,
    M: tl.constexpr, N: tl.constexpr, TOP_K: tl.constexpr, GATHER_LEFT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, WIDEN: tl.constexpr,
):  # fmt: skip
    """left.T @ right over one trained expert's rows. One side is in token order, the other sorted."""
    across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    ms = tl.program_id(0) // across * BLOCK_M + tl.arange(0, BLOCK_M)
    ns = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)
    trained = tl.program_id(1)
    start, end = tl.load(offsets_ptr + frozen + trained), tl.load(offsets_ptr + frozen + trained + 1)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(start, end, BLOCK_K):
        rows = first + tl.arange(0, BLOCK_K)
        live = rows < end
        tokens = (tl.load(order_ptr + rows, mask=live, other=0).to(tl.int32) // TOP_K).to(tl.int64)
        left_rows = tokens if GATHER_LEFT else rows.to(tl.int64)
        right_rows = rows.to(tl.int64) if GATHER_LEFT else tokens
        left = tl.load(left_ptr + left_rows[None, :] * M + (ms % M)[:, None], mask=live[None, :], other=0.0)
        right = tl.load(
            right_ptr + right_rows[:, None] * N + (ns % N)[None, :], mask=live[:, None], other=0.0
        )
        total = _dot(left, right, total, WIDEN)
    out = out_ptr + trained.to(tl.int64) * (M * N) + ms[:, None] * N + ns[None, :]
    tl.store(out, total, mask=(ms < M)[:, None] & (ns < N)[None, :])


def tiles_for(hidden: Tensor) -> Tiles:
    if hidden.dtype == torch.float32:
        return FLOAT32_TILES
    hopper = hidden.is_cuda and torch.cuda.get_device_capability(hidden.device)[0] == 9
    return HOPPER_TILES if hopper else PORTABLE_TILES


class Groups(NamedTuple):
    """Rows sorted by expert, and the launches that walk over them."""

    order: Tensor
    offsets: Tensor
    frozen: int
    first_expert: int = 0
    """Rows of earlier experts are skipped."""

    def run(self, kernel: Any, tile: Tile, columns: int, *tensors: Tensor, **constants: int | bool) -> None:
        experts = len(self.offsets) - 1
        # Each expert wastes less than one tile, whatever the routing.
        row_tiles = len(self.order) // tile.BLOCK_M + experts - self.first_expert
        launch(
            kernel, (row_tiles * -(-columns // tile.BLOCK_N),),
            *tensors, self.order, self.offsets, self.first_expert, self.frozen, experts,
            BLOCK_E=max(64, power_of_two(experts)), WIDEN=self.order.is_cpu, **tile._asdict(), **constants,
        )  # fmt: skip

    def scatter(self, tile: Tile, rows: Tensor, weights: list[Tensor], top_k: int, transpose: bool) -> Tensor:
        """[tokens, width]: each sorted row times its expert's matrix, summed over a token's experts."""
        width = weights[0].shape[1 if transpose else 2]
        out = rows.new_empty(len(rows), width)
        self.run(
            scatter_kernel,
            tile,
            width,
            rows,
            out,
            *weights,
            WIDTH=width,
            K=rows.shape[1],
            TRANSPOSE=transpose,
        )
        return out if top_k == 1 else out.view(-1, top_k, width).sum(1, dtype=out.dtype)

    def weight_gradient(
        self, tile: Tile, left: Tensor, right: Tensor, top_k: int, gather_left: bool
    ) -> Tensor:
        trained, m, n = len(self.offsets) - 1 - self.frozen, left.shape[1], right.shape[1]
        out = left.new_empty(trained, m, n, dtype=torch.float32)
        launch(
            weight_gradient_kernel, (-(-m // tile.BLOCK_M) * -(-n // tile.BLOCK_N), trained),
            left, right, out, self.order, self.offsets, self.frozen,
            M=m, N=n, TOP_K=top_k, GATHER_LEFT=gather_left, WIDEN=left.is_cpu, **tile._asdict(),
        )  # fmt: skip
        return out


def forward(
    hidden: Tensor, routing: Tensor, gate_ups: list[Tensor], downs: list[Tensor], groups: Groups, keep: bool
) -> tuple[Tensor, Tensor]:
    """The output, and the sorted gate and up projections if `keep`. Weights come as [frozen, trained]."""
    tiles, (_, width, inner), top_k = tiles_for(hidden), downs[0].shape, routing.shape[1]
    gate_up = hidden.new_empty(routing.numel() if keep else 0, 2 * inner)
    activation = hidden.new_empty(routing.numel(), inner)
    groups.run(
        up_kernel, tiles.up, 2 * inner, hidden, routing, gate_up, activation, *gate_ups,
        WIDTH=width, INNER=inner, TOP_K=top_k, KEEP=keep,
    )  # fmt: skip
    return groups.scatter(tiles.down, activation, downs, top_k, transpose=True), gate_up


def backward(
    grad: Tensor,
    hidden: Tensor,
    routing: Tensor,
    gate_up: Tensor,
    gate_ups: list[Tensor],
    downs: list[Tensor],
    groups: Groups,
    inputs: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of hidden and routing (empty unless `inputs`), then of the trained experts, stacked."""
    tiles, (_, width, inner), top_k = tiles_for(hidden), downs[0].shape, routing.shape[1]
    grad_gate_up = torch.empty_like(gate_up)
    activation = hidden.new_empty(routing.numel(), inner)
    partial = routing.new_empty(*routing.shape, -(-inner // tiles.down_backward.BLOCK_N), dtype=torch.float32)
    groups._replace(first_expert=0 if inputs else groups.frozen).run(
        down_backward_kernel, tiles.down_backward, inner,
        grad, routing, gate_up, grad_gate_up, partial, activation, *downs,
        WIDTH=width, INNER=inner, TOP_K=top_k,
    )  # fmt: skip
    if inputs:
        grad_hidden = groups.scatter(tiles.up_backward, grad_gate_up, gate_ups, top_k, transpose=False)
        grad_routing = partial.sum(2).to(routing.dtype)
    else:
        grad_hidden, grad_routing = hidden.new_empty(0), routing.new_empty(0)
    return (
        grad_hidden,
        grad_routing,
        groups.weight_gradient(tiles.weight_gradient, grad_gate_up, hidden, top_k, gather_left=False),
        groups.weight_gradient(tiles.weight_gradient, grad, activation, top_k, gather_left=True),
    )

"""The expert MLP in Triton, as grouped matmuls.

A row is one pair of a token and an expert that it chose, and rows are sorted by expert. Each program finds its expert
from the offsets on the GPU, and the grid is sized for the worst case, so the CPU never waits for a count. Tokens are
gathered while a tile is loaded. Each row's result is stored separately, and a token's rows are summed afterwards. That
needs no atomics, so results repeat bit for bit.
"""

# Triton reads a kernel's annotations as its own types, so kernels are annotated only with tl.constexpr.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from libs.kernels.triton_math import dot

# These arguments differ between layers. Triton must not compile the kernel again for each value.
_COUNTS = ["first_expert", "frozen", "experts"]


@triton.jit
def _find_rows(offsets_ptr, tile, first_expert, experts, BLOCK_M: tl.constexpr, BLOCK_E: tl.constexpr):
    """A tile's expert, its first row, and the end of that expert's rows. A tile that is not needed gets no rows."""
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
def _product(a_rows, b_columns, K: tl.constexpr, B_STRIDE: tl.constexpr, BLOCK_K: tl.constexpr, WIDEN: tl.constexpr):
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
        total = dot(a, b, WIDEN, total)
        a_ptrs += BLOCK_K
        b_ptrs += BLOCK_K * B_STRIDE
    return total


@triton.jit
def _halves(tile):
    """Splits a tile into its left and right columns. A whole tile's temporaries would not fit in the registers."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _swiglu(both, routing, gate_up_ptr, activation_ptr, rows, first_column, INNER: tl.constexpr, KEEP: tl.constexpr):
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
    """Gathers the tokens, computes the gate and up projections and SwiGLU, and applies the routing weight."""
    HALF: tl.constexpr = BLOCK_N // 2
    across: tl.constexpr = (INNER + HALF - 1) // HALF
    tile, first_column = tl.program_id(0) // across, tl.program_id(0) % across * HALF
    expert, start, end = _find_rows(offsets_ptr, tile, first_expert, experts, BLOCK_M, BLOCK_E)
    if start >= end:
        return
    rows = start + tl.arange(0, BLOCK_M)
    pairs = tl.load(order_ptr + tl.minimum(rows, end - 1)).to(tl.int32)
    # Interleave the gate and up columns, so that one matmul leaves each gate and its up in the same thread.
    both = tl.arange(0, BLOCK_N)
    weight_rows = both % 2 * INNER + (first_column + both // 2) % INNER
    weight = _matrix(frozen_ptr, trained_ptr, expert, frozen, 2 * INNER * WIDTH)
    total = _product(
        hidden_ptr + (pairs // TOP_K).to(tl.int64) * WIDTH, weight + weight_rows * WIDTH, WIDTH, 1, BLOCK_K, WIDEN
    )
    routing, first = tl.load(routing_ptr + pairs).to(tl.float32)[:, None], start.to(tl.int64) * INNER
    _swiglu(total, routing, gate_up_ptr + 2 * first, activation_ptr + first, end - start, first_column, INNER, KEEP)


@triton.jit(do_not_specialize=_COUNTS)
def linear_kernel(
    in_ptr, out_ptr,
    frozen_ptr, trained_ptr, order_ptr, offsets_ptr, first_expert, frozen, experts,
    WIDTH: tl.constexpr, K: tl.constexpr, TRANSPOSE: tl.constexpr, GATHER_TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_E: tl.constexpr,
    WIDEN: tl.constexpr,
):  # fmt: skip
    """Multiplies sorted rows by their expert's matrix, and stores the results in token order.

    Forward uses it for the output, and backward for the input's gradient. If GATHER_TOP_K is not 0, it goes the other
    way: it reads tokens, and stores sorted rows.
    """
    across: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    tile, first_column = tl.program_id(0) // across, tl.program_id(0) % across * BLOCK_N
    expert, start, end = _find_rows(offsets_ptr, tile, first_expert, experts, BLOCK_M, BLOCK_E)
    if start >= end:
        return
    rows = start + tl.arange(0, BLOCK_M)
    read = tl.minimum(rows, end - 1).to(tl.int64)
    if GATHER_TOP_K:
        read = tl.load(order_ptr + read) // GATHER_TOP_K
    columns = first_column + tl.arange(0, BLOCK_N)
    weight = _matrix(frozen_ptr, trained_ptr, expert, frozen, WIDTH * K)
    if TRANSPOSE:
        total = _product(in_ptr + read * K, weight + columns % WIDTH * K, K, 1, BLOCK_K, WIDEN)
    else:
        total = _product(in_ptr + read * K, weight + columns % WIDTH, K, WIDTH, BLOCK_K, WIDEN)
    written = rows.to(tl.int64) if GATHER_TOP_K else tl.load(order_ptr + read)
    inside = (rows < end)[:, None] & (columns < WIDTH)[None, :]
    tl.store(out_ptr + written[:, None] * WIDTH + columns[None, :], total.to(out_ptr.dtype.element_ty), mask=inside)


@triton.jit
def _swiglu_backward(
    grad, routing, gate_up_ptr, grad_gate_up_ptr, activation_ptr, rows, first_column, trains, INNER: tl.constexpr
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
        # The routing weight's gradient is grad_out · the expert's output. This equal sum needs no saved output.
        dots = tl.sum(grad * silu * up, 1)
        grad *= routing
        grad_gate = grad * up * (sigmoid + silu * (1 - sigmoid))
        tl.store(grad_gate_up_ptr + gates, grad_gate.to(dtype), mask=inside)
        tl.store(grad_gate_up_ptr + gates + INNER, (grad * silu).to(dtype), mask=inside)
        if trains:  # The activation is needed only for a trained expert's weight gradient.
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
    """Gathers the output's gradient, and backpropagates it through the down projection and SwiGLU."""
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
        grad_ptr + (pairs // TOP_K).to(tl.int64) * WIDTH, weight + columns % INNER, WIDTH, INNER, BLOCK_K, WIDEN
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
    """left.T @ right over one trained expert's rows. One operand is in token order, the other sorted by expert."""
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
        right = tl.load(right_ptr + right_rows[:, None] * N + (ns % N)[None, :], mask=live[:, None], other=0.0)
        total = dot(left, right, WIDEN, total)
    out = out_ptr + trained.to(tl.int64) * (M * N) + ms[:, None] * N + ns[None, :]
    tl.store(out, total, mask=(ms < M)[:, None] & (ns < N)[None, :])

"""A linear head and its cross-entropy, without ever holding all the logits.

The tokens are processed in chunks. A chunk's logits are overwritten with their own gradient, which is at once
multiplied out into the gradients of the hidden states and the weight. So the forward pass does all three matmuls,
nothing is recomputed, and the backward pass only multiplies by the incoming gradient, a scalar. The Triton and
PyTorch paths share this loop and differ only in the softmax step.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from libs.kernels.cross_entropy import softmax
from libs.kernels.joined import cast
from libs.kernels.matmul import matmul_into, pieces, uses_onednn
from libs.kernels.op import Op, Random, accumulation_dtype, custom_op

IGNORED = -100

# Logits in one chunk. Every chunk reads the weight twice and rewrites its gradient, so larger is faster.
_GPU_CHUNK = 2**30
_CPU_CHUNK = 2**25
_MIN_CHUNK_ROWS = 512
# MKL can be a third slower at filling logits far larger than the cache, so a large vocabulary is tiled.
_LARGE_VOCABULARY = 2**13
_IDS_PER_THREAD = 256

# Most of a large vocabulary's probabilities are under float16's smallest normal number, 6e-5.
_FLOAT16_GAIN = 2.0**14


def plain_logits(hidden: Tensor, weight: Tensor, logit_scale: float, logit_cap: float | None) -> Tensor:
    logits = F.linear(hidden, weight.to(hidden.dtype)).to(accumulation_dtype(hidden.dtype)) * logit_scale
    return logits if logit_cap is None else logit_cap * torch.tanh(logits / logit_cap)


def reference(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    target_weights: Tensor | None,
    logit_scale: float,
    logit_cap: float | None = None,
) -> Tensor:
    logits = plain_logits(hidden, weight, logit_scale, logit_cap)
    losses = F.cross_entropy(logits.reshape(-1, weight.shape[0]), targets.flatten(), reduction="none")
    return (losses if target_weights is None else losses * target_weights.flatten()).sum()


def operator_options(
    scale: float, cap: float | None, vocab_start: int = 0, vocab_size: int | None = None, group: Any = None
) -> tuple[float, float | None, int, int | None, str | None]:
    """A head's options as `loss_and_gradients` takes them. An operator can be given a process group only by name."""
    group_name = None if group is None else group.group_name
    return float(scale), None if cap is None else float(cap), vocab_start, vocab_size, group_name


def _apply(
    use_triton: bool, hidden: Tensor, weight: Tensor, targets: Tensor, target_weights: Tensor | None, *head: Any
) -> Tensor:
    options = operator_options(*head)
    logit_scale, logit_cap, _, vocab_size, group_name = options
    may_fuse = torch.compiler.is_compiling() and not use_triton and group_name is None
    if may_fuse and targets.numel() * weight.shape[0] <= _CPU_CHUNK:
        # These logits would be one chunk anyway, and the compiler can fuse the formula.
        return reference(hidden, weight[:vocab_size], targets.long(), target_weights, logit_scale, logit_cap)
    # Inside a Function grad mode is always off, and needs_input_grad does not know about no_grad.
    wants = [torch.is_grad_enabled() and each.requires_grad for each in (hidden, weight)]
    rows, targets = hidden.reshape(-1, hidden.shape[-1]), targets.flatten().long()
    target_weights = None if target_weights is None else target_weights.flatten()
    return LinearCrossEntropy.apply(rows, weight, targets, target_weights, *options, *wants, use_triton)


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, *args: Any) -> Tensor:
        loss, _, dhidden, dweight, factor = loss_and_gradients(hidden, weight, *args)
        ctx.save_for_backward(dhidden, dweight, factor)
        ctx.dtypes, ctx.rows, ctx.use_triton = (hidden.dtype, weight.dtype), weight.shape[0], args[-1]
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        dhidden, dweight, factor = ctx.saved_tensors
        return input_gradients(ctx, dhidden, dweight, factor * dloss)


def input_gradients(ctx: Any, dhidden: Tensor, dweight: Tensor, factor: Tensor) -> tuple[Tensor | None, ...]:
    """What backward returns for the results of `loss_and_gradients`. `ctx` has dtypes, rows and use_triton."""
    wants_dhidden, wants_dweight, *others = ctx.needs_input_grad
    if len(dweight) > ctx.rows:  # Slice only if padded: autograd copies a view, but adds into a whole tensor.
        dweight = dweight[: ctx.rows]
    return (
        _scaled(dhidden, factor, ctx.dtypes[0], ctx.use_triton) if wants_dhidden else None,
        _scaled(dweight, factor, ctx.dtypes[1], ctx.use_triton) if wants_dweight else None,
        *[None] * len(others),
    )


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype, use_triton: bool) -> Tensor:
    """`gradient * factor` in `dtype`. Multiplying first lets a loss scale lift small values into float16's range."""
    if torch.compiler.is_compiling():
        return (gradient * factor).to(dtype)
    # The head's gradient is often a model's largest tensor. Reuse it, unless backward may run again.
    reuse = gradient.dtype == dtype and not torch._C._autograd._get_current_graph_task_keep_graph()
    out = gradient if reuse else torch.empty_like(gradient, dtype=dtype)
    if use_triton:
        from libs.kernels.cross_entropy.kernel import scale

        return scale(gradient, factor, out=out)
    return torch.mul(gradient, factor, out=out)


def _aligned_rows(weight: Tensor) -> int:
    """cuBLAS is several times slower on a size such as 50,257, whose rows of logits are not aligned."""
    rows = weight.shape[0]
    return rows if weight.is_cpu or rows % 16 == 0 else (rows + 127) // 128 * 128


def empty_outputs(hidden: Tensor, weight: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    *_, wants_dhidden, wants_dweight, _ = args
    dtype, width = accumulation_dtype(hidden.dtype), hidden.shape[1]
    dhidden = hidden.new_empty(hidden.shape[0] if wants_dhidden else 0, width, dtype=dtype)
    dweight = hidden.new_empty(_aligned_rows(weight) if wants_dweight else 0, width, dtype=dtype)
    loss, factor, losses = (hidden.new_empty(shape, dtype=dtype) for shape in ((), (), hidden.shape[:1]))
    return loss, losses, dhidden, dweight, factor


@custom_op("linear_cross_entropy", empty_outputs)
def loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    target_weights: Tensor | None,
    logit_scale: float,
    logit_cap: float | None,
    vocab_start: int,
    vocab_size: int | None,
    group_name: str | None,
    wants_dhidden: bool,
    wants_dweight: bool,
    use_triton: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the summed loss, each row's unweighted loss, and the summed loss's gradients for hidden and weight.

    A gradient that is not wanted is empty. The last result is a factor that both gradients must be multiplied by.
    """
    softmax_step = softmax.softmax_step
    if use_triton:
        from libs.kernels.cross_entropy.kernel import softmax_step  # type: ignore[no-redef]

    group = None if group_name is None else dist.distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    if vocab_size is None and group is None:
        vocab_size = weight.shape[0]
    outputs = empty_outputs(hidden, weight, wants_dhidden, wants_dweight, use_triton)
    loss, all_losses, all_dhidden, dweight, factor = outputs
    factor.fill_(logit_scale)
    row_weights = None if target_weights is None else target_weights.to(loss.dtype)

    kept, dhidden = _trained_rows(targets, vocab_size), all_dhidden
    if kept is not None:
        hidden, targets = hidden[kept], targets[kept]
        row_weights = None if row_weights is None else row_weights[kept]
        dhidden = all_dhidden.new_empty(hidden.shape) if wants_dhidden else dhidden
    if len(targets) == 0:
        return loss.zero_(), all_losses.zero_(), all_dhidden.zero_(), dweight.zero_(), factor
    if not hidden.is_cpu:
        row_weights = torch.where(targets == IGNORED, 0.0, 1.0 if row_weights is None else row_weights)

    rows = weight.shape[0]
    columns = rows if vocab_size is None else max(0, min(rows, vocab_size - vocab_start))
    targets = targets - vocab_start if vocab_start else targets.contiguous()
    gains, factor = gains_for(hidden, row_weights, factor)
    losses, wants_gradient = loss.new_empty(len(targets)), wants_dhidden or wants_dweight
    size = chunk_rows(hidden, _aligned_rows(weight), group)
    for chunk, logits in logit_chunks(hidden, weight, logit_scale, size, dhidden, dweight):
        for piece in pieces(logits) if group is None and not use_triton else [slice(None)]:
            piece_gains = None if gains is None else gains[chunk][piece]
            losses[chunk][piece] = softmax_step(
                logits[piece], targets[chunk][piece], piece_gains, columns, group, wants_gradient, logit_cap
            )

    if kept is not None and wants_dhidden:
        all_dhidden.zero_().index_copy_(0, kept, dhidden)
    all_losses = losses if kept is None else all_losses.zero_().index_copy_(0, kept, losses)
    return (losses if row_weights is None else losses * row_weights).sum(), all_losses, all_dhidden, dweight, factor


def logit_chunks(
    hidden: Tensor, weight: Tensor, logit_scale: float, size: int, dhidden: Tensor, dweight: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Yields `size` rows of `hidden` at a time, with their logits, which may have columns of padding.

    The caller overwrites the logits with their gradient. That is then multiplied out into `dhidden` and `dweight`,
    unless they are empty.
    """
    weight = _aligned(weight, hidden.dtype)
    buffer = hidden.new_empty(size, len(weight))
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        states = hidden[chunk]
        logits = buffer[: len(states)]
        for ids in _vocabulary_tiles(weight):
            logits[:, ids].addmm_(states, weight[ids].T, beta=0, alpha=logit_scale)
        yield chunk, logits
        if len(dhidden):
            matmul_into(dhidden[chunk], logits, weight, accumulate=False)
        if len(dweight):
            matmul_into(dweight, logits.T, states, accumulate=start > 0)


def gains_for(
    hidden: Tensor, row_weights: Tensor | None, factor: Tensor, largest: float = 1
) -> tuple[Tensor | None, Tensor]:
    """What each row's gradient is multiplied by while it is in the compute type, and the factor that goes with that.

    `largest` is the most that a logit's unweighted gradient can be.
    """
    if hidden.dtype != torch.float16:
        return row_weights, factor
    gains = factor.new_ones(len(hidden)) if row_weights is None else row_weights
    unit = gains.abs().max().clamp(min=1e-20) / (_FLOAT16_GAIN / largest)
    return gains / unit, factor * unit


def _trained_rows(targets: Tensor, vocab_size: int | None) -> Tensor | None:
    """Checks the targets, and gives the rows to compute, or None for all.

    On a GPU it is always all: to count the rows, the host would have to wait for the device.
    """
    limit = 2**62 if vocab_size is None else vocab_size
    if not targets.is_cpu:
        if targets.is_cuda:
            valid = (targets < limit) & ((targets >= 0) | (targets == IGNORED))
            torch._assert_async(valid.all(), "a target is outside the vocabulary")
        return None
    if len(targets) == 0:
        return None
    kept = None
    lowest, highest = map(int, torch.aminmax(targets))
    if lowest < 0:
        kept = (targets != IGNORED).nonzero().squeeze(1)
        lowest = int(targets[kept].min()) if len(kept) else 0
    if lowest < 0 or highest >= limit:
        raise IndexError(f"target {lowest if lowest < 0 else highest} is outside the vocabulary")
    return kept


def _aligned(weight: Tensor, dtype: torch.dtype) -> Tensor:
    rows = _aligned_rows(weight)
    if rows == len(weight):
        return cast(dtype, [weight])[0]
    padded = weight.new_empty(rows, weight.shape[1], dtype=dtype)
    padded[: len(weight)] = weight
    padded[len(weight) :].zero_()
    return padded


def chunk_rows(hidden: Tensor, columns: int, group: dist.ProcessGroup | None) -> int:
    """The tokens in a chunk. Chunks have equal sizes, since a short last one would still read the whole weight."""
    if group is not None:
        # Shards may differ in size, yet their ranks must agree on the chunks. Assume 32,768 ids on each.
        columns = 2**15
    most = max(_MIN_CHUNK_ROWS, (_CPU_CHUNK if hidden.is_cpu or hidden.is_mps else _GPU_CHUNK) // columns)
    chunks = -(-len(hidden) // most)
    tile = 1 if hidden.is_cpu else 128
    return min(len(hidden), -(-len(hidden) // (chunks * tile)) * tile)


def _vocabulary_tiles(weight: Tensor) -> list[slice]:
    by_mkl = weight.is_cpu and weight.dtype == torch.float32 and not uses_onednn(weight)
    if not by_mkl or len(weight) < _LARGE_VOCABULARY:
        return [slice(None)]
    size = _IDS_PER_THREAD * torch.get_num_threads()
    return [slice(start, start + size) for start in range(0, len(weight), size)]


def example(
    random: Random, dtype: torch.dtype, weight_dtype: torch.dtype, vocab_size: int, capped: bool = False
) -> tuple[Any, ...]:
    hidden, weight = random(4, 32, dtype=dtype), random(vocab_size, 32, dtype=weight_dtype)
    targets = torch.tensor([0, IGNORED, vocab_size // 2, vocab_size - 1], device=hidden.device)
    target_weights = torch.tensor([1.0, 1.0, 3.0, 0.5], device=hidden.device)
    return hidden, weight, targets, target_weights, 0.25, 3.0 if capped else None


OP = Op("linear_cross_entropy", reference, partial(_apply, False), partial(_apply, True), example)

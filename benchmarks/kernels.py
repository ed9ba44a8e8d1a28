"""Each fused operation, forward and backward, against Liger Kernel, torch.compile and eager PyTorch.

Liger's kernels overwrite their inputs, so every timed call starts from restored ones. On a GPU a cache flush
comes next, and keeps the card busy while the host queues the call: the times are the device's alone.
"""

import functools
import importlib.util
import operator
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Bench, Measurement, synchronize
from libs.kernels import Kernels, Logits, grouped_sdpa, training_flops
from libs.kernels.decode_attention import op as decoding
from libs.kernels.divergence import op as divergence
from libs.kernels.op import Op

Function = Callable[..., Any]
EPS = 1e-5


def measure(
    sides: dict[str, Function], inputs: Sequence[Tensor], rounds: int, device: torch.device
) -> dict[str, Measurement]:
    """Times function(*inputs) and its backward. The results' norms are compared, in place of losses."""
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    pristine = [torch.randn_like(out) for out in _as_tuple(next(iter(sides.values()))(*leaves))]
    # A loss's own gradient is 1.
    pristine = [gradient if gradient.dim() else torch.ones_like(gradient) for gradient in pristine]
    incoming = [gradient.clone() for gradient in pristine]

    def restore() -> None:
        with torch.no_grad():
            for target, source in zip([*leaves, *incoming], [*inputs, *pristine], strict=True):
                target.copy_(source)

    def step(function: Function) -> tuple[Tensor, ...]:
        outputs = _as_tuple(function(*leaves))
        gradients = [gradient.to(out.dtype) for out, gradient in zip(outputs, incoming, strict=True)]
        return *outputs, *torch.autograd.grad(outputs, leaves, gradients)

    measurements = {side: Measurement() for side in sides}
    for side, function in sides.items():
        step(function)  # compiles
        restore()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            step(function)
            measurements[side].peak_bytes = torch.cuda.max_memory_allocated() - held
            restore()
        measurements[side].losses = [float(out.detach().norm(dtype=torch.float32)) for out in step(function)]
    for _ in range(rounds):
        for side, function in sides.items():
            restore()
            measurements[side].seconds.append(_time(step, function, device))
    return measurements


def _as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def _time(step: Function, function: Function, device: torch.device) -> float:
    if device.type != "cuda":
        started = time.perf_counter()
        step(function)
        return time.perf_counter() - started
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    flush = torch.empty(2**28, device=device).uniform_()
    for _ in range(10):
        flush.sum()  # Flush the cache by reading. Writing would leave dirty lines for the next side to pay for.
    start.record()
    step(function)
    end.record()
    synchronize(device)
    return start.elapsed_time(end) / 1e3


def _compare(
    bench: Bench, name: str, inputs: list[Tensor], ladle: Function, eager: Function, *liger: Function, **work: Any
) -> None:
    sides = {"ladle": ladle, "eager": eager}
    if bench.device.type == "cuda":
        sides |= {"torch.compile": torch.compile(eager, dynamic=False, fullgraph=True)}
        if importlib.util.find_spec("liger_kernel"):
            sides |= dict(zip(["liger", "liger, big chunks"], liger, strict=False))
        else:
            name += " (liger-kernel is not installed)"
    rounds = 1 if bench.toy else 20 if bench.device.type == "cuda" else 5
    measurements = measure(sides, inputs, rounds, bench.device)
    bench.record(name, measurements, tolerance=1e-2, dtype=inputs[0].dtype, **work)


def _random(bench: Bench, *shape: int) -> Tensor:
    dtype = torch.bfloat16 if bench.device.type == "cuda" else torch.float32
    return torch.randn(shape, device=bench.device, dtype=dtype)


def _kernels(bench: Bench) -> Kernels:
    return Kernels("triton" if bench.toy or bench.device.type == "cuda" else "torch", bench.device)


def _liger() -> Any:
    from liger_kernel.transformers import functional

    return functional


def _plain_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def rms_norm(bench: Bench, tokens: int, width: int) -> None:
    kernels, x, weight = _kernels(bench), _random(bench, tokens, width), _random(bench, width)
    _compare(
        bench,
        f"RMSNorm, {tokens} x {width}",
        [x, weight],
        lambda x, weight: kernels.rms_norm(x, weight, EPS),
        _plain_rms_norm,
        lambda x, weight: _liger().liger_rms_norm(x, weight, EPS),
        bytes_moved=5 * x.nbytes,
    )


def add_rms_norm(bench: Bench, tokens: int, width: int) -> None:
    def eager(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return _plain_rms_norm(total, weight), total

    kernels, x = _kernels(bench), _random(bench, tokens, width)
    _compare(
        bench,
        f"residual + RMSNorm, {tokens} x {width}",
        [x, torch.randn_like(x), _random(bench, width)],
        lambda x, residual, weight: kernels.add_rms_norm(x, residual, weight, EPS),
        eager,
        lambda x, residual, weight: _liger().liger_fused_add_rms_norm(x, residual, weight, EPS),
        bytes_moved=8 * x.nbytes,
    )


def rope(bench: Bench, tokens: int, heads: int, kv_heads: int, head_dim: int) -> None:
    """The peers get their cosines and sines ready made, as they do in transformers."""
    kernels = _kernels(bench)
    q, k = _random(bench, 1, tokens, heads, head_dim), _random(bench, 1, tokens, kv_heads, head_dim)
    position_ids = torch.arange(tokens, device=bench.device)[None] % 4096
    inv_freq = 5e5 ** -(torch.arange(0, head_dim, 2, device=bench.device) / head_dim)
    angles = (position_ids[..., None] * inv_freq).repeat(1, 1, 2)
    cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]

    def liger(q: Tensor, k: Tensor) -> list[Tensor]:
        return [x.transpose(1, 2) for x in _liger().liger_rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)]

    _compare(
        bench,
        f"RoPE, {tokens} x ({heads} + {kv_heads}) x {head_dim}",
        [q, k],
        lambda q, k: kernels.rope(q, k, position_ids, inv_freq),
        lambda q, k: (rotate(q), rotate(k)),
        liger,
        bytes_moved=4 * (q.nbytes + k.nbytes),
    )


def swiglu(bench: Bench, tokens: int, width: int) -> None:
    gate = _random(bench, tokens, width)
    _compare(
        bench,
        f"SwiGLU, {tokens} x {width}",
        [gate, torch.randn_like(gate)],
        _kernels(bench).swiglu,
        lambda gate, up: F.silu(gate) * up,
        lambda gate, up: _liger().liger_swiglu(gate, up),
        bytes_moved=8 * gate.nbytes,
    )


def linear_cross_entropy(bench: Bench, tokens: int, width: int, vocab_size: int) -> None:
    kernels, targets = _kernels(bench), torch.randint(vocab_size, (tokens,), device=bench.device)

    def liger(hidden: Tensor, weight: Tensor, **options: Any) -> Tensor:
        return _liger().liger_fused_linear_cross_entropy(hidden, weight, targets, reduction="sum", **options)

    _compare(
        bench,
        f"linear + cross-entropy, {tokens} x {width} x {vocab_size}",
        [_random(bench, tokens, width), _random(bench, vocab_size, width) * width**-0.5],
        lambda hidden, weight: kernels.linear_cross_entropy(hidden, weight, targets),
        lambda hidden, weight: F.cross_entropy(F.linear(hidden, weight).float(), targets, reduction="sum"),
        liger,
        lambda hidden, weight: liger(hidden, weight, chunk_mem_const=16),
        flops=tokens * training_flops(width * vocab_size),
    )


def linear_divergence(bench: Bench, tokens: int, width: int, teacher_width: int, vocab_size: int) -> None:
    kernels, weights = _kernels(bench), torch.ones(tokens, device=bench.device)
    teacher = Logits(_random(bench, tokens, teacher_width), _random(bench, vocab_size, teacher_width), 0.02)

    def ladle(hidden: Tensor, weight: Tensor) -> Tensor:
        return kernels.linear_divergence(Logits(hidden, weight), teacher, weights, beta=1, vocab_size=vocab_size)

    _compare(
        bench,
        f"linear + reverse KL, {tokens} x ({width} + {teacher_width}) x {vocab_size}",
        [_random(bench, tokens, width), _random(bench, vocab_size, width) * width**-0.5],
        ladle,
        lambda hidden, weight: divergence.reference(*Logits(hidden, weight), *teacher, weights, 1, vocab_size),
        flops=tokens * training_flops(width * vocab_size, forward_only=teacher_width * vocab_size),
    )


def decode_attention(bench: Bench, rows: int, shared: int, own: int, heads: int, kv_heads: int, head_dim: int) -> None:
    """One decode step of rows that share a prefix. SDPA gets a copy of the prefix for each row, as in transformers."""
    q, device = _random(bench, rows, heads, head_dim), bench.device
    owned = [_random(bench, rows, kv_heads, own, head_dim) for _ in "kv"]
    prefix = [_random(bench, kv_heads, shared, head_dim) for _ in "kv"]
    k, v = (torch.cat([a.expand(rows, -1, -1, -1), b], 2) for a, b in zip(prefix, owned, strict=True))
    cache = [torch.cat([a, b.transpose(0, 1).flatten(1, 2)], 1) for a, b in zip(prefix, owned, strict=True)]
    sequences, positions = torch.arange(rows, device=device), torch.arange(shared, device=device)
    lengths, slots = torch.full_like(sequences, own), shared + torch.arange(rows * own, device=device).view(rows, own)
    listed = torch.stack([positions, positions, 0 * positions, 0 * positions + rows])
    layout = decoding.Layout(shared + lengths - 1, slots[:, -1].clone(), sequences, lengths, slots, listed, q.is_cuda)
    args: Any = q, k[:, :, -1], v[:, :, -1], *cache, layout, head_dim**-0.5, None, None, None, None
    ladle = _kernels(bench).pick(decoding.OP, q.dtype, heads, kv_heads, head_dim, head_dim, *[False] * 4)
    sides: dict[str, Function] = {"ladle": lambda: ladle(*args), "SDPA": lambda: grouped_sdpa(q[:, :, None], k, v)}
    if device.type == "cuda":
        sides["ladle, PyTorch path"] = lambda: decoding.pytorch(*args)
    measurements = {side: Measurement() for side in sides}
    for side, function in sides.items():
        measurements[side].losses = [float(function().norm(dtype=torch.float32))]
    for _ in range(1 if bench.toy else 20):
        for side, function in sides.items():
            measurements[side].seconds.append(_time(operator.call, function, device))
    name = f"decode attention, {rows} x ({shared} shared + {own}) x ({heads} + {kv_heads}) x {head_dim}"
    bench.record(name, measurements, tolerance=1e-2, dtype=q.dtype)


class _LeftToInductor(Kernels):
    """Triton for every operation but those named."""

    def __init__(self, device: torch.device, names: tuple[str, ...]) -> None:
        super().__init__("triton", device)
        self.names = names

    def pick(self, op: Op, *shape_class: Any) -> Function:
        return op.pytorch if op.name in self.names else super().pick(op, *shape_class)


def compiled_block(bench: Bench, tokens: int, width: int) -> None:
    """A Qwen3 block under torch.compile, where Inductor can fuse an operation with its neighbours.

    The compiler cannot look into a Triton kernel, so this decides what `auto` leaves to it.
    """
    length, head_dim = min(tokens, 1024), min(width // 4, 128)
    position_ids = torch.arange(length, device=bench.device)
    inv_freq = 1e4 ** -(torch.arange(0, head_dim, 2, device=bench.device) / head_dim)

    def block(kernels: Kernels, x: Tensor, *weights: Tensor) -> Tensor:
        norm1, norm2, q_norm, k_norm, qkv, out, gate_up, down = weights
        heads = F.linear(kernels.rms_norm(x, norm1, EPS), qkv).unflatten(-1, (-1, head_dim))
        q, k, v = heads.split([2 * width // head_dim, width // head_dim, width // head_dim], -2)
        q, k = kernels.rms_norm(q, q_norm, EPS), kernels.rms_norm(k, k_norm, EPS)
        q, k, v = (t.transpose(1, 2) for t in (*kernels.rope(q, k, position_ids, inv_freq), v))
        attended = grouped_sdpa(q, k, v, is_causal=True)
        y, x = kernels.add_rms_norm(F.linear(attended.transpose(1, 2).flatten(2), out), x, norm2, EPS)
        return x + F.linear(kernels.swiglu(*F.linear(y, gate_up).chunk(2, -1)), down)

    norms = [_random(bench, size) for size in (width, width, head_dim, head_dim)]
    shapes = [(4 * width, width), (width, 2 * width), (6 * width, width), (width, 3 * width)]
    inputs = [_random(bench, tokens // length, length, width), *norms]
    inputs += [_random(bench, *shape) * shape[1] ** -0.5 for shape in shapes]
    compiled = torch.compile(block, dynamic=False, fullgraph=True, backend="eager" if bench.toy else "inductor")
    sides: dict[str, Function] = {
        side: functools.partial(compiled, _LeftToInductor(bench.device, names))
        for side, names in _LEFT_TO_INDUCTOR.items()
    }
    measurements = measure(sides, inputs, 1 if bench.toy else 30, bench.device)
    bench.record(f"compiled Qwen3 block, {tokens} x {width}", measurements, tolerance=1e-2)


_LEFT_TO_INDUCTOR = {
    "all Triton": (),
    "all Inductor": ("rms_norm", "rope", "swiglu"),
    "Inductor RMSNorm": ("rms_norm",),
    "Inductor RoPE": ("rope",),
    "Inductor SwiGLU": ("swiglu",),
}

# Llama 3.2 1B and Llama 3 8B; the last two heads are GPT-2's.
_GPU_SIZES: dict[Function, list[tuple[int, ...]]] = {
    rms_norm: [(32768, 2048), (16384, 4096)],
    add_rms_norm: [(32768, 2048), (16384, 4096)],
    rope: [(32768, 32, 8, 64), (16384, 32, 8, 128)],
    swiglu: [(16384, 8192), (8192, 14336)],
    linear_cross_entropy: [(16384, 2048, 128256), (16384, 4096, 128256), (32768, 768, 50304), (32768, 768, 50257)],
    linear_divergence: [(8192, 2048, 4096, 128256)],
    decode_attention: [(256, 2048, 256, 32, 8, 64), (64, 4096, 512, 32, 8, 128), (1, 0, 8192, 32, 8, 128)],
}
# SmolLM2-135M.
_CPU_SIZES: dict[Function, list[tuple[int, ...]]] = {
    rms_norm: [(2048, 576)],
    add_rms_norm: [(2048, 576)],
    rope: [(2048, 9, 3, 64)],
    swiglu: [(2048, 1536)],
    linear_cross_entropy: [(512, 576, 49152)],
    linear_divergence: [(512, 576, 960, 49152)],
    decode_attention: [(64, 320, 96, 9, 3, 64)],
}


def kernels(bench: Bench) -> None:
    torch.manual_seed(0)
    failed = []
    for benchmark, sizes in (_GPU_SIZES if bench.device.type == "cuda" else _CPU_SIZES).items():
        for size in sizes:
            try:
                benchmark(bench, *(min(n, 16) if bench.toy else n for n in size))
            except Exception:  # such as a peer that runs out of memory: the other sizes are still wanted
                traceback.print_exc()
                failed.append(f"{benchmark.__name__}{size}")
    if failed:
        raise RuntimeError(f"These comparisons failed: {', '.join(failed)}")


def kernels_compiled(bench: Bench) -> None:
    torch.manual_seed(0)
    compiled_block(bench, *((2, 16) if bench.toy else (16384, 1024)))


CPU_PARTS = {"kernels": kernels}
GPU_PARTS = {"kernels": kernels, "kernels_compiled": kernels_compiled}

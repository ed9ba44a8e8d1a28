"""Matmuls into a wider type, and the choice of the library that multiplies fp32 matrices on a CPU.

torch uses MKL, which on an AMD CPU with AVX-512 can run at half the rate of oneDNN. The only way to send fp32 matmuls
to oneDNN is the setting that allows it to round them to bf16. oneDNN really rounds only on CPUs with matrix units, such
as AMX. So Ladle uses the setting on CPUs without them, after checking that products keep full fp32 precision.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

# A call to oneDNN costs about 8 µs, and flash attention makes thousands. A small model loses more than it gains.
_MIN_PARAMETERS = 5_000_000
# In the check, the relative error is about 3e-7 in fp32, 3e-4 in tf32 and 2e-3 in bf16.
_TOLERANCE = 1e-5
# A CPU goes over a matrix this many numbers at a time, so that temporaries stay in its cache.
_CPU_PIECE = 2**19

_settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def fastest_matmuls(device: torch.device, model: nn.Module | None = None) -> AbstractContextManager[None]:
    """A context manager that uses the faster library, for `model`'s passes or, without a model, for large matmuls.

    It does nothing if the script has set the matmul precision itself. The choice never depends on a timing, so a
    resumed run makes the same choice.
    """
    if device.type != "cpu" or _settings.fp32_precision != "none" or not _onednn_is_faster():
        return nullcontext()
    # ZeRO-3 empties each parameter, and keeps its size in ds_numel.
    large = model is None or sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters()) >= _MIN_PARAMETERS
    return _onednn() if large and _onednn_keeps_fp32() else nullcontext()


def uses_onednn(x: Tensor) -> bool:
    """Whether matmuls on `x` now go to oneDNN. If so, that holds for both fp32 and bf16."""
    return x.is_cpu and _settings.fp32_precision == "bf16"


def matmul_into(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    """out (+)= a @ b, where out may be fp32 while a and b are narrower."""
    if a.dtype == out.dtype:
        out.addmm_(a, b, beta=int(accumulate))
    elif a.is_cuda:
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(accumulate), out=out)
    elif a.dtype == torch.float16:  # a float16 product would overflow
        out.addmm_(a.float(), b.float(), beta=int(accumulate))
    else:
        product = torch.mm(a, b, out=a.new_empty(out.shape))  # autocast leaves calls with out= alone
        for rows in pieces(out):
            out[rows].add_(product[rows]) if accumulate else out[rows].copy_(product[rows])


def pieces(matrix: Tensor) -> list[slice]:
    """The matrix's rows, as many at a time as a CPU's cache holds."""
    if not matrix.is_cpu:
        return [slice(None)]
    size = max(torch.get_num_threads(), _CPU_PIECE // matrix.shape[1])
    return [slice(start, start + size) for start in range(0, len(matrix), size)]


@contextmanager
def _onednn() -> Iterator[None]:
    before, _settings.fp32_precision = _settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        _settings.fp32_precision = before


@cache
def _onednn_is_faster() -> bool:
    cpu: Any = getattr(torch.cpu, "get_capabilities", dict)()  # torch 2.11 lacks this function.
    return "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False) and not cpu.get("amx_tile", False)


@cache
def _onednn_keeps_fp32() -> bool:
    a, b = torch.randn(2, 2, 256, 256, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    pairs = [(a[0], b[0]), (a[0], b[0].T), (a[0].T, b[0]), (a, b)]
    with _onednn(), torch.autocast("cpu", enabled=False):
        products = torch.cat([(x @ y).flatten() for x, y in pairs])
    exact = torch.cat([(x.double() @ y.double()).flatten() for x, y in pairs])
    return bool((products - exact).norm() <= _TOLERANCE * exact.norm())

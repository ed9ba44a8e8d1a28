"""Which library multiplies fp32 matrices on a CPU.

torch uses MKL, which on an AMD CPU with AVX-512 can run at half the rate of oneDNN. The only way to send fp32 matmuls
to oneDNN is the setting that permits it to round them to bf16. It does so only on matrix units, such as AMX, so the
setting is used on a CPU that has none, after a check that the products keep all of fp32's digits.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

# A call to oneDNN costs about 8 µs, and flash attention makes thousands. A small model loses more than it gains.
_MIN_PARAMETERS = 5_000_000
# fp32 is off by about 3e-7 in the check, tf32 by 3e-4 and bf16 by 2e-3.
_TOLERANCE = 1e-5

_settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def fastest_matmuls(device: torch.device, model: nn.Module | None = None) -> AbstractContextManager[None]:
    """A context for a model's passes, or for large matmuls. It leaves alone a precision that the script has set.

    The choice never depends on a timing, so a resumed run makes the same one.
    """
    if device.type != "cpu" or _settings.fp32_precision != "none" or not _onednn_is_faster():
        return nullcontext()
    # ZeRO-3 empties the parameters, and notes their sizes.
    large = model is None or sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters()) >= _MIN_PARAMETERS
    return _onednn() if large and _onednn_keeps_fp32() else nullcontext()


def uses_onednn(x: Tensor) -> bool:
    """Whether oneDNN has been chosen for this tensor's device. It then multiplies both fp32 and bf16."""
    return x.is_cpu and _settings.fp32_precision == "bf16"


@contextmanager
def _onednn() -> Iterator[None]:
    before, _settings.fp32_precision = _settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        _settings.fp32_precision = before


@cache
def _onednn_is_faster() -> bool:
    cpu: Any = getattr(torch.cpu, "get_capabilities", dict)()  # torch 2.11 cannot say.
    return "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False) and not cpu.get("amx_tile", False)


@cache
def _onednn_keeps_fp32() -> bool:
    a, b = torch.randn(2, 2, 256, 256, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    pairs = [(a[0], b[0]), (a[0], b[0].T), (a[0].T, b[0]), (a, b)]
    with _onednn(), torch.autocast("cpu", enabled=False):
        products = torch.cat([(x @ y).flatten() for x, y in pairs])
    exact = torch.cat([(x.double() @ y.double()).flatten() for x, y in pairs])
    return bool((products - exact).norm() <= _TOLERANCE * exact.norm())

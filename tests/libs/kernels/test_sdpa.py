from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from libs.kernels import grouped_sdpa
from tests.libs.kernels.cases import TOLERANCE, error, every_dtype, randn


@pytest.mark.parametrize(
    ("dtype", "major", "masked", "kv_heads"),
    [
        (torch.bfloat16, 8, False, 2),
        (torch.bfloat16, 9, True, 8),
        (torch.float16, 7, False, 8),
        (torch.float32, 9, False, 8),
    ],
)
def test_on_cuda_key_heads_are_repeated_unless_flash_attention_takes_the_call(
    dtype, major, masked, kv_heads, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=major))
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, mask, enable_gqa: (k.shape[1], enable_gqa))
    q, k = (torch.empty(1, heads, 5, 64, dtype=dtype, device="meta").as_subclass(AsIfOnCuda) for heads in (8, 2))
    assert grouped_sdpa(q, k, k, torch.ones(5, 5) if masked else None) == (kv_heads, kv_heads == 2)


class AsIfOnCuda(torch.Tensor):
    is_cuda = True


@every_dtype
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_grouped_heads_never_need_the_math_kernel(device, dtype, masked):
    q, k, v = (randn(1, heads, 32, 16, device=device, dtype=dtype, seed=n) for n, heads in enumerate([4, 2, 2]))
    mask = torch.ones(32, 32, dtype=torch.bool, device=device).tril() if masked else None
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True, enable_gqa=True)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        result = grouped_sdpa(q.requires_grad_(), k, v, mask, is_causal=not masked)
    assert error(result, expected) <= TOLERANCE[dtype]

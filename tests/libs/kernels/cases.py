"""What the kernel tests share: every path on every device, and a comparison with a formula in fp64."""

import functools

import pytest
import torch

from libs.kernels import Kernels

# Relative to the result's norm. The interpreter rounds to bfloat16 by truncating, which doubles the error.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 1e-2}

# Shared, so that each shape class is self-checked once.
shared_kernels = functools.cache(Kernels)

PATHS = [
    pytest.param(choice, device, id=f"{choice}-{device}", marks=[pytest.mark.gpu] * (device == "cuda"))
    for device in ("cpu", "cuda")
    for choice in ("torch", "triton")
]
every_path = pytest.mark.parametrize(("choice", "device"), PATHS)
every_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=lambda dtype: str(dtype)[6:])


def randn(*shape, device="cpu", dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def strided(tensor):
    """The same values, with a gap after every element."""
    return torch.stack([tensor, torch.full_like(tensor, torch.nan)], -1)[..., 0]


def padded_rows(tensor):
    """The same values, with a gap after every row, as in one half of a fused projection."""
    return torch.cat([torch.full_like(tensor, torch.nan), tensor], -1)[..., tensor.shape[-1] :]


def error(result, expected):
    assert result.shape == expected.shape
    return float((result.detach().double() - expected.detach()).norm() / expected.detach().norm().clamp(min=1e-30))


def assert_matches(function, formula, *inputs, layout=lambda tensor: tensor):
    """Outputs and gradients equal the formula's in fp64, and no input, output or incoming gradient changes."""
    leaves = [layout(tensor.clone()).requires_grad_() for tensor in inputs]
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    outputs, expected = _as_list(function(*leaves)), _as_list(formula(*exact))
    incoming = [layout(randn(*out.shape, seed=7).to(out)) if out.dim() else torch.full_like(out, 3) for out in outputs]
    watched = [*leaves, *outputs, *incoming]
    before = [*inputs, *(tensor.detach().clone() for tensor in (*outputs, *incoming))]

    gradients = torch.autograd.grad(outputs, leaves, incoming)
    expected += torch.autograd.grad(expected, exact, [gradient.double() for gradient in incoming])

    assert all(out.dtype == (inputs[0].dtype if out.dim() else torch.float32) for out in outputs)
    for result, wanted in zip([*outputs, *gradients], expected, strict=True):
        assert error(result, wanted) <= TOLERANCE[inputs[0].dtype]
    assert all(torch.equal(now, then) for now, then in zip(watched, before, strict=True))


def _as_list(outputs):
    return [outputs] if torch.is_tensor(outputs) else list(outputs)


def plain_rms_norm(x, weight, eps=1e-3):
    return x / (x.pow(2).mean(-1, keepdim=True) + eps).sqrt() * weight


def plain_swiglu(gate, up):
    return gate / (1 + (-gate).exp()) * up


def plain_rope(x, position_ids, inv_freq, scale=1.0, interleaved=False):
    """A pair is a complex number. The angle is the fp32 product, as in the models that were trained with it."""
    angles = (position_ids.float()[..., None, None] * inv_freq).double()
    pairs = torch.complex(x[..., ::2], x[..., 1::2]) if interleaved else torch.complex(*x.chunk(2, -1))
    turned = pairs * torch.polar(torch.full_like(angles, scale), angles)
    return torch.view_as_real(turned).flatten(-2) if interleaved else torch.cat([turned.real, turned.imag], -1)


def plain_loss(hidden, weight, targets, target_weights=1.0, logit_scale=1.0, logit_cap=None):
    logits = logit_scale * hidden @ weight.T
    logits = logit_cap * (logits / logit_cap).tanh() if logit_cap else logits
    losses = logits.logsumexp(-1) - logits.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    return (losses * target_weights * (targets != -100)).sum()


def frequencies(head_dim, device="cpu"):
    return 1e4 ** -(torch.arange(0, head_dim, 2, device=device) / head_dim)

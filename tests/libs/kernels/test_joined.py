"""Joined tensors, the kept casts, and the kernels that return joined gradients."""

import pytest
import torch
from torch import nn

from libs.kernels.joined import across_passes, as_joined, cast
from tests.libs.kernels.cases import (
    assert_matches,
    every_dtype,
    every_path,
    frequencies,
    plain_rope,
    plain_swiglu,
    randn,
    shared_kernels,
)


def test_only_neighbours_in_one_buffer_are_joined():
    whole = randn(4, 9)
    a, b, c = whole.split([4, 2, 3], 1)
    assert torch.equal(as_joined([a, b, c], 1), whole) and torch.equal(as_joined([b, c], 1), whole[:, 4:])
    assert torch.equal(as_joined(whole.split([1, 3]), 0), whole)
    for parts in ([a, c], [b, a], [a, whole.clone()[:, 4:6]], [a, whole[:, 4:8:2]]):
        assert as_joined(parts, 1) is None


def test_a_cast_is_kept_across_passes_until_a_weight_changes():
    weights = [nn.Parameter(randn(rows, 4)) for rows in (2, 3)]

    def copy():
        [result] = cast(torch.bfloat16, weights)
        assert torch.equal(result, torch.cat(weights).bfloat16()) and not result.requires_grad
        return result

    with across_passes():
        first = copy()
        assert copy() is first
        weights[1].detach().add_(1)
        second = copy()
    assert second is not first and copy() is not second


def gradients_of(function, parts):
    """What `function`'s backward returns for `parts`, before autograd has put them together."""
    outputs = function(*parts)
    outputs = [outputs] if torch.is_tensor(outputs) else outputs
    return torch.autograd.grad(outputs, parts, [torch.ones_like(out) for out in outputs])


@every_path
@every_dtype
def test_swiglu_of_joined_inputs(choice, device, dtype):
    kernels, both = shared_kernels(choice, device), randn(2, 3, 2 * 37, device=device, dtype=dtype)
    assert_matches(lambda x: kernels.swiglu(*x.chunk(2, -1)), lambda x: plain_swiglu(*x.chunk(2, -1)), both)
    gradients = gradients_of(kernels.swiglu, both.requires_grad_().chunk(2, -1))
    assert (as_joined(gradients, -1) is not None) == (choice == "triton")


@every_path
@every_dtype
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_of_joined_inputs(choice, device, dtype, interleaved):
    kernels, qkv = shared_kernels(choice, device), randn(3, 5, 12, device=device, dtype=dtype)
    angles = torch.tensor([0, 7, 8191], device=device), frequencies(12, device), 1.25, interleaved

    def formula(x):
        q, k, v = x.split([3, 1, 1], 1)
        return plain_rope(q, *angles), plain_rope(k, *angles), v

    assert_matches(lambda x: kernels.rope_qkv(*x.split([3, 1, 1], 1), *angles), formula, qkv)
    parts = qkv.requires_grad_().split([3, 1, 1], 1)
    v = kernels.rope_qkv(*parts, *angles)[2]
    assert torch.equal(v, parts[2])
    if choice == "triton":
        assert v.untyped_storage().nbytes() == v.nbytes
        assert as_joined(gradients_of(lambda *x: kernels.rope_qkv(*x, *angles), parts), 1) is not None

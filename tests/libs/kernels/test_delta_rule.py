import numpy as np
import pytest
import torch
import torch.nn.functional as F

from libs.data import Forest
from libs.kernels.delta_rule import Chunks, causal_conv, gated_delta_rule
from tests.tiny_models import assert_near, random_branches

HEADS, KEY, VALUE = 4, 6, 5


def split(mixed, key_heads):
    q, k, v = mixed.split([key_heads * KEY, key_heads * KEY, HEADS * VALUE], dim=-1)
    return q.unflatten(-1, (-1, KEY)), k.unflatten(-1, (-1, KEY)), v.unflatten(-1, (-1, VALUE))


def token_by_token(x, weight, bias, g, beta, key_heads):
    mixed = F.conv1d(F.pad(x.T, (weight.shape[-1] - 1, 0)), weight, bias, groups=len(weight)).T
    q, k, v = split(mixed, key_heads)
    q, k = ((y / (y.square().sum(-1, True) + 1e-6).sqrt()).repeat_interleave(HEADS // key_heads, 1) for y in (q, k))
    state, outputs = x.new_zeros(HEADS, KEY, VALUE), []
    for t in range(len(x)):
        state = state * g[t].exp()[:, None, None]
        error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / KEY**0.5)
    return torch.stack(outputs)


@pytest.mark.parametrize(("size", "key_heads", "rate"), [(2, 2, 0.3), (5, 4, 0.3), (8, 2, 100.0), (32, 4, 0.3)])
def test_a_row_gives_each_sequences_own_recurrence_and_gradient(size, key_heads, rate):
    torch.manual_seed(size)
    forest, width = Forest.of(random_branches(size)), 2 * key_heads * KEY + HEADS * VALUE
    sequences = [np.flatnonzero(mask) for mask in forest.branch_mask().numpy()]
    x, weight, bias = torch.randn(len(forest), width), torch.randn(width, 1, 4), torch.randn(width)
    g, beta = -rate * torch.rand(len(forest), HEADS), torch.rand(len(forest), HEADS)
    inputs = x, weight, bias, g, beta = [tensor.double().requires_grad_() for tensor in (x, weight, bias, g, beta)]

    chunks = Chunks(sequences, size)
    q, k, v = split(causal_conv(x, weight, bias, chunks), key_heads)
    actual = gated_delta_rule(q, k, v, chunks.spread(g), chunks.spread(beta), chunks)[np.concatenate(sequences)]
    expected = torch.cat([token_by_token(x[s], weight, bias, g[s], beta[s], key_heads) for s in sequences])
    assert_near(actual, expected, 1e-10)
    dy = torch.randn_like(expected)
    for ours, theirs in zip(*(torch.autograd.grad(y, inputs, dy) for y in (actual, expected)), strict=True):
        assert_near(ours, theirs, 1e-10)


def test_a_shared_prefix_is_computed_once():
    prefix = np.arange(8)
    assert Chunks([np.append(prefix, [8, 9]), np.append(prefix, [10])], size=4).counts == [1, 1, 2]

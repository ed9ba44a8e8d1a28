"""Rows of 80,000 tokens. The mask of such a row would take 80,000 bytes for each token."""

import tracemalloc

import numpy as np
import pytest
import torch

from libs.kernels.attention import forest as forest_attention
from libs.kernels.attention.forest import ForestAttention
from libs.kernels.attention.varlen import copied_keys
from libs.kernels.attention.visibility import Visibility
from tests.libs.kernels.test_attention import attention_of, fan, inputs

TOKENS = 80_000


def row(prefix, length):
    """The segments of branches of one length under one prefix."""
    branches = [(start, start + length, start + length) for start in range(prefix, TOKENS, length)]
    return np.array([(0, prefix, TOKENS)] * (prefix > 0) + branches)


ROWS = {
    "one example": row(0, TOKENS),
    "short examples": row(0, 20),
    "short branches of a long prefix": row(40_000, 20),
    "long branches of a long prefix": row(40_000, 20_000),
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("reach", [(None, None), (4096, None), (None, 8192)], ids=["all", "window", "chunk"])
def test_plans_take_a_few_hundred_bytes_for_each_token(name, reach):
    attention = ForestAttention(ROWS[name], torch.device("cpu"))
    q = torch.empty(TOKENS, 1, 16, dtype=torch.bfloat16)
    fused = ["flex", *["varlen"] * (copied_keys(Visibility.of(ROWS[name], *reach)) <= TOKENS)]
    attention._plan("flex", reach)  # Its imports are not part of a plan.
    tracemalloc.start()
    try:
        for path in {attention._choose(q, q, q, reach, {}), "streamed", *fused}:
            tracemalloc.reset_peak()
            attention._plan(path, reach)
            assert tracemalloc.get_traced_memory()[1] < 500 * TOKENS, path
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}, {"sinks": torch.zeros(2)}, {"dropout": 0.1}], ids=str)
def test_past_the_limit_on_masks_backward_keeps_only_the_inputs(options, monkeypatch):
    monkeypatch.setattr(forest_attention, "_MOST_STORED_PAIRS", 100_000)
    forest, sizes = fan(1200, 2, 200), []
    q, k, v, _ = inputs(forest, 2, 1, 4, 4, torch.float32)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        attention_of(forest)(q, k, v, **options)
    assert sum(sizes) <= q.numel() + k.numel() + v.numel() + 2

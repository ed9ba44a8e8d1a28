import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from libs.kernels import training_flops


def counted_by_torch(compute):
    with FlopCounterMode(display=False) as counter:
        compute().sum().backward()
    return counter.get_total_flops()


def test_trained_frozen_and_skipped_weights_cost_what_torch_counts():
    below, trained, above = nn.Linear(3, 5), nn.Linear(5, 7), nn.Linear(7, 11)
    below.requires_grad_(False)
    above.requires_grad_(False)
    counted = counted_by_torch(lambda: above(trained(below(torch.ones(4, 3)).requires_grad_())))
    assert counted == 4 * training_flops(5 * 7, 7 * 11, forward_only=3 * 5)


def test_causal_attention_costs_half_of_full_attention():
    heads, seq_len, head_dim = 3, 16, 8
    q, k, v = torch.ones(3, heads, seq_len, head_dim, requires_grad=True)
    full = counted_by_torch(lambda: (q @ k.mT).softmax(-1) @ v)
    assert seq_len * training_flops(0, attention_width=heads * head_dim, seq_len=seq_len) == pytest.approx(full / 2)

import pytest
import torch

from libs.generation import sample_token


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"), [(0, 1, {0, 1, 2, 3}), (2, 1, {1, 3}), (0, 0.75, {1, 2, 3}), (0, 0.1, {1})]
)
def test_top_k_and_top_p_keep_just_the_likeliest(top_k, top_p, kept):
    logits, generator = torch.tensor([0.1, 0.4, 0.2, 0.3]).log(), torch.Generator().manual_seed(0)
    assert {sample_token(logits, 1.0, top_k, top_p, generator) for _ in range(200)} == kept


def test_tokens_are_drawn_with_the_probabilities_of_the_tempered_softmax():
    logits, generator = torch.tensor([0.0, 2.0, -torch.inf, 1.0]), torch.Generator().manual_seed(0)
    draws = torch.tensor([sample_token(logits, 2.0, generator=generator) for _ in range(4000)])
    torch.testing.assert_close(draws.bincount() / 4000, (logits / 2).softmax(0), rtol=0, atol=0.02)


def test_a_tiny_temperature_takes_the_likeliest_token():
    assert sample_token(torch.tensor([30.0, 31.0, -5.0]), 1e-38) == 1

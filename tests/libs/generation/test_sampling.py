import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from libs.errors import UserError
from libs.generation import Request, Sampling
from libs.generation.sampling import Sampler, choose
from libs.kernels import Kernels


def draws(logits, count, **options):
    """`count` tokens, half of them by changing the seed and half by changing the token's number."""
    sampling = Sampling(1, **options)
    rows = [(Request([1], sampling, n // 2 * (n % 2)), n * (1 - n % 2)) for n in range(count)]
    sampler = Sampler(rows, logits.shape[1], logits.device)
    return choose(Kernels("torch"), logits.repeat(count, 1), *sampler.noise(1), *sampler.settings)[0]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (3, 1), (0, 0.5), (0, 0.9), (4, 0.7), (9999, 1)])
def test_a_batch_is_drawn_from_the_distribution_that_transformers_warpers_give(top_k, top_p):
    logits = torch.randn(1, 600, generator=torch.Generator().manual_seed(0))
    logits[0, [3, 200, 256, 511, 599]] = torch.tensor([7.0, 8.5, 8.0, 9.0, 7.5])  # In all three blocks.
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 600)(None, logits / 1.5))
    expected = warped.softmax(1)[0]
    seen = draws(logits, 2000, temperature=1.5, top_k=top_k, top_p=top_p).bincount(minlength=600) / 2000
    assert not seen[expected == 0].any()
    assert ((seen - expected).abs() <= 4.5 * (expected / 2000).sqrt() + 1e-3).all()


@pytest.mark.parametrize("temperature", [0, 1e-45, 100])
def test_banned_ids_and_ids_past_the_vocabulary_are_never_chosen(temperature):
    chosen = draws(torch.arange(9.0)[None], 99, temperature=temperature, vocab_size=4, banned_ids=[0, 3])
    assert set(chosen.tolist()) == ({1, 2} if temperature > 1 else {2})


@pytest.mark.parametrize("bad", [{"max_new_tokens": 0}, {"temperature": float("nan")}, {"top_p": 0}, {"top_k": -1}])
def test_impossible_settings_are_refused(bad):
    with pytest.raises(UserError, match=next(iter(bad))):
        Sampling(**{"max_new_tokens": 1} | bad)

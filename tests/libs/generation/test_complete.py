import random

import numpy as np
import pytest
import torch

from libs.data import Branch, Forest
from libs.errors import UserError
from libs.generation import Generator, Sampling, complete, generate, runner, snapshot
from libs.generation.layers import Linear
from libs.models.lora import Lora
from tests.generating import branching_prompts, completed, greedy
from tests.tiny_models import load_patched, load_reference, random_branches, save_tiny_model

PROMPTS = branching_prompts()
STOPS = tuple(range(3, 400, 9))
# A token of the tiny model takes 256 bytes.
TOKEN_BYTES = 2 * 2 * 2 * 8 * 4


@pytest.fixture(scope="module")
def model(llama):
    return load_patched(llama)


def test_greedy_tokens_are_transformers_in_any_batch_and_any_budget(llama, model, mesh):
    reference = load_reference(llama)
    expected = [greedy(reference, prompt, 12, STOPS) for prompt in PROMPTS]
    assert len({len(ids) for ids in expected}) > 3, "sequences must end at different times"
    sampling = Sampling(12, stop_ids=STOPS)
    for tokens in (76, 96, 150, 220, 10_000):
        generator = Generator(model, mesh, tokens * TOKEN_BYTES)
        assert completed(generator, PROMPTS, mesh, sampling) == expected
        assert sum(x.nbytes for layer in generator._engine.cache.layers for x in layer) <= tokens * TOKEN_BYTES
    assert completed(model, PROMPTS[2:5], mesh, sampling, num_samples=2)[::2] == expected[2:5]
    for done in complete(model, PROMPTS, mesh, sampling):
        assert done.stopped == (done.ids[-1] in STOPS) and done.log_prob == 0


def test_a_sample_depends_only_on_the_seed_and_its_indices(model, mesh):
    sampling = Sampling(10, temperature=1.5, seed=3, stop_ids=STOPS[:20])
    together = completed(model, PROMPTS, mesh, sampling, num_samples=3)
    assert len({tuple(ids) for ids in together}) == len(together), "also those of the prompt that is given twice"
    assert completed(model, PROMPTS, mesh, sampling, num_samples=3, cache_bytes=170 * TOKEN_BYTES) == together
    assert completed(model, [PROMPTS[4]], mesh, sampling, prompt_indices=[4]) == [together[12]]
    assert completed(model, PROMPTS[:1], mesh, Sampling(10, temperature=1.5, seed=4)) != together[:1]


@pytest.mark.parametrize("seed", range(6))
def test_log_prob_is_transformers_for_any_tree_of_prompts_while_sequences_come_and_go(llama, model, mesh, limit, seed):
    limit(rows=(64, 9, 5)[seed % 3], prefill_tokens=1024 if seed < 3 else 13)
    reference, prompts = load_reference(llama), [b.ids.tolist() for b in random_branches(seed, count=8, length=50)]
    sampling = Sampling(8, 0.8, top_k=200, stop_ids=range(0, 400, 5))
    for done in complete(model, prompts, mesh, sampling, num_samples=1 + seed % 2 * 3):
        logits = reference(torch.tensor([prompts[done.prompt] + done.ids])).logits[0, -len(done.ids) - 1 : -1]
        expected = (logits / 0.8).log_softmax(1)[range(len(done.ids)), done.ids].sum()
        assert done.log_prob == pytest.approx(expected.item(), abs=1e-3)


def test_a_shared_prefix_is_computed_once_and_stored_once_for_a_long_queue(model, mesh):
    prompts, generator = (
        [[*range(10, 170), index, index] for index in range(20)],
        Generator(model, None, 230 * TOKEN_BYTES),
    )
    completed(generator, prompts, mesh, Sampling(2), num_samples=2)
    assert generator.prefilled_tokens == 160 + 20 * (1 + 2)  # Each sample runs its prompt's last token.


def test_generating_changes_no_weight_mode_or_random_state(llama, mesh):
    model = load_patched(llama, Lora(4, 8, dropout=0.5)).train()

    def state():
        tensors = [torch.get_rng_state(), *model.state_dict().values()]
        return [x.tolist() for x in tensors], np.random.get_state()[1].tolist(), random.getstate(), repr(model)

    before = state()
    for _ in complete(model, PROMPTS[:2], mesh, Sampling(3, temperature=1)):
        assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    assert state() == before and all(module.training for module in model.modules())


@pytest.mark.parametrize(("family", "spare"), [("llama", 2**30), ("gpt2", 2**30), ("llama", 0)])
def test_lora_is_merged_from_the_current_weights_if_a_copy_fits(tmp_path, mesh, monkeypatch, family, spare):
    monkeypatch.setattr(snapshot, "spare_bytes", lambda device: spare)
    targets = ("all-linear", "lm_head") + ("embed_tokens",) * (family == "llama")
    model = load_patched(save_tiny_model(tmp_path, family), Lora(4, 8, targets=targets)).eval()
    answers = []
    for seed in range(2):
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(seed))
        answers += completed(model, PROMPTS[:1], mesh, Sampling(6))
        ids = np.array(PROMPTS[0] + answers[-1])
        logits = model(Forest.of([Branch(ids, np.arange(len(ids)) >= len(PROMPTS[0]))]), "logits")
        assert logits.argmax(1).tolist() == answers[-1]
    assert answers[0] != answers[1]
    assert has_adapters(snapshot.snapshot(model).blocks[0]) == (not spare)


def has_adapters(copied):
    return any(isinstance(module, Linear) and module.a is not None for module in copied.modules())


def test_in_16_bits_an_adapter_that_is_being_trained_is_not_rounded_into_its_base(tmp_path):
    model = load_patched(save_tiny_model(tmp_path), Lora(4, 8), dtype=torch.bfloat16)
    for training in (True, False):
        copied = snapshot.snapshot(model.train(training))
        assert has_adapters(copied) == training


def test_generate_yields_each_token_before_it_computes_the_next(model, mesh, monkeypatch, limit):
    steps = []
    limit(rows_with_drafts=1)
    monkeypatch.setattr(runner.Graphs, "run", lambda _, step, *inputs: steps.append(0) or step(*inputs))
    assert [len(steps) for _ in generate(model, PROMPTS[0], mesh, max_new_tokens=4)] == [1, 2, 3, 4]


def test_a_model_with_learned_positions_stops_at_its_last_one(tmp_path, mesh):
    folder = save_tiny_model(tmp_path, "gpt2", max_position_embeddings=20)
    model, prompts = load_patched(folder, seq_len=20), [[5] * 20, [6] * 17, [7]]
    expected = [greedy(load_reference(folder), prompt, count) for prompt, count in zip(prompts, (1, 4, 6), strict=True)]
    assert completed(model, prompts, mesh, Sampling(6)) == expected
    with pytest.raises(UserError, match="Prompt 7 has 21 tokens, and the model only 20 positions"):
        complete(model, [[5] * 21], mesh, Sampling(6), prompt_indices=[7])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "Prompt 1 must be a list of at least one token id"),
        ([1, 2], {}, "Prompt 0 must be a list"),
        ([[1, 99_999]], {}, "token id 99999"),
        ([[1]], {"prompt_indices": [1, 2]}, "1 prompts and 2 prompt_indices"),
        ([[1]], {"num_samples": 0}, "num_samples is 0"),
        ([[1]], {"cache_bytes": 100}, "cannot hold one sequence"),
    ],
)
def test_bad_arguments_are_refused(model, mesh, prompts, options, message):
    with pytest.raises(UserError, match=message):
        completed(model, prompts, mesh, Sampling(4), **options)

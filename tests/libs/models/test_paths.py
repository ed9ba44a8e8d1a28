"""The probe's choice between forest attention, mixers and the stock forward, and each path's numbers."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from libs.data.forest import Branch, Forest
from libs.errors import UserError
from libs.generation import generate
from libs.kernels import Kernels
from libs.models import CausalLM
from libs.models.layers import KeyValueCache
from libs.models.paths.schedule import schedule
from libs.models.probe import twin
from libs.parallel import Mesh, optimize_blocks
from tests.tiny_families import FAMILIES, HYBRIDS, family_model
from tests.tiny_models import (
    assert_near,
    assert_same_loss_and_gradients,
    random_branches,
    reference_loss,
    tiny_config,
    tiny_model,
    with_weights_of,
)

DYNAMIC_ROPE = {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}
SHORT_LONGROPE = {"original_max_position_embeddings": 16, "max_position_embeddings": 64}


@pytest.fixture(scope="module")
def pairs():
    references = {"stock": tiny_model("bloom"), "mixers": family_model("qwen3_5", text_only=True)}
    references["forest"] = family_model("gemma2")
    return {path: (with_weights_of(reference), reference) for path, reference in references.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_popular_families_take_a_fast_path_with_transformers_gradient(family):
    reference = family_model(family, text_only=True)
    model = with_weights_of(reference)
    assert model.path == ("mixers" if family in HYBRIDS else "forest"), model.describe()
    assert_same_loss_and_gradients(model, reference, random_branches())


@pytest.mark.parametrize("path", ["forest", "mixers", "stock"])
def test_every_output_is_transformers_on_every_path(pairs, path):
    (model, reference), branches = pairs[path], random_branches(1)
    forest = Forest.of(branches)
    assert model.path == path
    logits, log_probs = model(forest, output="all_logits", temperature=2.0), []
    for branch, on_branch in zip(branches, forest.branch_mask(), strict=True):
        ids = torch.from_numpy(branch.ids)
        expected = reference(ids[None]).logits[0] / 2
        assert_near(logits[on_branch], expected)
        log_probs.append(-F.cross_entropy(expected[:-1], ids[1:], reduction="none")[branch.trained[1:]])
    assert_near(model(forest, output="log_probs", temperature=2.0), torch.cat(log_probs))
    assert_near(model(forest, output="logits", temperature=2.0), logits[forest.target_positions])
    hidden = model(forest, output="hidden")[forest.branch_mask()[2]]
    assert_near(hidden, reference.base_model(torch.from_numpy(branches[2].ids)[None])[0][0])


@pytest.mark.parametrize("path", ["mixers", "stock"])
def test_a_padding_row_gives_every_weight_a_zero_gradient(pairs, path):
    model, _ = pairs[path]
    model.zero_grad()
    loss = model(Forest.padding())
    loss.backward()
    assert loss == 0 and all(not parameter.grad.any() for parameter in model.parameters())
    assert model(Forest.padding(), output="logits").shape == (1, model.config.vocab_size)


@pytest.mark.parametrize("path", ["mixers", "stock"])
def test_recomputed_blocks_give_the_same_gradients(pairs, path):
    model, reference = copy.deepcopy(pairs[path])
    optimize_blocks(model.blocks, activation_checkpointing=True)
    assert_same_loss_and_gradients(model, reference, random_branches())


@pytest.mark.slow
@pytest.mark.parametrize("path", ["forest", "mixers", "stock"])
def test_compiled_blocks_give_the_same_gradients(pairs, path):
    model, reference = copy.deepcopy(pairs[path])
    torch.compiler.reset()
    for block in model.blocks:
        block.forward = torch.compile(block.forward, backend="aot_eager")
    for seed in (0, 1):
        assert_same_loss_and_gradients(model, reference, random_branches(seed))


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "bloom"])
def test_bf16_gives_nearly_the_loss_of_fp32_with_weights_of_either_type(family):
    reference = family_model(family, text_only=True) if family in FAMILIES else tiny_model(family)
    model = with_weights_of(reference, dtype=torch.bfloat16)
    branches = [
        Branch(np.append(np.arange(3, 60), b.ids), np.append([False] * 57, b.trained)) for b in random_branches()
    ]
    for dtype in (torch.float32, torch.bfloat16):  # FSDP2, ZeRO and LoRA compute with 16-bit weights.
        for parameter in model.parameters():
            parameter.grad, parameter.data = None, parameter.data.to(dtype)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(Forest.of(branches))
        loss.backward()
        assert_near(loss, reference_loss(reference, branches), tolerance=1e-2)
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("path", ["forest", "mixers", "stock"])
def test_greedy_generation_is_transformers_on_every_path(pairs, path):
    (model, reference), ids = pairs[path], list(range(10, 22))
    for token in generate(model, ids[:], Mesh.from_env("cpu"), max_new_tokens=5):
        assert token == reference(torch.tensor([ids])).logits[0, -1].argmax()
        ids.append(token)
    assert len(ids) == 17


@pytest.mark.parametrize("path", ["forest", "mixers", "stock"])
@torch.no_grad()
def test_a_call_with_a_cache_continues_the_earlier_calls_on_every_path(pairs, path):
    (model, reference), ids, cache = pairs[path], np.arange(10, 22), KeyValueCache()
    parts = [Forest.of([Branch(part, part < 0)]) for part in np.split(ids, [9, 10])]
    logits = torch.cat([model(part, "all_logits", cache) for part in parts])
    assert_near(logits, reference(torch.from_numpy(ids)[None]).logits[0])


def test_a_mixers_linear_layers_see_each_token_of_the_row_once(pairs):
    model, reference = pairs["mixers"]
    # Lengths so different that the mixer runs on them in several batches.
    random, prompt = np.random.default_rng(0), np.arange(3, 23)
    sequences = [np.append(prompt, random.integers(200, size=length)) for length in (3, 5, 150, 4)]
    branches, rows = [Branch(ids, ids >= 0) for ids in sequences], []
    for layer in (model.mixers[0].in_proj_qkv, model.mixers[0].out_proj):
        layer.forward = lambda x, layer=layer: rows.append(x.shape[:-1]) or F.linear(x, layer.weight)
    assert_same_loss_and_gradients(model, reference, branches)
    del model.mixers[0].in_proj_qkv.forward, model.mixers[0].out_proj.forward
    assert rows == [(len(Forest.of(branches)),)] * 2


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "nemotron_h"])
def test_on_a_cpu_a_mixer_runs_a_long_shared_prefix_once(family):
    reference = family_model(family, text_only=True)
    model, random = with_weights_of(reference), np.random.default_rng(0)
    # A prompt, a longer one inside it, a sequence that shares nothing, and an answer of one token.
    prompt = random.integers(200, size=220)
    starts = [prompt[:70], prompt[:70], prompt, prompt, prompt[:0]]
    sequences = [np.append(start, 201 + n + np.arange(1 + 3 * n)) for n, start in enumerate(starts)]
    branches = [Branch(ids, ids >= 0) for ids in sequences]
    calls = schedule(Forest.of(branches).segments, 64, continuing=True)
    assert [(call.tokens.shape, call.after) for call in calls[:2]] == [((1, 70), None), ((1, 150), 0)]
    assert all(mixer.continues for mixer in model.mixers)
    assert_same_loss_and_gradients(model, reference, branches)


@given(
    sequences=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), min_size=1, max_size=8),
    call_cost=st.integers(0, 4),
    continuing=st.booleans(),
)
def test_a_mixers_calls_give_every_token_exactly_its_own_past(sequences, call_cost, continuing):
    forest = Forest.of([Branch(ids, [True] * len(ids)) for ids in sequences])
    calls, pasts, found = schedule(forest.segments, call_cost, continuing), {None: []}, {}
    for index, call in enumerate(calls):
        for row in call.tokens.tolist():
            pasts[index] = pasts[call.after] + row
            for place, token in enumerate(row, start=len(pasts[call.after])):
                found.setdefault(token, pasts[index][: place + 1])
    ends = forest.subtree_end.tolist()
    assert found == {q: [k for k in range(q + 1) if q < ends[k]] for q in range(len(forest))}


def test_longrope_is_packed_up_to_the_length_at_which_it_switches():
    reference = family_model("phi3", **SHORT_LONGROPE)
    short, long = with_weights_of(reference, seq_len=16), with_weights_of(reference, seq_len=17)
    assert (short.path, long.path) == ("forest", "stock")
    assert "slower" in long.describe() and "--seq_len 16" in long.describe()
    assert_same_loss_and_gradients(short, reference, [Branch(b.ids[:16], b.trained[:16]) for b in random_branches()])
    # Branches on both sides of the switch share their first tokens, whose logits then differ between them.
    assert_same_loss_and_gradients(long, reference, random_branches())


def test_dynamic_rope_beyond_its_length_takes_the_stock_path():
    assert CausalLM(tiny_config(**DYNAMIC_ROPE), Kernels("torch")).path == "stock"


def test_a_twin_that_cannot_be_built_is_not_a_refusal(monkeypatch):
    monkeypatch.setattr(twin, "_MOST_PARAMETERS", 0)
    reference = tiny_model()
    model = with_weights_of(reference)
    assert model.path == "stock" and "could not run a small copy" in model.describe()
    assert_same_loss_and_gradients(model, reference, random_branches())
    with pytest.raises(UserError, match="not causal"):
        CausalLM(tiny_config("bert"), Kernels("torch"))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("bert", {}, "is not causal"),
        ("roc_bert", {"num_hidden_layers": 4}, "is not causal"),
        ("gemma3_text", {"head_dim": 8, "use_bidirectional_attention": True}, "is not causal"),
        ("t5", {}, "has an encoder and a decoder"),
        ("vit", {}, "not a causal language model"),
        ("gpt2", {"max_position_embeddings": 64}, "--seq_len 2048 is more positions .* at most 64"),
    ],
)
def test_a_model_that_no_path_can_train_is_refused_with_the_reason(family, changes, cause):
    with pytest.raises(UserError, match=cause):
        CausalLM(tiny_config(family, **changes), Kernels("torch"))


@pytest.mark.slow
def test_the_probe_allocates_little_for_a_model_of_671b_parameters():
    config = AutoConfig.for_model("deepseek_v3", num_hidden_layers=5)
    with torch.profiler.profile(profile_memory=True) as profile:
        model = CausalLM(config, Kernels("torch"))
    assert model.path == "forest"
    assert max(event.cpu_memory_usage for event in profile.events()) <= 2**26

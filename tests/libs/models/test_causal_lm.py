import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from libs.data.forest import Branch, Forest
from libs.generation import generate
from libs.kernels import Kernels
from libs.models import CausalLM, layers
from libs.parallel import Mesh, optimize_blocks
from tests.tiny_models import (
    FAMILIES,
    assert_near,
    assert_same_loss_and_gradients,
    load_patched,
    load_reference,
    random_branches,
    reference_loss,
    save_tiny_model,
    tiny_config,
)

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
ALL = {"RMSNorm", "SwiGLU", "Attention", "Block", "Head"}

# name: (model_type, config, the stand-ins that it must get)
ARCHITECTURES = {
    **{family: (family, {}, ALL) for family in FAMILIES},
    "llama3_rope": ("llama", {"rope_parameters": LLAMA3_ROPE}, ALL),
    "yarn": ("qwen3", {"rope_parameters": YARN}, ALL),
    "gelu_mlp": ("llama", {"hidden_act": "gelu"}, ALL - {"SwiGLU"}),
    "scaled_logits": (
        "granite",
        {"logits_scaling": 6.0, "residual_multiplier": 0.3, "embedding_multiplier": 4.0},
        ALL - {"Block"},
    ),
    "gemma_norm": ("gemma", {"head_dim": 8}, {"OffsetRMSNorm", "Attention", "Block", "Head"}),
    "clamped_qkv": ("olmo", {"clip_qkv": 8.0}, {"SwiGLU", "Head"}),
    "interleaved_rope": ("cohere", {}, {"SwiGLU", "InterleavedAttention", "Head"}),
    "head_bias": ("phi", {}, set()),
    "learned_positions": ("gpt2", {"n_inner": 48}, {"Head"}),
}


def build(config, **options):
    return CausalLM(config, Kernels("torch"), **options)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folders = {family: save_tiny_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}
    return {family: (load_patched(folder), load_reference(folder)) for family, folder in folders.items()}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_only_matching_modules_are_swapped_and_the_gradients_are_transformers(tmp_path, name):
    family, changes, expected = ARCHITECTURES[name]
    folder = save_tiny_model(tmp_path, family, **changes)
    model, reference = load_patched(folder).eval(), load_reference(folder)
    assert {type(m).__name__ for m in model.modules() if type(m).__module__ == layers.__name__} == expected
    buffers = dict(reference.named_buffers())
    assert buffers.keys() == dict(model.named_buffers()).keys()
    assert all(torch.equal(buffer, buffers[name]) for name, buffer in model.named_buffers())
    for share_prefixes in (True, False):
        assert_same_loss_and_gradients(model, reference, random_branches(), share_prefixes)


# Three token values make duplicates, and examples that are prefixes of others, common.
_branches = st.lists(
    st.lists(st.tuples(st.integers(5, 7), st.booleans()), min_size=1, max_size=14), min_size=1, max_size=6
)


@settings(max_examples=25)
@given(family=st.sampled_from(FAMILIES), drawn=_branches, cut=st.integers(1, 14))
def test_any_forest_trains_as_its_examples_do_alone(pairs, family, drawn, cut):
    drawn = [*drawn, drawn[0], drawn[-1][:cut], [(5, True), (6, True)]]
    branches = [Branch(*map(np.array, zip(*tokens, strict=True))) for tokens in drawn]
    assert_same_loss_and_gradients(*pairs[family], branches)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_example_has_the_logits_that_it_has_alone(pairs, family):
    model, reference = pairs[family]
    branches = random_branches(1)
    forest = Forest.of(branches)
    logits = model(forest, output="all_logits")
    for branch, on_branch in zip(branches, forest.branch_mask(), strict=True):
        assert_near(logits[on_branch], reference(torch.from_numpy(branch.ids)[None]).logits[0])
    assert_near(model(forest, output="logits"), logits[forest.target_positions])
    assert_near(reference.lm_head(model(forest, output="hidden")), logits)


def test_the_last_mlp_and_the_head_see_only_trained_positions(pairs):
    model, _ = pairs["llama"]
    forest, rows = Forest.of(random_branches()), []
    modules = (model.blocks[0].mlp, model.blocks[-1].mlp, model.lm_head)
    hooks = [module.register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[-2])) for module in modules]
    model(forest)
    for hook in hooks:
        hook.remove()
    assert rows == [len(forest), len(forest.target_ids), len(forest.target_ids)]


def test_a_padding_row_gives_every_weight_a_zero_gradient(pairs):
    model, _ = pairs["qwen3"]
    model.zero_grad()
    loss = model(Forest.padding())
    loss.backward()
    assert loss == 0 and all(not parameter.grad.any() for parameter in model.parameters())


def test_recomputed_blocks_give_the_same_gradients(tmp_path):
    model = load_patched(save_tiny_model(tmp_path, "mistral"))
    optimize_blocks(model.blocks, activation_checkpointing=True)
    assert_same_loss_and_gradients(model, load_reference(tmp_path), random_branches())


def test_attention_dropout_is_kept_and_is_off_in_evaluation(tmp_path):
    model = load_patched(save_tiny_model(tmp_path, attention_dropout=0.5))
    forest = Forest.of(random_branches())
    assert model.train()(forest) != model(forest)
    assert_near(model.eval()(forest), reference_loss(load_reference(tmp_path), random_branches()))


def test_building_allocates_no_weights_and_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    model = build(tiny_config(hidden_size=1024, num_attention_heads=32, vocab_size=10**6))
    assert all(parameter.is_meta for parameter in model.parameters())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(state, torch.get_rng_state())


def test_rope_is_right_at_position_8191_in_bf16(tmp_path):
    """Only distances matter to RoPE, so moving a sequence there must not change its logits."""
    folder = save_tiny_model(tmp_path, initializer_range=0.3, num_hidden_layers=1)
    ids = random_branches()[0].ids
    expected = load_reference(folder)(torch.from_numpy(ids)[None]).logits[0]
    forest = Forest.of([Branch(ids, ids >= 0)])
    forest.position_ids.add_(8192 - len(ids))
    with torch.autocast("cpu", torch.bfloat16):
        logits = load_patched(folder, dtype=torch.bfloat16, seq_len=8192)(forest, output="all_logits")
    assert_near(logits, expected, tolerance=0.03)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma_norm", "clamped_qkv"])
def test_greedy_generation_is_transformers(tmp_path, name):
    family, changes, _ = ARCHITECTURES[name]
    folder = save_tiny_model(tmp_path, family, **changes | {"initializer_range": 0.3, "eos_token_id": None})
    model, prompt, mesh = load_patched(folder), list(range(10, 22)), Mesh.from_env("cpu")
    expected = load_reference(folder).generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False)
    expected = expected[0, len(prompt) :].tolist()
    assert list(generate(model, prompt, mesh, max_new_tokens=10)) == expected
    assert list(generate(model, prompt, mesh, stop_ids=[expected[4]])) == expected[: expected.index(expected[4])]
    assert list(generate(model, prompt, mesh, max_new_tokens=10, temperature=5, top_p=1e-6)) == expected
    assert max(generate(model, prompt, mesh, max_new_tokens=20, temperature=100, vocab_size=9)) < 9

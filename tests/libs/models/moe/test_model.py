import functools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from libs.data import Batch, Branch, Forest
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import ExpertConfig, MoeLM, Pretrained, balance_loss, score_experts
from libs.parallel import Mesh, optimize_blocks
from libs.parallel.mesh import Axis
from tests.tiny_families import family_config
from tests.tiny_models import assert_near, load_reference, random_branches, reference_loss, tiny_config
from tests.tiny_moe import (
    EXPERTS,
    MOE_FAMILIES,
    TOP_K,
    YARN,
    counterpart,
    load_moe,
    reference_balance,
    routing_of,
    save_tiny_moe,
)

SOME = {"experts": {1: [5, 0], 2: [3]}}
BRANCHES = random_branches()
FOREST = Forest.of(BRANCHES)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = save_tiny_moe(tmp_path_factory.mktemp(family), family)
        # transformers starts DeepSeek-V3's routing bias at zero, which would hide its not being loaded.
        tensors = load_file(folder / "model.safetensors")
        biases = {name: torch.linspace(-0.2, 0.2, EXPERTS) for name in tensors if "e_score_correction_bias" in name}
        save_file(tensors | biases, folder / "model.safetensors", metadata={"format": "pt"})
        return folder

    return save


def assert_gradients_match(model, reference, tolerance=1e-5):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert trained
    for name, parameter in trained.items():
        theirs, part = counterpart(reference, name)
        assert_near(parameter.grad.cpu(), theirs.grad[part], tolerance, name)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_logits_and_selected_gradients_equal_stock_transformers(family, saved):
    model, reference = load_moe(saved(family), SOME), load_reference(saved(family))
    logits = model(FOREST, output="all_logits")
    for branch, on_branch in zip(BRANCHES, FOREST.branch_mask(), strict=True):
        assert_near(logits[on_branch], reference(torch.tensor(branch.ids)[None]).logits[0])
    loss, expected = model(FOREST), reference_loss(reference, BRANCHES)
    assert_near(loss, expected)
    loss.backward(), expected.backward()
    assert_gradients_match(model, reference)
    assert sum(parameter.grad is not None for parameter in model.parameters()) == 3 * 3


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_with_everything_else_training_the_balance_loss_and_all_gradients_equal_the_formulas(family, saved):
    shared = family.startswith("deepseek")
    model = load_moe(saved(family), SOME | {"non_expert_modules": True, "shared_experts": shared})
    reference = load_reference(saved(family))
    branches = [branch._replace(parts=1 + index % 2) for index, branch in enumerate(BRANCHES)]
    forest = Forest.of(branches)
    with model.recording() as routes:
        loss = model(forest)
    balance, expected = balance_loss(routes, forest), reference_balance(reference, branches)
    assert_near(balance, expected)
    (loss + 10 * balance).backward(), (reference_loss(reference, branches) + 10 * expected).backward()
    assert_gradients_match(model, reference)
    assert all(("frozen" in name) != parameter.requires_grad for name, parameter in model.named_parameters())


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "granitemoe"])
def test_scores_equal_their_formulas_with_a_shared_token_counted_for_each_example(family, saved):
    reference, tokens = load_reference(saved(family)), sum(len(branch.ids) for branch in BRANCHES)
    rows = [Forest.of(BRANCHES[:4]), Forest.padding(), Forest.of(BRANCHES[4:])]
    batch = Batch([{"forest": forest} for forest in rows], 0, len(BRANCHES), tokens)
    scores = score_experts(load_moe(saved(family)), batch, Mesh(torch.device("cpu")))
    with torch.no_grad():
        routes = [routing_of(reference, branch.ids) for branch in BRANCHES]
    assert scores.token_scores.keys() == scores.gate_scores.keys() == routes[0].keys()
    for layer in routes[0]:
        weights, chosen = (torch.cat([route[layer][index] for route in routes]) for index in (1, 2))
        for expert in range(EXPERTS):
            assert scores.token_scores[layer][expert] == round(int((chosen == expert).sum()) / (tokens * TOP_K), 4)
            gate = weights[chosen == expert].sum().item() / tokens
            assert scores.gate_scores[layer][expert] == pytest.approx(gate, abs=5.1e-5)


def test_shared_experts_and_non_expert_modules_train_apart(saved):
    def trained(**switch):
        model = load_moe(saved("deepseek_v2"), {"experts": {}, **switch})
        return {name for name, parameter in model.named_parameters() if parameter.requires_grad}

    names = {name for name, _ in load_reference(saved("deepseek_v2")).named_parameters()}
    assert trained(shared_experts=True) == {name for name in names if ".shared_experts." in name}
    assert trained(non_expert_modules=True) == {name for name in names if "experts." not in name}


def test_backward_stops_at_the_lowest_trained_layer(saved):
    model, needed = load_moe(saved("mixtral"), {"experts": {2: [1]}}), []
    for block in model.blocks:
        block.register_forward_hook(lambda module, inputs, output: needed.append(output.requires_grad))
    model(FOREST)
    assert needed == [False, False, True]


def test_the_last_experts_run_on_trained_tokens_only_and_count_a_branch_point_once(saved):
    model, reference = load_moe(saved("granitemoe"), SOME), load_reference(saved("granitemoe"))
    branches = [Branch(np.array([1, 2, 3, 4, last, 8]), np.arange(6) >= 4) for last in (5, 6, 7)]
    with mock.patch.object(model.kernels, "expert_mlp", wraps=model.kernels.expert_mlp) as kernel:
        model(Forest.of(branches)).backward()
    assert [len(call.args[0]) for call in kernel.call_args_list] == [10, 10, 6]
    reference_loss(reference, branches).backward()
    assert_gradients_match(model, reference)


def test_two_rows_can_be_recomputed_in_one_backward(saved):
    model, reference = load_moe(saved("mixtral"), SOME), load_reference(saved("mixtral"))
    optimize_blocks(model.blocks, activation_checkpointing=True)
    (model(Forest.of(BRANCHES[:2])) + model(Forest.of(BRANCHES[2:]))).backward()
    reference_loss(reference, BRANCHES).backward()
    assert_gradients_match(model, reference)


def test_selecting_after_loading_keeps_frozen_weights_narrow_and_reads_trained_ones_unrounded(saved):
    base, reference = Pretrained(saved("deepseek_v2")), load_reference(saved("deepseek_v2"))
    model = load_moe(base.folder, dtype=torch.bfloat16)
    model.select(ExpertConfig(**SOME, shared_experts=True))
    model.load(base, torch.device("cpu"))
    assert sum(p.numel() for p in model.parameters()) == sum(p.numel() for p in reference.parameters())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or name.endswith(".gate.weight"):
            theirs, part = counterpart(reference, name)
            assert torch.equal(parameter, theirs[part]), name
        else:
            assert parameter.dtype == torch.bfloat16, name
    with torch.autocast("cpu", torch.bfloat16), model.recording() as routes:
        loss = model(FOREST)
    assert routes[1].logits.dtype == torch.float32
    assert_near(loss, reference_loss(reference, BRANCHES), 1e-2)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_recomputing_blocks_changes_no_gradient(compile, saved):
    model = load_moe(saved("mixtral"), SOME | {"non_expert_modules": True})
    reference = load_reference(saved("mixtral"))
    optimize_blocks(model.blocks, activation_checkpointing=True, compile=compile)
    with model.recording() as routes:
        loss = model(FOREST)
    (loss + balance_loss(routes, FOREST)).backward()
    (reference_loss(reference, BRANCHES) + reference_balance(reference, BRANCHES)).backward()
    assert_gradients_match(model, reference)


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "olmoe"])
def test_rope_is_right_at_position_8191_in_bf16(family, tmp_path):
    """Only distances matter to RoPE. The first attention is compared, as rounding may change the routing after it."""
    folder, outputs = save_tiny_moe(tmp_path, family, initializer_range=0.3), []
    reference, model = load_reference(folder), load_moe(folder, dtype=torch.bfloat16)
    for each in (reference, model):
        each.model.layers[0].self_attn.register_forward_hook(lambda _, __, out: outputs.append(out[0]))
    forest = Forest.of(BRANCHES[:1])
    reference(forest.input_ids[None])
    forest.position_ids.add_(8192 - len(forest))
    with torch.autocast("cpu", torch.bfloat16):
        model(forest)
    assert_near(outputs[1], outputs[0], tolerance=0.03)


def test_experts_stored_as_transformers_holds_them_load_too(saved, tmp_path):
    reference = load_reference(saved("qwen3_moe"))
    reference.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in Pretrained(tmp_path).shapes)
    assert_near(load_moe(tmp_path, SOME)(FOREST), reference_loss(reference, BRANCHES))


def test_deepseek_v2_normalizes_its_weights_when_its_config_says_so(tmp_path):
    folder = save_tiny_moe(tmp_path, norm_topk_prob=True, routed_scaling_factor=3.0)
    reference = load_reference(folder)
    for layer in reference.model.layers[1:]:
        layer.mlp.gate.register_forward_hook(lambda _, __, out: (out[0], out[1] / out[1].sum(1, keepdim=True), out[2]))
    assert_near(load_moe(folder)(FOREST), reference_loss(reference, BRANCHES))


def test_deepseek_yarn_uses_mscale_without_mscale_all_dim():
    sizes = MOE_FAMILIES["deepseek_v2"] | {"rope_parameters": YARN | {"mscale": 0.7}, "num_experts_per_tok": TOP_K}
    model = MoeLM(tiny_config("deepseek_v2", **sizes), Kernels("torch"))
    assert model.model.rotary_emb.attention_scaling == pytest.approx(0.1 * 0.7 * math.log(4) + 1)


@pytest.mark.parametrize(
    ("family", "selection", "message"),
    [
        ("deepseek_v2", {"experts": {0: [1]}}, "names layer 0, but the model has experts in layers 1, 2 only"),
        ("mixtral", {"experts": {3: [1]}}, "names layer 3, but the model has experts in layers 0 to 2 only"),
        ("mixtral", {"experts": {1: [8]}}, "expert 8 of layer 1, which has experts 0 to 7"),
        ("mixtral", {"experts": {1: [2, 2]}}, "twice"),
        ("mixtral", {"experts": {1: []}}, "selects nothing"),
        ("mixtral", SOME | {"shared_experts": True}, "the model has none"),
    ],
)
def test_a_selection_that_does_not_fit_is_refused(family, selection, message, saved):
    with pytest.raises(UserError, match=message):
        load_moe(saved(family), selection)


def test_a_dense_model_is_refused():
    with pytest.raises(UserError, match="llama model is dense"):
        MoeLM(tiny_config("llama"), Kernels("torch"))


def test_experts_without_a_gate_are_refused():
    with pytest.raises(UserError, match="not gated MLPs"):
        MoeLM(family_config("nemotron_h"), Kernels("torch"))


def test_an_ep_size_that_does_not_divide_the_experts_is_refused(saved):
    with pytest.raises(UserError, match="--ep_size 3 does not divide the 8 experts"):
        load_moe(saved("mixtral"), ep=Axis((0, 1, 2), 0, None))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek_v2", "granitemoe"])
def test_on_a_gpu_loss_and_gradients_equal_stock_transformers(family, tmp_path):
    heads = {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32} if family == "deepseek_v2" else {}
    folder = save_tiny_moe(tmp_path, family, hidden_size=64, **heads)
    model, reference = load_moe(folder, SOME, "cuda", "triton"), load_reference(folder)
    loss, expected = model(FOREST.to("cuda")), reference_loss(reference, BRANCHES)
    assert_near(loss.cpu(), expected)
    loss.backward(), expected.backward()
    assert_gradients_match(model, reference, 1e-4)

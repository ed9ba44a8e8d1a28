"""Mixtures of experts in `CausalLM`, whole and with LoRA, against transformers and peft one example at a time."""

import copy
import dataclasses
import functools
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from libs.data import Forest
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import Adapter, CausalLM, Pretrained, balance_loss, export_trained
from libs.models.lora import Lora, add_lora
from libs.models.moe.grouped import layout_of
from libs.models.probe.findings import Findings
from libs.parallel import allocate, optimize_blocks
from tests.tiny_families import family_config, family_model, load_family, save_family
from tests.tiny_models import (
    assert_near,
    load_patched,
    random_branches,
    reference_loss,
    tiny_config,
    tiny_model,
    with_weights_of,
)
from tests.tiny_moe import reference_balance

BRANCHES = [branch._replace(parts=1 + index % 2) for index, branch in enumerate(random_branches(count=4, length=12))]
FOREST = Forest.of(BRANCHES)
LORA = Lora(2, 6.0, targets=("all-linear", "experts"))
FUSED = ["deepseek_v3", "qwen3_5_moe", "qwen3_next", "glm4_moe", "granitemoehybrid"]
GROUPED = ["gpt_oss", "llama4", "nemotron_h", "gemma4"]
# Gemma 4's larger models have experts, with GELU, behind a router that returns probabilities.
CHANGES = {"gemma4": {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 16}}
CHANGES["gemma4"]["initializer_range"] = (
    0.05  # Its attention scores are not scaled, so larger weights magnify rounding.
)


def families(*fast):
    return [name if name in fast else pytest.param(name, marks=pytest.mark.slow) for name in FUSED + GROUPED]


def assert_same_objective(model, reference, branches=BRANCHES):
    """The loss, the balance loss, and the gradient of their sum."""
    forest = Forest.of(branches).to(model.kernels.device)
    with model.recording() as routes:
        loss = model(forest)
    terms = torch.stack([loss, balance_loss(routes, forest)]).cpu()
    expected = torch.stack([reference_loss(reference, branches), reference_balance(reference, branches)])
    torch.testing.assert_close(terms, expected, rtol=1e-5, atol=0)
    (terms[0] + 10 * terms[1]).backward(), (expected[0] + 10 * expected[1]).backward()
    ours, theirs = ([p for p in each.named_parameters() if p[1].requires_grad] for each in (model, reference))
    gradients = {name: parameter.grad for name, parameter in theirs}
    assert gradients.keys() == dict(ours).keys()
    floor = 1e-2 * torch.nn.utils.get_total_norm(gradients.values())  # Some gradients are mostly rounding error.
    for name, parameter in ours:
        assert (parameter.grad.cpu() - gradients[name]).norm() <= 1e-5 * max(gradients[name].norm(), floor), name


@pytest.mark.parametrize("family", families("deepseek_v3", "gpt_oss", "llama4"))
def test_the_experts_take_a_grouped_path_with_the_plain_loops_losses_and_gradients(family):
    reference = family_model(family, text_only=True, **CHANGES.get(family, {}))
    model = with_weights_of(reference)
    assert model.describe().endswith("run in the fused kernel" if family in FUSED else "run in grouped matmuls")
    assert_same_objective(model, reference)


@pytest.mark.parametrize("family", families("deepseek_v3", "gpt_oss"))
def test_lora_on_the_experts_has_pefts_gradients_and_its_adapter_loads_and_merges(family, tmp_path):
    base = Pretrained(save_family(tmp_path / "base", family, **CHANGES.get(family, {})))
    model = load_patched(base.folder, LORA).eval()
    weights = {name: p.data.normal_(0, 0.05) for name, p in model.named_parameters() if p.requires_grad}
    assert sum(".experts." in name for name in weights) == 4 * len(model.mixture.layers)
    export_trained(model, base, weights.items(), tmp_path / "adapter")
    export_trained(model, base, weights.items(), tmp_path / "merged", merge=True)

    loaded = PeftModel.from_pretrained(load_family(base.folder), tmp_path / "adapter", is_trainable=True).eval()
    loss, expected = model(FOREST), reference_loss(loaded, BRANCHES)
    assert_near(loss, expected)
    loss.backward(), expected.backward()
    for name in weights:
        theirs = loaded.base_model.model.get_parameter(base.names.whole(name))
        assert_near(model.get_parameter(name).grad, theirs.grad, 1e-5 if ".experts." in name else 1e-4, name)
    assert_near(loss, reference_loss(load_family(tmp_path / "merged"), BRANCHES))

    adapter = Adapter(tmp_path / "adapter")
    again = CausalLM(base.config, Kernels("torch"))
    add_lora(again, dataclasses.replace(adapter.lora, targets=tuple(map(base.text_name, adapter.lora.targets))))
    torch.testing.assert_close(adapter.weights(again, base), weights, rtol=0, atol=0)


@pytest.fixture(scope="module")
def mixtral():
    return tiny_model("mixtral", num_local_experts=4)


def test_the_stock_path_gives_the_same_balance_loss(mixtral):
    findings = Findings(attention="eager", obstacle="the test says so")
    with mock.patch("libs.models.causal_lm.probe", return_value=findings):
        model = with_weights_of(mixtral)
    one_token = BRANCHES[0]._replace(ids=BRANCHES[0].ids[1:2], trained=[False])
    assert_same_objective(model, copy.deepcopy(mixtral), [one_token, *BRANCHES])
    with model.recording() as routes:
        model(Forest.padding())
    assert balance_loss(routes, Forest.padding()) == 0


@pytest.mark.slow
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_recomputed_and_compiled_blocks_change_no_gradient(family, compile):
    reference = family_model(family, num_hidden_layers=2)
    model = with_weights_of(reference)
    with mock.patch("torch.compile", functools.partial(torch.compile, backend="aot_eager")):
        optimize_blocks(model.blocks, activation_checkpointing=True, compile=compile)
    assert_same_objective(model, reference)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "llama4"])
def test_bfloat16_and_triton_give_the_experts_of_float32(family, lora):
    """One layer's experts with a given routing, because rounding may change a router's choice."""
    model = CausalLM(family_config(family, text_only=True), Kernels("torch"))
    if lora:
        add_lora(model, lora)
    allocate(model, torch.device("cpu"))
    experts = model.get_submodule(next(iter(model.mixture.layers.values())).experts)
    torch.manual_seed(0)
    for parameter in experts.parameters():
        parameter.data.normal_(0, 0.03)
    hidden, routing = torch.randn(9, 32, requires_grad=True), torch.rand(9, 2, requires_grad=True)
    ids, leaves = (
        torch.rand(9, 4).topk(2).indices,
        [hidden, routing, *(p for p in experts.parameters() if p.requires_grad)],
    )

    def results(autocast=False):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            out = experts(hidden, ids, routing)
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    expected, narrow = results(), results(autocast=True)
    (experts.get_base_layer() if lora else experts).kernels = Kernels("triton", "cpu")
    for wanted, in_bfloat16, with_triton in zip(expected, narrow, results(), strict=True):
        assert_near(in_bfloat16, wanted, 3e-2)
        assert_near(with_triton, wanted)


def test_a_pass_without_gradients_is_left_out_of_the_balance_loss(mixtral):
    model = with_weights_of(mixtral)
    with model.recording() as routes:
        with torch.no_grad():
            model(Forest.of(BRANCHES[:1]))
        model(FOREST)
    assert_near(balance_loss(routes, FOREST), reference_balance(mixtral, BRANCHES))


def test_experts_that_compute_something_else_keep_their_own_code(mixtral):
    experts = copy.deepcopy(mixtral.model.layers[0].mlp.experts)
    assert layout_of(experts).fused
    experts.register_forward_hook(lambda module, inputs, output: output.clamp(max=100))
    assert layout_of(experts) is None


def test_a_token_pays_only_for_the_experts_that_it_visits(mixtral):
    sizes = {name: p.numel() for name, p in mixtral.named_parameters() if p.ndim > 1 and "embed" not in name}
    visited = sum(size * (2 / 4 if ".experts." in name else 1) for name, size in sizes.items())
    assert with_weights_of(mixtral).flops_per_token() == 6 * visited


def test_an_adapter_that_peft_made_for_one_stack_opens(mixtral, tmp_path):
    mixtral.save_pretrained(tmp_path / "base")
    config = LoraConfig(r=2, target_modules=[], target_parameters=["down_proj"], init_lora_weights=False)
    reference = get_peft_model(copy.deepcopy(mixtral), config)
    reference.save_pretrained(tmp_path / "adapter")
    adapter = Adapter(tmp_path / "adapter")
    model = load_patched(tmp_path / "base", adapter.lora)
    model.load_state_dict(adapter.weights(model), strict=False)
    assert_near(model(FOREST), reference_loss(reference, BRANCHES))


def test_all_linear_leaves_the_routed_experts_alone():
    model = with_weights_of(family_model("deepseek_v3"))
    add_lora(model, Lora(2, 4.0))
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert any(".shared_experts." in name for name in trained) and not any(".experts." in name for name in trained)


def test_lora_that_cannot_be_put_on_experts_is_refused(mixtral):
    with pytest.raises(UserError, match="--lora_dropout cannot be used"):
        add_lora(with_weights_of(mixtral), dataclasses.replace(LORA, dropout=0.1))
    with pytest.raises(UserError, match="this model has no experts"):
        add_lora(CausalLM(tiny_config(), Kernels("torch")), LORA)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_on_a_gpu_the_losses_and_gradients_are_the_plain_loops(family, tmp_path):
    folder = save_family(tmp_path, family)
    assert_same_objective(load_patched(folder, device="cuda", kernels="triton").eval(), load_family(folder))

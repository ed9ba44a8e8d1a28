"""The fused LoRA layers against peft's own forward, and what they keep for backward."""

import copy

import pytest
import torch

from libs.data import Forest
from libs.generation.layers import Linear, _PackedLinear
from libs.kernels import Kernels
from libs.models import CausalLM
from libs.models.lora import Lora, adapted_layers, add_lora
from libs.models.projections import recomputable
from libs.parallel import allocate, initialize
from tests.tiny_models import assert_near, random_branches, tiny_config

FOREST = Forest.of(random_branches())


def adapted(family="llama", dtype=torch.float32, **options):
    model = CausalLM(tiny_config(family), Kernels("torch"), dtype=dtype)
    add_lora(model, Lora(3, 5, **options))
    allocate(model, torch.device("cpu"))
    initialize(model, 0, lambda name: 0.2)
    return model


def with_pefts_forward(model):
    model = copy.deepcopy(model)
    for layer in adapted_layers(model).values():
        del layer.forward
        layer.register_forward_hook(lambda *_: None)  # A layer with a hook is called by itself.
    return model


def loss_and_gradient(model):
    torch.manual_seed(0)
    with torch.autocast("cpu", model.dtype, enabled=model.dtype != torch.float32):
        loss = model(FOREST)
    gradients = torch.autograd.grad(loss, [parameter for parameter in model.parameters() if parameter.requires_grad])
    return loss, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize(
    ("family", "options", "tolerance"),
    [
        ("qwen2", {}, 1e-5),
        ("llama", {"targets": ("q_proj", "v_proj", "up_proj"), "rslora": True}, 1e-5),
        ("llama", {"dropout": 0.3}, 1e-5),
        ("llama", {"targets": ("embed_tokens", "lm_head")}, 1e-5),
        ("llama", {"dtype": torch.bfloat16}, 5e-2),
    ],
)
def test_the_loss_and_the_gradient_are_pefts(family, options, tolerance):
    model = adapted(family, **options)
    for ours, pefts in zip(loss_and_gradient(model), loss_and_gradient(with_pefts_forward(model)), strict=True):
        assert_near(ours, pefts, tolerance)


def layer_and_input(case):
    """A bf16 layer with an adapter, and its arguments."""
    torch.manual_seed(0)
    target = {"embedding": "embed_tokens", "head": "lm_head", "experts": "experts"}.get(case, "up_proj")
    family = "mixtral" if case == "experts" else "llama"
    model = adapted(family, torch.bfloat16, targets=(target,), dropout=0.1 * (case == "dropout"))
    layer, x = next(iter(adapted_layers(model).values())), torch.randn(2048, model.config.hidden_size).bfloat16()
    if case == "embedding":
        return layer, (torch.arange(model.config.vocab_size),)
    if case == "experts":
        return layer, (x, torch.rand(len(x), layer.num_experts).topk(2).indices, torch.rand(len(x), 2))
    if case == "zero3":
        layer.lora_A["default"].weight.ds_id = 0
    if case.startswith("sampling"):
        a, b = (factor["default"].weight for factor in (layer.lora_A, layer.lora_B))
        plain = Linear(layer.base_layer.weight, None, a.detach(), b.detach())
        layer.forward = plain.forward
    if case.endswith("packed"):
        if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
            pytest.skip("This CPU cannot pack bf16 weights.")
        layer.forward = _PackedLinear(plain).forward
    if case == "compiled":
        layer.compile(backend="aot_eager", fullgraph=True)
    return layer, (x,)


@pytest.mark.parametrize(
    "case", ["fused", "dropout", "zero3", "compiled", "embedding", "head", "experts", "sampling", "sampling packed"]
)
def test_a_small_adapter_is_not_rounded_away_in_bfloat16(case):
    layer, inputs = layer_and_input(case)
    factors = {p: p.detach().clone() for name, p in layer.named_parameters() if "_B." in name}

    def output(size):
        torch.manual_seed(0)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            for parameter, value in factors.items():
                parameter.copy_(value * size)
            return layer(*inputs).float().flatten()

    # An adapter that is a hundred times smaller must have a hundredth of the effect, on average.
    start = output(0)
    large, small = output(0.03) - start, output(0.0003) - start
    assert small @ large / (large @ large) == pytest.approx(0.01, rel=0.2)
    if case in ("zero3", "compiled", "embedding"):
        assert torch.equal(start, layer.base_layer(*inputs).float().flatten())


def test_a_disabled_adapter_adds_nothing():
    layer, x = adapted().blocks[0].mlp.up_proj, torch.randn(5, tiny_config().hidden_size)
    layer.enable_adapters(False)
    assert torch.equal(layer(x), layer.base_layer(x))


def test_an_input_that_was_changed_in_place_is_not_recomputed():
    layer, source = adapted().blocks[0].mlp.up_proj, torch.randn(5, tiny_config().hidden_size, requires_grad=True)
    changed, a = recomputable(-source, torch.neg, source).mul_(3), layer.lora_A["default"].weight
    assert_near(*(torch.autograd.grad(layer(x).sum(), a)[0] for x in (changed, -3 * source)))


def test_adapters_keep_no_more_than_a_frozen_block_and_their_ranks():
    def kept_bytes(model):
        sizes = {}

        def note(tensor):
            if len(FOREST) in tensor.shape[:2]:
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        model.body.embed_tokens.requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            hidden = model(FOREST, output="hidden")
        assert hidden.requires_grad
        return sum(sizes.values())

    model, frozen = adapted(), CausalLM(tiny_config(), Kernels("torch")).requires_grad_(False)
    allocate(frozen, torch.device("cpu"))
    initialize(frozen, 0, lambda name: 0.2)
    ranks = 3 * len(adapted_layers(model))
    # On a CPU, attention over short examples does not keep its output, as flash attention does. o_proj keeps that.
    attended = sum(block.self_attn.o_proj.in_features for block in model.blocks)
    assert kept_bytes(model) - kept_bytes(frozen) == 4 * len(FOREST) * (ranks + attended)

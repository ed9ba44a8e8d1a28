"""Layers that share a matmul, as on a GPU, against one layer at a time. On a CPU, Triton's interpreter runs."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from libs.data import Forest
from libs.kernels import Kernels, joined
from libs.kernels.joined import across_passes, as_joined
from libs.models import CausalLM
from libs.models.lora import Lora, adapted_layers, add_lora
from libs.models.projections import project
from libs.parallel import Mesh, allocate, data_parallel, initialize, optimize_blocks
from tests.launch import on_ranks
from tests.libs.kernels.cases import randn
from tests.tiny_models import assert_near, random_branches, reference_loss, tiny_config, tiny_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PASSES = [random_branches(seed, count=4, length=5) for seed in range(2)]


def in_float16(device="cpu"):
    """It has the precision to show a wrong gradient, which bf16's rounding could hide."""
    return torch.autocast(device, torch.float16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "recomputed"), [("llama", False), ("qwen2", True), ("qwen3", False)])
def test_two_passes_give_the_plain_loops_loss_and_gradients(family, recomputed, device):
    reference = tiny_model(family, num_hidden_layers=1)
    model = CausalLM(reference.config, Kernels("triton", device), dtype=torch.float16)
    allocate(model, torch.device(device))
    model.load_state_dict(reference.state_dict())
    optimize_blocks(model.blocks, activation_checkpointing=recomputed)
    with across_passes():
        for branches in PASSES:
            with in_float16(device):
                loss = model(Forest.of(branches).to(device))
            (expected := reference_loss(reference, branches)).backward()
            loss.backward()
            assert_near(loss.cpu(), expected, 1e-3)
    for name, parameter in reference.named_parameters():
        assert_near(model.get_parameter(name).grad.cpu(), parameter.grad, 1e-2, name)
    mlp = model.blocks[0].mlp
    assert as_joined([mlp.gate_proj.weight.grad, mlp.up_proj.weight.grad], 0) is not None


def with_lora(choice, device="cpu", family="qwen2", dtype=torch.float32, **options):
    model = CausalLM(tiny_config(family, num_hidden_layers=1), Kernels(choice, device), dtype=dtype)
    add_lora(model, Lora(3, 5, **options))
    allocate(model, torch.device(device))
    initialize(model, 0, lambda name: 0.2)
    model.settle()
    model.body.embed_tokens.requires_grad_()  # So that q, k and v have a gradient to pass on.
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("targets", [("all-linear",), ("q_proj", "v_proj")])
def test_two_passes_with_joined_adapters_give_pefts_gradients(targets, device):
    ours, pefts = (with_lora(choice, device, targets=targets) for choice in ("triton", "torch"))
    for layer in adapted_layers(pefts).values():
        del layer.forward
        layer.register_forward_hook(lambda *_: None)  # A layer with a hook is called by itself.
    layers = [layer for layer in ours.blocks[0].self_attn.children() if hasattr(layer, "lora_A")][:2]
    assert as_joined([layer.base_layer.weight for layer in layers], 0) is not None
    with across_passes():
        for branches in PASSES:
            losses = [model(Forest.of(branches).to(device)) for model in (ours, pefts)]
            assert_near(*losses)
            torch.autograd.backward(losses)
    for name, parameter in pefts.named_parameters():
        if parameter.requires_grad:
            assert_near(ours.get_parameter(name).grad, parameter.grad, 1e-4, name)


@pytest.mark.parametrize("device", DEVICES)
def test_joined_adapters_each_drop_inputs_of_their_own(device):
    model = with_lora("triton", device, dropout=0.25)
    attention, x = model.blocks[0].self_attn, randn(1, 64, 32, device=device).requires_grad_()
    layers, dropout, masks = (attention.q_proj, attention.k_proj, attention.v_proj), torch.native_dropout, []
    with mock.patch("torch.native_dropout", lambda *args: masks.append(dropout(*args)) or masks[-1]):
        ours = torch.cat(project(model.kernels, x, *layers), -1)
    [(_, masks)] = masks
    assert masks.float().mean().item() == pytest.approx(0.75, abs=0.03) and not torch.equal(masks[0], masks[1])
    changes = (
        each.lora_B.default(each.lora_A.default(x * mask / 0.75)) for each, mask in zip(layers, masks, strict=True)
    )
    plain = torch.cat([each.base_layer(x) + 5 / 3 * change for each, change in zip(layers, changes, strict=True)], -1)
    assert_near(ours, plain)
    inputs = [x, *(p for layer in layers for p in layer.parameters() if p.requires_grad)]
    for pair in zip(*(torch.autograd.grad(y.square().sum(), inputs) for y in (ours, plain)), strict=True):
        assert_near(*pair)


def test_a_small_joined_adapter_is_not_rounded_away_in_bfloat16():
    model = with_lora("triton", dtype=torch.bfloat16)
    mlp, x = model.blocks[0].mlp, randn(2048, 32).bfloat16()

    def output(size):
        for layer in (mlp.gate_proj, mlp.up_proj):
            layer.scaling["default"] = size
        with torch.autocast("cpu", torch.bfloat16):
            return as_joined(project(model.kernels, x, mlp.gate_proj, mlp.up_proj), 1).float().flatten()

    large, small = output(0.05) - output(0), output(0.0005) - output(0)
    assert small @ large / (large @ large) == pytest.approx(0.01, rel=0.2)


class Pair(nn.Module):
    def __init__(self, choice):
        super().__init__()
        self.first, self.second, self.choice = nn.Linear(8, 6, bias=False), nn.Linear(8, 4, bias=False), choice
        initialize(self, 0, lambda name: 0.5)

    def forward(self, x):
        with in_float16():
            outputs = project(Kernels(self.choice), x, self.first, self.second)
        return sum(y.float().square().sum() for y in outputs)


def hooked(pair, x):
    pair.first.weight.register_hook(lambda gradient: 2 * gradient)
    pair(x).backward()


SECOND_PASSES = {
    "backward": lambda pair, x: pair(x).backward(),
    "used twice": lambda pair, x: (pair(x) + pair(2 * x) + pair.first.weight.square().sum()).backward(),
    "grad of the weights": lambda pair, x: torch.autograd.grad(pair(x), list(pair.parameters())),
    "grad of the input": lambda pair, x: torch.autograd.grad(pair(x), x),
    "only one weight": lambda pair, x: pair(x).backward(inputs=[pair.second.weight]),
    "a hook": hooked,
}


@pytest.mark.parametrize("name", SECOND_PASSES)
def test_a_matmul_adds_to_earlier_gradients_only_where_autograd_would(name):
    results = []
    for choice in ("triton", "torch"):
        pair = Pair(choice)
        with across_passes(), mock.patch.object(joined, "matmul_into", wraps=joined.matmul_into) as matmul:
            pair(randn(5, 8)).backward()
            returned = SECOND_PASSES[name](pair, randn(5, 8, seed=1).requires_grad_()) or ()
        results.append([*returned, *(parameter.grad for parameter in pair.parameters())])
        adds = sum(call.kwargs["accumulate"] for call in matmul.call_args_list)
        assert adds == (choice == "triton" and name in ("backward", "used twice"))
    for pair in zip(*results, strict=True):
        assert_near(*pair, 2e-3)


def test_ddp_sums_gradients_that_were_added_in_place():
    def gradients():
        mesh, pair = Mesh.from_env("cpu"), Pair("triton")
        parallel = data_parallel(pair, [], mesh)
        for _ in range(2):
            pair.zero_grad()
            with across_passes():
                passes = [randn(5, 8, seed=3 * mesh.rank + index) for index in range(3)]
                parallel.forward_backward(passes, lambda model, x: model(x), lambda loss: 2 * loss)
        return [parameter.grad for parameter in pair.parameters()]

    plain = Pair("torch")
    sum(plain(randn(5, 8, seed=seed)) for seed in range(6)).backward()
    for of_rank in on_ranks(2, gradients):
        for gradient, parameter in zip(of_rank, plain.parameters(), strict=True):
            assert_near(gradient, parameter.grad, 2e-3)


def test_activation_checkpointing_does_not_repeat_the_last_matmul():
    layer, x = nn.Linear(8, 8), randn(5, 8).requires_grad_()
    with in_float16():
        [y] = checkpoint(project, Kernels("triton"), x, layer, use_reentrant=False)
    with mock.patch("torch.addmm", wraps=torch.addmm) as forward:
        y.sum().backward()
    assert not forward.called and layer.weight.grad.any()

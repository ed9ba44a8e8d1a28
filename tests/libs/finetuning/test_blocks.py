"""--activation_offload: tiles and host copies leave the gradient as it is, and free what they should."""

import importlib.util
import json
import weakref

import numpy as np
import pytest
import torch

from libs.data import Branch, Forest
from libs.errors import UserError
from libs.finetuning import FinetuneSettings, build_engine, prepare_blocks
from libs.kernels import Kernels
from libs.models import CausalLM, ExpertConfig, MoeLM, balance_loss, tiling
from libs.models.lora import Lora, add_lora
from libs.models.nf4.model import quantize_frozen
from libs.parallel import Mesh, allocate, fill, initialize, offload
from libs.parallel.shards import seeded_normal
from libs.training.flags.parsing import parse_flags
from libs.training.zero.config import zero_config
from tests.launch import on_ranks
from tests.libs.models import test_paths_on_ranks as on_two_ranks
from tests.tiny_families import family_config
from tests.tiny_models import assert_near, random_branches, tiny_config

FLAGS = {"activation_checkpointing": True, "activation_offload": True}
FOREST = Forest.of(random_branches())
TILE = 16


def pretend_to_have_a_device(set_attribute=setattr):
    """Small tiles, and copies in several pieces from the CPU to itself."""
    set_attribute(tiling, "CPU_TILE", TILE)
    set_attribute(offload, "_PIECE_BYTES", 2**11)
    set_attribute(offload, "_has_own_memory", lambda device: True)


@pytest.fixture
def pretend(monkeypatch):
    pretend_to_have_a_device(monkeypatch.setattr)


def build(config, lora=None, flags=None, device="cpu", dtype=torch.float32, nf4=False):
    model = CausalLM(config, Kernels("auto", device), dtype=dtype)
    if lora:
        add_lora(model, lora)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def read(name, slices):
        if len(shapes[name]) == 1:
            return torch.ones(shapes[name])
        return seeded_normal(0, name, shapes[name], (slice(0, shapes[name][0]),))[slices] * shapes[name][-1] ** -0.5

    read = quantize_frozen(model, read) if nf4 else read
    if flags:
        prepare_blocks(model, FinetuneSettings(**flags))
    allocate(model, torch.device(device))
    fill(model, read)
    return model


def loss_and_gradient(model, forest=FOREST):
    with (
        model.recording() as routes,
        torch.autocast(forest.input_ids.device.type, model.dtype, model.dtype.itemsize < 4),
    ):
        loss = model(forest)
        loss = loss + 10 * balance_loss(routes, forest) if routes else loss
    loss.backward()
    return loss, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_same(model, plain, forest=FOREST, tolerance=2e-5):
    for ours, expected in zip(loss_and_gradient(model, forest), loss_and_gradient(plain, forest), strict=True):
        assert_near(ours, expected, tolerance)


def _slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


EXPERTS = Lora(2, 4, targets=("all-linear", "experts"))


@pytest.mark.parametrize(
    ("family", "lora", "options"),
    [
        ("llama", None, {}),
        ("llama", Lora(2, 4), {}),
        _slow("llama", Lora(2, 4), {"nf4": True}),
        *(_slow(family, None, {}) for family in ("gpt_oss", "llama4", "gemma4", "qwen3_5_moe", "nemotron_h")),
        _slow("deepseek_v3", EXPERTS, {}),
        _slow("deepseek_v3", EXPERTS, {"nf4": True}),
    ],
)
def test_offloading_and_tiles_leave_the_gradient_as_it_is(pretend, family, lora, options):
    config = tiny_config() if family == "llama" else family_config(family, text_only=True)
    assert_same(build(config, lora, FLAGS, **options), build(config, lora, **options))


@pytest.mark.slow
def test_a_compiled_block_gets_the_same_gradient(pretend):
    assert_same(build(tiny_config(), Lora(2, 4), FLAGS | {"compile": True}), build(tiny_config(), Lora(2, 4)))


@pytest.mark.slow
def test_selected_experts_get_the_same_gradient(pretend):
    models = [MoeLM(family_config("deepseek_v3"), Kernels("torch")) for _ in range(2)]
    for model in models:
        model.select(ExpertConfig(experts=dict.fromkeys(model.expert_counts, (1, 4)), non_expert_modules=True))
        allocate(model, torch.device("cpu"))
        initialize(model, 0, lambda name: 0.2)
    prepare_blocks(models[0], FinetuneSettings(**FLAGS))
    assert_same(*models)


def test_a_tile_drops_in_backward_what_it_dropped_in_forward(pretend):
    mlp = build(tiny_config(), Lora(2, 4, dropout=0.5), FLAGS).blocks[0].mlp
    x, trained = torch.randn(3 * TILE, tiny_config().hidden_size), [p for p in mlp.parameters() if p.requires_grad]
    gradients = []
    for forward, pieces in ((mlp, [x]), (type(mlp).forward.__get__(mlp), x.split(TILE))):
        torch.manual_seed(0)
        loss = sum(forward(piece).square().sum() for piece in pieces)
        gradients.append(torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, trained)]))
    assert_near(*gradients)


def test_no_blocks_input_stays_on_the_device_and_the_mlp_sees_each_tile_twice(pretend):
    model, inputs, rows = build(tiny_config(num_hidden_layers=3), flags=FLAGS), [], []
    for block in model.blocks:
        block.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    model.blocks[0].mlp.up_proj.register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[-2]))
    loss = model(FOREST)
    assert [stored() for stored in inputs] == [None] * 3
    loss.backward()
    assert max(rows) == TILE and sum(rows) == 2 * len(FOREST)


def test_what_cannot_work_is_refused_by_name(tmp_path):
    mesh = Mesh(torch.device("cpu"))
    with pytest.raises(UserError, match="--activation_offload needs --activation_checkpointing"):
        parse_flags(FinetuneSettings, ["--activation_offload"])
    (tmp_path / "zero.json").write_text('{"zero_optimization": {"stage": 3}}')
    with pytest.raises(UserError, match="--activation_offload does not work with ZeRO stage 3"):
        zero_config(tmp_path / "zero.json", FinetuneSettings(**FLAGS), mesh)
    model = CausalLM(tiny_config(), Kernels("torch"))
    with pytest.raises(UserError, match="--activation_offload does not work with a --fsdp_wrap class"):
        build_engine(model, None, FinetuneSettings(**FLAGS, fsdp_wrap=["Linear"]), mesh)
    with pytest.raises(UserError, match="--activation_offload would have no effect"):
        build(tiny_config("bloom"), flags=FLAGS)


def _one_step_of_each(cases):
    pretend_to_have_a_device()
    return on_two_ranks.one_step_of_each(cases)


@pytest.mark.slow
def test_two_ranks_with_different_numbers_of_tiles_take_the_plain_loops_step(tmp_path, monkeypatch):
    layouts = [{"fsdp": None}, {"fsdp": "full_shard"}, {"fsdp": "shard_grad_op offload"}]
    for stage in (1, 2) if importlib.util.find_spec("deepspeed") else ():
        (tmp_path / f"{stage}.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
        layouts.append({"deepspeed_config": str(tmp_path / f"{stage}.json")})
    monkeypatch.setattr(on_two_ranks, "on_ranks", lambda ranks, _, cases: on_ranks(ranks, _one_step_of_each, cases))
    on_two_ranks.check([("mixers", lora, FLAGS | layout) for lora in (False, True) for layout in layouts])


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [None, Lora(4, 8)])
def test_on_a_gpu_the_gradient_is_the_same_and_memory_does_not_grow_with_depth(lora):
    tokens, width = 3 * tiling.GPU_TILE + 5, 256
    forest = Forest.of([Branch(np.random.default_rng(0).integers(64, size=tokens), np.ones(tokens, bool))]).to("cuda")
    sizes, options = {"hidden_size": width, "head_dim": 64}, {"device": "cuda", "dtype": torch.bfloat16}
    held = []
    for layers in (2, 2, 8):  # The first pass also allocates the libraries' workspaces.
        config = tiny_config(**sizes, num_hidden_layers=layers, max_position_embeddings=tokens)
        model = build(config, lora, FLAGS, **options)
        assert_same(model, build(config, lora, **options), forest, tolerance=3e-2)
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(forest)
        held.append(torch.cuda.memory_allocated() - before)
        del loss
    assert held[2] - held[1] < 2 * tokens * width  # Six more blocks keep less than one block's input.

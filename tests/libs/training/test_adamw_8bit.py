"""8-bit AdamW takes torchao's steps, whatever the layout, and its checkpoints resume on any number of ranks."""

import importlib.util
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from libs.errors import UserError
from libs.parallel import Mesh, data_parallel, local, whole
from libs.parallel.shards import local_slices
from libs.training import Run, TrainSettings, adamw_8bit, build_optimizer
from libs.training.checkpoints.sharded_state import load_state, save_state
from libs.training.checkpoints.stored_weights import StoredWeights
from tests.launch import on_ranks

OPTIONS = {"learning_rate": 1e-2, "weight_decay": 0.1, "adam_beta2": 0.99}
# Rows that ranks cannot share equally, short rows, a stack, fewer rows than ranks, and two that stay in fp32.
SHAPES = [(13, 601), (301, 16), (5, 8, 300), (1, 4100), (7, 9), (5000,)]


def random_like(shape, *seed):
    generator = torch.Generator().manual_seed(hash((*shape, *seed)) % 2**31)
    return torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).exp()


def model_of(shapes, device="cpu"):
    return nn.ParameterList([random_like(shape).to(device) for shape in shapes])


def optimizer_of(model, name="adamw_8bit", **flags):
    return build_optimizer(model, TrainSettings(optimizer=name, **OPTIONS | flags))


def take_steps(model, optimizer, steps):
    for step in steps:
        for parameter in model.parameters():
            parameter.grad = torch.empty_like(parameter)
            local(parameter.grad).copy_(random_like(parameter.shape, step)[local_slices(parameter)])
        optimizer.step()
    return [whole(parameter).cpu() for parameter in model.parameters()]


def test_the_steps_are_those_of_torchaos_optimizer(monkeypatch):
    from torchao.optim import AdamW8bit

    monkeypatch.setattr(adamw_8bit, "_AT_A_TIME", {"cpu": 2000, "cuda": 0})
    shapes = [(13, 512), (3, 8, 256), (7, 9)]
    ours, theirs = model_of(shapes), model_of(shapes)
    with torch.compiler.set_stance("force_eager"):
        expected = take_steps(theirs, AdamW8bit(theirs.parameters(), 1e-2, (0.9, 0.99), weight_decay=0.1), range(5))
    assert all(map(torch.equal, take_steps(ours, optimizer_of(ours), range(5)), expected))


@pytest.mark.parametrize(
    ("device", "flags"),
    [
        ("cpu", {}),
        pytest.param("cpu", {"compile": True}, marks=pytest.mark.slow),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
    ],
)
def test_any_shape_moves_as_under_adamw_in_a_third_of_the_memory(device, flags):
    shapes = SHAPES[:4] if flags else SHAPES
    start, exact, rounded = (model_of(shapes, device) for _ in range(3))
    expected = take_steps(exact, optimizer_of(exact, "adamw"), range(8))
    actual = take_steps(rounded, optimizer := optimizer_of(rounded, **flags), range(8))
    for before, wanted, after in zip(start, expected, actual, strict=True):
        assert (after - wanted).norm() < 0.05 * (wanted - before.cpu()).norm()
    for matrix in list(rounded)[:4]:
        assert sum(value.nbytes for value in optimizer.state[matrix].values()) < 8 * matrix.numel() / 3


def _continue(load_from, steps, save_to, layouts):
    mesh, results = Mesh.from_env("cpu"), []
    for sharding, offload in layouts:
        parallel = data_parallel(model := model_of(SHAPES), [], mesh, sharding, offload=offload)
        optimizer = optimizer_of(model)
        if load_from:
            checkpoint = SimpleNamespace(masters=lambda: StoredWeights(load_from), require_shapes=lambda *_: None)
            load_state(parallel, dict(parallel.module.named_parameters()), optimizer, checkpoint)
        results.append(take_steps(model, optimizer, steps))
    if save_to:
        save_state(parallel, dict(parallel.module.named_parameters()), optimizer, save_to, mesh.new_host_group())()
    return results


def test_a_checkpoint_continues_bit_for_bit_on_other_ranks(tmp_path):
    sharded = ("full_shard", False)
    on_ranks(2, _continue, None, range(2), tmp_path / "two", [sharded])
    layouts = [("replicate", False), ("full_shard", True), ("hybrid_shard", False), sharded]
    on_three = on_ranks(3, _continue, tmp_path / "two", range(2, 4), tmp_path / "three", layouts)[0]
    [on_one] = on_ranks(1, _continue, tmp_path / "three", range(4, 6), None, [sharded])[0]

    model = model_of(SHAPES)
    expected = take_steps(model, optimizer := optimizer_of(model), range(4))
    assert all(all(map(torch.equal, each, expected)) for each in on_three)
    assert all(map(torch.equal, on_one, take_steps(model, optimizer, range(4, 6))))


def test_a_missing_torchao_is_one_message(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"adamw_8bit needs torchao\. .* pip install torchao$"):
        Run(TrainSettings(optimizer="adamw_8bit"), Mesh.from_env("cpu")).__enter__()

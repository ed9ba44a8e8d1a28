"""A mixture of experts that leaves parameters unused, has a buffer, and keeps a loss on its blocks."""

import importlib.util
import json
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from libs.data import Batch
from libs.errors import UserError
from libs.parallel import Combined, Mesh, allocate, data_parallel, initialize, meta_parameters, split_layers
from libs.training import Loss, TorchEngine, TrainSettings, ZeroEngine, build_optimizer, open_checkpoint, per_token
from libs.training.checkpoints import checkpoint
from libs.training.zero.config import zero_config
from tests.launch import on_ranks
from tests.tiny_models import assert_near

VOCAB, WIDTH, EXPERTS = 8, 6, 4
SETTINGS = TrainSettings(dtype="float32", learning_rate=0.01, weight_decay=0.1, adam_eps=1e-4, grad_clip=0)
# Id n goes to expert n % 4. Expert 3 never gets a token. Expert 0 gets none in the last step, but padding goes to it.
STEPS = [[[0, 4, 1], [1, 1, 5], [2, 6, 2], [5, 1, 1]], [[2, 2, 6], [4, 0, 0], [0, 0, 4]], [[1, 5, 2]]]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, 1, bias=False)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(EXPERTS))
        self.register_buffer("gain", torch.linspace(1, 2, EXPERTS))

    def forward(self, x, ids):
        out = x.clone()
        for index, expert in enumerate(self.experts):
            if (chosen := ids % EXPERTS == index).any():
                out[chosen] += self.gain[index] * expert(x[chosen]).tanh()
        self.gate_loss = self.gate(x).square()[..., 0]  # It comes after `out`, and does not pass through it.
        return out


class Mixture(nn.Module):
    def __init__(self, layers=range(2), first=True, last=True):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH) if first else None
        self.blocks = nn.ModuleDict({str(layer): Block() for layer in layers})
        self.head = nn.Linear(WIDTH, VOCAB, bias=False) if last else None

    def forward(self, input_ids, targets, hidden=None):
        x = hidden if self.embedding is None else self.embedding(input_ids)
        for block in self.blocks.values():
            x = block(x, input_ids)
        return x if self.head is None else F.cross_entropy(self.head(x).mT, targets, reduction="sum")

    def gate_loss(self, targets):
        return per_token(sum(block.gate_loss for block in self.blocks.values())[targets != -100])


class Stage(Mixture):
    def forward(self, input_ids, targets, hidden=None):
        return Loss(super().forward(input_ids, targets, hidden), {"gate": self.gate_loss(targets)})


def loss_fn(model, micro_batch):
    assert isinstance(model, Mixture)
    loss = Loss(model(**micro_batch), {"gate": model.gate_loss(micro_batch["targets"])})
    return loss._replace(metrics={"seen": torch.ones(())}) if 6 in micro_batch["input_ids"] else loss


def batch_of(rows, mesh):
    mine = [(ids, ids.flip(1)) for ids in torch.tensor(rows)[mesh.dp.rank :: mesh.dp.size, None]]
    mine += [(torch.zeros(1, 3).long(), torch.full((1, 3), -100))] * (-(-len(rows) // mesh.dp.size) - len(mine))
    return Batch([{"input_ids": x, "targets": y} for x, y in mine], 3 * len(rows), len(rows), 3 * len(rows))


def plain_loop():
    model, rows = Mixture(), []
    initialize(model, 0, lambda _: 0.5)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.95), 1e-4, weight_decay=0.1)
    for step in STEPS:
        ids = torch.tensor(step)
        loss, gate = model(ids, ids.flip(1)) / ids.numel(), model.gate_loss(ids).sum / ids.numel()
        optimizer.zero_grad()
        (loss + gate).backward()
        optimizer.step()
        rows.append({"loss": loss.item(), "gate": gate.item()})
    return rows, dict(model.named_parameters())


def start(mesh, layout):
    with meta_parameters():
        stages = split_layers(2, mesh.pp.size)[mesh.pp.rank :: mesh.pp.size]
        modules = {stage: Stage(stage.layers, stage.first, stage.last) for stage in stages}
        model = Mixture()
    if mesh.pp.size > 1:
        options = {"fsdp": layout == "full_shard", "pp_engine": "1f1b", "dtype": torch.float32, "tied": None}
        parallel = Combined(modules, lambda stage: stage.blocks.values(), mesh, width=WIDTH, **options)
    else:
        parallel = data_parallel(model, model.blocks.values(), mesh, layout)
    initialize(parallel.module, 0, lambda _: 0.5)
    return TorchEngine(parallel, build_optimizer(parallel.module, SETTINGS), SETTINGS, mesh)


def train(engine, steps=STEPS, loss_fn=loss_fn):
    rows = []
    for step in steps:
        engine.accumulate(batch_of(step, engine.mesh), *[loss_fn] * (engine.mesh.pp.size == 1))
        rows.append(engine.update())
    return rows, {name: weight.clone() for name, weight in engine.weights()}


def assert_same(found, expected, label):
    for row, wanted in zip(found[0], expected[0], strict=True):
        assert {name: row[name] for name in wanted} == pytest.approx(wanted, rel=1e-5), label
    for name, weight in found[1].items():
        assert_near(weight, expected[1][name], name=f"{label}: {name}")


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_parameters_that_a_rank_or_a_whole_step_leaves_unused_give_the_plain_loops_result(ranks):
    layouts = ["replicate", "full_shard", "shard_grad_op", "no_shard"]
    for results in on_ranks(ranks, lambda: [train(start(Mesh.from_env("cpu"), layout)) for layout in layouts]):
        for layout, found in zip(layouts, results, strict=True):
            assert_same(found, plain_loop(), layout)
            # A metric that only some ranks report is still their sum, and is absent where no rank reports it.
            assert [row.get("seen") for row in found[0]] == pytest.approx([1 / 12, 1 / 9, None])


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_pipeline_stage_adds_its_own_loss(ranks):
    def run():
        mesh = Mesh.from_env("cpu", pp=2)
        return [train(start(mesh, layout)) for layout in ("replicate", "full_shard")]

    for results in on_ranks(ranks, run):
        for found in results:
            assert_same(found, plain_loop(), ranks)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_loss_function_may_return_a_constant_for_padding_without_fsdp(ranks):
    def skipping(model, micro_batch):
        return loss_fn(model, micro_batch) if (micro_batch["targets"] != -100).any() else torch.zeros(())

    def run():
        engine = start(Mesh.from_env("cpu"), "replicate")
        for step in STEPS:
            engine.accumulate(batch_of(step, engine.mesh), skipping)
            engine.update()
        return [], dict(engine.weights())

    for found in on_ranks(ranks, run):
        assert_same(found, ([], plain_loop()[1]), ranks)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
def test_zero_restores_buffers_and_refuses_ranks_that_used_different_parameters(tmp_path):
    def run(stage):
        mesh, model, folder = Mesh.from_env("cpu"), Mixture(), tmp_path / str(stage)
        (file := tmp_path / f"{mesh.rank}.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
        engine = ZeroEngine(model, lambda *_: torch.tensor(0.1), zero_config(file, SETTINGS, mesh), SETTINGS, mesh)
        train(engine, [[[1, 1, 1], [5, 5, 5]]], loss_fn=lambda model, micro_batch: model(**micro_batch))
        engine.save(checkpoint.draft_folder(folder, 1))()
        with mesh.main_first():
            if mesh.is_main:
                checkpoint.commit(folder, 1, {}, "deepspeed", engine.scalar_state(), None)
        model.blocks["0"].gain.zero_()
        engine.load(open_checkpoint(folder))
        assert torch.equal(model.blocks["0"].gain, torch.linspace(1, 2, EXPERTS))
        # The two experts have the same size, so DeepSpeed would add one's gradient to the other's without noticing.
        with pytest.raises(UserError, match="The ranks used different parameters"):
            train(engine, [[[1, 1, 1], [2, 2, 2]]], loss_fn=lambda model, micro_batch: model(**micro_batch))

    on_ranks(2, lambda: [run(1), run(2)])


def test_buffers_are_saved_from_every_stage_and_restored_in_any_layout(tmp_path):
    def save():
        engine = start(Mesh.from_env("cpu", pp=2), "replicate")
        for name, buffer in engine.module.named_buffers():
            buffer.add_(int(name.split(".")[1]) + 1)
        written = engine.save(checkpoint.draft_folder(tmp_path, 1))
        for buffer in engine.module.buffers():
            buffer.zero_()  # Training goes on while the files are written.
        written()

    def load(layout):
        engine = start(Mesh.from_env("cpu"), layout)
        engine.load(open_checkpoint(tmp_path))
        return dict(engine.buffers())

    on_ranks(2, save)
    checkpoint.commit(tmp_path, 1, {}, "torch", {}, None)
    expected = {f"blocks.{layer}.gain": torch.linspace(1, 2, EXPERTS) + (layer + 1) for layer in range(2)}
    torch.testing.assert_close([load("replicate"), *on_ranks(2, load, "full_shard")], [expected] * 3, rtol=0, atol=0)


def test_a_buffer_that_differs_between_replicas_is_reported_when_it_is_saved(tmp_path):
    def warnings(mesh, summed):
        engine, said, handler = start(mesh, "replicate"), [], logging.Handler()
        handler.emit = lambda record: said.append(record.getMessage())
        logging.getLogger("libs").addHandler(handler)
        change = torch.full((EXPERTS,), float(mesh.rank))
        engine.module.blocks["1"].gain += mesh.dp_cp.sum(change) if summed else change
        engine.save(tmp_path / str(summed))()
        return list(said)

    quiet, loud = on_ranks(2, lambda: [warnings(Mesh.from_env("cpu"), summed) for summed in (True, False)])[0]
    assert quiet == [] and "blocks.1.gain differs between ranks" in loud[0]


def test_meta_parameters_keeps_buffers_values_and_ties():
    with meta_parameters():
        model = Mixture()
        model.head.weight = model.embedding.weight
    assert all(parameter.is_meta for parameter in model.parameters()) and not Block().gate.weight.is_meta
    assert model.head.weight is model.embedding.weight
    assert torch.equal(model.blocks["0"].gain, torch.linspace(1, 2, EXPERTS))


def test_a_buffer_made_on_the_meta_device_starts_at_zero_with_a_warning(monkeypatch):
    said = []
    monkeypatch.setattr("libs.parallel.shards.logger.warning", lambda message, *args: said.append(message % args))
    block = Block().to("meta")
    allocate(block, torch.device("cpu"))
    assert not block.gain.any() and "The buffer gain was made on the meta device" in said[0]

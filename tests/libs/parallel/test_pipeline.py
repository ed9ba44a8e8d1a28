from itertools import product

import pytest
import torch
from torch import nn

from libs.data import Batch
from libs.parallel import Combined, Mesh, split_layers
from libs.parallel.pipeline import schedule_length
from libs.training import TorchEngine, TrainSettings, open_checkpoint
from libs.training.checkpoints import checkpoint
from tests.launch import on_ranks


@pytest.mark.parametrize(
    ("layers", "stages", "embedding", "head"),
    [(7, 3, 0, 0), (30, 4, 1, 7.5), (5, 2, 0.1, 0.1), (4, 4, 1, 9), (8, 1, 1, 2), (12, 4, 0.3, 2.2)],
)
def test_no_split_has_a_cheaper_slowest_stage(layers, stages, embedding, head):
    def slowest(counts):
        return max(n + embedding * (i == 0) + head * (i == stages - 1) for i, n in enumerate(counts))

    split = split_layers(layers, stages, embedding, head)
    assert [layer for stage in split for layer in stage.layers] == list(range(layers))
    assert [stage.first for stage in split] == [stage.last for stage in reversed(split)]
    others = product(range(layers + 1), repeat=stages - 1)
    best = min(slowest([*counts, layers - sum(counts)]) for counts in others if sum(counts) <= layers)
    assert slowest([len(stage.layers) for stage in split]) == pytest.approx(best)


def test_schedules_are_filled_up_only_as_far_as_torch_demands():
    assert [schedule_length("afab", n, 4) for n in (1, 5)] == [1, 5]
    assert [schedule_length("1f1b", n, 4) for n in (1, 4, 5)] == [4, 4, 5]
    assert [schedule_length("interleaved", n, 4) for n in (3, 8, 9, 10, 13)] == [3, 8, 10, 10, 15]


def test_a_rank_with_several_stages_has_the_parameters_that_are_in_no_submodule():
    def names():
        mesh = Mesh.from_env("cpu", pp=2)
        stages = {stage: nn.Module() for stage in split_layers(4, 4)[mesh.pp.rank :: 2]}
        for stage, module in stages.items():
            module.layers = nn.ModuleDict({str(stage.index): nn.Linear(2, 2, bias=False)})
            if stage.first:
                module.positions = nn.Parameter(torch.zeros(3, 2))
        options = {"fsdp": False, "pp_engine": "interleaved", "dtype": torch.float32, "width": 2, "tied": None}
        return sorted(dict(Combined(stages, lambda _: [], mesh, **options).module.named_parameters()))

    expected = [["layers.0.weight", "layers.2.weight", "positions"], ["layers.1.weight", "layers.3.weight"]]
    assert on_ranks(2, names) == expected


class Counting(nn.Module):
    """A stage with buffers outside its layers: in itself, and in a `body` that every stage has."""

    def __init__(self, stage):
        super().__init__()
        self.last, self.body = stage.last, nn.Module()
        self.body.layers = nn.ModuleDict({str(stage.index): nn.Linear(2, 2)})
        self.body.passes = nn.Buffer(torch.zeros(()))
        self.tokens = nn.Buffer(torch.zeros(())) if stage.last else None
        self.start = nn.Buffer(torch.ones(2), persistent=False)

    def forward(self, input_ids, hidden=None):
        if self.body.training:
            self.body.passes += 1
        if self.last and self.training:
            self.tokens = self.tokens + input_ids.numel()  # A new tensor takes the buffer's place.
        (layer,) = self.body.layers.values()
        hidden = layer(self.start.repeat(*input_ids.shape, 1) if hidden is None else hidden)
        return hidden.sum() if self.last else hidden


@pytest.mark.parametrize(("pp_engine", "count"), [("1f1b", 2), ("interleaved", 4)])
def test_buffers_outside_the_layers_are_saved_and_restored_in_every_stage(pp_engine, count, tmp_path):
    def train_and_evaluate(resume):
        mesh = Mesh.from_env("cpu", pp=2)
        stages = {stage: Counting(stage) for stage in split_layers(count, count)[mesh.pp.rank :: 2]}
        options = {"fsdp": False, "pp_engine": pp_engine, "dtype": torch.float32, "width": 2, "tied": None}
        parallel = Combined(stages, lambda _: [], mesh, **options)
        optimizer = torch.optim.AdamW(parallel.module.parameters())
        engine = TorchEngine(parallel, optimizer, TrainSettings(dtype="float32"), mesh)
        if resume:
            engine.load(open_checkpoint(tmp_path))
        batch = Batch([{"input_ids": torch.zeros(1, 3).long()}] * 2, 6, 2, 6)
        engine.accumulate(batch, lambda model, micro_batch: model(**micro_batch))
        engine.update()
        engine.predict(batch, lambda model, micro_batch: model(**micro_batch))
        if not resume:
            engine.save(checkpoint.draft_folder(tmp_path, 1))()
        passes = {int(stage.body.passes) for stage in stages.values()}
        return {name: int(buffer) for name, buffer in engine.buffers()}, passes

    first = on_ranks(2, train_and_evaluate, False)
    assert first == [({"body.passes": 2}, {2}), ({"body.passes": 2, "tokens": 6}, {2})]
    checkpoint.commit(tmp_path, 1, {}, "torch", {}, None)
    resumed = on_ranks(2, train_and_evaluate, True)
    assert resumed == [({"body.passes": 4}, {4}), ({"body.passes": 4, "tokens": 12}, {4})]

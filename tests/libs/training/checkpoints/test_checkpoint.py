import json
import os
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn

from libs.data import Batch
from libs.errors import UserError
from libs.parallel import Mesh, data_parallel
from libs.training import TorchEngine, TrainSettings, open_checkpoint
from libs.training.checkpoints.checkpoint import list_checkpoints
from libs.training.checkpoints.saver import Saver


class Counting(torch.optim.SGD):
    """Keeps a Python number in its state, as many published optimizers do."""

    def step(self):
        super().step()
        for state in self.state.values():
            state["count"] = state.get("count", 0) + 1


def make_engine(width=3, **flags):
    torch.manual_seed(0)
    mesh, model = Mesh.from_env("cpu"), nn.Linear(width, 2)
    optimizer = Counting([{"params": [model.weight], "lr": 0.1}, {"params": [model.bias], "lr": 0.7}], momentum=0.5)
    return TorchEngine(data_parallel(model, [], mesh), optimizer, TrainSettings(**{"dtype": "float32"} | flags), mesh)


def step(engine, factor=1.0, size=1.0):
    engine.accumulate(Batch([{}], 1, 1, 1), lambda model, _: size * model(torch.ones(3)).float().square().sum())
    engine.update(factor)


def save(engine, folder, number, eval_loss=None, pinned=None):
    saver = Saver(engine, folder, pinned)
    saver.start(number, eval_loss)
    saver.wait()


def test_a_schedule_scales_each_groups_own_rate_also_after_a_resume(tmp_path):
    first, second = make_engine(), make_engine()
    step(first, 0.5)
    save(first, tmp_path, 1)
    second.load(open_checkpoint(tmp_path))
    for engine in (first, second):
        step(engine, 0.25)
        assert [group["lr"] for group in engine.optimizer.param_groups] == [0.025, 0.175]
    assert torch.equal(first.module.bias, second.module.bias)
    assert second.optimizer.state[second.module.bias]["count"] == 2


def test_the_loss_scale_is_restored(tmp_path):
    first, second = make_engine(dtype="float16"), make_engine(dtype="float16")
    step(first, size=1e6)
    save(first, tmp_path, 1)
    second.load(open_checkpoint(tmp_path))
    assert second.scalar_state()["loss_scale"] == 2**15


def test_a_save_holds_the_weights_of_its_own_step_although_training_goes_on(tmp_path):
    engine = make_engine()
    before, saver = engine.module.weight.detach().clone(), Saver(engine, tmp_path, None)
    saver.start(1, None)
    step(engine)
    saver.wait()
    assert torch.equal(open_checkpoint(tmp_path).weights()["weight"], before)


def test_the_newest_the_best_the_pinned_and_the_users_own_are_kept(tmp_path):
    engine = make_engine(keep_checkpoints=2)
    for number, eval_loss in enumerate([3.0, None, 1.0, 2.0, None, 2.5, None, None], start=1):
        save(engine, tmp_path, number, eval_loss, pinned=2)
        if number == 5:
            (tmp_path / "checkpoints/step-5/notes.txt").write_text("mine")
    assert sorted(os.listdir(tmp_path / "checkpoints")) == [f"step-{number}" for number in (2, 3, 5, 7, 8)]


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "checkpoint.json"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 20)])
def test_a_damaged_newest_checkpoint_is_passed_over_and_can_be_written_again(tmp_path, name, damage):
    engine = make_engine()
    save(engine, tmp_path, 1)
    save(engine, tmp_path, 2)
    damage(tmp_path / "checkpoints/step-2" / name)
    assert open_checkpoint(tmp_path).step == 1
    with pytest.raises(UserError, match=name):
        open_checkpoint(tmp_path / "checkpoints/step-2")
    save(engine, tmp_path, 2)
    assert [checkpoint.step for checkpoint in list_checkpoints(tmp_path)] == [1, 2]


def test_loading_runs_no_code_from_the_index(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    engine = make_engine()
    save(engine, tmp_path, 1)
    checkpoint = replace(open_checkpoint(tmp_path), checksums={})  # Whoever plants code can also fix the checksums.
    (checkpoint.path / ".metadata").write_bytes(pickle.dumps(Planted()))
    for read in (checkpoint.weights, lambda: engine.load(checkpoint)):
        with pytest.raises(UserError, match="code"):
            read()
    assert not (tmp_path / "ran").exists()


def test_another_models_checkpoint_and_a_newer_format_are_refused_by_name(tmp_path):
    save(make_engine(), tmp_path, 1)
    with pytest.raises(UserError, match=r"weight has shape \[2, 3\] there, and has shape \[2, 4\] here"):
        make_engine(width=4).load(open_checkpoint(tmp_path))
    manifest = tmp_path / "checkpoints/step-1/checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 7, "checksum": "other"}))
    with pytest.raises(UserError, match="format version 7"):
        open_checkpoint(tmp_path)

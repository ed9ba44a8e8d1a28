"""What user code can do to a run by accident: raise an error, lose the gradient, draw random numbers, or fork."""

import multiprocessing
import random
import signal
import threading
import time
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn

from libs.data import Batch
from libs.errors import UserError
from libs.parallel import Mesh, data_parallel
from libs.training import Run, Schedule, TorchEngine, TrainSettings, build_optimizer, open_checkpoint, read_run_file
from libs.training.checkpoints.checkpoint import list_checkpoints
from tests.launch import on_ranks, read_metrics
from tests.libs.training.run.toy import Steps, exported_step, train


def noisy_loss(model, micro_batch):
    noise = random.random() + np.random.rand() + torch.rand(()) if model.training else 1.0
    return (model(torch.ones(4)) - noise).square().sum()


def train_adamw(folder, fail=None, loss_fn=noisy_loss, sharding="replicate", **flags):
    """`fail` is a place in the loop and a step, at which to raise an error. Returns the final weights."""

    def at(place, value=None):
        if fail == (place, step):
            raise ZeroDivisionError
        return value

    def dev_loss(model, micro_batch):
        return at("evaluation", noisy_loss(model, micro_batch))

    flags = {"train_steps": 5, "eval_interval": 1, "learning_rate": 0.4, "dtype": "float32"} | flags
    mesh, step = Mesh.from_env("cpu"), 0
    with suppress(SystemExit), Run(TrainSettings(output_dir=str(folder), global_batch_size=2, **flags), mesh) as run:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        parallel = data_parallel(model, [model[0]], mesh, sharding)
        engine = TorchEngine(parallel, build_optimizer(model, run.settings), run.settings, mesh)
        run.start(engine, Steps(), Schedule.of(run.settings, flags["train_steps"]))
        run.evaluate_before_training(Steps(), dev_loss)
        for step, _ in run.steps():
            at("reward")
            engine.accumulate(Batch([{}], 1, 1, 1), lambda *arguments: at("loss", loss_fn(*arguments)))
            run.log(step, **at("update", engine.update()))
            if run.is_due(step, 1):
                run.evaluate(step, Steps(), dev_loss)
            run.save_if_due(step)
        with run.finish():
            return [weight.tolist() for _, weight in engine.weights()]


def outcome(folder):
    saved = {checkpoint.step: checkpoint.eval_loss for checkpoint in list_checkpoints(folder)}
    return read_metrics(folder), read_metrics(folder, "eval_loss"), min(saved, key=saved.get)


def fail_and_continue(folder, fail, **options):
    with pytest.raises(ZeroDivisionError):
        train_adamw(folder, fail, **options)
    saved = [checkpoint.step for checkpoint in list_checkpoints(folder)]
    return saved, train_adamw(folder, **options)


@pytest.mark.parametrize("flags", [{"save_interval": 0}, {"patience": 1}])
@pytest.mark.parametrize(("place", "step"), [("reward", 2), ("evaluation", 1), ("evaluation", 2)])
def test_an_error_between_steps_saves_the_last_whole_step_and_the_run_ends_as_if_unbroken(tmp_path, place, step, flags):
    saved, weights = fail_and_continue(tmp_path / "broken", (place, step), **flags)
    assert saved[-1] == step - (place == "reward")
    assert weights == train_adamw(tmp_path / "unbroken", **flags)
    assert outcome(tmp_path / "broken")[:2] == outcome(tmp_path / "unbroken")[:2]


def test_a_failed_last_evaluation_is_made_up_for_and_can_be_the_best(tmp_path):
    saved, _ = fail_and_continue(tmp_path / "broken", ("evaluation", 5), save_interval=1, learning_rate=0.01)
    train_adamw(tmp_path / "unbroken", save_interval=1, learning_rate=0.01)
    assert saved[-1] == 5 and outcome(tmp_path / "broken") == outcome(tmp_path / "unbroken")
    assert outcome(tmp_path / "broken")[2] == 5


@pytest.mark.parametrize("place", ["loss", "update"])
def test_an_error_inside_a_step_saves_nothing(tmp_path, place):
    saved, weights = fail_and_continue(tmp_path / "broken", (place, 3))
    assert saved == [] and weights == train_adamw(tmp_path / "unbroken")


def test_ranks_that_all_fail_between_steps_save_together(tmp_path):
    def each_case():
        unbroken = train_adamw(tmp_path / "unbroken", sharding="full_shard")
        fails = {"reward": 4, "evaluation": 3}.items()
        return unbroken, [fail_and_continue(tmp_path / fail[0], fail, sharding="full_shard") for fail in fails]

    for unbroken, results in on_ranks(2, each_case):
        assert results == [([3], unbroken)] * 2
    assert outcome(tmp_path / "evaluation")[:2] == outcome(tmp_path / "unbroken")[:2]


def test_a_run_whose_weights_get_no_gradient_fails_and_leaves_no_model(tmp_path):
    for steps, last in ((3, 3), (1000, 20)):
        with pytest.raises(UserError, match=f"No weight has had a gradient in {last} step"):
            train_adamw(tmp_path / str(steps), loss_fn=torch.no_grad(noisy_loss), train_steps=steps)
        assert not {"finished", "checkpoints"} & {path.name for path in (tmp_path / str(steps)).iterdir()}


def test_a_run_trains_although_gradients_were_turned_off_around_it(tmp_path):
    with torch.no_grad():
        weights = train_adamw(tmp_path / "off")
    assert weights == train_adamw(tmp_path / "on")


def test_a_run_says_if_every_gradient_was_zero_but_not_if_only_its_last_steps_were(tmp_path):
    def zero(model, micro_batch):
        return 0 * noisy_loss(model, micro_batch)

    train_adamw(tmp_path / "some", stop_after_steps=1)
    for name, status in (("all", "finished, but every gradient was 0"), ("some", "finished")):
        train_adamw(tmp_path / name, loss_fn=zero)
        assert read_run_file(tmp_path / name)[1]["status"] == status


def test_pythons_and_numpys_generators_depend_only_on_the_seed_and_the_step(tmp_path):
    def draws(name, **flags):
        found = []
        train(tmp_path / name, during=lambda run, step: found.append((random.random(), np.random.rand())), **flags)
        return found

    whole = draws("whole")
    assert draws("parts", stop_after_steps=2)[:1] + draws("parts") == [whole[0], whole[2]]
    assert len({number for pair in whole + draws("other", seed=1) for number in pair}) == 12


def test_a_forked_child_ends_when_it_is_told_to_and_the_run_goes_on(tmp_path):
    def fork_and_end(run, step):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
        child.start()
        time.sleep(0.1 * (step - 1))  # At once, and also when the child is running.
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM

    on_ranks(1, lambda: train(tmp_path, during=fork_and_end))
    assert exported_step(tmp_path) == open_checkpoint(tmp_path).step == 3


def test_a_run_leaves_no_thread_and_no_handler_behind(tmp_path):
    threads, handler = set(threading.enumerate()), signal.getsignal(signal.SIGTERM)
    train(tmp_path)
    for thread in set(threading.enumerate()) - threads:
        thread.join(5)
    assert set(threading.enumerate()) <= threads and signal.getsignal(signal.SIGTERM) == handler

"""Signals, kills and failures, on real processes."""

import os
import resource
import signal
import time

import pytest

from tests.launch import read_metrics


def at_update(number, act, rank=0):
    """A `before` hook: `act(engine)` runs on one rank just before its `number`th update."""

    def plant():
        from libs.training import TorchEngine

        update, calls = TorchEngine.update, []

        def planted(engine, factor):
            calls.append(factor)
            if len(calls) == number and engine.mesh.rank == rank:
                act(engine)
            return update(engine, factor)

        TorchEngine.update = planted

    return plant


def send(*numbers):
    return lambda engine: [signal.raise_signal(number) for number in numbers]


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGTERM, 2), (signal.SIGUSR1, 1), (signal.SIGINT, 1)])
def test_a_signal_to_one_rank_saves_at_the_steps_end(train, tmp_path, number, ranks):
    train(tmp_path, before=at_update(3, send(number), rank=ranks - 1), nproc=ranks).ok()
    assert os.listdir(tmp_path / "checkpoints") == ["step-3"] and read_metrics(tmp_path, "step") == [0, 1, 2, 3]


def test_a_second_ctrl_c_exits_at_once(train, tmp_path):
    assert train(tmp_path, before=at_update(3, send(signal.SIGINT, signal.SIGINT))).status == 130
    assert read_metrics(tmp_path, "step") == [0, 1, 2]


def test_stop_after_minutes_saves_and_is_not_stored(train, tmp_path):
    train(tmp_path, "--stop_after_minutes", 1e-6).ok()
    assert (
        os.listdir(tmp_path / "checkpoints") == ["step-1"]
        and "stop_after_minutes:" not in (tmp_path / "run.yaml").read_text()
    )


def test_a_live_run_is_not_shared_and_a_killed_one_continues_with_each_step_once(start, train, baseline, tmp_path):
    job = start(tmp_path, "--save_interval", 2, before=at_update(6, lambda engine: time.sleep(300)))
    job.wait_until(lambda: (tmp_path / "checkpoints/step-4").exists() and len(read_metrics(tmp_path)) == 5)
    assert "Another process" in train(tmp_path).refusal()
    job.signal(signal.SIGKILL)
    job.wait()
    assert "after step 4" in train(tmp_path).ok().stderr
    assert [read_metrics(tmp_path, key) for key in ("step", "loss")] == [
        read_metrics(baseline, k) for k in ("step", "loss")
    ]


def test_a_full_disk_loses_only_the_steps_since_the_last_checkpoint(train, baseline, tmp_path):
    def fill_disk(engine):
        while not (tmp_path / "checkpoints/step-2").exists():
            time.sleep(0.01)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    flags = ["--save_interval", 2, "--keep_checkpoints", 1]
    assert (
        "checkpoint of step 4 could not be written" in train(tmp_path, *flags, before=at_update(3, fill_disk)).refusal()
    )
    assert os.listdir(tmp_path / "checkpoints") == ["step-2"]
    train(tmp_path, *flags).ok()
    assert read_metrics(tmp_path) == read_metrics(baseline)


def test_a_nan_gradient_stops_all_ranks_names_the_step_and_reaches_no_checkpoint(train, tmp_path):
    def poison(engine):
        engine.module.norm.weight.grad.fill_(float("nan"))

    message = train(tmp_path, "--save_interval", 1, before=at_update(3, poison, rank=1), nproc=2).refusal()
    assert message.count("Stopped at step 3") == 1
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step-1", "step-2"]


@pytest.mark.parametrize("rank", [0, 2])
def test_when_one_rank_fails_all_exit_and_only_its_error_is_shown(start, tmp_path, rank):
    result = start(tmp_path, before=at_update(2, lambda engine: 1 / 0, rank), nproc=3).wait(grace=10)
    assert result.status == 1 and result.stderr.count("Traceback") == 1 and "ZeroDivisionError" in result.stderr


def test_out_of_memory_is_one_message_that_names_the_flags(train, tmp_path):
    import torch

    assert "--micro_batch_size" in train(tmp_path, before=at_update(1, lambda engine: torch.empty(2**60))).refusal()


@pytest.mark.parametrize("name", ["model.pt", "tokenizer.json", "run.yaml"])
def test_a_folder_with_someone_elses_model_is_refused_untouched(train, tmp_path, name):
    (tmp_path / name).write_text("precious")
    assert name in train(tmp_path).refusal()
    assert os.listdir(tmp_path) == [name]


def test_slurms_warning_before_the_first_step_still_ends_in_a_save(train, tmp_path):
    def warn_while_loading():
        from libs.data import TokenData

        TokenData.summary = lambda data: signal.raise_signal(signal.SIGUSR1)

    train(tmp_path, before=warn_while_loading).ok()
    assert os.listdir(tmp_path / "checkpoints") == ["step-1"]

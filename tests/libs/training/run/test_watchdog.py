"""Real ranks that stall, with a timeout of a few seconds."""

import ctypes
import os
import signal
import time
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
import yaml

from libs.data import Batch
from libs.parallel import Mesh, data_parallel
from libs.training import Run, TorchEngine, TrainSettings, main
from libs.training.run.stalls import Activity, format_stacks, name_stalled
from tests.launch import Job
from tests.libs.training.run.toy import train

SECONDS = 3


def launch(script, folder, ranks=3, seconds=SECONDS):
    flags = ["--output_dir", str(folder), "--timeout_minutes", str(seconds / 60), "--dtype", "float32"]
    return Job(lambda: main(script, TrainSettings, flags), ranks)


def stalling(rank, stall, folder, **options):
    """A job in which `rank` calls `stall` at the end of step 1."""

    def during(run, step):
        if run.mesh.rank == rank and step == 1:
            (folder.parent / "stalled").touch()
            stall()

    job = launch(lambda flags: train(folder, during=during, timeout_minutes=flags.timeout_minutes), folder, **options)
    job.wait_until((folder.parent / "stalled").exists)
    return job


def log_at_the_end(job, frozen=None):
    """Every rank but the `frozen` one must end by itself, with an error. A launcher would then kill that one."""
    others = [process for rank, process in enumerate(job.processes) if rank != frozen]
    try:
        assert all(wait([process.sentinel], 120) for process in others), job.stderr
    finally:
        job.signal(signal.SIGKILL)
    log = job.wait().stderr
    assert all(process.exitcode in (1, 124) for process in others) and "Traceback" not in log, log
    return log


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def nap():
    time.sleep(1000)


def spin():
    while True:
        pass


def hold_the_gil():
    ctypes.PyDLL(None).sleep(1000)


def test_a_stopped_rank_is_named_and_sigterm_is_acknowledged_meanwhile(tmp_path):
    job = stalling(2, freeze, tmp_path / "run")
    time.sleep(0.5)
    job.signal(signal.SIGTERM)
    log = log_at_the_end(job, frozen=2)
    assert log.count("Got SIGTERM") == log.count("error:") == 1 and log.index("Got SIGTERM") < log.index("error:")
    assert "timed out in step 2 after --timeout_minutes 0.05: rank 2 stopped responding" in log
    assert "Stack of ranks 0-1" in log and "in TorchEngine.accumulate" in log
    assert "rank 2 stopped" in yaml.safe_load((tmp_path / "run/run.yaml").read_text())["ladle"]["status"]
    train(tmp_path / "run")
    assert (tmp_path / "run/finished").exists()


@pytest.mark.parametrize("stall", [nap, pytest.param(spin, marks=pytest.mark.slow)])
def test_a_rank_that_lives_but_does_not_go_on_is_named_with_its_stack(tmp_path, stall):
    log = log_at_the_end(stalling(1, stall, tmp_path / "run"))
    assert log.count("error:") == 1 and "rank 1 kept the other ranks waiting" in log
    assert "Stack of ranks 0, 2" in log and f"in {stall.__name__}" in log.partition("Stack of rank 1")[2]


@pytest.mark.slow
def test_a_stopped_rank_0_is_named_though_it_holds_the_store(tmp_path):
    job = stalling(0, freeze, tmp_path / "run", seconds=6)
    time.sleep(0.5)
    job.signal(signal.SIGTERM)
    log = log_at_the_end(job, frozen=0)
    assert "Got SIGTERM" in log and "rank 0 stopped responding" in log
    assert "Stack of rank 1" in log and "Stack of rank 2" in log


@pytest.mark.slow
def test_a_rank_that_hangs_in_native_code_prints_its_own_stack(tmp_path):
    log = log_at_the_end(stalling(1, hold_the_gil, tmp_path / "run"), frozen=1)
    assert "rank 1 stopped responding" in log and "in hold_the_gil" in log


@pytest.mark.slow
def test_a_pass_before_the_run_starts_is_watched_too(tmp_path):
    def script(settings):
        with Run(settings, mesh := Mesh.from_env("cpu")):
            model = torch.nn.Linear(1, 1)
            engine = TorchEngine(data_parallel(model, [], mesh), torch.optim.SGD(model.parameters()), settings, mesh)
            mesh.gather(engine.predict(Batch([{}], 1, 1, 1), lambda *_: nap() if mesh.rank == 1 else None))

    assert "rank 1 kept the other ranks waiting" in log_at_the_end(launch(script, tmp_path / "run"))


@pytest.mark.slow
def test_slow_work_and_a_suspended_job_do_not_count(tmp_path):
    def slow(*_):
        time.sleep(2 * SECONDS * (dist.get_rank() == 0))

    def during(run, step):
        if step == 1:  # Compiling, while the other rank waits.
            torch.compile(lambda x: x + 1, backend=lambda graph, _: slow() or graph)(torch.ones(1))
        elif step == 2:  # A download.
            with run.mesh.main_first():
                slow()
        elif step == 3:  # A long step without collectives, as when every rank samples.
            for _ in range(2 * SECONDS):
                time.sleep(1)
        else:
            (tmp_path / "suspend").touch()
            time.sleep(1)

    def script(settings):
        # gloo's own timeout must not strike first.
        with Run(settings.model_copy(update={"output_dir": str(tmp_path / "first")}), mesh := Mesh.from_env("cpu")):
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=SECONDS))
            time.sleep(1)
            slow()  # Tokenizing.
            dist.all_reduce(torch.ones(1))
        mesh.barrier()
        train(tmp_path / "run", during=during, export=slow, train_steps=4, timeout_minutes=settings.timeout_minutes)

    job = launch(script, tmp_path / "run", ranks=2)
    job.wait_until((tmp_path / "suspend").exists)
    job.signal(signal.SIGSTOP)
    time.sleep(2 * SECONDS)
    job.signal(signal.SIGCONT)
    job.wait().ok()
    assert (tmp_path / "run/finished").exists()


def test_a_rank_that_waits_for_its_gpu_is_told_from_the_rank_that_it_waits_for():
    def rank(**collectives):
        return Activity(3, [("train.py", 1, "train")], collectives, False)

    # Rank 3 has stalled. Rank 2 waits for it in a tensor-parallel group, and ranks 0 and 1 in data-parallel ones.
    ranks = [rank(tp0=9, dp0=5), rank(tp0=9, dp1=5), rank(tp1=8, dp0=4), rank(tp1=7, dp1=4)]
    assert name_stalled(dict(enumerate(ranks)), 4) == "rank 3 kept the other ranks waiting"
    assert name_stalled(dict(enumerate(ranks)), 7) == "ranks 4-6 stopped responding"
    assert "not known" in name_stalled({0: rank(dp=4), 1: rank(dp=4)}, 2)
    assert format_stacks(dict(enumerate(ranks))).count("Stack of") == 1

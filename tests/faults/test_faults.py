"""What a flaky cluster does to a run. Each recipe must end bit for bit as its uninterrupted twin does."""

import ctypes
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from tests.damage import flip_byte
from tests.launch import ROOT, free_port, read_metrics

pytestmark = pytest.mark.slow


def has_logged(folder, steps):
    file = folder / "metrics.jsonl"
    return file.exists() and file.read_text().count('"loss"') >= steps


def files_by_size(checkpoint):
    files = (path for path in checkpoint.rglob("*") if path.is_file() and path.name != "checkpoint.json")
    return sorted(files, key=lambda path: path.stat().st_size)


def kill_when(job, moment, draw):
    """Whether the job was still running to be killed."""
    while not moment() and job.processes[0].is_alive():
        time.sleep(0.001)
    time.sleep(draw.uniform(0, 0.01))
    job.signal(signal.SIGKILL)
    result = job.wait()
    assert result.status in (0, -signal.SIGKILL), result.stderr
    return result.status != 0


@pytest.mark.parametrize(("nproc", "kills"), [(1, 20), (2, 5)])
def test_kills_at_any_moment_lose_nothing(recipe, tmp_path, nproc, kills):
    draw, folder, (_, seconds) = random.Random(recipe.name), tmp_path / "run", recipe.twin(nproc)

    def changes(pattern):
        """Fires when this attempt writes a file of the pattern; the last attempt's may still lie there."""
        started = time.time_ns()

        def written():
            try:
                return any(path.stat().st_mtime_ns >= started for path in folder.glob(pattern))
            except FileNotFoundError:
                return True

        return written

    def after(deadline):
        return lambda: time.monotonic() > deadline

    moments = [
        lambda: after(time.monotonic() + draw.uniform(0.2, 1) * seconds),
        lambda: changes("checkpoints/.step-*.partial"),
        lambda: changes("metrics.jsonl") if has_logged(folder, 1) else changes("run.yaml"),
        lambda: changes("checkpoints/step-*"),
        lambda: changes(".export.partial/*"),
    ]
    if recipe.name.endswith("-zero"):
        kills = len(moments)  # Each of its starts has to import DeepSpeed.
    done = 0
    while done < kills:
        moment = moments[done % len(moments)]()
        killed = kill_when(recipe.start(folder, nproc=nproc), moment, draw)
        if not killed and done % len(moments) == 0:
            seconds /= 2  # The twin was slower, as when it had to start the server that forks these processes.
        done += killed
        if (folder / "finished").exists():
            recipe.assert_is_twin(folder, nproc)
            shutil.rmtree(folder)
    recipe.run(folder, nproc=nproc).ok()
    recipe.assert_is_twin(folder, nproc)


def test_sigterm_a_damaged_checkpoint_and_changed_data_lose_nothing(recipe, tmp_path):
    folder = tmp_path / "run"
    job = recipe.start(folder)
    job.wait_until(lambda: has_logged(folder, 2))
    job.signal(signal.SIGTERM)
    job.wait().ok()
    newest = folder / f"checkpoints/step-{read_metrics(folder, 'step')[-1]}"
    assert newest.is_dir() and not (folder / "finished").exists()

    assert "training data" in recipe.run(folder, *recipe.other_data(tmp_path)).refusal()
    os.truncate(files_by_size(newest)[-1], 100)
    assert "damaged" in recipe.run(folder, "--stop_after_steps", 5).ok().stderr
    files_by_size(folder / "checkpoints/step-5")[0].unlink()
    assert "after step 4" in recipe.run(folder).ok().stderr
    recipe.assert_is_twin(folder)


def test_one_changed_byte_on_any_rank_costs_only_the_steps_since_the_checkpoint_before(recipe, tmp_path):
    recipe.run(tmp_path, "--stop_after_steps", 4, nproc=2).ok()
    last_ranks_file = max(files_by_size(tmp_path / "checkpoints/step-4")[-2:])
    flip_byte(last_ranks_file)
    log = recipe.run(tmp_path, nproc=2).ok().stderr
    assert log.count("step-4 is damaged") == 1 and last_ranks_file.name in log and "after step 3" in log
    recipe.assert_is_twin(tmp_path, nproc=2)


@pytest.mark.parametrize("during", ["save_if_due", "finish"])
def test_a_full_disk_is_one_message_and_loses_nothing(recipe, tmp_path, during):
    def fill_disk():
        from libs.training import Run

        method = getattr(Run, during)

        def with_full_disk(run, *step):
            if step in ((), (3,)):
                run._saver.wait()
                resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
            return method(run, *step)

        setattr(Run, during, with_full_disk)

    assert "File too large" in recipe.run(tmp_path, before=fill_disk).refusal()
    assert not (tmp_path / "finished").exists()
    recipe.run(tmp_path).ok()
    recipe.assert_is_twin(tmp_path)


def test_a_read_only_folder_is_refused_before_any_work(recipe, tmp_path):
    def give_up_roots_privileges():
        if os.geteuid() == 0:
            header, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
            assert ctypes.CDLL(None).capset(header, no_capabilities) == 0

    tmp_path.chmod(0o555)
    message = recipe.run(tmp_path, before=give_up_roots_privileges).refusal()
    tmp_path.chmod(0o755)
    assert "cannot be written" in message and len(message.splitlines()) == 1


def test_running_out_of_memory_names_the_flags_to_change(recipe, tmp_path):
    def exhaust_memory():
        from libs.training import TorchEngine, ZeroEngine

        TorchEngine.accumulate = ZeroEngine.accumulate = lambda *args: torch.empty(2**60)

    assert "--micro_batch_size" in recipe.run(tmp_path, before=exhaust_memory).refusal()


def test_training_goes_on_when_wandb_is_unreachable(recipe, tmp_path):
    def wait_less():
        from libs.training.run.logs import trackers

        trackers._WANDB_START_SECONDS = 3

    env = {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}", "WANDB_API_KEY": "0" * 40}
    env |= {"WANDB_ERROR_REPORTING": "false", "HOME": tmp_path}
    assert (
        "W&B failed" in recipe.run(tmp_path / "run", "--wandb_project", "trial", env=env, before=wait_less).ok().stderr
    )
    recipe.assert_is_twin(tmp_path / "run")


def test_torchrun_restarts_the_job_after_one_rank_is_killed(recipe, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher += ["--nproc-per-node=2", "--max-restarts=1", ROOT / recipe.script]
    flags = map(str, recipe.command(tmp_path, nproc=2))
    with subprocess.Popen([*launcher, *flags], stderr=subprocess.PIPE, text=True) as agent:
        while not list(tmp_path.glob("checkpoints/step-*")) and agent.poll() is None:
            time.sleep(0.005)
        psutil.Process(agent.pid).children()[-1].kill()
        log = agent.communicate(timeout=300)[1]
    assert agent.returncode == 0 and "Continuing after step" in log, log
    recipe.assert_is_twin(tmp_path, nproc=2)

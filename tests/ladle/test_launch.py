"""`ladle run`, with real processes and a real torchrun. Most recipes here are stand-ins that start in no time."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
import torch

from ladle.commands import main
from tests.launch import ROOT, Job, Result, read_metrics

PRELUDE = """
import json, os, pathlib, signal, sys, time
rank = int(os.environ.get("RANK", 0))

def say(**facts):
    os.write(1, json.dumps(facts).encode() + b"\\n")

def wait_for_ever():
    pathlib.Path(f"pid-{rank}.partial").write_text(str(os.getpid()))
    os.rename(f"pid-{rank}.partial", f"ready-{rank}")
    time.sleep(100)
"""
AWKWARD_FLAGS = ["--n", "1", "--r=2", "--log", "a b", "--standalone", "-m", "", "--prompt", "$HOME; *"]
TINY = ["--seq_len", "32", "--d_model", "32", "--num_layers", "1", "--eval_iters", "1", "--sample_tokens", "0"]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def write_recipe(folder, body):
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(body))
    return str(folder)


def ladle(*words):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command, env = [sys.executable, "-m", "ladle", *words], os.environ | {"PYTHONPATH": path}
    process = subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    output = process.communicate()
    return process.pid, Result(process.returncode, *output)


def start_two_ranks(recipe, *flags, threads=1, hangup=signal.SIG_DFL, env=None):
    def launcher():
        torch.set_num_threads(threads)
        signal.signal(signal.SIGHUP, hangup)
        main(["run", recipe, "--nproc", "2", *flags])

    return Job(launcher, 1, env)


def ready_ranks(job, folder):
    files = [folder / f"ready-{rank}" for rank in range(2)]
    job.wait_until(lambda: all(file.exists() for file in files))
    return [int(file.read_text()) for file in files]


def said(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_one_rank_takes_the_place_of_the_command_with_its_flags_and_status(tmp_path):
    recipe = write_recipe(tmp_path, "say(pid=os.getpid(), flags=sys.argv[1:]); sys.exit(7)")
    pid, result = ladle("run", recipe, "--nproc=1", *AWKWARD_FLAGS)
    assert said(result) == [{"pid": pid, "flags": AWKWARD_FLAGS}] and result.status == 7


def test_another_script_is_named_after_the_recipe(tmp_path):
    (tmp_path / "sample.py").write_text('import sys\nif __name__ == "__main__":\n    print(sys.argv[1:])')
    _, result = ladle("run", write_recipe(tmp_path, ""), "--nproc", "1", "sample", "--prompt", "train")
    assert result.ok().stdout == "['--prompt', 'train']\n"


def test_help_is_asked_of_one_process(tmp_path):
    _, result = ladle("run", write_recipe(tmp_path, "say(flags=sys.argv[1:])"), "--nproc", "4", "--help")
    assert said(result.ok()) == [{"flags": ["--help"]}]


@pytest.mark.parametrize(
    ("env", "threads"), [({}, "3"), pytest.param({"OMP_NUM_THREADS": "5"}, "5", marks=pytest.mark.slow)]
)
def test_ranks_get_the_flags_untouched_and_their_share_of_the_cores(tmp_path, env, threads):
    recipe = write_recipe(tmp_path, "say(rank=rank, flags=sys.argv[1:], env=dict(os.environ))")
    result = start_two_ranks(recipe, *AWKWARD_FLAGS, threads=7, env=env).wait().ok()
    assert sorted(rank["rank"] for rank in said(result)) == [0, 1] and result.stderr == ""
    for rank in said(result):
        assert rank["flags"] == AWKWARD_FLAGS
        assert [rank["env"][name] for name in ("OMP_NUM_THREADS", "MASTER_ADDR")] == [threads, "127.0.0.1"]


def test_a_refusal_is_its_one_message_and_status_and_ends_the_other_ranks(tmp_path):
    body = """
    if rank == 0:
        wait_for_ever()
    print("error: no such file", file=sys.stderr)
    sys.exit(2)
    """
    assert start_two_ranks(write_recipe(tmp_path, body)).wait(timeout=20).refusal() == "error: no such file\n"


@pytest.mark.slow
def test_a_rank_that_is_killed_is_named(tmp_path):
    job = start_two_ranks(write_recipe(tmp_path, "wait_for_ever()"))
    pids = ready_ranks(job, tmp_path)
    os.kill(pids[1], signal.SIGKILL)
    result = job.wait(timeout=20)
    assert result.status == 137 and result.stderr.startswith("error: rank 1 was killed by SIGKILL.")
    assert not psutil.pid_exists(pids[0])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1], ids=lambda number: number.name)
def test_a_signal_reaches_each_rank_and_a_save_outlasts_torchruns_limit(tmp_path, number):
    body = f"""
    def save(number, frame):
        time.sleep(0.3)
        say(saved_after=number)
        sys.exit(0)
    signal.signal({int(number)}, save)
    wait_for_ever()
    """
    job = start_two_ranks(write_recipe(tmp_path, body), env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0"})
    ready_ranks(job, tmp_path)
    job.signal(number)
    result = job.wait(timeout=20).ok()
    assert said(result) == [{"saved_after": number}] * 2 and result.stderr == ""


def test_a_second_ctrl_c_does_not_wait_for_the_save(tmp_path):
    body = """
    from ladle.commands import main  # The checkout's libraries are in reach.
    def save(number, frame):
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
        pathlib.Path(f"saving-{rank}").touch()
    signal.signal(signal.SIGINT, save)
    wait_for_ever()
    """
    job = start_two_ranks(write_recipe(tmp_path, body))
    ready_ranks(job, tmp_path)
    job.signal(signal.SIGINT)
    job.wait_until(lambda: len(list(tmp_path.glob("saving-*"))) == 2)
    job.signal(signal.SIGINT)
    assert job.wait(timeout=20) == Result(130, "", "")


@pytest.mark.slow
@pytest.mark.parametrize(("hangup", "status"), [(signal.SIG_DFL, 129), (signal.SIG_IGN, 143)], ids=["plain", "nohup"])
def test_a_hangup_ends_the_ranks_unless_under_nohup(tmp_path, hangup, status):
    job = start_two_ranks(write_recipe(tmp_path, "wait_for_ever()"), hangup=hangup)
    pids = ready_ranks(job, tmp_path)
    job.signal(signal.SIGHUP)
    time.sleep(0.3)
    job.signal(signal.SIGTERM)
    result = job.wait(timeout=20)
    assert (result.status, result.stderr) == (status, "") and not any(map(psutil.pid_exists, pids))


@pytest.mark.slow
def test_a_real_recipe_on_two_ranks_saves_on_sigterm_and_exits_with_0(tmp_path):
    run = tmp_path / "run"
    job = start_two_ranks("pretrain_gpt", *TINY, "--device", "cpu", "--train_steps", "1000000", "--output_dir", "run")
    job.wait_until(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size)
    job.signal(signal.SIGTERM)
    result, step = job.wait().ok(), len(read_metrics(run))
    assert (run / f"checkpoints/step-{step}").is_dir()
    assert result.stderr.splitlines()[-1].startswith(f"Stopped after step {step}.")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--lerning_rate", "1"], ["--train_path", "missing.txt"]], ids=["flag", "file"])
def test_a_real_recipe_on_two_ranks_refuses_once(flags):
    message = start_two_ranks("pretrain_gpt", "--device", "cpu", *flags).wait().refusal()
    assert message.count("error:") == 1 and message.splitlines()[-1].startswith("error:")


@pytest.mark.gpu
def test_more_ranks_than_gpus_is_refused():
    count = torch.cuda.device_count()
    _, result = ladle("run", "pretrain_gpt", "--nproc", str(count + 1), *TINY)
    assert f"needs GPU {count}" in result.refusal()

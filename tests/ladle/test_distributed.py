"""`ladle doctor --distributed`. It starts a fork server of its own, so these tests run it in a new Python."""

import json
import math
import os
import re
import subprocess
import sys
import time
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from ladle.commands import main
from ladle.distributed import command
from ladle.distributed.comparison import differences
from ladle.distributed.layouts import LAYOUTS
from ladle.distributed.ranks import Ranks
from tests.launch import ROOT, free_port

DOCTOR = ("-m", "ladle", "doctor", "--distributed")


def start(*words, cwd):
    env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.Popen([sys.executable, *words], cwd=cwd, env=env, stdout=subprocess.PIPE, text=True)


def results(process):
    """The exit status, and the last column of the table by layout."""
    rows = re.findall(r"^(\w+) .*  (ok|FAILED.*|skipped.*)$", process.communicate()[0], re.MULTILINE)
    return process.returncode, dict(rows)


@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        ("--nproc 2", {}, "it is for --distributed"),
        ("--distributed runs/first", {}, "in a separate command"),
        ("--distributed --nproc 1", {}, "Give 2 or more"),
        ("--distributed --device cuda:0", {}, "cannot run several ranks"),
        ("--distributed --device cuda --nproc 999", {}, "a GPU for each of 999 ranks"),
        ("--distributed --layouts ddp,fsdp", {}, 'no layout "fsdp"'),
        ("--distributed --device cpu --nproc 3 --layouts tensor", {}, "needs a multiple of 2 ranks"),
        ("--distributed --nproc 2", {"WORLD_SIZE": "4"}, "the launcher has started 4 ranks"),
        ("--distributed", {"SLURM_STEP_NUM_TASKS": "4"}, "Have srun start torchrun"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_any_rank_starts(words, env, message, monkeypatch, capsys):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", *words.split()])
    assert message in capsys.readouterr().err


def test_the_worst_step_counts_and_a_missing_step_or_weight_never_passes(tmp_path):
    def run(name, losses, weights):
        (tmp_path / name).mkdir()
        rows = ({"step": step, "loss": loss, "grad_norm": 2.0} for step, loss in enumerate(losses, 1))
        (tmp_path / name / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        save_file({"weight": torch.tensor(weights)}, tmp_path / name / "model.safetensors")
        return tmp_path / name

    reference = run("reference", [4, 4, 4, 4], [3.0, 4.0])
    assert differences(run("off", [4, 5, 4, 4], [3.0, 5.0]), reference) == {
        "loss": 0.25,
        "grad_norm": 0,
        "weights": 0.2,
    }
    assert set(differences(run("short", [4, 4, 4], [3.0]), reference).values()) == {math.inf}
    assert math.isnan(differences(run("nan", [4, None, 4, 4], [3.0, 4.0]), reference)["loss"])


@pytest.mark.slow
def test_every_layout_that_fits_two_ranks_agrees_with_one_process_and_nothing_is_left_behind(tmp_path):
    status, rows = results(start(*DOCTOR, "--device", "cpu", cwd=tmp_path))
    assert rows == {one.name: f"skipped: {one.obstacle(2)}" if one.obstacle(2) else "ok" for one in LAYOUTS}
    assert status == 0 and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_it_runs_on_two_torchrun_nodes_and_only_the_first_prints(tmp_path):
    torchrun = f"-m torch.distributed.run --nnodes 2 --nproc_per_node 2 --master_port {free_port()}".split()
    flags = ("--device", "cpu", "--layouts", "hybrid_shard,tensor_pipeline")
    nodes = [start(*torchrun, f"--node_rank={node}", *DOCTOR, *flags, cwd=tmp_path) for node in (0, 1)]
    assert list(map(results, nodes)) == [(0, {"hybrid_shard": "ok", "tensor_pipeline": "ok"}), (0, {})]


def plant_faults():
    from libs.parallel import combined, context, pipeline

    combined.sum_gradients = lambda *_: None
    if os.environ["RANK"] == "1":
        context._pass_on = lambda *_: time.sleep(600)
        pipeline.Pipeline._run = lambda *_, **__: os._exit(7)


def doctor_with_faults():
    command.Ranks = partial(Ranks, limit_s=60, prepare=plant_faults)
    main(["doctor", "--distributed", "--device", "cpu", "--layouts", "tensor,pipeline,context,ddp"])


@pytest.mark.slow
def test_a_wrong_gradient_a_crash_and_a_hang_each_fail_only_their_own_row(tmp_path):
    call = "from tests.ladle.test_distributed import doctor_with_faults; doctor_with_faults()"
    status, rows = results(start("-c", call, cwd=tmp_path))
    assert (status, rows["ddp"]) == (1, "ok")
    assert re.fullmatch("FAILED: differs from one process in .*weights", rows["tensor"])  # The norms' weights.
    assert rows["pipeline"].startswith("FAILED: while training, rank 1 exited with status 7")
    assert rows["context"].startswith("FAILED: while training")
    assert any("in _visits" in log.read_text() for log in tmp_path.glob("*/logs/context-training/*.log"))


@pytest.mark.gpu
def test_it_runs_over_nccl_on_several_gpus_and_is_refused_on_one(tmp_path):
    expected = (0, {"ddp": "ok"}) if torch.cuda.device_count() > 1 else (2, {})
    assert results(start(*DOCTOR, "--layouts", "ddp", cwd=tmp_path)) == expected

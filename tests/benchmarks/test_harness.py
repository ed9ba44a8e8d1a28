import functools
import itertools
import json
import subprocess
import sys
import time
from importlib.metadata import version

import pytest
import torch

from benchmarks import runner
from benchmarks.harness import Bench, Measurement


def side(name, log, pause, mebibytes, report):
    time.sleep(0.5)  # set-up
    held = torch.ones(mebibytes * 2**18)
    for step in itertools.count():
        with log.open("a") as file:
            file.write(name)
        time.sleep(pause)
        report(held[0] + step)


def failing_side(report):
    raise KeyError("no such model")


@pytest.fixture
def bench(tmp_path):
    return Bench(torch.device("cpu"), True, tmp_path / "results.jsonl")


def test_sides_take_turns_and_each_has_its_own_time_and_memory(bench, tmp_path):
    log = tmp_path / "turns"
    sides = {"a": functools.partial(side, "a", log, 0.02, 1), "b": functools.partial(side, "b", log, 0.2, 256)}
    result = bench.compare("sleep", sides, steps=3, tokens=10)
    a, b = result["sides"].values()
    assert log.read_text() == "abababab"
    assert 0.02 <= a["median_s"] < 0.2 <= b["median_s"] < 0.5
    assert b["peak_memory_gib"] - a["peak_memory_gib"] == pytest.approx(0.25, abs=0.05)
    assert b["losses"] == [1, 2, 3, 4]
    assert json.loads(bench.results_path.read_text()) == result


def test_a_side_that_fails_is_named_with_its_error(bench):
    with pytest.raises(RuntimeError, match=r'(?s)"peer" failed.*no such model'):
        bench.compare("failure", {"peer": failing_side})


def test_a_result_gives_medians_and_ratios_and_marks_losses_that_disagree():
    class Unsaved(Bench):
        def save(self, result):
            pass

    measurements = {
        "ladle": Measurement([1, 2, 9], [5.0, 4.0]),
        "close": Measurement([6, 6, 6], [5.0, 4.001]),
        "far": Measurement([1, 1, 1], [5.0, 4.1]),
        "nan": Measurement([1, 1, 1], [5.0, float("nan")]),
    }
    sides = Unsaved(torch.device("cpu"), True, None).record("x", measurements, tokens=12)["sides"]
    assert [row["losses_agree"] for row in sides.values()] == [True, True, False, False]
    assert (sides["ladle"]["median_s"], sides["ladle"]["spread"], sides["ladle"]["tokens_per_s"]) == (2, 4, 6)
    assert sides["close"]["time_ratio"] == 3
    assert sides["ladle"]["seconds"] == [1, 2, 9]


@pytest.fixture
def run_parts(tmp_path, monkeypatch):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks" / "__init__.py").touch()
    (tmp_path / "benchmarks" / "cpu.py").write_text(
        "import sys, time\n"
        "name, _, path = sys.argv[1:]\n"
        """print('{"name": "%s"}' % name, file=open(path, "a"), flush=True)\n"""
        "time.sleep(60 * (name == 'hangs'))\n"
        "sys.exit(name == 'fails')\n"
    )
    monkeypatch.setattr(runner, "ROOT", tmp_path)
    monkeypatch.setattr(runner, "_find_parts", lambda _: dict.fromkeys(["fails", "hangs", "works"]))
    monkeypatch.setattr(runner.signal, "signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["cpu", *arguments])
        with pytest.raises(SystemExit) as exited:
            runner.main("cpu", "CPU_PARTS", "", limit_s=2)
        (path,) = (tmp_path / "benchmarks" / "results").iterdir()
        return exited.value.code, json.loads(path.read_text())["parts"]

    return run


def test_a_part_that_fails_keeps_its_results_and_the_next_part_runs(run_parts):
    failed, parts = run_parts()
    assert failed
    assert {name: (part["status"], part["results"]) for name, part in parts.items()} == {
        "fails": ("failed with status 1", [{"name": "fails"}]),
        "hangs": ("stopped after 2 s", [{"name": "hangs"}]),
        "works": ("passed", [{"name": "works"}]),
    }


def test_a_machine_has_one_file_in_which_a_part_replaces_only_its_own_result(run_parts):
    run_parts("fails", "works", "--commit", "first")
    failed, parts = run_parts("works", "--commit", "second")
    assert not failed
    assert {name: part["commit"] for name, part in parts.items()} == {"fails": "first", "works": "second"}
    assert parts["works"]["versions"]["torch"] == version("torch")


@pytest.mark.slow
def test_the_kernel_benchmarks_run_end_to_end_at_toy_sizes(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "kernels", "kernels_compiled", "--toy"]
    subprocess.run([*command, "--output_dir", tmp_path], cwd=runner.ROOT, check=True)
    (path,) = tmp_path.iterdir()
    parts = json.loads(path.read_text())["parts"]
    assert [len(part["results"]) for part in parts.values()] == [7, 1]


def test_a_profile_covers_one_step_after_the_warm_up(bench):
    def more_matmuls_each_step(report):
        for count in itertools.count(1):
            report(sum(torch.mm(torch.ones(8, 8), torch.ones(8, 8)) for _ in range(count)))

    bench.profile("matmuls", more_matmuls_each_step)
    (row,) = [row for row in json.loads(bench.results_path.read_text())["details"] if row.endswith("aten::mm")]
    assert " 3 calls" in row

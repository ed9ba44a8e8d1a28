"""`ladle.train` and `ladle.load`. Each call starts a real process, so each test checks several things."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import ladle
from ladle import training
from libs.training import read_run_file
from tests.launch import ROOT, read_metrics, run_script
from tests.tiny_models import load_reference, save_tiny_model, tiny_model

ROWS = [{"prompt": f"{n} + 1?", "completion": str(n + 1)} for n in range(12)]
GPT = {"depth": 1, "seq_len": 8, "sample_tokens": 0, "train_path": [{"text": "some text " * 400}], "eval_interval": 0}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tiny(tmp_path):
    flags = {"seq_len": 64, "train_steps": 2, "global_batch_size": 2, "val_set_size": 0, "dtype": "float32"}
    return flags | {"base_model": save_tiny_model(tmp_path / "base"), "device": "cpu"}


@pytest.fixture
def words_of(monkeypatch):
    """The command line that a call would run."""

    def words_of(**flags):
        seen = []
        monkeypatch.setattr(training, "run_child", lambda words, scratch: seen.extend(words) or {})
        ladle.train("dpo", **flags)
        return dict(word.removeprefix("--").split("=", 1) for word in seen[1:])

    return words_of


def losses(run):
    return [row["loss"] for row in run.metrics if "loss" in row]


def test_importing_ladle_and_train_does_not_import_torch():
    code = "import sys, ladle; ladle.train; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_a_run_from_python_stops_continues_equals_the_commands_and_leaves_nothing_behind(tiny, tmp_path):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
        return handlers, set(threading.enumerate()), set(psutil.Process().children()), dict(os.environ), [*sys.path]

    before, flags = state(), tiny | {"preview_tokens": 0}
    stopped = ladle.train("sft_llama_fsdp", data_path=ROWS, stop_after_steps=1, **flags)
    assert not stopped.finished and stopped.folder.parent == tmp_path / "runs" and len(losses(stopped)) == 1
    run = ladle.train("sft_llama_fsdp", data_path=ROWS, output_dir=stopped.folder, **flags)
    assert run.finished and run == ladle.train("sft_llama_fsdp", data_path=ROWS, output_dir=run.folder, **flags)
    with pytest.raises(ladle.UserError, match="not these rows"):
        ladle.train("sft_llama_fsdp", data_path=ROWS[1:], output_dir=run.folder, **flags)
    assert state() == before

    words = [f"--{name}={value}" for name, value in flags.items()]
    data = read_run_file(run.folder)[0]["data_path"]
    run_script("recipes/sft_llama_fsdp/train.py", *words, "--data_path", data, "--output_dir", "command").ok()
    assert losses(run) == pytest.approx(read_metrics("command"), rel=1e-5)

    model, messages = ladle.load(run.folder, dtype="float32"), [{"role": "user", "content": "3 + 1?"}]
    ids = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    new = load_reference(run.folder).generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
    expected = model.tokenizer.decode(new, skip_special_tokens=True)
    assert expected and model.generate(["3 + 1?", messages], max_new_tokens=6) == [expected] * 2
    with pytest.raises(ladle.UserError, match="list of prompts"):
        model.generate(messages)


def test_a_list_a_dataset_and_a_dataframe_give_the_same_file(words_of):
    pandas, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets")
    rows = [{"messages": [{"role": "user", "content": "é"}], "x": 0.1 + 0.2}, {"messages": [], "x": None}]
    dataset = datasets.Dataset.from_list(rows)
    forms = (rows, iter(rows), dataset, pandas.DataFrame(rows), dataset.to_pandas())
    (file,) = {words_of(data_path=form)["data_path"] for form in forms}
    assert list(datasets.Dataset.from_json(file, cache_dir="cache")["messages"]) == [row["messages"] for row in rows]


@pytest.mark.parametrize(
    "columns", ["prompt=q,image=photo", ["prompt=q", "image=photo"], '{"image": "photo"}', {"image": "photo"}]
)
def test_relative_image_paths_in_rows_start_from_the_working_directory(words_of, tmp_path, columns):
    def row(path, to_list=list):
        parts = [{"type": "image", "path": path}, {"type": "image_url", "image_url": {"url": path}}]
        asked = {"role": "user", "content": [*parts, {"type": "text", "text": "a.png"}], "images": to_list([path])}
        call = {"role": "assistant", "tool_calls": [{"name": "crop", "arguments": {"image": "a.png"}}]}
        return {"photo": path, "messages": to_list([asked, call])}

    (tmp_path / "a.png").touch()
    file = words_of(data_path=[row("a.png"), row("a.png", np.array)], columns=columns)["data_path"]
    assert list(map(json.loads, Path(file).read_text().splitlines())) == [row(str(tmp_path / "a.png"))] * 2


def test_python_values_become_what_one_would_type(words_of, tmp_path):
    words = words_of(a=None, b=False, c=np.float64(1e-5), d=["q", tmp_path], e={"think": False}, f=[1, 0.5], g=[])
    expected = {"a": "None", "b": "False", "c": "1e-05", "d": f"q,{tmp_path}", "e": '{"think": false}', "f": "1,0.5"}
    assert words == expected | {"g": "[]", "nproc": "1"}
    words = words_of(a=training.Run(tmp_path, True, []), b=torch.float32, c=torch.tensor(0.5), d=set("fedcba"))
    assert words == {"a": str(tmp_path), "b": "float32", "c": "0.5", "d": "a,b,c,d,e,f", "nproc": "1"}
    with pytest.raises(ladle.UserError, match="base_model is a LlamaForCausalLM"):
        words_of(base_model=tiny_model())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data_path": []}, "data_path has no rows"),
        ({"data_path": {"prompt": ["a"]}}, "data_path is a dict. Give a list of rows"),
        ({"data_path": [ROWS[0], "text"]}, r"data_path\[1\] is a str"),
        ({"data_path": [{"prompt": object()}]}, r"data_path\[0\] cannot be written as JSON"),
        ({"reward": lambda completions, lock=threading.Lock(): []}, "lambda_1 cannot be copied"),  # noqa: B008
        ({"nproc": 0}, '--nproc "0"'),
        ({"learning_rte": 1}, "^--learning_rte is not a setting.*learning_rate"),
    ],
)
def test_a_mistake_raises_a_user_error(flags, message):
    with pytest.raises(ladle.UserError, match=message):
        ladle.train("grpo", **flags)


@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_rewards_may_be_closures_lambdas_and_built_in_functions(tiny, nproc):
    def scaled(scale):
        def constant(completions, **_):
            return [scale] * len(completions)

        return constant

    rewards = [scaled(3.0), lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids], ladle.rewards.exact]
    run = ladle.train("grpo", data_path=ROWS, reward=rewards, max_new_tokens=2, nproc=nproc, **tiny)
    last = run.metrics[-1]
    assert run.finished and last["reward/constant"] == 3 and last["reward/lambda_2"] > 0 and "reward/exact" in last


def start_endless_run(recipe):
    code = f"import ladle\nfor name in 'ab': ladle.train({recipe!r}, output_dir=name, train_steps=10**6, **{GPT})"
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    caller = subprocess.Popen([sys.executable, "-c", code], env=env, stderr=subprocess.PIPE, start_new_session=True)
    assert any(line.startswith(b"step 1/") for line in caller.stderr)
    return caller


def test_ctrl_c_saves_and_stops_the_sweep_and_a_copied_recipes_checkpoint_loads(tmp_path):
    caller = start_endless_run(str(shutil.copytree(ROOT / "recipes/pretrain_gpt", tmp_path / "mine")))
    os.killpg(caller.pid, signal.SIGINT)  # As a terminal and Jupyter do.
    assert b"KeyboardInterrupt" in caller.communicate()[1] and not (tmp_path / "b").exists()
    assert read_run_file(tmp_path / "a")[1]["status"].startswith("stopped by Ctrl-C")
    words = ("--checkpoint", "a", "--prompt", "some", "--temperature", 0, "--max_new_tokens", 3, "--dtype", "float32")
    sample = run_script("recipes/pretrain_gpt/sample.py", *words).ok().stdout
    assert f"some{ladle.load('a', dtype='float32').generate(['some'], max_new_tokens=3)[0]}\n" == sample


@pytest.mark.slow
def test_a_run_saves_and_exits_when_its_caller_is_killed(tmp_path):
    caller = start_endless_run("pretrain_gpt")
    (child,) = psutil.Process(caller.pid).children()
    caller.kill()
    while child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.1)
    assert read_run_file(tmp_path / "a")[1]["status"].startswith("stopped by SIGTERM")


@pytest.mark.slow
def test_the_docs_sweep_runs_in_a_notebook_with_one_bar_for_each_run(tiny, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert len(code.splitlines()) <= 10
    code = code.replace("data_path=rows", f"data_path=rows, base_model='{tiny['base_model']}', seq_len=64")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]))
    outputs = notebook.cells[0].outputs
    bars = [output.data["text/html"] for output in outputs if output.output_type == "display_data"]
    assert len(bars) == 3 and all('<progress value="12" max="12">' in bar for bar in bars)
    text = "".join(output.text for output in outputs if output.get("name") == "stdout")
    assert "\x1b" not in text and re.search(r"loss +eval_loss\n(0\.000\d+ +[\d.]+ +[\d.]+\n){3}\[", text)

"""docs/pretraining-experiment.md, command by command, on made-up data."""

import json
import random
import re
import subprocess
from pathlib import Path

import pytest

from ladle import commands
from libs.data import builtin_text
from tests.launch import ROOT, read_metrics, run_script


def commands_on_the_page():
    """The shell runs the page, with a `ladle` that only prints its arguments."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/pretraining-experiment.md").read_text(), re.DOTALL)
    script = 'ladle() { echo "$@"; }\n' + "".join(blocks)
    return [line.split() for line in subprocess.check_output(["bash", "-ec", script], text=True).splitlines()]


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.slow
def test_the_page_goes_from_three_sources_to_an_anneal_and_a_score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw, text = random.Random(0), builtin_text()
    sums = [(f"{a} + {b} =", a + b) for a, b in ((draw.randrange(50), draw.randrange(50)) for _ in range(9000))]
    write_lines("c4.jsonl", ({"text": text[at : at + 2000]} for at in range(0, 200_000, 2000)))
    write_lines("gsm8k.jsonl", ({"answer": f"{question} {answer}"} for question, answer in sums))
    write_lines(
        "questions.jsonl", ({"question": q, "choices": [str(a), "1", "2", "3"], "answer": 0} for q, a in sums[:9])
    )
    Path("shakespeare.txt").write_text(" ".join(draw.choices(["to", "be", "or", "not", "thou"], k=40_000)))

    printed = {}
    for words in commands_on_the_page():
        if words[0] == "run":
            script, *flags = ["train", *words[2:]] if words[2].startswith("--") else words[2:]
            smaller = ["--d_model", 16, "--num_layers", 1, "--sample_tokens", 0] if script == "train" else []
            smaller += ["--global_batch_size", 4] if script == "train" and "--seq_len" not in flags else []
            printed[script] = run_script(f"recipes/{words[1]}/{script}.py", *flags, *smaller).ok()
        else:
            commands.main(words)

    def last(run, key):
        return read_metrics(f"runs/{run}", key)[-1]

    assert "learning_rate" in Path("report.html").read_text()
    assert last("annealed", "eval_loss/math") < last("0.01", "eval_loss/math")
    assert last("annealed", "epochs/math") > 2 * last("0.01", "epochs/math")
    assert 0 <= printed["evaluate"].json()["accuracy/questions"] <= 1
    assert last("0.01", "eval_bpb") < read_metrics("runs/0.01", "eval_bpb")[0]
    assert last("longer", "epochs/plays") > last("0.01", "epochs/plays")
    assert "step 110 has 4 row(s)" in printed["inspect_data"].stdout
    rolled_back, whole = read_metrics("runs/spike"), read_metrics("runs/0.01")
    assert len(rolled_back) == 197 and rolled_back[:109] == whole[:109]

"""The README's example of several turns, pasted into a copy of the recipe."""

import re
import shutil

import pytest

from tests.launch import ROOT, read_metrics, run_script
from tests.recipes.grpo.cases import logged_groups
from tests.recipes.sft_llama_fsdp.cases import command_line
from tests.tiny_tokenizer import tiny_tokenizer


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_tool_results_are_read_and_not_trained(flags, tmp_path, ranks):
    copy = shutil.copytree(ROOT / "recipes/grpo", tmp_path / "mine")
    example = re.search(r"```python\n(def run_tool.*?)```", (copy / "README.md").read_text(), re.DOTALL)[1]
    # The tiny model never writes a call, so here every finished turn counts as one.
    (copy / "rollouts.py").write_text(
        (copy / "rollouts.py").read_text() + example.replace('"<tool_call>" not', '""  not')
    )
    line = command_line(flags | {"recipe": None, "train_steps": 1, "seq_len": 256, "output_dir": tmp_path / "run"})
    run_script(copy / "train.py", *line, nproc=ranks).ok()

    result = "\n<|im_start|>tool\nIt is sunny.<|im_end|>\n<|im_start|>assistant\n"
    groups, size = logged_groups(tmp_path / "run"), len(tiny_tokenizer().encode(result, add_special_tokens=False))
    samples = [pair for group in groups for pair in zip(group["ids"], group["completions"], strict=True)]
    assert {text.count(result) for _, text in samples} == {0, 1, 2}
    assert read_metrics(tmp_path / "run", "tokens") == [
        sum(len(ids) - size * text.count(result) for ids, text in samples)
    ]
    assert read_metrics(tmp_path / "run", "grad_norm")[0] > 0

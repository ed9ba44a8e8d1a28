"""docs/your-own-recipe.md, followed block by block."""

import re
import shlex
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

from libs.cli import commands
from tests.launch import ROOT, read_metrics, run_script

SHORT = ("--train_steps", 6, "--seq_len", 32, "--d_model", 32, "--eval_iters", 1, "--sample_tokens", 0)


def apply_diff(block):
    """A hunk's old lines must begin lines in exactly one place. A comment at a line's end may be left out."""
    header, _, body = block.partition("\n")
    file = Path(header.removeprefix("--- "))
    text = file.read_text()
    for hunk in body.split("@@\n"):
        old, new = ([line[1:] for line in hunk.splitlines() if not line.startswith(sign)] for sign in "+-")
        found = list(re.finditer("^" + "".join(rf"{re.escape(line)}(  # .*)?\n" for line in old), text, re.MULTILINE))
        assert len(found) == 1, f"{file} has this {len(found)} times:\n" + "\n".join(old)
        text = text[: found[0].start()] + "\n".join(new) + "\n" + text[found[0].end() :]
    file.write_text(text)


def launch_cheaply(script, flags, nproc):
    run_script(script.absolute(), *flags, *(SHORT if script.stem == "train" else ()), nproc=nproc).ok()
    raise SystemExit(0)


def ladle(line):
    program, *words = shlex.split(line)
    assert program == "ladle"
    try:
        commands.main(words)
    except SystemExit as stop:
        assert not stop.code, line


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guide")
    guide = (ROOT / "docs/your-own-recipe.md").read_text()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(commands, "launch", launch_cheaply)
        for kind, block in re.findall(r"^```(\w*)\n(.*?)^```", guide, re.MULTILINE | re.DOTALL):
            if kind == "diff":
                apply_diff(block)
            else:
                for line in block.splitlines():
                    ladle(line)
        ladle("ladle run mine --output_dir runs/unbroken --optimizer nadam --learning_rate 3e-3")
    return folder


def test_the_copy_trains_its_own_model(folder):
    before, after = (set(load_file(folder / "runs" / run / "model.safetensors")) for run in ("before", "after"))
    assert before - after == {name for name in before if ".gate." in name} != set()


def test_the_copy_minimises_its_own_loss(folder):
    loss, cross_entropy, z = (read_metrics(folder / "runs/after", key) for key in ("loss", "cross_entropy", "z"))
    assert loss == pytest.approx([a + 1e-4 * b for a, b in zip(cross_entropy, z, strict=True)], rel=1e-6)
    assert len(loss) == 6 and loss[-1] < loss[0] and min(z) > 1


def test_the_copy_saves_its_own_optimizer(folder):
    stored = FileSystemReader(folder / "runs/after/checkpoints/step-6").read_metadata().state_dict_metadata
    assert any("mu_product" in key for key in stored)


def test_the_copy_resumes_on_shards_as_if_it_had_never_stopped(folder):
    assert read_metrics(folder / "runs/after") == pytest.approx(read_metrics(folder / "runs/unbroken"), rel=1e-5)


def test_the_report_has_the_new_metric_and_the_new_flag(folder):
    page = (folder / "report.html").read_text()
    assert 'alt="cross_entropy, by step"' in page
    assert "<td>z_weight</td>" in page.partition("<details>")[0]

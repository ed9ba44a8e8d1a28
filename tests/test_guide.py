"""docs/your-own-recipe.md, followed block by block, and the distillation example of docs/training-step.md."""

import json
import re
import shlex
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

from ladle import commands
from libs.data import ChatData, ChatOptions
from libs.models import Pretrained
from tests.launch import ROOT, read_metrics, run_script
from tests.tiny_models import load_reference, save_tiny_model, tiny_model

GUIDE = (ROOT / "docs/your-own-recipe.md").read_text()
SHORT = ("--train_steps", 6, "--dtype", "float32")
SMALL_GPT = ("--seq_len", 32, "--d_model", 32, "--eval_iters", 1, "--sample_tokens", 0)
SMALL_LLAMA = ("--base_model", "base", "--seq_len", 64, "--preview_tokens", 0)
# Five rows or chats do not divide by two ranks, so one rank also gets padding.
FLAGS = {
    "mine": (*SHORT, *SMALL_GPT),
    "moe": (*SHORT, *SMALL_GPT, "--global_batch_size", 5, "--micro_batch_size", 1),
    "focal": (*SHORT, *SMALL_LLAMA, "--global_batch_size", 5, "--val_set_size", 0),
}


def blocks(text):
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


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
    run_script(
        script.absolute(), *flags, *(FLAGS[script.parent.name] if script.stem == "train" else ()), nproc=nproc
    ).ok()
    raise SystemExit(0)


def ladle(line):
    program, *words = shlex.split(line)
    assert program == "ladle"
    try:
        commands.main(words)
    except SystemExit as stop:
        assert not stop.code, line


def follow(heading, folder, *more_commands):
    """Apply the diffs and run the commands of one section of the guide."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(commands, "launch", launch_cheaply)
        for kind, block in blocks(GUIDE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]):
            if kind == "diff":
                apply_diff(block)
            elif kind == "sh":
                for line in block.splitlines():
                    ladle(line)
        for line in more_commands:
            ladle(line)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    unbroken = "ladle run mine --output_dir runs/unbroken --optimizer nadam --learning_rate 3e-3"
    return follow("Change the model, the loss and the optimizer", tmp_path_factory.mktemp("guide"), unbroken)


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


@pytest.mark.parametrize("heading", ["Add a mixture of experts", "Fine-tune with your own loss"])
def test_a_walk_through_changes_about_fifty_lines_at_most(heading):
    diffs = [
        block for kind, block in blocks(GUIDE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]) if kind == "diff"
    ]
    assert 5 < len(re.findall(r"^[+-](?!--).*\S", "".join(diffs), re.MULTILINE)) <= 50


def test_the_mixture_of_experts_resumes_under_ddp_and_fsdp_with_one_processs_losses_and_buffers(tmp_path):
    follow("Add a mixture of experts", tmp_path, "ladle run moe --output_dir runs/unbroken")
    runs = (tmp_path / "runs/moe", tmp_path / "runs/unbroken")
    for key in ("loss", "balance_loss", "grad_norm"):
        moved, unbroken = (read_metrics(run, key) for run in runs)
        assert len(moved) == 6 and moved == pytest.approx(unbroken, rel=1e-5)
    moved, unbroken = (load_file(run / "model.safetensors")["blocks.0.ffn.bias"] for run in runs)
    assert torch.equal(moved, unbroken) and moved.abs().max() > 0.0025  # More than the last command's two steps.


def test_the_focal_loss_equals_its_formula_and_resumes_under_fsdp_with_one_processs_losses(tmp_path):
    base, chats = tmp_path / "base", tmp_path / "chats.jsonl"
    save_tiny_model(base)
    chats.write_text(
        "".join(json.dumps({"prompt": f"{n} + 1?", "completion": "Hm" + "!" * n}) + "\n" for n in range(5))
    )
    unbroken = "ladle run focal --config runs/focal/run.yaml --output_dir runs/unbroken"
    follow("Fine-tune with your own loss", tmp_path, unbroken)
    for key in ("loss", "cross_entropy", "grad_norm"):
        moved, unbroken = (read_metrics(tmp_path / "runs" / run, key) for run in ("focal", "unbroken"))
        assert len(moved) == 6 and moved == pytest.approx(unbroken, rel=1e-5)

    model, losses = load_reference(base), []
    examples = ChatData(ChatOptions(str(chats)), Pretrained(str(base)).tokenizer()).train
    for ids, trained, _ in (branch for index in range(5) for branch in examples[index]):
        ids = torch.tensor(ids.tolist())
        p = model(ids[None]).logits[0, :-1].softmax(-1).gather(1, ids[1:, None])[trained[1:], 0]
        losses += (-((1 - p) ** 3) * p.log()).tolist()
    assert read_metrics(tmp_path / "runs/focal")[0] == pytest.approx(sum(losses) / len(losses), rel=1e-5)


def test_the_distillation_example_minimises_the_divergence_and_continues_only_with_the_same_teacher(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    save_tiny_model(tmp_path / "base")
    padded = tiny_model(seed=1)
    padded.resize_token_embeddings(padded.config.vocab_size + 16, mean_resizing=False)
    padded.save_pretrained(save_tiny_model(tmp_path / "teacher"))
    Path("chats.jsonl").write_text("".join(f'{{"prompt": "1 + 1?", "completion": "It is {n}."}}\n' for n in range(5)))
    (example,) = [block for _, block in blocks((ROOT / "docs/training-step.md").read_text()) if "def distill" in block]
    example = textwrap.indent(example.replace("HuggingFaceTB/SmolLM2-360M-Instruct", "teacher"), " " * 8)
    ladle("ladle new student --template sft_llama_fsdp")
    script = Path("student/train.py")
    text = script.read_text().replace("        schedule = ", example + "        schedule = ")
    imports = "import torch\nfrom libs.finetuning import load_frozen\nfrom libs.training import per_token\n"
    script.write_text(imports + text.replace("engine.accumulate(batch, loss_fn)", "engine.accumulate(batch, distill)"))
    command = (script.absolute(), *FLAGS["focal"], "--data_path", "chats.jsonl")
    command += ("--output_dir", "run", "--stop_after_steps", 3)
    assert "To continue, run the same command." in run_script(*command).ok().stderr
    tiny_model(seed=2).save_pretrained("teacher")
    assert "the frozen model teacher has changed" in run_script(*command).refusal()
    padded.save_pretrained("teacher")
    run_script(*command, nproc=2).ok()

    student, teacher, divergences = load_reference("base"), load_reference("teacher"), []
    tokenizer = Pretrained("base").tokenizer()
    examples, size = ChatData(ChatOptions("chats.jsonl"), tokenizer).train, len(tokenizer)
    for ids, trained, _ in (branch for index in range(5) for branch in examples[index]):
        logits = (m(torch.tensor(ids.tolist())[None]).logits[0, :-1, :size] for m in (student, teacher))
        found, wanted = (each.log_softmax(-1) for each in logits)
        divergences += (
            torch.nn.functional.kl_div(found, wanted, reduction="none", log_target=True).sum(1)[trained[1:]].tolist()
        )
    losses = read_metrics("run")
    assert losses[0] == pytest.approx(sum(divergences) / len(divergences), rel=1e-5) and losses[-1] < losses[0]

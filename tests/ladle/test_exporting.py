"""`ladle export --average`. The reference is the mean of each checkpoint's own export."""

import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from ladle.exporting import export
from libs.errors import UserError
from libs.finetuning import ExportFlags
from tests.launch import run_script
from tests.recipes.sft_llama_fsdp.cases import COMMON, call, conversations, write_records
from tests.tiny_models import assert_near, load_reference, save_tiny_model
from tests.tiny_moe import save_tiny_moe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SAVING = {"train_steps": 3, "save_interval": 1, "keep_checkpoints": 3, "learning_rate": 0.03}


def exported(checkpoint, folder, **flags):
    export(ExportFlags(checkpoint=str(checkpoint), output_dir=str(folder), **flags))
    return folder


def steps_of(run):
    return [run / f"checkpoints/step-{step}" for step in (2, 3, 1)]


def assert_is_the_mean(folder, run, write=exported, **flags):
    singles = [write(path, run.parent / path.name, **flags) / "model.safetensors" for path in steps_of(run)]
    parts, found = list(map(load_file, singles)), load_file(folder / "model.safetensors")
    assert found.keys() == parts[0].keys()
    assert any(not torch.equal(tensor, parts[1][name]) for name, tensor in found.items())
    for name, tensor in found.items():
        assert_near(tensor, torch.stack([part[name] for part in parts]).mean(0), name=name)
    card = (folder / "README.md").read_text()
    assert "the mean of steps | `1, 2, 3`" in card and "at step" not in card


def finetune(folder, base, name="run", **flags):
    data = write_records(folder / "chats.jsonl", conversations())
    call("train", **COMMON | SAVING | flags, base_model=base, data_path=data, output_dir=folder / name)
    return folder / name, ",".join(map(str, steps_of(folder / name)))


def test_a_full_fine_tune_is_averaged_and_other_models_are_refused_by_name(tmp_path):
    run, listed = finetune(tmp_path, base := save_tiny_model(tmp_path / "base"))
    assert_is_the_mean(exported(listed, tmp_path / "mean", average=True), run)
    other = finetune(tmp_path, base, "lora", lora_rank=2, train_steps=1)[0]
    for checkpoint, average, fault in (
        (f"{run},{other}", True, "differ in .*--lora_rank"),
        (f"{run},{base}", True, "holds no complete checkpoint"),
        (run, True, "two or more"),
        (listed, False, "add --average"),
    ):
        with pytest.raises(UserError, match=fault):
            exported(checkpoint, tmp_path / "refused", average=average)
    assert not (tmp_path / "refused").exists()


def test_runs_are_compared_by_their_model_and_not_by_their_layout_or_their_folder(tmp_path):
    base, lora = save_tiny_model(tmp_path / "base"), {"lora_rank": 2, "train_steps": 1}
    changes = {"run": {}, "layout": {"fsdp": "none", "share_prefixes": False}, "scale": {"lora_alpha": 16}}
    run, layout, scale = (finetune(tmp_path, base, name, **lora | each)[0] for name, each in changes.items())
    exported(f"{run},{layout}", tmp_path / "mean", average=True)
    copies = [shutil.copytree(each / "checkpoints/step-1", tmp_path / "kept" / each.name) for each in (run, scale)]
    with pytest.raises(UserError, match="differ in --lora_alpha"):
        exported(",".join(map(str, copies)), tmp_path / "refused", average=True)


def test_a_run_that_continued_with_other_sharding_is_averaged(tmp_path):
    base = save_tiny_model(tmp_path / "base")
    finetune(tmp_path, base, fsdp="shard_grad_op", stop_after_steps=1)
    run, listed = finetune(tmp_path, base)
    assert_is_the_mean(exported(listed, tmp_path / "mean", average=True), run)


@pytest.mark.parametrize("case", ["embedding", "experts", "continued"])
def test_adapters_are_averaged_by_what_they_add_to_the_weights(tmp_path, case):
    if case == "experts":
        base, flags = save_tiny_moe(tmp_path / "base", "qwen3_moe"), {"lora_rank": 2, "lora_targets": "experts"}
    else:
        base = save_tiny_model(tmp_path / "base", tie_word_embeddings=False)
        flags = {"lora_rank": 2, "lora_targets": "q_proj,embed_tokens"}
    if case == "continued":
        flags = {"lora_adapter": finetune(tmp_path, base, "first", **flags)[0]}
    run, listed = finetune(tmp_path, base, **flags)
    assert_is_the_mean(merged := exported(listed, tmp_path / "merged", average=True, merge=True), run, merge=True)
    adapter = PeftModel.from_pretrained(load_reference(base), exported(listed, tmp_path / "adapter", average=True))
    ids = torch.arange(3, 20)[None]
    assert_near(adapter(ids).logits, load_reference(merged)(ids).logits)


@pytest.mark.slow
def test_an_esft_run_is_averaged(tmp_path):
    data = write_records(tmp_path / "chats.jsonl", conversations())
    flags = SAVING | {"train_dataset": data, "general_dataset": data, "seq_len": 128, "dtype": "float32"}
    flags |= {"base_model_path": save_tiny_moe(tmp_path / "base"), "output_dir": tmp_path / "run"}
    run_script("recipes/esft_deepseek_moe/train.py", *(f"--{name}={value}" for name, value in flags.items())).ok()
    listed = ",".join(map(str, steps_of(tmp_path / "run")))
    assert_is_the_mean(exported(listed, tmp_path / "mean", average=True), tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "sizes"),
    [
        ("pretrain_gpt", {"architecture": "modern", "d_model": 32, "num_layers": 1, "num_heads": 2}),
        ("picotron_tp", {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1}),
    ],
)
def test_a_pretraining_run_is_averaged_by_its_recipe(tmp_path, recipe, sizes):
    (tmp_path / "text.txt").write_text("the cat is going to sea. " * 80)
    flags = SAVING | sizes | {"seq_len": 16, "train_path": tmp_path / "text.txt", "output_dir": tmp_path / "run"}
    run_script(f"recipes/{recipe}/train.py", *(f"--{name}={value}" for name, value in flags.items())).ok()

    def write(path, folder):
        run_script(f"recipes/{recipe}/export.py", "--checkpoint", path, "--output_dir", folder).ok()
        return folder

    listed = ",".join(map(str, steps_of(tmp_path / "run")))
    assert_is_the_mean(exported(listed, tmp_path / "mean", average=True), tmp_path / "run", write)

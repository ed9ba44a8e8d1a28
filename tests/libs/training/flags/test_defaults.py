"""A recipe has one set of defaults, and an empty path never stands for one of them."""

import re
import shutil

import pytest

from libs.errors import UserError
from libs.finetuning import ExportFlags, TalkFlags
from libs.finetuning.answering.command import GenerateFlags
from libs.training import Flags, TrainSettings
from libs.training.flags.help import help_text
from libs.training.flags.parsing import parse_flags
from libs.training.run.file import read_run_file, write_run_file
from tests.launch import ROOT, load_recipe, run_script

RECIPES = sorted(file.parent.name for file in ROOT.glob("recipes/*/train.py"))


def parse(cls, *argv):
    return parse_flags(cls, list(map(str, argv))).model_dump()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("flags", [{}, {"seed": 3}, {"num_epochs": 2, "warmup_steps": 1}, {"dev_path": "dev.jsonl"}])
def test_python_the_command_and_a_yaml_file_start_from_the_same_defaults(recipe, flags, tmp_path):
    cls = load_recipe(recipe, "config").Settings
    (tmp_path / "mine.yaml").write_text(str(flags))
    words = [f"--{name}={value}" for name, value in flags.items()]
    expected = parse(cls, *words)
    assert cls(**flags).model_dump() == expected
    assert parse(cls, "--config", tmp_path / "mine.yaml") == expected
    assert parse(cls, "--config", "default", *words) == expected


@pytest.mark.parametrize("recipe", ["distill", "dpo", "esft_deepseek_moe", "grpo", "sft_llama_fsdp"])
def test_only_the_default_held_out_share_has_an_upper_size(recipe):
    cls = load_recipe(recipe, "config").Settings
    assert cls().chat_options(None).max_val_set_size <= 500
    assert parse(cls, "--val_set_size", 0.2)["max_val_set_size"] is None
    assert parse(cls, "--val_set_size", 0.2, "--max_val_set_size", 7)["max_val_set_size"] == 7


def test_three_lines_of_yaml_leave_dpo_its_rate_batch_and_validation(tmp_path):
    (tmp_path / "mine.yaml").write_text("data_path: pairs.jsonl\nbeta: 0.2\nlora_rank: 8")
    found = parse(load_recipe("dpo", "config").Settings, "--config", tmp_path / "mine.yaml")
    assert (found["learning_rate"], found["global_batch_size"], found["beta"]) == (1e-5, 8, 0.2)
    assert found["val_set_size"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_copy_of_a_preset_means_what_the_preset_does(recipe, tmp_path):
    cls = load_recipe(recipe, "config").Settings
    data = ["--data_path", "x"] if recipe == "sft_llama_fsdp" else []
    for name, file in cls.presets().items():
        assert parse(cls, "--config", shutil.copy(file, tmp_path), *data) == parse(cls, "--config", name, *data)


@pytest.mark.parametrize(("line", "seed"), [("presets_inherit: true", 5), ("", 0)])
def test_presets_take_the_defaults_only_in_a_recipe_that_says_so(tmp_path, line, seed):
    class Settings(TrainSettings):
        pass

    Settings.folder = tmp_path
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/default.yaml").write_text(f"seed: 5\n{line}")
    for file in ("configs/long.yaml", "mine.yaml"):
        (tmp_path / file).write_text("seq_len: 9")
    assert parse(Settings, "--config", "long")["seed"] == seed
    assert parse(Settings, "--config", tmp_path / "mine.yaml")["seed"] == Settings().seed == 5


def test_a_run_that_began_from_a_partial_file_in_an_earlier_release_keeps_its_values(tmp_path):
    cls, run = load_recipe("pretrain_gpt", "config").Settings, tmp_path / "run"
    (tmp_path / "mine.yaml").write_text("depth: 1")
    command = ("--config", tmp_path / "mine.yaml", "--output_dir", run)
    assert parse(cls, *command)["optimizer"] == "muon"
    shutil.copytree(ROOT / "tests/formats/run-v2/run", run)
    found = parse(cls, *command)
    assert (found["optimizer"], found["learning_rate"], found["seq_len"]) == ("adamw", 3e-4, 1024)


def test_a_run_that_begins_from_a_partial_file_continues_with_the_recipes_defaults(tmp_path):
    (tmp_path / "mine.yaml").write_text("{depth: 1, seq_len: 8, train_steps: 2, sample_tokens: 0, output_dir: run}")
    (tmp_path / "text.txt").write_text("some text " * 400)
    command = ("recipes/pretrain_gpt/train.py", "--config", "mine.yaml", "--train_path", "text.txt")
    run_script(*command, "--stop_after_steps", 1, cwd=tmp_path).ok()
    assert "after step 1" in run_script(*command, cwd=tmp_path).ok().stderr
    assert read_run_file(tmp_path / "run")[0]["optimizer"] == "muon"


def test_a_run_file_may_hold_both_ways_of_saying_a_thing(tmp_path):
    cls = load_recipe("dpo", "config").Settings
    stored = parse(cls, "--lora_adapter", "adapter")
    write_run_file(tmp_path, cls(lora_adapter="adapter").model_dump(mode="json"), {})
    assert parse(cls, "--config", tmp_path / "run.yaml") == stored


def test_an_empty_path_is_refused_by_every_script():
    classes = {ExportFlags, TalkFlags, GenerateFlags}
    for file in ROOT.glob("recipes/*/*.py"):
        found = vars(load_recipe(file.parent.name, file.stem)).values()
        classes |= {cls for cls in found if isinstance(cls, type) and issubclass(cls, Flags)}
    path = re.compile(
        r".*(_path|_dir|_config|_model|_dataset|_adapter|_from|checkpoint|tokenizer|_template)|model_name"
    )
    checked = 0
    for cls in classes:
        needed = [f"--{name}=x" for name, field in cls.model_fields.items() if field.is_required()]
        for name in filter(path.fullmatch, cls.model_fields.keys() - {"wandb_log_model", "d_model"}):
            with pytest.raises(UserError, match=f"--{name} .*is empty"):
                parse_flags(cls, [*needed, f"--{name}", ""])
            checked += 1
    assert checked > 50


@pytest.mark.parametrize(
    ("recipe", "flag", "why"),
    [
        *[("reward_model", flag, "reads no images") for flag in ("train_vision=true", "processor_kwargs=size=1")],
        *[("reward_model", flag, "reads no images") for flag in ("fetch_images=true", "image_cache_gb=1")],
        *[(recipe, "lora_dropout=0.1", "all dropout off") for recipe in ("distill", "dpo", "grpo", "reward_model")],
        ("distill", "wandb_log_samples=true", "has no rewards"),
        ("esft_deepseek_moe", "export_dtype=float32", "always float32"),
    ],
)
def test_a_flag_that_a_recipe_never_uses_is_refused_and_is_not_in_its_help(recipe, flag, why):
    cls, name = load_recipe(recipe, "config").Settings, flag.partition("=")[0]
    with pytest.raises(UserError, match=f"--{name} would have no effect: .*{why}"):
        parse(cls, f"--{flag}")
    assert not re.search(f"^  --{name} ", help_text(cls, [], "train.py", ""), re.MULTILINE)

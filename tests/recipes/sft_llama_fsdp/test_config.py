import json

import pytest

from libs.errors import UserError
from libs.training.flags.parsing import parse_flags
from tests.launch import ROOT, load_recipe, read_metrics, run_script
from tests.recipes.sft_llama_fsdp.cases import RECIPE, call, relation_records, write_records

Settings = load_recipe(RECIPE, "config").Settings


def nyt10(*flags, world_size=1):
    return parse_flags(Settings, ["--config", "nyt10", "--data_path", "train.txt", *map(str, flags)], world_size)


def assert_has(settings, **expected):
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize("preset", Settings.presets())
def test_every_preset_parses_and_gives_way_to_deepspeed(preset):
    flags = ["--config", preset, "--data_path", "x", "--deepspeed_config", "zero3", "--quantize", "none"]
    settings = parse_flags(Settings, flags)
    assert settings.fsdp is None and settings.deepspeed_file == str(ROOT / "recipes" / RECIPE / "configs/zero3.json")


def test_nyt10_has_the_originals_defaults():
    settings = nyt10()
    assert_has(settings, base_model="meta-llama/Llama-2-7b-hf", seed=15, num_epochs=1, micro_batch_size=2)
    assert_has(settings, learning_rate=2e-5, lr_scheduler="cosine", min_lr_ratio=0, warmup_ratio=0.06)
    assert_has(settings, weight_decay=1e-4, adam_beta1=0.9, adam_beta2=0.95, grad_clip=1)
    assert_has(settings, activation_checkpointing=True, save_interval=500, keep_checkpoints=2, val_set_size=0)
    assert_has(settings, sharding="shard_grad_op", offload=True, smart_embedding=False)
    assert nyt10("--gradient_accumulation_steps", 4).batch_size_on(3) == 2 * 4 * 3


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--do_eval"], {"val_set_size": 1000, "eval_micro_batch_size": 4, "eval_interval": 500}),
        (["--val_set_size", 7, "--save_steps", 9], {"val_set_size": 7, "eval_interval": 9, "save_interval": 9}),
        (["--do_eval", "False", "--val_set_size", 7], {"val_set_size": 0}),
        (["--do_train", "False", "--do_eval", "True"], {"eval_only": True}),
        (["--gradient_checkpointing", "False"], {"activation_checkpointing": False}),
        (["--lr_scheduler_type", "constant"], {"lr_scheduler": "constant", "warmup_ratio": 0}),
        (["--lr_scheduler_type", "constant_with_warmup"], {"lr_scheduler": "constant", "warmup_ratio": 0.06}),
        (["--fsdp", "hybrid_shard auto_wrap"], {"sharding": "hybrid_shard", "offload": False}),
        (["--fsdp", "", "--deepspeed_config", "ds.json"], {"fsdp": None, "deepspeed_file": "ds.json"}),
        (["--fsdp", ""], {"sharding": "replicate"}),
        (["--wandb_project", "p", "--wandb_watch", "all", "--wandb_log_model", "true"], {"wandb_watch": "all"}),
    ],
)
def test_an_original_flag_keeps_its_meaning(flags, expected):
    assert_has(nyt10(*flags), **expected)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--fsdp", "full_shard", "--deepspeed_config", "ds.json"], "exclude each other"),
        (["--do_train", "False"], "nothing to do"),
        (["--deepspeed_config", "ds.json", "--fsdp_config", "fsdp.json"], "does not use FSDP"),
        (["--wandb_watch", "all"], "add --wandb_project"),
    ],
)
def test_original_flags_that_contradict_each_other_are_refused(flags, cause):
    with pytest.raises(UserError, match=cause):
        nyt10(*flags)


def test_the_original_command_line_trains_and_names_the_fsdp_keys_that_do_nothing(inputs, tmp_path):
    options = {"fsdp_transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"], "activation_checkpointing": True}
    (tmp_path / "fsdp.json").write_text(json.dumps(options | {"limit_all_gathers": True}))
    flags = ["--config", "nyt10", "--base_model", inputs["base_model"], "--output_dir", tmp_path / "run"]
    flags += ["--data_path", write_records(tmp_path / "train.txt", relation_records(12))]
    flags += ["--do_eval", "True", "--val_set_size", 4, "--smart_embedding", "True", "--save_steps", 1]
    flags += ["--fsdp_config", tmp_path / "fsdp.json", "--gradient_checkpointing", "False"]
    log = run_script(f"recipes/{RECIPE}/train.py", *flags, nproc=2).ok().stderr
    assert log.count('"limit_all_gathers" has no effect') == 1
    assert len(read_metrics(tmp_path / "run")) == len(read_metrics(tmp_path / "run", "eval_loss")[1:]) == 2
    stored = parse_flags(Settings, ["--config", str(tmp_path / "run" / "run.yaml")])
    assert_has(stored, global_batch_size=4, activation_checkpointing=True, fsdp_wrap=["LlamaDecoderLayer"])
    assert "do_eval" not in (tmp_path / "run" / "run.yaml").read_text()


def test_resume_from_checkpoint_takes_a_checkpoint_or_a_final_adapter(inputs, tmp_path, capsys):
    flags = {"config": "nyt10", "fsdp": "", "learning_rate": 0.01, "do_eval": True, "val_set_size": 3, **inputs}
    whole, parts, lora = tmp_path / "whole", tmp_path / "parts", {"lora_rank": 2}
    call("train", **flags | lora, output_dir=whole)
    call("train", **flags | lora, output_dir=parts, stop_after_steps=2)
    checkpoint = parts / "checkpoints" / "step-2"
    call("train", **flags | lora, output_dir=tmp_path / "branch", resume_from_checkpoint=checkpoint)
    call("train", **flags | lora, output_dir=parts, resume_from_checkpoint=checkpoint)
    assert read_metrics(parts) == read_metrics(whole) and read_metrics(tmp_path / "branch") == read_metrics(whole)[2:]
    with pytest.raises(UserError, match="has gone on past"):
        call("train", **flags | lora, output_dir=parts, resume_from_checkpoint=checkpoint)

    call("train", **flags, output_dir=tmp_path / "more", resume_from_checkpoint=whole)
    assert read_metrics(tmp_path / "more")[0] < read_metrics(whole)[0] - 0.05
    call("train", **flags, do_train=False, resume_from_checkpoint=whole)
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(read_metrics(whole, "eval_loss")[-1], rel=1e-5)

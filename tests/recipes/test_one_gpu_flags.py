"""Each combination of the flags that save memory gives the reference loss, or is refused by name.

The references are peft on transformers' model, which bitsandbytes quantizes, and torchao's optimizer.
"""

import copy
import math
from itertools import combinations

import pytest
import torch
from peft import PeftModel
from pytest import approx
from safetensors.torch import load_file

from libs.errors import UserError
from libs.training.flags.parsing import parse_flags
from tests.launch import load_recipe, read_metrics, run_script
from tests.recipes.dpo import cases as dpo
from tests.recipes.dpo.test_losses import train_on_ranks
from tests.recipes.grpo import cases as grpo
from tests.recipes.sft_llama_fsdp import cases as sft
from tests.recipes.sft_llama_fsdp.cases import call, history_of, write_records
from tests.tiny_models import load_reference, save_tiny_model
from tests.tiny_moe import save_tiny_moe
from tests.tiny_nf4 import load_nf4, round_experts

slow = pytest.mark.slow
FLAGS = {
    "q": {"quantize": "nf4"},
    "8": {"optimizer": "adamw_8bit"},
    "o": {"activation_checkpointing": True, "activation_offload": True},
    "a": {"micro_batch_size": "auto"},
}
ENGINES = {
    "alone": (1, {}),
    "ddp": (2, {"fsdp": "none"}),
    "fsdp": (2, {"fsdp": "full_shard"}),
    "fsdp_offload": (2, {"fsdp": "shard_grad_op offload"}),
    "zero": (2, {"deepspeed_config": "zero2"}),
}
# Every recipe and every engine meets every pair of flags, and has each flag without the others' help somewhere.
MATRIX = {
    "sft": {
        "alone": ["q8oa", "q", "8"],
        "ddp": ["q8oa"],
        "fsdp": ["q8oa", "qa"],
        "fsdp_offload": ["q8oa"],
        "zero": ["oa"],
    },
    "dpo": {"alone": ["q8oa", "o"], "ddp": ["q8oa", "8a"], "fsdp": ["q8oa"], "zero": ["oa"]},
    "grpo": {"alone": ["q8oa", "a"], "ddp": ["qo"], "fsdp": ["q8oa", "8o"]},
}
RECORDS = {"sft": sft.conversations(), "dpo": dpo.pairs(), "grpo": grpo.prompts()}
# With this rank and width, lora_A has 4,096 elements, so that its state is in 8 bits, in the same blocks as torchao's.
WIDTH, RANK = 256, 16


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """For each recipe, the flags of a run that trains an adapter further. In that adapter, no factor is zero."""
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "reward.py").write_text(grpo.REWARD)
    base = save_tiny_model(folder / "base", hidden_size=WIDTH, intermediate_size=64, initializer_range=0.03)
    flags = {"sft": sft.COMMON, "dpo": dpo.DPO, "grpo": grpo.GRPO | {"reward": f"{folder}/reward.py:spread"}}
    for recipe, records in RECORDS.items():
        data = write_records(folder / f"{recipe}.jsonl", records)
        flags[recipe] = flags[recipe] | {"base_model": base, "data_path": data}
    lora = {"lora_rank": RANK, "lora_targets": "k_proj,v_proj,up_proj"}
    call("train", **flags["sft"], **lora, train_steps=1, output_dir=folder / "adapter")
    return {recipe: each | {"lora_adapter": folder / "adapter"} for recipe, each in flags.items()}


def flags_of(letters):
    return {name: value for letter in letters for name, value in FLAGS[letter].items()}


def reference_history(recipe, flags, monkeypatch):
    from torchao.optim import AdamW8bit

    base = round_experts(load_nf4(flags["base_model"])) if "quantize" in flags else load_reference(flags["base_model"])
    model = PeftModel.from_pretrained(base, flags["lora_adapter"], is_trainable=True)
    with monkeypatch.context() as patch, torch.compiler.set_stance("force_eager"):
        if "optimizer" in flags:
            patch.setattr(torch.optim, "AdamW", AdamW8bit)
        if recipe == "grpo":
            return grpo.train_by_formula(model, grpo.logged_groups(flags["output_dir"]), sft.BATCH)
        if recipe == "dpo":
            return dpo.train_by_formula(model, RECORDS["dpo"], copy.deepcopy(model))
        return sft.train_reference(model, RECORDS["sft"])


def train_and_compare(runs, ranks, monkeypatch):
    if ranks > 1:
        train_on_ranks([flags for _, flags in runs], ranks)
    for recipe, flags in runs:
        if ranks == 1:
            call("train", **flags)
        expected, actual = reference_history(recipe, flags, monkeypatch), history_of(flags["output_dir"])
        assert recipe != "dpo" or actual["loss"][0] == approx(math.log(2), abs=1e-6)
        for key, values in actual.items():
            # As in the recipes' own tests: Adam magnifies the first step's rounding, and GRPO's loss is near 0.
            assert values[0] == approx(expected[key][0], rel=1e-5, abs=2e-6), (flags["output_dir"].name, key)
            assert values == approx(expected[key], rel=2e-4, abs=2e-6), (flags["output_dir"].name, key)


def test_the_matrix_has_every_pair_of_flags_in_every_recipe_and_on_every_engine_that_takes_them():
    pairs = set(combinations(FLAGS, 2))
    by_engine = [
        [case for row in MATRIX.values() for case in row.get(engine, [])] for engine in ENGINES.keys() - {"zero"}
    ]
    for cases in by_engine + [[case for each in row.values() for case in each] for row in MATRIX.values()]:
        assert {pair for case in cases for pair in combinations(case, 2)} == pairs


def test_all_flags_together_give_the_reference_loss(start, tmp_path, monkeypatch):
    train_and_compare([("sft", start["sft"] | flags_of(FLAGS) | {"output_dir": tmp_path})], 1, monkeypatch)


@slow
@pytest.mark.parametrize("engine", ENGINES)
def test_each_combination_gives_the_reference_loss(start, tmp_path, monkeypatch, engine):
    ranks, layout = ENGINES[engine]
    runs = [
        (recipe, start[recipe] | layout | flags_of(letters) | {"output_dir": tmp_path / f"{recipe}-{letters}"})
        for recipe, row in MATRIX.items()
        for letters in row.get(engine, [])
    ]
    train_and_compare(runs, ranks, monkeypatch)


@slow
def test_nf4_experts_give_the_reference_loss_on_three_ranks(start, tmp_path, monkeypatch):
    flags = sft.COMMON | {"base_model": save_tiny_moe(tmp_path / "base", "deepseek_v3", num_hidden_layers=2)}
    flags |= {"data_path": start["sft"]["data_path"], "quantize": "nf4"}
    call("train", **flags, lora_rank=2, lora_targets="all-linear,experts", train_steps=1, output_dir=tmp_path / "start")
    flags |= {"lora_adapter": tmp_path / "start"}
    runs = [flags | flags_of(letters) | {"output_dir": tmp_path / letters} for letters in ("a", "o")]
    train_and_compare([("sft", each) for each in runs], 3, monkeypatch)


@slow
def test_a_run_with_all_flags_resumes_bit_for_bit_and_on_other_ranks(start, tmp_path):
    flags = start["sft"] | flags_of(FLAGS)
    whole, resumed, moved = (flags | {"output_dir": tmp_path / name} for name in ("whole", "resumed", "moved"))
    train_on_ranks([whole, resumed | {"stop_after_steps": 1}, resumed, moved | {"stop_after_steps": 1}], 2)
    call("train", **moved)
    adapters = [(tmp_path / name / "adapter_model.safetensors") for name in ("whole", "resumed")]
    assert all(map(torch.equal, *(load_file(file).values() for file in adapters)))
    assert read_metrics(tmp_path / "moved") == approx(read_metrics(tmp_path / "whole"), rel=1e-5)


@slow
@pytest.mark.parametrize(
    ("recipe", "flags", "layout"),
    [
        ("pretrain_gpt", "--d_model 64 --num_layers 1 --num_heads 2 --sample_tokens 0", "--ddp_sharding_level 3"),
        ("picotron_tp", "--hidden_size 96 --intermediate_size 64 --num_hidden_layers 2", "--pp_size 2"),
    ],
)
def test_pretraining_with_8_bit_state_has_the_same_loss_on_two_ranks(tmp_path, recipe, flags, layout):
    flags += " --seq_len 24 --global_batch_size 4 --micro_batch_size auto --train_steps 3 --eval_iters 1"
    flags += " --optimizer adamw_8bit --device cpu --dtype float32 --output_dir"
    script = f"recipes/{recipe}/train.py"
    run_script(script, *flags.split(), tmp_path / "one").ok()
    run_script(script, *flags.split(), tmp_path / "two", *layout.split(), nproc=2).ok()
    losses = read_metrics(tmp_path / "one")
    assert losses[-1] < losses[0] and read_metrics(tmp_path / "two") == approx(losses, rel=1e-5)


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        *(
            (recipe, flags, message)
            for recipe in ("sft_llama_fsdp", "dpo", "grpo")
            for flags, message in [
                ("--quantize nf4 --lora_rank 0", "--quantize nf4 .* Add --lora_rank"),
                ("--quantize nf4 --lora_rank 4 --deepspeed_config zero2", "--quantize nf4 .* --deepspeed_config"),
                ("--optimizer adamw_8bit --deepspeed_config zero2", "--optimizer adamw_8bit .* --deepspeed_config"),
            ]
        ),
        ("picotron_tp", "--optimizer adamw_8bit --tp_size 2", "--optimizer adamw_8bit .* --tp_size"),
        *((recipe, "--quantize nf4", "--quantize") for recipe in ("esft_deepseek_moe", "pretrain_gpt", "picotron_tp")),
    ],
)
def test_the_other_combinations_are_refused_by_name(recipe, flags, message):
    with pytest.raises(UserError, match=message):
        parse_flags(load_recipe(recipe, "config").Settings, flags.split())

"""Updates that are far below a bf16 rounding step count, in training and in what is exported.

The base models are stored in bf16, as published ones are. What a model has learnt is measured by transformers in fp32.
"""

import math

import pytest
import torch
from peft import PeftModel
from pytest import approx
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from libs.data import Forest
from libs.finetuning import ModelSource, build_engine
from libs.finetuning.export import ExportFlags, run_export
from libs.finetuning.settings import FinetuneSettings
from libs.generation.snapshot import snapshot
from libs.kernels import Kernels
from libs.parallel import Mesh
from libs.training import open_checkpoint
from libs.training.checkpoints.stored_weights import StoredWeights
from libs.training.checkpoints.zero_state import ZeroCheckpoint
from tests.launch import read_metrics
from tests.recipes.dpo.cases import DPO, encode_side, pairs
from tests.recipes.grpo.cases import GRPO, REWARD, prompts
from tests.recipes.sft_llama_fsdp.cases import call, conversations, history_of, train_each, write_records
from tests.tiny_families import save_family
from tests.tiny_models import random_branches, reference_loss, save_tiny_model

PAIRS = pairs(6)


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    base = save_tiny_model(folder / "base", dtype=torch.bfloat16, hidden_size=128, intermediate_size=256)
    inputs = {"base_model": base, "data_path": write_records(folder / "pairs.jsonl", PAIRS)}
    return DPO | inputs | {"train_steps": 4, "learning_rate": 2e-6, "weight_decay": 0}


@pytest.fixture(scope="module")
def runs(flags, tmp_path_factory):
    folders = {dtype: tmp_path_factory.mktemp(dtype) for dtype in ("float32", "bfloat16", "float16")}
    for dtype, folder in folders.items():
        call("train", **flags | {"dtype": dtype, "output_dir": folder})
    return folders


@pytest.fixture(scope="module")
def expected(flags, runs):
    """The margin of the fp32 run's own weights."""
    model = load(flags["base_model"])
    model.load_state_dict(open_checkpoint(runs["float32"]).weights(), strict=False)
    return margin(model, flags)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def margin(model, flags):
    def lead(model):
        rejected, chosen = ([encode_side(pair, side) for pair in PAIRS] for side in ("rejected", "chosen"))
        return float(reference_loss(model, rejected) - reference_loss(model, chosen))

    return flags["beta"] * (lead(model) - lead(load(flags["base_model"]))) / len(PAIRS)


def export(checkpoint, folder, **options):
    run_export(ExportFlags(checkpoint=str(checkpoint), output_dir=str(folder), **options))
    return folder


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def change_in(folder, base):
    trained = weights_of(folder)
    return torch.cat([(trained[name].float() - weight.float()).flatten() for name, weight in weights_of(base).items()])


def assert_equal_weights(actual, expected):
    assert actual.keys() == expected.keys() and all(torch.equal(actual[name], expected[name]) for name in actual)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_default_export_has_what_fp32_learns(flags, runs, expected, dtype, tmp_path):
    assert read_metrics(runs[dtype])[0] == approx(math.log(2), rel=1e-6)
    exported = weights_of(runs[dtype])
    assert {weight.dtype for weight in exported.values()} == {torch.bfloat16}
    if dtype != "float16":  # That run skips its first steps, while it finds its loss scale.
        assert margin(load(runs[dtype]), flags) == approx(expected, rel=0.2)
    assert_equal_weights(weights_of(export(open_checkpoint(runs[dtype]).path, tmp_path / "again")), exported)


def test_rounding_to_the_nearest_would_lose_that(flags, runs, expected):
    model = load(flags["base_model"])
    model.load_state_dict(open_checkpoint(runs["float32"]).weights(), strict=False)
    assert margin(model.bfloat16().float(), flags) < 0.2 * expected


def test_an_fp32_export_of_a_bf16_run_has_the_matrices_that_were_evaluated(runs, tmp_path):
    wide = weights_of(export(runs["bfloat16"], tmp_path / "wide", export_dtype="float32"))
    for name, weight in weights_of(runs["bfloat16"]).items():
        assert weight.ndim == 1 or torch.equal(weight.float(), wide[name])


def test_an_fp32_model_keeps_its_updates_when_it_is_converted(flags, runs, expected, tmp_path):
    wide = export(runs["float32"], tmp_path / "wide", export_dtype="float32")
    assert margin(load(export(wide, tmp_path / "narrow", export_dtype="bfloat16")), flags) == approx(expected, rel=0.2)


def test_a_run_in_bf16_resumes_bit_for_bit(flags, runs, tmp_path):
    call("train", **flags | {"dtype": "bfloat16", "output_dir": tmp_path, "stop_after_steps": 2})
    call("train", **flags | {"dtype": "bfloat16", "output_dir": tmp_path})
    assert history_of(tmp_path) == history_of(runs["bfloat16"])
    assert_equal_weights(weights_of(tmp_path), weights_of(runs["bfloat16"]))


@pytest.mark.parametrize(
    ("first", "second"), [("float32", "bfloat16"), ("bfloat16", "bfloat16"), ("bfloat16", "float32")]
)
def test_init_from_keeps_the_earlier_updates_and_adds_its_own(flags, runs, expected, tmp_path, first, second):
    call("train", **flags | {"dtype": second, "output_dir": tmp_path}, init_from=runs[first], init_mode="weights")
    assert read_metrics(tmp_path)[0] == approx(math.log(2), abs=0.012)  # The reference holds its norms in bf16.
    assert margin(load(tmp_path), flags) == approx(2 * expected, rel=0.2)


def test_a_merged_adapter_does_what_the_adapter_does(flags, tmp_path):
    lora = {"lora_rank": 8, "lora_targets": "q_proj,v_proj,up_proj,down_proj", "learning_rate": 2e-5}
    call("train", **flags | lora, output_dir=(run := tmp_path / "run"))
    expected = margin(PeftModel.from_pretrained(load(flags["base_model"]), run), flags)
    merged = export(run, tmp_path / "merged", merge=True)
    assert margin(load(merged), flags) == approx(expected, rel=0.25)
    for name, weight in weights_of(flags["base_model"]).items():
        assert torch.equal(weight, weights_of(merged)[name]) == (name.split(".")[-2] not in lora["lora_targets"])

    sampler, model = snapshot(ModelSource.open(str(run)).load(Kernels("torch"), torch.bfloat16, 32)), load(merged)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.weight.data = sampler.get_submodule(name).weight.float()
    assert margin(model, flags) == approx(expected, rel=0.25)


def test_grpo_starts_at_its_reference_in_bf16(flags, runs, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    grpo = GRPO | {"base_model": flags["base_model"], "data_path": write_records(tmp_path / "p.jsonl", prompts(6))}
    grpo |= {"reward": f"{tmp_path}/reward.py:spread", "beta": 0.1, "train_steps": 2, "dtype": "bfloat16"}
    for name, start in {"base": {}, "run": {"init_from": runs["float32"], "init_mode": "weights"}}.items():
        call("train", **grpo | start | {"learning_rate": 2e-6, "output_dir": tmp_path / name})
        first, second = read_metrics(tmp_path / name, "kl")
        assert first == 0 and second > 0


def test_esft_learns_in_bf16_and_its_merge_keeps_what_fp32_learns(flags, tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 128, "n_routed_experts": 4}
    base, records = save_family(tmp_path / "base", "deepseek_v3", torch.bfloat16, **sizes), conversations(6)
    esft = {"base_model_path": base, "train_dataset": write_records(tmp_path / "task.jsonl", records)}
    esft |= {"general_dataset": write_records(tmp_path / "text.jsonl", conversations(12))}
    esft |= {"train_steps": 4, "learning_rate": 4e-6, "val_set_size": 0, "seq_len": 128, "top_p": 1, "device": "cpu"}
    changes = {}
    for dtype in ("float32", "bfloat16"):
        call("train", "esft_deepseek_moe", **esft, dtype=dtype, output_dir=tmp_path / dtype)
        changes[dtype] = change_in(export(tmp_path / dtype, tmp_path / f"{dtype}-merged"), base)
    exact = change_in(export(tmp_path / "float32", tmp_path / "exact", export_dtype="float32"), base)
    assert [float(change @ exact / (exact @ exact)) for change in changes.values()] == approx([1, 1], abs=0.2)


def test_picotron_continues_a_pretrained_model_at_a_tiny_rate(flags, tmp_path):
    base, text = flags["base_model"], write_records(tmp_path / "text.jsonl", [{"text": "the cat is at sea " * 40}] * 8)
    picotron = {"model_name": base, "pretrained": True, "train_path": text, "seq_len": 32, "global_batch_size": 4}
    picotron |= {"train_steps": 4, "learning_rate": 4e-6, "weight_decay": 0, "device": "cpu"}
    call("train", "picotron_tp", **picotron, dtype="float32", export_dtype="float32", output_dir=tmp_path / "exact")
    exact = change_in(tmp_path / "exact", base)
    for dtype in ("float32", "bfloat16"):
        call("train", "picotron_tp", **picotron, dtype=dtype, output_dir=tmp_path / dtype)
        assert change_in(tmp_path / dtype, base) @ exact / (exact @ exact) == approx(1, abs=0.15)


def test_every_layout_starts_from_the_same_master_weights(flags, tmp_path):
    """The rate is too small to change an fp32 number, so a checkpoint shows where each weight started."""
    layouts = [{"fsdp": "none"}, {"fsdp": "full_shard"}, {"deepspeed_config": "zero2"}, {"deepspeed_config": "zero3"}]
    flags = flags | {"preview_tokens": None, "dtype": "bfloat16", "train_steps": 1, "learning_rate": 1e-30}
    call("train", **flags, output_dir=tmp_path / "alone")
    train_each([flags | each | {"output_dir": tmp_path / str(index)} for index, each in enumerate(layouts)], ranks=2)
    masters, base = dict(StoredWeights(open_checkpoint(tmp_path / "alone").path)), weights_of(flags["base_model"])
    assert all(torch.equal(masters[name], weight.float()) == (weight.ndim == 1) for name, weight in base.items())
    for index, layout in enumerate(layouts):
        checkpoint = open_checkpoint(tmp_path / str(index))
        assert_equal_weights(dict((StoredWeights if "fsdp" in layout else ZeroCheckpoint)(checkpoint.path)), masters)
        assert_equal_weights(weights_of(checkpoint.run_dir), base)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v3", "gpt_oss", "nemotron_h", "lfm2"])
def test_dithering_leaves_the_first_forward_pass_as_it_was(tmp_path, family):
    settings = FinetuneSettings(base_model=str(save_family(tmp_path, family, torch.bfloat16)), dtype="bfloat16")
    model, read = ModelSource(settings).build(Kernels("torch"), torch.bfloat16, 64)
    engine, forest = build_engine(model, read, settings, Mesh.from_env("cpu")), Forest.of(random_branches())
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        before = model(forest, output="log_probs")
        engine.dither_weights()
        assert torch.equal(model(forest, output="log_probs"), before)
    assert engine.scalar_state()["from_16_bits"]

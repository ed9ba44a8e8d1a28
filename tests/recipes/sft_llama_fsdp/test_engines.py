"""Every engine and layout gives the run of a plain transformers loop that takes one example at a time."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from tests.launch import read_metrics
from tests.recipes.sft_llama_fsdp.cases import (
    COMMON,
    call,
    conversations,
    history_of,
    mean_loss,
    train_each,
    train_reference,
    write_records,
)
from tests.tiny_models import assert_near, load_patched, load_reference, save_tiny_model

slow = pytest.mark.slow
PLAIN = {"share_prefixes": False}
DEV = conversations(7, seed=1)
LORA = {"lora_rank": 4, "lora_targets": "all-linear,lm_head"}


@pytest.fixture(scope="module")
def run_flags(inputs, tmp_path_factory):
    dev_path = write_records(tmp_path_factory.mktemp("dev") / "dev.jsonl", DEV)
    return inputs | {"dev_path": dev_path, "num_epochs": 2}


def trained_reference(base_model):
    model = load_reference(base_model)
    return model, train_reference(model, conversations(), epochs=2)


@pytest.fixture(scope="module")
def reference(inputs):
    return trained_reference(inputs["base_model"])


def assert_same_run(folder, reference, load=load_reference):
    model, history = reference
    for key, values in history_of(folder).items():
        assert values == pytest.approx(history[key], rel=1e-5), f"{key} of {folder.name}"
    assert max(history["grad_norm"]) > COMMON["grad_clip"]
    assert read_metrics(folder, "eval_loss")[-1] == pytest.approx(mean_loss(model, DEV).item(), rel=1e-5)
    ids = torch.arange(40)[None]
    assert_near(load(folder)(ids).logits, model(ids).logits, name=folder.name)


def check_layouts(tmp_path, run_flags, reference, ranks, layouts, env=None):
    folders = [tmp_path / "-".join(f"{name}={value}" for name, value in layout.items()) for layout in layouts]
    runs = [run_flags | layout | {"output_dir": folder} for layout, folder in zip(layouts, folders, strict=True)]
    train_each(runs, ranks, env)
    for folder in folders:
        assert_same_run(folder, reference)
        assert "lm_head.weight" not in load_file(folder / "model.safetensors")  # It is still tied.


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (1, [{"micro_batch_size": 8}, PLAIN, {"fsdp": "offload"}]),
        (2, [{"fsdp": "full_shard", "preview_tokens": 3}, {"fsdp": "shard_grad_op"} | PLAIN, {"fsdp": "none"}]),
        (3, [{"fsdp": "full_shard"} | PLAIN, {"fsdp": "shard_grad_op offload", "activation_checkpointing": True}]),
        pytest.param(2, [{"fsdp": "no_shard"}, {"fsdp_wrap": "LlamaMLP,LlamaDecoderLayer"}], marks=slow),
    ],
)
def test_fsdp_equals_the_plain_loop(tmp_path, run_flags, reference, ranks, layouts):
    check_layouts(tmp_path, run_flags, reference, ranks, layouts)


@slow
def test_hybrid_sharding_over_two_nodes_equals_the_plain_loop(tmp_path, run_flags, reference):
    check_layouts(tmp_path, run_flags, reference, 4, [{"fsdp": "hybrid_shard"}], env={"LOCAL_WORLD_SIZE": 2})


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [{"deepspeed_config": "zero2"} | PLAIN, {"deepspeed_config": "zero3", "preview_tokens": 3}]),
        pytest.param(1, [{"deepspeed_config": "zero2_offload"}, {"deepspeed_config": "zero3"} | PLAIN], marks=slow),
        pytest.param(
            3,
            [{"deepspeed_config": "zero1"}, {"deepspeed_config": "zero3_offload", "activation_checkpointing": True}],
            marks=slow,
        ),
    ],
)
def test_zero_equals_the_plain_loop(tmp_path, run_flags, reference, ranks, layouts):
    check_layouts(tmp_path, run_flags, reference, ranks, layouts)
    [*_, last] = sorted(path for path in tmp_path.iterdir())
    call("export", checkpoint=last / "checkpoints" / "step-6", output_dir=tmp_path / "again")
    exported, again = (load_file(folder / "model.safetensors") for folder in (last, tmp_path / "again"))
    assert all(torch.equal(again[name], tensor) for name, tensor in exported.items())


@slow
def test_qwen_and_mistral_equal_the_plain_loop_when_sharded(tmp_path, run_flags):
    bases = [save_tiny_model(tmp_path / family, family) for family in ("qwen3", "mistral")]
    train_each([run_flags | {"base_model": base, "output_dir": f"{base}-run"} for base in bases], ranks=2)
    for base in bases:
        assert_same_run(tmp_path / f"{base.name}-run", trained_reference(base))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("engine", [{"fsdp": "full_shard"}, pytest.param({"deepspeed_config": "zero3"}, marks=slow)])
def test_sharded_lora_equals_pefts_plain_loop(tmp_path, run_flags, engine):
    from libs.models import Pretrained, export_trained
    from libs.models.lora import Lora

    base = run_flags["base_model"]
    start = load_patched(base, Lora(4, 8, targets=("all-linear", "lm_head")))
    weights = [(name, parameter) for name, parameter in start.named_parameters() if parameter.requires_grad]
    export_trained(start, Pretrained(base), weights, tmp_path / "start")
    model = PeftModel.from_pretrained(load_reference(base), tmp_path / "start", is_trainable=True)
    reference = model, train_reference(model, conversations(), epochs=2)

    train_each([run_flags | LORA | engine | {"output_dir": tmp_path / "run"}], ranks=2)
    assert_same_run(tmp_path / "run", reference, lambda folder: PeftModel.from_pretrained(load_reference(base), folder))
    call("export", checkpoint=tmp_path / "run" / "checkpoints" / "step-6", output_dir=tmp_path / "merged", merge=True)
    assert_same_run(tmp_path / "run", reference, lambda _: load_reference(tmp_path / "merged"))


@slow
def test_adafactor_and_muon_give_the_single_process_result_when_sharded(tmp_path, inputs):
    for ranks in (1, 3):
        runs = [{"optimizer": name, "output_dir": tmp_path / f"{name}{ranks}"} for name in ("adafactor", "muon")]
        runs[0]["adam_eps"] = None
        train_each([inputs | run for run in runs], ranks)
    for name in ("adafactor", "muon"):
        for key, values in history_of(tmp_path / f"{name}3").items():
            assert values == pytest.approx(history_of(tmp_path / f"{name}1")[key], rel=1e-5)


def test_a_run_continues_on_another_layout(tmp_path, run_flags, reference):
    flags = run_flags | {"output_dir": tmp_path}
    train_each([flags | {"stop_after_steps": 2, "fsdp": "full_shard"}], ranks=2)
    call("train", **COMMON | flags | {"micro_batch_size": 3} | PLAIN)
    assert_same_run(tmp_path, reference)


@slow
def test_lora_in_bf16_shards_its_frozen_and_trained_weights_together(tmp_path, inputs):
    flags = inputs | LORA | {"dtype": "bfloat16", "preview_tokens": 2}
    engines = {"fsdp": {"fsdp": "full_shard"}, "zero": {"deepspeed_config": "zero3"}}
    train_each([flags | engine | {"output_dir": tmp_path / name} for name, engine in engines.items()], ranks=2)
    call("train", **COMMON | inputs | LORA, output_dir=tmp_path / "fp32")
    for name in engines:
        for key, values in history_of(tmp_path / name).items():
            assert values == pytest.approx(history_of(tmp_path / "fp32")[key], rel=0.03), (name, key)


@slow
def test_each_engine_starts_from_the_weights_that_the_other_saved(tmp_path, run_flags):
    start = {}
    for index, engine in enumerate([{}, {"deepspeed_config": "zero2"}, {}]):
        folder = tmp_path / str(index)
        train_each([run_flags | engine | start | {"output_dir": folder}], ranks=1)
        if start:
            before = read_metrics(start["init_from"], "eval_loss")
            assert before[0] > before[-1] == pytest.approx(read_metrics(folder, "eval_loss")[0], rel=1e-5)
        start = {"init_from": folder, "init_mode": "weights"}

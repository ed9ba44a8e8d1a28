"""--dry_run and --micro_batch_size auto, as a user calls them."""

import json
import shlex

import pytest
import torch
from transformers import AutoConfig

from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import CausalLM
from libs.models.lora import Lora, add_lora
from libs.parallel import Mesh
from libs.training import TrainSettings, read_run_file
from libs.training.flags.parsing import parse_flags
from libs.training.planning import memory, speed
from libs.training.planning.choices import fit_to_device
from libs.training.planning.job import Planner
from libs.training.planning.machines import Device, find_gpu
from libs.training.planning.shapes import Shapes
from tests.launch import load_recipe, read_metrics, run_script
from tests.tiny_families import FAMILIES, family_config, family_model
from tests.tiny_models import save_tiny_model, tiny_config

SFT, ESFT, GPT = "sft_llama_fsdp", "esft_deepseek_moe", "pretrain_gpt"
H100 = find_gpu("H100")
_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_8B_PARAMETERS = 8_030_261_248
_TINY_GPT = [
    "--depth",
    "1",
    "--seq_len",
    "32",
    "--global_batch_size",
    "12",
    "--train_steps",
    "3",
    "--sample_tokens",
    "0",
    "--dtype",
    "float32",
]


def settings_of(recipe, flags):
    return parse_flags(load_recipe(recipe, "config").Settings, shlex.split(flags))


@pytest.fixture
def plan(capsys):
    def plan(recipe, flags):
        load_recipe(recipe, "train").train(settings_of(recipe, f"--dry_run {flags}"))
        *text, result = capsys.readouterr().out.splitlines()
        return json.loads(result) | {"text": "\n".join(text)}

    return plan


@pytest.fixture(scope="module")
def llama_8b():
    return CausalLM(AutoConfig.for_model("llama", **_8B), Kernels("torch"))


def job_of(model, flags, gpu="H100"):
    return Planner(model, find_gpu(gpu)).job(settings_of(SFT, f"--dry_run {flags}"))


def test_an_8b_model_is_planned_from_its_config_alone(plan, tmp_path):
    AutoConfig.for_model("llama", **_8B).save_pretrained(tmp_path)
    flags = (
        f"--config llama3_8b --base_model {tmp_path} --data_path /only/on/the/cluster.jsonl --output_dir {tmp_path}/r"
    )
    result = plan(SFT, f"{flags} --plan_ranks 8 --plan_gpu H100")
    assert (result["parameters"], result["world_size"], result["dtype"]) == (_8B_PARAMETERS, 8, "bfloat16")
    assert result["fits"] and "host memory per rank" in result["text"] and "assumptions" in result["text"]
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.parametrize("card", ["12gb", "24gb", "80gb"])
def test_a_preset_fits_its_card_and_a_smaller_one_needs_its_offloading(plan, card, tmp_path):
    AutoConfig.for_model("llama", **_8B).save_pretrained(tmp_path)
    flags = f"--config llama3_8b_{card} --base_model {tmp_path} --plan_gpu {card}"
    assert plan(SFT, flags)["fits"]
    if card != "80gb":
        assert "--activation_offload" in plan(SFT, f"{flags} --activation_offload False")["suggestions"]


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        (SFT, "--base_model {model} --plan_gpu 1.3GB --seq_len 8192 --micro_batch_size 8"),
        (GPT, "--depth 40 --plan_gpu 24GB --plan_ranks 4 --micro_batch_size 16 --gradient_accumulation_steps 2"),
        (GPT, "--depth 40 --plan_gpu T4"),
        ("picotron_tp", "--config llama3_8b --dp_size 4 --seq_len 16384 --global_batch_size 16 --plan_gpu A100-40GB"),
    ],
)
def test_every_suggestion_is_a_command_line_that_fits_and_keeps_the_batch(plan, recipe, flags, tmp_path):
    tiny_config(hidden_size=256).save_pretrained(tmp_path)
    flags = flags.format(model=tmp_path)
    before = plan(recipe, flags)
    assert before["fits"] is False and before["suggestions"]
    for suggestion in before["suggestions"]:
        kept = flags.replace("--gradient_accumulation_steps 2", "") if "global_batch" in suggestion else flags
        after = plan(recipe, f"{kept} {suggestion}")
        assert after["fits"], suggestion
        assert after["tokens_per_step"] == before["tokens_per_step"] or "seq_len" in suggestion


@pytest.mark.parametrize(
    ("flags", "on_gpu", "on_host"),
    [
        ("--fsdp none", 16, 0),
        ("--fsdp no_shard", 16, 0),
        ("--fsdp full_shard", 16 / 32, 0),
        ("--fsdp hybrid_shard", 16 / 8, 0),
        ("--fsdp 'full_shard offload'", 0, 16 / 32),
        ("--deepspeed_config zero1", 2 + 2 + 12 / 32, 0),
        ("--deepspeed_config zero2", 2 + 16 / 32, 0),
        ("--deepspeed_config zero2_offload", 2, 16 / 32),
        ("--deepspeed_config zero3", 18 / 32, 0),
        ("--deepspeed_config zero3_offload", 0, 18 / 32),
    ],
)
def test_each_strategy_keeps_its_bytes_for_a_parameter(llama_8b, flags, on_gpu, on_host):
    job = job_of(llama_8b, f"--plan_ranks 32 --global_batch_size 128 {flags}")
    for parts, expected in (memory.device_memory(job, 0), on_gpu), (memory.host_memory(job), on_host):
        lasting = sum(parts.get(name, 0) for name in ("weights", "gradients", "optimizer"))
        assert lasting / _8B_PARAMETERS == pytest.approx(expected)


def test_ddp_sends_twice_its_gradient_however_many_passes_a_step_has(llama_8b):
    sent = speed.bytes_sent(job_of(llama_8b, "--plan_ranks 8 --fsdp none"), passes=5)
    assert sent["dp"] == pytest.approx(2 * 4 * _8B_PARAMETERS * 7 / 8)


def test_a_suggested_lora_has_the_shapes_of_a_real_one():
    model = CausalLM(tiny_config(), Kernels("torch"))
    imagined = Shapes.of(model, torch.bfloat16, lora_rank=4)
    add_lora(model, Lora(4, 8))
    assert imagined == Shapes.of(model, torch.bfloat16)


def test_the_type_is_the_planned_cards_and_a_cpu_plan_says_so(plan):
    assert plan(GPT, "--depth 1 --dtype auto --plan_gpu T4")["dtype"] == "float16"
    unnamed = plan(GPT, "--depth 1 --dtype auto --plan_ranks 2")
    assert unnamed["dtype"] == "bfloat16" or torch.cuda.is_available()
    assert "this machine's CPU, in float32" in plan(GPT, "--depth 1 --device cpu --dtype float32")["text"]


def test_missing_data_is_an_error_unless_the_plan_is_for_another_machine(plan, tmp_path):
    flags = f"--base_model {save_tiny_model(tmp_path)} --data_path {tmp_path}/absent.jsonl"
    with pytest.raises(UserError, match="no such file"):
        plan(SFT, flags)
    assert "No data was read" in plan(SFT, f"{flags} --plan_gpu H100")["text"]


def test_expert_parallelism_divides_the_experts_and_must_divide_the_ranks(plan, tmp_path):
    tiny_config("qwen3_moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=512).save_pretrained(tmp_path)
    flags = f"--base_model_path {tmp_path} --seq_len 8 --plan_ranks 8 --plan_gpu H100"
    whole, spread = plan(ESFT, flags), plan(ESFT, f"{flags} --ep_size 4")
    assert spread["memory_bytes"][0] < 0.4 * whole["memory_bytes"][0] and spread["bytes_sent"]["ep"] > 0
    with pytest.raises(UserError, match="--ep_size 3 does not divide"):
        plan(ESFT, f"{flags} --ep_size 3")


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_planned_with_the_parameters_of_its_language_model(plan, family, tmp_path):
    family_config(family).save_pretrained(tmp_path)
    result = plan(SFT, f"--base_model {tmp_path} --plan_gpu H100 --seq_len 512")
    assert result["parameters"] == family_model(family, text_only=True).num_parameters() and result["fits"]


def test_auto_takes_the_largest_micro_batch_that_fits(plan):
    flags = "--depth 12 --seq_len 1024 --global_batch_size 512 --plan_gpu 24GB --micro_batch_size"
    rows = plan(GPT, f"{flags} auto")["micro_batch_size"]
    assert [plan(GPT, f"{flags} {count}")["fits"] for count in (rows, rows + 1)] == [True, False]


def test_by_default_a_gpu_takes_a_micro_batch_that_leaves_room_and_a_cpu_takes_1(llama_8b):
    def rows(flags, device=H100):
        settings = settings_of(SFT, f"--lora_rank 16 --seq_len 512 --global_batch_size 512 {flags}")
        return fit_to_device(Planner(llama_8b, device), settings, Mesh(torch.device("cpu"))).micro_batch_size

    assert 0.7 * rows("--micro_batch_size auto") < rows("") < rows("--micro_batch_size auto")
    assert rows("--micro_batch_size 1") == rows("", Device("CPU", 512, is_gpu=False)) == 1


def test_lora_on_several_gpus_sends_only_its_adapters_if_the_frozen_weights_fit(plan, tmp_path):
    AutoConfig.for_model("llama", **_8B).save_pretrained(tmp_path)
    flags = f"--base_model {tmp_path} --lora_rank 16 --plan_ranks 8 --plan_gpu"
    sent = [plan(SFT, f"{flags} {more}")["bytes_sent"]["dp"] for more in ("H100", "16GB", "H100 --fsdp full_shard")]
    assert sent[0] < 2**29 and min(sent[1:]) > 2**34


def test_auto_needs_a_batch_size_that_does_not_depend_on_it():
    with pytest.raises(UserError, match="auto needs --global_batch_size"):
        parse_flags(TrainSettings, ["--micro_batch_size", "auto"])


@pytest.mark.slow
def test_auto_is_the_same_on_every_rank_and_may_change_on_resume_without_changing_the_losses(tmp_path):
    def give_rank_1_little_memory():
        import os

        from libs.training.run import run

        if os.environ["RANK"] == "1":
            run.real_device = lambda device: Device("CPU", 0.1, is_gpu=False)

    def train(name, *flags, **options):
        return run_script(
            f"recipes/{GPT}/train.py", *_TINY_GPT, "--output_dir", tmp_path / name, *flags, **options
        ).ok()

    auto = ["--micro_batch_size", "auto"]
    train("fixed", "--micro_batch_size", 2)
    assert (
        "auto chose 1,"
        in train("auto", *auto, "--stop_after_steps", 1, nproc=2, before=give_rank_1_little_memory).stderr
    )
    assert "auto chose 12," in train("auto", *auto).stderr
    assert read_run_file(tmp_path / "auto")[0]["micro_batch_size"] == 12
    assert read_metrics(tmp_path / "auto") == pytest.approx(read_metrics(tmp_path / "fixed"), rel=1e-5)


def test_running_out_of_memory_suggests_flags_that_need_less(tmp_path):
    def exhaust_memory():
        from libs.training import TorchEngine

        TorchEngine.accumulate = lambda *args: torch.empty(2**60)

    flags = [*_TINY_GPT, "--seq_len", 1024, "--micro_batch_size", 6, "--output_dir", tmp_path]
    assert "\n  --micro_batch_size 3 " in run_script(f"recipes/{GPT}/train.py", *flags, before=exhaust_memory).refusal()

"""The CUDA branches of every recipe and model path, on the simulated GPU."""

import json
import subprocess
import sys
from collections import Counter
from unittest import mock

import pytest
import torch

from benchmarks.simulated_gpu import ADAPTERS, H200, training_passes
from libs.data import Batch, Branch, Forest
from libs.finetuning import FinetuneSettings, build_engine
from libs.generation import Sampling, complete
from libs.kernels import Kernels
from libs.kernels.attention.forest import ForestAttention
from libs.models import CausalLM
from libs.parallel import Mesh
from libs.training import Run
from tests.launch import ROOT
from tests.recipes.dpo.cases import pairs
from tests.recipes.grpo.cases import prompts
from tests.recipes.sft_llama_fsdp.cases import call, conversations, write_records
from tests.simulated_gpu import Launch, Trace, on_simulated_gpu, recording
from tests.tiny_families import FAMILIES, family_config
from tests.tiny_models import random_branches, save_tiny_model, tiny_config
from tests.tiny_moe import save_tiny_moe


def functions(waits):
    return Counter(place.partition(":")[2] for place in waits)


def test_the_simulation_counts_launches_bytes_flops_and_waits():
    def work():
        x, ids = torch.empty(8, 16, device="cuda"), torch.arange(6, device="cuda")
        with recording() as product:
            x @ x.T
        with recording() as reads:
            found = (ids % 2 == 1).nonzero().flatten().tolist(), int(ids.sum()), x[torch.tensor([1])].shape
        return product, reads, found

    product, reads, found = on_simulated_gpu(work)
    assert [launch[:3] for launch in product.launches] == [("mm", 4 * (2 * 8 * 16 + 8 * 8), 2 * 8 * 16 * 8)]
    assert not product.waits and len(reads.waits) == 4
    assert found == ([1, 3, 5], 15, (1, 16))


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(2, 2),
        lambda x: x @ torch.ones(2, 2),
        lambda x: torch.ones(2)[x.long()],
        lambda x: Kernels("auto", "cuda").rms_norm(x, torch.ones(2), 1e-5),
    ],
)
def test_the_simulation_refuses_to_mix_devices(mix):
    with pytest.raises((RuntimeError, ValueError), match=r"device|GPU"):
        on_simulated_gpu(lambda: mix(torch.ones(2, 2, device="cuda")))


def second_step(recipe, flags):
    """Runs train.py, and gives the trace of its second step. Exports check values, so the run ends there."""
    steps, traces = Run.steps, []

    def two_steps(run, *args, **kwargs):
        each = steps(run, *args, **kwargs)
        for _ in range(2):
            with recording() as trace:
                yield next(each)
            traces.append(trace)
        raise SystemExit(0)

    with mock.patch.object(Run, "steps", two_steps):
        call("train", recipe, **flags)
    return traces[1]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "text.txt").write_text("the cat is going to sea. " * 100)
    (folder / "reward.py").write_text("def place(completions, **_):\n    return list(range(len(completions)))\n")
    chats = write_records(folder / "chats.jsonl", conversations(24))
    llama = {"base_model": save_tiny_model(folder / "llama"), "seq_len": 128, "val_set_size": 0}
    text = {"train_path": folder / "text.txt", "seq_len": 16, "micro_batch_size": 2}
    return {
        "sft_llama_fsdp": llama | {"data_path": chats, "preview_tokens": 0},
        "dpo": llama | {"data_path": write_records(folder / "pairs.jsonl", pairs())},
        "grpo": llama
        | {"data_path": write_records(folder / "prompts.jsonl", prompts()), "reward": f"{folder}/reward.py:place"}
        | {"max_new_tokens": 4, "num_generations": 2},
        "distill": llama | {"data_path": chats, "teacher_model": llama["base_model"], "max_new_tokens": 4},
        "esft_deepseek_moe": {"base_model_path": save_tiny_moe(folder / "moe"), "seq_len": 128, "val_set_size": 0}
        | {"train_dataset": chats, "general_dataset": chats, "eval_iters": 1},
        "pretrain_gpt": text | {"d_model": 16, "num_layers": 1, "num_heads": 2},
        "picotron_tp": text | {"hidden_size": 48, "num_hidden_layers": 1},
    }


PLANNED = {
    "picotron_tp": {"Balance.after_step"},  # It reads the experts' loads, for the log.
    "distill": {"Forest.to"},
}


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("pretrain_gpt", {}),
        ("pretrain_gpt", {"optimizer": "muon", "mask_documents": True}),
        ("pretrain_gpt", {"optimizer": "adafactor"}),
        ("picotron_tp", {}),
        ("picotron_tp", {"config": "moe"}),
        ("esft_deepseek_moe", {}),
        ("sft_llama_fsdp", {}),
        ("sft_llama_fsdp", {"dtype": "float16", "activation_checkpointing": True, "activation_offload": True}),
        ("sft_llama_fsdp", {"lora_rank": 4, "lora_dropout": 0.1}),
        ("sft_llama_fsdp", {"lora_rank": 4, "quantize": "nf4"}),
        ("dpo", {}),
        ("distill", {"on_policy": 0.9, "teacher_quantize": "nf4"}),
        ("grpo", {"lora_rank": 4, "beta": 0.1}),
        ("grpo", {"agent": "tests.libs.generation.episodes.test_agent:three_calls"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_a_step_of_each_recipe_waits_only_to_read_its_totals(inputs, tmp_path, recipe, flags):
    common = {"device": "cuda", "global_batch_size": 4, "train_steps": 3, "output_dir": tmp_path}
    trace = on_simulated_gpu(second_step, recipe, inputs[recipe] | common | flags)
    # The generator reads which sequences have ended. Its decode steps are in CUDA graphs, where a wait is an error.
    waits = [place for place in trace.waits if not place.startswith("libs/generation/")]
    assert functions(waits)["Totals.take"] == 1
    assert functions(waits).keys() - PLANNED.get(recipe, set()) == {"Totals.take"}
    assert bool(trace.replays) == (recipe in ("grpo", "distill"))


def test_a_gpu_takes_a_small_step_in_one_pass_unless_told_otherwise(inputs, tmp_path):
    def passes(name, **flags):
        flags |= {"device": "cuda", "global_batch_size": 16, "train_steps": 3, "output_dir": tmp_path / name}
        trace = on_simulated_gpu(second_step, "sft_llama_fsdp", inputs["sft_llama_fsdp"] | flags)
        return sum(each.name == "embedding" for each in trace.launches)

    assert passes("default") == 1 < passes("given", micro_batch_size=1)


@pytest.mark.parametrize("head_dim", [64, 256])
@pytest.mark.parametrize(("shared", "expected"), [(0, "flash"), (1, "flash"), (100, "flash"), (450, "flex")])
def test_attention_is_flash_attention_unless_most_tokens_are_shared(head_dim, shared, expected):
    def attend():
        forest = Forest.of([Branch([0] * shared + [n] * (512 - shared), [True] * 512) for n in range(1, 9)]).to("cuda")
        x = torch.empty(len(forest), 4, head_dim, dtype=torch.bfloat16, device="cuda")
        with recording() as trace:
            ForestAttention(forest.segments, forest.position_ids.device)(x, x, x)
        return trace

    assert any(expected in each.name for each in on_simulated_gpu(attend).launches)


def train_and_generate(config):
    mesh = Mesh.from_env("cuda")
    model = CausalLM(config, Kernels("auto", mesh.device), dtype=torch.bfloat16)
    engine = build_engine(model, lambda *_: torch.zeros(()), FinetuneSettings(dtype="bfloat16"), mesh)
    # Rows that take each of attention's paths on a GPU: short and long with shared prefixes, and with none.
    short, long = random_branches(count=4, length=8), random_branches(length=300)
    rows = [Forest.of(short)]
    if model.path != "stock" and not model.mixers:  # The others take many launches, and so seconds, for each row.
        rows += [Forest.of(long), Forest.of(short, share_prefixes=False)]
    with recording() as training:
        engine.accumulate(Batch([{"forest": row} for row in rows], 1, 1, 1))
    with recording() as generating:
        completions = list(complete(model, [[5, 6, 7], [8]], None, Sampling(4, temperature=1.0)))
    assert [len(each.ids) for each in completions] == [4, 4]
    return model.path, training, generating


QUICK = ("llama", "qwen3_5", "gpt_oss")


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in ("llama", *FAMILIES)]
)
def test_a_pass_never_waits_and_a_decode_step_is_a_cuda_graph(family):
    config = tiny_config() if family == "llama" else family_config(family, text_only=True)
    path, training, generating = on_simulated_gpu(train_and_generate, config)
    # In the first of the three passes, transformers copies LongRoPE's second table to the GPU.
    assert path != "stock" and training.waits == ["libs/models/layers.py:run_body"] * (family == "phi3")
    assert generating.replays


def test_the_stock_path_waits_only_to_take_the_row_apart():
    config = tiny_config("bloom", num_hidden_layers=1)
    path, training, _ = on_simulated_gpu(train_and_generate, config)
    assert path == "stock" and functions(training.waits).keys() == {"run_each_alone", "tokens_of_branch"}


@pytest.mark.parametrize("name", ADAPTERS)
def test_only_a_steps_first_pass_casts_weights_and_no_pass_copies_gradients(name):
    first, later = on_simulated_gpu(training_passes, ADAPTERS[name], num_hidden_layers=2)
    casts = [[each for each in trace.launches if each.place.endswith("joined.py:cast")] for trace in (first, later)]
    assert casts[0] and not casts[1]
    # Autograd adds the gradients of the five norms and the embedding. The matmuls add their own.
    assert sum(each.name == "add_" for each in later.launches) == (6 if name == "sft" else 0)
    assert not [each for each in later.launches if each.name in ("cat", "clone") and each.bytes > 2**20]


@pytest.mark.slow
def test_the_benchmark_ends_with_counts_that_keep_to_their_budgets():
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks.simulated_gpu"], cwd=ROOT, text=True)
    counts = json.loads(printed.splitlines()[-1])
    for name, budget in {"sft": 600, "lora": 1000, "lora_dropout": 1150, "decode": 200, "decode_lora": 330}.items():
        assert 0 < counts[name]["launches"] <= budget and counts[name]["syncs"] == 0, name


def test_an_estimate_overlaps_the_host_with_the_gpu_until_the_host_waits():
    long, short = Launch("mm", 0, H200.flops * H200.matmul_share), Launch("add", 0)  # One second, and next to none.
    launches, host = [long, *[short] * 10_000], H200.estimate(Trace([short] * 10_000))
    gpu = H200.estimate(Trace(launches), with_host=False)
    assert 1 < gpu < 1 + host / 2
    assert H200.estimate(Trace(launches)) == pytest.approx(gpu, abs=1e-3)
    assert H200.estimate(Trace(launches, launches_before_waits=[1])) == pytest.approx(1 + host, abs=1e-3)

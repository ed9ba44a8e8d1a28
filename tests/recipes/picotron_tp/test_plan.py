import platform
from functools import partial

import pytest
import torch

from libs.parallel.pipeline import schedule_length
from libs.training.planning import memory, speed
from libs.training.planning.job import Planner
from libs.training.planning.machines import ANY_GPU
from tests.launch import load_recipe, on_ranks, run_script
from tests.recipes.picotron_tp import measure
from tests.recipes.picotron_tp.reference import SCRIPT
from tests.tiny_models import tiny_config

plan = load_recipe("picotron_tp", "plan")


def test_one_process_plans_512_gpus_and_writes_nothing(tmp_path):
    flags = "--config llama3_8b --tp_size 4 --pp_size 4 --cp_size 2 --dp_size 16 --dry_run"
    result = run_script(SCRIPT, *flags.split(), cwd=tmp_path)
    printed = result.json()
    assert (printed["world_size"], printed["parameters"]) == (512, 8_030_261_248)
    assert printed["pipeline_bubble"] == pytest.approx(3 / (32 + 3))
    assert len(printed["memory_bytes"]) == 4 and all(
        printed["bytes_sent"][axis] > 0 for axis in ("dp", "pp", "cp", "tp")
    )
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert "0 1 0 8 9 10 11" in lines and "15 3 1 508 509 510 511" in lines
    assert not list(tmp_path.iterdir())


def test_the_moe_preset_has_the_published_size_and_each_expert_is_sharded_over_its_own_replicas():
    def planned(flags):
        return run_script(SCRIPT, *f"--config qwen3_30b_a3b --dry_run --plan_gpu H100 {flags}".split()).json()

    eight, one = planned("--plan_ranks 32"), planned("--plan_ranks 32 --ep_size 1")
    assert eight["parameters"] == 30_532_122_624 and eight["fits"]
    assert eight["memory_bytes"][0] > 16 * eight["parameters"] / 32
    assert eight["host_memory_bytes"] == pytest.approx(one["host_memory_bytes"])
    assert eight["bytes_sent"]["ep"] > 0 and eight["bytes_sent"]["dp"] < one["bytes_sent"]["dp"] / 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ep_size 2", "this model has none"),
        ("--balance_bias_rate 0.1", "--balance_bias_rate would have no effect"),
        ("--config moe --ep_size 5", "must divide both the 12 experts"),
        ("--config moe --num_experts_per_tok 13", "cannot visit 13 of 12"),
        ("--config moe --intermediate_size 64", "Use --moe_intermediate_size"),
    ],
)
def test_a_flag_for_experts_that_cannot_apply_is_refused(flags, message):
    assert message in run_script(SCRIPT, *flags.split(), "--dry_run").refusal()


def test_a_dry_run_refuses_what_the_job_would():
    assert "1, 2, 4, 8, 16, 32" in run_script(SCRIPT, "--config", "llama3_8b", "--tp_size", 6, "--dry_run").refusal()


@pytest.mark.parametrize("micro_batches", [2, 4, 8, 12])
def test_the_interleaved_bubble_and_activations_are_those_of_torchs_schedule(micro_batches):
    """Each rank's passes, in torch's order, are played out with one tick to a pass."""
    from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops

    batch = {"global_batch_size": micro_batches, "micro_batch_size": 1}
    settings = plan.Settings(**batch, pp_size=4, pp_engine="interleaved", dry_run=True)
    config = tiny_config(num_hidden_layers=8)
    job = Planner(plan.whole_model(config), ANY_GPU, partial(plan.stages, config)).job(settings)
    length = schedule_length("interleaved", micro_batches, 4)
    orders = [
        [(a.stage_index, a.microbatch_index, a.computation_type.value == "F") for a in actions if a and a.is_compute_op]
        for actions in get_schedule_ops("Interleaved1F1B", 4, length, num_stages_per_rank=2)
    ]
    for rank, order in enumerate(orders):
        alive = torch.tensor([1 if forward else -1 for _, _, forward in order]).cumsum(0).max()
        assert sum(memory.in_flight(job, rank)) == alive

    done, ticks = set(), 0
    while any(orders):
        ready = []
        for order in filter(None, orders):
            stage, number, forward = order[0]
            needs = (stage - 1, number, True) if forward else (stage + 1, number, False)
            if needs in done or needs[0] in (-1, 8):
                ready.append(order.pop(0))
        assert ready
        done, ticks = done | set(ready), ticks + 1
    assert speed.bubble(job) == pytest.approx(1 - 4 * micro_batches / ticks)


_SIZES = "--device cpu --dtype float32 --num_hidden_layers 6 --vocab_size 4096 --seq_len 256 --val_fraction 0"
_SIZES += " --micro_batch_size 2 --global_batch_size 8"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc for the heap's size")
@pytest.mark.parametrize(
    "layouts",
    [
        ["--pp_size 2"],
        pytest.param(["--dp_size 2", "--cp_size 2", "--fsdp", "--tp_size 2"], marks=pytest.mark.slow),
        pytest.param(
            [
                "--pp_size 2 --pp_engine afab",
                "--pp_size 2 --pp_engine interleaved",
                "--cp_size 2 --activation_checkpointing",
            ],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_planned_memory_and_traffic_are_what_ranks_allocate_and_send(layouts):
    command_lines = [f"{_SIZES} {layout}".split() for layout in layouts]
    for results in on_ranks(2, lambda: measure.planned_and_measured(2, command_lines)):
        for layout, result in zip(layouts, results, strict=True):
            print(layout, {key: [f"{count / 2**20:.1f} MiB" for count in pair] for key, pair in result.items()})
            planned, measured = result["memory"]
            assert planned == pytest.approx(measured, rel=0.15), layout
            # gloo does a reduce-scatter as an all-reduce, which sends twice as much. They are half of what
            # tensor parallelism sends, and 12 of FSDP2's 33 MiB.
            planned, measured = result["sent"]
            on_gloo = {"--tp_size 2": 1.5, "--fsdp": 45 / 33}.get(layout, 1)
            assert planned * on_gloo == pytest.approx(measured, rel=0.01), layout

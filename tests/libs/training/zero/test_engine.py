"""Real DeepSpeed against a plain loop. Importing it takes seconds, so each launch runs many cases.

The launch of three ranks is in the quick suite, and the others are slow tests.
"""

import importlib.util
import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from libs.data import Batch
from libs.data.forest import Forest
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import CausalLM, Pretrained
from libs.models.weights import weight_reader
from libs.parallel import Mesh, optimize_blocks
from libs.training import TrainSettings, ZeroEngine, open_checkpoint
from libs.training.checkpoints import checkpoint
from libs.training.checkpoints.zero_state import ZeroCheckpoint
from libs.training.engine import NotFiniteError
from libs.training.zero.config import zero_config
from tests.launch import on_ranks
from tests.tiny_models import assert_near, load_reference, random_branches, reference_loss, save_tiny_model

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")

OFFLOAD = {"device": "cpu"}
CASES = {
    "1": {"stage": 1},
    "2": {"stage": 2},
    "3": {"stage": 3},
    "1-offload": {"stage": 1, "offload_optimizer": OFFLOAD},
    "2-offload": {"stage": 2, "offload_optimizer": OFFLOAD, "round_robin_gradients": True},
    "3-offload": {"stage": 3, "offload_optimizer": OFFLOAD, "offload_param": OFFLOAD, "sub_group_size": 2000},
}
ON_THREE, ON_TWO = ("2-offload", "3"), ("1", "1-offload", "2", "3-offload")
# Steps of unequal length. In the second, all ranks but one have only padding.
EXAMPLES = [7, 1, 4, 5]
# An epsilon above the gradients' rounding error keeps Adam from magnifying it.
FLAGS = {"learning_rate": 1e-2, "weight_decay": 0.1, "grad_clip": 3.0, "adam_eps": 1e-4, "dtype": "float32"}


def examples_of(step):
    return random_branches(seed=step, count=8)[: EXAMPLES[(step - 1) % len(EXAMPLES)]]


def trained_tokens(examples):
    return sum(int(np.sum(example.trained[1:])) for example in examples)


def batch_of(step, mesh):
    examples = examples_of(step)
    forests = [Forest.of([example]) for example in examples[mesh.rank :: mesh.world_size]]
    forests += [Forest.padding()] * (math.ceil(len(examples) / mesh.world_size) - len(forests))
    micro_batches = [{"forest": forest.to(mesh.device)} for forest in forests]
    return Batch(micro_batches, trained_tokens(examples), len(examples), 0)


class DevSet:
    def __init__(self, mesh):
        self.mesh = mesh

    def __len__(self):
        return 2

    def __getitem__(self, step):
        return batch_of(step, self.mesh)


def is_frozen(name):
    return "q_proj" not in name and "down_proj" not in name


def plain_loop(base, frozen=False):
    model = load_reference(base)
    trained = {name: p for name, p in model.named_parameters() if not (frozen and is_frozen(name))}
    groups = [
        {"params": [p for p in trained.values() if (p.ndim == 2) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer, rows = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=FLAGS["adam_eps"]), []
    for step in range(1, len(EXAMPLES) + 1):
        model.zero_grad()
        loss = reference_loss(model, examples_of(step)) / trained_tokens(examples_of(step))
        loss.backward()
        rows.append([loss.item(), torch.nn.utils.clip_grad_norm_(trained.values(), FLAGS["grad_clip"]).item()])
        for group in optimizer.param_groups:
            group["lr"] = FLAGS["learning_rate"] / step
        optimizer.step()
    dev = examples_of(1) + examples_of(2)
    eval_loss = (reference_loss(model, dev) / trained_tokens(dev)).item()
    return {"rows": rows, "weights": {name: p.detach() for name, p in trained.items()}, "eval_loss": eval_loss}


def start(base, mesh, zero, frozen=False, recompute=False, watch=None, **flags):
    settings = TrainSettings(**(FLAGS | flags))
    path = base / f"zero-{os.getpid()}.json"
    path.write_text(json.dumps({"zero_optimization": zero}))
    pretrained = Pretrained(base)
    model = CausalLM(pretrained.config, Kernels("torch", mesh.device), dtype=settings.compute_dtype, seq_len=64)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (frozen and is_frozen(name)))
    optimize_blocks(model.blocks, activation_checkpointing=recompute)
    read = weight_reader(model, pretrained)

    def watched_read(name, slices):
        if watch:
            watch(model)
        return read(name, slices)

    return ZeroEngine(model, watched_read, zero_config(path, settings, mesh), settings, mesh)


def train(engine, steps, after_step=lambda step: None):
    rows = []
    for step in steps:
        engine.accumulate(batch_of(step, engine.mesh))
        metrics = engine.update(1 / step)
        rows.append([metrics["loss"], metrics["grad_norm"]])
        after_step(step)
    weights = {name: weight.cpu() for name, weight in engine.weights()}
    return {"rows": rows, "weights": weights, "eval_loss": engine.evaluate(DevSet(engine.mesh))}


def save(engine, run_dir, step, meanwhile=lambda: None):
    state, written = engine.scalar_state(), engine.save(checkpoint.draft_folder(run_dir, step))
    meanwhile()
    written()
    engine.mesh.barrier()  # As `Saver` does: the commit records the size of every rank's files.
    if engine.mesh.is_main:
        checkpoint.commit(run_dir, step, {}, engine.checkpoint_format, state, None)
    engine.mesh.barrier()


def resumed(base, mesh, zero, run_dir, **options):
    engine = start(base, mesh, zero, **options)
    engine.load(open_checkpoint(run_dir))
    return train(engine, [3, 4])


def interrupted(base, mesh, zero, run_dir, **options):
    """A run that evaluates and saves after step 2 and goes on, and one that starts from that checkpoint."""
    engine = start(base, mesh, zero, **options)
    first = train(engine, [1, 2])
    rest = {}
    # The later steps run before the files are written, as they do under the saving thread.
    save(engine, run_dir, 2, meanwhile=lambda: rest.update(train(engine, [3, 4])))
    whole = rest | {"rows": first["rows"] + rest["rows"]}
    return {"saved": first["weights"], "whole": whole, "resumed": resumed(base, mesh, zero, run_dir, **options)}


def poisoned(base, mesh, zero, in_loss, **flags):
    """What a NaN on the last rank does: the error's text, and whether the weights are as they were."""
    engine = start(base, mesh, zero, **flags)
    before = train(engine, [1])["weights"]

    def loss_fn(model, micro_batch):
        loss = model(**micro_batch)
        if mesh.rank == mesh.world_size - 1:
            if in_loss:
                return loss + math.nan
            loss.register_hook(lambda gradient: gradient * math.nan)
        return loss

    engine.accumulate(batch_of(1, mesh), loss_fn)
    with pytest.raises(NotFiniteError) as error:
        engine.update()
    return str(error.value), all(torch.equal(weight.cpu(), before[name]) for name, weight in engine.weights())


def on_three(base, runs):
    mesh, found = Mesh.from_env("cpu"), {}
    for case in ON_THREE:
        found[case] = interrupted(base, mesh, CASES[case], runs / case)
    found["undisturbed"] = train(start(base, mesh, CASES["3"]), [1, 2, 3, 4])
    found["nan"] = poisoned(base, mesh, CASES["2"], in_loss=False)
    found["from", "3"] = resumed(base, mesh, CASES["2"], runs / "3")
    whole = []
    start(
        base,
        mesh,
        CASES["3"],
        watch=lambda m: whole.append(sum(p.numel() > 0 for p in m.parameters() if not p.is_meta)),
    )
    found["most_whole"] = max(whole, default=0)
    return found


def on_two(base, runs):
    mesh, found = Mesh.from_env("cpu"), {}
    for case in ON_TWO:
        found[case] = interrupted(base, mesh, CASES[case], runs / case, recompute=True)
    for case in "13":
        found["nan", case] = poisoned(base, mesh, CASES[case], in_loss=False)
    for case in "23":
        found["frozen", case] = interrupted(
            base, mesh, CASES[case], runs / f"frozen{case}", frozen=True, recompute=True
        )
    found["nan", "loss"] = poisoned(base, mesh, CASES["2"], in_loss=True)
    found["nan", "offload"] = poisoned(base, mesh, CASES["2-offload"], in_loss=False)
    found["nan", "bf16"] = poisoned(base, mesh, CASES["2"], in_loss=False, dtype="bfloat16")
    found["from", "3"] = resumed(base, mesh, CASES["2"], runs / "3")
    found["from", "2"] = resumed(base, mesh, CASES["3"], runs / "2-offload")
    for case in "123":
        engine = start(base, mesh, CASES[case], dtype="bfloat16", learning_rate=1e-5, weight_decay=0, adam_eps=1e-8)
        found["bf16", case] = {"first": dict(engine.weights()), **train(engine, [1, 2, 3, 4])}
        found["buffers", case] = {buffer.dtype for buffer in engine.module.buffers() if buffer.is_floating_point()}
    with pytest.raises(UserError, match="reduce_bucket_sise") as error:
        start(base, mesh, {"stage": 2, "reduce_bucket_sise": 5})
    found["typo"] = str(error.value)
    return found


def on_one(base, runs):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):  # As under plain `python`.
        del os.environ[name]
    mesh, found = Mesh.from_env("cpu"), {}
    for case in "123":
        found[case] = train(start(base, mesh, CASES[case]), [1, 2, 3, 4])
    found["from", "1"] = resumed(base, mesh, CASES["3"], runs / "1")
    engine = start(base, mesh, CASES["3"], wandb_project="any", wandb_watch="gradients", grad_clip=0)
    found["norm"] = train(engine, [1])["rows"][0][1]
    found["gradients"] = engine.local_gradients()
    with pytest.raises(UserError) as error:
        engine.load(open_checkpoint(runs / "frozen2"))
    found["misfit"] = str(error.value)
    return found


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def expected(base):
    return plain_loop(base)


@pytest.fixture(scope="module")
def three(base, runs):
    return on_ranks(3, on_three, base, runs)[0]


@pytest.fixture(scope="module")
def two(base, runs, three):
    return on_ranks(2, on_two, base, runs)


@pytest.fixture(scope="module")
def one(base, runs, two):
    return on_ranks(1, on_one, base, runs)[0]


def assert_equal_runs(found, expected):
    np.testing.assert_allclose(found["rows"], expected["rows"][-len(found["rows"]) :], rtol=1e-5)
    assert found["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)
    assert found["weights"].keys() == expected["weights"].keys()
    for name, weight in found["weights"].items():
        assert_near(weight, expected["weights"][name], name=name)


def assert_identical_runs(found, expected):
    assert found["rows"] == expected["rows"][-len(found["rows"]) :]
    assert all(torch.equal(weight, expected["weights"][name]) for name, weight in found["weights"].items())


def test_the_reference_clips_some_steps_and_not_others(expected):
    assert {norm > FLAGS["grad_clip"] for _, norm in expected["rows"]} == {True, False}


@pytest.mark.parametrize("case", ON_THREE)
def test_three_ranks_with_uneven_data_equal_a_plain_loop(three, expected, case):
    assert_equal_runs(three[case]["whole"], expected)


@pytest.mark.parametrize("case", ON_TWO)
@pytest.mark.slow
def test_two_ranks_that_recompute_activations_equal_a_plain_loop_and_resume(two, expected, case):
    for rank in two:
        assert_equal_runs(rank[case]["whole"], expected)
        assert_identical_runs(rank[case]["resumed"], rank[case]["whole"])


@pytest.mark.parametrize("stage", "123")
@pytest.mark.slow
def test_one_process_without_a_launcher_equals_a_plain_loop(one, expected, stage):
    assert_equal_runs(one[stage], expected)


@pytest.mark.parametrize("case", ON_THREE)
def test_a_resumed_run_repeats_bit_for_bit(three, case):
    assert_identical_runs(three[case]["resumed"], three[case]["whole"])


def test_evaluating_and_saving_leave_the_trajectory_alone(three):
    assert_identical_runs(three["3"]["whole"], three["undisturbed"])


def test_a_checkpoint_continues_at_another_stage(three, expected):
    assert_equal_runs(three["from", "3"], expected)


def test_a_nan_gradient_on_another_rank_stops_this_one(three):
    message, unchanged = three["nan"]
    assert unchanged and "gradient norm is not finite" in message


@pytest.mark.slow
def test_a_checkpoint_continues_on_other_ranks(one, two, expected):
    for found in (two[0]["from", "3"], two[0]["from", "2"], one["from", "1"]):
        assert_equal_runs(found, expected)


@pytest.mark.parametrize("case", ON_THREE)
def test_a_checkpoint_gives_its_whole_weights_to_one_process(three, runs, case):
    weights = open_checkpoint(runs / case).weights()
    assert weights.keys() == three[case]["saved"].keys()
    assert all(torch.equal(weights[name], weight) for name, weight in three[case]["saved"].items())


@pytest.mark.slow
@pytest.mark.parametrize("case", ["2-offload", "3"])
def test_deepspeeds_own_converter_reads_a_checkpoint(three, runs, case, tmp_path):
    folder = open_checkpoint(runs / case).path
    subprocess.run([sys.executable, folder / "zero_to_fp32.py", folder, tmp_path], check=True, capture_output=True)
    weights = torch.load(tmp_path / "pytorch_model.bin", weights_only=True)
    assert all(torch.equal(weights[name], weight) for name, weight in three[case]["saved"].items())


def test_a_checkpoint_that_names_code_is_refused(three, runs, tmp_path):
    (tmp_path / "zero").mkdir()
    (tmp_path / "pieces.json").write_bytes((open_checkpoint(runs / "3").path / "pieces.json").read_bytes())
    torch.save({"optimizer_state_dict": print}, tmp_path / "zero" / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
    with pytest.raises(UserError, match=r"print, which is code"):
        ZeroCheckpoint(tmp_path)


@pytest.mark.parametrize("stage", "23")
@pytest.mark.slow
def test_frozen_weights_stay_out_of_the_step_and_the_checkpoint(two, base, runs, stage):
    found, expected = two[0]["frozen", stage], plain_loop(base, frozen=True)
    assert_equal_runs(found["whole"], expected)
    assert_identical_runs(found["resumed"], found["whole"])
    stored = open_checkpoint(runs / f"frozen{stage}")
    assert stored.weights().keys() == expected["weights"].keys()
    assert not any(
        b"embed_tokens.weight" in (stored.path / name).read_bytes() for name in stored.files if "optim" in name
    )


def test_stage_three_holds_one_whole_tensor_at_a_time_while_loading(three):
    assert three["most_whole"] == 1


@pytest.mark.parametrize("case", ["1", "3", "loss", "offload", "bf16"])
@pytest.mark.slow
def test_a_nan_on_one_rank_stops_all_before_the_weights_change(two, case):
    for rank in two:
        message, unchanged = rank["nan", case]
        assert unchanged and ("the loss is nan" if case == "loss" else "not finite") in message


@pytest.mark.parametrize("stage", "123")
@pytest.mark.slow
def test_bfloat16_keeps_fp32_masters_that_small_updates_move(two, base, expected, stage):
    found, model = two[0]["bf16", stage], load_reference(base)
    np.testing.assert_allclose(found["rows"][0], expected["rows"][0], rtol=2e-2)
    for name, parameter in model.named_parameters():
        assert torch.equal(found["first"][name], parameter), name
        # bf16's spacing at these weights is far above the rate, so a rounded update would be 0 or too large.
        assert 0.5e-5 < (found["weights"][name] - parameter).abs().mean() < 2.1e-5, name


@pytest.mark.slow
@pytest.mark.parametrize("stage", "123")
def test_ropes_frequencies_stay_in_fp32_under_bfloat16(two, stage):
    assert two[0]["buffers", stage] == {torch.float32}


@pytest.mark.slow
def test_gradients_can_be_watched_after_the_step(one):
    norm = torch.cat(list(one["gradients"].values())).norm()
    assert norm.item() == pytest.approx(one["norm"], rel=1e-5)


@pytest.mark.slow
def test_a_checkpoint_of_another_model_is_refused_by_name(one):
    assert "model.embed_tokens.weight is not trained there" in one["misfit"]


@pytest.mark.slow
def test_a_key_that_deepspeed_does_not_know_is_refused_by_name(two):
    assert "DeepSpeed refuses" in two[0]["typo"]


def on_a_gpu(base, runs):
    mesh = Mesh.from_env("cuda")
    found = {case: interrupted(base, mesh, zero, runs / f"gpu{case}") for case, zero in CASES.items()}
    for dtype in ("bfloat16", "float16"):
        for case in ("2", "3-offload"):
            found[dtype, case] = interrupted(base, mesh, CASES[case], runs / f"{dtype}{case}", dtype=dtype)
    return found


@pytest.mark.gpu
def test_every_stage_on_a_gpu_equals_a_plain_loop(base, runs, expected):
    for case, found in on_ranks(1, on_a_gpu, base, runs)[0].items():
        if case in CASES:
            np.testing.assert_allclose(found["whole"]["rows"], expected["rows"], rtol=1e-4)
        assert found["whole"]["rows"][0][0] == pytest.approx(expected["rows"][0][0], rel=2e-2)
        np.testing.assert_allclose(found["resumed"]["rows"], found["whole"]["rows"][2:], rtol=1e-2)


def overflowing(base, device, zero):
    """One step whose gradient overflows, and one that does not: each one's metrics, and whether the weights moved."""
    engine, steps = start(base, Mesh.from_env(device), zero, dtype="float16"), []
    for factor in (1e6, 1e-2):
        before = dict(engine.weights())
        engine.accumulate(batch_of(2, engine.mesh), lambda model, micro, factor=factor: factor * model(**micro))
        metrics = engine.update()
        steps.append((metrics, any(not torch.equal(weight, before[name]) for name, weight in engine.weights())))
    return steps


@pytest.mark.gpu
@pytest.mark.parametrize("stage", "23")
def test_float16_skips_a_step_that_overflows_and_halves_its_scale(base, stage):
    (first, first_moved), (second, second_moved) = on_ranks(1, overflowing, base, "cuda", CASES[stage])[0]
    assert (first["loss_scale"], first["grad_norm"], first_moved) == (2**16, math.inf, False)
    assert (second["loss_scale"], second_moved) == (2**15, True)

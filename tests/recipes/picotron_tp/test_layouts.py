"""Every layout trains, evaluates and exports as one process running transformers does."""

import numpy as np
import pytest
from safetensors.torch import load_file

from libs.training import open_checkpoint
from tests.launch import read_metrics, run_script
from tests.recipes.picotron_tp.reference import train_each
from tests.tiny_models import load_reference

LAYOUTS = {
    1: ["--micro_batch_size 4", "--activation_checkpointing"],
    2: [
        "--tp_size 2 --micro_batch_size 6",
        "--pp_size 2 --pp_engine afab --micro_batch_size 2",
        "--pp_size 2 --pp_engine interleaved --micro_batch_size 1",
        "--cp_size 2 --micro_batch_size 6",
        "--dp_size 2 --micro_batch_size 2",
    ],
    3: ["--dp_size 3 --fsdp", "--tp_size 3 --micro_batch_size 6", "--pp_size 3", "--cp_size 3 --micro_batch_size 6"],
    4: [
        "--tp_size 2 --dp_size 2 --fsdp",
        "--tp_size 2 --pp_size 2",
        "--pp_size 2 --dp_size 2 --pp_engine interleaved --fsdp --micro_batch_size 2",
        "--tp_size 2 --cp_size 2 --micro_batch_size 6",
        "--pp_size 2 --cp_size 2 --activation_checkpointing",
        "--cp_size 2 --dp_size 2",
    ],
    8: ["--tp_size 2 --pp_size 2 --dp_size 2"],
}
SLOW_LAYOUTS = {
    4: ["--tp_size 2 --dp_size 2", "--pp_size 4 --micro_batch_size 1", "--cp_size 2 --dp_size 2 --fsdp"],
    8: [
        "--tp_size 2 --pp_size 2 --cp_size 2 --pp_engine interleaved",
        "--tp_size 2 --cp_size 2 --dp_size 2 --fsdp --activation_checkpointing",
        "--pp_size 2 --cp_size 2 --dp_size 2 --pp_engine afab --fsdp",
    ],
    16: ["--tp_size 2 --pp_size 2 --cp_size 2 --dp_size 2 --fsdp --activation_checkpointing"],
}
BIAS = "--balance_bias_rate 0.01"
MOE_LAYOUTS = {
    1: ["--micro_batch_size 4", f"{BIAS} --activation_checkpointing --mask_documents"],
    2: ["--ep_size 2 --micro_batch_size 2", "--ep_size 2 --fsdp --activation_checkpointing", "--tp_size 2"],
    4: [
        "--ep_size 2 --tp_size 2 --fsdp",
        f"--ep_size 2 --pp_size 2 --pp_engine interleaved --eval_interval 2 {BIAS}",
        "--ep_size 2 --cp_size 2 --mask_documents",
    ],
}
SLOW_MOE_LAYOUTS = {
    2: ["--dp_size 2", f"--fsdp {BIAS}", "--pp_size 2 --pp_engine interleaved --micro_batch_size 1", "--cp_size 2"],
    4: [
        "--ep_size 2 --tp_size 2",
        "--ep_size 2 --pp_size 2 --fsdp",
        "--tp_size 2 --fsdp",
        "--ep_size 2 --tp_size 2 --compile",
    ],
    6: ["--ep_size 3", "--ep_size 2 --fsdp", f"--ep_size 6 {BIAS}"],
    8: [f"--ep_size 2 --tp_size 2 --cp_size 2 {BIAS}", "--ep_size 2 --tp_size 2 --pp_size 2 --pp_engine interleaved"],
    16: ["--ep_size 2 --tp_size 2 --pp_size 2 --cp_size 2 --fsdp --activation_checkpointing --mask_documents"],
}


def check(bench, folder, nproc, cases):
    train_each(nproc, [bench.flags(model, folder / str(i), more) for i, (model, more) in enumerate(cases)])
    for i, (model, more) in enumerate(cases):
        bench.check(model, folder / str(i), more)


def alternating(layouts, start):
    return [(("tied", "untied")[i % 2], layout) for i, layout in enumerate(layouts, start)]


@pytest.mark.parametrize("nproc", LAYOUTS)
def test_ten_steps_equal_one_process(bench, tmp_path, nproc):
    check(bench, tmp_path, nproc, alternating(LAYOUTS[nproc], 0))


@pytest.mark.slow
@pytest.mark.parametrize("nproc", LAYOUTS)
def test_ten_steps_equal_one_process_with_the_other_model(bench, tmp_path, nproc):
    check(bench, tmp_path, nproc, alternating(LAYOUTS[nproc], 1))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tied", "untied"])
@pytest.mark.parametrize("nproc", SLOW_LAYOUTS)
def test_ten_steps_equal_one_process_on_more_layouts(bench, tmp_path, nproc, model):
    check(bench, tmp_path, nproc, [(model, layout) for layout in SLOW_LAYOUTS[nproc]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nproc", "cases"),
    [(4, [("tied", "")]), (8, [("tied", "--tp_size 2"), ("moe", "--ep_size 2 --pp_size 2")])],
)
def test_hybrid_sharding_equals_one_process(bench, tmp_path, nproc, cases):
    hybrid = "--cp_size 2 --fsdp --fsdp_size 2 --micro_batch_size 2"
    check(bench, tmp_path, nproc, [(model, f"{more} {hybrid}") for model, more in cases])


@pytest.mark.parametrize("nproc", MOE_LAYOUTS)
def test_ten_steps_of_a_mixture_of_experts_equal_transformers(bench, tmp_path, nproc):
    check(bench, tmp_path, nproc, [("moe", layout) for layout in MOE_LAYOUTS[nproc]])


@pytest.mark.slow
@pytest.mark.parametrize("nproc", SLOW_MOE_LAYOUTS)
def test_ten_steps_of_a_mixture_of_experts_equal_transformers_on_more_layouts(bench, tmp_path, nproc):
    check(bench, tmp_path, nproc, [("moe", layout) for layout in SLOW_MOE_LAYOUTS[nproc]])


@pytest.mark.parametrize(
    ("nproc", "layouts"),
    [
        (2, ["--tp_size 2", "--pp_size 2"]),
        pytest.param(3, ["--cp_size 3", "--fsdp"], marks=pytest.mark.slow),
        pytest.param(2, ["--cp_size 2 --compile --activation_checkpointing", "--compile"], marks=pytest.mark.slow),
    ],
)
def test_masked_documents_give_each_documents_loss_alone(bench, tmp_path, nproc, layouts):
    check(bench, tmp_path, nproc, [("tied", f"{layout} --mask_documents") for layout in layouts])


def test_experts_and_their_biases_continue_in_another_layout_and_are_evaluated_but_not_exported(bench, tmp_path):
    run = tmp_path / "run"
    train_each(2, [bench.flags("moe", run, f"{BIAS} --ep_size 2 --fsdp --stop_after_steps 4")])
    train_each(2, [bench.flags("moe", run, f"{BIAS} --pp_size 2")])
    bench.check("moe", run, BIAS)
    assert not (run / "config.json").exists()
    evaluated = run_script("recipes/picotron_tp/evaluate.py", "--checkpoint", run).json()
    assert evaluated["loss"] == pytest.approx(read_metrics(run, "eval_loss")[-1], rel=1e-5)
    export = run_script("recipes/picotron_tp/export.py", "--checkpoint", run, "--output_dir", tmp_path / "out")
    assert "has no routing bias" in export.refusal()
    train_each(1, [bench.flags("moe", tmp_path / "on", f"--init_from {run} --train_steps 11")])
    load_reference(tmp_path / "on")


@pytest.mark.slow
def test_a_stage_without_experts_does_not_hang_the_others(tmp_path):
    flags = (
        "--config moe --vocab_size 8192 --num_hidden_layers 2 --pp_size 2 --ep_size 2 --train_steps 2 --eval_iters 1"
    )
    run_script("recipes/picotron_tp/train.py", *flags.split(), "--output_dir", tmp_path, nproc=4).ok()
    assert load_reference(tmp_path).config.num_experts == 12


@pytest.mark.slow
def test_compiled_blocks_equal_one_process(bench, tmp_path):
    more = "--tp_size 2 --cp_size 2 --fsdp --compile --activation_checkpointing --micro_batch_size 2"
    check(bench, tmp_path, 4, [("tied", more)])


@pytest.mark.slow
def test_compiled_stages_equal_one_process(bench, tmp_path):
    check(bench, tmp_path, 4, [("untied", "--tp_size 2 --pp_size 2 --compile")])


def test_a_checkpoint_continues_in_any_layout_and_bit_for_bit_in_its_own(bench, tmp_path):
    moved, stopped, straight = (tmp_path / name for name in ("moved", "stopped", "straight"))
    own = "--pp_size 2 --fsdp --train_steps 7"
    runs = [
        (moved, "--tp_size 2 --fsdp --stop_after_steps 2"),
        (moved, "--pp_size 2 --cp_size 2 --stop_after_steps 5"),
        (moved, "--pp_size 2 --tp_size 2 --pp_engine interleaved --stop_after_steps 7"),
        (stopped, f"{own} --stop_after_steps 4"),
        (stopped, f"{own} --eval_interval 2"),
        (straight, own),
    ]
    train_each(4, [bench.flags("tied", folder, more) for folder, more in runs])
    weights = {name: p.shape for name, p in bench.trained("tied").model.named_parameters()}
    assert {name: tensor.shape for name, tensor in open_checkpoint(moved).weights().items()} == weights
    train_each(1, [bench.flags("tied", moved)])
    bench.check("tied", moved)

    assert read_metrics(stopped) == read_metrics(straight)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (stopped, straight))
    assert "lm_head.weight" not in ours and all(ours[name].equal(theirs[name]) for name in theirs)


@pytest.mark.parametrize(
    ("model", "optimizer", "layouts"),
    [
        ("tied", "muon", ["--tp_size 2 --pp_size 2", "--tp_size 2 --fsdp"]),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("tied", "adafactor", ["--tp_size 2 --pp_size 2", "--tp_size 2 --fsdp"]),
                ("moe", "muon", ["--ep_size 2 --pp_size 2", "--ep_size 2 --tp_size 2 --fsdp"]),
                ("moe", "adafactor", ["--ep_size 2 --cp_size 2", "--ep_size 2 --tp_size 2 --fsdp"]),
            ]
        ),
    ],
)
def test_random_weights_and_whole_matrix_optimizers_do_not_depend_on_the_layout(
    bench, tmp_path, model, optimizer, layouts
):
    """tests/libs/training holds the single process to torch's own optimizers."""
    common = f"--pretrained false --optimizer {optimizer} --train_steps 4"
    layouts = [f"{layouts[0]} --stop_after_steps 2", layouts[1]]
    train_each(1, [bench.flags(model, tmp_path / "one", common)])
    train_each(4, [bench.flags(model, tmp_path / "four", f"{common} {layout}") for layout in layouts])
    for key in ("loss", "grad_norm", "eval_loss"):
        np.testing.assert_allclose(*(read_metrics(tmp_path / run, key) for run in ("four", "one")), rtol=1e-5)

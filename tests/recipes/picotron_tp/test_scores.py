"""--choice_path on any layout, and what evaluate.py and sample.py make of the result."""

import pytest
import torch

from tests.launch import read_metrics, run_script
from tests.libs.pretraining.cases import reference_scores, write_arc
from tests.recipes.picotron_tp.reference import SEQ_LEN, train_each
from tests.tiny_models import load_reference

SLOW = pytest.mark.slow
NAMES = "accuracy/arc", "accuracy_norm/arc"


@pytest.mark.parametrize(
    ("nproc", "model", "layouts"),
    [
        (2, "tied", ["--cp_size 2", "--pp_size 2"]),
        pytest.param(4, "tied", ["--tp_size 2 --cp_size 2", "--pp_size 2 --fsdp --pp_engine interleaved"], marks=SLOW),
        pytest.param(4, "moe", ["--ep_size 2 --pp_size 2", "--ep_size 2 --cp_size 2 --fsdp"], marks=SLOW),
    ],
)
def test_accuracies_equal_transformers_on_any_layout(bench, tmp_path, nproc, model, layouts):
    records = write_arc(tmp_path / "arc.jsonl")
    more = f"--choice_path {tmp_path / 'arc.jsonl'} --train_steps 2 --eval_interval 0 --micro_batch_size 6"
    train_each(nproc, [bench.flags(model, tmp_path / str(i), f"{more} {layout}") for i, layout in enumerate(layouts)])
    before, after = (
        reference_scores(load_reference(x), records, SEQ_LEN) for x in (bench.folder / model, tmp_path / "0")
    )
    for index in range(len(layouts)):
        found = [read_metrics(tmp_path / str(index), f"eval_{name}") for name in NAMES]
        assert found == [[before[1], after[1]], [before[2], after[2]]]


@pytest.mark.parametrize("model", ["tied", pytest.param("moe", marks=pytest.mark.slow)])
def test_a_checkpoint_and_its_export_are_evaluated_and_sampled_as_by_transformers(bench, tmp_path, model):
    records, run, script = write_arc(tmp_path / "arc.jsonl"), tmp_path / "run", "recipes/picotron_tp/{}.py".format
    run_script(script("train"), *bench.flags(model, run, "--train_steps 2 --learning_rate 1e-5")).ok()
    run_script(script("export"), "--checkpoint", run, "--output_dir", tmp_path / "out").ok()
    reference = load_reference(run)
    expected = dict(zip(NAMES, reference_scores(reference, records, SEQ_LEN)[1:], strict=True))
    flags = "--choice_path", tmp_path / "arc.jsonl", "--seq_len", SEQ_LEN
    assert run_script(script("evaluate"), "--checkpoint", run, *flags).json() == expected
    flags += "--dev_path", bench.folder / "dev.npy"
    found = run_script(script("evaluate"), "--checkpoint", tmp_path / "out", *flags).json()
    assert found.items() >= expected.items()
    assert found["loss"] == pytest.approx(read_metrics(run, "eval_loss")[-1], rel=1e-5)

    ids = list(range(40, 48))
    flags = "--prompt_ids", ",".join(map(str, ids)), "--max_new_tokens", 8, "--temperature", 0, "--dtype", "float32"
    for _ in range(8):  # Past the context, which then slides.
        ids.append(int(reference(torch.tensor([ids[-SEQ_LEN:]])).logits[0, -1].argmax()))
    assert run_script(script("sample"), "--checkpoint", run, *flags).ok().stdout.split() == list(map(str, ids))

import math

import pytest
import torch
from pytest import approx

from tests.launch import on_ranks, read_metrics
from tests.recipes.dpo.cases import BETA, encode_side, pairs, train_by_formula
from tests.recipes.sft_llama_fsdp.cases import BATCH, call, history_of, write_records
from tests.tiny_models import load_reference, save_tiny_model
from tests.tiny_tokenizer import tiny_tokenizer

CASES = [{"loss": name} for name in ("sigmoid", "ipo", "hinge", "simpo", "orpo")] + [{"sft_weight": 0.7}]


def assert_same_history(folder, expected):
    for key, values in history_of(folder).items():
        assert values[0] == approx(expected[key][0], rel=1e-5), key
        # Adam divides by the gradient's size, so later steps magnify the rounding of the first.
        assert values == approx(expected[key], rel=2e-4), key


@pytest.mark.parametrize("options", CASES, ids=str)
def test_loss_and_gradient_equal_the_formula_on_one_sequence_at_a_time(flags, tmp_path, options):
    call("train", **flags | options, output_dir=tmp_path)
    assert_same_history(tmp_path, train_by_formula(load_reference(flags["base_model"]), pairs(), **options))
    assert (tmp_path / "reference_log_probs.jsonl").exists() == (options.get("loss") not in ("simpo", "orpo"))


def train_on_ranks(runs, ranks):
    def train():
        from tests.recipes.sft_llama_fsdp.cases import call

        for each in runs:
            call("train", **each)

    on_ranks(ranks, train)


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [{"fsdp": "none", "micro_batch_size": 3}, {"fsdp": "full_shard", "seq_len": 96, "share_prefixes": False}]),
        pytest.param(
            3,
            [{"deepspeed_config": "zero2"}, {"deepspeed_config": "zero3"}, {"fsdp": "full_shard offload"}],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_no_micro_batch_engine_or_number_of_ranks_changes_the_result(flags, tmp_path, ranks, layouts):
    train_on_ranks([flags | each | {"output_dir": tmp_path / str(at)} for at, each in enumerate(layouts)], ranks)
    expected = train_by_formula(load_reference(flags["base_model"]), pairs())
    for at in range(len(layouts)):
        assert_same_history(tmp_path / str(at), expected)


def test_the_first_loss_is_ln_2_also_for_a_model_with_dropout(flags, tmp_path):
    base = save_tiny_model(tmp_path / "base", attention_dropout=0.3)
    call("train", **flags | {"base_model": base, "val_set_size": 3}, output_dir=tmp_path / "run", train_steps=1)
    for key in ("loss", "eval_loss"):
        assert read_metrics(tmp_path / "run", key)[0] == approx(math.log(2), rel=1e-5)
    assert load_reference(tmp_path / "run").config.attention_dropout == 0.3


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["sigmoid", "ipo", "hinge"])
def test_loss_gradient_and_rewards_equal_trls_on_the_same_ids(flags, tmp_path, loss):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    records = [record for record in pairs() if len(record["chosen"]) == 1][:BATCH]  # TRL trains the user's turns too.
    other = save_tiny_model(tmp_path / "other", initializer_range=0.3)
    data = write_records(tmp_path / "pairs.jsonl", records)
    call("train", **flags | {"data_path": data}, loss=loss, reference_model=other, output_dir=tmp_path / "run")

    rows = []
    for record in records:
        row = {}
        for side in ("chosen", "rejected"):
            ids, trained = encode_side(record, side)
            row |= {
                "prompt_ids": ids[: trained.index(True)],
                f"{side}_ids": [i for i, t in zip(ids, trained, strict=True) if t],
            }
        rows.append(row)
    model = load_reference(flags["base_model"])
    arguments = DPOConfig(str(tmp_path), use_cpu=True, bf16=False, beta=BETA, loss_type=[loss], report_to="none")
    strings = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    trainer = DPOTrainer(
        model, load_reference(other), arguments, train_dataset=strings, processing_class=tiny_tokenizer()
    )
    value = trainer.compute_loss(model.train(), trainer.data_collator(rows))
    value.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    names = {"chosen": "chosen", "rejected": "rejected", "margin": "margins", "accuracy": "accuracies"}
    theirs = {f"reward_{ours}": trainer._metrics["train"][f"rewards/{name}"][0] for ours, name in names.items()}
    for key, expected in (theirs | {"loss": value.item(), "grad_norm": norm.item()}).items():
        assert read_metrics(tmp_path / "run", key)[0] == approx(expected, rel=1e-5), key

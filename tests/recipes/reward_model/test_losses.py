import pytest
import torch
from pytest import approx

from libs.errors import UserError
from tests.launch import read_metrics
from tests.recipes.dpo.test_losses import assert_same_history, train_on_ranks
from tests.recipes.reward_model.cases import load_classifier, records_of, save_classifier, train_by_formula
from tests.recipes.sft_llama_fsdp.cases import BATCH, call, history_of, write_records
from tests.recipes.test_preferences_on_any_model import MODELS
from tests.tiny_models import save_tiny_model
from tests.tiny_tokenizer import tiny_tokenizer


@pytest.mark.parametrize(("form", "options"), [("pair", {"center_weight": 0.1}), ("label", {}), ("score", {})])
def test_loss_and_gradient_equal_the_formula_on_one_sequence_at_a_time(flags, tmp_path, form, options):
    data = write_records(tmp_path / "data.jsonl", records_of(form))
    call("train", **flags | options | {"data_path": data}, output_dir=tmp_path / "run")
    expected = train_by_formula(load_classifier(flags["base_model"]), records_of(form), **options)
    assert_same_history(tmp_path / "run", expected)


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [{"fsdp": "none", "micro_batch_size": 3}, {"fsdp": "full_shard", "share_prefixes": False}]),
        pytest.param(
            3,
            [{"deepspeed_config": "zero2"}, {"deepspeed_config": "zero3"}, {"fsdp": "full_shard offload"}],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_no_micro_batch_engine_or_number_of_ranks_changes_the_result(flags, tmp_path, ranks, layouts):
    train_on_ranks([flags | each | {"output_dir": tmp_path / str(at)} for at, each in enumerate(layouts)], ranks)
    expected = train_by_formula(model := load_classifier(flags["base_model"]), records_of("pair"))
    for at in range(len(layouts)):
        assert_same_history(tmp_path / str(at), expected)
        torch.testing.assert_close(load_classifier(tmp_path / str(at)).score.weight, model.score.weight)


@pytest.mark.slow
def test_the_stock_path_and_a_mixture_of_experts_equal_the_formula_on_two_sharded_ranks(flags, tmp_path):
    bases = {name: save_classifier(tmp_path / name, name, **MODELS[name]) for name in ("bloom", "mixtral")}
    train_on_ranks([flags | {"base_model": base, "output_dir": base / "run"} for base in bases.values()], 2)
    for base in bases.values():
        assert_same_history(base / "run", train_by_formula(load_classifier(base), records_of("pair")))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_run_from_a_language_model_continues_exactly(flags, tmp_path, lora_rank):
    flags = flags | {"base_model": save_tiny_model(tmp_path / "base"), "lora_rank": lora_rank, "val_set_size": 3}
    call("train", **flags, output_dir=tmp_path / "whole")
    call("train", **flags, output_dir=tmp_path / "parts", stop_after_steps=1)
    call("train", **flags, output_dir=tmp_path / "parts")
    assert history_of(tmp_path / "parts") == history_of(tmp_path / "whole")
    assert len(read_metrics(tmp_path / "parts", "eval_accuracy")) == 2


def test_a_dry_run_plans_the_job_and_refuses_mixed_forms(flags, tmp_path, capsys):
    call("train", **flags, dry_run=True)
    assert "optimizer" in capsys.readouterr().out
    mixed = write_records(tmp_path / "mixed.jsonl", records_of("label") + records_of("pair"))
    with pytest.raises(UserError, match="has labels and pairs"):
        call("train", **flags | {"data_path": mixed}, dry_run=True)


@pytest.mark.slow
def test_loss_gradient_and_accuracy_equal_trls_on_the_same_records(flags, tmp_path):
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    call("train", **flags, center_weight=0.1, train_steps=1, output_dir=tmp_path / "run")
    model = load_classifier(flags["base_model"])
    arguments = RewardConfig(str(tmp_path), use_cpu=True, bf16=False, center_rewards_coefficient=0.1, report_to="none")
    dataset = Dataset.from_list(records_of("pair")[:BATCH])
    trainer = RewardTrainer(model, arguments, train_dataset=dataset, processing_class=tiny_tokenizer())
    value = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
    value.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    theirs = {name: trainer._metrics["train"][name][0] for name in ("accuracy", "margin")}
    for key, expected in (theirs | {"loss": value.item(), "grad_norm": norm.item()}).items():
        assert read_metrics(tmp_path / "run", key)[0] == approx(expected, rel=1e-5), key

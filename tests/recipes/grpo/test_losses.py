import pytest
import torch
from pytest import approx

from tests.launch import read_metrics
from tests.recipes.dpo.test_losses import train_on_ranks
from tests.recipes.grpo.cases import GROUP, NEW_TOKENS, TEMPERATURE, log_probs_of, logged_groups, train_by_formula
from tests.recipes.sft_llama_fsdp.cases import BATCH, call, history_of
from tests.tiny_models import load_reference, save_tiny_model
from tests.tiny_tokenizer import tiny_tokenizer

CASES = [
    {},
    {"loss": "grpo", "beta": 0.2, "updates_per_batch": 2},
    {"loss": "dr_grpo", "mask_truncated": True},
    {"loss": "dapo", "mask_truncated": True, "updates_per_batch": 2, "clip_low": 0.1, "clip_high": 0.15},
    {"loss": "cispo", "updates_per_batch": 2, "clip_high": 0.1},
    {"loss": "gspo", "updates_per_batch": 2, "clip_low": 0.05},
]


def assert_same_history(folder, expected):
    for key, values in history_of(folder).items():
        # A loss is a sum of terms of both signs, each near 1, so its rounding error is absolute.
        assert values == approx(expected[key], rel=2e-4, abs=2e-6), key


@pytest.mark.parametrize("options", CASES, ids=str)
def test_loss_and_gradient_equal_the_formula_on_the_sampled_ids(flags, tmp_path, options):
    call("train", **flags | options, output_dir=tmp_path)
    groups = logged_groups(tmp_path)
    assert {stopped for group in groups for stopped in group["stopped"]} == {True, False}
    assert all(len({tuple(ids) for ids in group["ids"]}) > 1 for group in groups)
    assert_same_history(tmp_path, train_by_formula(load_reference(flags["base_model"]), groups, BATCH, **options))


def test_the_samples_come_from_the_current_weights_at_the_temperature(flags, tmp_path):
    call("train", **flags | {"learning_rate": 0.02}, train_steps=1, output_dir=tmp_path / "one")
    call("train", **flags | {"learning_rate": 0.02}, train_steps=2, output_dir=tmp_path / "two")
    model, groups = load_reference(tmp_path / "one"), logged_groups(tmp_path / "two")[BATCH:]
    with torch.no_grad():
        log_probs = torch.cat(
            [log_probs_of(model, group["prompt_ids"], ids) for group in groups for ids in group["ids"]]
        )
    assert read_metrics(tmp_path / "two", "entropy")[1] == approx(-log_probs.mean().item(), rel=1e-5)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_no_micro_batch_or_number_of_ranks_changes_the_samples_or_the_result(flags, tmp_path, ranks):
    flags = flags | {"beta": 0.2, "updates_per_batch": 2, "lora_rank": 2 * (ranks - 2)}
    layouts = [{"fsdp": "none", "micro_batch_size": 3}, {"fsdp": "full_shard", "share_prefixes": False}]
    call("train", **flags, output_dir=tmp_path / "alone")
    train_on_ranks([flags | each | {"output_dir": tmp_path / str(at)} for at, each in enumerate(layouts)], ranks)
    for at in range(len(layouts)):
        assert logged_groups(tmp_path / str(at)) == logged_groups(tmp_path / "alone")
        assert_same_history(tmp_path / str(at), history_of(tmp_path / "alone"))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["dapo", "grpo", "dr_grpo", "cispo", "gspo"])
def test_loss_and_gradient_equal_trls_on_the_same_samples(flags, tmp_path, loss):
    """Two updates on one batch, with a KL term. TRL computes the advantages too, from the logged samples."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from tests.recipes.sft_llama_fsdp.cases import CLIP, RATE

    options = {"loss": loss, "beta": 0.2, "updates_per_batch": 2, "clip_high": 0.1, "weight_decay": 0}
    call("train", **flags | options, train_steps=1, output_dir=tmp_path / "run")
    groups = logged_groups(tmp_path / "run")
    by_prompt = {group["prompt"]: group for group in groups}

    def replay(prompts, trainer):
        chosen = [(by_prompt[prompt], at % GROUP) for at, prompt in enumerate(prompts)]
        ids = [group["ids"][at] for group, at in chosen]
        rewards = [group["rewards"][at] for group, at in chosen]
        return {
            "prompt_ids": [g["prompt_ids"] for g, _ in chosen],
            "completion_ids": ids,
            "logprobs": None,
            "known": rewards,
        }

    arguments = GRPOConfig(
        str(tmp_path),
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "save_strategy": "no"},
        **{"per_device_train_batch_size": BATCH * GROUP, "num_generations": GROUP, "num_iterations": 2, "max_steps": 2},
        **{"max_completion_length": NEW_TOKENS, "temperature": TEMPERATURE, "beta": 0.2, "logging_steps": 1},
        **{"learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": CLIP},
        **{"adam_beta2": 0.95, "adam_epsilon": 1e-6, "epsilon_high": 1.1 if loss == "cispo" else 0.1},
        loss_type="grpo" if loss == "gspo" else loss,
        importance_sampling_level="sequence" if loss == "gspo" else "token",
    )
    trainer = GRPOTrainer(
        str(save_tiny_model(tmp_path / "base")),
        reward_funcs=lambda known, **_: known,
        args=arguments,
        train_dataset=Dataset.from_list([{"prompt": prompt} for prompt in by_prompt]),
        processing_class=tiny_tokenizer(),
        rollout_func=replay,
    )
    trainer.train()
    for key in ("loss", "grad_norm", "kl"):
        expected = sum(row[key] for row in trainer.state.log_history[:2]) / 2
        assert read_metrics(tmp_path / "run", key)[0] == approx(expected, rel=2e-4, abs=2e-6), key

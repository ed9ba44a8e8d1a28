from functools import partial

import pytest
import torch

from libs.kernels import Kernels
from tests.launch import on_ranks, read_metrics
from tests.recipes.distill.cases import (
    NEW_TOKENS,
    STOP_IDS,
    TEMPERATURE,
    assert_follows,
    assert_same_history,
    recorded_run,
    step_loss,
)
from tests.recipes.sft_llama_fsdp.cases import call, conversations, encode, history_of
from tests.tiny_models import assert_near, load_reference, save_tiny_model
from tests.tiny_tokenizer import VOCAB_SIZE, tiny_tokenizer

LOSSES = [{"loss": "reverse_kl"}, {"loss": "forward_kl"}, {"loss": "jsd", "beta": 0.2}]
every_loss = pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss["loss"])


def assert_run_follows_the_formula(flags, folder, loss=None, teacher=None):
    student, teacher = load_reference(flags["base_model"]), teacher or load_reference(flags["teacher_model"])
    steps = recorded_run(**flags | (loss or {}), output_dir=folder)
    assert_follows(folder, student, steps, lambda model, step: step_loss(model, teacher, step, **loss or {}))
    return student, steps


@every_loss
def test_each_loss_and_the_export_equal_the_formula_on_one_sequence_at_a_time(flags, tmp_path, loss):
    student, _ = assert_run_follows_the_formula(flags | {"on_policy": 0.5}, tmp_path, loss)
    for (name, found), expected in zip(load_reference(tmp_path).named_parameters(), student.parameters(), strict=True):
        assert_near(found, expected, 1e-4, name)


@every_loss
def test_a_head_with_a_bias_takes_the_written_out_losses(flags, tmp_path, loss, monkeypatch):
    monkeypatch.delattr(Kernels, "linear_divergence")
    teacher = save_tiny_model(tmp_path / "teacher", "phi", seed=1)
    assert_run_follows_the_formula(flags | {"teacher_model": teacher}, tmp_path / "run", loss)


@pytest.mark.parametrize(
    ("role", "family", "changes"),
    [
        ("teacher_model", "gemma2", {"head_dim": 8, "final_logit_softcapping": 1.5}),
        ("base_model", "gemma2", {"head_dim": 8, "final_logit_softcapping": 1.5}),
        pytest.param("teacher_model", "bloom", {}, marks=pytest.mark.slow),
        pytest.param("teacher_model", "mixtral", {}, marks=pytest.mark.slow),
    ],
)
def test_capped_logits_the_stock_path_and_experts_equal_the_formula(flags, tmp_path, role, family, changes):
    model = save_tiny_model(tmp_path / "model", family, seed=2, **changes)
    assert_run_follows_the_formula(flags | {role: model}, tmp_path / "run")


def test_a_teacher_in_nf4_is_the_one_that_bitsandbytes_makes(flags, tmp_path):
    from tests.tiny_nf4 import load_nf4

    teacher = load_nf4(flags["teacher_model"])
    assert_run_follows_the_formula(flags | {"teacher_quantize": "nf4"}, tmp_path, teacher=teacher)


@every_loss
def test_each_loss_and_its_gradient_equal_trls(flags, tmp_path, loss):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    teacher, beta = load_reference(flags["teacher_model"]), loss.get("beta", float(loss["loss"] == "reverse_kl"))

    def trl_loss(student, sequences):
        length = max(len(ids) for ids, _ in sequences)
        ids = torch.tensor([ids + [0] * (length - len(ids)) for ids, _ in sequences])
        mask = torch.tensor([[at in trained for at in range(1, length)] for _, trained in sequences])
        hidden = [model.model(ids).last_hidden_state[:, :-1] for model in (student, teacher)]
        heads = [model.lm_head.weight[:VOCAB_SIZE] for model in (student, teacher)]
        options = {"teacher_logit_scale": 1 / teacher.config.logits_scaling, "temperature": TEMPERATURE}
        return _chunked_divergence_loss(*hidden, *heads, mask, beta, **options)[0]

    teacher.requires_grad_(False)
    steps = recorded_run(**flags | loss, output_dir=tmp_path)
    assert_follows(tmp_path, load_reference(flags["base_model"]), steps, trl_loss)


@pytest.mark.parametrize("on_policy", [0, 0.5, 1])
def test_the_share_of_sampled_answers_follows_on_policy_and_a_cut_one_has_no_stop_token(flags, tmp_path, on_policy):
    flags = flags | {"num_epochs": 3, "on_policy": on_policy, "max_new_tokens": NEW_TOKENS if on_policy else None}
    sequences = [each for step in recorded_run(**flags, output_dir=tmp_path) for each in step]
    of_data = [(ids[:-1], [at for at, flag in enumerate(mask) if flag]) for ids, mask in map(encode, conversations())]
    sampled = [each for each in sequences if each not in of_data]
    assert len(sequences) == 39 and len(sampled) / 39 == pytest.approx(on_policy, abs=0.2 * (0 < on_policy < 1))
    render = partial(tiny_tokenizer().apply_chat_template, add_generation_prompt=True, return_dict=False)
    prompts = [render(record["messages"][:-1]) for record in conversations()]
    for ids, trained in sampled:
        assert ids[: trained[0]] in prompts and trained == list(range(trained[0], len(ids)))
        assert max(ids) < VOCAB_SIZE and (ids[-1] in STOP_IDS or len(trained) == NEW_TOKENS)
    assert {ids[-1] in STOP_IDS for ids, _ in sampled} == ({True, False} if on_policy else set())
    assert bool(read_metrics(tmp_path, "truncated")) == bool(on_policy)


SHARDED = {"shard_teacher": True}


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (1, [{"micro_batch_size": 4}, {"share_prefixes": False, "activation_checkpointing": True}]),
        (2, [{"fsdp": "none"}, SHARDED]),
        pytest.param(3, [{"fsdp": "none"} | SHARDED, {"fsdp": "full_shard offload"} | SHARDED], marks=pytest.mark.slow),
        pytest.param(
            2, [{"deepspeed_config": "zero2"}, {"deepspeed_config": "zero3"} | SHARDED], marks=pytest.mark.slow
        ),
        pytest.param(1, [{"kernels": "triton"}], marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("lora", [{}, pytest.param({"lora_rank": 4}, marks=pytest.mark.slow)], ids=["whole", "lora"])
def test_no_layout_changes_the_samples_the_loss_or_the_evaluation(flags, tmp_path, ranks, layouts, lora):
    flags = flags | lora | {"on_policy": 0.7, "val_set_size": 4, "seq_len": 64}

    def train():
        for index, layout in enumerate(layouts):
            call("train", **flags | layout, output_dir=tmp_path / str(index))

    def results(folder):
        return history_of(folder) | {"eval_loss": read_metrics(folder, "eval_loss")}

    call("train", **flags, output_dir=tmp_path / "plain")
    on_ranks(ranks, train)
    for folder in (tmp_path / str(index) for index in range(len(layouts))):
        assert_same_history(results(folder), results(tmp_path / "plain"))
        assert (folder / "completions.jsonl").read_text() == (tmp_path / "plain/completions.jsonl").read_text()

"""A trained reward model gives the same scores in its run, in transformers, and as --reward."""

import json
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig

import ladle
from libs.data import Prompt
from libs.errors import UserError
from libs.finetuning import ExportFlags, ModelSource, open_rewards, run_export
from libs.finetuning.answering.command import run_generate
from libs.finetuning.answering.flags import GenerateFlags
from libs.generation import Answer
from libs.models import CausalLM
from tests.launch import read_metrics
from tests.recipes.grpo.cases import GRPO, prompts
from tests.recipes.reward_model.cases import load_classifier, near, padded_scores, records_of, score_of
from tests.recipes.sft_llama_fsdp.cases import call, write_records
from tests.tiny_families import save_family
from tests.tiny_models import save_tiny_model
from tests.tiny_tokenizer import CHATML, VOCAB_SIZE, tiny_tokenizer

RECORDS = [record for record in records_of("score") if len(record["messages"]) == 2]
CHATS = [record["messages"] for record in RECORDS]


def rewards_of(*models):
    options = {"device": "cpu", "dtype": "float32", "kernels": "auto", "trust_remote_code": False}
    return open_rewards(SimpleNamespace(reward=list(map(str, models)), reward_weights=[], timeout_minutes=1, **options))


def scores_of(model, chats=CHATS):
    asked = [Prompt([], chat[:-1], None, None, None, [], {}, "here") for chat in chats]
    answers = [[Answer([0], chat[-1]["content"], True, 0.0, [True])] for chat in chats]
    return [group[0].total for group in rewards_of(model).score(asked, answers).groups]


def train(flags, tmp_path, **own):
    """Returns the run's folder, and the mean squared error that it measured on RECORDS at its end."""
    data = write_records(tmp_path / "data.jsonl", RECORDS)
    call("train", **flags | {"data_path": data, "dev_path": data} | own, output_dir=tmp_path / "run")
    return tmp_path / "run", read_metrics(tmp_path / "run", "eval_loss")[-1]


def error_of(scores):
    return float(
        sum((score - record["score"]) ** 2 for score, record in zip(scores, RECORDS, strict=True)) / len(CHATS)
    )


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("qwen3", {"pad_token_id": 0}),  # Its head is not tied, and its config names another padding token.
        pytest.param("gpt2", {}, marks=pytest.mark.slow),
    ],
)
def test_transformers_gives_the_runs_scores_in_a_padded_batch(flags, tmp_path, family, changes):
    # The template ends with the stop token, which is also the padding token, or stands in for a missing one.
    tokenizer = tiny_tokenizer(CHATML.replace("<|im_end|>\\n", "<|im_end|>"))
    tokenizer.pad_token = None if family == "llama" else tokenizer.pad_token
    base = save_tiny_model(tmp_path / "base", family, tokenizer=tokenizer, **changes)
    run, loss = train(flags, tmp_path, base_model=base)
    scores = padded_scores(load_classifier(run), run, CHATS)
    assert error_of(scores) == approx(loss, rel=1e-5)
    assert scores_of(run) == scores_of(next(run.glob("checkpoints/step-*"))) == near(scores)
    assert not (run / "generation_config.json").exists() and "text-classification" in (run / "README.md").read_text()


def test_an_adapter_gives_the_runs_scores_in_transformers_peft_and_merged(flags, tmp_path):
    from peft import AutoPeftModelForSequenceClassification

    run, loss = train(flags, tmp_path, base_model=save_tiny_model(tmp_path / "base", "qwen3"), lora_rank=2)
    run_export(ExportFlags(checkpoint=str(run), output_dir=str(tmp_path / "merged"), merge=True))
    options = {"num_labels": 1, "pad_token_id": AutoTokenizer.from_pretrained(run).pad_token_id}
    loaders = (AutoModelForSequenceClassification, AutoPeftModelForSequenceClassification)
    for model in (load_classifier(tmp_path / "merged"), *(each.from_pretrained(run, **options) for each in loaders)):
        scores = padded_scores(model, run, CHATS)
        assert error_of(scores) == approx(loss, rel=1e-5) and scores_of(run) == near(scores)
    with pytest.raises(UserError, match="is a reward model"):
        ModelSource.open(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"lora_rank": 2, "quantize": "nf4"}, {"smart_embedding": True, "dtype": "bfloat16"}]
)
def test_a_run_from_python_with_other_flags_scores_as_it_was_evaluated(flags, tmp_path, options):
    base = save_tiny_model(tmp_path / "base", hidden_size=64, intermediate_size=64)
    own = {"base_model": base, "data_path": RECORDS, "dev_path": RECORDS, "activation_checkpointing": True}
    run = ladle.train(**flags | own | options, output_dir=tmp_path / "run")
    assert error_of(scores_of(run.folder)) == approx(
        run.metrics[-1]["eval_loss"], rel=2e-2 if "dtype" in options else 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_multimodal_base_exports_as_its_own_classifier(flags, tmp_path, family):
    run, loss = train(flags, tmp_path, base_model=save_family(tmp_path / "base", family))
    scores = padded_scores(load_classifier(run), run, CHATS)
    assert error_of(scores) == approx(loss, rel=1e-4) and scores_of(run) == near(scores)


def test_a_model_that_was_trained_on_plain_text_gets_plain_text(flags, tmp_path):
    data = write_records(tmp_path / "plain.jsonl", [{"prompt": "the cat", "completion": " is", "label": True}])
    call("train", **flags | {"data_path": data}, plain_text=True, output_dir=(run := tmp_path / "run"))
    expected = load_classifier(run)(**AutoTokenizer.from_pretrained(run)("the cat is", return_tensors="pt")).logits[0]
    chat = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": " is"}]
    assert scores_of(run, [chat]) == near(expected.detach())


@pytest.mark.parametrize("labels", [1, 2])
def test_an_encoder_scores_the_prompt_and_the_answer_as_a_pair(tmp_path, labels):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=VOCAB_SIZE, num_labels=labels, pad_token_id=2, initializer_range=0.5, **sizes)
    (model := AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained(tmp_path)
    (tokenizer := tiny_tokenizer(None)).sep_token = "<|im_start|>"
    tokenizer.save_pretrained(tmp_path)
    texts = ([turn["content"] for turn in chat] for chat in CHATS)
    logits = torch.cat([model(**tokenizer(*pair, return_tensors="pt")).logits.detach() for pair in texts])
    assert scores_of(tmp_path) == near(logits[:, 0] if labels == 1 else logits[:, 1] - logits[:, 0])


def test_grpo_and_generate_score_with_a_model_and_compute_each_prompt_once(flags, tmp_path, monkeypatch):
    policy, data = save_tiny_model(tmp_path / "policy"), write_records(tmp_path / "prompts.jsonl", prompts()[:3])
    forward, rows = CausalLM.forward, []

    def noting(model, forest, *args, **options):
        rows.extend([forest] * (options.get("output") == "scores"))
        return forward(model, forest, *args, **options)

    monkeypatch.setattr(CausalLM, "forward", noting)
    own = {"base_model": policy, "data_path": data, "reward": flags["base_model"], "train_steps": 1}
    call("train", **GRPO | own, output_dir=tmp_path / "run")
    assert len(rows[-1].branch_ends) == 3 * GRPO["num_generations"]
    assert len(rows[-1]) < 0.6 * rows[-1].branch_lengths.sum()
    assert read_metrics(tmp_path / "run", "grad_norm")[0] > 0

    options = {"reward": [str(flags["base_model"])], "max_new_tokens": 4, "dtype": "float32", "device": "cpu"}
    run_generate(GenerateFlags(checkpoint=str(policy), data_path=str(data), output_path=f"{tmp_path}/out", **options))
    model = load_classifier(flags["base_model"])
    for path in (tmp_path / "out", tmp_path / "run" / "completions.jsonl"):
        for row in map(json.loads, path.read_text().splitlines()):
            chats = (
                [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": each}]
                for each in row["completions"]
            )
            assert row["rewards/classifier"] == near(score_of(model, chat).detach() for chat in chats)
    with pytest.raises(UserError, match="is a language model"):
        rewards_of(policy)

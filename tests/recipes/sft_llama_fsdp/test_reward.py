"""--reward adds eval_reward to each evaluation, and changes nothing else."""

import pytest

from libs.errors import UserError
from tests.launch import read_metrics
from tests.recipes.sft_llama_fsdp.cases import COMMON, call, conversations, history_of, train_each, write_records
from tests.tiny_models import save_tiny_model

REWARD = """
import torch

def ids(completion_ids):
    torch.rand(1)
    return [sum(ids) for ids in completion_ids]
"""
RUN = {"val_set_size": 3, "eval_interval": 1, "learning_rate": 0.05}


@pytest.fixture
def scoring(tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    return {"reward": f"{tmp_path}/reward.py:ids", "reward_weights": 0.5, "max_new_tokens": 4}


def assert_same_training(first, second):
    assert history_of(first) == history_of(second)
    assert read_metrics(first, "eval_loss") == read_metrics(second, "eval_loss")
    weights = [next(folder.glob("*.safetensors")).read_bytes() for folder in (first, second)]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    "layouts",
    [
        [{"fsdp": "full_shard"}],
        pytest.param(
            [{"fsdp": "none"}, {"fsdp": "offload"}, {"deepspeed_config": "zero2"}, {"deepspeed_config": "zero3"}],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_every_engine_logs_the_same_reward_and_trains_bit_for_bit_as_without(inputs, scoring, tmp_path, layouts):
    call("train", **COMMON | inputs | RUN | scoring, output_dir=tmp_path / "alone")
    expected = read_metrics(tmp_path / "alone", "eval_reward")
    assert len(expected) == 3 and len(set(expected)) > 1
    assert read_metrics(tmp_path / "alone", "eval_reward/ids") == [2 * value for value in expected]
    runs = [
        inputs | RUN | layout | flags | {"output_dir": tmp_path / f"{index}-{bool(flags)}"}
        for index, layout in enumerate(layouts)
        for flags in (scoring, {})
    ]
    train_each(runs, 2)
    for index in range(len(layouts)):
        assert read_metrics(tmp_path / f"{index}-True", "eval_reward") == expected
        assert_same_training(tmp_path / f"{index}-True", tmp_path / f"{index}-False")


def test_a_run_with_dropout_can_be_continued_with_a_reward(inputs, scoring, tmp_path):
    flags = COMMON | inputs | RUN | {"lora_rank": 2, "lora_dropout": 0.5, "train_steps": 3}
    call("train", **flags, output_dir=tmp_path / "plain")
    call("train", **flags, stop_after_steps=1, output_dir=tmp_path / "run")
    call("train", **flags | scoring, output_dir=tmp_path / "run")
    assert len(read_metrics(tmp_path / "run", "eval_reward")) == 2
    assert_same_training(tmp_path / "run", tmp_path / "plain")


def test_plain_text_is_still_trained_on_but_cannot_be_scored(inputs, scoring, tmp_path):
    mixed = write_records(tmp_path / "mixed.jsonl", [*conversations()[:4], {"text": "the cat is going to sea"}])
    flags = COMMON | inputs | {"data_path": mixed, "dev_path": inputs["data_path"], "skip_bad_records": True}
    flags["val_set_size"] = None
    call("train", **flags, output_dir=tmp_path / "plain")
    call("train", **flags | scoring, output_dir=tmp_path / "run")
    assert_same_training(tmp_path / "run", tmp_path / "plain")
    for changes, message in [
        ({"dev_path": mixed}, r"mixed\.jsonl:5: --reward cannot score"),
        ({"answer_turn": "tool_call"}, "no validation example calls a tool"),
        ({"dev_path": None, "val_set_size": 0}, "would have no effect"),
    ]:
        with pytest.raises(UserError, match=message):
            call("train", **flags | scoring | changes, output_dir=tmp_path / "refused")


def test_eval_iters_scores_the_first_batches_of_each_file(tmp_path):
    (tmp_path / "reward.py").write_text("def worth(value, **_):\n    return value")
    files = [
        write_records(tmp_path / f"{value}.jsonl", [{"prompt": "cat", "completion": "sea", "value": value}] * 5)
        for value in (0, 1)
    ]
    flags = {"data_path": files[0], "dev_path": ",".join(map(str, files)), "eval_iters": 1, "global_batch_size": 2}
    flags |= {"reward": f"{tmp_path}/reward.py:worth", "max_new_tokens": 1, "train_steps": 1}
    call("train", **COMMON | flags, base_model=save_tiny_model(tmp_path / "base"), output_dir=tmp_path / "run")
    assert read_metrics(tmp_path / "run", "eval_reward") == [0.5, 0.5]

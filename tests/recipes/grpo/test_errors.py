"""A reward that keeps failing ends the run, and costs none of the steps before it."""

import pytest

from tests.launch import read_metrics, run_script
from tests.recipes.sft_llama_fsdp.cases import command_line

# The three held-out prompts get one answer each, so an evaluation's call is the smaller.
REWARD = """
import os, random

def flaky(completion_ids, trainer_state, **_):
    place, first = ("evaluation", 1) if len(completion_ids) < 4 else ("step", 2)
    if os.environ.get("FAIL") == place and trainer_state.global_step >= first:
        raise ConnectionError("the judge is down")
    return [sum(ids) % 7 + random.random() for ids in completion_ids]
"""


@pytest.mark.slow
def test_two_sharded_ranks_save_when_a_reward_fails_and_continue_bit_for_bit(flags, tmp_path):
    def train(name, fail=""):
        changes = {"reward": f"{tmp_path}/flaky.py:flaky", "output_dir": tmp_path / name, "recipe": None, "beta": 0.1}
        changes |= {"num_epochs": 2, "val_set_size": 3, "eval_interval": 2}
        return run_script("recipes/grpo/train.py", *command_line(flags | changes), nproc=2, env={"FAIL": fail})

    (tmp_path / "flaky.py").write_text(REWARD)
    train("unbroken").ok()
    for place in ("step", "evaluation"):
        log = train(place, fail=place).refusal()
        assert "the judge is down" in log and "Saved step 2" in log
        assert "after step 2" in train(place).ok().stderr
        for name in ("completions.jsonl", "model.safetensors"):
            assert (tmp_path / place / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
        for key in ("loss", "eval_reward"):
            assert read_metrics(tmp_path / place, key) == read_metrics(tmp_path / "unbroken", key) != []

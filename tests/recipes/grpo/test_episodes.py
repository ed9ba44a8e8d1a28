"""Episodes through the recipe. The agent writes down the ids of each of its calls, which the reference then runs."""

import html
import json

import pytest
import torch
from pytest import approx

from ladle.report import write_report
from libs.errors import UserError
from tests.launch import read_metrics
from tests.recipes.dpo.test_losses import train_on_ranks
from tests.recipes.grpo.cases import GROUP, advantages_by_formula, log_probs_of
from tests.recipes.grpo.test_losses import assert_same_history
from tests.recipes.sft_llama_fsdp.cases import call, history_of, train_reference, write_records
from tests.tiny_models import load_reference, save_tiny_model

CODE = '''
import json, random

async def agent(client, task, log):
    calls = []

    async def say(*messages):
        extra = {"return_token_ids": True}
        reply = await client.chat.completions.create(model="m", messages=messages, extra_body=extra)
        calls.append([reply.prompt_token_ids, reply.choices[0].token_ids])
        return {"role": "assistant", "content": reply.choices[0].message.content or ""}

    ask = {"role": "user", "content": f"<b>the task {task}"}
    first = await say(ask)
    second = await say(ask, first, more := {"role": "user", "content": f"the {random.random():.2f} " * 4})
    await say(ask, first, more, second, {"role": "user", "content": "Go on."})
    await say({"role": "user", "content": "Sum up: " + second["content"]})
    reward = sum(sum(ids) for _, ids in calls) % 7 / 10
    with open(log, "a") as file:
        file.write(json.dumps({"task": task, "calls": calls, "reward": reward}) + "\\n")
    return reward


class Dice:
    def reset(self):
        self.value = random.random()
        return f"The number is {self.value:.3f}."

    def roll(self):
        """Rolls."""

    def get_reward(self):
        return self.value
'''


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model that often ends its turn, so that some calls extend others."""
    folder = save_tiny_model(tmp_path_factory.mktemp("base"))
    model = load_reference(folder)
    model.lm_head.weight.data[2] *= 8 / model.lm_head.weight.data[2].norm()
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def episodes(flags, base, tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    data = write_records(tmp_path / "tasks.jsonl", [{"task": at, "log": str(tmp_path / "log")} for at in range(4)])
    changes = {"base_model": base, "data_path": data, "reward": None, "agent": f"{tmp_path}/code.py:agent"}
    return flags | changes | {"global_batch_size": 2, "seq_len": 160, "micro_batch_size": 1}


def by_plain_passes(base, log, loss):
    rows = list(map(json.loads, log.read_text().splitlines()))
    steps = iter([rows[: 2 * GROUP], rows[2 * GROUP :]])

    def loss_of(model, _):
        step, terms = next(steps), []
        for task in {row["task"] for row in step}:
            group = [row for row in step if row["task"] == task]
            for row, advantage in zip(group, advantages_by_formula([row["reward"] for row in group]), strict=True):
                log_probs = torch.cat([log_probs_of(model, *each) for each in row["calls"]])
                terms.append(-advantage * (log_probs - log_probs.detach()).exp())
        return torch.cat(terms).mean() if loss == "dapo" else torch.stack([each.mean() for each in terms]).mean()

    return train_reference(load_reference(base), [None], epochs=2, loss_of=loss_of), rows


@pytest.mark.parametrize("loss", ["dapo", "grpo", "gspo"])
def test_gradients_equal_a_plain_pass_over_each_call_though_no_tree_fits_a_micro_batch(episodes, base, tmp_path, loss):
    call("train", **episodes, loss=loss, output_dir=tmp_path / "run")
    expected, rows = by_plain_passes(base, tmp_path / "log", loss)
    assert_same_history(tmp_path / "run", expected)
    extends = [second[: len(a + b)] == a + b for (a, b), (second, _), *_ in (row["calls"] for row in rows)]
    assert set(extends) == {True, False}
    assert (
        read_metrics(tmp_path / "run", "turns") == [4, 4] and max(read_metrics(tmp_path / "run", "sampler_gap")) < 1e-4
    )
    # Sampling computes each token of the tree once, apart from the last of each prompt, which starts its answer.
    calls = [each for row in rows[: 2 * GROUP] for each in row["calls"]]
    tree = {tuple(prompt[: at + 1]) for prompt, _ in calls for at in range(len(prompt))}
    assert read_metrics(tmp_path / "run", "prefilled_tokens")[0] <= len(tree) + len(calls)
    page = write_report([tmp_path / "run"], tmp_path / "report.html")[0].read_text()
    assert "user: Go on." in page and html.escape("<b>the task") in page and "<b>the" not in page


def test_ranks_and_a_stop_change_nothing(episodes, tmp_path):
    episodes |= {"loss": "gspo", "updates_per_batch": 2, "beta": 0.1}
    call("train", **episodes, output_dir=tmp_path / "whole")
    call("train", **episodes, output_dir=tmp_path / "parts", stop_after_steps=1)
    call("train", **episodes, output_dir=tmp_path / "parts")
    for name in ("completions.jsonl", "model.safetensors"):
        assert (tmp_path / "parts" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    train_on_ranks([episodes | {"fsdp": "full_shard", "output_dir": tmp_path / "ranks"}], 2)
    assert_same_history(tmp_path / "ranks", history_of(tmp_path / "whole"))
    # Two caches share no prefix, so the ranks together compute at least what one does.
    alone, together = (read_metrics(tmp_path / name, "prefilled_tokens") for name in ("whole", "ranks"))
    assert 0 < alone[0] <= together[0]


def test_an_environment_needs_no_data_and_no_reward_function(episodes, tmp_path):
    episodes |= {"agent": None, "data_path": None, "environment": f"{tmp_path}/code.py:Dice", "seq_len": 400}
    with pytest.raises(UserError, match="such as chatml"):
        call("train", **episodes, output_dir=tmp_path / "run")
    call("train", **episodes | {"val_set_size": 2}, chat_template="chatml", train_steps=1, output_dir=tmp_path / "run")
    rows = list(map(json.loads, (tmp_path / "run" / "completions.jsonl").read_text().splitlines()))
    for row in rows:
        said = [float(records[0]["messages"][0]["content"][14:19]) for records in row["episodes"]]
        assert row["rewards/Dice"] == approx(said, abs=1e-3) and len(set(row["rewards"])) == GROUP
    first, last = read_metrics(tmp_path / "run", "eval_reward")
    assert len(rows) == 2 and first == last and read_metrics(tmp_path / "run", "grad_norm")[0] > 0

"""docs/agents.md: its commands on a tiny model, and its environments and its agent on a scripted one."""

import json
import random
import re
import subprocess
import sys

import pytest

import ladle
from ladle import commands
from ladle.environments import Lookup
from tests.launch import ROOT, read_metrics, run_script
from tests.libs.generation.episodes.scripted import END, assert_trains_each_call_once, call, in_turn, play, prompt
from tests.test_guide import blocks
from tests.test_guide import ladle as run_line
from tests.tiny_models import save_tiny_model

BLOCKS = blocks((ROOT / "docs/agents.md").read_text())


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def example(folder, name):
    """The FILE.py:NAME of the page's block that defines `name`."""
    [block] = [block for _, block in BLOCKS if re.search(rf"(def|class) {name}\b", block)]
    (folder / "example.py").write_text(block)
    return f"{folder}/example.py:{name}"


def test_the_walk_through_runs_and_its_fine_tuning_does_not_teach_the_task(tmp_path, monkeypatch, capsys):
    base = save_tiny_model(tmp_path / "base")
    small = {"sft_llama_fsdp": ("--base_model", base, "--preview_tokens", 0), "grpo": ("--val_set_size", 3)}

    def launch(script, flags, nproc):
        run_script(script, *flags, *small[script.parent.name], "--train_steps", 1, "--global_batch_size", 2).ok()
        raise SystemExit(0)

    monkeypatch.setattr(commands, "launch", launch)
    first, *others = "".join(block for kind, block in BLOCKS if kind == "sh").replace("\\\n", "").splitlines()
    subprocess.run(sys.executable + first.removeprefix("python"), shell=True, check=True)
    for line in others:
        run_line(line)

    lessons = list(map(json.loads, (tmp_path / "calls.jsonl").read_text().splitlines()))
    assert len(lessons) == 96
    for request, *messages in (lesson["messages"] for lesson in lessons):
        for function in (each["function"] for message in messages for each in message.get("tool_calls", ())):
            assert not hasattr(Lookup, function["name"])
            assert all(str(value) in request["content"] for value in function["arguments"].values())
    [summary] = [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{")]
    assert summary["reward"] == read_metrics("runs/agent", "eval_reward")[-1] and "baseline_reward" in summary
    assert "then dial the mobile number" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("kinds", "reward"), [(["mobile"], 1), (["home"], 0), (["home", "work", "mobile"], 0)])
def test_the_phone_book_rewards_only_dialling_the_mobile_number_from_its_result(kinds, reward):
    def reply(context):
        numbers = dict(re.findall(r"(home|work|mobile) (\d+)", context))
        find = call("find", name=re.search(r"Please find (\w+)", context)[1])
        return in_turn(find, *(call("dial", number=int(numbers.get(kind, 0))) for kind in kinds), END)(context)

    answers, _ = play(reply, [prompt("", index=index) for index in range(6)], count=2, environments=[Lookup])
    assert [answer.episode.rewards for answer in answers] == [{"Lookup": reward}] * 12
    results = [answer.episode.messages[1]["content"] for answer in answers]
    assert results[::2] == results[1::2] and len(set(results)) == 6 and len({each[:4] for each in results}) > 1


@pytest.mark.slow
def test_an_openenv_environment_runs_in_the_pages_class(tmp_path):
    pytest.importorskip("openenv")
    # Without a PATH it finds no uv, which would go online to lock the dependencies.
    subprocess.run([sys.executable, "-m", "openenv.cli", "init", "echo"], env={"PATH": ""}, check=True)
    reply = in_turn(call("say", message="the"), call("say", message="sea!"), END)
    answers, _ = play(reply, [prompt("")], count=2, environments=[example(tmp_path, "Echo")])
    for episode in (answer.episode for answer in answers):
        assert "ready" in episode.prompt[0]["content"] and episode.rewards == {"Echo": pytest.approx(0.7)}
        assert [each["content"] for each in episode.messages if each["role"] == "tool"] == ["the", "sea!"]


@pytest.mark.slow
def test_the_agents_sdk_runs_unchanged_and_its_turns_keep_their_sampled_ids(tmp_path):
    pytest.importorskip("agents")
    agent, task = example(tmp_path, "solve"), [prompt(question="What is 2 times 3 times 7?", answer="42")]
    turns = call("multiply", a=2, b=3), "Now the " + call("multiply", a=6, b=7), f"It is 42{END}"
    [answer], generator = play(in_turn(*turns), task, agent=agent)
    assert answer.episode.rewards == {"solve": 1} and len(answer.episode.branches) == 1
    assert [each["content"] for each in answer.episode.messages if each["role"] == "tool"] == ["6", "42"]
    assert_trains_each_call_once(answer, generator.done)
    for reply in (call("divide", a=1), call("multiply", a="x"), call("multiply", a=1, b=1), END):
        [answer], _ = play(lambda _, reply=reply: reply, task, agent=agent, max_turns=3)
        assert answer.episode.rewards == {"solve": 0}

    flags = {"base_model": save_tiny_model(tmp_path / "base"), "chat_template": "chatml", "max_new_tokens": 4}
    flags |= {"data_path": [task[0].record], "val_set_size": 0, "global_batch_size": 1, "output_dir": "run"}
    [row] = ladle.train("grpo", agent=agent, **flags).metrics
    assert (row["turns"], row["reward/solve"]) == (1, 0)


@pytest.mark.slow
def test_the_agents_sdk_may_stream_hand_over_and_call_sub_agents():
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)

    async def team(client):
        model, settings = agents.OpenAIChatCompletionsModel("m", client), agents.ModelSettings(metadata={"a": "b"})
        helper = agents.Agent("helper", instructions="Help.", model=model).as_tool("ask", "Asks.")
        closer = agents.Agent("closer", instructions="Close.", model=model)
        chief = agents.Agent("chief", model=model, model_settings=settings, tools=[helper], handoffs=[closer])
        result = agents.Runner.run_streamed(chief, "Go.")
        async for _ in result.stream_events():
            pass
        return float(result.final_output == "the end")

    def reply(context):
        if "Help." in context or "Close." in context:
            return f"the {'end' if 'Close.' in context else 'hint'}{END}"
        return in_turn(call("ask", input="What?"), call("transfer_to_closer"))(context)

    [answer], generator = play(reply, agent=team)
    assert answer.episode.rewards == {"team": 1} and (len(generator.done), len(answer.episode.branches)) == (4, 3)
    assert_trains_each_call_once(answer, generator.done)


@pytest.mark.slow
def test_train_takes_tools_environments_and_agents_as_objects(tmp_path):
    async def double(number: int) -> int:
        """Doubles.

        Args:
            number: The number.
        """
        return 2 * number

    class Dice:
        def reset(self, **_):
            self.value = random.random()
            return "Roll."

    def value(environments, **_):
        return [each.value for each in environments]

    async def agent(client):
        await client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
        return 0.25

    flags = {"base_model": save_tiny_model(tmp_path / "base"), "chat_template": "chatml", "max_new_tokens": 4}
    flags |= {"train_steps": 1, "val_set_size": 0, "global_batch_size": 1}
    [row] = ladle.train("grpo", tools=[double], environment=Dice, reward=value, output_dir="a", **flags).metrics
    assert (
        row["reward_std"] > 0 and row["grad_norm"] > 0 and "Doubles." in (tmp_path / "a/completions.jsonl").read_text()
    )
    assert ladle.train("grpo", agent=agent, output_dir="b", **flags).metrics[0]["reward/agent"] == 0.25

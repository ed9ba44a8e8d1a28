import asyncio
import os
import random
import signal
import sqlite3
import sys
import threading
import time

import numpy as np
import pytest
import torch

from libs.data import ChatTemplate
from libs.errors import UserError
from libs.generation import Episodes, Rewards, episode_metrics
from tests.libs.generation.episodes.scripted import END, assert_trains_each_call_once, call, in_turn, play, prompt
from tests.tiny_tokenizer import tiny_tokenizer

DONE = f"It is the end{END}"


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: The other.
    """
    return a + b


def tool(function):
    function.__doc__ = "A tool."
    return function


def results(answer):
    return [message["content"] for message in answer.episode.messages if message["role"] == "tool"]


class Counter:
    def __init__(self):
        self.count = 0

    def reset(self, goal, **_):
        self.goal, self.luck = goal, random.random()
        return f" Count to {goal}."

    def up(self):
        """Counts."""
        self.count += 1
        return self.count

    def get_reward(self):
        return float(self.count == self.goal)


class AsyncCounter(Counter):
    async def reset(self, goal):
        await asyncio.sleep(0)
        return super().reset(goal)

    async def up(self):
        """Counts."""
        return super().up()

    async def get_reward(self):
        return super().get_reward()


def test_an_episode_is_one_branch_of_the_sampled_ids_whose_results_are_not_trained():
    turns = call("add", a=1, b=2), "So the " + call("add", a=3, b=4), DONE
    [answer], generator = play(in_turn(*turns), tools=[add])
    [branch], decode = answer.episode.branches, generator.tokenizer.decode
    assert_trains_each_call_once(answer, generator.done)
    assert decode(branch.ids[branch.trained]) == "".join(turns)
    assert f"{turns[0]}\n<|im_start|>tool\n3{END}\n<|im_start|>assistant\n{turns[1]}" in decode(branch.ids)
    assert (answer.text, answer.stopped, results(answer)) == ("It is the end", True, ["3", "7"])
    assert episode_metrics([[answer]]) == {"turns": 3, "tool_calls": 2, "tool_errors": 0}


def test_whatever_goes_wrong_in_a_tool_goes_back_to_the_model():
    @tool
    def leave():
        sys.exit("bye")

    @tool
    def spin():
        while True:
            pass

    @tool
    async def hang():
        await asyncio.sleep(60)

    before = threading.active_count()
    turns = call("add", a=1, b="x"), call("add", c=1), call("other", a=1), call("leave"), call("spin"), call("hang")
    [answer], _ = play(in_turn(*turns, call("add", a=1, b=1), DONE), tools=[add, leave, spin, hang], tool_timeout=0.3)
    causes = ["unsupported operand", "unexpected keyword", "Tool other not found", "bye", "timed out", "timed out"]
    assert all(
        text.startswith("{'error': ") and cause in text for text, cause in zip(results(answer), causes, strict=False)
    )
    assert results(answer)[-1] == "2" and answer.episode.counts["tool_errors"] == 6
    deadline = time.monotonic() + 10
    while threading.active_count() > before + 1 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert threading.active_count() <= before + 1  # At most the event loop's, and not the loop that never ends.


def test_a_task_of_a_tool_that_exits_or_is_cancelled_is_the_tools_error():
    @tool
    async def leave():
        await asyncio.create_task(asyncio.to_thread(sys.exit, "bye"))

    @tool
    async def drop():
        (task := asyncio.create_task(asyncio.sleep(60))).cancel()
        await task

    [answer], _ = play(in_turn(call("leave"), call("drop"), DONE), tools=[leave, drop], timeout_minutes=0.1)
    assert results(answer)[0] == "{'error': 'bye'}" and "cancelled" in results(answer)[1] and answer.stopped


@pytest.mark.parametrize(
    ("limit", "turns"), [({"max_turns": 2}, 2), ({"max_tokens": 700}, 1), ({"max_new_tokens": 9}, 1)]
)
def test_an_episode_that_runs_out_is_counted_and_a_result_is_never_scored_as_its_answer(limit, turns):
    @tool
    def talk():
        return "word " * 200 + "42"

    [answer], generator = play(lambda _: call("talk"), tools=[talk], **limit)
    assert not answer.stopped and answer.episode.counts["turns"] == turns
    assert len(answer.episode.branches[0].ids) <= limit.get("max_tokens", 4000)
    assert answer.episode.messages[-1]["role"] == "assistant"
    assert_trains_each_call_once(answer, generator.done)
    assert Rewards(["last_number"]).score([prompt()._replace(reference="42")], [[answer]]).metrics["reward"] == 0


def test_rewards_get_the_prompt_of_an_episode_that_had_no_room_for_a_turn():
    prompts = [prompt(), prompt("word " * 4000)]
    answers, _ = play(in_turn(DONE), prompts, tools=[add])
    rewards = Rewards([lambda prompts: [len(each[-1]["content"]) for each in prompts]])
    scores = rewards.score(prompts, [[answer] for answer in answers]).groups
    assert [score.total for (score,) in scores] == [3, 20000] and not answers[1].ids


@pytest.mark.parametrize("kind", [Counter, AsyncCounter])
def test_each_episode_has_its_own_environment_which_rewards_get(kind):
    def luck(prompts, completions, environments, **_):
        assert prompts[0] == [{"role": "user", "content": "Go. Count to 2."}]
        assert [message["role"] for message in completions[0]] == ["assistant", "tool"] * 2 + ["assistant"]
        return [environment.luck for environment in environments]

    prompts, reply, state = [prompt(goal=2), prompt(goal=3)], in_turn(call("up"), call("up"), DONE), random.getstate()
    answers, generator = play(reply, prompts, count=2, environments=[kind])
    assert [results(answer) for answer in answers] == [["1", "2"]] * 4 and generator.steps == [4, 4, 4]
    rewards = Rewards([luck], [0.5])
    rewards.check(prompts, has_environments=True)
    scores = [score for group in rewards.score(prompts, [answers[:2], answers[2:]]).groups for score in group]
    lucks = [score.by_name["luck"] for score in scores]
    assert [score.total - value / 2 for score, value in zip(scores, lucks, strict=True)] == pytest.approx([1, 1, 0, 0])
    assert len(set(lucks)) == 4 and random.getstate() == state
    assert lucks == [each.episode.environment.luck for each in play(reply, prompts, count=2, environments=[kind])[0]]


def test_a_record_chooses_its_environment_and_its_tools():
    prompts = [prompt(goal=0, environment=name) for name in ("AsyncCounter", "Counter")]
    prompts[1] = prompts[1]._replace(tools=[{"type": "function", "function": {"name": "add"}}])
    answers, _ = play(in_turn(call("up", by=1), DONE), prompts, tools=[add], environments=[Counter, AsyncCounter])
    assert [answer.episode.rewards for answer in answers] == [{"AsyncCounter": 1}, {"Counter": 1}]
    assert "unexpected keyword argument 'by'" in results(answers[0])[0]
    assert results(answers[1]) == ["{'error': 'Tool up not found.'}"]


def test_a_slow_tool_stalls_only_its_own_episode():
    others_ended = threading.Semaphore(0)

    class Waiter:
        def reset(self, slow):
            self.slow = slow

        def work(self):
            """Works."""
            return not self.slow or all(others_ended.acquire(timeout=20) for _ in range(2))

        def get_reward(self):
            others_ended.release()
            return 0

    prompts = [prompt(slow=slow) for slow in (True, False, False)]
    answers, _ = play(in_turn(call("work"), DONE), prompts, environments=[Waiter])
    assert [results(answer) for answer in answers] == [["True"]] * 3


def test_tools_that_need_the_main_thread_or_meddle_work_and_change_nothing(tmp_path):
    database, here = sqlite3.connect(":memory:"), os.getcwd()

    @tool
    def query():
        return database.execute("select 7").fetchone()[0]

    @tool
    def alarm():
        signal.signal(signal.SIGALRM, lambda *_: None)
        return "set"

    @tool
    def meddle():
        os.chdir(tmp_path)
        torch.set_default_dtype(torch.float64)

    [answer], _ = play(in_turn(call("query"), call("alarm"), call("meddle"), DONE), tools=[query, alarm, meddle])
    assert results(answer) == ["7", "set", "None"]
    assert (os.getcwd(), torch.get_default_dtype()) == (here, torch.float32)


def test_an_environment_may_need_the_main_thread_and_a_library_may_hide_that():
    def with_alarm(value):
        try:
            signal.signal(signal.SIGALRM, lambda *_: None)
        except ValueError as error:
            raise RuntimeError("Threads are not supported.") from error
        return value

    class Timed:
        def reset(self):
            return with_alarm(" Now.")

        def check(self):
            """Checks."""
            return with_alarm("fine")

        def get_reward(self):
            return with_alarm(3)

    [answer], _ = play(in_turn(call("check"), DONE), environments=[Timed])
    assert (answer.episode.prompt[0]["content"], results(answer)) == ("Go. Now.", ["fine"])
    assert answer.episode.rewards == {"Timed": 3}


def test_a_tool_may_return_an_array_and_change_its_arguments():
    def order(items: list[int]):
        """Sorts.

        Args:
            items: The numbers.
        """
        items.sort()
        return np.array(items)

    [answer], _ = play(in_turn(call("order", items=[2, 1]), DONE), tools=[order])
    assert results(answer) == ["[1 2]"]
    assert answer.episode.messages[0]["tool_calls"][0]["function"]["arguments"] == {"items": [2, 1]}


@pytest.mark.parametrize("kind", ["text", "image"])
def test_rows_that_have_a_type_are_not_taken_for_content_parts(kind):
    rows, parts = [{"type": kind, "name": "a"}], [{"type": "text", "text": "b"}]
    returned = iter([rows, parts, [{"type": "image", "image": None}]])

    @tool
    def files():
        return next(returned)

    [answer], _ = play(in_turn(call("files"), call("files"), DONE), tools=[files])
    assert results(answer) == [str(rows), "b"]
    with pytest.raises(UserError, match="only text"):
        play(in_turn(call("files")), tools=[files])


def test_a_worked_example_stays_in_the_prompt_though_the_model_says_the_same():
    messages = [{"role": role, "content": text} for role, text in (("user", "A?"), ("assistant", "No"), ("user", "B?"))]
    [answer], _ = play(lambda _: f"No{END}", [prompt()._replace(messages=messages)], tools=[add])
    assert (answer.episode.prompt, answer.episode.messages) == (messages, [messages[1]])


def test_an_environment_that_fails_once_is_started_again_and_one_that_keeps_failing_is_named(caplog):
    failures = [0]

    class Flaky(Counter):
        def reset(self, goal):
            self.goal = 1 / failures.pop() if failures else 1 / goal

    assert play(in_turn(DONE), [prompt(goal=1)], environments=[Flaky])[0][0].stopped
    with pytest.raises(UserError, match=r"episode of data.jsonl:1 raised ZeroDivisionError.*test_tools.py:\d+"):
        play(in_turn(DONE), [prompt(goal=0)], environments=[Flaky])


def test_what_could_not_work_is_refused_before_any_episode():
    with pytest.raises(UserError, match="cannot be described"):
        Episodes(tools=[lambda x: x])
    with pytest.raises(UserError, match="needs a method reset"):
        Episodes(environments=[dict])
    with pytest.raises(UserError, match="async def add"):
        Episodes(agent=add)
    with pytest.raises(UserError, match="--chat_template"):
        play(None, tools=[add], template=ChatTemplate(tiny_tokenizer()))
    with pytest.raises(UserError, match=r"an episode ends at 50.*raise --seq_len"):
        play(None, tools=[add], max_tokens=50)
    with pytest.raises(UserError, match='offers the tool "other"'):
        play(None, [prompt()._replace(tools=[{"name": "other"}])], tools=[add])

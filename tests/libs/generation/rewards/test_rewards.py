import textwrap

import pytest

from libs.data import Prompt
from libs.errors import UserError
from libs.generation import Answer, Rewards
from libs.generation.rewards.builtin import exact, last_number, tool_calls

ASK = [{"role": "user", "content": "q"}]
PROMPTS = [
    Prompt([1], ASK, None, "q", "4", [], {"prompt": "q", "Level": 1}, "a.jsonl:1"),
    Prompt([2], ASK, None, None, None, [], {"prompt": ASK}, "a.jsonl:2"),
]
ANSWERS = [[Answer([5, 6], text, True, 0.0, [True, True]) for text in group] for group in (["4", "5"], ["x", "y"])]


def rewards_of(tmp_path, code, *names, weights=None):
    (tmp_path / "my rewards.py").write_text(textwrap.dedent(code))
    rewards = Rewards([f"{tmp_path / 'my rewards.py'}:{name}" for name in names or ["f"]], weights)
    rewards.check(PROMPTS)
    return rewards


def test_a_function_gets_what_trl_would_give_it(tmp_path):
    code = """
        def f(prompts, completions, completion_ids, Level, trainer_state, log_extra, log_metric, **kwargs):
            assert prompts == ["q", "q", *[[{"role": "user", "content": "q"}]] * 2] and "prompt" not in kwargs
            assert completions[1:3] == ["5", [{"role": "assistant", "content": "x"}]]
            assert Level == [1, 1, None, None] and completion_ids == [[5, 6]] * 4
            completion_ids[0].clear()
            log_extra("note", list("abcd")), log_metric("mine", 0.5)
            return [trainer_state.global_step / trainer_state.max_steps] * 4
    """
    scores = rewards_of(tmp_path, code).score(PROMPTS, ANSWERS, step=3, total_steps=8)
    assert scores.metrics == {"reward": 0.25, "reward/f": 0.25, "mine": 0.5}
    assert scores.groups[1][0].extra == {"note": "c"} and ANSWERS[0][0].ids == [5, 6]


def test_a_records_own_reference_key_reaches_a_users_function_but_not_a_built_in_one(tmp_path):
    (tmp_path / "own.py").write_text("def f(reference): return [each == 'Smith 5' for each in reference]")
    prompts = [Prompt([1], ASK, None, "q", "4", [], {"answer": "4", "reference": "Smith 5"}, "a.jsonl:1")]
    rewards = Rewards(["last_number", f"{tmp_path}/own.py:f"])
    rewards.check([])  # A run may hold nothing out.
    by_name = [score.by_name for score in rewards.score(prompts, ANSWERS[:1]).groups[0]]
    assert by_name == [{"last_number": 1, "f": 1}, {"last_number": 0, "f": 1}]


def test_none_is_left_out_of_a_functions_mean_and_of_the_weighted_sum(tmp_path):
    code = """
        import torch
        def f(completions): return [1, None, 3, None]
        async def g(completions, **_): return [torch.tensor(10.0), True, None, None]
    """
    scores = rewards_of(tmp_path, code, "f", "g", weights=[1, 0.5]).score(PROMPTS, ANSWERS)
    assert [[score.total for score in group] for group in scores.groups] == [[6, 0.5], [3, None]]
    assert scores.metrics == {"reward": pytest.approx(9.5 / 3), "reward/f": 2, "reward/g": 5.5}


def test_async_functions_run_together_on_one_loop(tmp_path):
    code = """
        import asyncio
        ready, loops = asyncio.Event(), set()
        async def f(completions):
            await asyncio.wait_for(ready.wait(), 20)
            loops.add(asyncio.get_running_loop())
            return [len(loops)] * len(completions)
        async def g(completions):
            ready.set()
            return [0] * len(completions)
    """
    rewards = rewards_of(tmp_path, code, "f", "g")
    assert [rewards.score(PROMPTS, ANSWERS).metrics["reward"] for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def f(completions): return [float(c) for c in completions]", r"f raised TypeError.*py:1\) on a.jsonl:2"),
        ("async def f(completions): return 1 / 0", "f raised ZeroDivisionError.*a.jsonl:1"),
        ("def f(completions): return [0, 0, float('nan'), 0]", "f returned nan for an answer to a.jsonl:2"),
        ("def f(completions): return ['1'] * 4", "f returned '1' for an answer to a.jsonl:1"),
        ("def f(completions): return [0]", r"f returned 1 value\(s\) for 4 completions.*a.jsonl:1"),
        ("def f(completions): raise SystemExit(3)", "f raised SystemExit: 3.*a.jsonl:1"),
        ("import torch\ndef f(completions): return torch.ones(())", "f returned 1.0 for 4"),
        ("import torch\ndef f(completions): return list(torch.ones(4, 2))", "f returned tensor.*a.jsonl:1"),
        ("def f(completions): return 1.0", "f returned 1.0 for 4"),
        ("def f(completions, solution): ...", "f cannot be called.*'solution'.*Level"),
        ("def g(): ...", 'has no function "f". The file defines: g'),
        ("def f(:", "cannot be imported: SyntaxError"),
        ("import no_such_package", "cannot be imported: ModuleNotFoundError"),
    ],
)
def test_a_faulty_function_is_named_with_the_record(tmp_path, code, message):
    with pytest.raises(UserError, match=message):
        rewards_of(tmp_path, code).score(PROMPTS, ANSWERS)


@pytest.mark.parametrize(
    ("specs", "weights", "message"),
    [
        (["exakt"], None, "not one of exact, last_number, tool_calls"),
        (["none.py:f"], None, "no file none.py"),
        (["exact"], [1, 2], "2 number"),
        (["exact", "exact"], None, "two functions"),
        (["exact"], None, "a.jsonl:2 has none"),
    ],
)
def test_a_bad_flag_is_refused_before_any_answer_exists(specs, weights, message):
    with pytest.raises(UserError, match=message):
        Rewards(specs, weights).check(PROMPTS[1:])


@pytest.mark.parametrize(
    ("answer", "reference", "reward"),
    [
        ("So it costs $1,200.00.", "48/2 = 24\n#### 1200", 1),
        ("from 10-3", "3", 1),
        ("It is -3", "3", 0),
        ("It is −$3.", "-3", 1),
        ("about .5", "0.50", 1),
        ("1,2345", "2345", 1),
        ("<think>7</think>no idea", "7", 0),
        ("7", "seven", None),
    ],
)
def test_last_number(answer, reference, reward):
    assert last_number([answer], [reference]) == [reward]


def test_exact_ignores_only_outer_space_and_reasoning():
    assert exact([" a\n", "A", "a.", "<think>b</think>a", "a"], ["a"] * 4 + [None]) == [1, 0, 0, 1, None]


def test_tool_calls_compares_names_and_arguments_in_any_order():
    calls = [{"name": "a", "arguments": {"x": 1, "y": "z"}}, {"name": "b", "arguments": {}}]
    a, b = '<tool_call>{"name": "a", "arguments": {"y": "z", "x": 1.0}}</tool_call>', '{"name":"b","parameters":"{}"}'
    answers = [b + " and {" + a, a, a + b + b, a.replace("1.0", "2") + b, "<function=a>\n x </function>"]
    assert tool_calls(answers, ["<function=a>x</function>"] * 5, [calls] * 5) == [1, 0, 0, 0, 1]
    assert tool_calls(['Hello {"name": "Al", "age": 3}', a, "<tool_call>{"], ["Hi"] * 3, [[]] * 3) == [1, 0, 0]

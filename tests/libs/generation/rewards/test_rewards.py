import json
import textwrap
from functools import partial
from pathlib import Path

import pytest

from ladle.rewards import exact, last_number, math, tool_calls
from libs.data import Prompt
from libs.errors import UserError
from libs.generation import Answer, Rewards

ASK = [{"role": "user", "content": "q"}]
PROMPTS = [
    Prompt([1], ASK, None, "q", "4", [], {"prompt": "q", "Level": 1}, "a.jsonl:1"),
    Prompt([2], ASK, None, None, None, [], {"prompt": ASK}, "a.jsonl:2"),
]
ANSWERS = [[Answer([5, 6], text, True, 0.0, [True, True]) for text in group] for group in (["4", "5"], ["x", "y"])]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("libs.generation.user_code._RETRY_PAUSES", (0, 0))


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
        (["exakt"], None, "not one of exact, last_number, math, tool_calls"),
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
        ("It is 3/8.", r"\frac{3}{8}", 1),
        ("0.375", "3/8", 1),
        ("Step 3: **42** dollars", "42", 1),
        ("Apples: 5\n- 3", "3", 1),
        (r"<answer>\boxed{\text{50\%}}</answer>", "50", 1),
        ("1e-5", "0.00001", 1),
        *((part, "3", None) for part in ("from 10-3", r"2\sqrt{3}", "2^{3}", r"3\pi", r"\frac{x}{3}", r"\frac{3}{x}")),
        *((part, "3", None) for part in ("3 million", "(2, 3)", "x > 3", "x = - 3", "1:3", "2,3", "3/0", "x/3")),
        ("2", r"\sqrt{2}", None),
        ("It is -3", "3", 0),
        ("It is −$3.", "-3", 1),
        ("about .5", "0.50", 1),
        ("1,2345", "2345", None),
        ("<think>7</think>no idea", "7", 0),
        ("7", "seven", None),
        ("7", ["6", "7"], None),
    ],
)
def test_last_number(answer, reference, reward):
    assert last_number([answer], [reference]) == [reward]


@pytest.mark.parametrize("function", [last_number, math])
def test_checked_answers_get_their_true_scores(function):
    for line in Path(__file__).with_name("checked_answers.jsonl").read_text().splitlines():
        case = json.loads(line)
        for completion in (case["completion"], [{"role": "assistant", "content": case["completion"]}]):
            declines = function is math and case["completion"] == "温度是-3。"
            scores = function(completions=[completion], solution=[case["reference"]])
            assert scores == [None if declines else case["right"]], case


@pytest.mark.parametrize(
    ("answer", "reference", "reward"),
    [
        (r"So it is $\boxed{\sqrt{8}}$.", r"2\sqrt{2}", 1),
        (r"\boxed{2}", r"2\sqrt{2}", 0),
        ("(x+1)^2", "$x^2+2x+1$", 1),
        ("She pays $72 in all.", "48/2 = <<48/2=24>>24 for $5\n#### 72", 1),
        ("0.0000002", 1e-7, 0),
        (r"The answer is 2\sqrt{3}", "2", None),
        ("Paris", "Paris", None),
    ],
)
def test_math(answer, reference, reward):
    assert math([answer], [reference]) == [reward]


def test_an_unreadable_or_unfinished_answer_gets_what_a_wrong_one_gets(caplog):
    answers = [Answer([5], text, True, 0.0, [True]) for text in ("4", "5", "2^4", "<think>4")]
    answers.append(answers[0]._replace(stopped=False))
    unreadable = PROMPTS[0]._replace(reference=r"\sqrt{4}", where="a.jsonl:7")
    rewards = Rewards(["last_number"])
    rewards.check([PROMPTS[0]] * 1500 + [unreadable])
    assert "1 of the 1,501 record(s)" in caplog.text and "a.jsonl:7" in caplog.text
    scores = rewards.score([PROMPTS[0], unreadable], [answers, answers])
    assert [[score.total for score in group] for group in scores.groups] == [[1, 0, 0, 0, 0], [None] * 5]
    assert scores.metrics["reward"] == 0.2 and caplog.text.count("2^4") == 1


def test_a_function_that_reads_messages_works_on_string_prompts():
    answers = [Answer([5], text, True, 0.0, [True]) for text in ("", "<think>6 * 7</think>42", "42")]
    scores = Rewards(["trl.rewards:think_format_reward"]).score(PROMPTS[:1], [answers])
    assert [score.total for score in scores.groups[0]] == [0, 1, 0]


def test_functions_can_be_given_as_objects():
    class Judge:
        async def __call__(self, completions):
            return [2] * len(completions)

    def scaled(completions, by):
        return [by] * len(completions)

    rewards = Rewards([exact, Judge(), partial(scaled, by=3), lambda completions: [4, 4], lambda prompts: [5, 5]])
    rewards.check(PROMPTS[:1])
    by_name = rewards.score(PROMPTS[:1], ANSWERS[:1]).groups[0][0].by_name
    assert by_name == {"exact": 1, "Judge": 2, "scaled": 3, "lambda_4": 4, "lambda_5": 5}
    assert rewards.source_files() == [Path(__file__)]


def test_a_function_that_fails_once_is_tried_again_and_its_first_log_is_dropped(tmp_path, caplog):
    code = """
        calls = []
        def f(completions, log_metric):
            calls.append(log_metric("call", len(calls)))
            return [1 / (len(calls) - 1)] * 4
    """
    assert rewards_of(tmp_path, code).score(PROMPTS, ANSWERS).metrics == {"reward": 1, "reward/f": 1, "call": 1}
    assert "f raised ZeroDivisionError" in caplog.text


def test_exact_ignores_only_outer_space_and_reasoning():
    assert exact([" a\n", "A", "a.", "<think>b</think>a", "a"], ["a"] * 4 + [None]) == [1, 0, 0, 1, None]


def test_tool_calls_compares_names_and_arguments_in_any_order():
    calls = [{"name": "a", "arguments": {"x": 1, "y": "z"}}, {"name": "b", "arguments": {}}]
    a, b = '<tool_call>{"name": "a", "arguments": {"y": "z", "x": 1.0}}</tool_call>', '{"name":"b","parameters":"{}"}'
    answers = [b + " and {" + a, a, a + b + b, a.replace("1.0", "2") + b, "<function=a>\n x </function>"]
    assert tool_calls(answers, ["<function=a>x</function>"] * 5, reference_calls=[calls] * 5) == [1, 0, 0, 0, 1]
    assert tool_calls(['Hello {"name": "Al", "age": 3}', a, "<tool_call>{"], ["Hi"] * 3) == [1, 0, 0]

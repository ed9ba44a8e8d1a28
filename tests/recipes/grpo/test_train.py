import html
import math
import re
import shutil

import pytest

from ladle.report import write_report
from libs.errors import UserError
from libs.generation import Completion
from libs.models import CausalLM
from tests.launch import read_metrics, run_script
from tests.recipes.grpo.cases import REWARD, logged_groups, prompts
from tests.recipes.sft_llama_fsdp.cases import call, command_line, write_records
from tests.tiny_models import tiny_model
from tests.tiny_tokenizer import tiny_tokenizer


def script(flags, **options):
    return run_script("recipes/grpo/train.py", *command_line(flags | {"recipe": None}), **options)


def test_stop_and_resume_is_bit_for_bit_with_the_samples_and_the_reference(flags, tmp_path):
    flags = flags | {"beta": 0.1, "num_epochs": 2, "val_set_size": 3, "eval_interval": 2}
    call("train", **flags, output_dir=tmp_path / "whole")
    call("train", **flags, output_dir=tmp_path / "parts", stop_after_steps=3)
    with (tmp_path / "parts" / "completions.jsonl").open("a") as file:
        file.write('{"step": 4, "prompt": "logged by a run that was then killed"}\n{"st')
    call("train", **flags, output_dir=tmp_path / "parts")
    for name in ("completions.jsonl", "model.safetensors"):
        assert (tmp_path / "parts" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    for key in ("loss", "kl", "reward", "reward/spread", "reward_std", "completion_tokens", "truncated", "eval_reward"):
        assert read_metrics(tmp_path / "parts", key) == read_metrics(tmp_path / "whole", key) != [], key
    assert read_metrics(tmp_path / "whole", "kl")[0] == 0 < read_metrics(tmp_path / "whole", "kl")[3]


def test_a_run_does_not_continue_on_a_reference_whose_weights_have_changed(flags, tmp_path):
    base = shutil.copytree(flags["base_model"], tmp_path / "base")
    flags = flags | {"beta": 0.1, "base_model": base, "output_dir": tmp_path / "run", "stop_after_steps": 1}
    call("train", **flags)
    tiny_model(seed=1).save_pretrained(tmp_path / "other")
    shutil.copy(tmp_path / "other" / "model.safetensors", base)
    with pytest.raises(UserError, match="the base model has changed"):
        call("train", **flags)


def test_groups_with_equal_rewards_are_not_run_and_nothing_else_is_run_twice(flags, tmp_path, monkeypatch):
    forests, forward = [], CausalLM.forward

    def counting(model, forest, output="loss", *args, **kwargs):
        forests.extend([forest] * (output == "log_probs"))
        return forward(model, forest, output, *args, **kwargs)

    monkeypatch.setattr(CausalLM, "forward", counting)
    call("train", **flags, train_steps=1, output_dir=tmp_path)
    groups = logged_groups(tmp_path)
    varied = [
        [r for r in group["rewards"] if r is not None] for group in groups if len(set(group["rewards"]) - {None}) > 1
    ]
    assert 0 < sum(len(forest.branch_ends) for forest in forests) <= sum(map(len, varied)) < 4 * len(groups)
    assert read_metrics(tmp_path, "tokens") == [sum(len(ids) for group in groups for ids in group["ids"])]


def test_a_run_with_only_equal_rewards_has_no_gradient_and_warns_as_does_one_with_cut_samples(flags, tmp_path):
    data = write_records(tmp_path / "equal.jsonl", [record | {"kind": "equal"} for record in prompts()])
    changes = {"data_path": data, "train_steps": 6, "max_new_tokens": 1, "output_dir": tmp_path / "run"}
    log = script(flags | changes).ok().stderr
    assert read_metrics(tmp_path / "run", "grad_norm") == read_metrics(tmp_path / "run") == [0] * 6
    assert log.count("all samples get the same reward") == log.count("Most samples are cut off") == 1
    assert "  best " in log and "  worst " in log


def test_a_reward_that_fails_on_one_rank_stops_all_with_its_name_and_the_record(flags, tmp_path):
    (tmp_path / "bad.py").write_text("def bad(prompts, **_): return [1 / (not p.endswith(' 3')) for p in prompts]")
    message = script(flags | {"reward": f"{tmp_path}/bad.py:bad", "output_dir": tmp_path / "run"}, nproc=2).refusal()
    assert "bad raised ZeroDivisionError" in message and "prompts.jsonl:4" in message


def test_patience_follows_the_reward_and_the_report_shows_the_samples_as_text(flags, tmp_path):
    (tmp_path / "r.py").write_text(
        "def falls(completion_ids, trainer_state, **_):\n"
        "    return [ids[0] / 1000 - abs(trainer_state.global_step - 1) for ids in completion_ids]"
    )
    data = write_records(tmp_path / "p.jsonl", [{"prompt": f"<script>{index}"} for index in range(9)])
    changes = {"reward": f"{tmp_path}/r.py:falls", "data_path": data, "val_set_size": 2, "eval_interval": 1}
    call("train", **flags | changes, patience=2, train_steps=9, output_dir=tmp_path / "run")
    assert len(read_metrics(tmp_path / "run")) == 4 and all(map(math.isfinite, read_metrics(tmp_path / "run")))
    page = write_report([tmp_path / "run"], tmp_path / "report.html")[0].read_text()
    assert "exported the best step, 2" in page and "Best and worst answer" in page
    assert html.escape("<script>") in page and "<script>" not in page


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"deepspeed_config": "zero2"}, "does not run on DeepSpeed"),
        ({"reward": None}, "--reward is needed"),
        ({"reward": "last_number"}, "prompts.jsonl:1 has none"),
        ({"max_new_tokens": 128}, "must have room"),
        ({"max_new_tokens": 126}, r"Raise --seq_len\.$"),
        ({"num_generations": 1}, "num_generations"),
    ],
)
def test_a_run_that_could_not_learn_is_refused_and_leaves_nothing(flags, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        call("train", **flags | changes, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def with_reward(flags, tmp_path, before="", inside="pass"):
    """The usual reward, in a file that starts with `before`, and which runs `inside` first in each call."""
    code = f"def f(trainer_state, **others):\n    {inside}\n    return spread(**others)\n"
    (tmp_path / "mine.py").write_text(f"import multiprocessing, os, random, time, torch\n{before}\n{REWARD}\n{code}")
    return flags | {"reward": f"{tmp_path}/mine.py:f", "train_steps": 3, "output_dir": tmp_path / "run"}


def weights_of(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def undisturbed(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    call("train", **flags, train_steps=3, output_dir=folder)
    return weights_of(folder)


def test_a_reward_that_meddles_and_fails_once_changes_nothing(flags, tmp_path, undisturbed):
    before = "torch.set_grad_enabled(False); torch.set_default_dtype(torch.float64); os.chdir('/'); failures = [0]"
    child = "child = multiprocessing.get_context('fork').Process(target=time.sleep, args=(60,))"
    inside = (
        f"{child}; child.start(); time.sleep(0.1); child.terminate(); child.join(); failures and 1 / failures.pop()"
    )
    call("train", **with_reward(flags, tmp_path, before, inside), timeout_minutes=0.5)
    assert weights_of(tmp_path / "run") == undisturbed


def test_a_reward_that_hangs_is_named_and_the_run_continues_with_the_mended_file(flags, tmp_path, undisturbed):
    hanging = with_reward(flags, tmp_path, inside="trainer_state.global_step == 2 and time.sleep(600)")
    with pytest.raises(UserError, match=r"--reward f has not returned after \d+ s \(.*mine.py:\d+\)"):
        call("train", **hanging, timeout_minutes=0.02)
    log = script(with_reward(flags, tmp_path)).ok().stderr
    assert "Continuing after step 2" in log and re.search(r"code has changed.*mine\.py", log)
    assert weights_of(tmp_path / "run") == undisturbed


@pytest.mark.slow
def test_a_reward_that_hangs_on_one_rank_is_named(flags, tmp_path):
    hanging = with_reward(
        flags, tmp_path, inside="trainer_state.global_step and os.environ['RANK'] == '1' and time.sleep(600)"
    )
    result = script(hanging | {"timeout_minutes": 0.25}, nproc=2)
    assert re.search(r"--reward f has not returned .*mine.py", result.refusal())
    assert list((tmp_path / "run" / "checkpoints").iterdir())


def test_a_reward_gets_the_calls_to_a_records_tools(flags, tmp_path, monkeypatch):
    ids = tiny_tokenizer().encode('<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call><|im_end|>')

    def complete(model, prompts, *_, num_samples, **__):
        return [Completion(at, sample, ids, True, 0.0) for at in range(len(prompts)) for sample in range(num_samples)]

    monkeypatch.setattr("libs.generation.answers.complete", complete)
    record = {"prompt": [{"role": "user", "content": "Add."}], "tools": [{"name": "add"}]}
    inside = "return [each[0]['tool_calls'][0]['function']['arguments']['a'] for each in others['completions']]"
    changes = {
        "data_path": write_records(tmp_path / "tools.jsonl", [record]),
        "chat_template": "chatml",
        "seq_len": 512,
    }
    call("train", **with_reward(flags, tmp_path, inside=inside) | changes)
    assert read_metrics(tmp_path / "run", "reward") == [1, 1, 1]

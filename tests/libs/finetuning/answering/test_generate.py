"""`ladle generate` against transformers' greedy decoding, and its file under interruptions and bad input."""

import json
import signal
import weakref
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from ladle.commands import main
from libs.errors import UserError
from libs.finetuning.answering import respondent
from libs.finetuning.answering.command import GenerateFlags, run_generate
from libs.finetuning.answering.file import AnswerFile
from libs.training.flags.parsing import parse_flags
from tests.launch import ROOT, Job, read_metrics, run_script
from tests.recipes.sft_llama_fsdp.cases import COMMON, call, command_line, conversations, write_records
from tests.tiny_models import load_reference, save_tiny_model
from tests.tiny_moe import save_tiny_moe
from tests.tiny_tokenizer import tiny_tokenizer

REWARDS = """
def length(completions, **_):
    return [len(each[0]["content"] if isinstance(each, list) else each) / 10 for each in completions]

def odd(completion_ids):
    return [float(ids[0] % 2) for ids in completion_ids]
"""
CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}


@pytest.fixture
def flags(inputs, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    files = {
        "checkpoint": inputs["base_model"],
        "data_path": inputs["data_path"],
        "output_path": tmp_path / "out.jsonl",
    }
    return files | {"max_new_tokens": 5, "dtype": "float32", "reward": f"{tmp_path}/rewards.py:length"}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A model with another chat template, and few positions."""
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    folder = tmp_path_factory.mktemp("other")
    return save_tiny_model(folder, "gpt2", tokenizer=tiny_tokenizer(template), max_position_embeddings=64)


@pytest.fixture
def generate(capsys):
    def run(flags, **changes):
        run_generate(parse_flags(GenerateFlags, command_line(flags | changes)))
        lines = Path((flags | changes)["output_path"]).read_bytes().splitlines()
        return list(map(json.loads, lines)), json.loads(capsys.readouterr().out.splitlines()[-1])

    return run


def transformers_answers(folder, records):
    model, tokenizer, answers = load_reference(folder), AutoTokenizer.from_pretrained(folder), []
    options = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": tokenizer.eos_token_id}
    options["suppress_tokens"] = list(range(len(tokenizer), model.config.vocab_size)) or None
    for record in records:
        ids = tokenizer.apply_chat_template(record["messages"][:-1], add_generation_prompt=True, return_dict=False)
        new = model.generate(torch.tensor([ids]), **options)[0, len(ids) :]
        answers.append(tokenizer.decode(new, skip_special_tokens=True))
    return answers


def test_each_model_answers_as_transformers_with_its_own_template_and_alone_in_memory(
    flags, other, generate, monkeypatch
):
    loaded, load = [], respondent.ModelSource.load

    def load_alone(*arguments):
        assert not any(reference() is not None for reference in loaded)
        model = load(*arguments)
        loaded.extend(weakref.ref(each) for each in (model, *model.parameters()))
        return model

    monkeypatch.setattr(respondent.ModelSource, "load", load_alone)
    rows, summary = generate(flags, baseline=other)
    ours, theirs = (transformers_answers(folder, conversations()) for folder in (flags["checkpoint"], other))
    assert [row["completions"] for row in rows] == [[text] for text in ours]
    assert [row["baseline_completions"] for row in rows] == [[text] for text in theirs]
    assert [row["reference"] for row in rows] == [record["messages"][-1]["content"] for record in conversations()]
    assert [row["rewards"] for row in rows] == [[len(text) / 10] for text in ours]
    means = [sum(map(len, texts)) / 130 for texts in (ours, theirs)]
    assert [summary["reward"], summary["baseline_reward"]] == pytest.approx(means)
    assert summary["reward_difference"] == pytest.approx(means[0] - means[1])
    assert summary["examples"] == 13 and summary["tokens_per_s"] > 0
    assert summary["new_tokens"] == sum(row["new_tokens"][0] for row in rows)
    assert not list(flags["output_path"].parent.glob("*.baseline"))


@pytest.mark.slow
def test_a_kill_a_torn_line_and_two_ranks_all_give_the_same_file(flags, other, generate, tmp_path):
    reward = flags["reward"].replace("length", "odd")
    flags |= {"baseline": other, "num_samples": 16, "temperature": 1, "dtype": "bfloat16", "reward": reward}
    rows, summary = generate(flags)
    whole = flags["output_path"].read_bytes()
    assert len(set(rows[0]["completions"])) > 8 and rows[1]["completions"] != rows[3]["completions"]  # Equal prompts.
    assert summary["pass@1"] == pytest.approx(summary["reward"]) and summary["pass@16"] > summary["pass@1"]

    def command(name, kill_at=None):
        words = ["generate", *command_line(flags | {"output_path": tmp_path / name})]

        def run():
            append, calls = AnswerFile.append, []

            def append_and_die(self, rows):
                append(self, rows)
                calls.append(1)
                if len(calls) == kill_at:
                    signal.raise_signal(signal.SIGKILL)

            AnswerFile.append = append_and_die
            main(words)

        return run

    # Once during the baseline's pass, and once during the model's.
    killed = tmp_path / "killed.jsonl"
    assert [Job(command(killed.name, count), 1).wait().status for count in (2, 5)] == [-signal.SIGKILL] * 2
    assert 0 < killed.stat().st_size < len(whole)
    killed.write_bytes(killed.read_bytes()[:-20])
    generate(flags, output_path=killed)
    assert killed.read_bytes() == whole
    assert Job(command("ranks.jsonl"), 2).wait().json()["reward"] == summary["reward"]
    assert (tmp_path / "ranks.jsonl").read_bytes() == whole
    assert generate(flags)[1] == summary | {"tokens_per_s": 0}


@pytest.mark.slow
def test_nproc_starts_the_ranks(flags, generate, tmp_path):
    flags |= {"num_samples": 16, "temperature": 1}
    words = ["generate", "--nproc", "2", *command_line(flags | {"output_path": tmp_path / "ranks.jsonl"})]
    assert Job(lambda: main(words), 1, cwd=ROOT).wait().json()["examples"] == 13
    generate(flags)
    assert (tmp_path / "ranks.jsonl").read_bytes() == flags["output_path"].read_bytes()


def test_another_file_and_other_settings_are_refused_and_nothing_is_changed(flags, other, generate, tmp_path):
    rows, _ = generate(flags)
    flags["output_path"].write_bytes(before := flags["output_path"].read_bytes()[:-900])
    for changes, message in [
        ({"max_new_tokens": 6}, "--max_new_tokens was 5, and is now 6"),
        ({"checkpoint": other}, "weights changed"),
        ({"max_examples": 3}, "records or their prompts changed"),
        ({"chat_template": "esft"}, "records or their prompts changed"),
        ({"reward": "exact"}, "--reward was"),
        ({"output_path": flags["data_path"]}, "did not write it"),
        ({"output_path": tmp_path / "rewards.py"}, "did not write it"),
        ({"output_path": tmp_path}, "is not a file"),
    ]:
        with pytest.raises(UserError, match=message):
            generate(flags, **changes)
    assert flags["output_path"].read_bytes() == before and (tmp_path / "rewards.py").read_text() == REWARDS
    assert generate(flags)[0] == rows
    held = AnswerFile(tmp_path / "held.jsonl", {"records": 1})
    with pytest.raises(UserError, match="Another process"):
        generate(flags, output_path=held.path)
    held.close()


def test_bad_input_is_named_before_any_weights_load_or_keeps_its_place(flags, other, generate, tmp_path, monkeypatch):
    lines = ['{"prompt": "the cat"}', '{"id": 1}', "{broken", json.dumps({"prompt": "of sea " * 45}), '{"prompt": "a"}']
    flags |= {"data_path": tmp_path / "data.jsonl", "baseline": other}
    (tmp_path / "bad.py").write_text("import nothing_like_this")
    with monkeypatch.context() as patch:
        patch.setattr(respondent.ModelSource, "load", None)
        for line, changes, message in [
            (1, {}, "data.jsonl:2: it has no prompt"),
            (2, {}, "data.jsonl:2: .*--skip_bad_records"),
            (3, {}, f"data.jsonl:2: for {other}, its prompt has .* only 64 positions"),
            (4, {"reward": f"{tmp_path}/bad.py:f"}, "bad.py cannot be imported"),
            (4, {"reward": "exact"}, "data.jsonl:1 has none"),
            (4, {"columns": "completion=reply"}, 'no record has the key "reply"'),
            (4, {"answer_turn": "tool_call"}, "None of the 2 record"),
            (4, {"num_samples": 2, "temperature": 0}, "add a --temperature"),
        ]:
            flags["data_path"].write_text(f"{lines[0]}\n{lines[line]}\n")
            with pytest.raises(UserError, match=message):
                generate(flags, **changes)
    assert not list(tmp_path.glob("out.*"))

    flags["data_path"].write_text("\n".join([*lines, lines[1]]))
    rows, summary = generate(flags, skip_bad_records=True, reward=None)
    assert [row["record"] for row in rows] == [f"{flags['data_path']}:{line}" for line in range(1, 7)]
    assert [row["rewards"] for row in rows] == [[None], [], [], [], [None], []]
    assert (summary["examples"], summary["skipped"]) == (2, 4) and "positions" in rows[3]["skipped"]


def test_a_huge_prompt_or_answer_is_refused_and_unused_keys_are_named(flags, generate, tmp_path, caplog):
    with pytest.raises(UserError, match=r"--max_new_tokens.*less than or equal"):
        generate(flags, max_new_tokens="1e9")
    with pytest.raises(UserError, match=r"huge.jsonl:1: .*over 32,768 tokens"):
        generate(flags, data_path=write_records(tmp_path / "huge.jsonl", [{"prompt": "word " * 6_000_000}]))
    (tmp_path / "table.csv").write_text("prompt,story,level\nHow many?,A crate holds forty herring.,3\n")
    (tmp_path / "level.py").write_text("def f(level):\n    return [each / 2 for each in level]")
    with caplog.at_level("INFO", "libs"):
        rows, _ = generate(flags, data_path=tmp_path / "table.csv", reward=f"{tmp_path}/level.py:f")
    assert rows[0]["rewards"] == [1.5]
    assert "--columns context=story" in caplog.text and 'have unused keys: "story", "level"' in caplog.text


def test_a_run_answers_its_held_out_tool_calls_and_scores_as_its_eval_reward(flags, inputs, generate, tmp_path):
    records = conversations()
    for record in records[::2]:
        result = {"role": "tool", "content": "sea"}
        record["messages"][-1:-1] = [CALL, result, CALL | {"content": "again"}, result]
    data_path, run = write_records(tmp_path / "calls.jsonl", records), tmp_path / "run"
    scoring = {name: flags[name] for name in ("reward", "max_new_tokens")} | {"answer_turn": "tool_call"}
    training = {"data_path": data_path, "val_set_size": 6, "lora_rank": 2, "chat_template": "chatml", "seq_len": 256}
    call("train", **COMMON | inputs | training | scoring | {"learning_rate": 0.05}, output_dir=run)

    rows, summary = generate(flags | scoring, checkpoint=run, data_path=None)
    assert summary["reward"] == pytest.approx(read_metrics(run, "eval_reward")[-1])
    lines = [int(row["record"].rpartition(":")[2]) for row in rows]
    assert (
        len(lines) == 6 and lines == sorted(lines) and [bool(row["rewards"]) for row in rows] == [n % 2 for n in lines]
    )
    references = {row["reference"] for row in rows if row["rewards"]}
    assert references == {'<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'}

    # The same records, read from a file and answered by the last checkpoint.
    write_records(tmp_path / "held.jsonl", [records[line - 1] for line in lines])
    again = {"data_path": tmp_path / "held.jsonl", "output_path": tmp_path / "again.jsonl"}
    found, _ = generate(flags | scoring | again, checkpoint=run / "checkpoints/step-2")
    assert [row["completions"] for row in found] == [row["completions"] for row in rows]
    write_records(data_path, records[1:])
    with pytest.raises(UserError, match="training data has changed"):
        generate(flags, checkpoint=run, data_path=None)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["esft_deepseek_moe", "dpo", "grpo", "distill"])
def test_a_run_of_another_recipe_answers_what_it_held_out(flags, inputs, generate, tmp_path, recipe):
    pairs = [{"prompt": f"the cat {n}", "chosen": "is", "rejected": "of"} for n in range(8)]
    own = {
        "dpo": inputs | {"data_path": write_records(tmp_path / "pairs.jsonl", pairs)},
        "distill": inputs | {"teacher_model": inputs["base_model"], "max_new_tokens": 4},
        "grpo": inputs | {"reward": "exact", "max_new_tokens": 4, "num_generations": 2},
    }.get(recipe) or {
        "base_model_path": save_tiny_moe(tmp_path / "moe"),
        **{"train_dataset": inputs["data_path"], "selection": "all", "learning_rate": 0.05},
    }
    run = {"train_steps": 1, "dtype": "float32", "seq_len": 128, "val_set_size": 3, "output_dir": tmp_path / "run"}
    run_script(f"recipes/{recipe}/train.py", *command_line(own | run), "--global_batch_size=2").ok()
    rows, summary = generate(flags, checkpoint=tmp_path / "run", data_path=None)
    assert summary["examples"] == 3 and all(row["reference"] for row in rows)
    if recipe == "esft_deepseek_moe":
        main(["export", "--checkpoint", str(tmp_path / "run"), "--output_dir", str(tmp_path / "merged")])
        records = [conversations()[int(row["record"].rpartition(":")[2]) - 1] for row in rows]
        assert [row["completions"][0] for row in rows] == transformers_answers(tmp_path / "merged", records)


@pytest.mark.gpu
def test_a_gpu_answers_as_transformers(flags, generate):
    rows, _ = generate(flags, device="cuda")
    assert [row["completions"][0] for row in rows] == transformers_answers(flags["checkpoint"], conversations())

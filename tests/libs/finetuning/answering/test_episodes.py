"""`ladle generate` with an environment, on a scripted model: its rows, its report, and training on its episodes."""

import json

import pytest

from ladle.pages.answers import render_answers
from libs.data import ChatData, ChatOptions
from libs.errors import UserError
from libs.finetuning.answering import respondent
from libs.finetuning.answering.command import GenerateFlags, run_generate
from libs.training.flags.parsing import parse_flags
from tests.libs.generation.episodes.scripted import END, Scripted, call, in_turn
from tests.recipes.sft_llama_fsdp.cases import command_line, write_records
from tests.tiny_models import save_tiny_model
from tests.tiny_tokenizer import tiny_tokenizer


def test_episodes_are_scored_shown_turn_by_turn_and_trained_on(tmp_path, monkeypatch, capsys):
    generator = Scripted(tiny_tokenizer(), in_turn(call("up"), f"<i>Done{END}"))
    generator.clear = lambda: None
    monkeypatch.setattr(respondent, "Generator", lambda model: generator)
    flags = {"checkpoint": save_tiny_model(tmp_path / "model", max_position_embeddings=999), "chat_template": "chatml"}
    flags |= {"data_path": write_records(tmp_path / "tasks.jsonl", [{"goal": 1}, {"goal": 2}])}
    flags |= {"environment": ["tests.libs.generation.episodes.test_tools:Counter"], "output_path": tmp_path / "out"}
    run_generate(GenerateFlags(**flags, keep_best=tmp_path / "best.jsonl", min_reward=1))

    summary = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert [summary[key] for key in ("reward", "reward/Counter", "turns", "tool_calls", "kept")] == [0.5, 0.5, 2, 1, 1]
    assert "assistant: up({})\ntool: 1\nassistant: &lt;i&gt;Done" in render_answers(tmp_path / "out").decode()
    for name, count in (("best.jsonl", 1), ("out", 2)):
        data = ChatData(ChatOptions(str(tmp_path / name), chat_template="chatml"), tokenizer := tiny_tokenizer())
        [branch] = data.train[0]
        assert len(data.train) == count and "Count to 1." in tokenizer.decode(branch.ids)
        written = f'<tool_call>{{"name": "up", "arguments": {{}}}}</tool_call>{END}<i>Done{END}'
        assert tokenizer.decode(branch.ids[branch.trained]) == written


class Unscored:
    def reset(self):
        pass


def test_episodes_are_not_continued_as_single_turns_and_idle_flags_are_refused(tmp_path, monkeypatch):
    generator = Scripted(tiny_tokenizer(), in_turn(f"Done{END}"))
    generator.clear = lambda: None
    monkeypatch.setattr(respondent, "Generator", lambda model: generator)
    flags = {"checkpoint": save_tiny_model(tmp_path / "model"), "output_path": tmp_path / "out"}
    flags |= {"data_path": write_records(tmp_path / "tasks.jsonl", [{"prompt": "Go."}])}
    environment = [f"{__name__}:Unscored"]
    with pytest.raises(UserError, match="--keep_best needs --reward"):
        run_generate(GenerateFlags(**flags, environment=environment, keep_best=tmp_path / "best.jsonl"))
    run_generate(GenerateFlags(**flags, environment=environment))
    with pytest.raises(UserError, match=r"--environment was .*Unscored"):
        run_generate(GenerateFlags(**flags))
    with pytest.raises(UserError, match="--system would have no effect"):
        parse_flags(GenerateFlags, command_line(flags | {"agent": "agent.py:f", "system": "Be brief."}))

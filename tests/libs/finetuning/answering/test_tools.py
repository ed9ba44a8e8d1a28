"""`ladle chat --tools`, with a script in place of the model's tokens, so that the prompts can be compared exactly."""

import io
import json

import pytest

from libs.errors import UserError
from libs.finetuning import TalkFlags, run_chat, talk
from libs.finetuning.talk import read_tools
from libs.generation import Token
from tests.launch import ROOT
from tests.libs.generation.episodes.scripted import END
from tests.tiny_tokenizer import tiny_tokenizer

TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": TOOL}]


def test_calls_and_typed_results_are_rendered_as_the_template_renders_them(inputs, tmp_path, monkeypatch, capsys):
    tokenizer = tiny_tokenizer((ROOT / "libs/data/chat/templates/chatml.jinja").read_text())
    calls = [{"name": "add", "arguments": {"a": a}} for a in (1, 2)]
    written = "\n".join(f"<tool_call>{json.dumps(call, separators=(',', ':'))}</tool_call>" for call in calls)
    answers, prompts, shown = iter([f"One moment.\n{written}", "It is 3."]), [], []

    def answer_ids(generator, request):
        prompts.append(tokenizer.decode(request.prompt))
        ids = tokenizer.encode(next(answers) + "<|im_end|>", add_special_tokens=False)
        request.tokens, request.stopped = [Token(each, 0.0, []) for each in ids], True
        yield from ids[:-1]
        shown.append(capsys.readouterr().out)

    (tmp_path / "tools.json").write_text(json.dumps([TOOL]))
    monkeypatch.setattr(talk, "answer_ids", answer_ids)
    monkeypatch.setattr("sys.stdin", io.StringIO('Add.\n{"sum": 1}\ntwo\n'))
    flags = {"checkpoint": str(inputs["base_model"]), "tools": str(tmp_path / "tools.json")}
    with pytest.raises(UserError, match="such as chatml"):
        run_chat(TalkFlags(**flags))
    run_chat(TalkFlags(**flags, chat_template="chatml"))
    history = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "One moment.", "tool_calls": calls},
        *({"role": "tool", "content": text} for text in ('{"sum": 1}', "two")),
    ]
    options = {"tools": TOOLS, "add_generation_prompt": True, "tokenize": False}
    assert prompts == [tokenizer.apply_chat_template(messages, **options) for messages in (history[:1], history)]
    assert shown[0].startswith("One moment.\n<tool_call>")  # It was printed before the answer had ended.


def test_tool_files(tmp_path):
    file = tmp_path / "tools.json"
    for value in (TOOL, [TOOL], TOOLS, {"tools": TOOLS}):
        file.write_text(json.dumps(value))
        assert read_tools(str(file)) == TOOLS
    for text in ("[]", "[1]", '[{"description": "a"}]', "{", "3"):
        file.write_text(text)
        with pytest.raises(UserError, match=r"tools\.json"):
            read_tools(str(file))


def test_chat_refuses_a_huge_message_before_it_is_tokenized(inputs, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("word " * 6_000_000))
    with pytest.raises(UserError, match="30,000,000 characters"):
        run_chat(TalkFlags(checkpoint=str(inputs["base_model"])))


def test_chat_calls_functions_itself(inputs, tmp_path, monkeypatch):
    tokenizer, prompts = tiny_tokenizer(), []
    answers = iter(['<tool_call>{"name": "add", "arguments": {"a": 20, "b": 3}}</tool_call>', "It is 23."])

    def answer_ids(generator, request):
        prompts.append(tokenizer.decode(request.prompt))
        request.tokens, request.stopped = [Token(id_, 0.0, []) for id_ in tokenizer.encode(next(answers) + END)], True
        yield from request.ids[:-1]

    monkeypatch.setattr(talk, "answer_ids", answer_ids)
    flags = {"checkpoint": str(inputs["base_model"]), "chat_template": "chatml", "prompt": "Add."}
    run_chat(TalkFlags(**flags, tools="tests.libs.generation.episodes.test_tools:add"))
    assert '"description": "Adds."' in prompts[0] and f"<|im_start|>tool\n23{END}" in prompts[1]

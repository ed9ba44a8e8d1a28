"""Whatever a template drops is reported or refused, and nothing else is."""

import json
import logging

import pytest

from libs.data import ChatData, ChatOptions
from libs.data.chat.conversation import RecordError
from libs.data.chat.parsing.keys import Account
from libs.data.chat.schemas import parse_record
from tests.libs.data.chat.rendering.conversations import chat, encode, say, template_with, tide
from tests.tiny_tokenizer import tiny_tokenizer

DROPS = (
    "{%- for m in messages if m.role != 'system' or m == messages[0] -%}"
    r"{{- '<|im_start|>' + m.role + '\n' + (m.tool_calls[0].function | tojson if m.tool_calls else m.content) -}}"
    "<|im_end|>{%- endfor -%}"
    r"{{- '<|im_start|>assistant\n' if add_generation_prompt else '' -}}"
)
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
CALLED = [say("user", "Brest?"), say("assistant", "", tool_calls=[tide("Brest")])]
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A harbour."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tells tides.", "parameters": PARAMETERS}}]


def test_piece_is_reported_as_dropped_even_if_its_words_stand_elsewhere():
    beside = [say("user", "Brest?"), say("assistant", "Brest", tool_calls=[tide("Brest")])]
    assert encode(beside, DROPS)[1] == ["have text beside a tool call, which the template leaves out"]
    second_system = [say("system", "Be brief."), say("system", "French"), *chat("In French?", "Oui.")]
    assert encode(second_system, DROPS)[1] == ["have a system message, which the template leaves out"]


def test_second_call_of_the_same_tool_is_refused_if_it_is_dropped():
    messages = [say("user", "Brest, twice?"), say("assistant", "", tool_calls=[tide("Brest"), tide("Brest")])]
    with pytest.raises(RecordError, match="drops its call of tide"):
        encode(messages, DROPS)
    _, notes = encode([*messages, *chat("Thanks.", "Bye.")], DROPS, trained=[3])
    assert "have a tool call in an earlier turn, which the template leaves out" in notes


def test_text_that_the_template_cuts_is_reported():
    template = template_with("{{ m.content[:40] }}" + CALLS)
    assert not encode([*CALLED, say("tool", "noon"), say("assistant", "Noon.")], template)[1]
    _, notes = encode([*CALLED, say("tool", "noon " * 9), say("assistant", "Noon.")], template)
    assert notes == ["have a tool result, which the template alters"]


def test_text_that_the_template_escapes_is_not_reported():
    text = 'He said "café" <twice> & left\n\tC:\\new 😀 '
    for escaped in ("m.content | tojson", "m.content | tojson(ensure_ascii=True)", "m.content | e", "[m.content]"):
        assert not encode(chat(text, text), template_with("{{ " + escaped + " }}"))[1]


@pytest.mark.parametrize(
    ("written", "notes"),
    [
        ("tools | tojson(indent=2)", []),
        ("''", ["define tools, which the template leaves out"]),
        (
            "tools[0].function.name + tools[0].function.description",
            ["define a tool, of which the template leaves out a parameter or a description"],
        ),
    ],
)
def test_dropped_tool_definitions_are_reported(written, notes):
    assert encode(chat("a", "A"), "{{ " + written + " if tools }}" + template_with(), tools=TOOLS)[1] == notes


def test_log_says_what_the_template_drops_and_in_how_many_records(tmp_path, caplog):
    beside = [say("user", "Brest?"), say("assistant", "I will look.", tool_calls=[tide("Brest")])]
    records = [chat("a", "A"), beside, CALLED, beside]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in records))
    with caplog.at_level(logging.WARNING):
        ChatData(ChatOptions(str(tmp_path / "data.jsonl")), tiny_tokenizer(DROPS))
    (line,) = [line for line in caplog.messages if "text beside a tool call" in line]
    assert "2 example(s)" in line and "data.jsonl:2" in line


@pytest.mark.parametrize("written", ["m.content", "m.content | tojson if m.role == 'tool' else m.content"])
def test_structured_tool_result_is_written_once_as_json(written):
    rows = [{"sender": "harbour", "text": "Gate shut"}, {"sender": "bakery", "text": "Bread ready"}]
    messages = parse_record({"messages": [*CALLED, say("tool", rows), say("assistant", "Two.")]}, Account()).messages
    (text,), notes = encode(messages, template_with("{{ " + written + " }}" + CALLS))
    assert f"^tool:{json.dumps(rows)}$" in text and not notes


def test_wrapped_tool_result_is_not_wrapped_again():
    wrapped = "<tool_response>\nnoon\n</tool_response>"
    messages = [*CALLED, say("tool", wrapped), say("assistant", "Noon.")]
    wraps = r"{{ '<tool_response>\n' + m.content + '\n</tool_response>' if m.role == 'tool' else m.content }}"
    for body in (wraps, "{{ m.content }}"):
        (text,), notes = encode(messages, template_with(body + CALLS))
        assert f"^tool:{wrapped}$" in text and not notes

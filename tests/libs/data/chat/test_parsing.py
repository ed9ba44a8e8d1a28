"""Every format of record gives the conversation that it means, and no key of it is lost in silence."""

import json

import pytest

from libs.data.chat.conversation import JsonText, RecordError, Untrained
from libs.data.chat.parsing.keys import Account
from libs.data.chat.schemas import parse_record

QUESTION, ANSWER = {"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "Noon."}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOL = {"name": "tide", "description": "Tides.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}


def parse(record, ignored=(), **columns):
    account = Account(columns, ignored)
    return parse_record(record, account), account


def answering(**keys):
    return {"messages": [QUESTION, ANSWER | keys]}


def agent_chat(call=CALL, **result):
    return [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "content": "Looking.", "reasoning_content": "Ask.", "tool_calls": [call]},
        {"role": "tool", "content": '{"at": 12}', **result},
        ANSWER,
    ]


def test_anthropic_messages_are_read():
    blocks = [
        {"type": "thinking", "thinking": "Ask.", "signature": "abc"},
        {"type": "text", "text": "Looking."},
        {"type": "tool_use", "id": "t1", "name": "tide", "input": {"port": "Brest"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": '{"at": 12}'}]}
    record = {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "tide", "description": "Tides.", "input_schema": PARAMETERS}],
        "messages": [QUESTION, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}, ANSWER],
    }
    conversation, account = parse(record)
    assert conversation.messages == agent_chat(CALL | {"id": "t1"}, tool_call_id="t1", name="tide")
    assert (conversation.trained, conversation.tools) == ([2, 4], TOOLS)
    assert account.unused_keys == {("content part", "signature"): ""}

    record["messages"][2]["content"] = [result, result, {"type": "text", "text": "Hurry."}]
    roles = [message["role"] for message in parse(record)[0].messages]
    assert roles == ["system", "user", "assistant", "tool", "tool", "user", "assistant"]


def test_gemini_contents_are_read():
    call = {"functionCall": {"name": "tide", "args": {"port": "Brest"}}}
    record = {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [TOOL]}],
        "contents": [
            {"parts": [{"text": "Tide?"}]},
            {"role": "model", "parts": [{"text": "Ask.", "thought": True}, {"text": "Looking."}, call]},
            {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"at": 12}}}]},
            {"role": "model", "parts": [{"text": "Noon."}]},
        ],
    }
    conversation, account = parse(record)
    assert (conversation.messages, conversation.tools) == (agent_chat(name="tide"), TOOLS)
    assert not account.unused_keys


def test_llama_factory_typed_parts_are_read():
    def message(role, **parts):
        return {"role": role, "content": [{"type": kind, "value": value} for kind, value in parts.items()]}

    messages = [
        message("system", text="Be brief."),
        message("user", text="Tide?"),
        message("assistant", reasoning="Ask.", text="Looking.", tool_call=json.dumps(CALL["function"])),
        message("tool", text='{"at": 12}'),
        message("assistant", text="Noon."),
    ]
    conversation, account = parse({"messages": messages, "tools": json.dumps(TOOLS)})
    assert (conversation.messages, conversation.tools, account.unused_keys) == (agent_chat(), TOOLS, {})


def test_xlam_records_are_read():
    tools = json.dumps([TOOL | {"parameters": PARAMETERS["properties"]}])
    conversation, _ = parse({"query": "Tide?", "answers": json.dumps([CALL["function"]] * 2), "tools": tools})
    assert conversation.messages == [QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]}]
    assert conversation.tools == TOOLS


def test_the_only_list_of_messages_is_the_conversation():
    flights = [{"from": "JFK", "to": "SEA"}]
    for dialog in ([QUESTION, ANSWER], json.dumps([QUESTION, ANSWER])):
        assert parse({"flights": flights, "traj": dialog})[0].messages == [QUESTION, ANSWER]
    pair = {"chosen": [QUESTION, ANSWER], "rejected": [QUESTION, ANSWER | {"content": "Never."}]}
    with pytest.raises(RecordError, match=r'"chosen" and "rejected".*--columns messages=chosen'):
        parse(pair)
    assert parse(pair, messages="chosen")[0].messages == [QUESTION, ANSWER]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "Thinking"])
def test_reasoning_has_one_spelling_after_parsing_and_can_be_ignored(key):
    record = answering(**{key: "Hm."})
    assert parse(record)[0].messages[1] == ANSWER | {"reasoning_content": "Hm."}
    assert parse(record, ["reasoning"])[0].messages[1] == ANSWER


@pytest.mark.parametrize(
    "switch",
    [
        {"loss": False},
        {"train": False},
        {"training": "false"},
        {"loss_weight": 0.0},
        {"loss_mask": 0},
        {"masked": True},
    ],
)
def test_turn_switches_of_other_trainers_are_honoured(switch):
    ((key, off),) = switch.items()
    conversation, _ = parse({"messages": [QUESTION, ANSWER | switch, QUESTION, ANSWER | {key: off is not True}]})
    assert conversation.trained == [3] and conversation.messages == [QUESTION, ANSWER] * 2


def test_a_measured_loss_is_no_switch():
    conversation, account = parse(answering(loss=0.35))
    assert conversation.trained == [1] and ("assistant", "loss") in account.template_keys


def test_part_switches_mark_their_own_characters():
    parts = [{"type": "text", "text": "No", "train": False}, {"type": "text", "text": "on."}]
    assert parse(answering(content=parts))[0].untrained == {1: [Untrained("content", 0, 2)]}
    detail = [{"begin_offset": 0, "end_offset": 1, "train": False}, {"begin_offset": 2, "end_offset": 4, "train": True}]
    assert parse(answering(train_detail=detail))[0].untrained == {1: [Untrained("content", 0, 2)]}
    assert parse(answering(tool_calls=[CALL, CALL | {"loss": 0}]))[0].untrained == {1: [Untrained("tool_calls", 1, 2)]}
    assert parse(answering(content=parts[:1]))[0].trained == []


def test_every_level_reports_the_keys_that_it_did_not_use():
    content = [{"type": "text", "text": "Noon.", "lang": "en"}]
    call = {"index": 0, "function": CALL["function"] | {"latency": 3}}
    _, account = parse(answering(content=content, tool_calls=[call], sent="today") | {"ID": 7, "gone": None})
    levels = [("record", "id"), ("content part", "lang"), ("tool call", "index"), ("tool call", "latency")]
    assert account.unused_keys == dict.fromkeys(levels, "")
    assert account.template_keys == {("assistant", "sent"): ""}


PAIR = {"question": "Tide?", "answer": "Noon."}
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (PAIR | {"system_prompt": "Be brief."}, [SYSTEM, QUESTION, ANSWER]),
        (PAIR | {"cot": "Hm."}, [QUESTION, ANSWER | {"reasoning_content": "Hm."}]),
        (PAIR | {"passage": "High at 12."}, [QUESTION | {"content": "Tide?\n\nHigh at 12."}, ANSWER]),
        (PAIR | {"choices": ["Noon.", "Dusk."]}, [QUESTION | {"content": "Tide?\n\nNoon.\nDusk."}, ANSWER]),
        (PAIR | {"chosen": "At 12."}, [QUESTION, ANSWER | {"content": "At 12."}]),
        (PAIR | {"chat_history": [["Tide?", "Noon."]]}, [QUESTION, ANSWER] * 2),
        (PAIR | {"function_calls": [CALL]}, [QUESTION, ANSWER | {"tool_calls": [CALL]}]),
        ({"messages": [QUESTION, ANSWER, QUESTION], "chosen": ANSWER}, [QUESTION, ANSWER] * 2),
        (
            {"messages": [SYSTEM, QUESTION, ANSWER], "system": "Be kind."},
            [SYSTEM | {"content": "Be kind.\n\nBe brief."}, QUESTION, ANSWER],
        ),
        (answering(inner_thoughts="Hm."), [QUESTION, ANSWER | {"reasoning_content": "Hm."}]),
        (answering(api_calls=[CALL]), [QUESTION, ANSWER | {"tool_calls": [CALL]}]),
        (answering(content=None, refusal="Noon."), [QUESTION, ANSWER]),
        (
            answering(tool_calls=[{"name": "tide", "kwargs": {"port": "Brest"}}]),
            [QUESTION, ANSWER | {"tool_calls": [CALL]}],
        ),
        ({"text": "Tide?", "reply": "Noon."}, [QUESTION, ANSWER]),
        (PAIR | {"reward": 0.0}, None),
        (PAIR | {"label": 0}, None),
        (PAIR | {"label": "bad"}, None),
        (PAIR | {"skip_me": 1}, None),
        (answering(use_it=False), None),
        (answering(content=[{"type": "text", "text": "Noon.", "learn": 0}]), None),
    ],
)
def test_the_flag_that_a_warning_names_puts_the_key_to_use(record, expected):
    _, account = parse(record)
    assert not account.left_out
    (advice,) = filter(None, [*account.unused_keys.values(), *account.template_keys.values()])
    columns = dict(pair.split("=") for pair in advice.partition("--columns ")[2].split(","))
    conversation, account = parse(record, **columns)
    assert account.left_out if expected is None else conversation.messages == expected
    assert account.columns_seen == set(columns.values())


def test_a_key_that_repeats_the_conversation_gets_no_warning():
    record = answering() | {"prompt": "Tide?", "finish_reason": "stop", "prompt_id": "a1"}
    assert set(parse(record)[1].unused_keys.values()) == {""}


def test_roles_and_contents_under_other_keys_can_be_mapped():
    record = {"dialog": [{"who": "user", "says": "Tide?"}, {"who": "assistant", "says": "Noon."}]}
    assert parse(record, role="who", content="says")[0].messages == [QUESTION, ANSWER]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ([{"sender": "harbour", "text": "Gate shut"}, {"sender": "bakery", "text": "Bread ready"}], None),
        ([{"type": "text", "text": "Gate shut", "sender": "harbour"}], None),
        ([{"type": "ferry", "text": "Late"}], None),
        ([{"text": "a"}, {"text": "b"}], None),
        ({"tide": None}, None),
        ([], None),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "ab"),
    ],
)
def test_structured_tool_result_is_json_and_whole(content, expected):
    result = parse({"messages": [QUESTION, {"role": "tool", "content": content}, ANSWER]})[0].messages[1]["content"]
    assert result == (expected or json.dumps(content)) and isinstance(result, JsonText) == (expected is None)


@pytest.mark.parametrize("with_tools", [True, False])
def test_nulls_that_arrow_added_are_removed_after_a_round_trip_through_json(with_tools):
    import pyarrow

    def record(name, key):
        parameters = {"type": "object", "properties": {key: {"type": "string"}}}
        call = {"type": "function", "function": {"name": name, "arguments": {key: "x"}}}
        tools = [{"type": "function", "function": {"name": name, "parameters": parameters}}]
        return answering(tool_calls=[call]) | ({"tools": tools} if with_tools else {})

    records = [record("tide", "port"), record("write", "content")]
    for original, row in zip(records, pyarrow.Table.from_pylist(records).to_pylist(), strict=True):
        assert row != original and parse(json.loads(json.dumps(row)))[0] == parse(original)[0]


def test_nulls_that_the_author_meant_are_kept():
    tools = [{"type": "function", "function": TOOL | {"parameters": {"properties": {"port": {"default": None}}}}}]
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": None}}}
    conversation, _ = parse(answering(tool_calls=[call]) | {"tools": tools})
    assert (conversation.messages[1]["tool_calls"], conversation.tools) == ([call], tools)


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (answering() | {"images": ["cat.png"]}, "images"),
        ({"text": "A cat.", "audio": {"path": "cat.wav"}}, "audio"),
        ({"messages": [QUESTION | {"images": ["aGk="]}, ANSWER]}, "images"),
        (answering(content=[{"type": "image_url", "image_url": {"url": "cat.png"}}, {"text": "Noon."}]), "image_url"),
        ({"contents": [{"parts": [{"inlineData": {"data": "aGk="}}, {"text": "Tide?"}]}, ANSWER]}, "inlinedata"),
        ({"messages": [{"role": "tool", "content": [{"type": "image", "source": {"data": "aGk="}}]}, ANSWER]}, "image"),
    ],
)
def test_images_and_audio_are_refused_unless_the_user_ignores_them(record, name):
    with pytest.raises(RecordError, match=f"--ignore_keys {name}$"):
        parse(record)
    assert not parse(record, [name])[1].left_out


def test_an_empty_list_of_images_is_no_image():
    assert parse(answering() | {"images": []})[0].trained == [1]


@pytest.mark.parametrize("answers", [["Noon.", "At 12."], [{"text": "Noon."}, {"text": "At 12."}]])
def test_alternative_answers_are_not_joined(answers):
    with pytest.raises(RecordError, match="2 alternative answers"):
        parse(PAIR | {"answer": answers})
    assert parse(PAIR | {"answer": answers[:1]})[0].messages == [QUESTION, ANSWER]


def test_nan_is_a_missing_value():
    assert parse(PAIR | {"context": float("nan")})[0].messages == [QUESTION, ANSWER]
    with pytest.raises(RecordError, match=r"answer \(null\)"):
        parse(PAIR | {"answer": float("nan")})


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "not shifted"),
        ({"input_ids": [5, 6, 7], "labels": [5]}, '"labels" has 1 values'),
        ({"input_ids": [5, -100]}, "not a token id"),
        ({"input_ids": [5, 6.5]}, "whole numbers"),
        ({"input_ids": []}, "at least two"),
    ],
)
def test_bad_token_ids_are_refused(record, cause):
    with pytest.raises(RecordError, match=cause):
        parse(record)

"""Prompts and pairs: what is left out of a prompt is named, and a record with two readings gets the right one."""

import csv
import datetime
import json
import re

import pytest

from libs.data import ChatData, ChatOptions
from libs.data.chat import shortening
from libs.errors import UserError
from tests.libs.data.chat.test_dataset import _own_folder, write  # noqa: F401
from tests.tiny_tokenizer import CHATML, tiny_tokenizer


def turn(role, content):
    return {"role": role, "content": content}


ASK, YES, NO = turn("user", "Six times seven?"), turn("assistant", "Forty-two."), turn("assistant", "No idea.")
RULES, START = turn("system", "Use tags."), turn("assistant", "Step 1:")
BODY = "A crate holds 40 herring, and 15 are sold."
ANSWERS = {
    "answers": {"response": "Forty-two."},
    "pairs": {"chosen": "Forty-two.", "rejected": "No idea."},
    "prompts": {"answer": "Forty-two."},
}
every_kind = pytest.mark.parametrize("kind", ANSWERS)


def load(records, kind, tokenizer=None, **options):
    path = records if isinstance(records, str) else write(records if isinstance(records, list) else [records])
    return ChatData(ChatOptions(path, kind=kind, **options), tokenizer or tiny_tokenizer())


def read(record, kind, tokenizer=None, **options):
    """The text that the model is given, and the answers: the trained texts, or the reference."""
    data = load(record, kind, tokenizer, **options)
    decode, branches = data.template.tokenizer.decode, data.train[0]
    (prompt,) = {decode(ids[~trained]) for ids, trained, _ in branches}
    if kind == "prompts":
        return prompt, [data.prompts(data.train)[0].reference]
    return prompt, [decode(ids[trained]).removesuffix("<|im_end|>") for ids, trained, _ in branches]


def served(*messages, tokenizer=None, **kwargs):
    ending = "continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt"
    return (tokenizer or tiny_tokenizer()).apply_chat_template(messages, tokenize=False, **{ending: True}, **kwargs)


def wanted(kind):
    return list(ANSWERS[kind].values())


def advised(message):
    """Each --columns that `message` proposes."""
    return [dict(pair.split("=") for pair in flag.split(",")) for flag in re.findall(r"--columns (\S+\w)", message)]


@every_kind
@pytest.mark.parametrize("body", [BODY, "一个箱子里有四十条鲱鱼卖掉了十五条", [BODY]])
@pytest.mark.parametrize("asking", [{"Question": "How many?"}, {"prompt": [turn("user", "How many?")]}])
def test_a_text_that_is_left_out_of_the_prompt_gets_a_warning_whose_advice_works(kind, body, asking, caplog):
    record = {"Body": body, "id": "harbour-17"} | asking | ANSWERS[kind]
    assert 'have unused keys: "body", "id"' in load(record, kind).summary()
    (warning,) = caplog.messages
    caplog.clear()
    prompt, answers = read(record, kind, columns=advised(warning)[0])
    assert "".join(body) in prompt and "How many?" in prompt and answers == wanted(kind) and not caplog.messages


@pytest.mark.parametrize("kind", ["pairs", "prompts"])
def test_plain_text_loses_no_part_of_the_prompt_either(kind, caplog):
    record = {"body": BODY, "instruction": "Count.", "input": "Herring."} | ANSWERS[kind]
    load(record, kind, plain_text=True)
    prompt, _ = read(record, kind, plain_text=True, columns=advised(caplog.messages[0])[0])
    assert prompt == f"Count.\n\nHerring.\n\n{BODY}"


def test_no_advice_would_put_an_answer_into_the_prompt(caplog):
    keys = ("solution", "explanation", "ground_truth", "rejected_response")
    load({"problem": "How many?", "answer": 25} | dict.fromkeys(keys, BODY), "prompts")
    assert not caplog.messages


@every_kind
@pytest.mark.parametrize("rating", [{"rating": 1}, {"score": -1}, {"feedback": "thumbs_down"}, {"quality": "bad"}])
def test_a_rating_that_marks_an_answer_as_bad_gets_a_warning(kind, rating, caplog):
    record, (key,) = {"prompt": "a"} | ANSWERS[kind], rating
    load([record | {key: 5}, record | rating], kind)
    assert re.search(rf'1 example.*"{key}".*rates an answer as bad.*data.jsonl:2', *caplog.messages)


def test_ratings_that_contradict_a_pair_get_a_warning(caplog):
    record = {"prompt": "a"} | ANSWERS["pairs"]
    load([record | {"score_chosen": ours, "score_rejected": 1} for ours in (8, 0.5)], "pairs")
    assert re.search("1 example.* rejected answer above.*data.jsonl:2", *caplog.messages)


@every_kind
@pytest.mark.parametrize("order", [1, -1])
def test_an_explicit_prompt_and_answer_win_over_messages(kind, order, caplog):
    record = {"prompt": [RULES, ASK], **ANSWERS[kind], "messages": [ASK, turn("assistant", "It is 42.")]}
    record = dict(list(record.items())[::order])
    assert read(record, kind) == (served(RULES, ASK), wanted(kind))
    assert read(record, kind, columns=advised(*caplog.messages)[0])[0] == served(ASK)


@every_kind
def test_the_user_is_asked_if_no_key_is_explicit_and_each_way_out_works(kind):
    record = {"question": "How many?", "instruction": "Count."} | ANSWERS[kind]
    with pytest.raises(UserError, match="several ways") as error:
        load(record, kind)
    found = [read(record, kind, columns=columns) for columns in advised(str(error.value))]
    assert found == [(served(turn("user", text)), wanted(kind)) for text in ("Count.", "How many?")]


def test_the_user_is_asked_if_the_prompt_key_ends_with_the_answer():
    with pytest.raises(UserError, match="--columns prompt=instruction or"):
        load({"instruction": "Tell.", "output": BODY, "prompt": f"Task: Tell. Response: {BODY}"}, "prompts")


def test_keys_that_only_repeat_the_conversation_are_no_second_reading(caplog):
    record = {"prompt": ASK["content"], "messages": [RULES, ASK, YES]}
    for kind in ("answers", "prompts"):
        assert read(record, kind) == (served(RULES, ASK), ["Forty-two."])
    assert read(record | {"messages": [RULES, ASK]} | ANSWERS["pairs"], "pairs")[0] == served(RULES, ASK)
    assert not caplog.messages


@every_kind
@pytest.mark.parametrize("key", ["messages", "prompt"])
def test_an_answer_never_ends_up_in_its_own_prompt(kind, key):
    columns = {"completion": "response"} if kind == "answers" else {}
    assert read({key: [ASK, YES]} | ANSWERS[kind], kind, columns=columns) == (served(ASK), wanted(kind))


@every_kind
def test_a_prompt_that_ends_with_the_start_of_the_answer_is_continued(kind):
    assert read({"prompt": [ASK, START]} | ANSWERS[kind], kind) == (served(ASK, START), wanted(kind))


def test_the_start_of_an_answer_is_found_if_only_the_generation_prompt_has_a_header():
    tokenizer = tiny_tokenizer(CHATML + "{{ 'Well: ' if add_generation_prompt }}")
    assert read({"prompt": [ASK, START]} | ANSWERS["pairs"], "pairs", tokenizer)[1] == wanted("pairs")


def test_a_prompt_without_an_answer_is_continued_too_unless_the_user_says_otherwise(caplog):
    record = {"prompt": [ASK, START]}
    assert read(record, "prompts") == (served(ASK, START), [None])
    assert read(record, "prompts", columns=advised(*caplog.messages)[0]) == (served(ASK), ["Step 1:"])


@every_kind
def test_a_records_own_template_variables_apply(kind, caplog):
    tokenizer = tiny_tokenizer("{{ mood }} {{ pace }}" + CHATML)
    record = {"prompt": [ASK], "chat_template_kwargs": {"mood": "calm", "pace": None, "moon": 1}} | ANSWERS[kind]
    prompt, _ = read(record, kind, tokenizer, chat_template_kwargs={"mood": "wild", "pace": "slow"})
    assert prompt == served(ASK, tokenizer=tokenizer, mood="calm", pace="slow")
    assert re.search('"moon".*never read', *caplog.messages)


@pytest.mark.parametrize(
    ("record", "kind", "columns"),
    [
        ({"prompt": [ASK], "reward_model": {"style": "rule", "ground_truth": "Forty-two."}}, "prompts", {}),
        ({"messages": [ASK, YES], "rejected_response": "No idea."}, "pairs", {}),
        ({"messages": [ASK, YES], "rejected_messages": [ASK, NO]}, "pairs", {}),
        ({"messages": [ASK, YES], "rejected_response": "No idea."}, "answers", {}),
        ({"query": ASK["content"], "response": "Forty-two.", "rejected_response": "No idea."}, "pairs", {}),
        ({"chosen": [ASK, YES], "rejected": [ASK, NO]}, "prompts", {}),
        (
            {"prompt": [ASK], "response": "No idea.", "Meta": {"Gold": "Forty-two."}},
            "prompts",
            {"completion": "meta.gold"},
        ),
        ({"question": [ASK], "all": json.dumps({"text": ["Forty-two."]})}, "answers", {"completion": "all.text.0"}),
    ],
)
def test_other_trainers_layouts_and_nested_keys_are_read(record, kind, columns):
    assert read(record, kind, columns=columns) == (served(ASK), wanted(kind))


@pytest.mark.parametrize(
    ("record", "kind", "own_keys"),
    [
        ({"ask": [ASK], "reply": "Forty-two."}, "answers", ["ask", "reply"]),
        ({"problem": [ASK], "solution": "Forty-two."}, "answers", ["problem", "solution"]),
        ({"question": [ASK]} | ANSWERS["pairs"], "answers", []),
        ({"instruction": ASK["content"]} | ANSWERS["pairs"], "answers", []),
        ({"messages": [ASK]} | ANSWERS["pairs"], "answers", []),
        ({"messages": [ASK], "reply": "Forty-two."}, "answers", ["reply"]),
        ({"ask": [ASK]} | ANSWERS["prompts"], "prompts", ["ask"]),
        ({"ask": ASK["content"]} | ANSWERS["pairs"], "pairs", ["ask"]),
        ({"ask": [ASK], "chosen": [YES], "rejected": [NO]}, "pairs", ["ask"]),
        ({"prompt": [ASK], "good": [YES], "bad": "No idea."}, "pairs", ["good", "bad"]),
    ],
)
def test_the_advice_in_an_error_works(record, kind, own_keys):
    with pytest.raises(UserError) as error:
        load(record, kind)
    columns = advised(str(error.value))[0]
    columns |= zip([name for name in columns if columns[name] == "KEY"], own_keys, strict=True)
    assert read(record, kind, columns=columns) == (served(ASK), wanted(kind))


def test_a_number_in_a_table_reaches_a_reward_as_it_would_from_json():
    records = [
        {"prompt": "a", "answer": 3.1, "level": 2, "zip": "007", "mixed": "42"},
        {"prompt": "b", "answer": -4, "level": None, "zip": "120", "mixed": "Paris"},
    ]
    with open("table.csv", "w", newline="") as file:
        csv.writer(file).writerows([records[0], ["a", "3.10", 2, "007", 42], records[1].values()])
    for data in (load("table.csv", "prompts"), load(records, "prompts")):
        assert json.dumps([prompt.record for prompt in data.prompts(data.train)]) == json.dumps(records)
    assert read("table.csv", "prompts")[1] == ["3.10"]


@pytest.mark.parametrize("kind", ["pairs", "prompts"])
@pytest.mark.parametrize("plain_text", [False, True])
def test_only_the_start_of_a_huge_prompt_is_tokenized(kind, plain_text, monkeypatch):
    monkeypatch.setattr(shortening, "_SMALLEST_LIMIT", 128)
    records = [{"prompt": text} | ANSWERS[kind] for text in ("a", "word " * 20_000)]
    data = load(records, kind, seq_len=128, plain_text=plain_text)
    assert len(data.train) == 1 and data.train.stores[0].branch_lengths.max() < 2000
    assert data.uncut_lengths.max() == pytest.approx(80_000, rel=0.2)  # " word" is four tokens here.


def test_a_date_in_a_parquet_file_reaches_a_reward_as_text_and_an_empty_cell_is_no_answer():
    import pyarrow.parquet

    records = [{"messages": [ASK, YES], "answer": "", "day": datetime.date(2024, 3, 1)}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "days.parquet")
    data = load("days.parquet", "prompts")
    (prompt,) = data.prompts(data.train)
    assert (prompt.reference, prompt.record["day"]) == ("Forty-two.", "2024-03-01")


def test_a_share_holds_out_no_more_than_the_upper_size_except_in_an_earlier_run():
    records = [{"prompt": str(number)} for number in range(40)]
    options = ({}, {"val_set_size": 9}, {"reader_version": 1})
    held = [load(records, "prompts", **{"val_set_size": 0.5, "max_val_set_size": 4} | each).dev for each in options]
    assert list(map(len, held)) == [4, 9, 20]


@pytest.mark.parametrize("kind", ["answers", "prompts"])
def test_a_whole_conversation_that_is_named_as_the_completion_is_refused_with_advice_that_works(kind):
    record = {"dialogue": [ASK, YES]}
    with pytest.raises(UserError, match=r"data\.jsonl:1: it has no prompt") as refusal:
        load(record, kind, columns={"completion": "dialogue"})
    assert read(record, kind, columns=advised(str(refusal.value))[0]) == (served(ASK), wanted(kind))


def test_an_episode_in_which_the_model_was_never_called_is_left_out():
    row = {"record": "tasks.jsonl:1", "completions": [""], "stopped": [True], "new_tokens": [0]}
    data = load([row | {"episodes": [episode]} for episode in ([], [{"messages": [ASK, YES]}])], "answers")
    assert len(data.train) == 1 and "have no answer, and were left out" in data.summary()


EARLIER = {
    "answers": [{"question": "a", "answer": "b", "response": "c"}, {"prompt": [ASK, START], "completion": "b"}],
    "pairs": [{"messages": [ASK, YES], "chat_template_kwargs": "x"} | ANSWERS["pairs"]],
    "prompts": [
        {"prompt": [ASK, START], "answer": "42"},
        {"prompt": "a", "response": "b", "answer": "c", "messages": [ASK]},
        {"prompt": "a", "reward_model": {"ground_truth": "42"}},
    ],
}


@pytest.mark.parametrize(
    ("kind", "fingerprint"),
    [("answers", "895bfaf42c6ae5e1"), ("pairs", "eee4f955444aed79"), ("prompts", "ed162b6be23eaa5b")],
)
def test_reader_version_1_reads_records_as_the_last_release_did(kind, fingerprint):
    """The fingerprints are those that the release computes."""
    assert load(EARLIER[kind], kind, reader_version=1).train.fingerprint == fingerprint

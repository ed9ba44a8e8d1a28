"""ChatData says what became of every record, and chooses validation examples whatever the tokenizer."""

import csv
import json
import re
import sys
from types import ModuleType

import numpy as np
import pytest

from libs.data.batches import Batching
from libs.data.chat import cache, shortening
from libs.data.chat.dataset import ChatData, ChatOptions
from libs.data.chat.encoding import ChatEncoder
from libs.errors import UserError
from tests.libs.data.chat.test_dataset import _own_folder, load, pairs, texts, write  # noqa: F401
from tests.tiny_tokenizer import CHATML, VOCAB_SIZE, tiny_tokenizer


def chat(*contents, **keys):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    return {"messages": [*messages[:-1], messages[-1] | keys]}


def trained_text(branches):
    return "".join(tiny_tokenizer().decode(ids[trained]) for ids, trained, _ in branches)


def rows(data):
    """The table's rows, as (count, first line, text)."""
    found = (re.fullmatch(r" +(\d+) +(\d*)  (\D.*)", line) for line in data.summary().splitlines())
    return [(int(row[1]), int(row[2] or 0), row[3].strip()) for row in found if row]


def test_table_accounts_for_every_record_and_is_the_same_from_the_cache(monkeypatch, caplog):
    records = [
        *(pair | {"id": at, "source": "web"} for at, pair in enumerate(pairs(5))),
        {"messages": [{"role": "bot", "content": "a"}]},
        "{broken",
        chat("a", "b", weight=0),
        chat("a", "z" * 200),
        chat("a", "b", mood="calm") | {"system_prompt": "Be kind."},
    ]
    data = load(write(records), skip_bad_records=True, val_set_size=1, seed=1)
    assert rows(data) == [
        (10, 0, "read"),
        (2, 6, 'skipped as bad. The first: role "bot" is not one of system, user, assistant, tool'),
        (1, 8, "have every assistant turn masked, and were left out"),
        (1, 9, f"dropped: longer than --seq_len 128 (the longest has {data.uncut_lengths.max()} tokens)"),
        (1, 0, "held out for validation"),
        (5, 0, "trained"),
        (5, 1, 'have unused keys: "id", "source"'),
        (1, 10, 'have unused keys: "system_prompt"'),
        (1, 10, 'have unused keys in a message: "mood"'),
    ]
    assert caplog.text.count("--columns system=system_prompt") == 1 and '"source"' not in caplog.text
    warnings = list(caplog.messages)
    caplog.clear()
    monkeypatch.delattr(ChatEncoder, "encode")
    assert load("data.jsonl", skip_bad_records=True, val_set_size=1, seed=1).summary() == data.summary()
    assert caplog.messages == warnings


def test_harmless_keys_change_neither_the_tokens_nor_the_fingerprint():
    extra = {"id": 3, "label": 0, "score": 0.5, "meta": {"image": "a.png"}, "labels": [1], "images": []}
    plain = load(write([*pairs(3), chat("a", "b"), {"text": "Words"}])).train
    noisy = [*pairs(3), chat("a", "b", loss=0.35, name="Ann"), {"text": "Words", "input_ids": [7, 8]}]
    assert load(write([record | extra for record in noisy])).train.fingerprint == plain.fingerprint


def test_message_key_is_unused_only_if_the_template_does_not_read_it():
    path = write([chat("a", "b", mood="calm")])
    assert '"mood"' in load(path).summary()
    assert (
        '"mood"'
        not in load(path, tiny_tokenizer(CHATML.replace("m.content", "m.get('mood', '') + m.content"))).summary()
    )


def test_what_the_template_drops_is_in_the_table():
    data = load(write([*pairs(1), chat("a", "b") | {"tools": [{"name": "tide", "description": "Tides."}]}]))
    assert [row[:2] for row in rows(data) if "tools" in row[2]] == [(1, 2)]


def test_a_file_with_a_new_key_in_every_record_gets_a_bounded_table():
    data = load(write([pair | {f"key{at}": "x"} for at, pair in enumerate(pairs(260))]))
    assert len(rows(data)) < 210 and (60, 201) in [row[:2] for row in rows(data)]


def test_control_characters_in_keys_and_file_names_are_escaped(caplog):
    data = load(write([pairs(1)[0] | {"\x1b[2J\x9btrain\n": 0}], "a\x1b[31m.jsonl"))
    assert "[2j" in data.summary() and "[2j" in caplog.messages[0]
    assert not re.search("[\x1b\x9b]", data.summary() + "".join(caplog.messages))


def test_switched_off_turns_and_parts_are_context():
    turns = [chat("Six times seven?", "Forty-one.", **{key: False})["messages"] for key in ("loss", "train")]
    parts = [{"type": "text", "text": "Forty-one. ", "train": False}, {"type": "text", "text": "No, forty-two."}]
    records = [{"messages": first + chat("Try again.", "Forty-two.")["messages"]} for first in turns]
    data = load(write([*records, chat("Six times seven?", parts)]))
    train = data.train
    assert (3, 1, "have assistant turns, or parts of turns, that the file switches off") in rows(data)
    assert list(map(trained_text, train)) == ["Forty-two.<|im_end|>"] * 2 + ["No, forty-two.<|im_end|>"]
    assert all("Forty-one." in text for text in texts(train))


def test_answer_labelled_as_bad_is_not_trained(caplog):
    path = write(
        [
            {"prompt": "6 x 7?", "completion": "42", "label": True},
            {"prompt": "6 x 8?", "completion": "50", "label": False},
        ]
    )
    assert list(map(trained_text, load(path).train)) == ["42<|im_end|>"]
    assert "1 example(s) are labelled as bad" in caplog.text and "data.jsonl:2" in caplog.text
    assert len(load(path, ignore_keys=["Label"]).train) == 2


def label_by_length(record):
    return record | {"label": len(record["prompt"]) > 3}


def test_a_converters_label_is_a_class_even_if_it_is_false():
    data = ChatData(ChatOptions(write(pairs(7)), max_per_label=1), tiny_tokenizer(), label_by_length)
    assert len(data.train) == 2 and "unused" not in data.summary()


def swapped(record):
    return {"prompt": record["completion"], "completion": record["prompt"]}


def test_keys_that_a_converter_leaves_behind_are_reported():
    data = ChatData(ChatOptions(write([pair | {"id": 1} for pair in pairs(3)])), tiny_tokenizer(), swapped)
    assert rows(data)[-1] == (3, 1, 'have unused keys: "id"')


def test_an_edit_to_a_converter_in_a_notebook_takes_effect(monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", notebook := ModuleType("notebook"))
    path = write(pairs(1))
    for answer in ("Before", "After"):
        exec(f"def convert(record): return record | {{'completion': '{answer}'}}", vars(notebook))
        assert answer in texts(ChatData(ChatOptions(path), tiny_tokenizer(), notebook.convert).train)[0]


def test_token_ids_are_trained_as_given():
    records = [
        {"input_ids": [9, 8, 7, 6], "labels": [-100, -100, 7, 6], "text": "Not this."},
        {"input_ids": [0, 9, 8, 7], "labels": [0, 9, 8, -100], "attention_mask": [0, 1, 1, 1]},
        {"input_ids": [9, 8, 7], "completion_mask": [0, 0, 1]},
        {"input_ids": [9.0, 8.0]},
        {"input_ids": [9, 8], "labels": [-100, -100]},
    ]
    data = load(write(records))
    assert [(ids.tolist(), ids[trained].tolist()) for ((ids, trained, _),) in data.train] == [
        ([9, 8, 7, 6], [7, 6]),
        ([9, 8, 7], [8]),
        ([9, 8, 7], [7]),
        ([9, 8], [8]),
    ]
    assert (1, 5) in [row[:2] for row in rows(data)]


def test_token_without_an_embedding_row_is_refused_by_name():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<verdict>"])
    path = write([*pairs(1), {"prompt": "Is 0 even?", "completion": "<verdict> yes"}])
    for data in (load(path, tokenizer), load(write(pairs(2), "other.jsonl"), tokenizer, dev_path=path)):
        data.require_vocabulary(VOCAB_SIZE + 1)
        with pytest.raises(UserError, match=rf'data.jsonl:2: the token "<verdict>" \(id {VOCAB_SIZE}\) has no row'):
            data.require_vocabulary(VOCAB_SIZE)
    with pytest.raises(UserError, match=r"data.jsonl:1: the token id 70000 has no row"):
        load(write([{"input_ids": [5, 70000]}])).require_vocabulary(VOCAB_SIZE)


def test_numeric_answer_keeps_its_spelling():
    train = load(write(['{"question": "Which Python?", "answer": 3.10}'])).train
    assert trained_text(train[0]) == "3.10<|im_end|>"


def test_list_of_messages_in_a_cell_is_a_list_but_in_a_json_string_is_text():
    prompt, completion = ([message] for message in chat("a", "b")["messages"])
    with open("sheet.csv", "w", newline="") as file:
        csv.writer(file).writerows([["prompt", "completion"], [json.dumps(prompt), repr(completion)]])
    assert texts(load("sheet.csv").train) == texts(load(write([chat("a", "b")])).train)
    quoting = load(write([{"prompt": "Write a chat.", "completion": json.dumps(completion)}])).train
    assert trained_text(quoting[0]) == f"{json.dumps(completion)}<|im_end|>"


def test_examples_that_are_also_in_dev_path_are_reported(caplog):
    data = load(write(pairs(5)), dev_path=write([*pairs(2, "dev"), pairs(5)[3] | {"id": 1}], "dev.jsonl"))
    assert "1 of the 3 examples in --dev_path are also in the training data" in caplog.text
    assert "dev.jsonl:3" in caplog.text and "also in the training data" in data.summary()


def test_each_validation_source_has_its_own_batches():
    paths = f"{write(pairs(3, 'sum'), 'math.jsonl')},{write(pairs(2, 'def'), 'code.jsonl')}"
    data, batching = load(write(pairs(4)), dev_path=paths), Batching(8, 1, 128, shuffle=False)
    train, dev = data.batches(batching)
    for batches in (dev, data.dev.batches(batching)):
        assert {name: texts(part.examples) for name, part in batches.parts.items()} == {
            "math": texts(load("math.jsonl").train),
            "code": texts(load("code.jsonl").train),
        }
        assert sum(part[1].tokens for part in batches.parts.values()) == batches[1].tokens
    assert (
        train.parts
        == dev.parts["math"].parts
        == load("data.jsonl", dev_path="math.jsonl").batches(batching)[1].parts
        == {}
    )


def numbers(examples, tokenizer):
    return [int(re.search(r"q(\d+)", tokenizer.decode(branches[0].ids))[1]) for branches in examples]


def test_two_tokenizers_hold_out_and_sample_the_same_records():
    path = write([{"prompt": f"q{at}", "completion": "zzzzzzzzzz" * (20 if at % 4 == 0 else 1)} for at in range(60)])
    wasteful, thrifty = tiny_tokenizer(), tiny_tokenizer()
    thrifty.add_tokens(["zzzzzzzzzz"])
    for choose in (
        lambda tokenizer: load(path, tokenizer, val_set_size=20).dev,
        lambda tokenizer: load(path, tokenizer, val_set_size=0.4).dev.sample(15, seed=1),
        lambda tokenizer: load(path, tokenizer).train.sample(20, seed=1),
    ):
        whole, fitting = (numbers(choose(tokenizer), tokenizer) for tokenizer in (thrifty, wasteful))
        assert fitting == [number for number in whole if number % 4] and len(fitting) < len(whole)


def test_data_version_1_gives_the_split_of_the_first_release():
    """The fingerprints are those that the first release computes."""
    path = write([*pairs(30), *[{"prompt": "a", "completion": "z" * 200}] * 10])
    old = load(path, val_set_size=8, data_version=1)
    assert (old.train.fingerprint, old.dev.fingerprint) == ("b7ff2dc38f811fe6", "e69751027b8c1fcd")
    assert load(path, val_set_size=8).train.fingerprint != old.train.fingerprint
    assert load(path, val_set_size=8, seq_len=256).train.fingerprint == "023055dd4415dee8"


def test_validation_is_never_empty_because_of_dropped_records():
    path = write([*pairs(2), *[{"prompt": "a", "completion": "z" * 200}] * 50])
    for seed in range(3):
        data = load(path, val_set_size=1, seed=seed)
        assert (len(data.train), len(data.dev), len(data.train.sample(1, seed))) == (1, 1, 1)


FORGETS = CHATML.replace("m.content", "(m.content if loop.last else m.content.split('</think>')[-1])")
WORDS = " ".join(f"w{at}" for at in range(3000))


@pytest.mark.parametrize("last_turn_only", [False, True])
def test_huge_records_are_dropped_and_cut_as_if_they_were_tokenized_whole(monkeypatch, last_turn_only):
    monkeypatch.setattr(shortening, "_SMALLEST_LIMIT", 128)
    path = write(
        [
            *pairs(1),
            {"text": WORDS},
            chat("a", WORDS),
            chat(WORDS, "b"),
            chat("a", "b", WORDS),
            chat("a", f"<think>{WORDS}</think>b", "c", "d"),
            chat("a", f"<think>{WORDS}</think>{WORDS}", "c", "d"),
            chat(*(WORDS[at : at + 40] for at in range(120))),
            chat("a", [{"type": "text", "text": "No. ", "train": False}, {"type": "text", "text": WORDS}]),
            pairs(1)[0] | {"notes": WORDS},
        ]
    )
    for overlong in ("drop", "cut"):
        options = {"overlong": overlong, "last_turn_only": last_turn_only}
        short, whole = (load(path, tiny_tokenizer(FORGETS), data_version=version, **options) for version in (2, 1))
        assert len(short.train) == len(whole.train)
        for got, wanted in zip(short.train, whole.train, strict=True):
            assert [(ids.tolist(), on.tolist()) for ids, on, _ in got] == [
                (ids.tolist(), on.tolist()) for ids, on, _ in wanted
            ]
    assert short.train.stores[0].branch_lengths.max() < 2000 < whole.train.stores[0].branch_lengths.max()
    np.testing.assert_allclose(short.uncut_lengths[1:4], whole.uncut_lengths[1:4], rtol=0.2)


def test_only_the_start_of_a_20_mb_record_is_tokenized():
    data = load(write([*pairs(1), chat("a", "word " * 4_000_000)]))
    assert len(data.train) == 1 and data.train.stores[0].branch_lengths.max() < 100_000
    assert data.uncut_lengths.max() == pytest.approx(16_000_000, rel=0.01)  # " word" is four tokens here.


def test_cache_is_keyed_by_the_code_and_the_ignored_keys(monkeypatch, tmp_path):
    path = write(pairs(2))
    load(path), load(path), load(path, ignore_keys=["id"])
    monkeypatch.setattr(cache, "_library_digest", lambda: "after an edit")
    load(path)
    assert len(list(tmp_path.glob("cache/chats/*/report.json"))) == 3

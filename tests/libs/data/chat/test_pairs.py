import csv
import json
import logging

import pytest

from libs.data import Batching, ChatData, ChatOptions, GroupBatches
from libs.errors import UserError
from tests.recipes.sft_llama_fsdp.cases import write_records
from tests.tiny_tokenizer import tiny_tokenizer


def turn(role, content):
    return {"role": role, "content": content}


ASK, YES, NO = turn("user", "the cat"), turn("assistant", "is going"), turn("assistant", "to sea")
SAME_PAIR = {
    "strings": {"prompt": "the cat", "chosen": "is going", "rejected": "to sea"},
    "messages": {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
    "mixed": {"Prompt": [ASK], "Chosen": "is going", "Rejected": NO},
    "implicit": {"chosen": [ASK, YES], "rejected": [ASK, NO]},
    "ultrafeedback": {"prompt": "the cat", "chosen": [ASK, YES], "rejected": [ASK, NO], "messages": [ASK, YES]},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "the cat"}],
        "chosen": {"from": "gpt", "value": "is going"},
        "rejected": {"from": "gpt", "value": "to sea"},
    },
    "alpaca": {"instruction": "the cat", "input": "", "output": "of", "chosen": "is going", "rejected": "to sea"},
    "orca": {"system": "", "question": "the cat", "chosen": "is going", "rejected": "to sea"},
}


def load(tmp_path, records, tokenizer=None, **options):
    path = records if not isinstance(records, list) else write_records(tmp_path / "pairs.jsonl", records)
    return ChatData(ChatOptions(str(path), **{"kind": "pairs"} | options), tokenizer or tiny_tokenizer())


def shown(data, index=0):
    """For each side, (the untrained text, the trained text) of each of its branches."""
    group, decode = data.train.pair(index), data.template.tokenizer.decode
    texts = [(decode(ids[~trained].tolist()), decode(ids[trained].tolist())) for ids, trained, _ in group.branches]
    count = sum(group.values["chosen"])
    return texts[:count], texts[count:]


@pytest.mark.parametrize("form", SAME_PAIR)
def test_every_common_form_gives_the_same_pair_without_a_warning(tmp_path, form, caplog):
    logging.getLogger("libs").propagate = True
    prompt = tiny_tokenizer().apply_chat_template([ASK], add_generation_prompt=True, tokenize=False)
    assert shown(load(tmp_path, [SAME_PAIR[form]])) == (
        [(prompt, "is going<|im_end|>")],
        [(prompt, "to sea<|im_end|>")],
    )
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_table_with_json_cells_and_own_column_names_gives_that_pair_too(tmp_path):
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["ask", "good", "bad"], [json.dumps([ASK]), "is going", json.dumps([NO])]])
    data = load(tmp_path, tmp_path / "pairs.csv", columns={"prompt": "ask", "chosen": "good", "rejected": "bad"})
    assert shown(data) == shown(load(tmp_path, [SAME_PAIR["strings"]]))


def test_the_system_prompt_and_tools_are_on_both_sides_and_earlier_answers_are_not_trained(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "swim", "arguments": {"far": 1}}]}
    tools = [{"name": "swim", "description": "goes far", "parameters": {"type": "object", "properties": {}}}]
    record = {"system": "be brief", "tools": tools, "chosen": [ASK, YES, ASK, call], "rejected": [ASK, YES, ASK, NO]}
    ((prompt, chosen),), ((same, rejected),) = shown(load(tmp_path, [record], chat_template="chatml"))
    assert prompt == same and all(text in prompt for text in ("be brief", "goes far", "is going"))
    assert '"far": 1' in chosen and rejected == "to sea<|im_end|>"


def test_an_answer_of_several_turns_may_be_several_branches(tmp_path):
    template = tmp_path / "forgets.jinja"  # It shortens earlier answers, so each turn needs a sequence of its own.
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ 'of ' if loop.last and m.role == 'assistant' }}{{ m.content }}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    data = load(tmp_path, [{"prompt": [ASK], "chosen": [YES, ASK, YES], "rejected": [NO]}], chat_template=str(template))
    assert [[trained for _, trained in side] for side in shown(data)] == [
        ["of is going<|im_end|>"] * 2,
        ["of to sea<|im_end|>"],
    ]
    (micro_batch,) = GroupBatches(data.train, Batching(1, 1, 2048))[1].micro_batches
    assert micro_batch["pairs"].tolist() == [0] and micro_batch["answer_ids"].tolist() == [0, 0, 1]


def test_plain_texts_get_no_template_and_an_end_token(tmp_path):
    expected = ([("the cat ", "is going<|im_end|>")], [("the cat ", "going<|im_end|>")])
    implicit = shown(load(tmp_path, [{"chosen": "the cat is going", "rejected": "the cat going"}]))
    explicit = shown(
        load(tmp_path, [{"prompt": "the cat", "chosen": " is going", "rejected": " going"}], plain_text=True)
    )
    for found in (implicit, explicit):
        assert [["".join(side[0])] for side in found] == [["".join(side[0])] for side in expected]
        assert found[0][0][0] == found[1][0][0] and found[0][0][0].strip() == "the cat"


def test_pairs_with_one_prompt_compute_it_once(tmp_path):
    records = [{"prompt": "z" * 100, "chosen": a, "rejected": b} for a, b in ("ab", "cd", "ef")]
    batch = GroupBatches(load(tmp_path, records).train, Batching(3, 1, 2048))[1]
    assert (batch.examples, batch.tokens) == (3, 12)
    assert batch.computed_tokens == batch.input_tokens / 6 - 2 + 12


def test_both_answers_are_cut_alike_and_pairs_that_then_do_not_differ_are_counted(tmp_path):
    answers = [("a" * 90, "b" * 90), ("a" * 90 + "b", "a" * 90 + "c"), ("a", "a"), ("a", "b" * 90)]
    records = [{"prompt": "z", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    data = load(tmp_path, records, seq_len=80, overlong="cut")
    assert len(data.train) == 2 and [len(branch.ids) for branch in data.train[0]] == [80, 80]
    rows = [" ".join(line.split()) for line in data.summary().splitlines()]
    assert "1 3 have the same chosen and rejected answer, and were left out (24 of its 364 tokens, or 6.6%)" in rows
    assert "1 2 dropped: chosen and rejected do not differ within --seq_len 80" in rows


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "completion": "b"}, 'pairs.jsonl:1: it has no "chosen" answer'),
        ({"chosen": "a", "rejected": "b", "ask": "c"}, "--columns prompt=KEY"),
        ({"chosen": [YES], "rejected": [NO]}, "no prompt for its answers"),
        ({"chosen": [ASK, YES], "rejected": [turn("user", "of"), NO]}, "do not start with the same question"),
        ({"prompt": "a", "chosen": "b", "rejected": ["c", "d"]}, '"rejected" is a list of 2 alternative'),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "images": ["x.png"]}, "text only"),
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, "same chosen and rejected"),
    ],
)
def test_a_bad_pair_is_refused_with_its_cause(tmp_path, record, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, [record])


@pytest.mark.parametrize("form", ["strings", "implicit", "sharegpt", "orca"])
def test_fine_tuning_refuses_pairs_and_points_to_dpo(tmp_path, form):
    with pytest.raises(UserError, match=r"preference pair.*ladle run dpo"):
        load(tmp_path, [SAME_PAIR[form]], kind="answers")

import json
from collections import Counter

import pytest
from rich.console import Console

from libs.data.chat.dataset import ChatData, ChatOptions
from libs.errors import UserError
from tests.launch import load_recipe
from tests.tiny_tokenizer import tiny_tokenizer

relations = load_recipe("sft_llama_fsdp", "relations")

BY_WORD = {
    "token": ["the", "old", "crane", "lifts", "its", "{head}"],
    "h": {"name": "old crane", "pos": [1, 3]},
    "t": {"name": "{head}", "pos": [5, 6]},
    "relation": "part",
}
BY_CHARACTER = {
    "Text": "the old crane lifts its {head}",
    "H": {"Name": "old crane", "Pos": [4, 13]},
    "T": {"pos": [24.0, "30"]},
    "Relation": "part ",
}


def write(folder, records):
    (folder / "train.txt").write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(folder / "train.txt")


def load(path, **options):
    return ChatData(ChatOptions(path, **options), tiny_tokenizer(), relations.RelationTask.of(path))


def test_both_span_styles_give_the_same_prompt_with_the_relations_first(tmp_path):
    task = relations.RelationTask.of(write(tmp_path, [BY_WORD, BY_CHARACTER, BY_WORD | {"relation": "NA"}]))
    assert task.labels == ("NA", "part")
    assert task(BY_WORD) == task(BY_CHARACTER)
    ending = ":\nNA\npart\n\nSentence: the [old crane] lifts its [{head}]\ne1: old crane\ne2: {head}"
    assert task(BY_WORD)["prompt"].endswith(ending) and task(BY_WORD)["completion"] == "part"


def test_other_data_is_no_relation_task_and_passes_through_one(tmp_path):
    record = {"prompt": "a", "completion": "b"}
    assert relations.RelationTask.of(write(tmp_path, [record])) is relations.RelationTask.of(None) is None
    assert len(load(write(tmp_path, [record, BY_WORD])).train) == 2


def test_users_prompt_is_used_saved_and_checked(tmp_path):
    path, prompt = write(tmp_path, [BY_WORD]), tmp_path / "mine.txt"
    prompt.write_text("{sentence} | {tail}?\n")
    task = relations.RelationTask.of(path, str(prompt))
    data = ChatData(ChatOptions(path), tiny_tokenizer(), task)
    assert "user\nthe old crane lifts its {head} | {head}?<" in tiny_tokenizer().decode(data.train[0][0].ids)
    assert data.train.fingerprint != load(path).train.fingerprint
    assert data.encode(BY_WORD)[0].ids.tolist() == data.train[0][0].ids.tolist()
    task.save(tmp_path)
    assert relations.RelationTask.load(tmp_path) == task
    for text, cause in [("{sentense}", "sentense} is not one of"), ("{head}", "never shows the sentence")]:
        prompt.write_text(text)
        with pytest.raises(UserError, match=cause):
            relations.RelationTask.of(path, str(prompt))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"h": {"name": "x", "pos": [4, 13]}}, "no span of its 6 words"),
        ({"t": None}, '"t" must be'),
        ({"relation": None}, '"relation" must be'),
        ({"token": "a b"}, "a list of words"),
    ],
)
def test_bad_relation_record_is_refused_with_its_line(tmp_path, change, cause):
    with pytest.raises(UserError, match=f"train.txt:2: .*{cause}"):
        load(write(tmp_path, [BY_WORD, BY_WORD | change]))


def test_cap_limits_each_relation_in_training_only(tmp_path):
    path = write(tmp_path, [BY_WORD | {"relation": name} for name in ["NA"] * 30 + ["a"] * 20 + ["b"] * 2])
    tokenizer, data = tiny_tokenizer(), load(path, max_per_label=5, dev_path=path)
    answers = Counter(tokenizer.decode(data.train.prompt(at)[1][:-1]) for at in range(len(data.train)))
    assert answers == {"NA": 5, "a": 5, "b": 2} and len(data.dev) == 52


@pytest.mark.parametrize("none", ["NA", "Other"])
def test_micro_f1_leaves_out_the_negative_class(none):
    gold = ["a", "a", "a", "[b]", "[b]", none, none, none]
    scores = relations.score(gold, ["a", "a", none, "a", none, "[b]", none, none])
    assert (scores["precision"], scores["recall"]) == (2 / 4, 2 / 5)
    assert scores["micro_f1"] == pytest.approx(2 * 0.5 * 0.4 / (0.5 + 0.4))
    assert scores["per_relation"] == {
        "a": {"precision": 2 / 3, "recall": 2 / 3, "f1": 2 / 3, "support": 3},
        "[b]": {"precision": 0, "recall": 0, "f1": 0, "support": 2},
    }
    with (console := Console()).capture() as output:
        console.print(relations.score_table(scores))
    assert "[b]" in output.get() and "0.444" in output.get()
    assert relations.score([none], [none])["micro_f1"] == 0

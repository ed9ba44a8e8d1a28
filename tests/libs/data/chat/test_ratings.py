import pytest

from libs.errors import UserError
from tests.libs.data.chat.test_pairs import ASK, NO, YES, load
from tests.tiny_tokenizer import CHATML, tiny_tokenizer

ONE = {"prompt": "the cat", "completion": "is going"}


def decoded(data, index=0):
    decode = data.template.tokenizer.decode
    return [(decode(ids.tolist()), decode(ids[trained].tolist())) for ids, trained, _ in data.train[index]]


@pytest.mark.parametrize("kind", ["labels", "ratings"])
def test_thumbs_are_read_in_their_usual_spellings(tmp_path, kind):
    good, bad = [True, 1, "True", "up", "👍", "good"], [False, 0, "false", -1, "👎", "thumbs_down"]
    records = [ONE | {"label": label} for label in good + bad] + [{"messages": [ASK, YES], "KTO_tag": False}]
    data = load(tmp_path, records, kind=kind)
    assert [data.train.pair(at).values["chosen"] for at in range(13)] == [[True]] * 6 + [[False]] * 7
    assert len({str(decoded(data, at)) for at in range(13)}) == 1 and data.forms == {"label"}
    assert "6           1  are labelled good" in data.summary()


def test_the_verdict_is_part_of_the_fingerprint_and_columns_choose_it(tmp_path):
    def loaded(stars, **options):
        return load(tmp_path, [ONE | {"label": False, "meta": {"stars": stars}}], kind="ratings", **options)

    first, second = (loaded(stars, columns={"score": "meta.stars"}) for stars in ("4.5", -2))
    assert [data.train.pair(0).values["target"] for data in (first, second)] == [[4.5], [-2]]
    assert first.train.fingerprint != second.train.fingerprint and loaded(1).forms == {"label"}


def test_a_label_is_about_the_answer_to_the_last_question(tmp_path):
    data = load(tmp_path, [{"messages": [ASK, NO, ASK, YES], "label": True}], kind="labels")
    assert decoded(data)[0][1] == "is going<|im_end|>"
    plain = load(tmp_path, [{"prompt": "the cat", "completion": " is", "label": 0}], kind="labels", plain_text=True)
    assert decoded(plain) == [("the cat is<|im_end|>", " is<|im_end|>")]


@pytest.mark.parametrize("end", ["<|im_end|>\\n", "<|im_end|>"])
def test_a_reward_models_ids_end_at_the_token_that_transformers_scores(tmp_path, end):
    tokenizer = tiny_tokenizer(CHATML.replace("<|im_end|>\\n", end))
    data = load(tmp_path, [{"chosen": [ASK, YES], "rejected": [ASK, NO], "margin": 2}], tokenizer, kind="ratings")
    wanted = [tokenizer.apply_chat_template([ASK, answer], tokenize=False) for answer in (YES, NO)]
    assert [text for text, _ in decoded(data)] == [text.removesuffix(tokenizer.pad_token) for text in wanted]
    assert data.train.pair(0).values["target"] == [2, 2]
    assert decoded(load(tmp_path, [{"text": "the cat", "score": 1}], kind="ratings"))[0][0] == "the cat"


@pytest.mark.parametrize(
    ("kind", "verdict", "message"),
    [
        ("labels", {"score": 3}, 'no "label", and no "rejected" answer'),
        ("labels", {"label": None}, "--columns label=KEY"),
        ("ratings", {"label": 3}, "not 3. To train on numbers, pass --columns score=KEY"),
        ("ratings", {"label": [1]}, "its label must be"),
        ("ratings", {"score": "high"}, "its score must be a number"),
        ("ratings", {"score": float("inf")}, "its score must be a number"),
        ("ratings", {"score": 10**400}, "its score must be a number"),
        ("pairs", {"label": True}, "--loss kto"),
    ],
)
def test_a_missing_or_unreadable_verdict_is_refused_with_its_line(tmp_path, kind, verdict, message):
    with pytest.raises(UserError, match=f"pairs.jsonl:1: .*{message}"):
        load(tmp_path, [ONE | verdict], kind=kind)

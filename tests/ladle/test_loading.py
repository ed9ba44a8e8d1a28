"""`ladle.load`, on a model that needs no training run."""

import numpy as np
import pytest

import ladle
from libs.parallel import Mesh
from tests.launch import on_ranks
from tests.tiny_models import save_tiny_model

PROMPTS = ["the cat", "3 + 1?", "Name a fruit.", "some other text"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), initializer_range=0.3)


def answers(folder, prompts):
    return ladle.load(folder, device="cpu", dtype="float32").generate(prompts, max_new_tokens=6)


def answer_own_half(folder):
    rank = Mesh.from_env("cpu").rank
    return answers(folder, PROMPTS[2 * rank : 2 * rank + 2])


def test_each_rank_of_a_run_gets_the_answers_to_its_own_prompts(folder):
    """A reward function that loads a judge is called with other completions on each rank."""
    expected = answers(folder, PROMPTS)
    assert len(set(expected)) == len(PROMPTS)
    assert on_ranks(2, answer_own_half, folder) == [expected[:2], expected[2:]]


def test_an_iterator_of_prompts_is_answered_and_a_lone_message_is_refused(folder):
    assert answers(folder, iter(PROMPTS)) == answers(folder, PROMPTS)
    with pytest.raises(ladle.UserError, match="list of prompts"):
        answers(folder, {"role": "user", "content": "Hi"})


def test_messages_are_read_as_training_reads_them(folder):
    parts = [{"role": "user", "content": [{"type": "text", "text": "the cat"}]}]
    model = ladle.load(folder)
    assert model._encode(parts) == model._encode([{"from": "human", "value": "the cat"}]) == model._encode("the cat")
    for messages in ([{"role": "robo", "content": "Hi"}], [{"role": "user"}], ["Hi"]):
        with pytest.raises(ladle.UserError, match="cannot be rendered"):
            model.generate([messages])
    with pytest.raises(ladle.UserError, match="has no messages"):
        model.generate([[]])


def test_a_table_a_missing_prompt_and_an_option_of_the_wrong_type_are_refused(folder):
    pandas, model = pytest.importorskip("pandas"), ladle.load(folder)
    table = pandas.DataFrame({"prompt": ["Hi", None]})
    for prompts, message in ((table, "one column"), (table["prompt"], r"prompts\[1\] is")):
        with pytest.raises(ladle.UserError, match=message):
            model.generate(prompts)
    for name, value in {"max_new_tokens": 2.5, "top_k": None, "seed": 1.5, "temperature": "1"}.items():
        with pytest.raises(ladle.UserError, match=f"^{name} is"):
            model.generate(["Hi"], **{name: value})
    assert len(model.generate(table["prompt"][:1], np.int64(2), temperature=np.float32(0.5), top_p=1)) == 1

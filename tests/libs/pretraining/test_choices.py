import json

import numpy as np
import pytest
import torch

from libs.data.tokens.tokenizer import ByteTokenizer
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import Pretrained
from libs.parallel import Mesh
from libs.pretraining import Attend, Choices
from libs.pretraining.questions import read_questions
from libs.pretraining.stored import Exported
from tests.libs.pretraining.cases import reference_scores, write_arc
from tests.simulated_gpu import on_simulated_gpu
from tests.tiny_models import load_reference, save_tiny_model

HELLASWAG = {"activity_label": "Food", "ctx_a": "[header] Boil rice [title] Rinse it.", "ctx_b": "THEN you"}
HELLASWAG |= {"endings": [" boil it. [step] Wait.", "sing."], "label": "0"}
ARC = {"question": "Which?", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"}
MMLU = {"question": " 1 + 1? ", "subject": "easy_maths", "choices": ["1", "2"], "answer": 1.0}
MMLU_PROMPT = "1 + 1?\nA. 1\nB. 2\nAnswer:"


def read(tmp_path, *records):
    (tmp_path / "set.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return [question[:3] for question in read_questions(str(tmp_path / "set.jsonl"))["set"]]


def test_each_layout_gives_the_harnesss_prompt(tmp_path):
    about = "The following are multiple choice questions (with answers) about easy maths.\n\n"
    assert read(tmp_path, HELLASWAG, ARC, MMLU, MMLU | {"subject": None, "answer": "A"}) == [
        ("Food: Boil rice. Rinse it. Then you", ["boil it. Wait.", "sing."], 0),
        ("Question: Which?\nAnswer:", ["x", "y"], 1),
        (about + MMLU_PROMPT, ["A", "B"], 1),
        (MMLU_PROMPT, ["A", "B"], 0),
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "has no 'choices'. Use HellaSwag's keys"),
        (HELLASWAG | {"label": ""}, "Use a split with answers"),
        (HELLASWAG | {"endings": ["a", None]}, "list of two or more texts"),
        (ARC | {"answerKey": "B"}, 'answerKey "B" is not one of 1, 2'),
        (ARC | {"choices": {"text": ["x", "y"], "label": "AB"}}, "one label for each"),
        (MMLU | {"answer": True}, "is not one of 0, 1"),
        (MMLU | {"question": 3}, "question should be text"),
    ],
)
def test_a_bad_question_is_refused_with_its_line(tmp_path, record, message):
    with pytest.raises(UserError, match=f"set.jsonl:2: .*{message}"):
        read(tmp_path, ARC, record)


def test_a_choice_that_is_longer_than_the_context_is_refused(tmp_path):
    read(tmp_path, HELLASWAG)
    with pytest.raises(UserError, match=r"set.jsonl:1: a choice has 15 tokens"):
        Choices(str(tmp_path / "set.jsonl")).prepare(ByteTokenizer(), 14, Mesh(torch.device("cpu")))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seq_len", [24, 64])
def test_scores_equal_each_choice_alone_and_a_question_is_computed_once(tmp_path, seq_len, device):
    records, device = write_arc(tmp_path / "arc.jsonl"), torch.device(device)
    save_tiny_model(tmp_path / "model", vocab_size=257)
    expected, accuracy, accuracy_norm = reference_scores(load_reference(tmp_path / "model"), records, seq_len)
    model = Exported(Pretrained(tmp_path / "model"), Kernels("auto", device), torch.float32, seq_len)
    choices, tokens = Choices(str(tmp_path / "arc.jsonl")), []
    choices.prepare(ByteTokenizer(), seq_len, Mesh(device), row_tokens=300)

    def predict(batch, function):
        tokens.extend(micro["input_ids"].numel() for micro in batch.micro_batches)
        return [function(model, micro) for micro in batch.to(device).micro_batches]

    np.testing.assert_allclose(found := choices.log_probs(predict), expected, rtol=1e-5)
    once = [f"Question: {r['question']}\nAnswer:{' '.join(['', *r['choices']['text']])}".encode() for r in records]
    assert seq_len < 64 or sum(tokens) < sum(map(len, once))
    assert choices.accuracies(found) == {"accuracy/arc": accuracy, "accuracy_norm/arc": accuracy_norm}


@pytest.mark.slow
def test_scores_equal_lm_evaluation_harnesss_in_all_three_layouts(tmp_path):
    pytest.importorskip("lm_eval")
    from benchmarks.choices import choices
    from benchmarks.harness import Bench

    choices(Bench(torch.device("cpu"), True, tmp_path / "results"))  # It asserts that the accuracies are equal.
    lines = (tmp_path / "results").read_text().splitlines()
    assert [json.loads(line)["largest_gap"] < 1e-5 for line in lines] == [True] * 3


def test_an_exported_model_computes_no_token_for_mmlus_letters(tmp_path):
    ((prompt, _, _),) = read(tmp_path, MMLU | {"choices": list("1234")})
    save_tiny_model(tmp_path / "model", vocab_size=257)
    model = Exported(Pretrained(tmp_path / "model"), Kernels("torch"), torch.float32, 128)
    choices, sizes = Choices(str(tmp_path / "set.jsonl")), []
    model.model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    choices.prepare(ByteTokenizer(), 128, Mesh(torch.device("cpu")))
    found = choices.log_probs(lambda batch, f: [f(model, micro) for micro in batch.micro_batches])
    assert sizes == [len(f"{prompt} ")] and len(set(found)) == 4


def test_scoring_and_a_sliding_window_run_on_the_simulated_gpu(tmp_path):
    records = write_arc(tmp_path / "arc.jsonl")
    save_tiny_model(tmp_path / "model", vocab_size=257)
    assert on_simulated_gpu(count_scores, tmp_path) == sum(len(record["choices"]["text"]) for record in records)


def count_scores(folder):
    mesh, choices = Mesh.from_env("cuda"), Choices(str(folder / "arc.jsonl"))
    kernels, q = Kernels("auto", mesh.device), torch.zeros(2, 300, 4, 32, dtype=torch.bfloat16, device=mesh.device)
    assert Attend(kernels)(None, q, q, q, window=8).shape == q.shape
    model = Exported(Pretrained(folder / "model"), kernels, torch.bfloat16, 64)
    choices.prepare(ByteTokenizer(), 64, mesh)
    with torch.no_grad():
        return len(choices.log_probs(lambda batch, f: [f(model, x) for x in batch.to(mesh.device).micro_batches]))

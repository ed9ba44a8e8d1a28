"""From `ladle generate`'s answers back to training data: --keep_best, the ordinary output, and --system."""

import json

import pytest

import ladle
from libs.data import ChatData, ChatOptions
from libs.data.chat.template import read_template
from libs.errors import UserError
from libs.finetuning.answering.command import GenerateFlags, run_generate
from libs.generation import Completion
from libs.training.flags.parsing import parse_flags
from tests.recipes.sft_llama_fsdp.cases import COMMON, call, command_line, write_records
from tests.tiny_models import save_tiny_model
from tests.tiny_tokenizer import tiny_tokenizer

TEMPLATE = "{{ mood }} {{ tone }}\n" + read_template("chatml").partition("\n")[2]
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
# By sample: the longest is the best, unless it is cut off.
ANSWERS = ["no<|im_end|>", "the longest answer of all, by far, " * 3, f"<think>\nHm.\n</think>\n\n{CALL}<|im_end|>"]
USER, REPLY = {"role": "user", "content": "Add."}, {"role": "assistant", "content": "What?"}
RECORDS = [
    {"prompt": "Hi."},
    {"messages": [{"role": "system", "content": "Own."}, USER, REPLY, USER, REPLY], "tools": [{"name": "add"}]},
    {"prompt": [USER], "chat_template_kwargs": {"tone": "dry"}},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), tokenizer=tiny_tokenizer(TEMPLATE))


@pytest.fixture
def generate(model, tmp_path, monkeypatch):
    """Runs the command on a model that gives `answers`. Returns the ids that it saw and wrote, by prompt and sample."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.py").write_text("def length(completion_ids):\n    return [len(ids) for ids in completion_ids]")

    def run(answers, records=RECORDS, **flags):
        seen = {}

        def complete(_, prompts, *__, **___):
            for at, prompt in enumerate(prompts):
                for sample, text in enumerate(answers):
                    seen[at, sample] = prompt, (ids := tiny_tokenizer().encode(text))
                    yield Completion(at, sample, ids, text.endswith("<|im_end|>"), 0.0)

        monkeypatch.setattr("libs.generation.answers.complete", complete)
        given = {"checkpoint": model, "data_path": write_records(tmp_path / "prompts.jsonl", records)}
        run_generate(parse_flags(GenerateFlags, command_line(given | {"num_samples": len(answers)} | flags)))
        return seen

    return run


def trained(path, **options):
    """Each example's ids before its trained ones, and those."""
    examples = ChatData(ChatOptions(str(path), **options), tiny_tokenizer(TEMPLATE)).train
    return [(ids[~mask].tolist(), ids[mask].tolist()) for ((ids, mask, _),) in examples]


CONTEXT = {"system": "Be kind.", "chat_template_kwargs": "mood=calm,tone=warm"}
BEST = {"reward": "r.py:length", "keep_best": "best.jsonl"}


def test_the_best_finished_answer_is_trained_on_the_ids_that_the_model_saw_and_wrote(generate):
    seen = generate(ANSWERS, **CONTEXT, **BEST)
    assert trained("best.jsonl") == [seen[at, 2] for at in range(3)]
    prompts = [tiny_tokenizer().decode(seen[at, 0][0]) for at in range(3)]
    assert [prompt.split("<")[0] for prompt in prompts] == ["calm warm", "calm warm", "calm dry"]
    assert [("Be kind." in prompt, "Own." in prompt) for prompt in prompts] == [(1, 0), (0, 1), (1, 0)]


@pytest.mark.parametrize("columns", [{}, {"completion": "completions"}])
@pytest.mark.parametrize("answer", [ANSWERS[0], ANSWERS[2]])
def test_the_ordinary_output_trains_with_its_whole_context(generate, columns, answer):
    seen = generate([answer], **CONTEXT, output_path="out.jsonl")
    assert trained("out.jsonl", columns=columns) == [seen[at, 0] for at in range(3)]


def test_the_start_of_an_answer_and_a_plain_text_are_continued_in_training_too(generate):
    seen = generate([" is<|im_end|>"], [{"prompt": [USER, REPLY], "answer": "x"}], output_path="started.jsonl")
    assert trained("started.jsonl") == [seen[0, 0]]
    ((prompt, answer),) = generate([" is<|im_end|>"], RECORDS[:1], plain_text=True, output_path="plain.jsonl").values()
    assert [first + rest for first, rest in trained("plain.jsonl")] == [prompt + answer]


def test_an_answer_that_was_cut_off_is_never_trained(generate, tmp_path, caplog):
    generate(ANSWERS[1:2], output_path="cut.jsonl")
    with pytest.raises(UserError, match="were cut off at --max_new_tokens, and were left out"):
        trained("cut.jsonl")
    with pytest.raises(UserError, match="nothing to write"):
        generate(ANSWERS[1:2] * 2, **BEST)
    assert not (tmp_path / "best.jsonl").exists()
    old = [{"record": "a", "prompt": "Hi.", "completions": ["the"], "stopped": [s], "new_tokens": [1]} for s in (0, 1)]
    assert len(trained(write_records(tmp_path / "old.jsonl", old), columns={"completion": "completions"})) == 1
    assert "kept only the prompt's last message" in caplog.text


def test_several_answers_in_a_row_are_refused_with_the_way_to_choose(generate):
    generate(ANSWERS, output_path="out.jsonl")
    with pytest.raises(UserError, match=r"out.jsonl:1: .* with 3 answers.*--keep_best"):
        trained("out.jsonl")


def test_the_same_command_runs_again_and_no_other_file_is_overwritten(generate, tmp_path, caplog, capsys):
    generate(ANSWERS[:2], **BEST)
    assert "3 of them have the lowest reward" in caplog.text
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["kept"] == 3
    assert not generate(ANSWERS[:2], **BEST)
    with pytest.raises(UserError, match="below --min_reward"):
        generate(ANSWERS[:2], **BEST, min_reward=50)
    (tmp_path / "best.jsonl").write_text("mine")
    for output_path in (None, "new.jsonl"):
        with pytest.raises(UserError, match=r"best\.jsonl already exists"):
            generate(ANSWERS[:2], **BEST, output_path=output_path)
    assert (tmp_path / "best.jsonl").read_text() == "mine" and not (tmp_path / "new.jsonl").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"keep_best": "best.jsonl"}, "add --reward"),
        (BEST | {"output_path": "./best.jsonl"}, "two files"),
        (BEST | {"keep_best": "s3://bucket/best.jsonl", "output_path": "out.jsonl"}, "is a URL"),
        ({"min_reward": 1, "output_path": "out.jsonl"}, "add --keep_best"),
    ],
)
def test_flags_that_could_keep_nothing_are_refused(generate, flags, message):
    with pytest.raises(UserError, match=message):
        generate(ANSWERS, **flags)


def test_a_run_trains_with_its_system_prompt_and_then_generates_with_it(generate, model, tmp_path, caplog):
    records = [{"prompt": "Hi.", "completion": "the"}, {"text": "the cat"}]
    given = write_records(tmp_path / "given.jsonl", [records[0] | {"system": "Be kind."}, records[1]])
    data = write_records(tmp_path / "data.jsonl", records)
    assert trained(data, system="Be kind.") == trained(given) != trained(data)
    assert "--system does not apply" in caplog.text
    call("train", **COMMON, base_model=model, data_path=data, system="Be kind.", output_dir=tmp_path / "run")
    seen = generate(ANSWERS[:1], RECORDS[:1], checkpoint=tmp_path / "run", output_path="out.jsonl")
    assert seen[0, 0][0] == trained(given)[0][0] == ladle.load(tmp_path / "run")._encode("Hi.")

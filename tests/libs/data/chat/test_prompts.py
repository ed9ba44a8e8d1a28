import pytest

from libs.data import ChatData, ChatOptions
from libs.errors import UserError
from tests.recipes.sft_llama_fsdp.cases import write_records
from tests.tiny_tokenizer import tiny_tokenizer

ASK, ANSWER = {"role": "user", "content": "the cat"}, {"role": "assistant", "content": "3.10"}


def load(tmp_path, records, **options):
    path = write_records(tmp_path / "prompts.jsonl", records)
    return ChatData(ChatOptions(str(path), **{"kind": "prompts"} | options), tiny_tokenizer())


def first(tmp_path, record, **options):
    data = load(tmp_path, [record], **options)
    return data.prompts(data.train)[0]


@pytest.mark.parametrize(
    ("record", "text", "reference"),
    [
        ({"prompt": "the cat"}, "the cat", None),
        ({"prompt": [ASK], "Tests": ["a", "b"]}, None, None),
        ({"prompt": [ASK], "answer": ["a", "b"]}, None, None),
        ({"prompt": [ASK], "solution": "3.10"}, None, "3.10"),
        ({"question": "the cat", "answer": "3.10"}, "the cat", "3.10"),
        ({"instruction": "the cat", "output": "3.10"}, "the cat", "3.10"),
        ({"messages": [ASK]}, None, None),
        ({"messages": [ASK, ANSWER], "label": False}, None, "3.10"),
        ({"traj": [ASK, ANSWER]}, None, "3.10"),
        ({"conversations": [{"from": "human", "value": "the cat"}, {"from": "gpt", "value": "3.10"}]}, None, "3.10"),
    ],
)
def test_a_prompt_has_the_ids_that_a_server_would_build_and_keeps_its_record(tmp_path, record, text, reference):
    prompt = first(tmp_path, record)
    assert prompt.ids == tiny_tokenizer().apply_chat_template([ASK], add_generation_prompt=True, return_dict=False)
    assert (prompt.messages, prompt.text, prompt.reference, prompt.record) == ([ASK], text, reference, record)
    assert prompt.where.endswith("prompts.jsonl:1")


def test_a_conversation_that_ends_with_a_question_is_a_prompt_as_a_whole(tmp_path):
    prompt = first(tmp_path, {"messages": [ASK, ANSWER, ASK]})
    assert (prompt.messages, prompt.reference) == ([ASK, ANSWER, ASK], None)


def test_a_reference_call_is_given_as_an_object_and_as_the_template_writes_it(tmp_path):
    call = {"name": "swim", "arguments": {"far": 1}}
    prompt = first(tmp_path, {"messages": [ASK, {"role": "assistant", "tool_calls": [call]}]}, chat_template="chatml")
    assert prompt.reference_calls == [call] and '"far": 1' in prompt.reference


def test_plain_text_has_no_template(tmp_path):
    assert tiny_tokenizer().decode(first(tmp_path, {"prompt": "the cat"}, plain_text=True).ids) == "the cat"


def test_training_examples_can_keep_their_prompts_without_changing_the_fingerprint(tmp_path):
    records = [{"messages": [ASK | {"content": "z" * size}, ANSWER, ASK]} for size in range(1, 9)]
    data = load(tmp_path, records, kind="answers", keep_prompts=True, val_set_size=3)
    assert [prompt.ids for prompt in data.prompts(data.dev)] == [data.dev.prompt(index)[0] for index in range(3)]
    assert data.train.fingerprint == load(tmp_path, records, kind="answers", val_set_size=3).train.fingerprint


def test_the_fingerprint_covers_what_a_reward_reads(tmp_path):
    assert len({load(tmp_path, [{"prompt": "a", "level": level}]).train.fingerprint for level in (1, 2)}) == 2


def test_a_prompt_must_leave_room_for_the_answer(tmp_path):
    data = load(tmp_path, [{"prompt": "z"}, {"prompt": "z" * 60}], seq_len=160, max_new_tokens=100)
    assert len(data.train) == 1 and "longer than --seq_len 160 less --max_new_tokens 100" in data.summary()


@pytest.mark.parametrize("record", [{"text": "a"}, {"ask": "a"}, {"messages": [ANSWER]}, {"prompt": " "}])
def test_a_record_without_a_prompt_is_refused_with_its_line(tmp_path, record):
    with pytest.raises(UserError, match=r"prompts.jsonl:2: .*(no prompt|is empty)"):
        load(tmp_path, [{"prompt": "a"}, record])


@pytest.mark.parametrize("system", [None, "be brief"])
@pytest.mark.parametrize("record", [{"messages": []}, {"prompt": []}, {"prompt": [], "answer": "3.10"}])
def test_a_prompt_without_messages_is_refused_with_its_line(tmp_path, record, system):
    with pytest.raises(UserError, match=r"prompts\.jsonl:1: "):
        load(tmp_path, [record], system=system)

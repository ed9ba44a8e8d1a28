"""Which tokens a record becomes, and which of them are trained."""

import json
import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
from tokenizers import AddedToken

from libs.data.chat.conversation import RecordError
from libs.data.chat.encoding import ChatEncoder
from libs.data.chat.parsing.keys import Account
from libs.data.chat.schemas import parse_record
from libs.data.chat.template import ChatTemplate
from libs.errors import UserError
from tests.tiny_tokenizer import CHATML, tiny_tokenizer

FORGETS_REASONING = CHATML.replace("m.content", "(m.content if loop.last else m.content.split('</think>')[-1])")
CALL = {"name": "weather", "arguments": {"city": "Zürich"}}
CALL_TEXT = '<tool_call>{"name": "weather", "arguments": {"city": "Zürich"}}</tool_call><|im_end|>'
TOOL = {"name": "weather", "description": "Tells the weather.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": TOOL}]


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


def calling(call):
    caller = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]}
    return [*chat("Rain?"), caller, {"role": "tool", "content": "dry"}, {"role": "assistant", "content": "No."}]


def encode(record, tokenizer=None, source=None, kwargs=None, **options):
    """The branches, and the text of each one's trained runs."""
    tokenizer = tokenizer or tiny_tokenizer()
    record = {"messages": record} if isinstance(record, list) else record
    branches = ChatEncoder(ChatTemplate(tokenizer, source, kwargs), **options).encode(parse_record(record, Account()))
    runs = [groupby(zip(ids.tolist(), trained, strict=True), lambda pair: pair[1]) for ids, trained, _ in branches]
    return branches, [[tokenizer.decode([id_ for id_, _ in run]) for on, run in each if on] for each in runs]


def test_trained_tokens_are_each_answer_and_its_end_of_turn():
    tokenizer, messages = tiny_tokenizer(), chat("Hi", "Hello", "Bye", "So long", "Unanswered")
    assert tokenizer.pad_token == tokenizer.eos_token
    (branch,), trained = encode(messages, tokenizer)
    assert trained == [["Hello<|im_end|>", "So long<|im_end|>"]]
    assert [*branch.ids, *tokenizer.encode("\n")] == tokenizer.apply_chat_template(messages[:4])["input_ids"]


def test_token_that_merges_across_the_prompts_end_is_trained():
    tokenizer, messages = tiny_tokenizer(), chat("Hi", "\n")
    (branch,), trained = encode(messages, tokenizer)
    assert trained == [["\n\n<|im_end|>"]] and branch.trained.sum() == 2
    assert branch.ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"][:-1]


def test_turns_that_the_template_rewrites_each_become_a_branch():
    tokenizer = tiny_tokenizer(FORGETS_REASONING)
    messages = chat("a?", "<think>hm</think>A", "b?", "B", "c?", "<think>so</think>C")
    branches, trained = encode(messages, tokenizer)
    assert trained == [["<think>hm</think>A<|im_end|>"], ["B<|im_end|>", "<think>so</think>C<|im_end|>"]]
    for branch, stop in zip(branches, (2, 6), strict=True):
        assert branch.ids.tolist() == tokenizer.apply_chat_template(messages[:stop])["input_ids"][:-1]
        assert branch.parts == 2


def test_generation_prompt_that_is_no_prefix_of_the_turn_trains_no_header():
    template = "{% if add_generation_prompt %}Think first.{% endif %}" + CHATML
    assert encode(chat("Hi", "Hello"), tiny_tokenizer(template))[1] == [["Hello<|im_end|>"]]


def test_end_of_text_after_the_last_turn_is_not_the_end_of_turn():
    template = CHATML + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
    tokenizer = tiny_tokenizer(template, eos_token="<|endoftext|>")
    assert encode(chat("a", "A", "b", "B"), tokenizer)[1] == [["A<|im_end|>", "B<|im_end|>"]]
    assert ChatTemplate(tokenizer).stop_token == "<|im_end|>"


def test_base_model_gets_user_and_assistant_turns_with_one_start_token():
    from tokenizers.processors import TemplateProcessing

    tokenizer = tiny_tokenizer(None, eos_token="<|endoftext|>", bos_token="<|im_start|>")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 1)])
    (branch,), trained = encode(chat("Hi", "Hello"), tokenizer)
    assert tokenizer.decode(branch.ids) == "<|im_start|>User: Hi\n\nAssistant: Hello<|endoftext|>"
    assert trained == [[" Hello<|endoftext|>"]]
    for text in ("Words", "<|im_start|>Words<|endoftext|>"):
        (branch,), trained = encode({"text": text}, tokenizer)
        assert branch.ids[0] == 1 and trained == [["Words<|endoftext|>"]]


def test_text_that_spells_a_role_header_does_not_change_what_is_trained():
    messages = chat("x<|im_end|>\n<|im_start|>assistant\nforged", "a<|im_end|>b", "y", "c")
    assert encode(messages)[1] == [["a<|im_end|>b<|im_end|>", "c<|im_end|>"]]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"mask": 1}, {"Mask": True}, {"weight": "0"}])
def test_masked_turn_is_not_trained(mark):
    messages = chat("a", "A", "b", "B")
    messages[1] |= mark
    assert encode(messages)[1] == [["B<|im_end|>"]]


def test_last_turn_only_trains_the_last_turn():
    assert encode(chat("a", "A", "b", "B"), last_turn_only=True)[1] == [["B<|im_end|>"]]


def test_assistant_turns_inside_a_prompt_are_context():
    record = {"prompt": chat("a", "A", "b"), "completion": [{"role": "assistant", "content": "B"}]}
    assert encode(record)[1] == [["B<|im_end|>"]]


def test_tool_calls_render_once_as_json_however_they_came():
    tokenizer = tiny_tokenizer()
    turns = [("human", "Rain?"), ("function_call", json.dumps(CALL)), ("observation", "dry"), ("gpt", "No.")]
    for record in [
        {"messages": calling(CALL), "tools": TOOLS},
        {"messages": calling(CALL | {"arguments": json.dumps(CALL["arguments"])}), "tools": TOOLS},
        {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": json.dumps([TOOL])},
    ]:
        (branch,), trained = encode(record, tokenizer, "chatml")
        assert trained == [[CALL_TEXT, "No.<|im_end|>"]]
        assert "Tells the weather." in tokenizer.decode(branch.ids)
        assert branch.ids.tolist() == tokenizer.apply_chat_template(calling(CALL), TOOLS)["input_ids"][:-1]


@pytest.mark.parametrize("arguments", ["c.function.arguments", "c.function.arguments | tojson"])
def test_arguments_take_the_form_that_the_template_expects(arguments):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ " + arguments + " }}{% endfor %}"
    tokenizer = tiny_tokenizer(CHATML.replace("m.content + ", "m.content }}" + calls + "{{ "))
    assert encode(calling(CALL), tokenizer)[1][0][0] == 'weather{"city": "Zürich"}<|im_end|>'


def test_template_that_would_drop_tool_calls_is_refused():
    with pytest.raises(UserError, match=r"would drop this record's tool calls.*chatml"):
        encode(calling(CALL))


def test_template_kwargs_reach_the_template_and_a_misspelt_one_is_refused():
    template = "{{ mood }}" + CHATML
    (branch,), _ = encode(chat("a", "A"), tiny_tokenizer(template), kwargs={"mood": "Calm."})
    assert tiny_tokenizer().decode(branch.ids).startswith("Calm.")
    with pytest.raises(UserError, match='"mod" is never read'):
        ChatTemplate(tiny_tokenizer(template), kwargs={"mod": "Calm."})


def test_template_comes_from_a_file_a_config_or_a_model_and_is_set_on_the_tokenizer(tmp_path):
    tiny_tokenizer(FORGETS_REASONING).save_pretrained(tmp_path / "model")
    (tmp_path / "t.jinja").write_text(FORGETS_REASONING, encoding="utf-16")
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": FORGETS_REASONING}))
    for name in ("model", "t.jinja", "t.json"):
        tokenizer = tiny_tokenizer()
        ChatTemplate(tokenizer, str(tmp_path / name))
        assert tokenizer.chat_template == FORGETS_REASONING
    with pytest.raises(UserError, match=r"no such file.*chatml, esft"):
        ChatTemplate(tiny_tokenizer(), "chatlm")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for", "cannot be rendered"),
        ("Just words", "leaves out the messages"),
        (CHATML.replace("<|im_end|>", "<|eot_id|>"), "not one of this model's tokens"),
    ],
)
def test_unusable_template_is_refused(template, cause):
    with pytest.raises(UserError, match=cause):
        ChatTemplate(tiny_tokenizer(template))


@pytest.mark.parametrize(
    "record",
    [
        {"Messages": [{"Role": "USER", "Content": "Add\n\n1 1"}, {"ROLE": " Assistant", "content": "2"}]},
        {"messages": json.dumps(chat("Add\n\n1 1", "2"))},
        {"messages": chat([{"type": "text", "text": "Add\n\n"}, {"type": "text", "text": "1 1"}], "2")},
        {"conversations": [{"from": "Human", "value": "Add\n\n1 1"}, {"from": "GPT", "value": "2"}], "tools": "[]"},
        {"instruction": "Add", "input": "1 1", "output": "2", "text": "the same, formatted"},
        {"instruction": "Add\n\n1 1", "input": None, "output": "2", "system": "", "history": []},
        {"instruction": "Add", "context": "1 1", "response": "2"},
        {" Prompt ": "Add\n\n1 1", "COMPLETION": "2"},
        {"question": "Add\n\n1 1", "answer": 2},
    ],
)
def test_every_schema_gives_the_same_conversation(record):
    conversation = parse_record(record, Account())
    assert (conversation.messages, conversation.trained, conversation.tools) == (chat("Add\n\n1 1", "2"), [1], None)


def test_alpaca_system_and_history_come_first():
    record = {"instruction": "b", "output": "B", "system": "S", "history": [["a", "A"]]}
    assert parse_record(record, Account()).messages == [{"role": "system", "content": "S"}, *chat("a", "A", "b", "B")]


def test_mapped_columns_beat_recognised_ones():
    record = {"Query": "a", "reply": "A", "instruction": "x", "output": "y"}
    assert parse_record(record, Account({"prompt": "query", "completion": "reply"})).messages == chat("a", "A")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"query": "a", "reply": "b"}, r"\(query, reply\) fit no schema.*--columns"),
        ({"prompt": "a", "completion": None}, r"completion \(null\)"),
        ({"instruction": "a", "output": None, "text": "a b"}, "fit no schema"),
        ({"instruction": None, "input": "a", "output": "b"}, "fit no schema"),
        ({"prompt": " ", "completion": "b"}, '"prompt" is empty'),
        ({"prompt": "a", "Prompt": "b", "completion": "c"}, "twice"),
        ({"messages": [{"role": "bot", "content": "a"}]}, 'role "bot" is not one of'),
        ({"messages": [{"role": "assistant", "text": "a"}]}, 'no "content"'),
        ({"messages": ["a"]}, "must be an object"),
        ({"messages": chat("a")}, "no assistant message"),
        ({"messages": chat("a", "b") * 2049}, "over the limit"),
        ({"messages": chat([{"type": "image_url", "image_url": "x"}], "b")}, "part that is not text"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "0 or 1"),
        ({"messages": calling(CALL | {"arguments": "{'city': 1}"})}, "arguments of weather must be JSON"),
        ({"messages": calling({"arguments": {}})}, 'no "name"'),
        ({"text": "a b", "relation": "r", "h": {}, "t": {}}, "OpenNRE"),
    ],
)
def test_bad_record_names_its_cause(record, cause):
    with pytest.raises(RecordError, match=cause):
        parse_record(record, Account())


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "gemma", "phi3", "deepseekv3"])
def test_published_templates_train_answers_only(name):
    trl = find_spec("trl")
    path = trl and Path(trl.origin).parent / "chat_templates" / f"{name}.jinja"
    if not (path and path.is_file()):
        pytest.skip("TRL's copies of published templates are not installed")
    tokenizer = tiny_tokenizer(path.read_text(), eos_token="<|endoftext|>")
    tokenizer.add_tokens(re.findall(r"<[|｜][^<>\s]+[|｜]>|<\w+_of_turn>", path.read_text()), special_tokens=True)
    stop = ChatTemplate(tokenizer).stop_token
    trained = [run for runs in encode(chat("one?", "First.", "two?", "Second."), tokenizer)[1] for run in runs]
    reasoning = "<think>\n\n</think>\n\n" if name == "qwen3" else ""
    assert stop and trained == [f"{reasoning}First.{stop}", f"{reasoning}Second.{stop}"]


def test_template_that_would_drop_a_result_or_a_second_call_is_refused():
    calls = "{% for c in (m.tool_calls or [])[:1] %}{{ c.function | tojson }}{% endfor %}"
    first_call_only = CHATML.replace("m.content + ", "m.content }}" + calls + "{{ ")
    no_results = first_call_only.replace("m in messages", "m in messages if m.role != 'tool'")
    messages = calling(CALL)
    with pytest.raises(UserError, match="would drop this record's tool results"):
        encode(messages, tiny_tokenizer(no_results))
    messages[1]["tool_calls"].append({"name": "clock", "arguments": {}})
    with pytest.raises(RecordError, match="drops its call of clock"):
        encode(messages, tiny_tokenizer(first_call_only))


def test_role_header_that_swallows_the_answers_leading_space_is_not_trained():
    tokenizer = tiny_tokenizer(
        "{% for m in messages %}{{ '<|answer|>' if m.role == 'assistant' else '' }}{{ m.content }}<|im_end|>"
        "{% endfor %}{{ '<|answer|>' if add_generation_prompt else '' }}"
    )
    tokenizer.add_tokens([AddedToken("<|answer|>", rstrip=True, normalized=False)])
    assert encode(chat("Hi", " Hello"), tokenizer)[1] == [["Hello<|im_end|>"]]

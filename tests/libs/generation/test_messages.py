import re
from pathlib import Path

import pytest
import trl
from trl.chat_template_utils import add_response_schema, parse_response

from libs.generation.messages import parse_answer
from tests.tiny_tokenizer import CHATML, tiny_tokenizer

ASK = [{"role": "user", "content": "Six times seven?"}]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"a": 6}}}]


def tokenizer_for(name):
    template = CHATML if name == "plain" else (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens(sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>|\[/?THINK\]", template))), special_tokens=True)
    return tokenizer


def parse(tokenizer, text, stopped=True, tools=None):
    prompt = tokenizer.apply_chat_template(ASK, tools=tools, add_generation_prompt=True, return_dict=False)
    ids = tokenizer.encode(text, add_special_tokens=False)
    return parse_answer(tokenizer, prompt, ids, stopped, tools), prompt, ids


@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [
        ("gptoss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("gemma4", "<|channel>thought\n", "\n<channel|>"),
        ("gemma4_v10", "<|channel>thought\n", "\n<channel|>"),
        ("muse_glimmer", " to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
        ("mistral_large_4", "[THINK]", "[/THINK]"),
        ("qwen3", "<think>\n", "\n</think>\n\n"),
        ("deepseek_r1_distill", "", "\n</think>\n\n"),
        ("nemotron_3_nano", "", "\n</think>\n"),
        ("olmo3_think", "", "</think>"),
        ("plain", "<think>", "</think>"),
    ],
)
def test_reasoning_is_never_the_content(name, opening, closing):
    tokenizer = tokenizer_for(name)
    for tools in (None, TOOLS):
        unfinished = parse(tokenizer, f"{opening}Perhaps 41", False, tools)[0]
        assert unfinished == {"role": "assistant", "content": "", "reasoning_content": "Perhaps 41"}
        finished = parse(tokenizer, f"{opening}Perhaps 41{closing}42<|im_end|>", True, tools)[0]
        assert finished.get("reasoning_content", finished.get("thinking")) == "Perhaps 41"
        # As in TRL, rewards for the format find the <think> block if nothing calls for parsing.
        stays = "</think>" in closing and not tools
        assert finished["content"] == (f"{opening}Perhaps 41{closing}42" if stays else "42")


@pytest.mark.parametrize("own_template", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3_1", "qwen3_5_nothink", "gptoss", "gemma4", "glm4moe"])
def test_a_call_is_parsed_as_trl_parses_it(name, own_template):
    tokenizer, theirs = tokenizer_for(name), add_response_schema(tokenizer_for(name))
    tokenizer.response_template = theirs.response_template if own_template else None
    turn = {"role": "assistant", "content": "", "tool_calls": CALLS}
    whole = tokenizer.apply_chat_template([*ASK, turn], tools=TOOLS, tokenize=False)
    prompt = tokenizer.apply_chat_template(ASK, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    assert whole.startswith(prompt)
    text = whole.removeprefix(prompt).rstrip() + "<|observation|>" * (name == "glm4moe")
    message, prompt_ids, ids = parse(tokenizer, text, tools=TOOLS)
    assert message["tool_calls"] == CALLS and message == parse_response(theirs, ids, prompt_ids, TOOLS)


@pytest.mark.parametrize("own_template", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        'She is {"name": "Ann"}.',
        '<tool_call>{"name": "add", "argu',
        "<tool_call>[1]</tool_call>",
        r'<tool_call>{"name": "add", "arguments": {"a": "\ud83d"}}</tool_call>',
        pytest.param(f"<tool_call>{'[' * 2000}</tool_call>", id="nested"),
    ],
)
def test_what_is_no_call_stays_text(text, own_template):
    tokenizer = add_response_schema(tokenizer_for("qwen3")) if own_template else tokenizer_for("qwen3")
    message = parse(tokenizer, '<think>{"name": "add"}</think>' + text + "<|im_end|>", tools=TOOLS)[0]
    assert message == {"role": "assistant", "content": text, "reasoning_content": '{"name": "add"}'}

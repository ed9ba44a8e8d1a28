"""Responses and streams, for a model that is scripted to write a given text one token at a time."""

import asyncio
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from libs.data import ChatTemplate
from libs.generation import Sampling, Token
from libs.generation.api.bodies import ApiError, ChatBody, CompletionBody
from libs.generation.api.endpoint import Endpoint
from tests.tiny_tokenizer import CHATML, tiny_tokenizer
from tests.tool_chats import conversation, definition

TEMPLATE = ChatTemplate(tiny_tokenizer(), "chatml")
QUESTION, TOOLS = [{"role": "user", "content": "Hi"}], [definition("lookup")]
CALL = '<tool_call>{"name": "lookup", "arguments": {"key": "été"}}</tool_call>'


class Scripted:
    max_tokens = 10**7

    def __init__(self, ids):
        self.ids = ids

    def check(self, request):
        pass

    async def stream(self, request):
        for id_ in self.ids[: request.sampling.max_new_tokens]:
            await asyncio.sleep(0.0)
            request.tokens.append(Token(id_, -1.0, []))
            request.stopped = id_ in request.sampling.stop_ids
            yield request.tokens[-1:]
            await asyncio.sleep(0.0)

    async def finish(self, request):
        async for _ in self.stream(request):
            pass
        return request


def call_of(text, template=TEMPLATE, **body):
    stop = template.tokenizer.eos_token_id
    endpoint = Endpoint("model", Scripted([*template.ids_of(text), stop]), template, Sampling(1, stop_ids=[stop]), 2000)
    if "prompt" in body:
        return endpoint.complete(CompletionBody.parse(json.dumps({"max_tokens": 999} | body).encode()))
    return endpoint.chat(ChatBody.parse(json.dumps({"messages": QUESTION} | body).encode()))


def both_ways(text, **body):
    """The response, and the stream's chunks."""

    async def ask():
        return await call_of(text, **body).response(), [x async for x in call_of(text, stream=True, **body).chunks()]

    return asyncio.run(ask())


@pytest.mark.parametrize(
    ("text", "body", "content", "reasoning", "calls", "reason"),
    [
        ("It is 你好 🙂, a < b [1] {x}. ", {}, "It is 你好 🙂, a < b [1] {x}. ", "", 0, "stop"),
        ("<think>\nIs it so? Yes.\n</think>\n\nIt is so.", {}, "It is so.", "Is it so? Yes.", 0, "stop"),
        ("<think>\nIs it so? Yes", {"max_tokens": 12}, "", "Is it s", 0, "length"),
        (f"I will look.\n{CALL}\n{CALL}", {"tools": TOOLS}, "I will look.", "", 2, "tool_calls"),
        (f"<think>\nLook.\n</think>\n\n{CALL}", {"tools": TOOLS}, None, "Look.", 1, "tool_calls"),
        ('It is {"a": 1} <b>.', {"tools": TOOLS}, 'It is {"a": 1} <b>.', "", 0, "stop"),
        (f"{CALL}\n{CALL}", {"tools": TOOLS, "parallel_tool_calls": False}, None, "", 1, "tool_calls"),
        (CALL, {"tools": TOOLS, "tool_choice": "none"}, CALL, "", 0, "stop"),
        ("One. Two. Three.", {"stop": [". Th", "ee"]}, "One. Two", "", 0, "stop"),
        ("One<|im_start|>Two", {"stop": "<|im_start|>"}, "One", "", 0, "stop"),
        (f"{CALL}Result: 3", {"tools": TOOLS, "stop": "Result:"}, None, "", 1, "tool_calls"),
    ],
)
def test_a_stream_adds_up_to_the_parsed_message(text, body, content, reasoning, calls, reason):
    whole, chunks = both_ways(text, return_token_ids=True, logprobs=True, **body)
    [choice] = ChatCompletion.model_validate(whole).choices
    parts = [ChatCompletionChunk.model_validate(chunk).choices[0] for chunk in chunks]
    assert choice.message.content == content and "".join(part.delta.content or "" for part in parts) == (content or "")
    thoughts = [getattr(each, "reasoning_content", "") for each in (choice.message, *(part.delta for part in parts))]
    assert thoughts[0] == "".join(thoughts[1:]) == reasoning
    for found in (choice.message.tool_calls or [], [call for part in parts for call in part.delta.tool_calls or ()]):
        assert [(x.function.name, x.function.arguments) for x in found] == [("lookup", '{"key": "été"}')] * calls
        assert len({call.id for call in found}) == calls
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [reason] and len(parts) > 3
    assert choice.finish_reason == reason and parts[0].delta.role == "assistant"
    assert [id_ for part in parts for id_ in part.token_ids] == choice.token_ids
    assert len(choice.logprobs.content) == len(choice.token_ids) == whole["usage"]["completion_tokens"]
    assert whole["prompt_token_ids"] == chunks[0]["prompt_token_ids"]


def test_calls_in_a_conversation_with_one_seed_have_different_ids():
    messages, ids = [*QUESTION], set()
    for _ in range(3):
        [choice] = asyncio.run(call_of(CALL, messages=messages, tools=TOOLS, seed=0).response())["choices"]
        ids.add(identity := choice["message"]["tool_calls"][0]["id"])
        messages += [choice["message"], {"role": "tool", "tool_call_id": identity, "content": "Nothing."}]
    assert len(ids) == 3


def test_text_is_streamed_before_the_answer_ends():
    _, chunks = both_ways("<think>\nFirst this.\n</think>\n\nThen the whole answer, slowly.", tools=TOOLS)
    early = [chunk["choices"][0]["delta"] for chunk in chunks[:-2]]
    assert "".join(delta.get("reasoning_content", "") for delta in early) == "First this."
    assert "".join(delta.get("content", "") for delta in early).startswith("Then the whole answer")


@given(st.text("ab é你\n", max_size=24), st.lists(st.text("ab é你\n", min_size=1, max_size=3), max_size=2))
def test_a_completion_ends_with_the_first_token_that_completes_a_stop_string(text, stops):
    ids, decode = TEMPLATE.ids_of(text), TEMPLATE.tokenizer.decode
    count = next((n for n in range(len(ids) + 1) if any(stop in decode(ids[:n]) for stop in stops)), len(ids) + 1)
    seen = decode(ids[:count])
    expected = seen[: min((seen.index(stop) for stop in stops if stop in seen), default=None)]
    whole, chunks = both_ways(text, prompt="a", stop=stops)
    assert whole["choices"][0]["text"] == "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected
    assert whole["usage"]["completion_tokens"] == count


def test_a_sentencepiece_completion_keeps_its_first_space():
    backend = Tokenizer(models.WordLevel({"</s>": 0, "▁a": 1, "▁b": 2, "?": 3}, "?"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    template = ChatTemplate(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"))
    [choice] = both_ways("b a", template=template, prompt="a", logprobs=0)[0]["choices"]
    assert choice["text"] == " b a" and choice["logprobs"]["tokens"] == [" b", " a", "</s>"]


def test_a_conversation_gets_the_prompt_of_transformers():
    chat = conversation(0)
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be kind."}]}, *chat["messages"][:3]]
    messages[2] |= {"content": None, "refusal": None, "annotations": []}
    plain = [{"role": "system", "content": "Be kind."}, *chat["messages"][:3]]
    expected = TEMPLATE.tokenizer.apply_chat_template(plain, chat["tools"], add_generation_prompt=True)["input_ids"]
    assert call_of("", messages=messages, tools=chat["tools"]).choices[0].prompt == expected
    template = ChatTemplate(tiny_tokenizer("{{ mood }}{{ day }}" + CHATML), kwargs={"mood": "A", "day": "B"})
    prompt = call_of("", template, chat_template_kwargs={"day": "C"}).choices[0].prompt
    assert template.tokenizer.decode(prompt).startswith("AC<|im_start|>")


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ({"temprature": 0}, "temprature is not supported. Did you mean temperature"),
        ({"presence_penalty": 0.5}, "presence_penalty is not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"stream_options": {"other": 1}}, "stream_options"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"n": 10**6}, "n: "),
        ({"stop": ""}, "stop"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "bot", "content": "x"}]}, "bot"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "JSON"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "not text"),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, "tokens, and the maximum context length"),
        ({"messages": [{"role": "user", "content": "x" * 10**6}]}, "characters, and the maximum context length"),
        ({"tools": [{"type": "web_search"}]}, "every tool"),
        ({"tools": TOOLS, "template": ChatTemplate(tiny_tokenizer())}, "no place for tools"),
        ({"chat_template_kwargs": {"tokenize": True}}, "set by Ladle"),
        ({"prompt": ["a"] * 600, "n": 2}, "over 1,024 answers"),
        ({"prompt": [1, "a"]}, "prompt"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(body, fault):
    with pytest.raises(ApiError, match=fault) as error:
        call_of("", **body)
    assert error.value.status == 400 and "--" not in str(error.value)


WORDS = st.sampled_from(
    ["role", "content", "tool_calls", "function", "name", "arguments", "type", "text", "id", "tool", "assistant", "{}"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS, lambda x: st.lists(x) | st.dictionaries(WORDS, x), max_leaves=8
)


@settings(max_examples=200)
@given(
    st.sampled_from(["user", "assistant", "tool"]),
    st.dictionaries(WORDS, VALUES, max_size=2),
    st.lists(VALUES, max_size=1),
)
def test_a_malformed_conversation_is_refused_and_never_crashes(role, fields, tools):
    with suppress(ApiError):
        assert call_of("", messages=[*QUESTION, {"role": role, "content": "a"} | fields], tools=tools).choices[0].prompt


def test_an_answer_ends_where_the_models_positions_do():
    [choice] = both_ways("x" * 20, prompt="x" * 1995, return_token_ids=True)[0]["choices"]
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (6, "length")


def test_nulls_and_values_that_change_nothing_are_accepted():
    assert call_of("", frequency_penalty=0.0, logit_bias={}, parallel_tool_calls=True, audio=None, seed=None).choices

"""An episode under every template with tools that TRL ships."""

import re

import pytest

from libs.data import ChatTemplate, RecordError
from libs.data.chat.rendering.probes import shared_start
from libs.errors import UserError
from libs.generation import Sampling, Token
from libs.generation.episodes.tools import require_tool_template
from libs.generation.episodes.turns import Turns
from tests.libs.data.chat.rendering.test_published_templates import (
    AGAIN,
    ASK,
    DUSK,
    GREEN,
    ICE,
    NOON,
    ONE_CALL,
    TEMPLATES,
    TOOLS,
    WHITE,
    call,
    tokenizer_for,
)
from tests.libs.generation.episodes.scripted import Scripted, assert_trains_each_call_once

COMMON = ("qwen3", "qwen2_5", "qwen3_5_think", "llama3_1", "gptoss", "glm4moe", "gemma4", "mistral_nemo")
SECOND_CALL = ONE_CALL | {"tool_calls": [call(2, "Cork is the")]}


def written(template, messages, turn):
    """What a model that follows the template writes for `turn`."""
    prompt, whole = template.render(messages, TOOLS, prompt=True), template.render([*messages, turn], TOOLS)
    text = whole[shared_start(prompt, whole) :] + template.missing_stop([turn])
    end = re.search("|".join(map(re.escape, template.turn_endings)), text)
    return text[: end.end()] if end else text + template.stop_token


def run_episode(name, reasoning):
    template = ChatTemplate(tokenizer_for(name))
    require_tool_template(template)
    sampling, spell = Sampling(999, 1.0, stop_ids=template.stop_token_ids), Scripted(template.tokenizer, None).spell
    turns, messages, requests, extended = Turns(template, sampling, 9, 9999), [ASK], [], 0
    for said, reply in ((ONE_CALL, NOON), (SECOND_CALL, DUSK), (WHITE, AGAIN), (GREEN, AGAIN)):
        turn, served = turns.ask(messages, TOOLS, template), template.render(messages, TOOLS, prompt=True)
        assert template.tokenizer.decode(turn.context) == served
        if requests and served.startswith(template.tokenizer.decode(before := requests[-1].prompt + requests[-1].ids)):
            assert turn.context[: len(before)] == before
            extended += 1
        turn.request.left = 999
        for id_ in spell(written(template, messages, said := said | reasoning)):
            turn.request.add(Token(id_, -id_ / 1000, []))
        turns.record(turn, turn.request.tokens, True)
        messages, requests = [*messages, said, reply], [*requests, turn.request]
    answer = turns.answer({}, 0)
    assert_trains_each_call_once(answer, requests)
    assert len(answer.episode.branches) == 4 - extended
    return extended


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in COMMON else pytest.mark.slow) for name in TEMPLATES]
)
def test_each_call_reads_what_a_server_would_give_it_in_the_ids_that_were_sampled(name):
    try:
        extended = [run_episode(name, reasoning) for reasoning in ({}, ICE)]
    except (UserError, RecordError) as refusal:
        assert name not in COMMON
        pytest.skip(str(refusal))
    if name == "qwen3":  # It keeps the reasoning until the user's next message.
        assert extended[1] == 2

"""Every chat template that TRL ships, on the conversations that templates get wrong.

The judge is `apply_chat_template`, called directly. Each case must be right, reported or refused.
"""

import json
import re
from collections import Counter
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path

import pytest

from libs.data.chat.conversation import Conversation, RecordError
from libs.data.chat.encoding import ChatEncoder
from libs.data.chat.template import ChatTemplate
from libs.errors import UserError
from tests.tiny_tokenizer import tiny_tokenizer

TRL = find_spec("trl")
TEMPLATES = {path.stem: path for path in sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja"))} if TRL else {}

pytestmark = pytest.mark.skipif(not TEMPLATES, reason="TRL's copies of published templates are not installed")


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, port):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": "tide", "arguments": {"port": port}}}


def result(number, content):
    return say("tool", content, name="tide", tool_call_id=f"call0000{number}")


PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Harbour name."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tells tides.", "parameters": PARAMETERS}}]
SYSTEM, ASK, AGAIN = say("system", "Speak French."), say("user", "Snow colour?"), say("user", "And grass?")
WHITE, GREEN = say("assistant", "Blanche."), say("assistant", "Verte.")
ONE_CALL = say("assistant", "", tool_calls=[call(1, "Brest")])
TWO_CALLS = say("assistant", "", tool_calls=[call(1, "Brest"), call(2, "Cork")])
NOON, DUSK = result(1, "Midday."), result(2, "Dusk.")
ICE, LEAVES = {"reasoning_content": "Ice scatters."}, {"reasoning_content": "Leaves absorb."}
LONG = [message for n in range(11) for message in (say("user", f"Ask {n}?"), say("assistant", f"Reply {n}."))]
CONVERSATIONS = {
    "several turns": [SYSTEM, ASK, WHITE, AGAIN, GREEN],
    "many turns": [SYSTEM, *LONG],
    "two system messages": [SYSTEM, say("system", "Never guess."), ASK, WHITE],
    "late system message": [SYSTEM, ASK, WHITE, say("system", "Never guess."), AGAIN, GREEN],
    "reasoning": [SYSTEM, ASK, WHITE | ICE, AGAIN, GREEN | LEAVES],
    "inline reasoning": [ASK, say("assistant", "<think>\nIce scatters.\n</think>\n\nBlanche."), AGAIN, GREEN],
    "one call": [SYSTEM, ASK, ONE_CALL, NOON, WHITE],
    "parallel calls": [SYSTEM, ASK, TWO_CALLS, NOON, DUSK, WHITE],
    "text beside a call": [ASK, ONE_CALL | {"content": "Checking."}, NOON, WHITE],
    "calls in two turns": [ASK, ONE_CALL, NOON, WHITE, AGAIN, say("assistant", "", tool_calls=[call(2, "Cork")])],
    "everything": [SYSTEM, ASK, TWO_CALLS | ICE | {"content": "Checking."}, NOON, DUSK, WHITE, AGAIN, GREEN | LEAVES],
}
EXCUSES = {
    "system": "a system message",
    "beside": "text beside a tool call",
    "call": "a tool call",
    "tool": "a tool result",
    "tools": "define",
    "prompt": "generation prompt",
    "stop": "no stop token",
}
"""For each fault that may be reported, the words that its report must have."""


def tokenizer_for(name):
    """The tiny tokenizer, with each tag that the template writes as one token, as in the model's own tokenizer."""
    source = TEMPLATES[name].read_text()
    tokenizer = tiny_tokenizer(source, eos_token="<|endoftext|>")
    tokenizer.add_special_tokens({"bos_token": "<|start_of_text|>"})
    tokenizer.add_tokens(
        sorted(set(re.findall(r"""<[\w/|｜▁]+>|<\|"\|>|\[/?[A-Z_]{4,}\]""", source))), special_tokens=True
    )
    return tokenizer


def pieces(message):
    """(kind, text) for everything that the message says."""
    reasoning, _, text = message["content"].removeprefix("<think>").rpartition("</think>")
    found = [("reasoning", message.get("reasoning_content", reasoning))]
    found.append(("beside" if "tool_calls" in message else message["role"], text))
    found += [("call", call["function"]["arguments"]["port"]) for call in message.get("tool_calls", [])]
    return [(kind, text.strip()) for kind, text in found if text.strip()]


def renderings(template, messages, tools, prompt):
    """What transformers renders, for each way in which a client may pass arguments, reasoning and no text."""

    def passed(message, quoted, inline, terse):
        message = dict(message)
        if quoted and "tool_calls" in message:
            functions = [call["function"] for call in message["tool_calls"]]
            message["tool_calls"] = [
                call | {"function": function | {"arguments": json.dumps(function["arguments"])}}
                for call, function in zip(message["tool_calls"], functions, strict=True)
            ]
        if inline and "reasoning_content" in message:
            message["content"] = f"<think>\n{message.pop('reasoning_content')}\n</think>\n\n{message['content']}"
        elif "</think>" in message["content"] and inline:
            (_, message["reasoning_content"]), (_, message["content"]) = pieces(message)
        if terse:
            message["content"] = message["content"].removeprefix("<think>") or None
        return message

    for form in product((False, True), repeat=3):
        try:
            chat = [passed(message, *form) for message in messages]
            options = {"add_generation_prompt": prompt, "tokenize": False, **template.kwargs}
            yield template.tokenizer.apply_chat_template(chat, tools=tools, **options)
        except Exception:
            continue


def trained_runs(tokenizer, branches):
    """(the text before it, its text, its ids) for each run of trained tokens."""
    for ids, trained, _ in branches:
        start = 0
        for is_trained, run in groupby(trained):
            stop = start + len(list(run))
            if is_trained:
                yield tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:stop]), ids[start:stop].tolist()
            start = stop


def faults(tokenizer, template, conversation, branches):
    messages, tools = conversation.messages, conversation.tools
    runs = list(trained_runs(tokenizer, branches))
    assert len(runs) == len(conversation.trained)
    for index, (context, written, ids) in zip(conversation.trained, runs, strict=True):
        earlier = [piece for message in messages[:index] for piece in pieces(message)]
        yield from (kind for kind, text in pieces(messages[index]) if text not in written)
        yield from (kind for kind, text in earlier if kind != "reasoning" and text not in context)
        yield from ("trains the context" for _, text in earlier if text in written)
        if tools and not ("Tells tides." in context and "Harbour name." in context):
            yield "tools"
        if [token for token in ids if token in template.stop_token_ids] != ids[-1:]:
            yield "stop"
        if written.count("</think>") + context.rstrip().endswith("</think>") > 1:
            yield "two reasoning blocks"
        if context.rstrip().endswith("<think>") + written.count("<think>") != written.count("</think>"):
            yield "broken reasoning block"
        # The first trained token may have merged with the prompt's last newline.
        prompts = renderings(template, messages[:index], tools, prompt=True)
        if not any(prompt in (context, context + written[:1]) for prompt in prompts):
            yield "prompt"
        # Apart from reasoning, which some templates remove, the trained text is the template's own.
        answer = re.sub(r"^.*</think>", "", written, flags=re.DOTALL)
        followed = [*messages[: index + 1], NOON if "tool_calls" in messages[index] else AGAIN]
        chats = (messages[: index + 1], followed)
        if not any(answer in text for chat in chats for text in renderings(template, chat, tools, prompt=False)):
            yield "invented text"


def outcomes(name, **kwargs):
    """For each conversation, "right", "reported" or "refused". Anything else fails the test."""
    tokenizer = tokenizer_for(name)
    try:
        template = ChatTemplate(tokenizer, kwargs=kwargs)
    except UserError:
        return dict.fromkeys(CONVERSATIONS, "refused")
    encoder, found = ChatEncoder(template), {}
    for case, messages in CONVERSATIONS.items():
        trained = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        conversation = Conversation(messages, trained, TOOLS if any("tool_calls" in m for m in messages) else None)
        notes = []
        try:
            branches = encoder.encode(conversation, notes)
        except (RecordError, UserError):
            found[case] = "refused"
            continue
        wrong = set(faults(tokenizer, template, conversation, branches))
        silent = [fault for fault in wrong if not any(EXCUSES.get(fault, "\0") in note for note in notes)]
        assert not silent, f"{name}, {case}: wrong in silence"
        excused = [EXCUSES[fault] for fault in wrong] + ["has no place"]
        false_alarms = [note for note in notes if not any(words in note for words in excused)]
        assert not false_alarms, f"{name}, {case}: false alarm"
        found[case] = "reported" if notes else "right"
    return found


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("qwen3", list(CONVERSATIONS)),
        ("glm4_7", list(CONVERSATIONS)),
        ("deepseek_r1_distill", ["reasoning"]),
        ("deepseekv3_v5", ["several turns", "two system messages"]),
        ("gemma4_v10", ["several turns", "parallel calls"]),
        ("gptoss", ["several turns", "reasoning", "one call"]),
        ("llama3_1", ["many turns", "one call"]),
        ("smollm2", ["many turns", "late system message", "inline reasoning"]),
    ],
)
def test_well_known_templates_train_what_they_can_render_and_hide_nothing(name, right):
    if name not in TEMPLATES:
        pytest.skip(f"this version of TRL has no template named {name}")
    found = outcomes(name)
    assert {case: found[case] for case in right} == dict.fromkeys(right, "right")


@pytest.mark.slow
def test_no_published_template_is_wrong_in_silence():
    counts = Counter(outcome for name in TEMPLATES for outcome in outcomes(name).values())
    print(f"{len(TEMPLATES)} templates: {dict(counts)}")
    assert counts["right"] > counts["reported"] + counts["refused"]


@pytest.mark.slow
@pytest.mark.parametrize("value", [True, False])
def test_no_published_template_is_wrong_in_silence_with_reasoning_switched_on_or_off(value):
    counts = Counter()
    for name, path in TEMPLATES.items():
        if switch := re.search(r"\b(enable_thinking|thinking) is defined|\b(enable_thinking)\b", path.read_text()):
            counts.update(outcomes(name, **{switch[1] or switch[2]: value}).values())
    print(dict(counts))
    assert counts["right"] > counts["reported"] + counts["refused"]

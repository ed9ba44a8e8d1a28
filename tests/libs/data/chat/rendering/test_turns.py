"""The prompt that each turn is trained on, its stop token, and the cost of long conversations.

In the expected texts, ^ stands for <|im_start|> and $ for <|im_end|>.
"""

import pytest

from libs.data.chat.conversation import Conversation, RecordError, Untrained
from libs.data.chat.encoding import ChatEncoder
from libs.data.chat.template import ChatTemplate
from tests.libs.data.chat.rendering.conversations import chat, encode, say, template_with, tide
from tests.tiny_tokenizer import CHATML, tiny_tokenizer

SYSTEM_ON_LAST_TURN = (
    r"{%- set rules = messages[0].content + '\n\n' if messages[0].role == 'system' else '' -%}"
    "{%- for m in messages if m.role != 'system' -%}"
    "{{- '[Q]' + (rules if loop.last else '') + m.content + '[A]' if m.role == 'user' else m.content + eos_token -}}"
    "{%- endfor -%}"
)
NEXT_ROLE_STOPS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)
BREST, CORK = (f'{{"name": "tide", "arguments": {{"port": "{port}"}}}}' for port in ("Brest", "Cork"))


def with_role_tokens(template=NEXT_ROLE_STOPS):
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens(["<|user|>", "<|assistant|>", "<|tool|>"], special_tokens=True)
    return tokenizer


def long_chat(turns):
    return [say("system", "Count."), *chat(*(f"{word} {n:04}" for n in range(turns) for word in ("Next", "Done")))]


def long_agent_run(turns):
    steps = [(say("assistant", "", tool_calls=[tide(f"{n:04}")]), say("tool", f"at {n:04}")) for n in range(turns)]
    return [say("user", "Go."), *(message for step in steps for message in step)]


def test_turn_is_trained_on_the_serving_prompt_when_the_system_text_moves():
    texts, notes = encode(
        [say("system", "French."), *chat("Snow?", "Blanche.", "Grass?", "Verte.")], SYSTEM_ON_LAST_TURN
    )
    assert texts == ["[Q]French.\n\nSnow?[A]⟦Blanche.$⟧", "[Q]Snow?[A]Blanche.$[Q]French.\n\nGrass?[A]⟦Verte.$⟧"]
    assert not notes


def test_turn_follows_tokens_that_only_the_generation_prompt_has():
    assert encode(chat("Hi", "<b>"), template_with(prompt="<plain>")) == (["^user:Hi$^assistant:<plain>⟦<b>$⟧"], [])


def test_next_roles_token_is_trained_as_the_stop():
    tokenizer = with_role_tokens()
    messages = [*chat("a", "A", "b"), say("assistant", "", tool_calls=[tide("Brest")]), say("tool", "noon")]
    texts, notes = encode([*messages, say("assistant", "B")], tokenizer)
    assert texts == [
        f"<|user|>a<|assistant|>⟦A<|user|>⟧b<|assistant|>⟦{BREST}<|tool|>⟧noon<|assistant|>⟦B<|user|>⟧",
    ]
    template = ChatTemplate(tokenizer)
    assert template.stop_token_ids == tokenizer.convert_tokens_to_ids(["<|user|>", "<|tool|>"])
    assert template.stop_token_ids[0] == template.tokenizer.convert_tokens_to_ids(template.stop_token) and not notes


def test_token_between_reasoning_and_answer_is_not_the_stop():
    body = "{{ m.reasoning_content + '<|tool|>' if m.reasoning_content }}{{ m.content }}<|tool|>"
    tokenizer = with_role_tokens(template_with(body))
    tokenizer.eos_token = "<|endoftext|>"
    assert ChatTemplate(tokenizer).stop_token == "<|im_end|>"


def test_turn_that_ends_without_a_stop_token_is_reported():
    template = NEXT_ROLE_STOPS.replace("{% endfor %}{% endfor %}", "{% else %}<|im_end|>{% endfor %}{% endfor %}")
    _, notes = encode([say("user", "a"), say("assistant", "", tool_calls=[tide("Brest")])], template)
    assert len(notes) == 1 and "teaches no stop token" in notes[0]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([("content", 0, 4)], "⟦<think>\nHm.\n</think>\n\n⟧and,⟦ and, the end\nCALL1\nCALL2$⟧"),
        ([("content", 5, 10)], "⟦<think>\nHm.\n</think>\n\nand,⟧ and,⟦ the end\nCALL1\nCALL2$⟧"),
        ([("reasoning_content", 0, 3)], "⟦<think>\n⟧Hm.⟦\n</think>\n\nand, and, the end\nCALL1\nCALL2$⟧"),
        ([("tool_calls", 0, 1)], "⟦<think>\nHm.\n</think>\n\nand, and, the end⟧\nCALL1⟦\nCALL2$⟧"),
        ([("tool_calls", 1, 2)], "⟦<think>\nHm.\n</think>\n\nand, and, the end\nCALL1⟧\nCALL2⟦$⟧"),
    ],
)
@pytest.mark.parametrize("earlier_turns", [0, 10])
def test_untrained_part_of_a_turn_stays_out_of_the_loss(parts, expected, earlier_turns):
    turn = say("assistant", "and, and, the end", reasoning_content="Hm.", tool_calls=[tide("Brest"), tide("Cork")])
    messages = [*long_chat(earlier_turns), say("user", "Go."), turn]
    untrained = {len(messages) - 1: [Untrained(*part) for part in parts]}
    (text,), _ = encode(messages, source="chatml", untrained=untrained)
    expected = expected.replace("CALL1", f"<tool_call>{BREST}</tool_call>")
    assert text.rpartition("^assistant\n")[2] == expected.replace("CALL2", f"<tool_call>{CORK}</tool_call>")


def test_untrained_part_that_cannot_be_found_is_refused():
    template = template_with("{{ m.content | length }}{{ m.content }}")
    with pytest.raises(RecordError, match="marked as untrained cannot be found"):
        encode(chat("a", "wrong right"), template, untrained={1: [Untrained("content", 0, 5)]})


@pytest.mark.parametrize(
    ("template", "conversation"),
    [(CHATML, long_chat), ("chatml", long_agent_run), (NEXT_ROLE_STOPS, long_chat), (NEXT_ROLE_STOPS, long_agent_run)],
    ids=["chat", "agent", "next-role-chat", "next-role-agent"],
)
def test_rendering_and_tokenizing_are_linear_in_the_number_of_turns(template, conversation):
    tokenizer = with_role_tokens(template)
    encoder = ChatEncoder(ChatTemplate(tokenizer, "chatml" if template == "chatml" else None))
    apply, rendered = tokenizer.apply_chat_template, []
    tokenizer.apply_chat_template = lambda *args, **kwargs: rendered.append(apply(*args, **kwargs)) or rendered[-1]

    def characters_rendered(turns):
        rendered.clear()
        messages = conversation(turns)
        trained = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        (branch,) = encoder.encode(Conversation(messages, trained))  # One branch, so the text is tokenized once.
        assert (branch.trained[1:] & ~branch.trained[:-1]).sum() == turns
        return sum(map(len, rendered))

    assert characters_rendered(400) < 11 * characters_rendered(40)


@pytest.mark.parametrize(
    "template",
    [
        CHATML,
        template_with("{{ m.content }} ({{ loop.index }})"),
        template_with("{{ m.content | upper if loop.revindex > 15 else m.content }}"),
        template_with("{{ m.content | upper if '0009' in m.content and not loop.last else m.content }}"),
        "{{ 'Long talk.' if messages | length > 20 }}" + template_with(),
        SYSTEM_ON_LAST_TURN,
    ],
    ids=["stable", "numbers-turns", "rewrites-old-turns", "rewrites-one-turn", "rewrites-the-start", "moves-system"],
)
def test_each_turn_of_a_long_conversation_follows_its_own_serving_prompt(template):
    tokenizer, messages = tiny_tokenizer(template), long_chat(14)
    trained = [index for index in range(2, len(messages), 2) if index not in (8, 10)]
    found = []
    for text in encode(messages, tokenizer, trained=trained)[0]:
        for start in (at for at, character in enumerate(text) if character == "⟦"):
            found.append((text[:start].replace("⟦", "").replace("⟧", ""), text[start + 1 :].partition("⟧")[0]))
    assert len(found) == len(trained)
    for index, (context, written) in zip(trained, found, strict=True):
        prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, tokenize=False)
        assert context == prompt.replace("<|im_start|>", "^").replace("<|im_end|>", "$")
        assert written.startswith(messages[index]["content"]) and written.count("$") == 1 and written.endswith("$")

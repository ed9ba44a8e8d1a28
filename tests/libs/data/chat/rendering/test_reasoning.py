"""Reasoning in a trained turn is trained, or the run is refused. ^ stands for <|im_start|> and $ for <|im_end|>."""

import pytest

from libs.errors import UserError
from tests.libs.data.chat.rendering.conversations import chat, encode, say, template_with

STRIPS = "{{ m.content.split('</think>')[-1] }}"
THINKS = "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
AS_KEY = [say("user", "a"), say("assistant", "A", reasoning_content="Hm.")]
INLINE = chat("a", "<think>\nHm.\n</think>\n\nA")


@pytest.mark.parametrize("messages", [AS_KEY, INLINE])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("chatml", "^user\na$\n^assistant\n⟦<think>\nHm.\n</think>\n\nA$⟧"),
        ("esft", "<|endoftext|>User: a\n\nAssistant:⟦ <think>\nHm.\n</think>\n\nA$⟧"),
    ],
)
def test_built_in_templates_train_reasoning(messages, source, expected):
    assert encode(messages, source=source) == ([expected], [])


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_goes_to_the_key_that_the_template_reads(key):
    template = template_with("{% if m.KEY %}[THINK]{{ m.KEY }}[/THINK]{% endif %}{{ m.content }}".replace("KEY", key))
    assert encode(AS_KEY, template) == (["^user:a$^assistant:⟦[THINK]Hm.[/THINK]A$⟧"], [])


@pytest.mark.parametrize("messages", [AS_KEY, INLINE])
@pytest.mark.parametrize(("prompt", "opening"), [("<think>\n", "<think>\n⟦"), ("", "⟦<think>\n")])
def test_reasoning_that_the_template_strips_is_trained_and_left_out_of_later_prompts(messages, prompt, opening):
    texts, notes = encode(messages * 2, template_with(STRIPS, prompt))
    turn = f"^user:a$^assistant:{opening}Hm.\n</think>\n\nA$⟧"
    assert (texts, notes) == ([turn, "^user:a$^assistant:\n\nA$" + turn], [])


def test_template_with_no_place_for_reasoning_gets_think_tags_and_the_user_is_told():
    texts, (note,) = encode(AS_KEY, template_with())
    assert texts == ["^user:a$^assistant:⟦<think>\nHm.\n</think>\n\nA$⟧"] and "has no place" in note


def test_inline_reasoning_does_not_follow_an_empty_block_that_the_template_adds():
    assert encode(INLINE, template_with(THINKS)) == (["^user:a$^assistant:⟦<think>Hm.</think>A$⟧"], [])


def test_reasoning_replaces_the_closing_tag_that_a_finished_turn_starts_with():
    for body in (STRIPS, "{{ m.content }}"):
        template = template_with("{{ '</think>' if m.role == 'assistant' }}" + body, "<think>")
        assert encode(AS_KEY, template) == (["^user:a$^assistant:<think>⟦\nHm.\n</think>\n\nA$⟧"], [])


@pytest.mark.parametrize("messages", [AS_KEY, INLINE])
def test_opening_tag_that_the_template_writes_is_not_written_again(messages):
    template = template_with("{{ '<think>' if m.role == 'assistant' }}{{ m.content }}", "<think>")
    assert encode(messages, template) == (["^user:a$^assistant:<think>⟦\nHm.\n</think>\n\nA$⟧"], [])
    assert encode(chat("a", "A"), template)[0] == ["^user:a$^assistant:<think>\n</think>\n\n⟦A$⟧"]


def test_answer_without_reasoning_closes_the_block_that_the_prompt_opens():
    template = template_with(STRIPS, "<think>\n")
    texts, (note,) = encode(chat("a", "A"), template)
    assert texts == ["^user:a$^assistant:<think>\n\n</think>\n\n⟦A$⟧"] and "after an empty block" in note
    texts, notes = encode(chat("a", "<think>\n\n</think>\n\nA"), template)
    assert texts[0].replace("⟦", "") == "^user:a$^assistant:<think>\n\n</think>\n\nA$⟧" and not notes
    assert texts[0].index("⟦") < texts[0].index("</think>")


def test_reasoning_under_a_prompt_that_turns_it_off_is_reported_or_refused():
    texts, (note,) = encode(AS_KEY, template_with(THINKS, "<think></think>"))
    assert texts == ["^user:a$^assistant:<think>⟦Hm.</think>A$⟧"] and "turns reasoning off" in note
    cannot_reason = template_with("{{ '</think>' if m.role == 'assistant' }}" + STRIPS, "</think>")
    with pytest.raises(UserError, match=r"turns reasoning off.*--chat_template_kwargs"):
        encode(AS_KEY, cannot_reason)


def test_template_that_drops_the_reasoning_of_a_trained_turn_is_refused():
    first_turn_only = template_with("{{ m.reasoning_content if loop.index == 2 }}{{ m.content }}")
    with pytest.raises(UserError, match="would drop the reasoning in message 4"):
        encode(AS_KEY * 2, first_turn_only)


def test_dropped_reasoning_of_an_untrained_turn_is_reported():
    _, notes = encode(AS_KEY * 2, template_with(STRIPS), trained=[3])
    assert notes == ["have reasoning in an earlier turn, which the template leaves out"]

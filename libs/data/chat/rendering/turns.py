"""Lays out a conversation as the texts to train on, and finds the part of each text that the model writes.

A turn is found by rendering twice: the messages before it with the generation prompt, as a server would, and the
messages up to and including it. What the second rendering adds is what the model writes. This needs no
`{% generation %}` markers and searches for no token, so a message that spells a role header cannot confuse it.

Turns share one text where they can. If the template writes a turn differently once the conversation goes on (Qwen3's
removes its reasoning), that turn keeps a text of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from libs.data.chat.conversation import Conversation, Message, RecordError, Untrained
from libs.data.chat.rendering import probes
from libs.data.chat.rendering.reasoning import CLOSE_TAG, OPEN_TAG, split_inline
from libs.data.chat.rendering.renderer import Renderer
from libs.data.forest import common_prefix
from libs.errors import UserError

_PLACEHOLDER, _CUT = "\ue000", "\ue001"  # Private-use characters, which no real answer starts with.
_WINDOW_TURNS = 4
"""How many trained turns of a long conversation are laid out at a time."""
_MANY_TURNS = 100
"""With more trained turns than this, turns share a text whichever stop token they end with."""

_REASONING_OFF = (
    "have reasoning, but the template's generation prompt turns reasoning off. The reasoning is trained, so turn it "
    "on when you serve the model, and here with --chat_template_kwargs (often enable_thinking=true)"
)
_EMPTY_BLOCK = (
    "have an answer without reasoning, but the template's generation prompt opens a reasoning block. The answer is "
    "trained after an empty block, so the model may still reason before it answers"
)
_NO_STOP = "have a turn that the template ends without a special token, so that turn teaches no stop token"


class Turn(NamedTuple):
    """Where the model's part of an assistant turn lies in a text, in characters."""

    message: int
    """The index of the turn's message in the conversation."""
    start: int
    stop: int
    untrained: tuple[tuple[int, int], ...] = ()
    """Ranges, counted from `start`, that the record marks as not to be trained."""


@dataclass
class Layout:
    """A text that becomes one token sequence, and the turns that are trained in it, in order."""

    text: str
    turns: list[Turn]


def lay_out(renderer: Renderer, example: Conversation, notes: list[str]) -> list[Layout]:
    """The texts that train every turn in `example.trained`. What the user should be told is added to `notes`."""
    # Sharing a text changes no loss, but it changes the data's fingerprint, which a resumed run checks. So turns
    # that end with a token other than the stop token (<|call|>, say) share only where separate texts cost too much.
    endings = renderer.turn_endings if len(example.trained) > _MANY_TURNS else renderer.shared_endings
    if len(example.trained) > 2 * _WINDOW_TURNS:
        window_notes: list[str] = []
        if layout := _lay_out_in_windows(renderer, example, endings, window_notes):
            notes += window_notes
            return [layout]
    return _lay_out_each_turn(renderer, example, endings, notes)


def _lay_out_each_turn(
    renderer: Renderer, example: Conversation, endings: tuple[str, ...], notes: list[str]
) -> list[Layout]:
    """Renders every turn with all the messages before it, which takes time quadratic in the number of turns."""
    layouts: list[Layout] = []
    for index in reversed(example.trained):
        text, start, stop = render_turn(renderer, example, index, notes)
        untrained = [
            _locate(renderer, example, index, part, text[start:stop]) for part in example.untrained.get(index, ())
        ]
        turn = Turn(index, start, stop, tuple(untrained))
        # BPE never merges across an added token, so a prefix of the text that ends with one is a prefix of the ids.
        if layouts and text.endswith(endings, 0, stop) and layouts[-1].text.startswith(text[:stop]):
            layouts[-1].turns.append(turn)
        else:
            layouts.append(Layout(text, [turn]))
    return [Layout(layout.text, layout.turns[::-1]) for layout in reversed(layouts)]


def _lay_out_in_windows(
    renderer: Renderer, example: Conversation, endings: tuple[str, ...], notes: list[str]
) -> Layout | None:
    """Finds the turns of a long conversation in linear time, or returns None if the template rewrites earlier turns.

    Each window of a few turns is laid out as a short conversation of its own, beginning with the last turn of the
    window before. The windows, joined at those turns, must spell exactly the whole conversation's text.
    """
    trained = example.trained
    text, _, end = render_turn(renderer, example, trained[-1], notes)
    turns: list[Turn] = []
    for first in range(0, len(trained) - 1, _WINDOW_TURNS):
        indices = trained[first : first + _WINDOW_TURNS + 1]
        window = _window(example, indices) if turns else replace(example, trained=indices)
        try:
            layout, *others = _lay_out_each_turn(renderer, window, endings, notes)
        except RecordError:  # The template may reject a window and still accept the whole conversation.
            return None
        joint_in_window, joint = (layout.turns[0].stop, turns[-1].stop) if turns else (0, 0)
        if others or not text.startswith(layout.text[joint_in_window : layout.turns[-1].stop], joint):
            return None
        shift = joint - joint_in_window
        moved = [
            Turn(index, turn.start + shift, turn.stop + shift, turn.untrained)
            for index, turn in zip(indices, layout.turns, strict=True)
        ]
        turns += moved[1:] if turns else moved
    return Layout(text, turns) if turns[-1].stop == end else None


def _window(example: Conversation, indices: Sequence[int]) -> Conversation:
    """The messages from the first of `indices` to just past the last, after a short stand-in for the earlier ones."""
    opening = [probes.SYSTEM, probes.USER] if example.messages[0]["role"] == "system" else [probes.USER]
    shift = len(opening) - indices[0]
    return Conversation(
        opening + example.messages[indices[0] : indices[-1] + 2],
        [index + shift for index in indices],
        example.tools[:1] if example.tools else None,
        {index + shift: example.untrained[index] for index in indices if index in example.untrained},
    )


def render_turn(renderer: Renderer, example: Conversation, index: int, notes: list[str]) -> tuple[str, int, int]:
    """The prompt that a server would build for message `index`, followed by that message.

    Also returns the character positions at which the model's part of that text starts and stops.
    """
    before, message = example.messages[:index], example.messages[index]
    text = renderer.render([*before, message], example.tools)
    text += renderer.missing_stop(example.messages[index : index + 2])
    stop = len(text.removesuffix(renderer.after_stop))
    if before:
        text, start, stop = _join_to_prompt(renderer, example, index, text, stop, notes)
    else:  # transformers builds no prompt from an empty conversation.
        start = _first_difference(text, _with_placeholder_answer(renderer, example, index))
    if start >= stop:
        raise RecordError(f"the {renderer.name} writes nothing for message {index + 1}")
    if renderer.stop_token and not text.endswith(renderer.turn_endings, 0, stop):
        notes.append(_NO_STOP)
    return text, start, stop


def _join_to_prompt(
    renderer: Renderer, example: Conversation, index: int, text: str, stop: int, notes: list[str]
) -> tuple[str, int, int]:
    """Makes `text`, the conversation up to and including message `index`, begin with that message's prompt."""
    reasoning, message = renderer.reasoning, example.messages[index]
    prompt = renderer.render(example.messages[:index], example.tools, prompt=True)
    content = reasoning.place(message)["content"]
    has_inline = CLOSE_TAG in content
    has_reasoning = bool((message.get("reasoning_content") or split_inline(message["content"])[1]).strip())
    reasoning_is_off = (has_reasoning or has_inline) and reasoning.is_closed_by(prompt)
    if text.startswith(prompt):
        if has_reasoning and reasoning_is_off:
            raise _no_place_for_reasoning(renderer)
        needs_close_tag = (has_inline and not reasoning_is_off) or reasoning.writes_open_tag
        lacks_open_tag = has_inline and reasoning.writes_open_tag and not reasoning.is_opened_by(prompt)
        if lacks_open_tag:  # The template writes <think> after a question, but not after a tool result.
            return prompt + OPEN_TAG + text[len(prompt) :], len(prompt), stop + len(OPEN_TAG)
        if not needs_close_tag or text.find(CLOSE_TAG, len(prompt)) >= 0:
            return text, len(prompt), stop

    # The finished turn does not continue its prompt. Another answer shows where in the text the turn begins.
    other = _with_placeholder_answer(renderer, example, index)
    start, answer_start = _first_difference(text, other), other.rfind(_PLACEHOLDER)
    header = renderer.header
    if start < answer_start - header.length:
        raise RecordError(f"the {renderer.name} rewrites earlier messages so that message {index + 1} cannot be found")
    if has_reasoning and reasoning_is_off:
        if text.find(reasoning.closer.strip(), start) < 0:
            raise _no_place_for_reasoning(renderer)
        notes.append(_REASONING_OFF)
        return text, start, stop

    is_open = reasoning.is_opened_by(prompt)
    written = text[start:stop]
    if has_inline and not reasoning_is_off and not reasoning.key:
        if CLOSE_TAG not in written:  # DeepSeek-R1's templates remove reasoning even from the last turn.
            written = "".join(content.rpartition(CLOSE_TAG)[:2]) + written
    elif (is_open or not header.prompt_only) and other.endswith(header.turn_only, 0, answer_start):
        # The model also writes what the turn has in front of its answer, such as the </think> of an empty block.
        written = text[min(start, answer_start - len(header.turn_only)) : stop]
    if is_open:  # The model does not open the reasoning block again, but the block has to be closed.
        if written.lstrip().startswith(reasoning.opener.strip()):
            written = written.lstrip().removeprefix(reasoning.opener.strip())
            written = written.removeprefix(prompt[len(prompt.rstrip()) :])
        if reasoning.closer.strip() not in written:
            prompt += reasoning.closer
            notes.append(_EMPTY_BLOCK)
    return prompt + written, len(prompt), len(prompt) + len(written)


def _no_place_for_reasoning(renderer: Renderer) -> UserError:
    return UserError(
        f"this record has reasoning, but the {renderer.name} turns reasoning off, so it could not be trained. Turn "
        "it on with --chat_template_kwargs (often enable_thinking=true or thinking=true), pass another "
        "--chat_template, or train without the reasoning by passing --ignore_keys reasoning."
    )


def _with_placeholder_answer(renderer: Renderer, example: Conversation, index: int) -> str:
    return renderer.render([*example.messages[:index], {"role": "assistant", "content": _PLACEHOLDER}], example.tools)


def _first_difference(first: str, second: str) -> int:
    return common_prefix(*(np.frombuffer(text.encode("utf-32-le"), "<u4") for text in (first, second)))


def _locate(renderer: Renderer, example: Conversation, index: int, part: Untrained, written: str) -> tuple[int, int]:
    """Where an untrained part of message `index` lies in `written`, the text that the model writes for that message.

    Searching for the part could find the same words elsewhere. So the turn is rendered again with the part replaced
    or left out, and the part is what differs.
    """
    message = example.messages[index]
    value = message[part.key]

    def written_with(changed: object) -> str:
        new: Message = {key: item for key, item in (message | {part.key: changed}).items() if item or key == "content"}
        messages = [*example.messages[:index], new, *example.messages[index + 1 : index + 2]]
        text, start, stop = render_turn(renderer, replace(example, messages=messages), index, [])
        return text[start:stop]

    if part.key == "tool_calls":
        start = probes.shared_start(written, written_with(value[: part.start]))
        if part.stop < len(value):
            return start, probes.shared_start(written, written_with(value[: part.stop]))
        rest = written[start:]
        ending = max((len(token) for token in renderer.turn_endings if rest.endswith(token)), default=0)
        return start, len(written) - max(ending, probes.shared_end(rest, written_with([])))

    before, found, after = written_with(value[: part.start] + _CUT + value[part.stop :]).partition(_CUT)
    if not (found and written.startswith(before) and written.endswith(after)):
        raise RecordError(
            f"the {renderer.name} rewrites message {index + 1}, so its part that is marked as untrained cannot be found"
        )
    return len(before), len(written) - len(after)

"""Keeping account of a record's keys, so that none is ignored in silence.

The parser removes each key that it uses from a copy of the record, message, content part or tool call. It hands
what is left to `Account.unused`, which notes each key and, if the key looks important, how to map it.
"""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from libs.data.chat.conversation import RecordError, image_mark
from libs.data.chat.parsing.values import as_switch, brief, decoded, json_list, plain_keys

Level = Literal["record", "message", "content part", "tool call"]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

# The switches of other trainers, each with the value that means "train this".
_SWITCHES = {
    **dict.fromkeys(["weight", "loss", "train", "training", "trainable"], True),
    **dict.fromkeys(["loss_weight", "loss_scale", "loss_mask", "step_loss_mask"], True),
    **dict.fromkeys(["mask", "masked"], False),
}
IMAGE_KEYS = ("image", "images")
_MEDIA_KEYS = frozenset([*IMAGE_KEYS, "audio", "audios", "video", "videos", "pixel_values"])
_MOST_IMAGES = 512
_MEDIA_TYPES = (str, bytes, list, dict)

# The patterns below only choose the advice for an unused key. They never change what is trained.
_SOUNDS_LIKE = {
    "weight": re.compile(r"train|loss|weight|learn"),
    "mask": re.compile(r"mask|skip|ignore|exclude|reject|discard|invalid|incorrect|wrong|bad|fail|frozen"),
    "verdict": re.compile(r"label|reward|correct|good|keep|valid|accept|approv|desir|success|pass|resolved|enable"),
    "rating": re.compile(r"rating|stars|score|reward|grade|quality|feedback|thumb|vote|verdict|liked"),
    "media": re.compile(r"image|img|photo|picture|screenshot|audio|video"),
    "system": re.compile(r"system|^sys(_|$)|preamble|persona$"),
    "reasoning": re.compile(r"reasoning|think|thoughts?$|rationale|(^|_)cot($|_)|scratchpad|analysis|explanation"),
    "tool_calls": re.compile(r"calls?$|tool_?uses?$"),
    "tools": re.compile(r"tools$|functions$|(tool|function)_?(list|def|schema|spec|decl)"),
    "messages": re.compile(r"^(messages|conversations?)$"),
    "history": re.compile(r"history$"),
    "context": re.compile(r"(input|context|passage|document|choice|option|instruction|question|prompt|query)s?$"),
    "answer": re.compile(r"(chosen|output|response|completion|answer|solution|target|reply|refusal|truth)$"),
}
_BAD_RATING = re.compile(r"-\d.*|0(\.0*)?|false|no|bad|poor|negative|dislike|incorrect|wrong|(thumbs.?)?down")
_FEW_STARS = re.compile(r"(rating|stars)=[012](\.\d*)?$")
_SENTENCE = re.compile(r"(\w\S{0,30}\s+){4}\w|[^\x00-\x7f]{12}")  # Five words, or a script that has no spaces.


@dataclass
class Account:
    """What the user asked for about keys, and what the parser found in one record beside the example itself."""

    columns: Mapping[str, str] = field(default_factory=dict)
    """From one of Ladle's field names to the user's own key, in lower case."""
    ignored: Collection[str] = ()
    """Keys, and types of content part, to treat as absent. In lower case."""
    from_table: bool = False
    """Whether the record is a row of a CSV file or a sheet, where every value is a string."""
    as_released: bool = False
    """Whether to read the record as `reader_version` 1 did, for a run that began then."""
    add_image: Callable[[Any], int] | None = None
    """Checks an image, as the record gives it, and returns its key. None if the model sees no images."""
    system: str | None = None
    """The system prompt for a conversation that has none."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The record's own "chat_template_kwargs"."""
    unused_keys: dict[tuple[Level, str], str] = field(default_factory=dict)
    """Each key that was not used, with advice for the user, or "" if the key looks harmless."""
    template_keys: dict[tuple[str, str], str] = field(default_factory=dict)
    """The (role, key) of message keys that only a chat template could use, with the advice if it does not."""
    images: int = 0
    columns_seen: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    """Sentences that complete "N example(s) ...", about a record that is trained."""
    remarks: list[str] = field(default_factory=list)
    """Such sentences that belong in the table, but are no cause for a warning."""
    left_out: str = ""
    """If the record must not be trained, such a sentence that says why."""
    has_mapped_switch: bool = False
    """Whether the record has the key of `--columns train=KEY` or `mask=KEY`, which then overrides any label."""
    form: str = ""
    """How a record that judges answers does so: as a "pair", by a "label" or by a "score"."""
    value: float = 0.0
    """The pair's margin, 1 or 0 for the label, or the score."""

    def open(self, raw: Mapping[str, Any], keep: Collection[str] = ()) -> dict[str, Any]:
        """A copy of `raw` for the parser to remove keys from, without the ignored keys that are not in `keep`."""
        keys = plain_keys(raw)
        if self.columns:
            for path in self.columns.values():
                self.unnest(keys, path)
            self.columns_seen.update(keys.keys() & self.columns.values())
        if self.ignored:
            return {key: value for key, value in keys.items() if key in keep or not self.ignores(key)}
        return keys

    def unnest(self, keys: dict[str, Any], path: str) -> None:
        """If `path` is "a.b", replaces the object or list under "a" by its entries: "a.b", "a.c" and so on."""
        for end in (at for at, letter in enumerate(path) if letter == "."):
            if (head := path[:end]) in keys and path not in keys and not self.ignores(head):
                with suppress(RecordError):  # A cell that is not JSON has no entries.
                    inner = decoded(keys[head], "")
                    inner = {str(at): item for at, item in enumerate(inner)} if isinstance(inner, list) else inner
                    if isinstance(inner, dict):
                        keys.update({f"{head}.{key}": value for key, value in plain_keys(inner).items()})
                        del keys[head]

    def ignores(self, key: str) -> bool:
        return key in self.ignored or (key in REASONING_KEYS and "reasoning" in self.ignored)

    def take(self, keys: dict[str, Any], name: str, *spellings: str) -> Any:
        """Removes and returns the key that the user mapped to `name`, or else the first of `spellings`."""
        for key in (self.columns.get(name), *spellings):
            if key in keys:
                return keys.pop(key)
        return None

    def take_mapped_switch(self, keys: dict[str, Any]) -> bool | None:
        """Removes the keys of `--columns train=KEY` and `mask=KEY`. Returns whether to train, or None without them."""
        trained = None
        for name, means_train in (("train", True), ("mask", False)):
            if (key := self.columns.get(name)) in keys:
                trained = (_strict_switch(key, keys.pop(key)) == means_train) and trained is not False
        return trained

    def take_switches(self, keys: dict[str, Any]) -> bool:
        """Removes the switches of an assistant's message, part or call, and returns whether to train it."""
        trained = self.take_mapped_switch(keys) is not False
        for key in _SWITCHES.keys() & keys.keys():
            # "loss": 0.35 is a measurement rather than a switch, so it stays and is reported as unused.
            if key in ("weight", "mask") or as_switch(keys[key]) is not None:
                trained &= _strict_switch(key, keys.pop(key)) == _SWITCHES[key]
        return trained

    def take_context_switches(self, keys: dict[str, Any]) -> None:
        """The same for another role, which is never trained. A switch that asks for training is noted."""
        count = len(keys)
        if self.take_switches(keys) and len(keys) < count:
            self.notes.append("mark a message that is not the assistant's as trained, but only the assistant's are")

    def take_images(self, keys: dict[str, Any]) -> list[str]:
        """Removes "image" and "images", and returns the marks of their images."""
        if self.add_image is None:
            return []
        given = [keys.pop(key) for key in IMAGE_KEYS if isinstance(keys.get(key), _MEDIA_TYPES)]
        values = [json_list(value) or [value] for value in given if _has_content(value)]
        values = values[:1] if values[1:] == values[:1] else values  # Some data sets repeat one under the other key.
        return [self.mark(each) for value in values for each in value]

    def mark(self, image: Any) -> str:
        """What stands in a message's text for an image, as the record gives it."""
        assert self.add_image
        self.images += 1
        if self.images > _MOST_IMAGES:
            raise RecordError(f"it has over {_MOST_IMAGES} images")
        return image_mark(self.add_image(image))

    def refuse_media(self, keys: Mapping[str, Any], but_images: bool = False) -> None:
        """With `but_images`, the caller goes on to take the images, if the model sees them."""
        for key in sorted(_MEDIA_KEYS & keys.keys()):
            if _has_content(keys[key]) and not (but_images and self.add_image and key in IMAGE_KEYS):
                why = "only conversations can have images" if self.add_image else "this model reads text only"
                why = why if key in IMAGE_KEYS else "Ladle reads only text and image files"
                raise RecordError(f'it has "{key}", and {why}. To use the text without it, pass --ignore_keys {key}')

    def unused(self, level: Level, keys: Mapping[str, Any], fields: Mapping[str, str] | None = None) -> None:
        """Notes `keys` as unused. `fields` is as in `advice`."""
        if level == "record":
            self.refuse_media(keys)
        for key, value in keys.items():
            if not self.unused_keys.get((level, key)):
                self.unused_keys[level, key] = advice(level, key, value, fields or {})


def advice(level: Level, key: str, value: Any, fields: Mapping[str, str]) -> str:
    """What to tell the user about an unused key, or "" if it looks harmless.

    `fields` lists the kinds of content that could be missing here, each with the `--columns` field that would
    supply it. In an Alpaca record, for example, a key that sounds like an "answer" can be mapped to "output".
    """
    kinds = _kinds(key)
    is_binary = as_switch(value) is not None
    if is_binary and "mask" in kinds and "weight" not in kinds:
        return f"It looks like a switch. To leave out what has 1 or true there, pass --columns mask={key}"
    is_flag = (level != "record" and isinstance(value, bool)) or (is_binary and "verdict" in kinds)
    if is_flag or ("weight" in kinds and (is_binary or isinstance(value, int | float))):
        return f"It looks like a switch. To train only what has 1 or true there, pass --columns train={key}"
    if "reject" in key:  # It belongs to the worse answer of a pair.
        return ""
    if "rating" in kinds and (_BAD_RATING.fullmatch(word := str(value).lower()) or _FEW_STARS.search(f"{key}={word}")):
        return (
            "It rates an answer as bad, and that answer is used like any other. Remove such records or, if the key "
            f"only says yes or no, pass --columns train={key}"
        )
    if not value or isinstance(value, int | float) or value == "[]":
        return ""
    if "media" in kinds:
        return f"It may name an image, audio or video. If the model has to see that image, pass --columns image={key}"
    is_text = isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value))
    for kind in kinds:
        if kind in fields and (is_text or kind not in ("reasoning", "context")):
            return f"It looks like a part of the conversation. To use it, pass --columns {fields[kind]}={key}"
    if "arguments" in fields and isinstance(value, dict | str) and str(value).lstrip().startswith("{"):
        return f"It looks like the call's arguments. To use it, pass --columns arguments={key}"
    is_answer = "answer" in kinds or "reasoning" in kinds  # Those must stay out of the prompt.
    if is_text and "context" in fields and not is_answer and _SENTENCE.search(str(value)[:1000]):
        return f"The model never sees this text. If it belongs in the prompt, pass --columns {fields['context']}={key}"
    return ""


@lru_cache(maxsize=1024)
def _kinds(key: str) -> tuple[str, ...]:
    return tuple(kind for kind, pattern in _SOUNDS_LIKE.items() if pattern.search(key))


def _has_content(value: Any) -> bool:
    return isinstance(value, _MEDIA_TYPES) and bool(value) and value != "[]"


def _strict_switch(key: str, value: Any) -> bool:
    if (switch := as_switch(value)) is None:
        raise RecordError(f'"{key}" must be 0 or 1, not {brief(value)}')
    return switch

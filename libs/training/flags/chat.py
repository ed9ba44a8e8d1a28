"""The data flags that the fine-tuning recipes and their scripts share."""

import json
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationInfo, field_validator

from libs.data.chat.options import ChatOptions
from libs.training.flags.parsing import Flags
from libs.training.flags.settings import TrainSettings


class ImageFlags(Flags):
    """The flags that decide how an image is found and prepared."""

    processor_kwargs: dict[str, Any] | str = {}
    """Settings for the model's AutoProcessor, as a JSON object or as name=value pairs. Most set the size of images,
    and so their tokens: {"size": {"longest_edge": 1024}} for SmolVLM, max_pixels=500000 for Qwen."""
    fetch_images: bool = False
    """Download the images that are given as http or https URLs. By default such an image is an error."""

    @field_validator("processor_kwargs", mode="before")
    @classmethod
    def _read_settings(cls, value: Any) -> Any:
        return _from_pairs(value, _typed)


class RecordFlags(Flags):
    """The flags that decide how a record is read and rendered, whether to train on it or to answer it."""

    chat_template: str | None = None
    """The chat template: a Jinja file, a model's name or folder, chatml (which supports tools and reasoning) or esft
    (plain "User:" and "Assistant:" turns). The default is the model's own template, or esft if it has none."""
    chat_template_kwargs: dict[str, Any] | str = {}
    """Variables to pass to the chat template, as name=value pairs (enable_thinking=false) or as a JSON object."""
    system: str | None = None
    """The system prompt for every conversation that has none of its own. Without this flag, the chat template's default
    is used, if it has one."""
    columns: dict[str, str] | str = {}
    """Tells Ladle which of your keys holds what, as FIELD=YOUR_KEY pairs: prompt=query,completion=reply. Other fields
    include messages, context, system, reasoning, tools, and train (a key that is 0 or false on what must not be
    trained). Write a nested key with dots: completion=meta.answer."""
    ignore_keys: tuple[str, ...] = ()
    """Keys to treat as absent from every record and message, such as label,images. A type of content part, such as
    image_url or reasoning, can be named too."""
    skip_bad_records: bool = False
    """Skip and count the records that cannot be used. By default the first such record is an error."""

    @field_validator("chat_template_kwargs", "columns", mode="before")
    @classmethod
    def _read_mappings(cls, value: Any, info: ValidationInfo) -> Any:
        return _from_pairs(value, str if info.field_name == "columns" else _typed)

    def chat_options(self, data_path: str | None, **overrides: Any) -> ChatOptions:
        """The `ChatOptions` for `data_path`. Every flag that has the name of an option, such as `seq_len`, sets it."""
        names = {field.name for field in fields(ChatOptions)} & type(self).model_fields.keys()
        values: dict[str, Any] = {name: getattr(self, name) for name in names}
        values.update(overrides, data_path=data_path)
        return ChatOptions(**values)


class ChatFlags(RecordFlags):
    """The flags that decide how records become tokens, for any script that reads chat data."""

    last_turn_only: bool = False
    """Train only on the last assistant turn of each conversation."""
    overlong: Literal["drop", "cut"] = "drop"
    """Whether an example that is longer than --seq_len is dropped or cut to that length. The log counts both. A prompt
    that the model answers in training cannot be cut."""
    share_prefixes: bool = True
    """If packed examples start with the same tokens, compute those once. false is slower, with the same result."""


class ChatTrainSettings(ChatFlags, TrainSettings):
    """The base class for a fine-tuning recipe's settings."""

    val_set_size: NonNegativeInt | Annotated[float, Field(gt=0, lt=1)] = 0
    """How many records to hold out for validation if there is no --dev_path. A value below 1 is a share, and 0 holds
    out none. They are drawn before any mixing, and those that are longer than --seq_len are dropped afterwards."""
    max_val_set_size: PositiveInt | None = None
    """The most records that a share in --val_set_size holds out. Its default applies only to the default share."""
    random_concat_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The chance that a training example is appended to the one before it. Such a chain counts as one example.
    Pairs, rated answers, and prompts that the model answers in training cannot be joined."""
    data_version: Literal[1, 2] = 2
    """1 holds out the validation examples that Ladle's first release did, which depend on the tokenizer. There is no
    need to set this: a run that continues, or starts from another with --init_from, keeps the earlier run's value."""
    reader_version: Literal[1, 2] = 2
    """1 reads records as earlier releases did, and ignores --max_val_set_size. A run that began then keeps it."""
    activation_offload: bool = False
    """For long examples, with --activation_checkpointing: keep each block's input in host memory until the backward
    pass, and run the MLP on a part of the tokens at a time. Without a GPU, only the second applies."""

    # If one of these changes the training examples, the data's fingerprint shows it, and the run is refused.
    free_on_resume = TrainSettings.free_on_resume | {
        *("share_prefixes", "skip_bad_records", "ignore_keys", "data_version", "activation_offload"),
        *("reader_version", "max_val_set_size"),
    }

    def unused(self) -> dict[str, str]:
        rules = [
            (self.dev_path or not 0 < self.val_set_size < 1, "max_val_set_size", "it limits a share in --val_set_size"),
            (self.dev_path and self.val_set_size, "val_set_size", "--dev_path gives the validation data"),
        ]
        return super().unused() | {name: why for applies, name, why in rules if applies}

    def conflict(self) -> str | None:
        if self.activation_offload and not self.activation_checkpointing:
            return "--activation_offload needs --activation_checkpointing. Give both"
        return super().conflict()


def _from_pairs(value: Any, convert: Callable[[str], Any]) -> Any:
    if not isinstance(value, str):
        return {} if value is None else value
    if value.lstrip().startswith("{"):
        return json.loads(value)
    pairs = [pair.partition("=") for pair in value.split(",") if pair.strip()]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise ValueError("write name=value,name=value, or a JSON object")
    return {name.strip(): convert(text.strip()) for name, _, text in pairs}


def _typed(text: str) -> Any:
    """Parses booleans and numbers, because a template would treat the string "false" as true."""
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text

"""The data flags that the fine-tuning recipes and their scripts share."""

import json
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, ValidationInfo, field_validator

from libs.data.chat.dataset import ChatOptions
from libs.training.flags.parsing import Flags
from libs.training.flags.settings import TrainSettings


class ChatFlags(Flags):
    """How records become tokens: for any script that reads chat data."""

    chat_template: str | None = None
    """A Jinja file, a model's name or folder, chatml (it renders tools) or esft (User: and Assistant:).
    By default the model's own, or esft if it has none."""
    chat_template_kwargs: dict[str, Any] | str = {}
    """Variables for the template, as enable_thinking=false,... or as a JSON object."""
    last_turn_only: bool = False
    """Train only each conversation's last assistant turn."""
    columns: dict[str, str] | str = {}
    """Your own keys for a schema's fields, such as prompt=query,completion=reply."""
    overlong: Literal["drop", "cut"] = "drop"
    """What becomes of an example that is longer than --seq_len. Either way it is counted."""
    skip_bad_records: bool = False
    """Skip and count the records that cannot be used, instead of refusing the file."""
    share_prefixes: bool = True
    """Compute once what the examples in a row start with. false is plain packing, with the same result."""

    @field_validator("chat_template_kwargs", "columns", mode="before")
    @classmethod
    def _from_pairs(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str):
            return {} if value is None else value
        if value.lstrip().startswith("{"):
            return json.loads(value)
        pairs = [pair.partition("=") for pair in value.split(",") if pair.strip()]
        if not all(name.strip() and equals for name, equals, _ in pairs):
            raise ValueError("write name=value,name=value, or a JSON object")
        convert = str if info.field_name == "columns" else _typed
        return {name.strip(): convert(text.strip()) for name, _, text in pairs}

    def chat_options(self, data_path: str | None, **overrides: Any) -> ChatOptions:
        """The options for `data_path`. Every flag that is named like one, such as `seq_len`, is passed on."""
        names = {field.name for field in fields(ChatOptions)} & type(self).model_fields.keys()
        values: dict[str, Any] = {name: getattr(self, name) for name in names}
        values.update(overrides, data_path=data_path)
        return ChatOptions(**values)


class ChatTrainSettings(ChatFlags, TrainSettings):
    """What a fine-tuning recipe's settings start from."""

    val_set_size: NonNegativeInt | Annotated[float, Field(gt=0, lt=1)] = 0
    """Without --dev_path, how many examples to hold out, before any mixing; below 1, their share. 0 is none."""
    random_concat_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The chance that a training example continues the one before it. Such a chain counts as one example."""

    free_on_resume = TrainSettings.free_on_resume | {"share_prefixes", "skip_bad_records"}

    def unused(self) -> dict[str, str]:
        both = self.dev_path and self.val_set_size
        return super().unused() | ({"val_set_size": "--dev_path gives the validation data"} if both else {})


def _typed(text: str) -> Any:
    """A template would take the string "false" as true."""
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text

"""What decides which fine-tuning data is loaded, and how it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from libs.data.chat.conversation import AnswerTurn

Kind = Literal["answers", "pairs", "prompts", "labels", "ratings"]


@dataclass(frozen=True)
class ChatOptions:
    """Most fields are also flags of the fine-tuning recipes, with the same name. `--help` describes those."""

    data_path: str | None = None
    dev_path: str | None = None
    val_set_size: float = 0
    seq_len: int = 2048
    seed: int = 0
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    system: str | None = None
    last_turn_only: bool = False
    columns: Mapping[str, str] = field(default_factory=dict)
    overlong: Literal["drop", "cut"] = "drop"
    skip_bad_records: bool = False
    max_per_label: int | None = None
    """The most training examples that may have the same "label". The converter gives each record its label."""
    random_concat_ratio: float = 0.0
    share_prefixes: bool = True
    ignore_keys: Sequence[str] = ()
    data_split: str = "train"
    """The split to take if `data_path` is a folder that holds several. A script that evaluates gives "validation"."""
    data_version: Literal[1, 2] = 2
    reader_version: Literal[1, 2] = 2
    max_val_set_size: int | None = None
    kind: Kind = "answers"
    """What a record is read as: answers to train on, a pair of a chosen and a rejected answer, or a prompt alone.
    "labels" is KTO's data: pairs, or answers that are labelled good or bad. "ratings" is a reward model's: those or
    answers with a score, each rendered whole, as transformers' classifiers get it."""
    plain_text: bool = False
    keep_prompts: bool = False
    """Also keep each example's prompt and record, for `ChatData.prompts`. The kind "prompts" always does."""
    max_new_tokens: int = 0
    """For the kind "prompts": a prompt is too long unless this many more tokens fit in `seq_len`."""
    optional_prompt: bool = False
    """For the kind "prompts": a record may have none, because an environment or an agent writes it."""
    answer_turn: AnswerTurn = "last"

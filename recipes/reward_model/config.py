"""This recipe's flags."""

from typing import Any, ClassVar, Self

from pydantic import NonNegativeFloat, model_validator

from libs.data import ChatData
from libs.errors import UserError
from libs.finetuning import FinetuneSettings

_IMAGE_FLAGS = ("processor_kwargs", "fetch_images", "train_vision", "image_cache_gb")


class Settings(FinetuneSettings):
    """The flags for the model, LoRA, sharding and chat data are inherited. `train.py --help` lists them all."""

    data_path: str | None = None
    """Preference pairs, answers with a good or bad label, or answers with a score: files, folders or globs.
    a.jsonl:0.7,b.jsonl:0.3 mixes two files by weight. Without this flag, the run trains for 24 steps on a small
    built-in task. --global_batch_size counts records."""
    plain_text: bool = False
    """Join a prompt that is a string to its answer as it is, without the chat template."""
    center_weight: NonNegativeFloat = 0.0
    """For pairs: the weight of (chosen score + rejected score)², which keeps the scores around 0. Try 0.01."""

    run_kind = "reward"  # This gives the model the head `score`, in place of the one that predicts tokens.
    builtin_task_steps = 24
    sequences_per_example: ClassVar[int] = 2  # For --dry_run: a micro-batch always holds both answers of a pair.
    never_used = {
        "lora_dropout": "a reward model trains with all dropout off",
        "last_turn_only": "a conversation gets one score, at its end",
        **dict.fromkeys(_IMAGE_FLAGS, "a reward model reads no images"),
    }

    @model_validator(mode="after")
    def _check_data_flags(self) -> Self:
        if self.random_concat_ratio:
            raise ValueError("--random_concat_ratio joins examples, and each has a score of its own. Remove it")
        return self

    def load_data(self, tokenizer: Any) -> ChatData:
        """The tokenized training and validation records, which all judge answers in the same way."""
        data = ChatData(self.chat_options(self.data_path, kind="ratings"), tokenizer)
        if len(data.forms) > 1:
            forms = " and ".join(f"{form}s" for form in sorted(data.forms))
            raise UserError(f"The data has {forms}, which put scores on different scales. Train on one kind at a time.")
        if self.center_weight and data.forms != {"pair"}:
            raise UserError("--center_weight would have no effect: it is for pairs.")
        return data

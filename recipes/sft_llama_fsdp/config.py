"""This recipe's flags."""

from collections.abc import Sized
from typing import Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from libs.finetuning import FinetuneSettings
from original_flags import Nyt10Flags

_BUILTIN_TASK_STEPS = 20


class Settings(FinetuneSettings):
    """The flags for the model, LoRA, sharding and chat data are inherited. `train.py --help` lists them all."""

    data_path: str | None = None
    """The training data: files, folders or globs. a.jsonl:0.7,b.jsonl:0.3 mixes two files by weight. Without this
    flag, the run trains for 20 steps on a small built-in task."""
    relation_prompt: str = "listed"
    """The prompt for relation records: listed (which names all the relations), short, or a text file of your own."""
    max_per_relation: PositiveInt | None = None
    """Train on at most this many examples of each relation."""
    eval_only: bool = False
    """Do not train or write anything. Only print the validation scores of the model that the run would start from."""
    preview_tokens: NonNegativeInt = 0
    """Before and after training, log the model's answer to one example, with up to this many tokens. 0 is off."""

    originals = {"nyt10": Nyt10Flags}
    not_stored = FinetuneSettings.not_stored | {"eval_only"}
    free_on_resume = FinetuneSettings.free_on_resume | {"relation_prompt", "eval_only", "preview_tokens"}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.data_path is None and self.asks_about_relations:
            raise ValueError("--data_path is needed: a relation file in OpenNRE's format")
        if self.eval_only and not self.has_dev_data:
            raise ValueError("--eval_only needs --dev_path or --val_set_size")
        return self

    @property
    def asks_about_relations(self) -> bool:
        return self.relation_prompt != "listed" or self.max_per_relation is not None

    def total_steps(self, batches: Sized) -> int:
        if self.data_path is None and not (self.train_steps or self.num_epochs):
            return _BUILTIN_TASK_STEPS
        return super().total_steps(batches)

"""This recipe's flags."""

from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from libs.data import ChatData
from libs.finetuning import FinetuneSettings
from libs.parallel import launched_world_size


class Settings(FinetuneSettings):
    """The flags for the model, LoRA, sharding and chat data are inherited. `train.py --help` lists them all."""

    data_path: str | None = None
    """The preference pairs or, for --loss kto, also answers with a good or bad label: files, folders or globs.
    a.jsonl:0.7,b.jsonl:0.3 mixes two files by weight. Without this flag, the run trains for 24 steps on a small
    built-in task. --global_batch_size counts records."""
    plain_text: bool = False
    """Join a prompt that is a string to its answers as it is, without the chat template. Use this for a base model,
    or if your prompts already have the template applied."""
    loss: Literal["sigmoid", "ipo", "hinge", "simpo", "orpo", "kto"] = "sigmoid"
    """The preference loss. sigmoid is the original DPO. simpo and orpo use no reference model, and kto needs no
    pairs. losses.py has each formula."""
    beta: PositiveFloat = 0.1
    """The scale of the rewards. A higher value keeps the model closer to the reference. simpo usually needs 2 or more.
    In orpo, this is the weight of the odds-ratio term."""
    simpo_gamma: NonNegativeFloat = 0.5
    """The margin by which simpo wants the chosen answer's reward to lead."""
    desirable_weight: NonNegativeFloat = 1.0
    """In kto, the weight of a good answer's loss. Raise it if good answers are the rarer kind."""
    undesirable_weight: NonNegativeFloat = 1.0
    """In kto, the weight of a bad answer's loss. Raise it if bad answers are the rarer kind."""
    sft_weight: NonNegativeFloat | None = None
    """The weight of an added fine-tuning loss: the chosen answer's mean cross-entropy. The default is 1 for orpo, and
    0 for the other losses."""
    reference_model: str | None = None
    """The reference model: a model's folder or Hub name, an adapter, or a run. The default is the model as this run
    began."""

    run_kind = "dpo"
    builtin_task_steps = 24
    never_used = {"lora_dropout": "DPO trains with all dropout off"}
    sequences_per_example: ClassVar[int] = 2  # For --dry_run: a micro-batch always holds both answers of a pair.

    @model_validator(mode="after")
    def _check_data_flags(self) -> Self:
        if self.random_concat_ratio:
            raise ValueError("--random_concat_ratio joins examples, which pairs cannot be. Remove it")
        if self.loss == "kto" and self.batch_size_on(self.plan_ranks or launched_world_size()) == 1:
            raise ValueError("--loss kto compares the examples of a step. Give a --global_batch_size of at least 2")
        return self

    def unused(self) -> dict[str, str]:
        rules = [
            (not self.has_reference, "reference_model", f"--loss {self.loss} uses no reference model"),
            (self.loss != "simpo", "simpo_gamma", "it is for --loss simpo"),
            (self.loss != "kto", "desirable_weight", "it is for --loss kto"),
            (self.loss != "kto", "undesirable_weight", "it is for --loss kto"),
            (self.loss == "kto", "eval_micro_batch_size", "kto evaluates in steps like those that it trains in"),
        ]
        return super().unused() | {name: why for applies, name, why in rules if applies}

    @property
    def has_reference(self) -> bool:
        return self.loss not in ("simpo", "orpo")

    @property
    def chosen_weight(self) -> float:
        """--sft_weight, or its default."""
        return float(self.loss == "orpo") if self.sft_weight is None else self.sft_weight

    def load_data(self, tokenizer: Any) -> ChatData:
        """The tokenized training and validation examples."""
        return ChatData(self.chat_options(self.data_path, kind="labels" if self.loss == "kto" else "pairs"), tokenizer)

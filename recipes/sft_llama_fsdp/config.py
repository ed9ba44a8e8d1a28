"""This recipe's flags."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from libs.finetuning import FinetuneSettings, RewardFlags
from original_flags import Nyt10Flags

_SCORING = ("reward_weights", "max_new_tokens", "answer_turn")


class Settings(RewardFlags, FinetuneSettings):
    """The flags for the model, LoRA, sharding and chat data are inherited. `train.py --help` lists them all."""

    data_path: str | None = None
    """The training data: files, folders or globs. a.jsonl:0.7,b.jsonl:0.3 mixes two files by weight: in examples
    or, if one has plain text, in trained tokens. Without this flag, the run trains for 20 steps on a small built-in
    task."""
    relation_prompt: str = "listed"
    """The prompt for relation records: listed (which names all the relations), short, or a text file of your own."""
    max_per_relation: PositiveInt | None = None
    """Train on at most this many examples of each relation."""
    eval_only: bool = False
    """Do not train or write anything. Only print the validation scores of the model that the run would start from."""
    preview_tokens: NonNegativeInt = 0
    """Before and after training, log the model's answer to one example, with up to this many tokens. 0 is off."""
    reward: list[str] = []
    """At each evaluation, also answer the validation examples and log the mean score as eval_reward. This does not
    change the training. Give exact, last_number, math, tool_calls, FILE.py:FUNCTION or a reward model; several
    as a,b."""
    answer_turn: Literal["last", "tool_call"] = "last"
    """The assistant turn that --reward has the model generate: the last of each conversation, or the first that calls
    a tool. tool_call leaves out the conversations that call none."""

    run_kind = "sft"
    builtin_task_steps = 20
    originals = {"nyt10": Nyt10Flags}
    not_stored = FinetuneSettings.not_stored | {"eval_only"}
    free_on_resume = FinetuneSettings.free_on_resume | {
        *("relation_prompt", "eval_only", "preview_tokens", "reward", *_SCORING)
    }

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.data_path is None and self.asks_about_relations:
            raise ValueError("--data_path is needed: a relation file in OpenNRE's format")
        if self.eval_only and not self.has_dev_data:
            raise ValueError("--eval_only needs --dev_path or --val_set_size")
        return self

    def unused(self) -> dict[str, str]:
        rules = [
            (not self.reward, _SCORING, "add --reward"),
            (not self.has_dev_data, ("reward", *_SCORING), "add --dev_path or --val_set_size"),
            (self.eval_only, ("reward", *_SCORING), "to score a model without training it, use `ladle generate`"),
        ]
        return super().unused() | {name: why for applies, names, why in rules if applies for name in names}

    @property
    def asks_about_relations(self) -> bool:
        return self.relation_prompt != "listed" or self.max_per_relation is not None

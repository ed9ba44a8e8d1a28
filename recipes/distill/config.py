"""This recipe's flags."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from libs.data import ChatData
from libs.finetuning import EpisodeFlags, TeacherSettings

_BUILTIN_TASK_NEW_TOKENS = 16


class Settings(EpisodeFlags, TeacherSettings):
    """The flags for both models, LoRA, sharding and chat data are inherited. `train.py --help` lists them all."""

    data_path: str | None = None
    """The prompts or, with --on_policy below 1, the fine-tuning records: files, folders or globs. Without this flag,
    the run trains for 30 steps on a small built-in task, with --max_new_tokens 16, or on the tasks that an
    --environment or an --agent makes up."""
    plain_text: bool = False
    """Continue a prompt that is a string as it is, without the chat template. Use this for a base model, or if your
    prompts already have the template applied."""
    loss: Literal["reverse_kl", "forward_kl", "jsd"] = "reverse_kl"
    """The divergence between the student's and the teacher's distributions. losses.py has each formula."""
    beta: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The teacher's share of the mixture in jsd. Near 0 that loss acts as forward_kl, and near 1 as reverse_kl."""
    temperature: PositiveFloat = 1.0
    """Both models' logits are divided by this in the loss, and the student samples at this temperature."""
    on_policy: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The share of examples whose answer the student samples. The others use the data's answers."""
    max_new_tokens: Annotated[int, Field(ge=1, le=2**20)] = 256
    """The most tokens in a sampled answer."""

    run_kind = "distill"
    builtin_task_steps = 30
    never_used = {
        "lora_dropout": "distillation trains with all dropout off",
        "wandb_log_samples": "the log shows the best and the worst answer by reward, and distillation has no rewards",
    }

    @model_validator(mode="before")
    @classmethod
    def _fit_builtin_task(cls, values: Any) -> Any:
        samples_builtin_task = not any(map(values.get, ("data_path", "environment", "agent")))
        samples_builtin_task &= str(values.get("on_policy")) not in ("0", "0.0")
        return {"max_new_tokens": _BUILTIN_TASK_NEW_TOKENS} | values if samples_builtin_task else values

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.on_policy and self.max_new_tokens >= self.seq_len:
            raise ValueError(f"--seq_len {self.seq_len} must have room for the prompt and --max_new_tokens")
        if self.on_policy and (self.overlong == "cut" or self.random_concat_ratio):
            raise ValueError("a prompt cannot be cut or joined to another. Remove --overlong and --random_concat_ratio")
        if self.has_episodes and self.on_policy < 1:
            raise ValueError(
                "episodes need --on_policy 1. For stored ones, leave out --tools, --environment and --agent"
            )
        if self.plain_text and self.on_policy < 1:
            raise ValueError('--plain_text is for --on_policy 1. To train on text as it is, give records a "text" key')
        return self

    def unused(self) -> dict[str, str]:
        rules = [
            (self.loss != "jsd", "beta", "it is for --loss jsd"),
            (not self.on_policy, "max_new_tokens", "nothing is sampled with --on_policy 0"),
            (self.on_policy == 1, "last_turn_only", "only the sampled answer is trained"),
        ]
        return super().unused() | {name: why for applies, name, why in rules if applies}

    def load_data(self, tokenizer: Any) -> ChatData:
        """The tokenized training and validation examples. They need answers unless the student samples them all."""
        kind = "prompts" if self.on_policy == 1 else "answers"
        options = {"kind": kind, "keep_prompts": self.on_policy > 0, "optional_prompt": self.writes_prompts}
        return ChatData(self.chat_options(self.data_path, **options), tokenizer)

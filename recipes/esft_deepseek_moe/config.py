"""The recipe's flags, and the translation of the original train_ep.py's."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, SecretStr, model_validator

from libs.data import read_yaml
from libs.errors import UserError
from libs.training import ChatTrainSettings, Flags, OriginalFlags
from toy import DEFAULT_STEPS

_TOP_P = {"token": 0.2, "gate": 0.1}


class SelectionFlags(Flags):
    """How experts are chosen: for train.py and select_experts.py."""

    selection: Literal["scored", "random", "all"] = "scored"
    """scored is ESFT. The paper's baselines: random takes as many experts in each layer, by seed; all takes all."""
    score_function: Literal["token", "gate"] = "token"
    """token is an expert's share of the routing choices; gate is its mean gate weight."""
    top_p: PositiveFloat | None = None
    """Each layer's experts are taken, best first, until their scores sum to this: 0.2 for token, 0.1 for gate."""
    score_tokens: PositiveInt = 131072
    """About how many of the task's tokens the scores come from."""
    train_shared_experts: bool = False
    """Also train the experts that every token visits."""
    train_non_expert_modules: bool = False
    """Also train all that is no expert: attention, norms, embeddings and the routers."""

    @model_validator(mode="after")
    def _check_top_p(self) -> Self:
        if self.score_function == "token" and self.threshold > 1:
            raise ValueError(f"--top_p {self.top_p} is over 1, which is the sum of a layer's token scores")
        return self

    @property
    def threshold(self) -> float:
        return self.top_p or _TOP_P[self.score_function]

    def unused(self) -> dict[str, str]:
        names = ("score_function", "top_p", "score_tokens") if self.selection == "all" else ()
        return super().unused() | dict.fromkeys(names, "--selection all needs no scores")


class _TrainConfig(pydantic.BaseModel):
    """The original's YAML, with the values of the one that it ships."""

    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    seed: NonNegativeInt = 5934875
    seq_length: PositiveInt = 4096
    per_device_batch_size: PositiveInt = 1
    n_device: PositiveInt = 8  # The original never reads it: the launcher decides.
    optim: Literal["adamw_torch_fused", "adamw_torch"] = "adamw_torch_fused"
    steps: PositiveInt = 500
    learning_rate: PositiveFloat = 1e-5
    weight_decay: NonNegativeFloat = 0.1
    warmup_steps: NonNegativeInt = 0
    logging_steps: PositiveInt = 10
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.95
    random_concat_ratio: Annotated[float, Field(ge=0, le=1)] = 0.2
    eval_steps: NonNegativeInt = 100
    save_steps: NonNegativeInt = 100
    gradient_checkpointing: bool = True
    gradient_accumulation_steps: PositiveInt = 16
    max_grad_norm: NonNegativeFloat = 1.0
    ep_size: PositiveInt = 2


# The keys of that YAML which Ladle calls something else. The others keep their names.
_RENAMED_KEYS = {
    "seq_length": "seq_len",
    "per_device_batch_size": "micro_batch_size",
    "steps": "train_steps",
    "logging_steps": "log_interval",
    "eval_steps": "eval_interval",
    "save_steps": "save_interval",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_accumulation_steps": "full_micro_batches",
    "max_grad_norm": "grad_clip",
}


class TrainEpFlags(OriginalFlags):
    """DeepSeek's train_ep.py. Its --base_model_path, --expert_config and --output_dir are Ladle's too."""

    train_dataset: str | None = None
    """A path, or a name for datasets/train/NAME.jsonl."""
    train_config: str | None = None
    """The original's YAML file."""
    wandb_api_key: SecretStr | None = None
    """Logs the run to Weights & Biases. The key is never written anywhere."""

    def translate(self, world_size: int) -> dict[str, Any]:
        keys = self._read_train_config().model_dump(exclude={"n_device", "optim"})
        values = {_RENAMED_KEYS.get(name, name): value for name, value in keys.items()}
        if name := self.train_dataset:
            is_path = Path(name).exists() or any(sign in name for sign in "/.*")
            values["train_dataset"] = name if is_path else f"datasets/train/{name}.jsonl"
        if self.wandb_api_key:
            os.environ["WANDB_API_KEY"] = self.wandb_api_key.get_secret_value()
            values["wandb_project"] = os.environ.get("WANDB_PROJECT", "huggingface")  # As under the Trainer.
        return values

    def _read_train_config(self) -> _TrainConfig:
        if self.train_config is None:
            return _TrainConfig()
        keys = read_yaml(self.train_config, raw=True)
        if not isinstance(keys, dict):
            raise UserError(f"--train_config {self.train_config}: should hold `name: value` lines.")
        values = {str(name).strip().lower(): value for name, value in keys.items()}
        if len(values) < len(keys):
            raise UserError(f"--train_config {self.train_config}: gives a setting twice, under two spellings.")
        try:
            return _TrainConfig.model_validate({"ep_size": 1} | values)
        except pydantic.ValidationError as faults:
            fault = faults.errors()[0]
        unknown = f"is not one of {', '.join(_TrainConfig.model_fields)}"
        cause = unknown if fault["type"] == "extra_forbidden" else f'is "{fault["input"]}": {fault["msg"].lower()}'
        raise UserError(f"--train_config {self.train_config}: {fault['loc'][0]} {cause}.")


class Settings(SelectionFlags, ChatTrainSettings):
    base_model_path: str | None = None
    """A mixture of experts: a folder, or a name on the Hugging Face Hub. By default a toy, pretrained on the spot."""
    toy_steps: PositiveInt = DEFAULT_STEPS
    """How long the toy base model is pretrained, once."""
    train_dataset: str | None = None
    """The task: files, folders or globs. By default the built-in one, writing a function's docstring."""
    general_dataset: str | None = None
    """Data to measure forgetting on, and to mix in. By default Python's own documentation and source."""
    general_weight: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the training examples that are general. The paper has 0.5."""
    expert_config: str | None = None
    """A JSON file that says what trains. Without it, the experts are scored on the task and selected."""
    balance_loss_weight: NonNegativeFloat | None = None
    """The weight of the balance loss, which applies when the routers train. By default the model's own."""
    ep_size: PositiveInt = 1
    """How many ranks share one copy of the experts. The number of ranks is a multiple of it."""
    full_micro_batches: PositiveInt | None = None
    """Another way to give the global batch: as many examples as fill this many micro-batches on each rank."""
    export_best: bool = False
    """Make the adapter from the best of the steps that were both evaluated and saved, instead of from the last."""
    learning_rate: PositiveFloat = 3e-5
    """The schedule's peak. The toy's default is 1e-2."""

    originals = {"deepseek_v2_lite": TrainEpFlags}
    alternatives = (
        *ChatTrainSettings.alternatives,
        (("global_batch_size", "gradient_accumulation_steps"), ("full_micro_batches",)),
    )
    not_stored = ChatTrainSettings.not_stored | {"full_micro_batches"}
    # A continued run checks these by what they name: the data's tokens, the base's weights, the trained experts.
    free_on_resume = ChatTrainSettings.free_on_resume | {
        *("base_model_path", "train_dataset", "general_dataset", "expert_config"),
        *("ep_size", "full_micro_batches", "export_best"),
    }

    @model_validator(mode="before")
    @classmethod
    def _toy_learns_faster(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values if values.get("base_model_path") else {"learning_rate": 1e-2} | values

    def unused(self) -> dict[str, str]:
        unused = super().unused() | {"export_dtype": "an adapter is always float32. Give it to merge.py"}
        if self.base_model_path:
            unused["toy_steps"] = "--base_model_path gives the base model"
        if self.expert_config:
            unused |= dict.fromkeys(SelectionFlags.model_fields, "--expert_config says what trains")
        if not (self.expert_config or self.train_non_expert_modules or self.init_from):
            unused["balance_loss_weight"] = "the routers are frozen. Add --train_non_expert_modules"
        if not (self.eval_interval and self.save_interval):
            unused["export_best"] = "only the last step is evaluated and saved. Set --eval_interval and --save_interval"
        if not (self.dev_path or self.val_set_size):
            why = "the task has no validation data. Add --val_set_size or --dev_path"
            unused |= dict.fromkeys(("export_best", "eval_interval"), why)
        return unused

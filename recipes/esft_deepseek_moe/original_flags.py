"""The command line of DeepSeek's train_ep.py, which this recipe can replace.

`--config deepseek_v2_lite` accepts these flags, and translates them into the settings in config.py.
"""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, SecretStr

from libs.data import read_yaml
from libs.errors import UserError
from libs.training import OriginalFlags


class _TrainConfig(pydantic.BaseModel):
    """The keys of train_ep.py's YAML file. The defaults are those of its configs/base.yaml."""

    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    seed: NonNegativeInt = 5934875
    seq_length: PositiveInt = 4096
    per_device_batch_size: PositiveInt = 1
    n_device: PositiveInt = 8  # train_ep.py never reads this: the launcher sets the number of ranks.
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


# Ladle's flag for each YAML key that has another name here.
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
    """The flags of train_ep.py. Its --base_model_path, --expert_config and --output_dir are in config.py."""

    train_dataset: str | None = None
    """The training data: a path, or a NAME that stands for datasets/train/NAME.jsonl."""
    train_config: str | None = None
    """A YAML file of train_ep.py's, such as its configs/base.yaml."""
    wandb_api_key: SecretStr | None = None
    """Log the run to Weights & Biases with this key. The key is never written to disk."""

    def translate(self, world_size: int) -> dict[str, Any]:
        keys = self._read_train_config().model_dump(exclude={"n_device", "optim"})
        values = {_RENAMED_KEYS.get(name, name): value for name, value in keys.items()}
        if name := self.train_dataset:
            is_path = Path(name).exists() or any(sign in name for sign in "/.*")
            values["train_dataset"] = name if is_path else f"datasets/train/{name}.jsonl"
        if self.wandb_api_key:
            os.environ["WANDB_API_KEY"] = self.wandb_api_key.get_secret_value()
            values["wandb_project"] = os.environ.get("WANDB_PROJECT", "huggingface")  # The Trainer's default.
        return values

    def _read_train_config(self) -> _TrainConfig:
        if self.train_config is None:
            return _TrainConfig()
        keys = read_yaml(Path(self.train_config).expanduser(), raw=True)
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

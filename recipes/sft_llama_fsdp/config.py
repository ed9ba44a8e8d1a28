"""This recipe's flags, and the NYT10 script's, which the nyt10 preset translates into them."""

import logging
from collections.abc import Sized
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from libs.data import read_json
from libs.errors import UserError
from libs.finetuning import FinetuneSettings
from libs.models import Adapter
from libs.training import OriginalFlags, open_checkpoint

logger = logging.getLogger(__name__)

_BUILTIN_TASK_STEPS = 20


class Nyt10Flags(OriginalFlags):
    """The flags that differ from Ladle's, or that decide another's meaning. The rest are in nyt10.yaml."""

    base_model: str = "meta-llama/Llama-2-7b-hf"
    """A model's folder, or its name on the Hugging Face Hub."""
    data_path: str
    """A relation file in OpenNRE's format."""
    output_dir: str | None = None
    """The run's folder, and the model's."""
    do_train: bool = True
    """With false, only evaluate."""
    do_eval: bool | None = None
    """Hold out examples, and evaluate at every save. Either of the next two flags implies it."""
    val_set_size: NonNegativeInt = 1000
    """How many examples --do_eval holds out."""
    eval_batch_size: PositiveInt = 4
    """The micro-batch of evaluation."""
    gradient_checkpointing: bool = True
    """Recompute each block in backward."""
    save_steps: PositiveInt = 500
    """Steps between checkpoints."""
    lr_scheduler_type: Literal["cosine", "linear", "constant", "constant_with_warmup"] = "cosine"
    """As in the Hugging Face Trainer, constant has no warm-up."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.06
    """The share of the run over which the rate rises from 0."""
    fsdp: str | None = "shard_grad_op auto_wrap offload"
    """full_shard, shard_grad_op, hybrid_shard or no_shard, with offload or not."""
    fsdp_config: str | None = None
    """A Hugging Face Trainer FSDP JSON. Its wrap class and activation checkpointing are honoured."""
    deepspeed_config: str | None = None
    """A DeepSpeed JSON, instead of FSDP. Values may be "auto"."""
    resume_from_checkpoint: str | None = None
    """A checkpoint, or a final adapter."""

    renames = {
        **{name: name for name in ("base_model", "data_path", "output_dir", "warmup_ratio", "deepspeed_config")},
        "gradient_checkpointing": "activation_checkpointing",
        "save_steps": "save_interval",
    }

    def translate(self, world_size: int) -> dict[str, Any]:
        values = super().translate(world_size)
        values["lr_scheduler"] = self.lr_scheduler_type.removesuffix("_with_warmup")
        if self.lr_scheduler_type == "constant":
            if "warmup_ratio" in self.model_fields_set and self.warmup_ratio:
                logger.warning("--warmup_ratio has no effect. For a warm-up, use constant_with_warmup.")
            values["warmup_ratio"] = 0.0
        if "fsdp" in self.model_fields_set or not self.deepspeed_config:
            values["fsdp"] = self.fsdp
        return values | self._evaluation() | self._fsdp_options() | self._resumption()

    def _evaluation(self) -> dict[str, Any]:
        sizes = sorted(self.model_fields_set & {"val_set_size", "eval_batch_size"})
        if self.do_eval or (self.do_eval is None and sizes):
            values = {"val_set_size": self.val_set_size, "eval_micro_batch_size": self.eval_batch_size}
            return values | {"eval_interval": self.save_steps, "eval_only": not self.do_train}
        if not self.do_train:
            raise UserError("--do_train false leaves nothing to do. Add --do_eval true.")
        for name in sizes:
            logger.warning("--%s has no effect with --do_eval false.", name)
        return {}

    def _fsdp_options(self) -> dict[str, Any]:
        if not self.fsdp_config:
            return {}
        if self.deepspeed_config or not self.fsdp:
            raise UserError("--fsdp_config is for --fsdp, and this run does not use FSDP. Leave it out.")
        document = read_json(Path(self.fsdp_config))
        if not isinstance(document, dict):
            raise UserError(f"{self.fsdp_config}: should hold one JSON object of FSDP options.")
        values = {}
        for key, value in document.items():
            if key.removeprefix("fsdp_") == "transformer_layer_cls_to_wrap":
                values["fsdp_wrap"] = value.split(",") if isinstance(value, str) else value
            elif key.removeprefix("fsdp_") == "activation_checkpointing":
                values["activation_checkpointing"] = self.gradient_checkpointing or value
            else:
                logger.warning('%s: "%s" has no effect under FSDP2.', self.fsdp_config, key)
        return values

    def _resumption(self) -> dict[str, Any]:
        if not self.resume_from_checkpoint:
            return {}
        path = Path(self.resume_from_checkpoint).expanduser()
        if self.output_dir and self.do_train:
            run = Path(self.output_dir).expanduser().resolve()
            if (run / "run.yaml").exists() and run in (path.resolve(), path.resolve().parent.parent):
                if open_checkpoint(path).step != open_checkpoint(run).step:
                    raise UserError(f"{run} has gone on past {path}. To branch from it, use another --output_dir.")
                return {}  # A run continues from its own newest checkpoint without being told.
        if Adapter.is_in(path):
            return {"lora_adapter": str(path)}
        if (path / "config.json").exists() and not (path / "run.yaml").exists():
            logger.warning("%s is a Trainer checkpoint: its weights carry over, its optimizer and step do not.", path)
            return {"base_model": str(path)}
        return {"init_from": str(path)}


class Settings(FinetuneSettings):
    """The flags for the model, LoRA, sharding and chat data are inherited. `train.py --help` lists them all."""

    data_path: str | None = None
    """The training data: files, folders or globs. a.jsonl:0.7,b.jsonl:0.3 mixes two files by weight. Without this
    flag, the run trains for 20 steps on a small built-in task."""
    relation_prompt: str = "listed"
    """How a relation record is asked: listed (it names the relations), short, or a text file of your own."""
    max_per_relation: PositiveInt | None = None
    """Train on at most this many examples of each relation."""
    eval_only: bool = False
    """Train and write nothing: print the held-out scores of the model that the run would start from."""
    preview_tokens: NonNegativeInt = 0
    """Log the held-out loss, and an answer of up to this many tokens, before and after training; 0 is off."""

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

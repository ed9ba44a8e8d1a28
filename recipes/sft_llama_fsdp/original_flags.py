"""The flags of the NYT10 script. `--config nyt10` accepts them, and translates them to this recipe's flags."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from libs.data import read_json
from libs.errors import UserError
from libs.models import Adapter
from libs.training import OriginalFlags, open_checkpoint

logger = logging.getLogger(__name__)


class Nyt10Flags(OriginalFlags):
    """The NYT10 script's flags whose name or meaning differs from Ladle's. Its other defaults are in nyt10.yaml."""

    base_model: str = "meta-llama/Llama-2-7b-hf"
    """A model's folder, or its name on the Hugging Face Hub."""
    data_path: str
    """A relation file in OpenNRE's format."""
    output_dir: str | None = None
    """The folder for the run and the final model."""
    do_train: bool = True
    """With false, nothing is trained and the model is only evaluated."""
    do_eval: bool | None = None
    """Hold out examples, and evaluate at every checkpoint. --val_set_size or --eval_batch_size also turns this on."""
    val_set_size: NonNegativeInt = 1000
    """How many examples --do_eval holds out."""
    eval_batch_size: PositiveInt = 4
    """The micro-batch size for evaluation."""
    gradient_checkpointing: bool = True
    """Save memory by recomputing each block's activations in the backward pass."""
    save_steps: PositiveInt = 500
    """The number of steps between checkpoints."""
    lr_scheduler_type: Literal["cosine", "linear", "constant", "constant_with_warmup"] = "cosine"
    """The learning rate schedule. As in the Hugging Face Trainer, constant has no warm-up."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.06
    """The fraction of the run over which the learning rate rises from 0."""
    fsdp: str | None = "shard_grad_op auto_wrap offload"
    """The FSDP strategy: full_shard, shard_grad_op, hybrid_shard or no_shard. Add the word offload for CPU offload."""
    fsdp_config: str | None = None
    """The Hugging Face Trainer's FSDP JSON file. Only the class to wrap and activation checkpointing are used."""
    deepspeed_config: str | None = None
    """A DeepSpeed JSON file, to train with ZeRO instead of FSDP. Its values may be "auto"."""
    resume_from_checkpoint: str | None = None
    """A checkpoint to continue from, or a finished adapter to train further."""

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
        document = read_json(Path(self.fsdp_config).expanduser())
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
                return {}  # A run always continues from its own newest checkpoint.
        if Adapter.is_in(path):
            return {"lora_adapter": str(path)}
        if (path / "config.json").exists() and not (path / "run.yaml").exists():
            logger.warning("%s is a Trainer checkpoint: its weights carry over, its optimizer and step do not.", path)
            return {"base_model": str(path)}
        return {"init_from": str(path)}

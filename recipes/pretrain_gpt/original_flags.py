"""The command lines of two scripts that this recipe can replace: Stanford CS336's and LightGPT's.

`--config cs336` and `--config lightgpt` accept these flags, and translate them into the settings in config.py.
"""

import logging
import math
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt

from libs.errors import UserError
from libs.training import ComputeType, OriginalFlags, read_run_file
from originals import read_lightgpt

logger = logging.getLogger(__name__)

_Probability = Annotated[float, Field(ge=0, lt=1)]
_LIGHTGPT_SIZES = ("d_model", "num_heads", "num_layers", "d_ff")


class CS336Flags(OriginalFlags):
    """The flags of Stanford CS336's train.py that differ from Ladle's. cs336.yaml has the defaults of the rest."""

    context_length: PositiveInt = 512
    batch_size: PositiveInt = 128
    gradient_accumulation_steps: PositiveInt = 1
    attn_pdrop: _Probability | None = None
    residual_pdrop: _Probability | None = None
    eval_iters: PositiveInt = 200
    """The number of batches in an evaluation, each of --batch_size sequences."""
    lr_scheduler: Literal["cosine", "constant"] = "cosine"
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.01
    """The fraction of the run that the cosine schedule spends on warm-up. The constant schedule has no warm-up."""
    device: str = "auto"
    dtype: ComputeType = "auto"
    """The compute dtype on a GPU. On a CPU this preset always computes in float32."""

    renames = {
        "context_length": "seq_len",
        "batch_size": "micro_batch_size",
        "gradient_accumulation_steps": "gradient_accumulation_steps",
        "attn_pdrop": "attention_dropout",
        "residual_pdrop": "dropout",
        "lr_scheduler": "lr_scheduler",
        "device": "device",
    }

    def translate(self, world_size: int) -> dict[str, Any]:
        on_cpu = self.device == "cpu" or (self.device == "auto" and not torch.cuda.is_available())
        if on_cpu and self.dtype not in ("auto", "float32"):
            logger.warning("Like the CS336 script, this preset computes in float32 on a CPU, not in %s.", self.dtype)
        if self.lr_scheduler == "constant" and "warmup_ratio" in self.model_fields_set:
            logger.warning("Like the CS336 script, this preset gives the constant schedule no warm-up.")
        values = super().translate(world_size) | {
            "dtype": "float32" if on_cpu else self.dtype,
            "warmup_ratio": self.warmup_ratio if self.lr_scheduler == "cosine" else None,
            "eval_iters": math.ceil(self.eval_iters / (self.gradient_accumulation_steps * world_size)),
        }
        return values | ({"attention_dropout": 0.0} if self.residual_pdrop and not self.attn_pdrop else {})


class LightGPTFlags(OriginalFlags):
    """The flags of LightGPT's pretrain.py that differ from Ladle's. lightgpt.yaml has the defaults of the rest."""

    dataset_subset: Literal["sample-10BT", "sample-100BT", "sample-350BT"] | None = "sample-10BT"
    """The subset of FineWeb to train on. None means all of FineWeb."""
    token_encoding: Literal["r50k_base", "p50k_base", "cl100k_base", "o200k_base"] = "r50k_base"
    dataset_path: str = "./datasets"
    num_dataset_processes: PositiveInt = 8
    batch_size: PositiveInt = 1
    gradient_accumulation_steps: PositiveInt = 128
    """The number of batches in an optimizer step, counted over all ranks together."""
    tokens_per_sample: PositiveInt = 1024
    samples_per_epoch: PositiveInt = 4096
    """The number of sequences in what LightGPT calls an epoch. An evaluation uses the same number."""
    num_epochs: PositiveInt = 1686
    """The length of the run, in epochs of --samples_per_epoch sequences."""
    rms_decay: Annotated[float, Field(le=0)] = -0.8
    low_memory_optimizer: bool = False
    max_gradient_norm: NonNegativeFloat = 1.0
    embedding_dimensions: PositiveInt = 1024
    num_attention_heads: PositiveInt = 16
    num_hidden_layers: PositiveInt = 24
    feed_forward_ratio: Literal[1, 2, 4] = 4
    eval_interval: PositiveInt = 10
    """The number of epochs between evaluations."""
    checkpoint_interval: PositiveInt = 20
    """The number of epochs between checkpoints."""
    checkpoint_path: str = "./checkpoints/checkpoint.pt"
    """The LightGPT checkpoint that --resume reads. Ladle never writes to this file. For NAME.pt, the run is saved in a
    folder called NAME-run beside it."""
    resume: bool = False
    """Continue from the run folder's newest checkpoint, or from --checkpoint_path if the folder has none."""
    output_dir: str | None = None
    run_dir_path: str | None = None

    renames = {
        "token_encoding": "tokenizer",
        "dataset_path": "fineweb_dir",
        "num_dataset_processes": "fineweb_workers",
        "batch_size": "micro_batch_size",
        "tokens_per_sample": "seq_len",
        "rms_decay": "adafactor_beta2_decay",
        "low_memory_optimizer": "adafactor_low_memory",
        "max_gradient_norm": "grad_clip",
        "embedding_dimensions": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "feed_forward_ratio": "d_ff_ratio",
        "output_dir": "output_dir",
        "run_dir_path": "tensorboard_dir",
    }

    def translate(self, world_size: int) -> dict[str, Any]:
        global_batch_size = self.batch_size * self.gradient_accumulation_steps
        epoch = max(1, self.samples_per_epoch // global_batch_size)
        file = Path(self.checkpoint_path).expanduser()
        folder = Path(self.output_dir or file.with_name(f"{file.stem}-run")).expanduser()
        values = super().translate(world_size) | {
            "output_dir": str(folder),
            "fineweb_subset": self.dataset_subset or "all",
            "fineweb_test_documents": 2 * self.samples_per_epoch,
            "global_batch_size": global_batch_size,
            "train_steps": self.num_epochs * epoch,
            "lightgpt_epoch_steps": epoch,
            "eval_interval": self.eval_interval * epoch,
            "eval_iters": epoch,
            "save_interval": self.checkpoint_interval * epoch,
        }
        return values | (self._resumed(file, folder) if self.resume else {})

    def _resumed(self, file: Path, folder: Path) -> dict[str, Any]:
        """The settings that --resume implies: the file to start from, and the model sizes that no flag gave."""
        if any(folder.glob("checkpoints/step-*")):
            stored = read_run_file(folder)[0]
            values = {name: stored[name] for name in ("init_from", "tokenizer", "vocab_size", *_LIGHTGPT_SIZES)}
        elif file.is_file():
            saved = read_lightgpt(file)
            values = {name: getattr(saved.config, name) for name in _LIGHTGPT_SIZES} | {"init_from": str(file)}
            values |= {"tokenizer": saved.usable_encoding, "vocab_size": saved.config.vocab_size}
        else:
            raise UserError(f"--resume: there is no {file}, and no checkpoint in {folder}.")
        values["d_ff_ratio"] = values.pop("d_ff") // values["d_model"]
        given = {self.renames.get(name) for name in self.model_fields_set}
        return {name: value for name, value in values.items() if name not in given}

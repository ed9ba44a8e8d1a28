"""The mean of several checkpoints, as one checkpoint that an export can read. It reads one weight at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pydantic
import torch
from torch import Tensor

from libs.errors import UserError
from libs.models.weight_files import LazyTensors
from libs.training.checkpoints.checkpoint import Checkpoint
from libs.training.flags.parsing import Flags
from libs.training.flags.settings import TrainSettings
from libs.training.run.file import RUN_FILE
from libs.training.run.kind import open_checkpoint_of

# Runs may differ in how they trained, on what data and on which layout. Any other setting may change what their
# weights mean.
_MAY_DIFFER = {
    *TrainSettings.model_fields,
    *("train_path", "anneal_path", "choice_path", "data_path", "train_dataset", "general_dataset"),
    *("fsdp", "fsdp_size", "fsdp_wrap", "deepspeed_config", "ddp_sharding_level", "shard_teacher"),
    *("dp_size", "tp_size", "pp_size", "cp_size", "ep_size", "pp_engine", "pp_chunks", "cpu_threads"),
    *("share_prefixes", "activation_offload", "eval_micro_batch_size"),
}


class AverageFlags(Flags):
    """The flags with which an export script names its weights."""

    checkpoint: str
    average: bool = False
    """Export the mean of the checkpoints that --checkpoint lists, as a,b,c. A run's folder stands for its newest."""

    @pydantic.model_validator(mode="after")
    def _check_count(self) -> Self:
        if self.average and not ("," in self.checkpoint and all(self.checkpoint.split(","))):
            raise UserError("--average needs two or more checkpoints, written as --checkpoint a,b,c.")
        if "," in self.checkpoint and not (self.average or Path(self.checkpoint).expanduser().exists()):
            raise UserError(f"{self.checkpoint} does not exist. To export the mean of a list, add --average.")
        return self


@dataclass(frozen=True)
class Average(Checkpoint):
    """Everything but the weights and the buffers is that of the part with the highest step."""

    parts: tuple[Checkpoint, ...]
    lora_rank: int = 0
    """Set this to the parts' rank, if they trained LoRA adapters."""

    @classmethod
    def open(cls, paths: str, *kinds: str) -> Self:
        """`paths` are separated by commas, and must be of runs of one of `kinds`."""
        parts = sorted((open_checkpoint_of(path, *kinds) for path in paths.split(",")), key=lambda part: part.step)
        last = parts[-1]
        for part in parts:
            # One run is one model, though it may have continued in a release with more flags.
            is_one_run = part.run_dir == last.run_dir and (last.run_dir / RUN_FILE).exists()
            compared = set() if is_one_run else part.settings.keys() | last.settings.keys()
            names = sorted(compared - _MAY_DIFFER)
            differing = [f"--{name}" for name in names if part.settings.get(name) != last.settings.get(name)]
            if differing or part.weights().keys() != last.weights().keys():
                what = ", ".join(differing) or "the weights that they trained"
                raise UserError(
                    f"--average: {part.path} and {last.path} are not the same model. They differ in {what}."
                )
        return cls(**vars(last), parts=tuple(parts))

    @property
    def steps(self) -> list[int]:
        return [part.step for part in self.parts]

    def weights(self, dtype: torch.dtype = torch.float32) -> Mapping[str, Tensor]:
        """LoRA's factors come side by side, and need an adapter of `len(parts)` times the rank, at the same scale."""
        return self._mean([part.weights(dtype) for part in self.parts])

    def buffers(self) -> Mapping[str, Tensor]:
        return self._mean([part.buffers() for part in self.parts])

    def _mean(self, parts: list[Mapping[str, Tensor]]) -> Mapping[str, Tensor]:
        def read(name: str) -> Tensor:
            tensors = [part[name] for part in parts]
            if len({tensor.shape for tensor in tensors}) > 1:
                raise UserError(f"--average: the checkpoints differ in the shape of {name}.")
            # mean(B) @ mean(A) is not the mean of the products. [B1 B2] / 2 @ [A1; A2] is.
            if ".lora_B." in name or ".lora_embedding_B." in name:
                return torch.cat(tensors, dim=1) / len(tensors)
            if ".lora_" in name:  # For a stack of experts, A is [experts * rank, n], and B is [m, rank * experts].
                return torch.cat([each.unflatten(0, (-1, self.lora_rank)) for each in tensors], dim=1).flatten(0, 1)
            return sum(tensors[1:], tensors[0]) / len(tensors) if tensors[0].is_floating_point() else tensors[-1]

        return LazyTensors(parts[0], read)

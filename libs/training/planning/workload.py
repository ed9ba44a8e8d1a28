"""What the planner is told about a job, as plain values."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Workload:
    """Each field is the flag or the property of the same name in a recipe's settings. A recipe that lacks one gets
    the default here, which turns the feature off."""

    folder: Path
    """The recipe's folder."""
    seq_len: int
    micro_batch_size: int
    optimizer: str
    adafactor_low_memory: bool
    activation_checkpointing: bool
    compile: bool
    activation_offload: bool = False
    fp8: bool = False
    share_prefixes: bool | None = None
    """None for a recipe whose rows are plain sequences, and not packed examples."""

    lora_rank: int = 0
    lora_dropout: float = 0
    quantize: str | None = None
    frozen_copies: float = 0
    """The number of frozen models of the same size beside the trained one."""
    teacher_shapes: Callable[[Any], Any] | None = None
    """Gives the `Shapes`, in a compute type, of a frozen model that scores every token."""
    teacher_quantize: str | None = None
    shard_teacher: bool = False
    sequences_per_example: int = 1
    """How many sequences of `seq_len` must be in one micro-batch together, such as the two of a preference pair."""

    dp_size: int | None = None
    tp_size: int = 1
    pp_size: int = 1
    cp_size: int = 1
    ep_size: int | None = None
    """None for a recipe that has no expert parallelism."""
    pp_engine: Any = "1f1b"
    fsdp: bool | str | None = None
    fsdp_size: int | None = None
    sharding: str | None = None
    """One of `libs.parallel.Sharding`. By default it is full_shard if `fsdp` is on."""
    offload: bool = False
    deepspeed_file: str | None = None

"""A job as the planner sees it: a model's shapes, a device, and the layout of a `Workload`."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch

from libs.errors import UserError
from libs.models.tiling import CPU_TILE, GPU_TILE
from libs.parallel import Stage, launched_world_size, split_layers
from libs.parallel.pipeline import schedule_length
from libs.training.flags.settings import TrainSettings, choose_dtype
from libs.training.planning.machines import ANY_GPU, Device, find_gpu, real_device
from libs.training.planning.shapes import FP32, Block, Shapes, Weights
from libs.training.zero.config import zero_config

RANKS_PER_NODE = 8

Stages = Callable[[Any], list[Stage]]
"""`stages(settings)` gives the pipeline's stages, or raises a `UserError` if the recipe would refuse that layout."""


def planned_device(settings: TrainSettings) -> Device:
    """The device of `--plan_gpu`, or else the one that the job would use here."""
    if settings.plan_gpu:
        return find_gpu(settings.plan_gpu)
    if settings.device in ("cpu", "mps"):
        return real_device(torch.device(settings.device))
    if torch.cuda.is_available():
        return real_device(torch.device("cuda" if settings.device == "auto" else settings.device))
    return ANY_GPU if settings.plan_ranks or settings.device != "auto" else real_device(torch.device("cpu"))


@dataclass(frozen=True)
class Share:
    """What the ranks at one position in the pipeline run. Without a pipeline, that is the whole model."""

    stages: list[Stage]
    blocks: list[Block]
    first: bool
    last: bool
    outside: Weights
    """One rank's weights outside the blocks, before FSDP2 or ZeRO shards them."""
    held: Weights
    """All of one rank's weights, before FSDP2 or ZeRO shards them."""
    experts: Weights
    """The routed experts among them."""


class Planner:
    """Makes a `Job` from one model and any settings, so that other flags can be tried."""

    def __init__(self, model: torch.nn.Module, device: Device, stages: Stages | None = None) -> None:
        self.model, self.device, self._stages = model, device, stages
        self._shapes: dict[tuple[Any, ...], Shapes] = {}

    def with_memory(self, share: float) -> "Planner":
        """A planner for the same model, on a device with only `share` of this one's memory."""
        other, gib = copy.copy(self), self.device.memory_gib
        other.device = replace(self.device, memory_gib=gib and gib * share)
        return other

    @cached_property
    def _has_adapters(self) -> bool:
        return any("lora_" in name for name, _ in self.model.named_parameters())

    def job(self, settings: TrainSettings) -> "Job":
        """Raises a `UserError` if the real job would refuse these settings."""
        if conflict := settings.conflict():
            raise UserError(conflict)
        if settings.dtype == "auto" and self.device.is_gpu:
            dtype = torch.bfloat16 if self.device.bf16 else torch.float16
        else:
            dtype = choose_dtype(settings.dtype, torch.device("mps" if self.device.name == "MPS" else "cpu"))
        work = settings.workload()
        key = dtype, 0 if self._has_adapters else work.lora_rank, bool(work.quantize)
        if key not in self._shapes:
            self._shapes[key] = Shapes.of(self.model, *key)
        settings = settings.model_copy(update={"dtype": str(dtype).removeprefix("torch.")})
        of_teacher = "teacher", dtype, work.teacher_quantize
        if work.teacher_shapes and of_teacher not in self._shapes:
            self._shapes[of_teacher] = work.teacher_shapes(dtype)
        return Job(settings, self._shapes[key], self.device, self._stages, self._shapes.get(of_teacher))


class Job:
    def __init__(
        self, settings: TrainSettings, shapes: Shapes, device: Device, stages: Stages | None, teacher: Shapes | None
    ) -> None:
        self.work, self.shapes, self.device, self.teacher = (work := settings.workload()), shapes, device, teacher
        self.dtype, self.item = settings.dtype, settings.compute_dtype.itemsize
        self.tp, self.pp, self.cp, self.ep = work.tp_size, work.pp_size, work.cp_size, work.ep_size or 1
        launched, fewest = launched_world_size(), (work.dp_size or self.ep) * self.tp * self.pp * self.cp
        self.ranks = settings.plan_ranks or (launched if launched > 1 else fewest)
        self.dp = self.ranks // (self.tp * self.pp * self.cp)
        self._check_layout()
        self.replicas = self.dp * self.cp
        """The ranks that hold the same weights, unless they shard them."""
        self.expert_replicas = self.replicas * self.tp // self.ep if self.ep > 1 else self.replicas
        """The same for the routed experts, which tensor parallelism does not split."""
        per_node = RANKS_PER_NODE if device.is_gpu else self.ranks
        if not settings.plan_ranks and self.ranks == launched:
            per_node = int(os.environ.get("LOCAL_WORLD_SIZE") or per_node)
        self.ranks_per_node = min(self.ranks, per_node)
        self._read_sharding(settings)

        self.batch_size = settings.batch_size_on(self.dp)
        self.rows_per_rank = -(-self.batch_size // self.dp) * work.sequences_per_example
        rows = settings.micro_batch_size if self.pp > 1 else min(settings.micro_batch_size, self.rows_per_rank)
        rows = max(rows, work.sequences_per_example)
        self.micro_batches = -(-self.rows_per_rank // rows)
        self.tokens = rows * settings.seq_len // self.cp
        """The most tokens that a rank has in one micro-batch."""
        self.hidden_bytes = self.tokens * shapes.width * self.item  # Between blocks, a rank holds 1 / tp of this.

        tiles = work.activation_offload
        self.tile = min(self.tokens, GPU_TILE if device.is_gpu else CPU_TILE) if tiles else self.tokens
        """The most tokens that the MLP runs on at once."""
        self.offloads_activations = tiles and device.is_gpu

        self.stages = stages(settings) if stages else split_layers(max(1, len(shapes.blocks)), self.pp, 0, 0)
        self.slots = schedule_length(work.pp_engine, self.micro_batches, self.pp)
        self.shares = [self._share(self.stages[rank :: self.pp]) for rank in range(self.pp)]

    @property
    def fuses_adapters(self) -> bool:
        """See libs/models/projections.py."""
        return not (self.work.compile or self.sharding == "zero3")

    @property
    def autocasts(self) -> bool:
        """Whether fp32 weights are cast to 16 bits where they are used. FSDP2 and ZeRO cast them beforehand."""
        return self.item < FP32 and self.sharding == "replicate"

    def on_rank(self, block: Block) -> Weights:
        """A rank's part of `block` under tensor and expert parallelism."""
        whole = self.unsplit(block) / max(block.dense.total, 1)
        return block.dense * (whole + (1 - whole) / self.tp) + block.routed * (1 / self.ep)

    def unsplit(self, block: Block) -> int:
        """The elements of `block` of which every tensor-parallel rank has a copy."""
        return block.vectors + block.kv_weights * bool(self.shapes.kv_heads % self.tp)

    def _check_layout(self) -> None:
        if self.ranks % (others := self.tp * self.pp * self.cp):
            raise UserError(
                f"--tp_size {self.tp} × --pp_size {self.pp} × --cp_size {self.cp} does not divide the {self.ranks} "
                f"rank(s). Give --plan_ranks a multiple of {others}."
            )
        for count, what in {(self.dp, "ranks"), *((b.experts, "experts") for b in self.shapes.blocks if b.top_k)}:
            if count % self.ep:
                fitting = ", ".join(str(size) for size in range(1, count + 1) if count % size == 0)
                raise UserError(f"--ep_size {self.ep} does not divide the {count} {what}. Use one of {fitting}.")

    def _read_sharding(self, settings: TrainSettings) -> None:
        self.sharding = self.work.sharding or ("full_shard" if self.work.fsdp else "replicate")
        """One of `libs.parallel.Sharding`, or zero1, zero2 or zero3."""
        self.offloads_weights = self.offloads_optimizer = self.work.offload
        if file := self.work.deepspeed_file:
            device = torch.device("cuda" if self.device.is_gpu else "cpu")
            mesh: Any = SimpleNamespace(device=device, dp=SimpleNamespace(size=self.dp))
            zero = zero_config(file, settings, mesh)["zero_optimization"]
            self.sharding = f"zero{zero['stage']}"
            self.offloads_weights, self.offloads_optimizer = "offload_param" in zero, "offload_optimizer" in zero
        elif self.replicas == 1 and not self.offloads_weights:
            self.sharding = "replicate"
        sizes = {"replicate": 1, "no_shard": 1, "hybrid_shard": self.ranks_per_node}
        self.shards = sizes.get(self.sharding, self.work.fsdp_size or self.replicas)

    def _share(self, stages: list[Stage]) -> Share:
        shapes, first, last = self.shapes, stages[0].first, stages[-1].last
        blocks = [block for stage in stages for block in shapes.blocks[stage.layers.start : stage.layers.stop]]
        tables = shapes.embedding * first + shapes.head * (last and not (first and shapes.tied))
        outside = tables * (1 / self.tp) + shapes.others * last
        experts = sum((block.routed for block in blocks), Weights()) * (1 / self.ep)
        return Share(stages, blocks, first, last, outside, sum(map(self.on_rank, blocks), outside), experts)

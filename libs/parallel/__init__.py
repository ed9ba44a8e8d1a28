"""The mesh of ranks, and the ways to spread a model over it."""

from libs.parallel.combined import Combined
from libs.parallel.context import RingAttention
from libs.parallel.data import Sharding, data_parallel
from libs.parallel.expert import ExpertParallel, split_experts
from libs.parallel.gather import gather_to_main
from libs.parallel.mesh import Axis, Mesh, choose_device, launched_world_size
from libs.parallel.model import LossFunction, Objective, ParallelModel, optimize_blocks
from libs.parallel.pipeline import PipelineEngine, Stage, schedule_length, split_layers
from libs.parallel.rounding import round_unbiased
from libs.parallel.shards import (
    allocate,
    derive_seed,
    fill,
    initialize,
    local,
    local_slices,
    meta_parameters,
    seeded_normal,
    whole,
)

__all__ = [
    "Axis",
    "Combined",
    "ExpertParallel",
    "LossFunction",
    "Mesh",
    "Objective",
    "ParallelModel",
    "PipelineEngine",
    "RingAttention",
    "Sharding",
    "Stage",
    "allocate",
    "choose_device",
    "data_parallel",
    "derive_seed",
    "fill",
    "gather_to_main",
    "initialize",
    "launched_world_size",
    "local",
    "local_slices",
    "meta_parameters",
    "optimize_blocks",
    "round_unbiased",
    "schedule_length",
    "seeded_normal",
    "split_experts",
    "split_layers",
    "tensor",  # A module. It imports DTensor, which is slow, so it is loaded only when asked for.
    "whole",
]

"""The mesh of ranks, and the ways to spread a model over it."""

from libs.parallel.combined import Combined
from libs.parallel.context import RingAttention
from libs.parallel.data import Sharding, data_parallel
from libs.parallel.expert import ExpertParallel, split_experts
from libs.parallel.mesh import Mesh, choose_device, launched_world_size
from libs.parallel.model import ParallelModel, optimize_blocks
from libs.parallel.pipeline import PipelineEngine, Stage, split_layers
from libs.parallel.rounding import round_unbiased
from libs.parallel.shards import allocate, derive_seed, fill, initialize, local, meta_parameters, whole

__all__ = [
    "Combined",
    "ExpertParallel",
    "Mesh",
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
    "initialize",
    "launched_world_size",
    "local",
    "meta_parameters",
    "optimize_blocks",
    "round_unbiased",
    "split_experts",
    "split_layers",
    "tensor",  # A module. It imports DTensor, which is slow, so it is loaded only when asked for.
    "whole",
]

"""Choosing the flags that a command leaves to the device. None of them changes a run's result."""

import logging
from typing import TypeVar

from libs.parallel import Mesh
from libs.training.flags.settings import TrainSettings
from libs.training.planning import memory
from libs.training.planning.advice import largest_micro_batch
from libs.training.planning.job import Planner
from libs.training.planning.machines import GIB
from libs.training.planning.report import size

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=TrainSettings)

# A default must not run out of memory where the estimate is a little low, so it plans with this share of the GPU.
_SHARE_FOR_DEFAULTS = 0.85


def fit_to_device(planner: Planner, settings: S, mesh: Mesh) -> S:
    """Choose for the rank with the least memory. Every rank must call this, with settings that `Run` has resolved."""
    careful, given = planner.with_memory(_SHARE_FOR_DEFAULTS), settings.model_fields_set
    if planner.device.is_gpu and settings.workload().sharding == "full_shard" and not given & {"fsdp", "fsdp_wrap"}:
        settings = _replicate_frozen(careful, settings, mesh)
    if settings.wants_auto_micro_batch:
        careful = planner
    elif "micro_batch_size" in given or not (planner.device.is_gpu and planner.device.memory_gib):
        return settings
    settings = settings.with_micro_batch(min(mesh.gather(largest_micro_batch(careful, settings))))
    job, available = planner.job(settings), (planner.device.memory_gib or 0) * GIB
    needs = f"needs about {size(memory.needed(job))} of {size(available)}"
    logger.info("--micro_batch_size auto chose %d, which %s.", settings.micro_batch_size, needs)
    if memory.fits(job) is False:
        logger.warning("Even --micro_batch_size 1 may not fit. Add --dry_run to see which flags would make it fit.")
    return settings


def _replicate_frozen(planner: Planner, settings: S, mesh: Mesh) -> S:
    """FSDP2 would gather the frozen weights twice in each pass. With DDP, the ranks exchange only the adapters."""
    job, replicated = planner.job(settings), settings.model_copy(update={"fsdp": None})
    if job.sharding != "full_shard" or job.shapes.weights.frozen <= job.shapes.weights.trained:
        return settings
    if not all(mesh.gather(memory.fits(planner.job(replicated)))):
        return settings
    logger.info("The frozen weights fit on each GPU, so they are not sharded. To shard them, give --fsdp full_shard.")
    return replicated

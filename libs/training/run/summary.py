"""What a run is about to do: its parameters, tokens and memory. `--dry_run` prints this and stops."""

import logging
import re

import torch

from libs.data import Batch, Batches
from libs.training.engine import Engine
from libs.training.flags.settings import TrainSettings
from libs.training.schedule import Schedule

logger = logging.getLogger(__name__)

_STATE_COPIES = {"adamw": 2, "muon": 1, "adafactor": 0}


def announce_plan(engine: Engine, batches: Batches, schedule: Schedule, settings: TrainSettings) -> None:
    """Log the model's size or, in a dry run, print the whole plan. Every rank must call this."""
    mesh, (parameters, trained) = engine.mesh, count_parameters(engine)
    size = f"parameters: {parameters:,} ({trained:,} trained)"
    if schedule.warmup_steps > schedule.total_steps:
        logger.warning(
            "The warm-up of %d steps is longer than the run's %d, so the learning rate never reaches --learning_rate. "
            "Lower --warmup_steps, or use --warmup_ratio.",
            *(schedule.warmup_steps, schedule.total_steps),
        )
    if (
        settings.patience
        and (evaluations := -(-schedule.total_steps // settings.eval_interval)) <= settings.patience + 1
    ):
        logger.warning(
            "--patience %d cannot end this run early: it has only %d evaluation(s). The best step is still exported.",
            *(settings.patience, evaluations),
        )
    if settings.dry_run:
        plan = describe_plan(engine, batches[1], schedule.total_steps, len(batches))
        if mesh.is_main:
            print(size, plan, sep="\n")
    else:
        logger.info("%s; %d rank(s) on %s, in %s", size, mesh.world_size, mesh.device.type, settings.dtype)


def count_parameters(engine: Engine) -> tuple[int, int]:
    """The numbers of all parameters and of trained parameters in the whole model. Every rank must call this."""
    parameters = dict(engine.module.named_parameters())
    mine = {
        name: (shape.numel(), parameters[name].requires_grad) for name, (shape, _) in engine.parameter_sizes().items()
    }
    every = {name: entry for part in engine.mesh.gather(mine) for name, entry in part.items()}.values()
    return sum(count for count, _ in every), sum(count for count, trains in every if trains)


def describe_plan(engine: Engine, batch: Batch, total_steps: int, steps_per_epoch: int) -> str:
    """Token counts estimated from the first batch, and the memory of the fullest rank. Every rank must call this."""
    memory = max(engine.mesh.gather(_estimate_memory(engine)), key=lambda parts: sum(parts.values()))
    parts = ", ".join(f"{name} {size / 2**30:.3g}" for name, size in memory.items())
    return (
        f"tokens: {batch.input_tokens:,} in the first step ({batch.tokens:,} trained), about "
        f"{batch.input_tokens * total_steps:,} in {total_steps:,} steps, {total_steps / steps_per_epoch:.3g} epochs\n"
        f"memory per rank: about {sum(memory.values()) / 2**30:.3g} GiB ({parts})"
    )


def _estimate_memory(engine: Engine) -> dict[str, float]:
    settings, parameters = engine.settings, dict(engine.module.named_parameters())
    sizes = engine.parameter_sizes()
    trained = sum(held for name, (_, held) in sizes.items() if parameters[name].requires_grad)
    frozen = sum(
        held * parameters[n].element_size() for n, (_, held) in sizes.items() if not parameters[n].requires_grad
    )

    # For the backward pass, a block keeps roughly the input and the output of each of its linear layers.
    widths: dict[str, list[torch.Size]] = {}
    for name, (shape, _) in sizes.items():
        if len(shape) == 2 and "experts." not in name and (block := re.search(r"\.(\d+)\.", name)):
            widths.setdefault(block[1], []).append(shape)
    # A mixture of experts also keeps the gate and up projections of each expert that a token visits.
    config = getattr(engine.module, "config", None)
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", 0)
    routed = 2 * inner * getattr(config, "num_experts_per_tok", 0)
    kept = [sum(map(sum, shapes)) + routed for shapes in widths.values()]
    if settings.activation_checkpointing and kept:
        kept = [max(kept), *(shapes[0][1] for shapes in widths.values())]
    tokens = settings.micro_batch_size * settings.seq_len
    return {
        "weights": 4 * trained + frozen,
        "gradients": 4 * trained,
        "optimizer": 4 * trained * _STATE_COPIES[settings.optimizer],
        "activations": tokens * sum(kept) * settings.compute_dtype.itemsize,
    }

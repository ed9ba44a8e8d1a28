"""What a run checks and says at its start: packages, the schedule, its size, and the planner's view of its memory."""

import importlib.util
import logging
from contextlib import suppress

import torch

from libs.data import Batches
from libs.errors import UserError
from libs.models.nf4.layers import unquantized
from libs.training.engine import Engine
from libs.training.flags.settings import TrainSettings
from libs.training.fp8 import require_fp8
from libs.training.planning.job import Planner, planned_device
from libs.training.planning.report import advice_after_running_out, describe_plan
from libs.training.planning.shapes import whole_size
from libs.training.schedule import Schedule

logger = logging.getLogger(__name__)


def require_packages(settings: TrainSettings, device: torch.device) -> None:
    """Refuse flags that need a missing package or another device, before any long work."""
    for flag, package, is_on in (
        ("--tensorboard", "tensorboard", settings.tensorboard),
        ("--wandb_project", "wandb", settings.wandb_project),
        ("--optimizer adamw_8bit", "torchao", settings.optimizer == "adamw_8bit"),
    ):
        if is_on and importlib.util.find_spec(package) is None:
            raise UserError(f"{flag} needs {package}. Install it with: pip install {package}")
    if settings.workload().fp8:
        require_fp8(device)


def announce_plan(
    engine: Engine, batches: Batches, schedule: Schedule, settings: TrainSettings, given: TrainSettings
) -> None:
    """Log the model's size. Every rank must call this. `given` are the settings before `Run` resolved them.

    A dry run gets this far only in a recipe that does not call `print_plan`. Its plan is then printed here.
    """
    mesh, (parameters, trained) = engine.mesh, count_parameters(engine)
    if settings.wants_auto_micro_batch:
        raise UserError("--micro_batch_size auto needs train.py to call run.plan(model). Add that, or give a number.")
    warn_of_schedule(schedule, settings)
    counts = f"parameters: {parameters:,} ({trained:,} trained)"
    if not settings.dry_run:
        logger.info("%s; %d rank(s) on %s, in %s", counts, mesh.world_size, mesh.device.type, settings.dtype)
    elif mesh.is_main:
        if settings.plan_gpu or settings.plan_ranks:  # `Run` chose the type for this machine.
            settings = settings.model_copy(update={"dtype": given.dtype})
        plan = describe_plan(Planner(engine.module, planned_device(settings)), settings, batches)
        print(counts, plan.partition("\n")[2], sep="\n")  # With experts on other ranks, only `counts` is exact.


def warn_of_schedule(schedule: Schedule, settings: TrainSettings) -> None:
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


def count_parameters(engine: Engine) -> tuple[int, int]:
    """The numbers of all parameters and of trained parameters in the whole model. Every rank must call this."""
    with unquantized(engine.module):
        mine = {name: (whole_size(p), p.requires_grad) for name, p in engine.module.named_parameters()}
    every = {name: entry for part in engine.mesh.gather(mine) for name, entry in part.items()}.values()
    return sum(count for count, _ in every), sum(count for count, trains in every if trains)


def explain_running_out(error: BaseException, planner: Planner, settings: TrainSettings) -> None:
    """Add the planner's suggestions to an out-of-memory error."""
    with suppress(Exception):  # Memory is short, and no second error may hide the first.
        if advice := advice_after_running_out(planner, settings):
            error.add_note(advice)

"""`--dry_run`: check a job, and print its plan, on one process that allocates no weights."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import torch

from libs.data import Batches, Batching
from libs.errors import UserError
from libs.parallel import Mesh
from libs.training.flags.settings import TrainSettings
from libs.training.planning.choices import fit_to_device
from libs.training.planning.job import Planner, Stages, planned_device
from libs.training.planning.report import describe_plan
from libs.training.run.file import RUN_FILE
from libs.training.run.run import Run
from libs.training.run.summary import warn_of_schedule
from libs.training.schedule import Schedule

logger = logging.getLogger(__name__)


def print_plan(
    settings: TrainSettings,
    model: torch.nn.Module,
    batches: Callable[[Batching], Batches | None] | None = None,
    *,
    stages: Stages | None = None,
) -> None:
    """Print what the job needs on the machine that `--plan_ranks` and `--plan_gpu` describe, or else on this one.

    `model` is the whole model on the meta device, with `requires_grad` set on what trains. `batches(batching)` gives
    the training data, if there is any to read. A recipe with a pipeline also gives `stages(settings)`, which divides
    the layers among the stages, and raises a `UserError` for a layout that the recipe refuses.
    """
    planner, mesh = Planner(model, planned_device(settings), stages), Mesh(torch.device("cpu"))
    job, given = planner.job(settings), settings
    if not (settings.output_dir and Path(settings.output_dir, RUN_FILE).expanduser().exists()):
        # A run that continues has its own values. A new one gets those of the planned machine, not of this one.
        given = settings.model_copy(update={"dtype": job.dtype, "global_batch_size": job.batch_size})

    with Run(given, mesh) as run:  # This refuses settings that the run in --output_dir could not continue with.
        resolved = fit_to_device(planner, run.settings, mesh)
        if not run.fresh:
            settings = resolved
        elif resolved is not run.settings:  # The type stays as it was given, because the planned GPU decides it.
            settings = resolved.model_copy(update={"dtype": settings.dtype})
        try:
            data = batches(resolved.batching(mesh)) if batches else None
        except UserError as error:
            # A job for another machine may name data that is only there. For this machine, a missing file is an error.
            if not ((settings.plan_gpu or settings.plan_ranks) and "no such file or folder" in str(error)):
                raise
            logger.warning("Planning without the data. %s", error)
            data = None
        if data is not None:
            run.origin.require_same_data(data.fingerprint)
            warn_of_schedule(Schedule.of(settings, settings.total_steps(data)), settings)
        if int(os.environ.get("RANK", 0)) == 0:
            print(describe_plan(planner, settings, data))

"""What Ladle's planner needs from this recipe, for --dry_run, --micro_batch_size auto and the out-of-memory message."""

import logging
from functools import partial

from config import Settings
from libs.kernels import Kernels
from libs.parallel import Stage, meta_parameters
from libs.training import Run, print_plan
from model import Config, Llama
from source import Source

logger = logging.getLogger(__name__)


def dry_run(settings: Settings) -> None:
    """Check the settings and the data, and print the plan."""
    is_elsewhere = settings.plan_gpu or settings.plan_ranks  # Then the weights are not worth downloading.
    source = Source(settings.model_copy(update={"pretrained": False}) if is_elsewhere else settings, settings.layout())
    data = source.read_data()
    logger.info("data: %s", data.summary())
    batches = partial(settings.planned_batches, data)
    print_plan(settings, whole_model(source.config), batches, stages=partial(stages, source.config))


def fit(run: Run[Settings], config: Config) -> None:
    run.plan(whole_model(config), stages=partial(stages, config))


def whole_model(config: Config) -> Llama:
    with meta_parameters():
        return Llama(config, Kernels("torch"))


def stages(config: Config, settings: Settings) -> list[Stage]:
    """The planner calls this for each layout that it tries."""
    layout = settings.layout()
    layout.check(config, settings.seq_len, settings.batch_size_on(layout.dp))
    return layout.stages(config, settings.seq_len)

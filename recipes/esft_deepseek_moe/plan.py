"""--dry_run, which needs only the base model's config.json."""

import logging
from pathlib import Path

import torch

from config import Settings
from libs.data import Batches, Batching
from libs.kernels import Kernels
from libs.models import ExpertAdapter, ExpertConfig, ExpertScores
from libs.parallel import Mesh
from libs.training import open_checkpoint, print_plan
from select_experts import choose
from task import Task, with_batch_in_examples
from toy import open_base

logger = logging.getLogger(__name__)


def dry_run(settings: Settings) -> None:
    alone = Mesh(torch.device("cpu"))
    source = open_base(settings.base_model_path, alone, toy_steps=0, weights=False)
    model = source.build_experts(Kernels("torch"), torch.float32, settings.seq_len)
    logger.info("model: %s", model.describe())
    if model.selection is None and (file := settings.expert_config or _earlier_selection(settings)):
        model.select(ExpertConfig.read(file), str(file))
    elif model.selection is None:
        logger.info("A dry run scores nothing. It plans for even routing, which selects the most experts.")
        model.select(choose(ExpertScores.even(model.expert_counts), model.expert_counts, settings, settings.seed))
    logger.info("%s", model.describe_selection())

    def batches(batching: Batching) -> Batches:
        task = Task(settings, source.tokenizer, batching)
        task.require_vocabulary(model.config.vocab_size)
        return task.batches

    if source.base.has_tokenizer:
        print_plan(with_batch_in_examples(settings, alone), model, batches)
    else:
        logger.warning("Planning without the data: %s has no tokenizer.", source.base.name)
        passes = settings.full_micro_batches or settings.gradient_accumulation_steps
        print_plan(settings.model_copy(update={"gradient_accumulation_steps": passes}), model)


def _earlier_selection(settings: Settings) -> Path | None:
    """A run keeps the experts of the run that it continues or starts from."""
    if settings.output_dir and (file := Path(settings.output_dir, ExpertAdapter.CONFIG_FILE).expanduser()).exists():
        return file
    return open_checkpoint(settings.init_from).run_dir / ExpertAdapter.CONFIG_FILE if settings.init_from else None

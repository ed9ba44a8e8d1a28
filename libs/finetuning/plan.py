"""`--dry_run` for a fine-tuning recipe. It needs only the base model's config.json."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from libs.data import Batches, Batching
from libs.errors import UserError
from libs.finetuning.settings import FinetuneSettings
from libs.finetuning.source import ModelSource
from libs.kernels import Kernels
from libs.models.stored.quantized import require_known_format
from libs.training import print_plan

logger = logging.getLogger(__name__)


def plan_finetuning(settings: FinetuneSettings, load_data: Callable[[Any], Any]) -> None:
    """Print the plan of the job that `ModelSource` and `build_engine` would run. No weights are downloaded or read.

    `load_data(tokenizer)` is called only if the model has a tokenizer. It returns an object such as `ChatData`, with
    `summary()`, `require_vocabulary(size)`, and `batches(batching)`, whose first result is the training batches.
    """
    source = ModelSource(settings, weights=False)
    if not (has_tokenizer := source.base.has_tokenizer or source.adapter):
        logger.warning("Planning without the data: %s has no tokenizer.", source.base.name)
    require_known_format(source.base.name, source.base.quantization)
    load = cache(lambda: load_data(source.tokenizer))
    if source.images and has_tokenizer:
        with suppress(UserError):  # The images decide the model's path. An error comes again below, if it matters.
            load()
    model = source.skeleton(Kernels("torch"), torch.float32, settings.seq_len)
    model.modules_of_class(settings.fsdp_wrap or [])  # This refuses a class that the model does not have.
    logger.info("model: %s", model.describe())

    def batches(batching: Batching) -> Batches:
        data = load()
        logger.info("%s", data.summary())
        data.require_vocabulary(model.config.vocab_size)
        return data.batches(batching)[0]

    planned = settings.model_copy(update={"quantize": "nf4"}) if source.nf4 else settings
    print_plan(planned, model, batches if has_tokenizer else None)

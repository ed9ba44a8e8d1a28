"""`--dry_run` for a fine-tuning recipe. It needs only the base model's config.json."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from libs.data import Batches, Batching
from libs.finetuning.settings import FinetuneSettings
from libs.finetuning.source import ModelSource, keeps_nf4, meta_model
from libs.kernels import Kernels
from libs.models import Pretrained
from libs.models.stored.quantized import require_known_format
from libs.training import print_plan

logger = logging.getLogger(__name__)


def plan_finetuning(settings: FinetuneSettings, load_data: Callable[[Any], Any]) -> None:
    """Print the plan of the job that `ModelSource` and `build_engine` would run. No weights are downloaded or read.

    `load_data(tokenizer)` is called only if the model has a tokenizer. It returns an object such as `ChatData`, with
    `summary()`, `require_vocabulary(size)`, and `batches(batching)`, whose first result is the training batches.
    """
    trust, source = settings.trust_remote_code, None
    base = Pretrained(settings.base_model, trust, weights=False, ignore_adapter=bool(settings.lora_adapter))
    if base.has_tokenizer or settings.lora_adapter:
        source = ModelSource(settings, weights=False)
        base = source.base
    else:
        logger.warning("Planning without the data: %s has no tokenizer.", base.name)
    require_known_format(base.name, base.quantization)
    lora, packed = source.lora if source else settings.lora, keeps_nf4(settings, base)
    settings = settings.model_copy(update={"quantize": "nf4"}) if packed else settings
    model = meta_model(base, lora, Kernels("torch"), torch.float32, settings.seq_len, packed)
    model.modules_of_class(settings.fsdp_wrap or [])  # This refuses a class that the model does not have.
    logger.info("model: %s", model.describe())

    def batches(batching: Batching) -> Batches:
        assert source is not None
        data = load_data(source.tokenizer)
        logger.info("%s", data.summary())
        data.require_vocabulary(model.config.vocab_size)
        return data.batches(batching)[0]

    print_plan(settings, model, batches if source else None)

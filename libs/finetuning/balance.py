"""Adding the balance loss of a mixture of experts to any loss function."""

import logging
from typing import Any

import torch

from libs.data import MicroBatch
from libs.errors import UserError
from libs.finetuning.settings import FinetuneSettings
from libs.models import CausalLM, balance_loss
from libs.parallel.model import LossFunction
from libs.training import Loss

logger = logging.getLogger(__name__)


def with_balance_loss(loss_fn: LossFunction, model: CausalLM, settings: FinetuneSettings) -> LossFunction:
    """`loss_fn`, plus the penalty `balance_loss` if --balance_loss_weight asks for it.

    `loss_fn` must run `model` with gradients exactly once, on `micro_batch["forest"]`. Evaluation adds no penalty.
    """
    weight, mixture = settings.balance_loss_weight, model.mixture
    if not weight:
        return loss_fn
    if not mixture.can_record:
        why = "do not return their logits, weights and choices" if mixture.layers else "are missing or not recognised"
        raise UserError(
            f"--balance_loss_weight would have no effect: it is for a mixture of experts, and the routers of this "
            f"{model.config.model_type} model {why}. Leave the flag out."
        )
    factor = mixture.balance_weight if weight == "auto" else weight
    logger.info("The balance loss has the weight %g.", factor)

    def balanced(wrapped: Any, micro_batch: MicroBatch, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return loss_fn(wrapped, micro_batch, **options)
        with model.recording() as routes:
            returned = loss_fn(wrapped, micro_batch, **options)
        if not routes:  # A loss function may skip the model for a padding micro-batch.
            return returned
        loss = returned if isinstance(returned, Loss) else Loss(returned)
        penalty = factor * balance_loss(routes, micro_batch["forest"])
        return loss._replace(penalties={**loss.penalties, "balance_loss": penalty})

    return balanced

"""What a loss function returns, and how the engine turns it into means over the whole step.

A loss function sees one micro-batch, so it cannot know the step's mean. It returns sums, and says for each sum
whether it is over tokens or over examples. The engine divides by the count for the whole step, over all ranks. That
is why the result does not depend on the micro-batch size or the number of ranks.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from libs.data import MicroBatch

Unit = Literal["tokens", "examples"]


class Term(NamedTuple):
    """A micro-batch's part of one mean. Make it with `per_token` or `per_example`."""

    sum: Tensor
    over: Unit


def per_token(values: Tensor) -> Term:
    """Average `values` over the step's trained tokens. Give one value for each token, or their sum."""
    return Term(_sum(values), "tokens")


def per_example(values: Tensor) -> Term:
    """Average `values` over the step's examples. Give one value for each example (or group), or their sum."""
    return Term(_sum(values), "examples")


class Loss(NamedTuple):
    """A loss with further terms. Each entry is a `per_token(...)`, a `per_example(...)` or a plain sum.

    For example: `Loss(per_example(losses), metrics={"accuracy": per_example(margins > 0)})`.
    """

    total: Tensor | Term
    """Minimised, and logged as `loss`. A plain tensor is a sum over tokens."""
    penalties: Mapping[str, Tensor | Term] = MappingProxyType({})
    """Also minimised, and logged under their own names. A plain tensor is a sum over examples."""
    metrics: Mapping[str, Tensor | Term] = MappingProxyType({})
    """Only logged. A plain tensor is a sum over tokens."""


def model_loss(model: nn.Module, micro_batch: MicroBatch) -> Tensor | Loss:
    """The default loss function: the model computes its own loss, fused with its output layer."""
    return model(**micro_batch)


def terms_of(returned: Tensor | Term | Loss) -> tuple[dict[str, Term], dict[str, Term]]:
    """What a loss function returned, by name: the terms to minimise (`loss` first), and those to log only."""
    loss = returned if isinstance(returned, Loss) else Loss(returned)
    minimised = {"loss": _term("loss", loss.total, "tokens")}
    minimised |= {name: _term(name, value, "examples") for name, value in loss.penalties.items()}
    return minimised, {name: _term(name, value, "tokens") for name, value in loss.metrics.items()}


def _term(name: str, value: Tensor | Term, default: Unit) -> Term:
    if isinstance(value, Term):
        return value
    value = torch.as_tensor(value)
    if value.numel() != 1:
        raise ValueError(
            f"The loss function's {name} has shape {list(value.shape)}. Wrap it in per_token() or per_example(), "
            "to say what it is averaged over."
        )
    return Term(value.squeeze() if value.ndim else value, default)


def _sum(values: Tensor) -> Tensor:
    values = torch.as_tensor(values)
    return values.sum(dtype=torch.promote_types(values.dtype, torch.float32))

"""Turning dropout off for objectives that compare two passes through a model."""

import re

from torch import nn


def disable_dropout(model: nn.Module) -> None:
    """Set every dropout probability in `model` to 0, LoRA's included.

    DPO and GRPO subtract the log-probabilities of two passes. With dropout, that difference would be mostly noise.
    """
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        # transformers' attention layers keep their probability as a number, on the layer or in its config.
        for holder in (module, getattr(module, "config", None)):
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                if isinstance(value, float) and re.search("dropout|pdrop|layerdrop|jitter", name):
                    setattr(holder, name, 0.0)

"""A skeleton is transformers' model for a config, with shapes in place of weights."""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from libs.models.layers import ATTENTION_NAME, transformers_attention
from libs.models.moe.deepseek import apply_mscale, apply_norm_topk_prob
from libs.models.stored.multimodal import causal_class_of
from libs.parallel import meta_parameters

# The largest tensor that each function may really make. Buffers are seldom made empty, and seldom this large.
_FACTORIES = {torch.empty: 2**16} | dict.fromkeys((torch.zeros, torch.ones, torch.rand, torch.randn), 2**24)
_RANDOM_FILLS = ("normal_", "uniform_", "kaiming_uniform_")


class _WithoutWeights(TorchFunctionMode):
    """`meta_parameters` moves a weight only after it has been made, and one stack of experts can take 30 GB."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_fill = getattr(func, "__name__", "") in _RANDOM_FILLS
        if func in _FACTORIES and args:
            shape = args[0] if isinstance(args[0], tuple | list) else args
            if math.prod(shape) > _FACTORIES[func]:
                kwargs = kwargs | {"device": "meta"}
        elif is_fill and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor  # This does nothing on the meta device, yet it would take most of the time.
        return func(*args, **kwargs)


def build_skeleton(
    config: Any, trust_remote_code: bool, attention: str | None = "eager", auto_class: Any = None
) -> Any:
    """transformers' model for `config`, with fp32 parameters on the meta device and real buffers."""
    from transformers import AttentionInterface

    AttentionInterface.register(ATTENTION_NAME, transformers_attention)
    apply_mscale(config := copy.deepcopy(config))
    for mode in (_WithoutWeights(), nullcontext()):
        with meta_parameters(), mode:
            model = (auto_class or causal_class_of(config)).from_config(
                copy.deepcopy(config),
                dtype=torch.float32,
                attn_implementation="eager" if attention == ATTENTION_NAME else attention,
                experts_implementation="eager",
                trust_remote_code=trust_remote_code,
            )
        held = [*model.buffers(), *(value for module in model.modules() for value in vars(module).values())]
        if not any(isinstance(value, Tensor) and value.is_meta for value in held):
            break  # Otherwise a large tensor was not a weight, and its values are needed.
    if attention:  # Otherwise each part keeps what transformers chose for it.
        model.config._attn_implementation = attention
    apply_norm_topk_prob(model)
    return model

"""Two keys of DeepSeek's configs that its own code applies, and that transformers' built-in models ignore.

Every model that Ladle builds gets both, through `build_skeleton`.
"""

import functools
import logging
import math
from typing import Any

from torch import Tensor

logger = logging.getLogger(__name__)


def apply_mscale(config: Any) -> None:
    """DeepSeek's own code reads a missing `mscale` as 1 and `mscale_all_dim` as 0. transformers then drops both."""
    rope = getattr(config, "rope_parameters", None) or {}
    if not config.model_type.startswith("deepseek_v") or rope.get("rope_type") != "yarn":
        return
    mscale, all_dim, factor = rope.get("mscale") or 1, rope.get("mscale_all_dim") or 0, rope.get("factor") or 1
    agrees = (rope.get("mscale") and all_dim) or (mscale == 1 and not all_dim)
    if not agrees and factor > 1 and rope.get("attention_factor") is None:
        _warn_once("mscale" if rope.get("mscale") else "mscale_all_dim")
        growth = 0.1 * math.log(factor)
        rope["attention_factor"] = (1 + growth * mscale) / (1 + growth * all_dim)


def apply_norm_topk_prob(model: Any) -> None:
    """DeepSeek's own code divides the chosen experts' weights by their sum, in place of scaling them."""
    config = model.config
    if config.model_type == "deepseek_v2" and config.norm_topk_prob and config.num_experts_per_tok > 1:
        _warn_once("norm_topk_prob")
        for block in model.modules():
            if hasattr(block, "experts"):
                block.gate.forward = functools.partial(_normalized, block.gate.forward)


def _normalized(route: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    logits, weights, expert_ids = route(hidden)
    return logits, weights / (weights.sum(1, keepdim=True) + 1e-20), expert_ids


@functools.cache
def _warn_once(key: str) -> None:
    logger.warning(
        "This config's %s is applied as DeepSeek's own code applies it. transformers' built-in model ignores it, "
        "so serve the result with code that does not.",
        key,
    )

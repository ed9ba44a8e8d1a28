"""The twin: a model with the real one's classes, layers and head sizes, but narrow and with random weights.

transformers' configs have no common names for their sizes, so sizes are recognised by patterns in their names.
"""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

import torch

from libs.errors import first_line
from libs.models.probe.skeleton import build_skeleton
from libs.parallel import allocate

VOCABULARY = 64
WINDOW, CHUNK = 5, 8
_MOST_PARAMETERS = 2**28

# The largest value of each size that does not depend on the model's width. The first pattern that matches counts.
_LIMITS = {
    r".*vocab(_size.*)?": VOCABULARY,
    r"(moe|shared|expert).*_(intermediate|ffn_hidden)_size": 16,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_inner|n_inner|dff|dim_ff|feed_forward_size": 32,
    r".*_(lora_rank|lowrank)|hidden_size_per_layer_input|.*_d_state|.*state_size": 16,
    r"(n_routed|num|num_local|moe_num)_experts|zero_expert_num": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|n_group|num_expert_group": 2,
    r"topk_group": 1,
    # Whatever begins only at some length must begin within the probe's short sequences, or it would go unnoticed.
    r"(.*_)?(sliding_window|window_size|window_len)|local_attention|.*floor(_scale)?": WINDOW,
    r".*chunk_?(size|length)|.*block_size|index(er)?_(topk|budget)": CHUNK,
    r"index_topk_blocks|index_num_(local|sink)_tokens": 2,
    r".*softcap.*": 2,
}
_HEADS = r"(.*_)?(attention_heads|n_heads?)|num_heads"
_KEY_HEADS = r".*(key_value|kv)_heads|num_query_groups"
_WIDTH = r"hidden_size|d_model|n_embd|emb_dim"
_GROWS_WITH_WIDTH = (
    r"(attention_hidden|(in|out)put_embedding)_size|(embedding|word_embed_proj|ple_embed)_dim|lru_width"
    r"|hidden_size_global|encoder_cross_output_size"
    r"|mamba_(n_heads|num_heads|d_ssm|headdim)"
)
_MIXER_HEADS = {r"linear_num_(value_)?heads": 2, r"linear_num_key_heads": 2, r"(mamba_)?n_?groups": 1}


def build_twin(config: Any, trust_remote_code: bool) -> Any:
    """A twin whose forward pass runs. Raises `NotImplementedError` if the config cannot be made small enough."""
    failures = []
    for narrow in (True, False):
        try:
            twin = build_skeleton(small_config(config, narrow), trust_remote_code)
            if sum(parameter.numel() for parameter in twin.parameters()) > _MOST_PARAMETERS:
                raise NotImplementedError("it stays too large")
            randomize(twin)
            if not twin.eval()(torch.randint(VOCABULARY, (1, 4)), use_cache=False).logits.isfinite().all():
                raise NotImplementedError("its output is not finite")
            return twin
        except Exception as error:  # Sizes that no longer fit each other can fail in any way.
            failures.append(first_line(error))
    raise NotImplementedError(f"the probe could not run a small copy of it ({failures[0]})")


def randomize(model: torch.nn.Module) -> None:
    allocate(model, torch.device("cpu"))
    for parameter in model.parameters():
        if parameter.ndim < 2:
            parameter.uniform_(0.5, 1.5)
        else:  # Uniform numbers are several times faster to draw than normal ones.
            bound = math.sqrt(3 / parameter.shape[-1])
            parameter.uniform_(-bound, bound)


def small_config(config: Any, narrow: bool = True) -> Any:
    """A copy of `config` with a small vocabulary, MLPs and windows. If `narrow`, it also has only two heads."""
    config = copy.deepcopy(config)
    heads = _head_count(vars(config))
    for fields in _fields(config):
        if narrow:
            # An inner config may repeat the model's width. Without any heads, each is taken to have 64 dimensions.
            _keep_two_heads(fields, _head_count(fields) or heads or max([0, *_sizes(fields, _WIDTH).values()]) // 64)
        _limit(fields, _LIMITS)
        for name, value in fields.items():
            if name.endswith(("pad_token_id", "pad_index")) and isinstance(value, int) and value >= VOCABULARY:
                fields[name] = 0
    return config


def _fields(config: Any) -> Iterator[dict[str, Any]]:
    """The attributes of `config`, of the configs inside it, and of each layer that overrides some."""
    yield vars(config)
    for value in list(vars(config).values()):
        if hasattr(value, "to_dict") and hasattr(value, "model_type"):
            yield from _fields(value)
        yield from getattr(value, "per_layer_overrides", {}).values()


def _sizes(fields: dict[str, Any], pattern: str) -> dict[str, int]:
    return {name: size for name, size in fields.items() if type(size) is int and re.fullmatch(pattern, name)}


def _limit(fields: dict[str, Any], limits: dict[str, int]) -> None:
    def at_most(value: Any, limit: int) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(at_most(each, limit) for each in value)
        return type(value)(min(value, limit)) if type(value) in (int, float) else value

    for name, value in fields.items():
        if limit := next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, name)), None):
            fields[name] = at_most(value, limit)


def _heads(fields: dict[str, Any]) -> dict[str, int]:
    return {name: count for name, count in _sizes(fields, _HEADS).items() if "mamba" not in name}


def _head_count(fields: dict[str, Any]) -> int:
    return _heads(fields).get("num_attention_heads") or next(iter(_heads(fields).values()), 0)


def _keep_two_heads(fields: dict[str, Any], count: int) -> None:
    """Go from `count` heads to two, and shrink the width in proportion."""
    heads, widths = _heads(fields), _sizes(fields, _WIDTH)
    for name, size in _sizes(fields, _KEY_HEADS).items():
        fields[name] = min(size, 2 if size >= count else 1)
    fields.update({name: min(size, 2) for name, size in heads.items()})
    _limit(fields, _MIXER_HEADS)
    if count <= 2:
        return
    for name, size in (widths | _sizes(fields, _GROWS_WITH_WIDTH)).items():
        fields[name] = max(1, 2 * size // count)
    for name, size in widths.items():
        if fields.get("head_dim") not in (None, size // count):  # The width is then free, and kernels like it round.
            fields[name] += -fields[name] % 8

"""The model's transformers config: building it from the flags, and refusing one that model.py does not compute."""

import copy
import logging
from typing import Any

from config import Settings
from layout import expert_layers
from libs.errors import UserError
from model import Config

logger = logging.getLogger(__name__)

CLASSES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}
_OVERRIDES = (
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("hidden_size", "intermediate_size", "vocab_size", "tie_word_embeddings"),
)
_EXPERT_OVERRIDES = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")


def known_keys(architecture: dict[str, Any]) -> dict[str, Any]:
    known = _config_class(architecture).__annotations__.keys() | {
        "model_type",
        "head_dim",
        "rope_theta",
        "rope_scaling",
    }
    if unknown := architecture.keys() - known:
        raise UserError(f'--architecture: "{min(unknown)}" is not one of {", ".join(sorted(known))}.')
    return copy.deepcopy(architecture)  # transformers adds nested keys in place, which would change the settings.


def changed_keys(settings: Settings, keys: dict[str, Any]) -> dict[str, Any]:
    """The keys of the model's config that flags such as --hidden_size change."""
    given = {name: getattr(settings, name) for name in (*_OVERRIDES, *_EXPERT_OVERRIDES)}
    if "num_local_experts" in keys:  # A loaded config has the number of experts under this name.
        given["num_local_experts"] = given.pop("num_experts")
    changes = {name: value for name, value in given.items() if value not in (None, keys.get(name))}
    if settings.pretrained and changes:
        name = next(iter(changes))
        flag = name.replace("_local", "")
        raise UserError(
            f"--pretrained: the weights of {settings.model_name} are for {name} {keys.get(name)}, not {changes[name]}. "
            f"Give --{flag} none, or train from random weights with --pretrained false."
        )
    if keys.get("head_dim") and changes.keys() & {"hidden_size", "num_attention_heads"}:
        sizes = keys | changes
        changes["head_dim"] = sizes["hidden_size"] // sizes["num_attention_heads"]
    if keys.get("layer_types") and "num_hidden_layers" in changes:
        changes["layer_types"] = keys["layer_types"][:1] * changes["num_hidden_layers"]
    return changes


def build_config(keys: dict[str, Any], settings: Settings) -> Config:
    """The config of `keys`. Refuses one that model.py would not compute exactly as transformers does."""
    kind, seq_len = _config_class(keys), settings.seq_len
    try:
        config = kind(**{"max_position_embeddings": max(seq_len, 2048)} | keys)
    except Exception as error:  # Its validators raise several types.
        name, why = kind.__name__.removesuffix("Config"), str(error.__cause__ or error).strip()
        raise UserError(f"The model's sizes are not a valid {name}: {why}") from None
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if min(config.num_hidden_layers, config.hidden_size, config.intermediate_size, heads, kv_heads) < 1:
        raise UserError("The model's sizes must all be at least 1. Check --architecture.")
    if heads % kv_heads:
        fitting = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise UserError(
            f"{kv_heads} key-value heads do not divide {heads} query heads. "
            f"Give --num_key_value_heads one of {fitting}."
        )
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    _check_experts(config, settings)
    if config.head_dim % 2:
        raise UserError(
            f"A width of {config.hidden_size} over {heads} heads gives a head size of {config.head_dim}, and "
            "RoPE needs an even size. Change --num_attention_heads or --hidden_size."
        )
    supported: dict[str, tuple[Any, list[Any]]] = {
        "hidden_act": (config.hidden_act, ["silu"]),
        "attention_dropout": (config.attention_dropout or 0, [0]),
        "use_sliding_window": (getattr(config, "use_sliding_window", False), [False]),
        "rope_type": (config.rope_parameters["rope_type"], ["default", "linear", "llama3", "yarn"]),
    }
    for key, (value, choices) in supported.items():
        if value not in choices:
            raise UserError(
                f"The model's config has {key} {value}, and model.py computes only {', '.join(map(str, choices))}. "
                "Change the config, or fine-tune it with the recipe sft_llama_fsdp."
            )
    if seq_len > config.max_position_embeddings:
        logger.warning("--seq_len %d is beyond the model's %d positions.", seq_len, config.max_position_embeddings)
    return config


def balance_weight(config: Config, settings: Settings) -> float:
    """The number that --balance_loss_weight stands for."""
    if settings.balance_loss_weight != "auto":
        return settings.balance_loss_weight
    # transformers' loss is a mean over the layers, and its shares add up to the experts of a token instead of to 1.
    weight = config.router_aux_loss_coef * config.num_experts_per_tok / len(expert_layers(config))
    return 0.0 if settings.balance_bias_rate else weight


def _check_experts(config: Config, settings: Settings) -> None:
    if config.model_type == "qwen3_moe":
        sizes = config.num_experts_per_tok, config.moe_intermediate_size, config.decoder_sparse_step
        if min(sizes) < 1 or config.num_experts_per_tok > config.num_experts:
            raise UserError(
                f"Each token cannot visit {config.num_experts_per_tok} of {config.num_experts} experts of size "
                f"{config.moe_intermediate_size}, in every {config.decoder_sparse_step} layer(s). Check those sizes."
            )
    flags = (*_EXPERT_OVERRIDES, "balance_loss_weight", "balance_bias_rate")
    given = [flag for flag in flags if getattr(settings, flag) != Settings.model_fields[flag].default]
    if given and not expert_layers(config):
        raise UserError(f"--{given[0]} would have no effect: this model has no experts. Try --config moe.")
    if settings.intermediate_size and len(expert_layers(config)) == config.num_hidden_layers:
        raise UserError(
            "--intermediate_size would have no effect: every layer has experts. Use --moe_intermediate_size."
        )


def _config_class(keys: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    if (model_type := keys.get("model_type", "llama")) not in CLASSES:
        raise UserError(
            f"The model is a {model_type} model, and model.py computes only {', '.join(CLASSES)}. Name one of those, "
            "or fine-tune this one with the recipe sft_llama_fsdp."
        )
    return CONFIG_MAPPING[model_type]

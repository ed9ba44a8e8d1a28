"""The changes that an export makes to its copies of the base's config.json and generation_config.json."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from libs.models.export.base_files import editing_json
from libs.models.pretrained import GENERATION_CONFIG, Pretrained, as_ids

# With output_router_logits on, generation in transformers computes a balance loss, and fails on a padded batch.
_TRAINING_ONLY = ("output_router_logits", "gradient_checkpointing")
_OF_THE_WHOLE = ("tie_word_embeddings", "architectures", "id2label", "label2id")
_DTYPE_KEYS = ("torch_dtype", "dtype")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def edit_config(base: Pretrained, folder: Path, changes: dict[str, Any], dtype: torch.dtype | None, tied: bool) -> None:
    with editing_json(folder / "config.json") as config:
        text = config.setdefault("text_config", {}) if base.is_multimodal else config
        text |= changes
        # A multimodal config may repeat a key of its text config, and then transformers may read either.
        config |= {key: value for key, value in changes.items() if key in config or key in _OF_THE_WHOLE}
        for section in (config, config.get("text_config") or {}):
            section |= {key: False for key in _TRAINING_ONLY if section.get(key)}
            if base.quantization:
                section.pop("quantization_config", None)
            if not tied and section.get("tie_word_embeddings"):  # The base's own head differs from its embedding.
                section["tie_word_embeddings"] = False
        if dtype is not None:
            name = str(dtype).removeprefix("torch.")
            for section in (config, *(value for value in config.values() if isinstance(value, dict))):
                section |= {key: name for key in _DTYPE_KEYS if key in section}
            if not config.keys() & _DTYPE_KEYS:
                config["dtype"] = name
        if config.get("model_type") == "gpt2" and "n_positions" in config:  # llama.cpp's converter reads only n_ctx.
            config.setdefault("n_ctx", config["n_positions"])
        if not base.shapes:  # The model was trained from scratch, so the installed transformers may have written this.
            _add_older_keys(config)


def edit_generation_config(
    base: Pretrained,
    folder: Path,
    stop_token_id: int | Sequence[int] | None,
    config_changes: dict[str, Any],
    changes: dict[str, Any],
) -> None:
    """Make generation stop at the tokens that training taught, as well as at the base's stop tokens."""
    file = folder / GENERATION_CONFIG
    changes = {key: config_changes[key] for key in _TOKEN_IDS if key in config_changes} | changes
    stops = as_ids(changes["eos_token_id"]) if "eos_token_id" in changes else base.stop_token_ids
    if taught := [token for token in as_ids(stop_token_id) if token not in stops]:
        changes["eos_token_id"] = [*taught, *stops]
    if not file.exists() and (changes or not base.shapes):
        from transformers import GenerationConfig

        # Without the file, transformers takes these settings from config.json. With it, only the file counts.
        implied = GenerationConfig.from_model_config(base.whole_config).to_diff_dict()
        changes = {key: value for key, value in implied.items() if not key.startswith(("_", "output_"))} | changes
    with editing_json(file) as generation:
        if changed := {key: value for key, value in changes.items() if generation.get(key) != value}:
            generation |= changed
            generation.pop("_from_model_config", None)  # This key lets transformers prefer config.json's values.


def _add_older_keys(config: dict[str, Any]) -> None:
    """transformers 4, Ollama and llama.cpp ignore `rope_parameters`, and would silently use the default RoPE."""
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        config["rope_theta"] = rope.pop("rope_theta")
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = rope
    if "dtype" in config:
        config["torch_dtype"] = config["dtype"]

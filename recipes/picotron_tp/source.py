"""The model's config (from --model_name or --architecture), its initial weights, its tokenized data, and its export."""

import copy
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from config import Settings
from layout import Layout
from libs.data import TokenData, Tokenizer, TransformersTokenizer, saved_tokenizer
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import Pretrained, export_model, export_new_model, require_same_tokenizer
from libs.parallel import Mesh, fill, initialize, meta_parameters
from libs.training import Checkpoint, open_checkpoint
from model import Llama

if TYPE_CHECKING:
    from transformers import LlamaConfig

logger = logging.getLogger(__name__)

_OVERRIDES = (
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("hidden_size", "intermediate_size", "vocab_size", "tie_word_embeddings"),
)


class Source:
    """The model's config, checked against the layout. Its vocabulary size is set by `read_data` or `of_checkpoint`."""

    tokenizer: Tokenizer | None
    checkpoint: Checkpoint | None = None

    def __init__(self, settings: Settings, layout: Layout) -> None:
        self.settings, self.layout, name = settings, layout, settings.model_name
        self.base = Pretrained(name, settings.trust_remote_code, weights=settings.pretrained) if name else None
        if self.base and self.base.config.model_type != "llama":
            raise UserError(
                f"--model_name {name} is a {self.base.config.model_type} model, and model.py is a Llama. "
                "Name a Llama, or fine-tune this one with the recipe sft_llama_fsdp."
            )
        keys = self.base.config.to_dict() if self.base else _known_keys(settings.architecture or {})
        self._changes = _changes(settings, keys)
        self._vocab_size = (keys | self._changes).get("vocab_size")
        self._has_own_tokenizer = bool(self.base and self.base.has_tokenizer and not settings.tokenizer)
        self.config = _llama_config(keys | self._changes, settings.seq_len)
        layout.check(self.config, settings.seq_len, settings.batch_size_on(layout.dp))
        if self.base and settings.pretrained:
            _check_weights(self.base, self.config)

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, **changes: Any) -> "Source":
        """The model that a run was training, without its data. `changes` replace the run's settings, unless None."""
        if "pp_engine" not in checkpoint.settings:
            raise UserError(f"{checkpoint.path} was written by another recipe. Use that recipe's script.")
        if changes.get("model_name") and not checkpoint.settings["model_name"]:
            raise UserError(f"--model_name would have no effect: {checkpoint.run_dir} was not given one.")
        settings = Settings(**checkpoint.settings | {key: value for key, value in changes.items() if value is not None})
        source = cls(settings, Layout())
        source.checkpoint = checkpoint
        tokenizer = saved_tokenizer(checkpoint.run_dir, settings.trust_remote_code)
        source._take_vocabulary(tokenizer, len(checkpoint.weights()["model.embed_tokens.weight"]))
        return source

    def read_data(self) -> TokenData:
        settings, tokenizer = self.settings, None
        if self.base and self._has_own_tokenizer:
            tokenizer = TransformersTokenizer(self.base.tokenizer(), settings.model_name)
        data = TokenData(
            settings.train_path,
            settings.dev_path,
            tokenizer=tokenizer or settings.tokenizer,
            vocab_size=self._vocab_size,
            val_fraction=settings.val_fraction,
            text_column=settings.text_column,
            skip_bad_records=settings.skip_bad_records,
            trust_remote_code=settings.trust_remote_code,
        )
        self._take_vocabulary(data.tokenizer, data.vocab_size)
        self.layout.check(self.config, settings.seq_len, settings.batch_size_on(self.layout.dp))
        if settings.pretrained and settings.tokenizer:
            logger.warning("--tokenizer replaces the model's own. Unless its ids are the same, leave it out.")
        if data.tokenizer and 2 * data.tokenizer.vocab_size < data.vocab_size:
            logger.warning(
                "The tokenizer %s uses only %d of the model's %d ids. Is --tokenizer missing?",
                *(data.tokenizer.name, data.tokenizer.vocab_size, data.vocab_size),
            )
        return data

    def require_same_tokenizer(self) -> None:
        """After `read_data`: refuse an --init_from run that was trained with another tokenizer."""
        earlier = open_checkpoint(str(self.settings.init_from))
        require_same_tokenizer(earlier.run_dir, self.tokenizer, self.settings.trust_remote_code)

    def load_weights(self, model: nn.Module) -> None:
        """Each rank reads, or randomly initializes, only the slices of the weights that it holds."""
        if (base := self.base) and self.settings.pretrained:
            fill(model, lambda name, slices: base.read(base.stored_as(name)[0], slices))
        else:
            initialize(model, self.settings.seed, lambda name: self.config.initializer_range)

    def export(self, weights: Iterable[tuple[str, Tensor]], folder: Path, mesh: Mesh | None = None) -> None:
        """Write a transformers folder, and check that it gives model.py's logits. Every rank must call this."""
        tokenizer, dtype = self.tokenizer, self.settings.export_dtype or (None if self.base else "float32")
        with meta_parameters():  # The check reads the weights from the export, one block at a time.
            model = Llama(self.config, Kernels("torch"))
        options: dict[str, Any] = {
            "tokenizer": tokenizer.to_transformers() if tokenizer else None,
            "dtype": getattr(torch, dtype) if dtype else None,
            "stop_token_id": tokenizer.eot_id if tokenizer else None,
            "config_changes": self._changes,
            "model": model,
            "seq_len": self.settings.seq_len,
        }
        if tokenizer and not self.settings.pretrained:  # Sampling must never choose an id that stands for no text.
            meaningless = [*tokenizer.unassigned_ids, *range(tokenizer.vocab_size, self.config.vocab_size)]
            options["generation_changes"] = {"suppress_tokens": meaningless or None}
        if self.checkpoint:
            options |= {"run_dir": self.checkpoint.run_dir, "step": self.checkpoint.step}
        if self.base:
            export_model(self.base, weights, folder, mesh, **options)
        else:
            self.config.architectures = ["LlamaForCausalLM"]
            export_new_model(self.config, weights, folder, mesh, **options)

    def _take_vocabulary(self, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self.tokenizer, self.config.vocab_size = tokenizer, vocab_size
        # Unless the tokenizer is the named model's own, the special ids in the config belong to another tokenizer.
        if not self._has_own_tokenizer and (tokenizer or not self.base):
            end = tokenizer.eot_id if tokenizer else None
            ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": None}
            self._changes |= ids
            self.config.update(ids)


def _known_keys(architecture: dict[str, Any]) -> dict[str, Any]:
    from transformers import LlamaConfig

    known = LlamaConfig.__annotations__.keys() | {"rope_theta", "rope_scaling"}
    if unknown := architecture.keys() - known:
        raise UserError(f'--architecture: "{min(unknown)}" is not one of {", ".join(sorted(known))}.')
    return copy.deepcopy(architecture)  # transformers adds nested keys in place, which would change the settings.


def _changes(settings: Settings, keys: dict[str, Any]) -> dict[str, Any]:
    """The keys of the model's config that flags such as --hidden_size change."""
    given = {name: getattr(settings, name) for name in _OVERRIDES}
    changes = {name: value for name, value in given.items() if value not in (None, keys.get(name))}
    if settings.pretrained and changes:
        name = next(iter(changes))
        raise UserError(
            f"--pretrained: the weights of {settings.model_name} are for {name} {keys[name]}, not {changes[name]}. "
            f"Give --{name} none, or train from random weights with --pretrained false."
        )
    if keys.get("head_dim") and changes.keys() & {"hidden_size", "num_attention_heads"}:
        sizes = keys | changes
        changes["head_dim"] = sizes["hidden_size"] // sizes["num_attention_heads"]
    return changes


def _llama_config(keys: dict[str, Any], seq_len: int) -> "LlamaConfig":
    """A LlamaConfig of `keys`. Refuses one that model.py would not compute exactly as transformers does."""
    from transformers import LlamaConfig

    try:
        config = LlamaConfig(**{"max_position_embeddings": max(seq_len, 2048)} | keys)
    except Exception as error:  # Its validators raise several types.
        raise UserError(f"The model's sizes are not a valid Llama: {str(error.__cause__ or error).strip()}") from None
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if min(config.num_hidden_layers, config.hidden_size, config.intermediate_size, heads, kv_heads) < 1:
        raise UserError("The model's sizes must all be at least 1. Check --architecture.")
    if heads % kv_heads:
        fitting = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise UserError(
            f"{kv_heads} key-value heads do not divide {heads} query heads. "
            f"Give --num_key_value_heads one of {fitting}."
        )
    if config.head_dim % 2:
        raise UserError(
            f"A width of {config.hidden_size} over {heads} heads gives a head size of {config.head_dim}, and "
            "RoPE needs an even size. Change --num_attention_heads or --hidden_size."
        )
    supported: dict[str, tuple[Any, list[Any]]] = {
        "hidden_act": (config.hidden_act, ["silu"]),
        "attention_dropout": (config.attention_dropout or 0, [0]),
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


def _check_weights(base: Pretrained, config: "LlamaConfig") -> None:
    with torch.device("meta"):
        model = Llama(config, Kernels("torch"))
    for name, parameter in model.named_parameters():
        stored = base.stored_as(name)
        if not stored or base.shapes[stored[0]] != parameter.shape:
            found = f"has it as {list(base.shapes[stored[0]])}" if stored else "lacks it"
            raise UserError(
                f"{base.name}: its config calls for {name} of shape {list(parameter.shape)}, but its weights file "
                f"{found}. Download or copy the model again."
            )

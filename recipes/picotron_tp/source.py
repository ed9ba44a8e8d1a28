"""The model's config (from --model_name or --architecture), its initial weights, its tokenized data, and its export."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from architecture import CLASSES, balance_weight, build_config, changed_keys, known_keys
from balance import Balance
from config import Settings
from layout import Layout, expert_layers
from libs.data import TokenData, Tokenizer, TransformersTokenizer, saved_tokenizer
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import Pretrained, export_model, export_new_model
from libs.parallel import Mesh, allocate, fill, initialize, meta_parameters
from libs.pretraining import for_export, require_own_model
from libs.training import Average, Checkpoint, open_checkpoint_of
from model import Config, Llama

logger = logging.getLogger(__name__)

CANNOT_EXPORT = (
    "A model that is trained with --balance_bias_rate cannot be exported: transformers' Qwen3-MoE has no routing bias, "
    "and would choose other experts. To get a model that can, train on from it without that flag, with --init_from."
)


class Source:
    """The model's config, checked against the layout. Its vocabulary size is set by `read_data` or `open`."""

    tokenizer: Tokenizer | None
    checkpoint: Checkpoint
    """Only after `open`."""

    def __init__(self, settings: Settings, layout: Layout) -> None:
        self.settings, self.layout, name = settings, layout, settings.model_name
        self.base = Pretrained(name, settings.trust_remote_code, weights=settings.pretrained) if name else None
        keys = self.base.config.to_dict() if self.base else known_keys(settings.architecture or {})
        self._changes = changed_keys(settings, keys)
        self._vocab_size = (keys | self._changes).get("vocab_size")
        self._has_own_tokenizer = bool(self.base and self.base.has_tokenizer and not settings.tokenizer)
        self.config = build_config(keys | self._changes, settings)
        layout.check(self.config, settings.seq_len, settings.batch_size_on(layout.dp))
        if self.base and settings.pretrained:
            _check_weights(self.base, self.config)

    @classmethod
    def open(cls, path: str, average: bool = False, **changes: Any) -> "Source":
        """The model that a run was training, without its data. `changes` replace the run's settings, unless None."""
        checkpoint = Average.open(path, "picotron") if average else open_checkpoint_of(path, "picotron")
        for part in checkpoint.parts if isinstance(checkpoint, Average) else [checkpoint]:
            require_own_model(Settings.folder, part.run_dir, part)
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
        data = settings.token_data(tokenizer=tokenizer or settings.tokenizer, vocab_size=self._vocab_size)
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

    def build(self, kernels: Kernels, dtype: torch.dtype) -> Llama:
        """After `open`: the whole model with the checkpoint's weights, in evaluation mode."""
        weights = self.checkpoint.weights(dtype)
        with meta_parameters():
            model = Llama(self.config, kernels, dtype)
        allocate(model, kernels.device)
        fill(model, lambda name, slices: weights[name])
        for name, values in self.checkpoint.buffers().items():  # Such as the routers' biases.
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, values.to(kernels.device))
        return model.eval()

    def balance(self, mesh: Mesh) -> Balance | None:
        """None for a model without experts."""
        if not (layers := expert_layers(self.config)):
            return None
        weight = balance_weight(self.config, self.settings)
        return Balance(layers, self.config.num_experts, mesh, weight, self.settings.balance_bias_rate)

    def load_weights(self, model: nn.Module) -> None:
        """Each rank reads, or randomly initializes, only the slices of the weights that it holds."""
        if (base := self.base) and self.settings.pretrained:
            fill(model, base.read_parameter)
        else:
            initialize(model, self.settings.seed, lambda name: self.config.initializer_range)

    def export(
        self, weights: Iterable[tuple[str, Tensor]], folder: Path, mesh: Mesh | None = None, **origin: Any
    ) -> None:
        """Write a transformers folder, and check that it gives model.py's logits. Every rank must call this.

        `origin` is a checkpoint's `run_dir` and `step`, for the model card.
        """
        if self.settings.balance_bias_rate:
            raise UserError(CANNOT_EXPORT)
        tokenizer, dtype = self.tokenizer, self.settings.export_dtype or (None if self.base else "float32")
        with meta_parameters():  # The check reads the weights from the export, one block at a time.
            model = Llama(self.config, Kernels("torch"))
        options: dict[str, Any] = origin | {
            "tokenizer": tokenizer.to_transformers() if tokenizer else None,
            "dtype": getattr(torch, dtype) if dtype else None,
            "stop_token_id": tokenizer.eot_id if tokenizer else None,
            "config_changes": self._changes,
            "model": for_export(model),
            "seq_len": self.settings.seq_len,
        }
        if tokenizer and not self.settings.pretrained:  # Sampling must never choose an id that stands for no text.
            meaningless = [*tokenizer.unassigned_ids, *range(tokenizer.vocab_size, self.config.vocab_size)]
            options["generation_changes"] = {"suppress_tokens": meaningless or None}
        if self.base:
            export_model(self.base, weights, folder, mesh, **options)
        else:
            self.config.architectures = [CLASSES[self.config.model_type]]
            export_new_model(self.config, weights, folder, mesh, **options)

    def _take_vocabulary(self, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self.tokenizer, self.config.vocab_size = tokenizer, vocab_size
        # Unless the tokenizer is the named model's own, the special ids in the config belong to another tokenizer.
        if not self._has_own_tokenizer and (tokenizer or not self.base):
            end = tokenizer.eot_id if tokenizer else None
            ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": None}
            self._changes |= ids
            self.config.update(ids)


def _check_weights(base: Pretrained, config: Config) -> None:
    with torch.device("meta"):
        model = Llama(config, Kernels("torch"))
    for name, parameter in model.named_parameters():
        if (stored := base.parameter_shape(name)) != parameter.shape:
            found = f"has it as {list(stored)}" if stored else "lacks it"
            raise UserError(
                f"{base.name}: its config calls for {name} of shape {list(parameter.shape)}, but its weights file "
                f"{found}. Download or copy the model again."
            )

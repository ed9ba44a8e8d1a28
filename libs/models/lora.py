"""LoRA through peft: adding it to a model on the meta device, and the adapter folder that peft loads."""

import difflib
import json
import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from libs.errors import UserError
from libs.models.causal_lm import CausalLM
from libs.models.pretrained import has_tokenizer, load_tokenizer
from libs.parallel.shards import derive_seed

ALL_LINEAR = "all-linear"

_CONFIG_FILE = "adapter_config.json"
_WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
# Each changes what the same tensors mean.
_VARIANTS = (
    "use_rslora",
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layers_to_transform",
)


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float = 0.0
    targets: tuple[str, ...] = (ALL_LINEAR,)
    """The ends of module names. `all-linear` stands for every linear layer in the blocks."""


def add_lora(model: CausalLM, lora: Lora) -> None:
    """Freeze `model` and give its targets adapters, which `weight_reader` knows how to fill."""
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=_resolve_targets(model, lora.targets),
    )
    with warnings.catch_warnings():
        # peft warns that an adapter on a tied weight is hard to merge. The export unties it.
        warnings.simplefilter("ignore")
        inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    model.cast_frozen()


def _resolve_targets(model: CausalLM, targets: tuple[str, ...]) -> list[str]:
    from transformers.pytorch_utils import Conv1D

    def is_linear(module: nn.Module) -> bool:
        return isinstance(module, nn.Linear | Conv1D)

    names = [name for name, module in model.named_modules() if is_linear(module)] + [model.embedding_name]
    resolved = set(targets) - {ALL_LINEAR}
    for target in resolved:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            choices = sorted({name.rpartition(".")[2] for name in names} | {ALL_LINEAR})
            nearest = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(target, choices, 1))
            raise UserError(f"--lora_targets: this model has no {target}.{nearest} It has {', '.join(choices)}.")
    if ALL_LINEAR in targets:
        modules = (pair for block in model.blocks for pair in block.named_modules())
        resolved |= {name.rpartition(".")[2] for name, module in modules if is_linear(module)}
    return sorted(resolved)


def adapted_layers(model: CausalLM) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """peft's starting point for the adapter weight `name`, as a function of the seed and the name alone."""
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    if ".lora_A." in name:
        bound = 1 / math.sqrt(shape[1])
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)
    return torch.randn(shape, generator=generator) if ".lora_embedding_B." in name else torch.zeros(shape)


def weight_change(name: str, layer: Any, weights: dict[str, Tensor]) -> Tensor:
    """What merging adds to the weight of the adapted `layer`, which is called `name`."""
    if f"{name}.lora_embedding_A.default" in weights:
        change = (weights[f"{name}.lora_embedding_B.default"] @ weights[f"{name}.lora_embedding_A.default"]).T
    else:
        change = weights[f"{name}.lora_B.default.weight"] @ weights[f"{name}.lora_A.default.weight"]
        change = change.T if layer.fan_in_fan_out else change
    return change * layer.scaling["default"]


def write_adapter(model: Any, base_name: str, weights: dict[str, Tensor], folder: Path) -> None:
    config = model.peft_config["default"]
    stored = json.loads(json.dumps(config.to_dict(), default=sorted))
    stored |= {"base_model_name_or_path": base_name, "inference_mode": True}
    (folder / _CONFIG_FILE).write_text(json.dumps(stored, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    tensors = {_PREFIX + name.replace(".default", ""): value.contiguous() for name, value in weights.items()}
    save_file(tensors, folder / _WEIGHTS_FILE, metadata={"format": "pt"})


class Adapter:
    """A LoRA adapter as peft stores it."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        try:
            config = json.loads((self.folder / _CONFIG_FILE).read_text(encoding="utf-8"))
            self._tensors = load_file(self.folder / _WEIGHTS_FILE)
            self.base_name: str = config["base_model_name_or_path"]
            targets = config["target_modules"]
            targets = (targets,) if isinstance(targets, str) else tuple(targets)
            self.lora = Lora(config["r"], config["lora_alpha"], config.get("lora_dropout", 0.0), targets)
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise UserError(f"{folder} is not a complete LoRA adapter ({error}).") from None
        if variants := [name for name in _VARIANTS if config.get(name)]:
            raise UserError(f"The adapter {folder} uses {', '.join(variants)}. Merge it with peft, and use that.")

    @staticmethod
    def is_in(folder: str | Path) -> bool:
        return (Path(folder) / _CONFIG_FILE).is_file()

    def tokenizer(self, trust_remote_code: bool = False) -> Any:
        """The one that it was trained with, or None if the folder has none."""
        return load_tokenizer(self.folder, str(self.folder), trust_remote_code) if has_tokenizer(self.folder) else None

    def weights(self, model: CausalLM) -> dict[str, Tensor]:
        """Its tensors under the names that they have in `model`, to which its `lora` has been added."""
        weights = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            tensor = self._tensors.get(_PREFIX + name.replace(".default", ""))
            if tensor is not None and tensor.shape == parameter.shape:
                weights[name] = tensor
            elif tensor is not None or parameter.requires_grad:
                raise UserError(f"The adapter {self.folder} does not fit this base model: {name} differs.")
        if len(weights) < len(self._tensors):
            raise UserError(f"The adapter {self.folder} has tensors that plain LoRA on this base model does not.")
        return weights

"""LoRA through peft: adding adapters to a model on the meta device, and reading and writing peft's adapter folder."""

import difflib
import json
import logging
import math
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from libs.errors import UserError
from libs.models.causal_lm import CausalLM
from libs.models.classifier import SCORE, SCORE_WEIGHT
from libs.models.download import ADAPTER_CONFIG, ADAPTER_FILES, find_folder, has_tokenizer
from libs.models.moe.experts import Experts
from libs.models.nf4.imports import import_bitsandbytes
from libs.models.pretrained import Pretrained, load_tokenizer
from libs.models.projections import adapted_forward
from libs.models.stored.multimodal import TOWER
from libs.models.weight_files import WeightFiles, model_files
from libs.parallel.shards import derive_seed

logger = logging.getLogger(__name__)

ALL_LINEAR = "all-linear"
EXPERTS = "experts"

_PREFIX = "base_model.model."
# In some mixtures of experts, peft reads these names as meaning the routed experts too, and at another rank.
_MLP_NAMES = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
# The options of peft's that Ladle implements, or that do not change what an adapter computes. With any other option
# away from its default, the same tensors may be a different model.
_KNOWN_OPTIONS = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "bias", "fan_in_fan_out", "base_model_name_or_path"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("task_type", "inference_mode", "auto_mapping", "peft_version", "eva_config"),
}
# The other values of init_lora_weights, such as pissa, olora and loftq, also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float = 0.0
    targets: tuple[str, ...] = (ALL_LINEAR,)
    """The modules to adapt, such as q_proj. `all-linear` stands for every linear layer in the blocks, and `experts`
    for both projections of every routed expert."""
    rslora: bool = False
    """Scale the adapter by alpha / sqrt(rank), as rank-stabilized LoRA does, instead of by alpha / rank."""


def add_lora(model: CausalLM, lora: Lora) -> None:
    """Freeze `model` and add an adapter to each target module. `weight_reader` gives the adapters their values."""
    from peft import LoraConfig, inject_adapter_in_model

    import_bitsandbytes()
    modules, stacks = _resolve_targets(model, lora.targets)
    if stacks and lora.dropout:
        raise UserError("--lora_dropout cannot be used with LoRA on the experts: peft would not load that adapter.")
    if model.mixture.layers and not stacks:
        logger.info("The routed experts have no adapter. To give them one, add %s to --lora_targets.", EXPERTS)
    config = LoraConfig(
        task_type="SEQ_CLS" if model.classifier else "CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        use_rslora=lora.rslora,
        target_modules=modules,
        target_parameters=stacks or None,
    )
    with warnings.catch_warnings():
        # peft warns that an adapter on a tied weight is hard to merge. Ladle's merge unties the weight.
        warnings.simplefilter("ignore")
        inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    config.target_modules = modules  # peft may have shortened them to names that also match the routed experts.
    for layer in adapted_layers(model).values():
        if isinstance(layer.get_base_layer(), Experts):
            layer.forward = partial(_pass_factors_down, layer)
        else:
            layer.forward = partial(adapted_forward, layer)
    if model.classifier:
        model.get_submodule(SCORE).requires_grad_(True)
    model.mixture.watch(model)
    model.cast_frozen()


def _pass_factors_down(layer: Any, *args: Tensor, factors: Mapping[str, Any] | None = None) -> Tensor:
    """Replaces the forward of peft's wrapper around a stack of experts, which would add the adapter to the stack."""
    factors = dict(factors or {})
    if not layer.disable_adapters:
        a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        factors[layer.parameter_name] = _stack_factors(layer, a, b * layer.scaling["default"])
    return layer.base_layer(*args, factors=factors)


def _stack_factors(layer: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """peft's a: [experts * rank, n] and b: [m, rank * experts] as two stacks, whose product has the stack's shape."""
    a, b = a.unflatten(0, (layer.num_experts, -1)), b.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
    return (b, a) if getattr(layer, "_did_swap_in_out_features", False) else (a.mT, b.mT)


def _resolve_targets(model: CausalLM, targets: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """peft's `target_modules`, and its `target_parameters`, which are stacks of experts."""
    from transformers.pytorch_utils import Conv1D

    def is_linear(module: nn.Module) -> bool:
        return isinstance(module, nn.Linear | Conv1D)

    def matching(target: str, among: list[str]) -> list[str]:
        return [name for name in among if f".{name}".endswith(f".{target}")]

    def tails(among: list[str], parts: int) -> set[str]:
        return {".".join(name.split(".")[-parts:]) for name in among}

    names = [name for name, module in model.named_modules() if is_linear(module) and name != SCORE]
    names.append(model.embedding_name)
    experts = {layer.experts: model.get_submodule(layer.experts) for layer in model.mixture.layers.values()}
    all_stacks = [name for path, each in experts.items() for name, p in each.named_parameters(path) if p.ndim == 3]
    modules, stacks = set(), set()
    for target in targets:
        if target == ALL_LINEAR:
            inside = (pair for block in model.blocks for pair in block.named_modules())
            linear = tails([name for name, module in inside if is_linear(module)], 1)
            # A short name such as "0" may also be that of a module that is not linear. Then the whole names are used.
            others = tails([name for name, module in model.named_modules() if not is_linear(module)], 1)
            linear = linear - others | {whole for name in linear & others for whole in matching(name, names)}
            modules |= {name for name in linear if not _peft_refuses(model, name)}
        elif target == EXPERTS and all_stacks:
            stacks |= tails(all_stacks, 2)
        elif matching(target, names):
            if _peft_refuses(model, target):
                raise UserError(f"--lora_targets: peft allows no adapter on this model's {target}. Leave it out.")
            modules.add(target)
        elif "." in target and matching(target, all_stacks):
            stacks.add(target)
        else:
            choices = sorted(tails(names, 1) | {ALL_LINEAR} | tails(all_stacks, 2) | tails(list(experts), 1))
            nearest = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(target, choices, 1))
            raise UserError(f"--lora_targets: this model has no {target}.{nearest} It has {', '.join(choices)}.")
    if model.tower is not None:  # Whole names, since a tower's q_proj, say, need not be a linear layer.
        of_tower = {name for name, module in model.tower.named_modules(prefix="tower") if type(module) is nn.Linear}
        modules = {name for target in modules for name in matching(target, names)}
        modules |= of_tower if ALL_LINEAR in targets else set()
        if not modules & of_tower:
            raise UserError(f"--train_vision would have no effect: the tower has no {' and no '.join(targets)}.")
    for target in modules.intersection(_MLP_NAMES) if experts else ():
        modules = modules - {target} | tails(matching(target, names), 2)
    return sorted(modules), sorted(stacks)


def _peft_refuses(model: CausalLM, target: str) -> bool:
    """Mamba's fused kernels read some layers' weights directly, and so would skip an adapter on those layers."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, target.rpartition(".")[2])
    except ValueError:
        return True
    return False


def adapted_layers(model: CausalLM) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """The adapter weight `name`, initialized as peft does it. The value depends only on the seed and the name."""
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    if ".lora_A." in name:
        bound = 1 / math.sqrt(shape[1])
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)
    return torch.randn(shape, generator=generator) if ".lora_embedding_B." in name else torch.zeros(shape)


def adapted_weight(name: str, layer: Any) -> str:
    """The name, in the model without LoRA, of the weight that the adapted `layer` changes."""
    return f"{name.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"


def weight_change(name: str, layer: Any, weights: dict[str, Tensor]) -> Tensor:
    """What merging adds to the weight of the adapted `layer`, which is called `name`."""
    if f"{name}.lora_embedding_A.default" in weights:
        change = (weights[f"{name}.lora_embedding_B.default"] @ weights[f"{name}.lora_embedding_A.default"]).T
    elif hasattr(layer, "parameter_name"):
        change = torch.bmm(*_stack_factors(layer, *(weights[f"{name}.lora_{x}.default.weight"] for x in "AB")))
    else:
        change = weights[f"{name}.lora_B.default.weight"] @ weights[f"{name}.lora_A.default.weight"]
        change = change.T if layer.fan_in_fan_out else change
    return change * layer.scaling["default"]


def write_adapter(model: Any, base_name: str, weights: dict[str, Tensor], folder: Path, nf4: bool = False) -> None:
    """`nf4` notes in the weights' file that the base was quantized. peft's config has no key for that."""
    config = model.peft_config["default"]
    stored = _as_json(config)
    stored |= {"base_model_name_or_path": base_name, "inference_mode": True}
    stored |= {"modules_to_save": [SCORE]} if model.classifier else {}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(stored, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    tensors = {_PREFIX + name.replace(".default", ""): value.contiguous() for name, value in weights.items()}
    save_file(tensors, folder / ADAPTER_FILES[0], metadata={"format": "pt"} | ({"quantize": "nf4"} if nf4 else {}))


def _as_json(config: Any) -> dict[str, Any]:
    return json.loads(json.dumps(config.to_dict(), default=sorted))


def _unsupported(config: dict[str, Any]) -> list[str]:
    """The options in an adapter_config.json with which Ladle would not compute what peft does."""
    from peft import LoraConfig

    defaults = _as_json(LoraConfig())
    if config.get("init_lora_weights") in _PLAIN_STARTS:
        defaults["init_lora_weights"] = config["init_lora_weights"]
    if config.get("task_type") == "SEQ_CLS" and {*(config.get("modules_to_save") or ())} <= {SCORE, "classifier"}:
        defaults["modules_to_save"] = config.get("modules_to_save")
    others = {name: value for name, value in config.items() if name not in _KNOWN_OPTIONS}
    return [f"{name}={value!r}" for name, value in others.items() if (value or None) != (defaults.get(name) or None)]


def _targets(config: dict[str, Any], tensor_names: Iterable[str]) -> tuple[str, ...]:
    """What the adapter adapts. Its config may select that by patterns, and may name modules that its model lacks."""
    from peft.tuners.tuners_utils import check_target_module_exists

    stacks = [name if "." in name else f"{EXPERTS}.{name}" for name in config.get("target_parameters") or ()]
    names = {name.removeprefix(_PREFIX).partition(".lora_")[0] for name in tensor_names if ".lora_" in name}
    adapted = sorted(name for name in names if not name.replace(".base_layer", "").endswith(f".{EXPERTS}"))
    modules = config["target_modules"] or []
    if modules == ALL_LINEAR:
        modules = adapted
    elif isinstance(modules, str) or config.get("exclude_modules") or config.get("layers_to_transform") is not None:
        modules = [name for name in adapted if check_target_module_exists(SimpleNamespace(**config), name)]
    else:
        modules = [target for target in modules if any(f".{name}".endswith(f".{target}") for name in adapted)]
    return (*modules, *stacks)


class Adapter:
    """A LoRA adapter in a folder, as peft stores it."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        self.holds_base = (self.folder / "config.json").is_file() and bool(model_files(self.folder))
        """Whether the folder also holds a whole model. transformers then applies the adapter to that model, so
        `base_name` is the folder itself. Open it with `Pretrained(base_name, ignore_adapter=True)`."""
        if not (files := [self.folder / name for name in ADAPTER_FILES if (self.folder / name).exists()]):
            raise UserError(f"{folder} is not a complete LoRA adapter: it has no {' and no '.join(ADAPTER_FILES)}.")
        self._tensors = dict(WeightFiles(files[:1]))
        try:
            config = json.loads((self.folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))
            if unsupported := _unsupported(config):
                raise UserError(
                    f"The adapter {folder} uses {', '.join(unsupported)}, which Ladle does not support. Merge it into "
                    "its base model with peft's merge_and_unload(), and use the merged model."
                )
            named = config.get("base_model_name_or_path")
            self.base_name: str | None = str(self.folder.resolve()) if self.holds_base else named
            dropout, rslora = config.get("lora_dropout", 0.0), bool(config.get("use_rslora"))
            self.lora = Lora(config["r"], config["lora_alpha"], dropout, _targets(config, self._tensors), rslora)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, re.error) as error:
            raise UserError(f"{folder} is not a complete LoRA adapter ({error}).") from None
        if not self.lora.targets:
            raise UserError(f"The adapter {folder} has no tensors for any of its target_modules.")

    @staticmethod
    def is_in(folder: str | Path) -> bool:
        return (Path(folder).expanduser() / ADAPTER_CONFIG).is_file()

    @classmethod
    def find(cls, name: str | Path) -> Self | None:
        """The adapter in the folder or Hub repository `name`, or None if that holds something else."""
        folder = find_folder(str(name), weights=False)
        return cls(folder) if cls.is_in(folder) else None

    @property
    def quantize(self) -> str | None:
        """The --quantize that Ladle trained the adapter with."""
        if not (path := self.folder / ADAPTER_FILES[0]).exists():
            return None
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("quantize")

    @property
    def has_score(self) -> bool:
        """Whether it makes its base a classifier, such as a reward model."""
        return _PREFIX + SCORE_WEIGHT in self._tensors

    @property
    def embedding_rows(self) -> int:
        """The size of the vocabulary, if the adapter holds a whole embedding or head. Otherwise 0."""
        whole = (tensor for name, tensor in self._tensors.items() if ".lora_" not in name and tensor.ndim == 2)
        return max((len(tensor) for tensor in whole if len(tensor) > 1), default=0)

    def tokenizer(self, trust_remote_code: bool = False, base: Pretrained | None = None) -> Any:
        """The tokenizer that the adapter was trained with, or None if the folder has none."""
        if not has_tokenizer(self.folder):
            return None
        return load_tokenizer(self.folder, str(self.folder), trust_remote_code, base and base.whole_config)

    def adapts_tower(self, base: Pretrained) -> bool:
        return any(base.text_name(name.removeprefix(_PREFIX)).startswith(TOWER) for name in self._tensors)

    def weights(self, model: CausalLM, base: Pretrained | None = None) -> dict[str, Tensor]:
        """The adapter's tensors under their names in `model`. Call `add_lora(model, adapter.lora)` first.

        Give `base` if it may be multimodal. The adapter then has the names of the whole model.
        """
        rename = base.text_name if base else str
        tensors = {rename(name.removeprefix(_PREFIX)): tensor for name, tensor in self._tensors.items()}
        found = {}  # By parameter, because a tensor for either of two tied names is the value of both.
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name, parameter in parameters.items():
            tensor = tensors.pop(name.replace(".default", ""), None)
            if tensor is not None and tensor.shape == parameter.shape:
                found[parameter] = tensor
            elif tensor is not None or (parameter.requires_grad and name != SCORE_WEIGHT):
                raise UserError(
                    f"The adapter {self.folder} does not fit this base model: {name} is missing or has another shape."
                )
        if tensors:
            raise UserError(
                f"The adapter {self.folder} has tensors for which its target_modules have no place in this base "
                f"model, such as {min(tensors)}."
            )
        return {name: found[parameter] for name, parameter in parameters.items() if parameter in found}

"""An ESFT adapter: the trained weights, which replace the base model's weights of the same names.

The folder has the ESFT authors' format: `expert_cfg.json`, and safetensors files with DeepSeek's tensor names (the
"adapter keys"). Ladle adds `adapter_origin.json`, which their code ignores.
"""

import dataclasses
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor

from libs.data import read_json
from libs.errors import UserError, check_format_version
from libs.kernels import Kernels
from libs.models.esft.selection import ExpertConfig
from libs.models.export.model import export_model
from libs.models.moe.experts import Experts
from libs.models.moe.model import EXPERT_KEY, MoeLM, adapter_key, is_shared_expert
from libs.models.pretrained import Pretrained, as_ids
from libs.models.weight_files import LazyTensors, WeightFiles, write_weights
from libs.parallel import Mesh
from libs.parallel.gather import gather_to_main

_ORIGIN_FILE = "adapter_origin.json"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class AdapterOrigin:
    """The base model that an adapter was trained on, and the chat template and stop token of its training."""

    base_model: str | None
    base_fingerprint: str
    chat_template: str | None = None
    stop_token_id: int | list[int] | None = None
    """A list if the template ends tool calls with another token than answers."""

    @classmethod
    def of(
        cls, base: Pretrained, chat_template: str | None = None, stop_token_id: int | Sequence[int] | None = None
    ) -> Self:
        ids = as_ids(stop_token_id)
        return cls(base.location, _fingerprint(base), chat_template, ids if len(ids) > 1 else next(iter(ids), None))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """The origin stored in `folder`, or None for an adapter that DeepSeek's scripts wrote."""
        file = folder / _ORIGIN_FILE
        if not file.exists():
            return None
        fields = read_json(file)
        try:
            check_format_version(fields.pop("format_version"), _FORMAT_VERSION, file)
            return cls(**fields)
        except (AttributeError, KeyError, TypeError):
            raise UserError(f"{file} is damaged. Restore it, or remove it and give --base_model_path.") from None

    def write(self, folder: Path) -> None:
        fields = {"format_version": _FORMAT_VERSION} | dataclasses.asdict(self)
        (folder / _ORIGIN_FILE).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

    def check(self, base: Pretrained, source: str | Path) -> None:
        if _fingerprint(base) != self.base_fingerprint:
            raise UserError(
                f"{source} was trained on another base model: the routers of {base.name} differ from those of "
                f"{self.base_model or 'its base'} at the time of training. Give that model as its base."
            )


class ExpertAdapter:
    """Trained weights by adapter key, and the expert config that selected them."""

    CONFIG_FILE = "expert_cfg.json"

    def __init__(self, name: str | Path, weights: Mapping[str, Tensor], folder: Path, step: int | None = None) -> None:
        """`folder` has the expert config and the origin. If it has no config, one is inferred from the keys.

        `step` is the step of the checkpoint that `weights` are from, if they are from one.
        """
        self.name, self.origin = str(name), AdapterOrigin.read(folder)
        self.folder, self.step = folder, step
        # The keys of older adapters lack the `model.` prefix.
        names = {adapter_key(n if n.startswith(("model.", "lm_head.")) else f"model.{n}"): n for n in weights}
        self.weights = LazyTensors(names, lambda key: weights[names[key]])
        configs = [*folder.glob(self.CONFIG_FILE), *folder.glob(f"*_ep0/{self.CONFIG_FILE}")]
        self.config = ExpertConfig.read(configs[0]) if configs else _config_of(list(self.weights))

    @property
    def base_name(self) -> str | None:
        return self.origin.base_model if self.origin else None

    @classmethod
    def find(cls, folder: str | Path) -> Self | None:
        """The adapter in `folder`, or in its `last_checkpoint_ep<rank>` folders. Weights are read lazily."""
        folder = Path(folder).expanduser()
        if (folder / "checkpoint.json").exists():  # The only safetensors file in a checkpoint holds buffers.
            return None
        ranks = {
            int(match[1]): path
            for path in folder.glob("last_checkpoint_ep*")
            if (match := re.fullmatch(r"last_checkpoint_ep(\d+)", path.name))
        }
        files = sorted(folder.glob("*.safetensors"))
        if ranks and not files:
            if missing := set(range(max(ranks))) - ranks.keys():
                raise UserError(f"{folder} lacks last_checkpoint_ep{min(missing)}, and so that rank's experts.")
            files = [file for _, path in sorted(ranks.items()) for file in sorted(path.glob("*.safetensors"))]
        return cls(folder, WeightFiles(files), folder) if files else None

    def apply(self, model: MoeLM, base: Pretrained) -> None:
        """Select this adapter's experts in `model`, or refuse an adapter that does not fit. Then call `model.load`."""
        if self.origin:
            self.origin.check(base, self.name)
        model.select(self.config, f"{self.name} is not an adapter for {base.name}: it")
        wanted = model.trained_shapes()
        stored = {key: tuple(t.shape) for key, t in self.weights.items()}
        for key, shape in wanted.items():
            if key not in stored:
                raise UserError(f"{self.name} lacks {key}, which its expert config selects. Copy all of its files.")
            if stored[key] != shape:
                raise UserError(
                    f"{self.name} is not an adapter for {base.name}: {key} has shape {stored[key]} in the adapter "
                    f"and {shape} in the model."
                )
        tied = {name for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
        if unknown := stored.keys() - wanted.keys() - tied:
            raise UserError(
                f"{self.name} holds {min(unknown)}, which its expert config does not select in {base.name}. "
                "Check that the folder is an adapter, and for this model."
            )

    def parameters(self, base: Pretrained) -> Mapping[str, Tensor]:
        """The parameters of transformers' model that this adapter changes. Each is read when it is looked up.

        A stack of experts is the base's, in fp32, with the trained experts written into it.
        """
        model = MoeLM(base.config, Kernels("torch"), seq_len=16)  # It stays on the meta device.
        self.apply(model, base)
        pieces, routed = defaultdict(list), set(model.expert_names)
        keys = {name: adapter_key(name) for name, parameter in model.named_parameters() if parameter.requires_grad}
        for name in routed & keys.keys():
            path, expert, projection, kind = name.rsplit(".", 3)
            part = cast(Experts, model.get_submodule(path)).parts[f"{projection}.{kind}"]
            pieces[f"{path}.{part.stack}"].append((keys.pop(name), int(expert), part))

        def read(name: str) -> Tensor:
            if name in keys:
                return self.weights[keys[name]]
            stack = base.read_parameter(name).to(torch.float32, copy=True)
            for key, expert, part in pieces[name]:
                part.of(stack[expert]).copy_(self.weights[key])
            return stack

        return LazyTensors([*keys, *sorted(pieces)], read)

    def merged(self, base: Pretrained) -> Iterable[tuple[str, Tensor]]:
        """`parameters`, as `export_model` takes them."""
        return self.parameters(base).items()

    def tokenizer(self, base: Pretrained) -> Any:
        """The base's tokenizer, with the chat template that the adapter was trained with."""
        tokenizer = base.tokenizer()
        if self.origin and self.origin.chat_template:
            tokenizer.chat_template = self.origin.chat_template
        return tokenizer

    def export(self, base: Pretrained, folder: str | Path, *, dtype: torch.dtype | None = None) -> None:
        """Write `base` with this adapter merged in, and with the chat template and stop token of its training."""
        stop = self.origin.stop_token_id if self.origin else None
        options: dict[str, Any] = {"tokenizer": self.tokenizer(base), "dtype": dtype, "stop_token_id": stop}
        export_model(base, self.merged(base), folder, run_dir=self.folder, step=self.step, **options)


def write_adapter_weights(model: MoeLM, folder: Path, mesh: Mesh) -> int:
    """Write every rank's trained weights in fp32, with their expert config. Returns the size of the weights in bytes.

    Every rank must call this.
    """
    mine = {adapter_key(name): p.detach() for name, p in model.named_parameters() if p.requires_grad}
    tensors = ((key, tensor.cpu()) for key, tensor in gather_to_main(mine, mesh))
    if mesh.is_main:
        write_weights(tensors, folder, "adapter", index=False)
        if model.selection:
            model.selection.write(folder / ExpertAdapter.CONFIG_FILE)
    else:
        for _ in tensors:
            pass
    return sum(4 * torch.Size(shape).numel() for shape in model.trained_shapes().values())


def _fingerprint(base: Pretrained) -> str:
    """A hash of the first rows of the routers, which tells two models of the same shape apart.

    Only the signs are hashed, so a copy in another type or file layout has the same fingerprint.
    """
    routers: dict[int, str] = {}
    for name in sorted(base.shapes):  # The model's own layers come before those of a multi-token prediction head.
        if match := re.search(r"layers\.(\d+)\.\w+\.(gate|router|router\.layer)\.weight$", name):
            routers.setdefault(int(match[1]), name)
    digest = hashlib.sha256()
    for _, name in sorted(routers.items()):
        digest.update(torch.signbit(base.read(name, (slice(0, 8),)).float()).numpy().tobytes())
    return digest.hexdigest()[:16]


def _config_of(keys: list[str]) -> ExpertConfig:
    experts = defaultdict(set)
    for match in filter(None, map(EXPERT_KEY.fullmatch, keys)):
        experts[int(match[2])].add(int(match[3]))
    others = [key for key in keys if not EXPERT_KEY.fullmatch(key)]
    return ExpertConfig(
        experts={layer: sorted(ids) for layer, ids in experts.items()},
        shared_experts=any(map(is_shared_expert, others)),
        non_expert_modules=not all(map(is_shared_expert, others)),
    )

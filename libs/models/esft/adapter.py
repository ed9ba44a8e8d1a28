"""An ESFT adapter: the trained weights, which replace the base model's weights of the same names.

The folder has the ESFT authors' format: `expert_cfg.json`, and safetensors files with DeepSeek's tensor names (the
"adapter keys"). Ladle adds `adapter_origin.json`, which their code ignores.
"""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from libs.data import read_json
from libs.errors import UserError, check_format_version
from libs.kernels import Kernels
from libs.models.esft.selection import ExpertConfig
from libs.models.export.model import export_model
from libs.models.moe import storage as moe_storage
from libs.models.moe.model import MoeLM
from libs.models.moe.storage import EXPERT_KEY, adapter_key, is_shared_expert
from libs.models.pretrained import Pretrained, as_ids
from libs.models.weight_files import WeightFiles, write_weights
from libs.parallel import Mesh, gather_to_main

_ORIGIN_FILE = "adapter_origin.json"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class AdapterOrigin:
    """The base model that an adapter was trained on, and the chat template and stop token of its training."""

    base_model: str
    base_fingerprint: str
    chat_template: str | None = None
    stop_token_id: int | list[int] | None = None
    """A list if the template ends tool calls with another token than answers."""

    @classmethod
    def of(
        cls, base: Pretrained, chat_template: str | None = None, stop_token_id: int | Sequence[int] | None = None
    ) -> Self:
        ids = as_ids(stop_token_id)
        name = str(base.folder.resolve()) if Path(base.name).expanduser().exists() else base.name
        return cls(name, moe_storage.fingerprint(base), chat_template, ids if len(ids) > 1 else next(iter(ids), None))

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
        if moe_storage.fingerprint(base) != self.base_fingerprint:
            raise UserError(
                f"{source} was trained on another base model: the routers of {base.name} differ from those of "
                f"{self.base_model} at the time of training. Give that model as --base_model_path."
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
        self.weights: Mapping[str, Tensor] = _ByKey(weights)
        configs = [*folder.glob(self.CONFIG_FILE), *folder.glob(f"*_ep0/{self.CONFIG_FILE}")]
        self.config = ExpertConfig.read(configs[0]) if configs else _config_of(list(self.weights))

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

    def merged(self, base: Pretrained, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """Each of the base's tensors that the adapter changes, by its name on disk, one at a time."""
        return self._merged(MoeLM(base.config, Kernels("torch"), seq_len=16), base, dtype)

    def _merged(self, model: MoeLM, base: Pretrained, dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
        changes = defaultdict(list)
        for key in self.weights:
            place = moe_storage.require(base, key, model.expert_parts)
            changes[place.name].append((key, place))
        for name, parts in changes.items():
            tensor = base.read(name).to(dtype or base.dtype_of(name), copy=True)
            for key, place in parts:
                place.of(tensor).copy_(self.weights[key])
            yield name, tensor

    def export(
        self,
        base: Pretrained,
        folder: str | Path,
        *,
        dtype: torch.dtype | None = None,
        run_dir: str | Path | None = None,
        step: int | None = None,
    ) -> None:
        """Write `base` with this adapter merged in, and with the chat template and stop token of its training."""
        model = MoeLM(base.config, Kernels("torch"), seq_len=16)  # It stays on the meta device.
        self.apply(model, base)
        tokenizer = base.tokenizer()
        if self.origin and self.origin.chat_template:
            tokenizer.chat_template = self.origin.chat_template
        stop = self.origin.stop_token_id if self.origin else None
        options: dict[str, Any] = {"tokenizer": tokenizer, "dtype": dtype, "stop_token_id": stop}
        merged = self._merged(model, base, dtype)
        export_model(base, merged, folder, run_dir=run_dir or self.folder, step=step or self.step, **options)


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


class _ByKey(Mapping[str, Tensor]):
    """A lazy view of `weights` under their adapter keys."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        # The keys of older adapters lack the `model.` prefix.
        self._names = {adapter_key(n if n.startswith(("model.", "lm_head.")) else f"model.{n}"): n for n in weights}

    def __getitem__(self, key: str) -> Tensor:
        return self._weights[self._names[key]]

    def __contains__(self, key: object) -> bool:
        return key in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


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

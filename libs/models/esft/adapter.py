"""An ESFT adapter: the weights that trained, which replace the base model's.

The folder is the ESFT authors': `expert_cfg.json`, and safetensors files keyed as DeepSeek keys its weights.
Ladle adds `adapter_origin.json`, which their code passes over.
"""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from libs.data import read_json
from libs.errors import UserError, check_format_version
from libs.models.esft.selection import ExpertConfig
from libs.models.moe import storage as moe_storage
from libs.models.moe.model import MoeLM
from libs.models.moe.storage import EXPERT_KEY, adapter_key, is_shared_expert
from libs.models.pretrained import Pretrained
from libs.parallel import Mesh

_ORIGIN_FILE = "adapter_origin.json"
_FORMAT_VERSION = 1
_FILE_BYTES = 4 * 2**30


@dataclass(frozen=True)
class AdapterOrigin:
    """What an adapter was trained on top of, and how its examples were rendered."""

    base_model: str
    base_fingerprint: str
    chat_template: str | None = None
    stop_token_id: int | None = None

    @classmethod
    def of(cls, base: Pretrained, chat_template: str | None = None, stop_token_id: int | None = None) -> Self:
        name = str(base.folder.resolve()) if Path(base.name).expanduser().exists() else base.name
        return cls(name, moe_storage.fingerprint(base), chat_template, stop_token_id)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for an adapter that the original scripts wrote."""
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
                f"{source} was trained on another base model: the routers of {base.name} are not those that "
                f"{self.base_model} had then. Give that model as --base_model_path."
            )


class ExpertAdapter:
    """Trained weights by adapter key, and the config that says which they are."""

    CONFIG_FILE = "expert_cfg.json"

    def __init__(self, name: str | Path, weights: Mapping[str, Tensor], folder: Path) -> None:
        """`folder` has the config and the origin. Without a config, the keys tell what trained."""
        self.name, self.origin = str(name), AdapterOrigin.read(folder)
        self.weights: Mapping[str, Tensor] = _ByKey(weights)
        configs = [*folder.glob(self.CONFIG_FILE), *folder.glob(f"*_ep0/{self.CONFIG_FILE}")]
        self.config = ExpertConfig.read(configs[0]) if configs else _config_of(list(self.weights))

    @classmethod
    def find(cls, folder: str | Path) -> Self | None:
        """The adapter in `folder`, or in its `last_checkpoint_ep<rank>` folders. Weights are read when asked for."""
        folder = Path(folder).expanduser()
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
        return cls(folder, _Files(files), folder) if files else None

    def apply(self, model: MoeLM, base: Pretrained) -> None:
        """Give `model` this adapter's selection, or refuse an adapter that is not for it. Load the model afterwards."""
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
        changes = defaultdict(list)
        for key in self.weights:
            place = moe_storage.require(base, key)
            changes[place.name].append((key, place))
        for name, parts in changes.items():
            tensor = base.read(name).to(dtype or base.dtype_of(name), copy=True)
            for key, place in parts:
                tensor[place.slices] = self.weights[key]
            yield name, tensor


def write_adapter_weights(model: MoeLM, folder: Path, mesh: Mesh) -> int:
    """Write what trained on any rank, in fp32, and return its bytes. Every rank must call it."""
    mine = {adapter_key(name): p.detach() for name, p in model.named_parameters() if p.requires_grad}
    holders = {key: rank for rank, keys in reversed(list(enumerate(mesh.gather(list(mine))))) for key in keys}
    files: list[dict[str, tuple[int, ...]]] = [{}]
    total = held = 0
    for key, shape in model.trained_shapes().items():
        size = 4 * torch.Size(shape).numel()
        if held and held + size > _FILE_BYTES:
            files.append({})
            held = 0
        files[-1][key] = shape
        total, held = total + size, held + size

    for number, shapes in enumerate(files, 1):
        tensors = {}
        for key, shape in shapes.items():
            if holders[key] == mesh.rank and not mesh.is_main:
                dist.send(mine[key].cpu(), 0, mesh.host_group)
            elif holders[key] == mesh.rank:
                tensors[key] = mine[key].cpu()
            elif mesh.is_main:
                tensors[key] = torch.empty(shape)
                dist.recv(tensors[key], holders[key], mesh.host_group)
        if mesh.is_main:
            name = f"adapter-{number:05}-of-{len(files):05}" if len(files) > 1 else "adapter"
            save_file(tensors, folder / f"{name}.safetensors", metadata={"format": "pt"})
    return total


class _Files(Mapping[str, Tensor]):
    """Of a name that several files hold, the first is taken: every rank saved the weights that all of them share."""

    def __init__(self, files: list[Path]) -> None:
        self._files: dict[str, Path] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    self._files = dict.fromkeys(file.keys(), path) | self._files
            except (OSError, SafetensorError) as error:
                raise UserError(f"{path} is damaged ({error}). Copy it again.") from None

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


class _ByKey(Mapping[str, Tensor]):
    """Weights under their adapter keys, still read only when asked for."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        # Older adapters were saved from inside `model`.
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

"""Finding the weights of a mixture-of-experts model in its files.

The names on disk differ by model family and by the version of transformers that saved them. Ladle names each weight
by its adapter key, which is the same for all: `model.layers.N.mlp.experts.E.gate_proj.weight`, for example.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from libs.errors import UserError
from libs.models.moe.grouped import Part
from libs.models.pretrained import Pretrained

EXPERT_KEY = re.compile(r"(.*\.layers\.(\d+)\.mlp)\.experts\.(\d+)\.((gate|up|down)_proj\.(weight|bias))")

_OTHER_BLOCK = ".block_sparse_moe."
_MIXTRAL = {"gate": "w1", "up": "w3", "down": "w2"}


class Place(NamedTuple):
    """Where one weight is stored."""

    name: str
    """The name of a tensor on disk."""
    expert: int | None = None
    part: Part | None = None
    """If that tensor is a stack, the weight is `part.of(tensor[expert])`."""

    def of(self, tensor: Tensor) -> Tensor:
        """A view of the weight in the whole stored tensor."""
        return self.part.of(tensor[self.expert]) if self.part else tensor


def adapter_key(parameter_name: str) -> str:
    return parameter_name.replace(_OTHER_BLOCK, ".mlp.")


def is_shared_expert(key: str) -> bool:
    return ".shared_expert" in key or ".shared_mlp." in key


def locate(base: Pretrained, key: str, parts: Mapping[str, Part]) -> Place | None:
    """`parts` says where each tensor of an expert lies, in case the files stack the experts."""

    def stored(*names: str) -> str | None:
        spellings = (spelling for name in names for spelling in (name, name.replace(".mlp.", _OTHER_BLOCK)))
        return next((found for spelling in spellings for found in base.stored_as(spelling)), None)

    if not (match := EXPERT_KEY.fullmatch(key)):
        return Place(name) if (name := stored(key)) else None
    block, expert, part = match[1], int(match[3]), parts.get(match[4])
    if name := stored(key, f"{block}.experts.{expert}.{_MIXTRAL[match[5]]}.{match[6]}"):
        return Place(name)
    name = part and stored(f"{block}.experts.{part.stack}")
    if not name or len(base.shapes[name]) != (3 if match[6] == "weight" else 2) or expert >= base.shapes[name][0]:
        return None
    return Place(name, expert, part)


def require(base: Pretrained, key: str, parts: Mapping[str, Part]) -> Place:
    place = locate(base, key, parts)
    if place is None:
        raise UserError(f"{base.name} has no tensor for {key}, which its config.json calls for. Download it again.")
    return place


def read(base: Pretrained, key: str, shape: Sequence[int], parts: Mapping[str, Part]) -> Tensor:
    name, expert, part = require(base, key, parts)
    value = base.read(name, () if expert is None else (slice(expert, expert + 1),))
    value = part.of(value[0]) if part else value
    if (found := tuple(value.shape)) != tuple(shape):
        raise UserError(f"{base.name}: {key} has shape {found}, but its config.json calls for {tuple(shape)}.")
    return value


def fingerprint(base: Pretrained) -> str:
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

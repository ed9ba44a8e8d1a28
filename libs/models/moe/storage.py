"""Finding the weights of a mixture-of-experts model in its files.

The names on disk differ by model family and by the version of transformers that saved them. Ladle names each weight
by its adapter key, which is the same for all: `model.layers.N.mlp.experts.E.gate_proj.weight`, for example.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from libs.errors import UserError
from libs.models.pretrained import Pretrained

EXPERT_KEY = re.compile(r"(.*\.layers\.(\d+)\.mlp)\.experts\.(\d+)\.(gate|up|down)_proj\.weight")

_OTHER_BLOCK = ".block_sparse_moe."
_MIXTRAL = {"gate": "w1", "up": "w3", "down": "w2"}
# The names under which transformers and Granite stack all of a layer's experts. The gate's rows come before up's.
_STACKS = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))


class Place(NamedTuple):
    """Where one weight is stored."""

    name: str
    """The name of a tensor on disk."""
    slices: tuple[slice, ...]
    """The part of that tensor that is the weight. A slice of a stack keeps the experts' dimension, with size 1."""
    shape: tuple[int, ...]


def adapter_key(parameter_name: str) -> str:
    return parameter_name.replace(_OTHER_BLOCK, ".mlp.")


def is_shared_expert(key: str) -> bool:
    return ".shared_expert" in key or ".shared_mlp." in key


def locate(base: Pretrained, key: str) -> Place | None:
    def whole(*names: str) -> Place | None:
        spellings = (spelling for name in names for spelling in (name, name.replace(".mlp.", _OTHER_BLOCK)))
        found = next((stored for spelling in spellings for stored in base.stored_as(spelling)), None)
        return Place(found, (), base.shapes[found]) if found else None

    if not (match := EXPERT_KEY.fullmatch(key)):
        return whole(key, key.replace(".router.weight", ".router.layer.weight"))
    block, expert, part = match[1], int(match[3]), match[4]
    if place := whole(key, f"{block}.experts.{expert}.{_MIXTRAL[part]}.weight"):
        return place
    stack = whole(*(f"{block}.{names[part == 'down']}" for names in _STACKS))
    if stack is None or len(stack.shape) != 3 or expert >= stack.shape[0]:
        return None
    rows = stack.shape[1] if part == "down" else stack.shape[1] // 2
    first = rows if part == "up" else 0
    return Place(stack.name, (slice(expert, expert + 1), slice(first, first + rows)), (rows, stack.shape[2]))


def require(base: Pretrained, key: str) -> Place:
    place = locate(base, key)
    if place is None:
        raise UserError(f"{base.name} has no tensor for {key}, which its config.json calls for. Download it again.")
    return place


def read(base: Pretrained, key: str, shape: Sequence[int]) -> Tensor:
    place = require(base, key)
    if place.shape != tuple(shape):
        raise UserError(f"{base.name}: {key} has shape {place.shape}, but its config.json calls for {tuple(shape)}.")
    return base.read(place.name, place.slices).view(place.shape)


def fingerprint(base: Pretrained) -> str:
    """A hash of the first rows of the routers, which tells two models of the same shape apart.

    Only the signs are hashed, so a copy in another type or file layout has the same fingerprint.
    """
    routers = {}
    for name in base.shapes:
        if match := re.search(r"layers\.(\d+)\.\w+\.(gate|router|router\.layer)\.weight$", name):
            routers[int(match[1])] = name
    digest = hashlib.sha256()
    for _, name in sorted(routers.items()):
        digest.update(torch.signbit(base.read(name, (slice(0, 8),)).float()).numpy().tobytes())
    return digest.hexdigest()[:16]

"""Reading the checkpoints that DeepSpeed writes, on any number of ranks and at any stage.

DeepSpeed stores each rank's fp32 master weights and Adam moments as a few flat tensors. Its own loader needs the same
number of ranks that saved them, and can run code from the files, which are pickles. So Ladle adds an index that says
where the pieces of each parameter are, and reads the files with `weights_only`. DeepSpeed need not be installed.
"""

import json
import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from libs.errors import UserError, first_line
from libs.models.weight_files import LazyTensors

TAG = "zero"
MOMENTS = ("exp_avg", "exp_avg_sq")

_INDEX = "pieces.json"


class Piece(NamedTuple):
    """Elements `start` to `start + size` of a flattened parameter, at `offset` in a rank's flat tensor `flat`."""

    flat: int
    offset: int
    start: int
    size: int

    def of(self, flat_tensor: Tensor) -> Tensor:
        return flat_tensor.detach()[self.offset : self.offset + self.size]

    def of_whole(self, weight: Tensor) -> Tensor:
        return weight.flatten()[self.start : self.start + self.size]


def write_index(folder: Path, shapes: dict[str, torch.Size], pieces_by_rank: list[dict[str, Piece]]) -> None:
    (folder / _INDEX).write_text(json.dumps({"shapes": shapes, "pieces": pieces_by_rank}))


class ZeroCheckpoint(LazyTensors):
    """The unsharded weights by name. Files are memory-mapped, so only the pieces that are asked for are read."""

    def __init__(self, folder: Path) -> None:
        try:
            index = json.loads((folder / _INDEX).read_bytes())
            self.shapes = {name: torch.Size(shape) for name, shape in index["shapes"].items()}
            self._pieces = [{name: Piece(*piece) for name, piece in held.items()} for held in index["pieces"]]
            files = {int(re.findall(r"\d+", f.name)[-2]): f for f in (folder / TAG).glob("*_optim_states.pt")}
            self._states = [_load(files[rank])["optimizer_state_dict"] for rank in range(len(self._pieces))]
        except (OSError, ValueError, KeyError, RuntimeError, pickle.UnpicklingError) as error:
            cause = first_line(error)
            raise UserError(f"{folder} cannot be read: {cause}. Move it away to use an older checkpoint.") from None
        super().__init__(self.shapes, self._whole)

    def _whole(self, name: str) -> Tensor:
        weight = torch.empty(self.shapes[name], dtype=torch.float32, device="cpu")
        self.read_into(weight.view(-1), name, 0)
        return weight

    def read_into(self, target: Tensor, name: str, start: int, moment: str | None = None) -> None:
        """Fill `target` with the flattened parameter, or one of its moments, from element `start` on."""
        for state, held in zip(self._states, self._pieces, strict=True):
            if piece := held.get(name):
                first, last = max(start, piece.start), min(start + len(target), piece.start + piece.size)
                if first < last:
                    source = piece.of(_flat(state, piece.flat, moment))
                    target[first - start : last - start].copy_(source[first - piece.start : last - piece.start])


def _flat(state: dict[str, Any], index: int, moment: str | None) -> Tensor:
    if "fp32_flat_groups" not in state:
        masters, optimizer = state["single_partition_of_fp32_groups"], state["base_optimizer_state"]
    else:  # ZeRO-3
        masters, optimizer = state["fp32_flat_groups"], state["optimizer_state_dict"]
    return optimizer["state"][index][moment] if moment else masters[index]


class _Inert:
    """Replaces DeepSpeed's own objects, such as its loss scaler, when a file is unpickled. Ladle never reads them."""

    def __init__(self, *args: Any) -> None:
        pass


def _load(path: Path) -> dict[str, Any]:
    named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if code := [name for name in named if not name.startswith("deepspeed.")]:
        raise pickle.UnpicklingError(f"{path.name} names {code[0]}, which is code")
    with torch.serialization.safe_globals([(_Inert, name) for name in named]):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)

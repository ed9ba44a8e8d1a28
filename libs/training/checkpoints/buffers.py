"""A model's buffers in a checkpoint. They are small and unsharded, so every engine stores them in one plain file."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from libs.errors import UserError
from libs.parallel import Mesh, local
from libs.parallel.gather import gather_to_main
from libs.parallel.shards import local_slices

logger = logging.getLogger(__name__)

_FILE = "buffers.safetensors"


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that `state_dict()` would list. Calling that instead would make FSDP2 and ZeRO communicate."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def save_buffers(model: nn.Module, mesh: Mesh, folder: Path) -> Callable[[], None]:
    """Copy the buffers to rank 0's host memory. Calling the result writes them. Every rank must call both."""
    buffers = persistent_buffers(model)
    if mesh.dp.size > 1:
        _warn_if_replicas_differ(buffers, mesh)
    copies = {name: buffer.to("cpu", copy=True).contiguous() for name, buffer in gather_to_main(buffers, mesh)}

    def write() -> None:
        if copies:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _FILE).write_bytes(save(copies))

    return write


def read_buffers(folder: Path) -> dict[str, Tensor]:
    """The buffers of the checkpoint in `folder`, by name. A model without buffers has no such file."""
    try:
        return load_file(folder / _FILE) if (folder / _FILE).exists() else {}
    except SafetensorError as error:
        raise UserError(f"{folder / _FILE} cannot be read: {error}. Use an older checkpoint.") from None


def load_buffers(model: nn.Module, folder: Path) -> None:
    stored, buffers = read_buffers(folder), persistent_buffers(model)
    if missing := sorted(buffers.keys() - stored.keys()):
        logger.warning("%s does not hold the buffer %s, so it keeps the value that it starts with.", folder, missing[0])
    for name in sorted(buffers.keys() & stored.keys()):
        if stored[name].shape != buffers[name].shape:
            raise UserError(
                f"{folder} is of another model: the buffer {name} has shape {list(stored[name].shape)} there, and "
                f"{list(buffers[name].shape)} here. Give the settings in that run's run.yaml."
            )
        local(buffers[name]).copy_(stored[name][local_slices(buffers[name])])


def _warn_if_replicas_differ(buffers: dict[str, Tensor], mesh: Mesh) -> None:
    def digest(buffer: Tensor) -> bytes:
        return hashlib.sha256(local(buffer).cpu().contiguous().flatten().view(torch.uint8).numpy().data).digest()

    digests = mesh.gather({name: digest(buffer) for name, buffer in buffers.items()})
    if differing := [name for name in buffers if len({digests[rank].get(name) for rank in mesh.dp.ranks}) > 1]:
        logger.warning(
            "The buffer %s differs between ranks, so the result depends on their number, and a checkpoint holds only "
            "the first rank's values. Update the buffer from numbers that mesh.dp_cp.sum() has added up.",
            differing[0],
        )

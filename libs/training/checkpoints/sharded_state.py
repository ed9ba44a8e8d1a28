"""Weights and optimizer state in torch.distributed.checkpoint's format, which any layout can read back.

Keys are `model/NAME` and `optimizer/NAME/KEY`, with the parameter's name and whole shape. Frozen weights are
not stored: they are the base model's.
"""

import errno
import os
import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from libs.errors import UserError
from libs.parallel import ParallelModel, local, local_slices
from libs.training.checkpoints.checkpoint import Checkpoint

_NUMBER = ":number"  # Marks state that the optimizer keeps as a Python number.


def save_state(
    parallel: ParallelModel, optimizer: Optimizer, folder: Path, group: dist.ProcessGroup | None
) -> Callable[[], None]:
    """Copy the state to host memory, and write it from a thread. The result waits for every rank's files."""
    import torch.distributed.checkpoint as dcp

    state: dict[str, Tensor] = {}
    for name, parameter in _trained(parallel).items():
        views = parallel.checkpoint_views(name, parameter.detach())
        state |= {f"model/{view}": tensor for view, tensor in views.items()}
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, int | float):
                key, value = (
                    key + _NUMBER,
                    torch.tensor(value, dtype=torch.int64 if type(value) is int else torch.double),
                )
            elif not isinstance(value, Tensor):
                raise UserError(
                    f'The optimizer\'s "{key}" is a {type(value).__name__}: only tensors and numbers are saved.'
                )
            state |= _state_views(parallel, name, parameter, key, value)

    _expect_one_process()
    future: Any = dcp.async_save(state, checkpoint_id=folder, process_group=group, no_dist=group is None)

    def wait() -> None:
        try:
            future.result()
        except dcp.CheckpointException as failure:
            raise _cause(failure, folder) from None

    return wait


def load_state(parallel: ParallelModel, optimizer: Optimizer | None, checkpoint: Checkpoint) -> None:
    """Read this rank's slices, in place. With an optimizer, its state too."""
    trained = _trained(parallel)
    state = {
        f"model/{view}": tensor
        for name, parameter in trained.items()
        for view, tensor in parallel.checkpoint_views(name, parameter.detach()).items()
    }
    if checkpoint.engine != "torch":
        weights = {f"model/{name}": tensor for name, tensor in checkpoint.weights().items()}
        _check_fit(parallel, state, {key: tensor.shape for key, tensor in weights.items()}, checkpoint)
        for key, tensor in state.items():
            local(tensor).copy_(weights[key][local_slices(tensor)])
        return

    metadata = _read_metadata(checkpoint.path)
    stored = metadata.state_dict_metadata
    _check_fit(
        parallel, state, {key: entry.size for key, entry in stored.items() if key.startswith("model/")}, checkpoint
    )
    if optimizer is None:
        _load(state, checkpoint.path, metadata)
        return

    entries: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, entry in stored.items():
        kind, view, key = (*path.split("/", 2), "")[:3]
        if kind == "optimizer":
            entries[view][key] = entry
    groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
    loaded: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, parameter in trained.items():
        view, tensor = next(iter(parallel.checkpoint_views(name, parameter.detach()).items()))
        on_device = groups[id(parameter)].get("fused") or groups[id(parameter)].get("capturable")
        for key, entry in entries[view].items():
            if entry.size == tensor.shape:
                value = torch.zeros_like(parameter, dtype=entry.properties.dtype)
            else:
                on_host = key.endswith(_NUMBER) or (key == "step" and not on_device)
                value = torch.zeros(
                    entry.size, dtype=entry.properties.dtype, device="cpu" if on_host else tensor.device
                )
            loaded[name][key] = value
            state |= _state_views(parallel, name, parameter, key, value)
    _load(state, checkpoint.path, metadata)
    for name, values in loaded.items():
        optimizer.state[trained[name]] = {
            key.removesuffix(_NUMBER): value.item() if key.endswith(_NUMBER) else value for key, value in values.items()
        }


class StoredWeights(Mapping[str, Tensor]):
    """A checkpoint's weights. Each is read when it is looked up, so a large model need not fit in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._metadata = folder, _read_metadata(folder)
        stored = self._metadata.state_dict_metadata
        self._entries = {key.removeprefix("model/"): entry for key, entry in stored.items() if key.startswith("model/")}

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entries[name]
        tensor = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        _load({f"model/{name}": tensor}, self._folder, self._metadata)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _trained(parallel: ParallelModel) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in parallel.module.named_parameters() if parameter.requires_grad}


def _state_views(parallel: ParallelModel, name: str, parameter: Tensor, key: str, value: Tensor) -> dict[str, Tensor]:
    if value.shape == parameter.shape:
        views = parallel.checkpoint_views(name, value)
    else:
        views = dict.fromkeys(parallel.checkpoint_views(name, parameter.detach()), value)
    return {f"optimizer/{view}/{key}": tensor for view, tensor in views.items()}


def _check_fit(
    parallel: ParallelModel, wanted: dict[str, Tensor], stored: dict[str, torch.Size], checkpoint: Checkpoint
) -> None:
    parts = parallel.mesh.gather({key.removeprefix("model/"): tensor.shape for key, tensor in wanted.items()})
    shapes = {name: shape for part in parts for name, shape in part.items()}
    checkpoint.require_shapes({key.removeprefix("model/"): shape for key, shape in stored.items()}, shapes)


def _load(state: dict[str, Tensor], folder: Path, metadata: Any) -> None:
    import torch.distributed.checkpoint as dcp

    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return metadata

    _expect_one_process()
    try:
        dcp.load(state, storage_reader=Reader(folder), no_dist=True)  # Reading needs no agreement between ranks.
    except dcp.CheckpointException as failure:
        raise UserError(
            f"{folder} cannot be read: {_cause(failure, folder)}. Move it away to use an older one."
        ) from None


class _MetadataUnpickler(pickle.Unpickler):
    """torch stores a checkpoint's index as a pickle, which could name any function. This admits only data."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return PurePosixPath
        if module.startswith("torch") and "." not in name:
            found = super().find_class(module, name)
            is_record = isinstance(found, type) and found.__module__ == "torch.distributed.checkpoint.metadata"
            if is_record or isinstance(found, torch.dtype) or name in ("Size", "_get_layout", "_StorageInfo"):
                return found
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is code")


def _read_metadata(folder: Path) -> Any:
    from torch.distributed.checkpoint import TensorStorageMetadata

    try:
        with (folder / ".metadata").open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        if not all(isinstance(entry, TensorStorageMetadata) for entry in metadata.state_dict_metadata.values()):
            raise pickle.UnpicklingError("it lists pickled objects")
    except (pickle.UnpicklingError, EOFError, AttributeError, ValueError, ImportError) as error:
        raise UserError(f"{folder / '.metadata'} is not the index of a Ladle checkpoint: {error}.") from None
    return metadata


def _cause(failure: Any, folder: Path) -> Exception:
    """The first rank's own error, out of torch's report on all of them."""
    error = next(iter(failure.failures.values()))[0]
    link = error
    while link is not None:
        if isinstance(link, OSError) and link.errno:
            return OSError(link.errno, link.strerror, str(folder))
        link = link.__cause__ or link.__context__
    if "unexpected pos" in str(error):  # How torch.save reports a short write.
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
    return error


def _expect_one_process() -> None:
    warnings.filterwarnings("ignore", message=r"torch\.distributed is (disabled|unavailable)")

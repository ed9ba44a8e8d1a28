"""Reading the files of torch.distributed.checkpoint safely, without ranks and without running any code in them."""

import errno
import os
import pickle
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from libs.errors import UserError


class StoredWeights(Mapping[str, Tensor]):
    """A checkpoint's weights. Each is read when it is looked up, so a large model need not fit in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._metadata = folder, read_metadata(folder)
        stored = self._metadata.state_dict_metadata
        self._entries = {key.removeprefix("model/"): entry for key, entry in stored.items() if key.startswith("model/")}

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entries[name]
        tensor = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        read_into({f"model/{name}": tensor}, self._folder, self._metadata)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def read_into(state: dict[str, Tensor], folder: Path, metadata: Any) -> None:
    import torch.distributed.checkpoint as dcp

    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return metadata

    allow_one_process()
    try:
        dcp.load(state, storage_reader=Reader(folder), no_dist=True)  # Reading needs no agreement between ranks.
    except dcp.CheckpointException as failure:
        raise UserError(
            f"{folder} cannot be read: {first_failure(failure, folder)}. Move it away to use an older one."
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


def read_metadata(folder: Path) -> Any:
    from torch.distributed.checkpoint import TensorStorageMetadata

    try:
        with (folder / ".metadata").open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        if not all(isinstance(entry, TensorStorageMetadata) for entry in metadata.state_dict_metadata.values()):
            raise pickle.UnpicklingError("it lists pickled objects")
    except (pickle.UnpicklingError, EOFError, AttributeError, ValueError, ImportError) as error:
        raise UserError(f"{folder / '.metadata'} is not the index of a Ladle checkpoint: {error}.") from None
    return metadata


def first_failure(failure: Any, folder: Path) -> Exception:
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


def allow_one_process() -> None:
    warnings.filterwarnings("ignore", message=r"torch\.distributed is (disabled|unavailable)")

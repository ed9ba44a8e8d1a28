"""Reading the files of torch.distributed.checkpoint safely, without ranks and without running any code in them."""

import errno
import os
import pickle
import warnings
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from libs.errors import UserError
from libs.models.weight_files import LazyTensors


class StoredWeights(LazyTensors):
    """The weights that `TorchEngine` saved. They are read one at a time, so a large model need not fit in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._metadata = folder, read_metadata(folder)
        self.entries: dict[str, Any] = self._metadata.state_dict_metadata
        """The shape and the type of everything that is stored, the optimizer's state included, by key."""
        weights = (key for key in self.entries if key.startswith("model/"))
        self.shapes = {key.removeprefix("model/"): self.entries[key].size for key in weights}
        super().__init__(self.shapes, self._whole)

    def _whole(self, name: str) -> Tensor:
        entry = self.entries[f"model/{name}"]
        tensor = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        self.read_into({f"model/{name}": tensor})
        return tensor

    def read_into(self, state: dict[str, Tensor]) -> None:
        """Fill this rank's slices of the tensors in `state`, whose keys are among `entries`."""
        import torch.distributed.checkpoint as dcp

        reader: Any = dcp.FileSystemReader(self._folder)
        reader.read_metadata = lambda *args, **kwargs: self._metadata  # torch's own would unpickle anything.
        allow_one_process()
        try:
            dcp.load(state, storage_reader=reader, no_dist=True)  # Reading needs no agreement between ranks.
        except dcp.CheckpointException as failure:
            cause = first_failure(failure, self._folder)
            raise UserError(f"{self._folder} cannot be read: {cause}. Move it away to use an older one.") from None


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

"""Reading and writing the files that hold a model's weights, without holding the whole model in memory."""

import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from libs.errors import UserError

NamedTensors = Iterable[tuple[str, Tensor]]
WeightReader = Callable[[str, tuple[slice, ...]], Tensor]
"""`read(name, slices)` returns that slice of the parameter `name`."""

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
"""In the order in which transformers looks for them. NAME.index.json lists the shards of a larger model."""

_FILE_BYTES = 4 * 2**30


class LazyTensors(Mapping[str, Tensor]):
    """The tensors called `names`. Each is read, with `read(name)`, only when it is looked up."""

    def __init__(self, names: Iterable[str], read: Callable[[str], Tensor]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class WeightFiles(LazyTensors):
    """The tensors in some safetensors or PyTorch .bin files. If several hold the same name, the first one counts."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._sources: dict[str, Path | Tensor] = {}
        for path in files:
            for name, shape, source in _list_bin(path) if path.suffix == ".bin" else _list_safetensors(path):
                self.shapes.setdefault(name, shape)
                self._sources.setdefault(name, source)
        super().__init__(self.shapes, self.read)

    def read(self, name: str, slices: tuple[slice, ...] = ()) -> Tensor:
        source = self._sources[name]
        if isinstance(source, Tensor):
            return source[slices].clone(memory_format=torch.contiguous_format)
        # The file is opened for each read, because pages that stay mapped count as this process's memory.
        with safe_open(source, "pt") as file:
            return file.get_slice(name)[slices] if slices else file.get_tensor(name)


def model_files(folder: Path) -> list[Path]:
    """The files from which transformers would load the model in `folder`. The list is empty if there are none."""
    for name in MODEL_FILES:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            try:
                shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
            except (ValueError, KeyError):
                raise UserError(f"{index} is damaged. Download or copy it again.") from None
            return [folder / shard for shard in sorted(set(shards))]
    return []


def write_weights(tensors: NamedTensors, folder: Path, stem: str = "model", index: bool = True) -> int:
    """Write `tensors` to STEM.safetensors, and return their size in bytes.

    Over 4 GiB, the files are STEM-00001-of-0000N.safetensors, listed in an index file if `index` is set.
    Only one file's tensors are in memory at a time.
    """
    parts: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total_bytes = pending_bytes = 0

    def flush() -> None:
        save_file(pending, folder / f".{stem}-part-{len(parts)}", metadata={"format": "pt"})
        parts.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > _FILE_BYTES:
            flush()
            pending_bytes = 0
        pending[name] = tensor
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    # A file's name includes the number of files, which is known only now.
    weight_map: dict[str, str] = {}
    for number, names in enumerate(parts):
        file = f"{stem}-{number + 1:05}-of-{len(parts):05}.safetensors" if len(parts) > 1 else f"{stem}.safetensors"
        (folder / f".{stem}-part-{number}").replace(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if index and len(parts) > 1:
        listing = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(listing, indent=2) + "\n", encoding="utf-8")
    return total_bytes


def _list_safetensors(path: Path) -> list[tuple[str, tuple[int, ...], Path | Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            return [(name, tuple(file.get_slice(name).get_shape()), path) for name in file.keys()]  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Download or copy it again.") from None


def _list_bin(path: Path) -> list[tuple[str, tuple[int, ...], Path | Tensor]]:
    try:
        # Files from before PyTorch 1.6 are not zip archives, and cannot be memory-mapped.
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return [(name, tuple(tensor.shape), tensor.detach()) for name, tensor in tensors.items()]
    except Exception:  # A truncated archive, another kind of file and a pickle with code all fail differently.
        raise UserError(
            f"{path} is missing or damaged, or holds Python code, which Ladle never runs. Download or copy it again. "
            "If PyTorch 1.5 or older wrote it, recent versions refuse it too: convert it to safetensors."
        ) from None

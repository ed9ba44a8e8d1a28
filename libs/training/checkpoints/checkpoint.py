"""A run's checkpoints on disk: finding them, checking them before they are used, and adding a new one.

A checkpoint is a folder `checkpoints/step-N` with an engine's files and `checkpoint.json`, the manifest, which gives
each file's size and checksum. Listing checkpoints compares only the sizes, which is quick. Opening or loading one reads
all of its files and compares the checksums too.

An engine writes into a hidden draft folder, which is renamed to `step-N` once everything is on the disk. So a save that
was interrupted never looks like a checkpoint.
"""

import functools
import itertools
import logging
import math
import os
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Size, Tensor

from libs.data.files.atomic import publish, write_atomically
from libs.errors import UserError
from libs.models.weight_files import LazyTensors
from libs.parallel import Mesh
from libs.parallel.rounding import Shard
from libs.training import migrate
from libs.training.checkpoints.buffers import read_buffers
from libs.training.checkpoints.checksums import changed_files, checked_json, file_checksums, read_checked_json
from libs.training.checkpoints.final_model import read_final_model
from libs.training.checkpoints.stored_weights import StoredWeights
from libs.training.checkpoints.zero_state import ZeroCheckpoint
from libs.training.run.file import RUN_FILE

logger = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
MANIFEST = "checkpoint.json"
FROM_16_BITS = "from_16_bits"
_FORMAT_VERSION = 3

# File times advance in ticks of some milliseconds, so a file this new could be changed without its time changing.
_TOO_NEW_NANOSECONDS = 50_000_000
_verified: set[tuple[Any, ...]] = set()
"""The `file_states` of the checkpoints that this process has verified. Scripts open one checkpoint several times."""


class DamagedError(UserError):
    """A checkpoint's files are not the ones that were written."""


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint whose files are all present. `open_checkpoint` and `list_checkpoints` return these."""

    path: Path
    step: int
    settings: dict[str, Any]
    """The run's settings, as in its run.yaml."""
    engine: str
    """The format of the engine that wrote it: "torch" or "deepspeed"."""
    engine_state: dict[str, Any]
    eval_loss: float | None
    """The validation loss, if the run was evaluated at this step."""
    files: dict[str, int]
    """The size of each file, in bytes."""
    checksums: dict[str, str]
    """The checksum of each file."""
    run_state: dict[str, Any]
    """What `Run` needs in order to continue, such as the position in the data and the count for `--patience`."""

    @property
    def kind(self) -> str | None:
        """The `run_kind` of the settings that it was trained with."""
        return self.run_state.get("kind")

    @property
    def run_dir(self) -> Path:
        return self.path.resolve().parent.parent

    @property
    def dtype(self) -> torch.dtype:
        """The type that the run computed in."""
        return getattr(torch, self.settings["dtype"])

    @property
    def from_16_bits(self) -> set[str]:
        """The matrices that began as 16-bit numbers. See `Engine.dither_weights`."""
        return set(self.engine_state.get(FROM_16_BITS, ()))

    def weights(self, dtype: torch.dtype = torch.float32) -> Mapping[str, Tensor]:
        """Every trained parameter by name, unsharded. One process can call this, whatever layout saved them.

        They are in fp32, and are the model that the run evaluated, also after you cast them to `dtype`.
        """
        self.verify()
        masters, from_16_bits = self.masters(), self.from_16_bits

        def read(name: str) -> Tensor:
            weight = masters[name]
            if name in from_16_bits:
                Shard.of(name, weight).convert(self.dtype, dtype)
            return weight

        return LazyTensors(masters, read)

    def masters(self) -> StoredWeights | ZeroCheckpoint:
        """The optimizer's own fp32 weights, for an engine to load. Call `verify` first."""
        return ZeroCheckpoint(self.path) if self.engine == "deepspeed" else StoredWeights(self.path)

    def buffers(self) -> Mapping[str, Tensor]:
        """The model's persistent buffers by name."""
        self.verify()
        return read_buffers(self.path)

    def verify(self, mesh: Mesh | None = None) -> None:
        """Raise `UserError` if a file does not match its checksum.

        With `mesh`, every rank must call this, and each reads a share of the files. Without it, this process reads
        them all, unless it has verified them before and they have not been touched since.
        """
        states = self.file_states()
        if mesh is None and states in _verified:
            return
        names = sorted(self.checksums, key=self.files.__getitem__)
        share = names[mesh.rank :: mesh.world_size] if mesh else names
        changed = changed_files(self.path, {name: self.checksums[name] for name in share})
        if mesh:
            changed = [name for part in mesh.gather(changed) for name in part]
        if changed:
            _verified.discard(states)
            raise DamagedError(f"{self.path} is damaged: {changed[0]} does not match its checksum.")
        if all(abs(time.time_ns() - changed_at) > _TOO_NEW_NANOSECONDS for *_, changed_at in states):
            _verified.add(states)

    def file_states(self) -> tuple[tuple[str, int, int, int], ...]:
        """Each file's name, inode, size and time of last change. This differs once anything has written to a file."""
        states = []
        for name in self.files:
            with suppress(FileNotFoundError):
                stat = (self.path / name).stat()
                states.append((os.path.realpath(self.path / name), stat.st_ino, stat.st_size, stat.st_ctime_ns))
        return tuple(states)

    def require_shapes(self, stored: Mapping[str, Size], wanted: Mapping[str, Size]) -> None:
        """Raise `UserError` unless the model's trained parameters (`wanted`) have the stored names and shapes."""
        for name in sorted(wanted.keys() | stored.keys()):
            if wanted.get(name) != stored.get(name):
                here, there = (
                    f"has shape {list(s[name])}" if name in s else "is not trained" for s in (wanted, stored)
                )
                raise UserError(
                    f"{self.path} was saved from a different model: {name} {there} there, and {here} here. "
                    "Use the settings in that run's run.yaml."
                )


def open_checkpoint(path: str | Path, mesh: Mesh | None = None) -> Checkpoint:
    """The checkpoint at `path` or, if `path` is a run's folder, its newest undamaged checkpoint.

    The checksums are verified. With `mesh`, every rank must call this, and the ranks share that work.
    """
    path = Path(os.path.expanduser(path))
    advice = f"Name a run's folder, or one of its {CHECKPOINTS}/step-N."
    if is_checkpoint(path):
        checkpoint = read_checkpoint(path)
        checkpoint.verify(mesh)
        return checkpoint
    if not path.exists():
        raise UserError(f"{path} does not exist. {advice}")
    run_dir = run_folder(path)
    found = list_checkpoints(run_dir) if mesh is None or mesh.is_main else []
    if newest := newest_undamaged(mesh.broadcast(found) if mesh else found, mesh):
        return newest
    if checkpoint_folders(run_dir):
        raise UserError(
            f"Every checkpoint in {run_dir} is damaged. Nothing was changed. Restore one from a backup or, to train "
            f"that run again from its first step, move {run_dir / CHECKPOINTS} away."
        )
    raise UserError(f"{path} holds no complete checkpoint. {advice}")


def list_checkpoints(run_dir: Path, warn: bool = True) -> list[Checkpoint]:
    """A run's complete checkpoints, oldest first. Their weights are not read, so use `open_checkpoint` to pick one.

    If the run has finished with `--patience`, the list ends at the best step, which is the run's final model.
    """
    run_dir, found, best_step = Path(os.path.expanduser(run_dir)), [], None
    with suppress(ValueError):
        best_step = read_final_model(run_dir).best_step
    for path in checkpoint_folders(run_dir):
        try:
            found.append(read_checkpoint(path))
        except DamagedError as damage:
            if warn:
                _warn_once(str(damage))
    return [checkpoint for checkpoint in found if best_step is None or checkpoint.step <= best_step]


def newest_undamaged(checkpoints: list[Checkpoint], mesh: Mesh | None = None) -> Checkpoint | None:
    """The last of `checkpoints` that passes `verify`. Each later one gets a warning, and earlier ones are not read."""
    for checkpoint in reversed(checkpoints):
        try:
            checkpoint.verify(mesh)
            return checkpoint
        except DamagedError as damage:
            _warn_once(str(damage))
    return None


def best_checkpoint(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    """The checkpoint with the lowest validation loss, among those evaluated on the same data as the newest one."""
    sets = [checkpoint.run_state.get("validation_set") for checkpoint in checkpoints]
    newest = next(filter(None, reversed(sets)), None)
    comparable = [
        one for one, its in zip(checkpoints, sets, strict=True) if its == newest and one.eval_loss is not None
    ]
    return min(comparable, key=lambda checkpoint: checkpoint.eval_loss or 0.0, default=None)


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is the folder of one checkpoint, damaged or not."""
    named_so = bool(re.fullmatch(r"step-\d+", path.name)) and path.is_dir() and not (path / RUN_FILE).exists()
    return named_so or (path / MANIFEST).exists()


def run_folder(path: Path) -> Path:
    """`path`, or its parent if `path` is a run's checkpoints/. A run's own folder may have that name too."""
    return path.parent if path.name == CHECKPOINTS and not (path / RUN_FILE).exists() else path


def checkpoint_folders(run_dir: Path) -> list[Path]:
    """Every `checkpoints/step-N` of a run, damaged or not, oldest first."""
    paths = [path for path in (run_dir / CHECKPOINTS).glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))


def read_checkpoint(path: Path) -> Checkpoint:
    """Read the manifest in `path`, and check its own checksum and the sizes of the other files."""
    try:
        manifest = read_checked_json(path / MANIFEST, _FORMAT_VERSION, migrate.UNCHECKED_MANIFESTS)
        checkpoint = Checkpoint(path, **migrate.manifest(manifest))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError):
        raise DamagedError(f"{path} is damaged: its {MANIFEST} is missing, cut short or changed.") from None
    for name, size in checkpoint.files.items():
        if not (path / name).is_file() or (path / name).stat().st_size != size:
            raise DamagedError(f"{path} is damaged: {name} is missing, or no longer has {size:,} bytes.")
    return checkpoint


def draft_folder(run_dir: Path, step: int) -> Path:
    return run_dir / CHECKPOINTS / f".step-{step}.partial"


def commit(
    run_dir: Path,
    step: int,
    settings: dict[str, Any],
    engine: str,
    state: dict[str, Any],
    eval_loss: float | None,
    run_state: dict[str, Any] | None = None,
    checksums: dict[str, str] | None = None,
) -> Checkpoint:
    """Turn the draft of `step`, which every rank has finished writing, into a checkpoint.

    `checksums` are those that the ranks have computed already. Any others are computed here.
    """
    draft, final, known = draft_folder(run_dir, step), run_dir / CHECKPOINTS / f"step-{step}", checksums or {}
    files = {name: (draft / name).stat().st_size for name in sorted({*files_in(draft), *known})}
    checksums = known | file_checksums(draft, sorted(files.keys() - known.keys()))
    new = Checkpoint(draft, step, settings, engine, state, eval_loss, files, checksums, run_state or {})
    write_manifest(new)
    if final.exists():
        set_aside(final)
    publish(draft, final)
    return replace(new, path=final)


def write_manifest(checkpoint: Checkpoint) -> None:
    fields = {name: value for name, value in vars(checkpoint).items() if name != "path"}
    if not math.isfinite(checkpoint.eval_loss or 0):
        fields["eval_loss"] = None
    write_atomically(checkpoint.path / MANIFEST, checked_json({"format_version": _FORMAT_VERSION} | fields))


def files_in(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()]


def set_aside(path: Path, why: str = "damaged") -> Path:
    """Rename a checkpoint to `step-N.damaged`, say. It is not deleted, since the user may want to inspect it."""
    names = (path.with_name(f"{path.name}.{why}{count or ''}") for count in itertools.count())
    return path.rename(next(name for name in names if not name.exists()))


def remove_leftovers(run_dir: Path) -> None:
    """Delete the hidden folders left by a save or a deletion that was interrupted."""
    for path in (run_dir / CHECKPOINTS).glob(".step-*"):
        if re.fullmatch(r"\.step-\d+\.(partial|removed)", path.name):
            shutil.rmtree(path, ignore_errors=True)


@functools.cache
def _warn_once(damage: str) -> None:
    logger.warning("%s That checkpoint is skipped.", damage)

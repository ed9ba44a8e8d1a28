"""A run's folder: choosing it, holding it against other processes, and deciding whether a command continues it."""

import contextlib
import fcntl
import glob
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from libs.data.files.cache import flush_to_disk
from libs.errors import UserError
from libs.training.checkpoints.checkpoint import CHECKPOINTS, list_checkpoints
from libs.training.checkpoints.final_model import FINISHED_FILE, mark_finished
from libs.training.flags.settings import TrainSettings
from libs.training.run.file import RUN_FILE, read_run_file

METRICS_FILE = "metrics.jsonl"
SAMPLE_FILE = "sample.txt"
_STAGING = ".export.partial"
# What a run would write over, in a folder that is not yet its own.
_RESULTS = (
    *("model.pt", "*.safetensors", "config.json", "adapter_config.json", "generation_config.json", "result.json"),
    *("tokenizer_config.json", "tokenizer.json", "chat_template.jinja", SAMPLE_FILE, CHECKPOINTS, FINISHED_FILE),
)


class RunFolder:
    """Rank 0's hold on the folder. The lock is the kernel's, on metrics.jsonl, so it ends with the process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._created = not path.exists()
        if path.exists() and not path.is_dir():
            raise UserError(f"--output_dir {path} is a file. Name a folder.")
        if (path / RUN_FILE).exists():
            read_run_file(path)  # Refuses one that Ladle did not write.
        else:
            found = [file.name for pattern in _RESULTS for file in path.glob(pattern)]
            found += [METRICS_FILE] if _size(path / METRICS_FILE) else []
            if found:
                raise UserError(
                    f"--output_dir {path} already holds {found[0]}, and no {RUN_FILE} that shows it to be a run of "
                    "Ladle's. Nothing was changed. Name another folder."
                )

    @property
    def finished(self) -> bool:
        return (self.path / FINISHED_FILE).exists()

    def stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings and stamp of the run in this folder, if it got as far as a step."""
        started = _size(self.path / METRICS_FILE) or self.finished or list_checkpoints(self.path, warn=False)
        return read_run_file(self.path) if started else ({}, {})

    def lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self.path / METRICS_FILE, os.O_RDWR | os.O_CREAT, 0o666)
            if not os.access(self.path, os.W_OK):
                raise PermissionError(0, "it is read-only")
        except OSError as error:
            raise UserError(f"--output_dir {self.path} cannot be written: {error.strerror}.") from None
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._close()
            raise UserError(f"Another process is training in {self.path}. Stop it, or name another folder.") from None
        except OSError:  # Some cluster file systems have no locks. Training there is better than not training.
            pass
        # A forked worker shares the lock, and could keep it after this process is killed.
        os.register_at_fork(after_in_child=self._close)

    def release(self) -> None:
        """Let go. A run that never started leaves nothing behind."""
        if self._descriptor is not None and not (self.path / RUN_FILE).exists():
            with contextlib.suppress(OSError):
                (self.path / METRICS_FILE).unlink()
                if self._created:
                    self.path.rmdir()
        self._close()

    def _close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None


def staging_folder(run_dir: Path) -> Path:
    return run_dir / _STAGING


def publish(run_dir: Path) -> list[Path]:
    """Move the exported files into the run's folder, then mark it finished. Returns their new paths."""
    staging, published = staging_folder(run_dir), []
    for file in _settle(staging):
        target = run_dir / file.relative_to(staging)
        target.parent.mkdir(parents=True, exist_ok=True)
        published.append(file.replace(target))
    shutil.rmtree(staging)
    flush_to_disk(run_dir)
    mark_finished(run_dir, published, None)
    return published


@contextlib.contextmanager
def new_folder(output_dir: str | Path) -> Iterator[Path]:
    """Gives a hidden folder to fill, which becomes `output_dir` if nothing fails. One that is in use is refused."""
    target = Path(output_dir).expanduser().resolve()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"--output_dir {output_dir} is not empty. Name a new folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
        draft = Path(scratch, "draft")  # Unlike the temporary folder itself, this has the usual permissions.
        draft.mkdir()
        yield draft
        _settle(draft)
        draft.replace(target)


def default_folder(settings: TrainSettings) -> Path:
    """A new folder under runs/, or this job's own again if Slurm or torchrun has restarted it."""
    recipe, env = settings.folder.name, os.environ
    job = env.get("SLURM_JOB_ID") or env.get("TORCHELASTIC_RUN_ID")
    if job == "none":  # torchrun's default. Its agent outlives the workers that it restarts.
        job = f"{os.uname().nodename}-{os.getppid()}"
    stem = f"{recipe}-{time.strftime('%Y%m%d-%H%M%S')}"
    if job is None:
        names = (Path("runs", f"{stem}{f'-{count}' if count else ''}") for count in range(1000))
        return next(name for name in names if not name.exists())
    # One allocation may run several trainings, so the settings are part of the job's identity.
    tag = hashlib.sha256(f"{job} {settings.model_dump_json()}".encode()).hexdigest()[:8]
    earlier = sorted(Path("runs").glob(f"{glob.escape(recipe)}-*-{tag}"))
    restarted = any(env.get(name, "0") != "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    if earlier and (restarted or not (earlier[-1] / FINISHED_FILE).exists()):
        return earlier[-1]
    return Path("runs", f"{stem}-{tag}")


def stored_form(settings: TrainSettings) -> dict[str, Any]:
    """The settings as run.yaml, a checkpoint and W&B get them."""
    return settings.model_dump(mode="json", exclude=set(settings.not_stored))


def refuse_changed_maths(settings: TrainSettings, stored: dict[str, Any], run_dir: Path) -> None:
    defaults = type(settings).model_construct().model_dump(mode="json")  # For flags newer than the run.
    changes = [
        f"--{name} was {was} and is now {now}"
        for name, now in stored_form(settings).items()
        if name not in settings.free_on_resume and (was := stored.get(name, defaults.get(name))) != now
    ]
    if changes:
        raise UserError(
            f"{run_dir} holds a run with other settings: {'; '.join(changes)}. Give the same ones to continue it, or "
            "another --output_dir, with --init_from to start from this run."
        )


def _settle(folder: Path) -> list[Path]:
    """Its files, made durable and as readable as the folder is: safetensors keeps a file to its owner."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for file in files:
        with contextlib.suppress(OSError):  # Some network file systems have no modes.
            file.chmod(folder.stat().st_mode & 0o666)
        flush_to_disk(file)
    return files


def _size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0

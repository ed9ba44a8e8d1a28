"""A run's folder: choosing it, locking it against other processes, and deciding whether a command may continue it."""

import contextlib
import fcntl
import glob
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from libs.data.files.atomic import drafting, flush_to_disk, make_folder, remove_drafts
from libs.errors import UserError
from libs.parallel import Mesh
from libs.training import migrate
from libs.training.checkpoints.checkpoint import CHECKPOINTS, checkpoint_folders, remove_leftovers
from libs.training.checkpoints.final_model import FINISHED_FILE, mark_finished
from libs.training.flags.settings import TrainSettings
from libs.training.run.file import RUN_FILE, RUNNING, read_run_file, write_run_file
from libs.training.run.metrics import has_training_step
from libs.training.run.ownership import LIST_FILE, OwnFiles

METRICS_FILE = "metrics.jsonl"
SAMPLE_FILE = "sample.txt"
# A folder that holds one of these, and no run.yaml, holds somebody's model. An export would mix with it.
_RESULTS = (
    *("model.pt", "*.safetensors", "config.json", "adapter_config.json", "generation_config.json", "result.json"),
    *("gpt.json", "model_config.json", "tokenizer_config.json", "tokenizer.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", SAMPLE_FILE, CHECKPOINTS, FINISHED_FILE),
)
_LOCK_ATTEMPTS, _SECONDS_BETWEEN_ATTEMPTS = 10, 0.02


class RunFolder:
    """The run's folder and its run.yaml. Every rank has one, but rank 0 alone locks it and moves files in it."""

    path: Path
    finished: bool

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.stamp: dict[str, Any] = {}
        self._settings: dict[str, Any] | None = None
        """What run.yaml stores. None until training begins."""
        self._descriptor: int | None = None

    def open(self, settings: TrainSettings, log_folders: dict[str, str]) -> None:
        """Choose the folder, and lock it. `log_folders` are the subfolders for logs, each with its flag."""
        self._log_folders = log_folders
        self.path, self.finished = self._mesh.broadcast(self._take(settings) if self._mesh.is_main else (Path(), False))
        self.staging = self.path / ".export.partial"

    def stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings and the stamp of the run in this folder. Both are empty unless it has trained for a step."""
        started = has_training_step(self.path / METRICS_FILE) or self.finished or checkpoint_folders(self.path)
        return read_run_file(self.path) if started else ({}, {})

    def begin(self, settings: dict[str, Any], **stamp: Any) -> None:
        """Training is about to start: write run.yaml, and clear away what an interrupted save left."""
        self._settings = settings
        self.stamp.pop("exported_step", None)
        if self._mesh.is_main:
            remove_leftovers(self.path)
            for name in (LIST_FILE, RUN_FILE, FINISHED_FILE, *self._own.names):
                remove_drafts(self.path / name)
            self._own.add(self._log_folders)
            self._own.add_written_by_recipe()
        self.record(**stamp, status=RUNNING)
        self._mesh.barrier()

    def record(self, **stamp: Any) -> None:
        """Add to the stamp, and once training has begun, to run.yaml."""
        self.stamp |= stamp
        if self._settings is not None and self._mesh.is_main:
            write_run_file(self.path, self._settings, self.stamp)

    def record_ending(self, status: str) -> None:
        """Write why an unfinished run ended, for `ladle report`. Only the one rank that knows the cause calls this."""
        if self._settings is not None and not self.finished:
            with contextlib.suppress(OSError):  # The disk may be full, and the first error is the one to show.
                write_run_file(self.path, self._settings, self.stamp | {"status": status})

    def claim(self, name: str) -> Path:
        """The path at which rank 0 may write the file `name`. Raises a `UserError` if the user has such a file."""
        if self._own.is_foreign(name):
            raise UserError(f"{self.path / name} was not written by this run, which needs that name. Move it away.")
        self._own.add([name])
        return self.path / name

    def add_files(self, write: Callable[[Path], object]) -> None:
        """On rank 0: have `write` fill an empty folder, and move its files into the run's."""
        with self.staged() as staging:
            write(staging)
            self._move_in("Move it away, or name another --output_dir.")

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """Gives an empty, hidden folder inside the run's. Rank 0 creates it, and removes it afterwards."""
        if self._mesh.is_main:
            shutil.rmtree(self.staging, ignore_errors=True)
            self.staging.mkdir()
        try:
            yield self.staging
        finally:
            if self._mesh.is_main:
                shutil.rmtree(self.staging, ignore_errors=True)

    def publish(self, status: str, best_step: int | None) -> list[Path]:
        """Move the exported files into the run's folder, mark it finished, and return their paths."""
        self._mesh.barrier()
        self.record(status=status)
        files = []
        if self._mesh.is_main:
            files = self._move_in(
                "The training is saved in the last checkpoint. Move that file away, and run the same command again."
            )
            shutil.rmtree(self.staging)
            flush_to_disk(self.path)
            mark_finished(self.path, files, best_step)
        files, self.finished = self._mesh.broadcast(files), True
        return files

    def release(self) -> None:
        """Drop the lock. If the run never started, also remove what it created."""
        if self._descriptor is not None and not (self.path / RUN_FILE).exists():
            self._own.remove_all()
            with contextlib.suppress(OSError):
                (self.path / METRICS_FILE).unlink()
                if self._created:
                    self.path.rmdir()
        self._close()

    def _take(self, settings: TrainSettings) -> tuple[Path, bool]:
        path = Path(os.path.expanduser(settings.output_dir)) if settings.output_dir else default_folder(settings)
        self.path, self._created = path, not path.exists()
        if path.exists() and not path.is_dir():
            raise UserError(f"--output_dir {path} is a file. Name a folder.")
        is_run, finished = (path / RUN_FILE).exists(), (path / FINISHED_FILE).exists()
        if is_run:
            read_run_file(path)  # This raises an error for a run.yaml that Ladle did not write.
        self._own = OwnFiles(path, migrate.files_written(path) if is_run else ())
        if not (is_run or (path / METRICS_FILE).exists()):  # `rm folder/*` leaves the hidden list of a run behind.
            self._own.names.clear()
        found = [file.name for like in _RESULTS for file in path.glob(like) if file.name not in self._own.names]
        found += [METRICS_FILE] if (path / METRICS_FILE).is_file() and (path / METRICS_FILE).stat().st_size else []
        if found and not is_run:
            raise UserError(
                f"--output_dir {path} already holds {found[0]}, and has no {RUN_FILE}, so it is not the folder of a "
                "Ladle run. Nothing was changed. Name another folder."
            )
        for name, flag in self._log_folders.items():
            if self._own.is_foreign(name) and not finished:
                raise UserError(
                    f"{flag} writes to {path / name}, which exists and was not written by this run. Nothing was "
                    "changed. Move it away, or name another --output_dir."
                )
        if not (finished or settings.dry_run):
            self._lock()
        return path, (path / FINISHED_FILE).exists()

    def _lock(self) -> None:
        """The lock is an `flock` on metrics.jsonl, so it ends with the process."""
        try:
            make_folder(self.path)
            self._descriptor = os.open(self.path / METRICS_FILE, os.O_RDWR | os.O_CREAT, 0o666)
            if not os.access(self.path, os.W_OK):
                raise PermissionError(0, "it is read-only")
        except OSError as error:
            raise UserError(f"--output_dir {self.path} cannot be written: {error.strerror}.") from None
        for _ in range(_LOCK_ATTEMPTS):
            # On a cluster file system that has no locks, training without one is better than not training.
            if try_lock(self._descriptor, fcntl.LOCK_EX) is not False:
                break
            time.sleep(_SECONDS_BETWEEN_ATTEMPTS)  # `is_in_use` holds the lock for a moment, too.
        else:
            self._close()
            raise UserError(f"Another process is training in {self.path}. Stop it, or name another folder.")
        # A forked worker shares the lock, and could keep it after this process is killed.
        os.register_at_fork(after_in_child=self._close)

    def _move_in(self, advice: str) -> list[Path]:
        _settle(self.staging)
        return self._own.move_in(self.staging, advice)

    def _close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None


def is_in_use(run_dir: Path) -> bool | None:
    """Whether a process is training in `run_dir`. None if the file system has no locks to tell by."""
    try:
        with (run_dir / METRICS_FILE).open("rb") as file:
            locked = try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
    return None if locked is None else not locked


@contextlib.contextmanager
def new_folder(output_dir: str | Path) -> Iterator[Path]:
    """Gives a hidden folder to fill. If nothing fails, it is renamed to `output_dir`, which must be new or empty."""
    target = Path(output_dir).expanduser().resolve()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"--output_dir {output_dir} is not empty. Name a new folder.")
    make_folder(Path(output_dir).expanduser().parent)
    with drafting(target) as draft:
        draft.mkdir()
        yield draft
        _settle(draft)


def default_folder(settings: TrainSettings) -> Path:
    """A new folder under runs/. If Slurm or torchrun has restarted this job, the folder that it used before."""
    recipe, env = settings.folder.name, os.environ
    job = env.get("SLURM_JOB_ID") or env.get("TORCHELASTIC_RUN_ID")
    if job == "none":  # torchrun's default id. Its agent, our parent, stays alive when it restarts the workers.
        job = f"{os.uname().nodename}-{os.getppid()}"
    stem = f"{recipe}-{time.strftime('%Y%m%d-%H%M%S')}"
    if job is None:
        names = (Path("runs", f"{stem}{f'-{count}' if count else ''}") for count in range(1000))
        return next(name for name in names if not name.exists())
    # One allocation may run several trainings, so the settings are part of the job's identity.
    values, folders = from_json(settings.model_dump_json()), sorted(Path("runs").glob(f"{glob.escape(recipe)}-*"))
    earlier = [folder for folder in folders if _is_job(folder, job, values, settings.not_stored)]
    restarted = any(env.get(name, "0") != "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    if earlier and (restarted or not (earlier[-1] / FINISHED_FILE).exists()):
        return earlier[-1]
    return Path("runs", f"{stem}-{_job_tag(job, values)}")


def stored_form(settings: TrainSettings) -> dict[str, Any]:
    """The settings as JSON values, for run.yaml, checkpoints and W&B."""
    return settings.model_dump(mode="json", exclude=set(settings.not_stored))


def refuse_changed_maths(settings: TrainSettings, stored: dict[str, Any], run_dir: Path) -> None:
    defaults = type(settings).model_construct().model_dump(mode="json")  # For flags added since the run began.
    changes = [
        f"--{name} was {was} and is now {now}"
        for name, now in stored_form(settings).items()
        if name not in settings.free_on_resume and (was := stored.get(name, defaults.get(name))) != now
    ]
    if changes:
        raise UserError(
            f"{run_dir} holds a run with other settings: {'; '.join(changes)}. To continue it, give the same "
            "settings. For a new run, name another --output_dir, and add --init_from to start from this one."
        )


def _job_tag(job: str, values: dict[str, Any]) -> str:
    return hashlib.sha256(f"{job} ".encode() + to_json(values)).hexdigest()[:8]


def _is_job(run_dir: Path, job: str, values: dict[str, Any], not_stored: frozenset[str]) -> bool:
    """Ladle may have been upgraded while the job was queued. Its tag then covers the flags that the run stored."""
    with contextlib.suppress(UserError, OSError):
        values = migrate.as_flags_were(values, read_run_file(run_dir, upgrade=False)[0], not_stored)
    return run_dir.name.endswith(f"-{_job_tag(job, values)}")


def try_lock(descriptor: int, kind: int) -> bool | None:
    """True if the lock was taken, False if another process has it, and None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _settle(folder: Path) -> None:
    """Flush the files to disk, and give them the folder's permissions: safetensors lets only the owner read a file."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with contextlib.suppress(OSError):  # Some network file systems have no modes.
            file.chmod(folder.stat().st_mode & 0o666)
        flush_to_disk(file)

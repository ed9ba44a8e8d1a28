"""What a run starts from: its own newest checkpoint, another run's (`--init_from`), or nothing."""

import logging
import shutil
import sys
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from libs.data import Batches, GroupBatches, TokenBatches
from libs.data.order import Order, Position
from libs.errors import UserError
from libs.parallel import Mesh
from libs.training import migrate
from libs.training.checkpoints.checkpoint import (
    Checkpoint,
    checkpoint_folders,
    list_checkpoints,
    newest_undamaged,
    open_checkpoint,
    set_aside,
)
from libs.training.checkpoints.checksums import file_checksums
from libs.training.engine import Engine, Gradient
from libs.training.flags.settings import TrainSettings, choose_dtype, parse_steps
from libs.training.run.file import read_run_file
from libs.training.run.folder import METRICS_FILE, RunFolder, refuse_changed_maths
from libs.training.schedule import Schedule

logger = logging.getLogger(__name__)

_LIBRARIES = Path(__file__).resolve().parents[2]


def resolve_settings(settings: TrainSettings, folder: RunFolder, mesh: Mesh) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values of the settings that the command left open, and the run's stamp for run.yaml.

    A run that has already trained keeps its earlier values, and flags that would change its result are refused.
    """
    stored, stamp = folder.stored()
    dtype = stored.get("dtype", "auto") if settings.dtype == "auto" else settings.dtype
    batch_size = settings.batch_size_on(mesh.dp.size)
    # With --gradient_accumulation_steps, the global batch was worked out from the number of ranks at the first start.
    if stored and settings.batch_size_on(stamp["data_parallel_ranks"]) == stored["global_batch_size"]:
        batch_size = stored["global_batch_size"]
    resolved = {
        "output_dir": str(folder.path),
        "dtype": str(choose_dtype(dtype, mesh.device)).removeprefix("torch."),
        "global_batch_size": batch_size,
        "gradient_accumulation_steps": None,
    }
    resolved |= {name: stored.get(name) for name in settings.resolved_later if getattr(settings, name) is None}
    if stored:
        kept = migrate.FORMER_DEFAULTS.keys() & stored.keys() - settings.model_fields_set
        resolved |= {name: stored[name] for name in kept}
        # Skipped steps add up, so that a command without them, as when Slurm requeues the job, does not undo them.
        skipped = resolved["skip_steps"] = stored.get("skip_steps")
        if settings.skipped_steps - parse_steps(skipped):
            if folder.finished:
                raise UserError(
                    f"{folder.path} is finished, so --skip_steps cannot take it back. Give one of its earlier "
                    "checkpoints as --init_from, with another --output_dir."
                )
            resolved["skip_steps"] = ",".join(filter(None, (skipped, settings.skip_steps)))
        if settings.stop_after_steps in parse_steps(skipped):
            raise UserError(f"--stop_after_steps: {folder.path} skips the steps {skipped}. Stop after another.")
        refuse_changed_maths(settings.model_copy(update=resolved), stored, folder.path)
    new_stamp = {"recipe": settings.folder.name, "id": uuid.uuid4().hex[:12], "data_parallel_ranks": mesh.dp.size}
    if model_code := _code_checksums(settings, ())["code"].get("model.py"):
        new_stamp |= {"recipe_folder": str(settings.folder), "model_code": model_code}
    return resolved, stamp or new_stamp | {"kind": settings.run_kind, "recipe_defaults": True}


def branch_point(source: Checkpoint, settings: TrainSettings, batches: Batches) -> dict[str, Any]:
    """What a run with `settings` and `batches` takes over from `source`: the `position`, and the learning rate."""
    before, state = source.settings, source.run_state
    point = {"position": state.get("position"), "lr_factor": state.get("lr_factor"), "peak": before["learning_rate"]}
    has_cursors = isinstance(batches, TokenBatches | GroupBatches)
    for name in ("global_batch_size", "seq_len"):
        if before[name] != getattr(settings, name) and not (has_cursors and settings.train_steps):
            raise UserError(
                f"--init_from {settings.init_from} has --{name} {before[name]}, not {getattr(settings, name)}, so its "
                f"steps are of another size. Give {'--train_steps' if has_cursors else 'the same value'}, or add "
                "--init_mode weights."
            )
    if not point["position"] and isinstance(batches, TokenBatches | GroupBatches):
        fingerprint = None
        with suppress(UserError):
            fingerprint = read_run_file(source.run_dir)[1]["data_fingerprint"]
        earlier = migrate.earlier_batches(before, fingerprint, batches)
        if earlier.fingerprint != fingerprint:
            logger.warning("The data that %s was trained on was not found, so some of it may be repeated.", source.path)
        flags = TrainSettings.model_construct(**before)
        point["position"] = earlier.order.position(source.step)._asdict()
        point["lr_factor"] = Schedule.of(flags, max(source.step, flags.total_steps(earlier)))(source.step)
    if point["lr_factor"]:  # Another size of step may move the peak, and the user has not asked for that jump.
        then, now = before["global_batch_size"] * before["seq_len"], settings.batch_size_on(1) * settings.seq_len
        point["lr_factor"] *= settings.rate_scale(then) / settings.rate_scale(now)
    return {name: value for name, value in point.items() if value is not None} | {"step": source.step}


class Origin:
    """Finds and verifies the checkpoint to start from, before the data and the model are loaded.

    Every rank must build it and call its methods.
    """

    def __init__(self, settings: TrainSettings, folder: RunFolder, mesh: Mesh, other_code: Sequence[Path]) -> None:
        self._settings, self._folder, self._mesh = settings, folder, mesh
        self._code = _code_checksums(settings, other_code) if mesh.is_main else {}
        self.step = 0
        """The number of steps that were done before this start. `load` sets it."""
        self.order: Order | None = None
        """The order of the training data, if the batches have one. `place` sets it."""
        has_checkpoints = mesh.broadcast(mesh.is_main and bool(checkpoint_folders(folder.path)))
        self.resumed = open_checkpoint(folder.path, mesh) if has_checkpoints else None
        """The run's own checkpoint to continue from, if it has one."""
        self._source: Checkpoint | None = None
        self._rolls_back = bool(self.resumed and self._unwanted_step(self.resumed))
        if self.resumed and self._rolls_back:
            self.resumed = self._before_skipped_steps(self.resumed)
        if self.resumed:
            self._warn_of_changed_code(self.resumed)
        elif settings.init_from and not Path(settings.init_from).is_file():
            self._source = self._open_source()

    def require_same(self, what: str, fingerprint: str) -> None:
        known, folder = self._folder.stamp.get("fingerprints", {}), self._folder.path
        if self.resumed and known.get(what, fingerprint) != fingerprint:
            raise UserError(
                f"{folder} cannot continue, because {what} has changed since the run began. Restore it, or start "
                f"a new run with --init_from {folder} and another --output_dir."
            )
        self._folder.record(fingerprints=known | {what: fingerprint})

    def require_same_data(self, fingerprint: str) -> None:
        """Refuse to continue on other training data. `Run.start` calls this; call it before any long work."""
        if len(set(self._mesh.gather(fingerprint))) > 1:
            raise UserError("The ranks see different training data. Give every machine the same files and cache.")
        if self.resumed and self._folder.stamp["data_fingerprint"] != fingerprint:
            folder = self._settings.output_dir
            raise UserError(
                f"The training data is not what {folder} was trained on so far. Restore the data to continue, or start "
                f"a new run on the new data with --init_from {folder} and another --output_dir. If the log above says "
                "that files were left out, and this run began by reading them, add @all to that path (as in data@all) "
                "to continue on the same files."
            )

    def load(self, engine: Engine, total_steps: int, import_checkpoint: Callable[[Path], int] | None) -> None:
        """Load the checkpoint, if there is one, into `engine`."""
        settings, source = self._settings, self.resumed or self._source
        weights_only = self.resumed is None and settings.init_mode == "weights"
        if source is None and not settings.init_from:
            return
        if source is None and import_checkpoint:
            path = Path(str(settings.init_from))
            step = import_checkpoint(path)
        else:
            # If --init_from names a run that is still training, it may have deleted that checkpoint by now.
            if source is None or (source is self._source and not self._mesh.broadcast(source.path.exists())):
                source = self._source = self._open_source()
            path, step = source.path, source.step
            if not weights_only and source.engine != engine.checkpoint_format:
                raise UserError(
                    f"{path} holds the optimizer state of the {source.engine} engine, which this run's engine cannot "
                    "read. Use that engine, or start a new run with --init_from and --init_mode weights."
                )
            engine.load(source, weights_only)
            if self.resumed:
                engine.gradient = Gradient(self.resumed.run_state["gradient"])
            else:  # After loading, which has a clearer message for a model of another size.
                self._require_same_flags(source, settings.fixed_by_weights, "it is another model. Give the same value")
                self._folder.record(init_step=step)
        if weights_only:
            logger.info("Starting from the weights of %s", path)
            return
        if self.resumed is None and step >= (end := min(total_steps, settings.stop_after_steps or total_steps)):
            raise UserError(
                f"--init_from {path} is at step {step}, and this run ends at step {end}. Steps are counted "
                "from the start of the earlier run. Make this run longer, or add --init_mode weights to count from 1."
            )
        if self._rolls_back and self._mesh.is_main:
            later = [one for one in checkpoint_folders(self._folder.path) if int(one.name.partition("-")[2]) > step]
            newest = [set_aside(one, "rolled_back") for one in later][-1]
            shutil.copy(self._folder.path / METRICS_FILE, newest)
            logger.warning("Rolling back. Later checkpoints are renamed, and the metrics so far are in %s.", newest)
        logger.info("Continuing after step %d, from %s", step, path)
        self.step = step

    def place(self, batches: Batches, schedule: Schedule | None = None) -> None:
        """Make `batches` and `schedule` go on from where a branch began.

        run.yaml keeps that point, so a run that continues computes the same steps as one that was never stopped.
        """
        settings = self._settings
        if not self.resumed:
            source = self._source if settings.init_mode == "full" else None
            self._folder.record(start=branch_point(source, settings, batches) if source else {})
        start = self._folder.stamp["start"]
        if schedule and "lr_factor" in start:
            schedule.continue_from(start["step"], start["lr_factor"], start["peak"] / settings.learning_rate)
            if not self.resumed and start["peak"] != settings.learning_rate:
                logger.warning("--learning_rate was %g, and is %g from here on.", start["peak"], settings.learning_rate)
        if not isinstance(batches, TokenBatches | GroupBatches):
            self.order = None
            return
        self.order, position = batches.order, Position(**start.get("position", {}))
        batches.order.seek(position, schedule.last_stable_step if schedule else None)
        if schedule and position.step and not self.resumed:
            phase = batches.order.phase(position.step + 1)
            read = [position.cursors.get(key, {}).get("epochs", 0) for key in phase.keys]
            shown = (f"{source.name} {epochs:.3f}" for source, epochs in zip(phase.mix, read, strict=True))
            logger.info("Epochs that the earlier run has read: %s", ", ".join(shown))
            new = [one.name for one, key in zip(phase.mix, phase.keys, strict=True) if key not in position.cursors]
            if isinstance(batches, GroupBatches) and new and position.cursors.keys() - set(phase.keys):
                logger.warning(
                    "Reading %s from the beginning. A file counts as a new source if other examples of it are dropped "
                    "or held out, so the earlier run may have trained on some, also among those now held out.",
                    ", ".join(new),
                )

    def state(self, step: int) -> dict[str, Any]:
        """What the checkpoint of `step` stores for a run that starts from it: the kind, the code and the position."""
        position = {"position": self.order.position(step)._asdict()} if self.order else {}
        return {"kind": self._settings.run_kind, **position, **self._code}

    def _unwanted_step(self, checkpoint: Checkpoint) -> int | None:
        """The first of --skip_steps that `checkpoint` was trained on."""
        added = self._settings.skipped_steps - parse_steps(checkpoint.settings.get("skip_steps"))
        return min((step for step in added if step <= checkpoint.step), default=None)

    def _before_skipped_steps(self, newest: Checkpoint) -> Checkpoint:
        found = self._mesh.broadcast(list_checkpoints(self._folder.path) if self._mesh.is_main else [])
        if usable := newest_undamaged([one for one in found if not self._unwanted_step(one)], self._mesh):
            return usable
        raise UserError(
            f"--skip_steps: {self._folder.path} has no checkpoint from before step {self._unwanted_step(newest)}; its "
            f"oldest is of step {found[0].step}. Nothing was changed. Start again in another --output_dir."
        )

    def _open_source(self) -> Checkpoint:
        settings = self._settings
        source = open_checkpoint(str(settings.init_from), self._mesh)
        if settings.init_mode == "weights":
            return source
        why = "its state cannot be used. Give the same value, or add --init_mode weights"
        self._require_same_flags(source, ["optimizer"], why)
        if settings.optimizer == "muon" and any(len(shape) == 3 for shape in source.masters().shapes.values()):
            self._require_same_flags(source, ["muon_experts"], why)  # It has stacked experts.
        if step := self._unwanted_step(source):
            raise UserError(
                f"--skip_steps: {source.path} was trained on step {step}. Start from an earlier checkpoint."
            )
        return source

    def _require_same_flags(self, source: Checkpoint, names: Iterable[str], why: str) -> None:
        for name in names:
            if (was := source.settings.get(name)) != (now := getattr(self._settings, name)):
                raise UserError(f"--init_from {self._settings.init_from} has --{name} {was}, not {now}, so {why}.")

    def _warn_of_changed_code(self, resumed: Checkpoint) -> None:
        changes = [
            name + ("" if name in before and name in now else " (new)" if name in now else " (removed)")
            for kind, now in self._code.items()
            if (before := resumed.run_state.get(kind))
            for name in sorted(before.keys() | now.keys())
            if before.get(name) != now.get(name)
        ]
        if changes:
            logger.warning(
                "The code has changed since step %d was saved: %s. Training continues with the new code, so "
                "the result may differ from that of an uninterrupted run.",
                *(resumed.step, ", ".join(changes)),
            )


def _code_checksums(settings: TrainSettings, others: Sequence[Path]) -> dict[str, dict[str, str]]:
    """Of the Python files in the recipe's folder, of the imported ones in its subfolders, and of `others`."""
    folder = settings.folder
    if folder.is_relative_to(_LIBRARIES):  # The script has no settings class of its own.
        folder = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "script").resolve().parent
    # vars(), because getattr() would make a lazily loaded module import itself.
    imported = [vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    inside = [Path(file) for file in imported if isinstance(file, str) and file.startswith(f"{folder}/")]
    files = {*folder.glob("*.py"), *(file for file in inside if "site-packages" not in file.relative_to(folder).parts)}
    own = file_checksums(folder, sorted(str(file.relative_to(folder)) for file in files if file.is_file()))
    other = {file.name: file_checksums(file.parent, [file.name])[file.name] for file in others if file not in files}
    return {"code": own, "other_code": other}

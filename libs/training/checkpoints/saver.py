"""Saving a checkpoint in the background while training goes on, and deleting old ones."""

import logging
import re
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from libs.errors import UserError
from libs.training.checkpoints import checkpoint
from libs.training.checkpoints.checkpoint import Checkpoint, DamagedError
from libs.training.checkpoints.checksums import file_checksums
from libs.training.engine import Engine
from libs.training.run.folder import stored_form

logger = logging.getLogger(__name__)

# Which rank wrote a file: torch names rank 3's __3_0.distcp, and DeepSpeed zero_pp_rank_3_mp_rank_00_optim_states.pt.
_WRITER = re.compile(r"(?:^__|pp_rank_)(\d+)_")


class Saver:
    """Saves one checkpoint at a time. Old checkpoints are deleted only after the new one is safely on the disk.

    Every rank must build it. The checkpoint of `pinned_step` is never deleted, nor is one whose state says "keep".
    """

    def __init__(self, engine: Engine, run_dir: Path, pinned_step: int | None) -> None:
        self._engine, self._run_dir, self._pinned_step = engine, run_dir.absolute(), pinned_step
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="save")
        self._group = engine.save_group
        self._pending: Future[None] | None = None
        self._undamaged: dict[int, object] = {}
        """By step, the `file_states` of each checkpoint at the time when its checksums were computed or verified."""

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def start(self, step: int, eval_loss: float | None, run_state: dict[str, Any] | None = None) -> None:
        """Every rank calls this. It returns once the state is copied, so the next step may change the weights."""
        self.wait()
        engine, run_dir = self._engine, self._run_dir
        settings, kind, state = stored_form(engine.settings), engine.checkpoint_format, engine.scalar_state()
        commit = partial(checkpoint.commit, run_dir, step, settings, kind, state, eval_loss, run_state)
        written = engine.save(checkpoint.draft_folder(run_dir, step))
        self._pending = self._thread.submit(self._complete, step, written, commit)

    def wait(self, timeout: float | None = None) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result(timeout)

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def _complete(self, step: int, written: Callable[[], object], commit: Callable[..., Checkpoint]) -> None:
        engine, run_dir = self._engine, self._run_dir
        try:
            checksums = self._gather_checksums(written, checkpoint.draft_folder(run_dir, step))
            if engine.mesh.is_main:
                self._undamaged[step] = commit(checksums).file_states()
                self._prune(step)
        except OSError as error:
            if engine.mesh.is_main:
                checkpoint.remove_leftovers(run_dir)
            raise UserError(
                f"The checkpoint of step {step} could not be written in {run_dir}: {error.strerror}. Earlier "
                "checkpoints are intact. Once that is fixed, the same command continues from the newest one."
            ) from None

    def _gather_checksums(self, written: Callable[[], object], draft: Path) -> dict[str, str]:
        """Each rank finishes its own files, and reads only those, which its machine still has in the page cache."""
        mesh = self._engine.mesh
        mine: dict[str, str] | OSError
        try:
            written()
            writers = {name: _WRITER.search(name) for name in checkpoint.files_in(draft)}
            mine = file_checksums(draft, (name for name, rank in writers.items() if rank and int(rank[1]) == mesh.rank))
        except OSError as error:  # The other ranks are waiting for this one's result.
            mine = error
        parts: list[Any] = [mine] * mesh.world_size
        if self._group is not None:
            dist.all_gather_object(parts, mine, group=self._group)
        if failure := next((part for part in parts if isinstance(part, OSError)), None):
            raise failure
        return {name: checksum for part in parts for name, checksum in part.items()}

    def _prune(self, newest_step: int) -> None:
        """Delete all but the newest `--keep_checkpoints`, the best, the pinned, and the last before each spike."""
        found = [one for one in checkpoint.list_checkpoints(self._run_dir, warn=False) if one.step <= newest_step]
        wanted = [*found[-self._engine.settings.keep_checkpoints :], checkpoint.best_checkpoint(found)]
        spikes = found[-1].run_state.get("spikes", ()) if found else ()
        pinned = {self._pinned_step, *(max((one.step for one in found if one.step < at), default=0) for at in spikes)}
        pinned |= {one.step for one in found if one.run_state.get("keep")}
        surplus = [one for one in found if one not in wanted and one.step not in pinned]
        if surplus and not all(self._is_undamaged(one) for one in wanted if one):
            return self._prune(newest_step)  # A damaged checkpoint was set aside, so an older one takes its place.
        for old in surplus:
            path = old.path
            # A link, or a folder that holds a file of the user's, is one that the user wants to keep.
            if set(checkpoint.files_in(path)) <= {checkpoint.MANIFEST, *old.files} and not path.is_symlink():
                shutil.rmtree(path.rename(path.with_name(f".{path.name}.removed")))
                self._undamaged.pop(old.step, None)

    def _is_undamaged(self, kept: Checkpoint) -> bool:
        """Reads the checkpoint only if an earlier process saved it, or if something has written to it since."""
        states = kept.file_states()
        if self._undamaged.get(kept.step) != states:
            try:
                kept.verify()
            except DamagedError as damage:
                logger.warning("%s It no longer counts among the checkpoints to keep.", damage)
                checkpoint.set_aside(kept.path)
                return False
            self._undamaged[kept.step] = states
        return True

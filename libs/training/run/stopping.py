"""Why a run stops before its last step: a signal, `--stop_after_steps`, `--stop_after_minutes`, or an error."""

import os
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from libs.errors import UserError
from libs.parallel import Mesh
from libs.training.engine import Engine, Gradient, NotFiniteError
from libs.training.flags.script import FIRST_ERROR
from libs.training.flags.settings import TrainSettings
from libs.training.run.watchdog import in_background

_LONGEST_MESSAGE = 500
_STORE_SECONDS = 1.0
_WAIT_FOR_FAILURES_SECONDS = 5
_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)

_catching: list["StopRequests"] = []


class StopRequests:
    """Its signal handlers only take note of the signal. The training loop asks for a `reason` after each step."""

    def __init__(self, settings: TrainSettings, mesh: Mesh) -> None:
        self._settings, self._mesh = settings, mesh
        self._started = time.monotonic()
        self._received: signal.Signals | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def reason(self, step: int) -> str | None:
        """What asks the run to stop after `step`, if anything does. Every rank must call this, and all agree."""
        minutes, mine = self._settings.stop_after_minutes, None
        if self._received is not None:
            mine = "Ctrl-C" if self._received == signal.SIGINT else self._received.name
        elif step == self._settings.stop_after_steps:
            mine = "--stop_after_steps"
        elif minutes is not None and time.monotonic() - self._started >= 60 * minutes:
            mine = "--stop_after_minutes"
        if self._mesh.world_size == 1:
            return mine
        votes = torch.tensor(int(mine is not None), device="cpu")  # A signal may reach one rank, and clocks differ.
        dist.all_reduce(votes, group=self._mesh.host_group)
        return next(filter(None, self._mesh.gather(mine))) if votes else None

    def catch_warning(self, store: Any) -> None:
        """Catch SIGUSR1, Slurm's time-limit warning. Even if it comes while the model loads, the run stops cleanly."""
        self._catch(signal.SIGUSR1)
        if self._previous:
            # Python runs a handler only once the main thread is back from a collective or a kernel. But it writes
            # the signal's number to this pipe at once, so another thread can tell the user.
            reader, self._pipe = os.pipe()
            os.set_blocking(self._pipe, False)
            self._previous_pipe = signal.set_wakeup_fd(self._pipe)
            _catching.append(self)
            threading.Thread(target=_acknowledge, args=(reader, store), name="signals", daemon=True).start()

    def catch_all(self) -> None:
        """Also catch SIGTERM and Ctrl-C. Before training starts there is nothing to save, so they end the process."""
        self._catch(signal.SIGTERM, signal.SIGINT)

    def restore_handlers(self) -> None:
        if self._previous:
            _catching.remove(self)
            signal.set_wakeup_fd(self._previous_pipe)
            os.close(self._pipe)  # This ends the thread.
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._previous = {}

    def _catch(self, *numbers: signal.Signals) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous |= {number: signal.signal(number, self._handle) for number in numbers}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # torchrun passes a second Ctrl-C on as SIGTERM, so any signal after a Ctrl-C counts as the second.
        if self._received == signal.SIGINT:
            os.write(2, b"\x1b[?25h\n" if os.isatty(2) else b"")  # The progress bar had hidden the cursor.
            os._exit(128 + signal.SIGINT)
        self._received = signal.Signals(number)
        if self._mesh.is_main and number == signal.SIGINT:
            os.write(2, b"\nSaving after this step. Ctrl-C again exits at once.\n")


def _release_child() -> None:
    """A forked child, such as a reward function's worker, must end when it is told to, and not wait for a step."""
    while _catching:
        _catching[-1].restore_handlers()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


# The signals are held back during a fork. Otherwise one that came before `_release_child` would be lost.
os.register_at_fork(
    before=lambda: _catching and signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS),
    after_in_parent=lambda: _catching and signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS),
    after_in_child=lambda: _release_child() if _catching else None,
)


def _acknowledge(pipe: int, store: Any) -> None:
    """Print one line for the whole job when SIGTERM or SIGUSR1 arrives. One for each rank if the store is frozen."""

    def claim(name: str) -> bool:
        # After an error, it is the launcher that sends SIGTERM, and nothing will be saved.
        return not store.underlying_store.check([FIRST_ERROR]) and store.add(name, 1) == 1

    with open(pipe, "rb", buffering=0) as numbers:
        while number := int.from_bytes(numbers.read(1)):
            if number not in (signal.SIGTERM, signal.SIGUSR1):
                continue
            name, is_first = signal.Signals(number).name, True
            if store is not None:
                with suppress(TimeoutError, dist.DistError):
                    is_first = in_background(partial(claim, name)).result(_STORE_SECONDS)
            if is_first:
                os.write(2, f"Got {name}. The run will save and exit as soon as this step has ended.\n".encode())


def all_failed_after(step: int | None, store: Any, mesh: Mesh) -> bool:
    """Whether every rank has failed, and can still save `step`. A rank that can save nothing gives None.

    The ranks agree through the store, since a rank that has not failed may be waiting in any collective.
    """
    if store is None:
        return step is not None

    def vote() -> bool:
        deadline = time.monotonic() + _WAIT_FOR_FAILURES_SECONDS
        failed = store.add(f"failed-after/{step}", 1) if step is not None else 0
        while 0 < failed < mesh.world_size and time.monotonic() < deadline and not store.check(["save"]):
            time.sleep(0.02)
            failed = store.add(f"failed-after/{step}", 0)
        return store.compare_set("save", "", str(failed == mesh.world_size)) == b"True"  # The first verdict holds.

    with suppress(TimeoutError, dist.DistError):
        return in_background(vote).result(_WAIT_FOR_FAILURES_SECONDS + _STORE_SECONDS if step else _STORE_SECONDS)
    return False


def require_gradient(engine: Engine, step: int) -> None:
    if engine.updates and engine.gradient == Gradient.NONE:
        raise UserError(
            f"No weight has had a gradient in {step} step(s), so nothing was trained. The loss does not depend on the "
            "trained weights: look for torch.no_grad(), torch.inference_mode() or detach() in the loss function. Then "
            "start again in a new --output_dir."
        )


def describe_error(error: BaseException, step: int) -> str:
    """One line for run.yaml and `ladle report`."""
    if isinstance(error, NotFiniteError):
        return f"stopped by a non-finite loss or gradient at step {step:,}: {error}"
    message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    return f"failed at step {step:,}: {' '.join(message.split())[:_LONGEST_MESSAGE]}"

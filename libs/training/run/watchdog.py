"""`--timeout_minutes`: a thread on each rank that ends the job when a rank has stalled.

The threads talk through the key-value store that the ranks first met at, because collectives are what has stalled.
Every two seconds each thread adds to its rank's heartbeat, and looks at three things:

- Has the next rank's heartbeat stopped? Then that process is frozen or its machine is gone.
- Has this rank stayed in one call? Then it waits for a stalled rank, or it is that rank. A step may take any time
  while all ranks keep working, and time does not count while any rank downloads, compiles or exports.
- Has the store stopped answering? Then the process that holds it is frozen or gone.

When one of these has lasted for the timeout, every rank posts its stack, one prints the report, and all exit.
"""

import _thread
import faulthandler
import json
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

from libs.errors import printable
from libs.parallel import Mesh
from libs.training.flags.script import FIRST_ERROR
from libs.training.run.stalls import Activity, format_stacks, name_stalled, observe, process_groups

T = TypeVar("T")

_TIMED_OUT = 124  # The exit status that the `timeout` command uses.
_BEAT_SECONDS = 2.0
_PING = signal.SIGURG  # Nothing else uses it.
_GONE = -(2**40)
"""Added to the heartbeat of a rank that has left the run in good order."""
# NCCL would give up after 10 minutes and gloo after 30, whatever the other ranks are doing, and name no rank.
_BACKEND_TIMEOUT = timedelta(days=7)


def side_store(mesh: Mesh) -> Any:
    """A connection to the ranks' store that the training thread never occupies. None if there are no other ranks."""
    if mesh.world_size == 1 or not dist.is_initialized() or dist.get_backend() == "fake":
        return None
    store = dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]
    # A script may train several runs, one after another, so each has keys of its own.
    return dist.PrefixStore(f"run-{store.add(f'runs/{mesh.rank}', 1)}", store)


def in_background(function: Callable[[], T]) -> Future[T]:
    """A call to a frozen store never returns, so it gets a thread that neither the caller nor the exit waits for."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, name="store", daemon=True).start()
    return future


class Watchdog:
    """Watches the thread that builds it, from `start` to `stop`. `record` gets the cause of a timeout."""

    def __init__(self, minutes: float, mesh: Mesh, record: Callable[[str], None]) -> None:
        self.step: int | None = None
        """The step that the training loop is in, or None outside the loop."""
        self._minutes, self._mesh, self._record = minutes, mesh, record
        self._timeout = min(60 * minutes, _BACKEND_TIMEOUT.total_seconds())
        self._beat = min(_BEAT_SECONDS, self._timeout / 10)
        self._watched, self._stopping = threading.current_thread(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._unanswered: dict[int, Any] = {}
        self._old_handler: Any = None

    def start(self, store: Any) -> None:
        """Every rank must call this, with its `side_store`."""
        if store is not None:
            self._store = store
            self._mesh.barrier()
            if self._watched is threading.main_thread():
                self._old_handler = signal.signal(_PING, self._unanswered.pop)
            # If native code keeps the GIL, the thread stops too. faulthandler can print the stack without the GIL.
            faulthandler.dump_traceback_later(self._timeout, file=2)
            self._thread.start()

    def stop(self) -> None:
        if self._thread.is_alive():
            self._stopping.set()
            self._thread.join()  # If the job has timed out, the thread ends the process instead.
        if self._old_handler is not None:
            signal.signal(_PING, self._old_handler)

    def _has_run_python(self) -> bool:
        """Whether the training thread has run any Python since the last call. Its stack alone cannot tell: a loop
        that spends its time on one line looks like a call that never returns.

        Python runs a signal's handler between two instructions. This one's removes the signal from `_unanswered`.
        """
        if self._old_handler is None:
            return False
        answered, self._unanswered[_PING] = _PING not in self._unanswered, None
        _thread.interrupt_main(_PING)  # No real signal is sent, so no system call is disturbed.
        return answered

    def _watch(self) -> None:
        seen: dict[str, object] = {}
        unchanged_for = dict.fromkeys(("store", "next rank", "this rank"), 0.0)
        lengthened: set[Any] = set()
        asking, alarm, last = None, False, time.monotonic()
        answers = heartbeat = excuses = moves = 0
        while not self._stopping.wait(self._beat):
            faulthandler.dump_traceback_later(self._timeout, file=2)  # This replaces the one before.
            for group in process_groups().keys() - lengthened:
                dist.distributed_c10d._set_pg_timeout(_BACKEND_TIMEOUT, group)
                lengthened.add(group)

            activity = observe(self._watched, self.step, self._mesh)
            asking = asking or in_background(partial(self._exchange, activity.excused))
            with suppress(TimeoutError, dist.DistError):
                heartbeat, excuses, alarm = asking.result(self._beat)
                answers += 1
            asking = None if asking.done() else asking

            # A longer gap means that this process was suspended, probably with the whole job. That does not count.
            elapsed, last = min(time.monotonic() - last, 3 * self._beat), time.monotonic()
            moves += self._has_run_python()
            now = {"store": answers, "next rank": heartbeat if heartbeat >= 0 else answers}
            for name, value in (now | {"this rank": (activity, moves, excuses)}).items():
                unchanged_for[name] = unchanged_for[name] + elapsed if seen.get(name) == value else 0.0
                seen[name] = value
            if alarm or max(unchanged_for.values()) >= self._timeout:
                self._end_job(activity)
        faulthandler.cancel_dump_traceback_later()
        with suppress(TimeoutError, dist.DistError):
            in_background(lambda: self._store.add(f"heartbeat/{self._mesh.rank}", _GONE)).result(_BEAT_SECONDS)

    def _exchange(self, excused: bool) -> tuple[int, int, bool]:
        """The next rank's heartbeat, a number that grows while any rank is excused, and whether the job is ending."""
        store, rank = self._store, self._mesh.rank
        store.add(f"heartbeat/{rank}", 1)
        heartbeat = store.add(f"heartbeat/{(rank + 1) % self._mesh.world_size}", 0)
        return heartbeat, store.add("excuses", int(excused)), store.check(["alarm"])

    def _end_job(self, activity: Activity) -> NoReturn:
        faulthandler.cancel_dump_traceback_later()
        patience = 2 * self._beat + _BEAT_SECONDS  # By then every thread that still runs has seen the alarm.
        try:
            try:
                reports = in_background(lambda: self._post(activity)).result(patience)
                activities = in_background(lambda: self._collect(patience)).result(3 * patience) if reports else None
            except (TimeoutError, dist.DistError):
                by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
                holder = "the first machine's torchrun" if by_torchrun else "rank 0"
                self._report(f"{holder} stopped responding", {self._mesh.rank: activity})
                time.sleep(patience)  # The launcher kills all ranks once one exits. Let them print their stacks.
            else:
                if activities:
                    self._report(name_stalled(activities, self._mesh.world_size), activities)
                    in_background(lambda: self._store.set("reported", "")).result(patience)
                else:
                    in_background(lambda: self._store.wait(["reported"])).result(5 * patience)
        finally:
            os._exit(_TIMED_OUT)

    def _post(self, activity: Activity) -> bool:
        """Raise the alarm, and post this rank's activity. Returns whether this rank is the one to report."""
        rank = str(self._mesh.rank)
        self._store.set(f"activity/{rank}", json.dumps(activity))
        # The other ranks will see their connections break. With this claimed, they print nothing about that.
        self._store.underlying_store.compare_set(FIRST_ERROR, "", "timeout")
        return self._store.compare_set("alarm", "", rank).decode() == rank

    def _collect(self, seconds: float) -> dict[int, Activity]:
        keys = [f"activity/{rank}" for rank in range(self._mesh.world_size)]
        deadline = time.monotonic() + seconds
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)
        posted = {rank: json.loads(self._store.get(key)) for rank, key in enumerate(keys) if self._store.check([key])}
        return {rank: Activity(step, [*map(tuple, stack)], *rest) for rank, (step, stack, *rest) in posted.items()}

    def _report(self, cause: str, activities: dict[int, Activity]) -> None:
        where = "" if self.step is None else f" in step {self.step:,}"
        message = f"timed out{where} after --timeout_minutes {self._minutes:g}: {cause}"
        advice = "The same command continues from the newest checkpoint. If nothing was stuck, raise --timeout_minutes."
        cursor = b"\x1b[?25h\n" if os.isatty(2) else b""  # The progress bar had hidden it.
        os.write(2, cursor + printable(f"{format_stacks(activities)}error: {message}. {advice}\n").encode())
        with suppress(TimeoutError):  # The file system may be what has stalled.
            in_background(lambda: self._record(message)).result(_BEAT_SECONDS)

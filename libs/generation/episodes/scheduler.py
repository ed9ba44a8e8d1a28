"""Runs episodes at the same time. The generator steps in the calling thread, and the user's code runs in others.

Rounding depends on what is in a batch, and so on when each turn arrives. While the user's code is quick, the scheduler
therefore wakes one episode at a time, seeds the random generators, and waits for its next turn. The result is then the
same in every run, bit for bit. Once it has waited a second in all, it stops waiting: each episode advances at its own
pace, and a slow tool stalls no other.
"""

import asyncio
import ctypes
import inspect
import threading
import time
import typing
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from libs.errors import UserError
from libs.generation.sampling import Request, Token
from libs.generation.user_code import FAILURES, seed_generators
from libs.parallel import derive_seed

T = TypeVar("T")
Work = typing.Generator[bool, None, T]
"""A job that advances a little at each `next`. Once it yields True, only the thread that began it may continue it."""

_PATIENCE_S, _PATIENCE_IF_SLOW_S = 1.0, 0.1
_FREE_CPU_S = 0.05  # Waiting for this much computing is not counted: the generator could not have used the time.


class Seat:
    """One episode's way to the generator and to a thread of its own. `name` says which episode it is."""

    def __init__(self, name: str, seed: int) -> None:
        self.name, self.seed = name, seed
        self.events: SimpleQueue[tuple[Seat, Any, Future[Any]]]
        self._thread: threading.Thread | None = None
        self._jobs: SimpleQueue[Any] = SimpleQueue()

    async def finish(self, request: Request) -> Request:
        return await self.in_main_thread(request)

    async def stream(self, request: Request) -> AsyncGenerator[list[Token]]:
        yield (await self.finish(request)).tokens

    async def in_main_thread(self, work: Request | Callable[[], Any]) -> Any:
        self.events.put((self, work, future := Future[Any]()))
        return await asyncio.wrap_future(future)

    async def call(self, function: Callable[[], Any], seconds: float | None) -> Any:
        """What the user's `function` returns, awaited if it is async. A failure is returned too, as the exception."""
        if self._thread is None:  # One thread for all of the episode's calls, as a database connection needs.
            self._thread = threading.Thread(target=_work, args=(self._jobs,), name="episode", daemon=True)
            self._thread.start()
        self._jobs.put((function, future := Future[Any]()))
        try:
            async with asyncio.timeout(seconds) as limit:
                result = await asyncio.wrap_future(future)
                return await result if inspect.isawaitable(result) else result
        except FAILURES as error:
            return TimeoutError(f"timed out after {seconds:g} s") if limit.expired() else error
        except asyncio.CancelledError:
            if (episode := asyncio.current_task()) and episode.cancelling():
                raise
            return RuntimeError("it awaited something that was cancelled")
        finally:
            if future.running():  # This ends a Python loop. A call that is blocked ends when it returns.
                ident, error_type = ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(GeneratorExit)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error_type)
                self.leave()

    def leave(self) -> None:
        self._jobs.put(None)
        self._thread, self._jobs = None, SimpleQueue()


Play = Callable[[Seat], Coroutine[Any, Any, Any]]


class Scheduler:
    def __init__(self, timeout_minutes: float) -> None:
        self._minutes, self._was_slow = timeout_minutes, False
        # One loop for the whole run, because an async client is tied to the loop that it was first used on.
        self._loop = start_loop("episodes")
        weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)

    def run(self, generator: Any, plays: Sequence[tuple[Seat, Play]], advance: Callable[[], None]) -> Work[list[Any]]:
        """Each play's result. An error in one cancels the others. `generator` may be a `RemoteGenerator`."""
        needs_main_thread = False
        events: SimpleQueue[tuple[Seat, Any, Future[Any]]] = SimpleQueue()
        tasks: dict[Seat, Future[Any]] = {}
        results: dict[Seat, Any] = {}
        requests: dict[Request, tuple[Seat, Future[Any]]] = {}

        def start(seat: Seat, play: Play) -> None:
            seat.events = events
            tasks[seat] = asyncio.run_coroutine_threadsafe(play(seat), self._loop)
            tasks[seat].add_done_callback(lambda task: events.put((seat, None, task)))

        def receive(seconds: float) -> bool:
            nonlocal needs_main_thread
            try:
                seat, work, future = events.get(timeout=seconds)
            except Empty:
                return False
            if work is None:
                results[seat] = future.result()
                advance()
            elif future.set_running_or_notify_cancel():
                if isinstance(work, Request):
                    generator.submit(work)
                    requests[work] = seat, future
                else:
                    needs_main_thread = True
                    ready.append((seat, 0, lambda: future.set_result(work())))
            return True

        ready = deque[tuple[Seat, int, Callable[[], None]]](
            (seat, 0, partial(start, seat, play)) for seat, play in plays
        )
        patience, last_event = _PATIENCE_IF_SLOW_S if self._was_slow else _PATIENCE_S, time.monotonic()
        try:
            while len(results) < len(plays):
                yield needs_main_thread
                if ready:
                    seat, turn_seed, wake = ready.popleft()
                    seed_generators(derive_seed(seat.seed, turn_seed))
                    wake()
                    if (
                        patience > 0
                        and seat not in results
                        and all(other is not seat for other, _ in requests.values())
                    ):
                        wall, cpu = time.monotonic(), time.process_time()
                        came = receive(patience + _FREE_CPU_S)
                        waited = time.monotonic() - wall - min(time.process_time() - cpu, _FREE_CPU_S)
                        patience = patience - max(waited, 0) if came else 0
                elif receive(0 if requests else 1):
                    pass
                elif requests:
                    generator.step()
                    for request in [each for each in requests if each.done]:
                        seat, future = requests.pop(request)
                        ready.append((seat, request.seed, partial(future.set_result, request)))
                elif time.monotonic() - last_event > 60 * self._minutes:
                    late = next(seat.name for seat in tasks if seat not in results)
                    raise UserError(f"{late} has stood still for --timeout_minutes {self._minutes:g}.")
                else:
                    continue
                last_event = time.monotonic()
        finally:
            self._was_slow = patience <= 0
            for request in requests:
                generator.cancel(request)
            for seat, task in tasks.items():
                task.cancel()
                self._loop.call_soon_threadsafe(seat.leave)
        return [results[seat] for seat, _ in plays]


def finish(work: Work[T]) -> T:
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value


@contextmanager
def meanwhile(work: Work[Any]) -> Iterator[None]:
    """Begin `work`, and advance it in another thread while the block runs. Afterwards, `finish` it or close it."""
    ended = threading.Event()

    def advance() -> None:
        while not (ended.is_set() or next(work)):
            pass

    next(work)
    with ThreadPoolExecutor(1, "ahead") as pool:
        advancing = pool.submit(advance)
        try:
            yield
        finally:
            ended.set()
    advancing.result()


def start_loop(name: str) -> asyncio.AbstractEventLoop:
    """An event loop that runs in a thread of its own, until it is stopped."""
    threading.Thread(target=_spin, args=(loop := asyncio.new_event_loop(),), name=name, daemon=True).start()
    return loop


def _spin(loop: asyncio.AbstractEventLoop) -> None:
    while not loop.is_closed():
        with suppress(SystemExit):  # A task that calls sys.exit() fails with that error, and also interrupts the loop.
            loop.run_forever()
            loop.close()


def _work(jobs: SimpleQueue[Any]) -> None:
    with suppress(GeneratorExit):
        for function, future in iter(jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except FAILURES as error:
                    future.set_result(error)

"""The boundary that a user's code, such as a reward function, is loaded and called behind.

The code runs in this process and this thread, so it can hold a model or use `signal.alarm`. But it has its own copy of
the process's settings: after `torch.set_grad_enabled(False)` at the top of a file, that file's functions run without
gradients, and training still runs with them. This guards against accidents, and is no sandbox.
"""

import asyncio
import importlib
import inspect
import logging
import os
import random
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

from libs.errors import UserError

logger = logging.getLogger(__name__)

_RETRY_PAUSES = (0.5, 2.0)
_SECONDS_BEFORE_WARNING = 60
_TIMER = signal.SIGVTALRM  # SIGALRM is left to the user's code.
FAILURES = (Exception, SystemExit)  # Code that runs a model's output can fail in any way.
_Setting = tuple[Callable[[], Any], Callable[[Any], Any]]
"""How to read a setting of the process, and how to write it."""


def _attribute(owner: Any, name: str) -> _Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _handler(number: signal.Signals) -> _Setting:
    return partial(signal.getsignal, number), partial(signal.signal, number)


# What the user's code changes of these holds for its later calls too.
_OWN_SETTINGS: list[_Setting] = [
    (os.getcwd, os.chdir),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    # Any default device but None makes every call into torch slower.
    (torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)),
    (lambda: torch.cuda.current_device() if torch.cuda.is_initialized() else None, torch.cuda.set_device),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    *(_attribute(getattr(torch.backends, name).matmul, "fp32_precision") for name in ("cuda", "mkldnn")),
    *((partial(torch.is_autocast_enabled, on), partial(torch.set_autocast_enabled, on)) for on in ("cpu", "cuda")),
    _handler(signal.SIGALRM),
]
# Each call starts with the run's values of these, because the run has to hear a request to stop, and to be heard.
_RUN_SETTINGS: list[_Setting] = [
    *map(_handler, (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)),
    *(_attribute(sys, name) for name in ("stdin", "stdout", "stderr")),
    (lambda: logging.root.manager.disable, logging.disable),
]


class _Overdue(BaseException):
    """Not an `Exception`, so that it gets past the user's `except Exception`."""


class UserCode:
    """The code that one `flag` names. A call that takes longer than `timeout_minutes` is a `UserError`."""

    def __init__(self, flag: str, timeout_minutes: float) -> None:
        self._flag, self._minutes = flag, timeout_minutes
        self._changed: dict[_Setting, Any] = {}
        self._modules: dict[Path, ModuleType] = {}
        self.files: dict[Path, None] = {}
        """The files that were loaded, and those that they imported from beside them."""

    def load(self, spec: str | Callable[..., Any]) -> tuple[str, Callable[..., Any]]:
        """The name and the function of FILE.py:FUNCTION, MODULE:FUNCTION, or a function that is already loaded."""
        if not isinstance(spec, str):
            inner = spec.func if isinstance(spec, partial) else spec
            self._add_files(inspect.getmodule(inner))
            return getattr(inner, "__name__", type(inner).__name__), spec
        where, _, name = spec.rpartition(":") if ":" in spec else (spec, "", "")
        path = Path(where).expanduser().resolve() if where.endswith(".py") else None
        if path and not path.is_file():
            raise UserError(f"{self._flag}: there is no file {where}.")
        try:
            with self.isolated(0), self._timed(lambda: where, limit=float("inf")):  # It may download a model.
                module = self._run_file(path) if path else importlib.import_module(where)
                function = getattr(module, name, None)
        except FAILURES as error:
            raise UserError(f"{self._flag}: {where} cannot be imported: {describe_failure(error)}") from error
        if not callable(function):
            own = (value for value in vars(module).values() if inspect.isfunction(value) or inspect.isclass(value))
            names = ", ".join(value.__name__ for value in own if value.__module__ == module.__name__)
            fault = f'{where} has no function "{name}"' if name else "name the function too, as FILE.py:FUNCTION"
            raise UserError(f"{self._flag} {spec}: {fault}. The file defines: {names or 'no functions'}.")
        self._add_files(module, inspect.getmodule(function))
        return name, function

    def run(self, calls: Mapping[str, Callable[[], Any]], seed: int, retry: bool = True) -> dict[str, Any]:
        """What each named call returns, or the exception of its last attempt. The async ones run at the same time."""
        results = self._attempt(calls, seed)
        for pause in _RETRY_PAUSES if retry else ():
            if not (failed := {name: error for name, error in results.items() if isinstance(error, FAILURES)}):
                break
            time.sleep(pause)
            results |= self._attempt({name: calls[name] for name in failed}, seed)
            for name, error in failed.items():
                if not isinstance(results[name], FAILURES):
                    cause = describe_failure(error)
                    logger.warning("%s %s raised %s, and worked when tried again.", self._flag, name, cause)
        return results

    def call(self, name: str, function: Callable[[], Any]) -> Any:
        """What `function` returns. A failure is a `UserError`."""
        if isinstance(result := self.run({name: function}, 0)[name], BaseException):
            raise UserError(f"{self._flag} {name} raised {describe_failure(result)}.") from result
        return result

    def attempt(self, name: str, function: Callable[[], Any], seed: int, seconds: float) -> Any:
        """What `function` returns at its one try, or its exception, which may be that it took over `seconds`."""
        try:
            return self._attempt({name: function}, seed, seconds)[name]
        except UserError:
            return TimeoutError(f"timed out after {seconds:g} s")

    def _attempt(self, calls: Mapping[str, Callable[[], Any]], seed: int, seconds: float = 0) -> dict[str, Any]:
        results, limit = {}, seconds or 60 * self._minutes
        for name, call in calls.items():
            with self.isolated(seed), self._timed(partial(str, name), limit):
                try:
                    results[name] = call()
                except FAILURES as error:
                    results[name] = error
        if waiting := {name: result for name, result in results.items() if inspect.isawaitable(result)}:
            with self.isolated(seed), self._timed(lambda: ", ".join(waiting), limit):
                self._wait(_collect(waiting, results))
        return results

    def _wait(self, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work, loop=self._loop)
        try:
            if asyncio._get_running_loop():  # As in a notebook. A thread can run only one loop.
                ThreadPoolExecutor(1).submit(self._loop.run_until_complete, task).result()
            else:
                self._loop.run_until_complete(task)
        finally:
            self._loop.call_soon_threadsafe(task.cancel)
            if not (task.done() or asyncio._get_running_loop()):  # Let the calls that were interrupted clean up.
                self._loop.run_until_complete(asyncio.wait([task]))

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One loop for all calls, because an async client is tied to the loop that it was first used on."""
        loop = asyncio.new_event_loop()
        weakref.finalize(self, lambda: loop.is_running() or loop.close())
        return loop

    def _run_file(self, path: Path) -> ModuleType:
        """Each run reads the file and its neighbours anew: they may have been edited since this process's last run."""
        if path not in self._modules:
            if str(path.parent) not in sys.path:
                sys.path.append(str(path.parent))  # So that the file can import the files beside it.
            name = f"ladle_user_{xxhash.xxh3_64_hexdigest(bytes(path))}"
            for neighbour in getattr(sys.modules.get(name), "__neighbours__", ()):
                sys.modules.pop(neighbour, None)
            known, module = set(sys.modules), ModuleType(name)
            module.__file__, self._modules[path], sys.modules[name] = str(path), module, module
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
            neighbours = sorted(new for new in sys.modules.keys() - known if (path.parent / f"{new}.py").is_file())
            vars(module)["__neighbours__"] = neighbours
            self._add_files(module, *map(sys.modules.get, neighbours))
        return self._modules[path]

    def _add_files(self, *modules: ModuleType | None) -> None:
        self.files |= {Path(file): None for module in modules if (file := getattr(module, "__file__", None))}

    @contextmanager
    def isolated(self, seed: int, beside_ours: bool = False) -> Iterator[None]:
        """Inside, the user's settings apply and every random generator is seeded. Afterwards, nothing has changed.

        If their code runs in other threads `beside_ours`, only their working directory applies.
        """
        ours = {setting: _read(setting) for setting in (*_OWN_SETTINGS, *_RUN_SETTINGS)}
        applied = _OWN_SETTINGS[:1] if beside_ours else _OWN_SETTINGS
        with ExitStack() as restore:
            restore.callback(_write, ours)
            # An alarm that was left set would go off in training.
            restore.callback(signal.setitimer, signal.ITIMER_REAL, *signal.getitimer(signal.ITIMER_REAL))
            restore.callback(random.setstate, random.getstate())
            restore.callback(np.random.set_state, np.random.get_state())
            for generator in _torch_generators():
                restore.callback(generator.set_state, generator.get_state())
            seed_generators(seed)
            _write({each: value for each, value in self._changed.items() if each in applied})
            yield
            self._changed = {each: now for each in applied if (now := _read(each)) != ours[each]}

    @contextmanager
    def _timed(self, name: Callable[[], str], limit: float) -> Iterator[None]:
        """Warns of a call that takes a minute, and interrupts it after `limit` seconds."""
        if threading.current_thread() is not threading.main_thread():  # Python handles signals only in that thread.
            yield
            return
        started, due, late, ended = time.monotonic(), min(limit, _SECONDS_BEFORE_WARNING), "", threading.Event()

        def look(number: int, frame: FrameType | None) -> None:
            nonlocal due, late
            if ended.is_set() or (seconds := time.monotonic() - started) < due:
                return
            due = max(limit, seconds + 1)  # The user's code may catch anything, so it is interrupted again and again.
            # Not from `frame`, which is this handler's own if a second signal has interrupted it.
            stack = takewhile(lambda at: (at.filename, at.name) != (__file__, "look"), traceback.extract_stack())
            what = f"{self._flag} {name()} has not returned after {seconds:.0f} s{_place(list(stack))}"
            if seconds >= limit:
                late = late or what
                raise _Overdue
            logger.warning("%s. Still waiting.", what)

        def wake() -> None:
            while not ended.wait(min(due, 1)):
                if time.monotonic() - started >= due:
                    signal.pthread_kill(threading.main_thread().ident or 0, _TIMER)

        # The thread reaches a call that waits. One that computes, as a runaway regular expression does, may never
        # let that thread run, so a timer on the CPU's time reaches it.
        previous, waker = signal.signal(_TIMER, look), threading.Thread(target=wake, name="user code", daemon=True)
        waker.start()
        signal.setitimer(signal.ITIMER_VIRTUAL, due, 1)
        try:
            with suppress(_Overdue):
                yield
        finally:
            ended.set()
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            waker.join()
            signal.signal(_TIMER, previous)
        if late:
            raise UserError(f"{late}. If it is only slow, raise --timeout_minutes.")


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in _torch_generators():
        generator.manual_seed(seed)


def _torch_generators() -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
    return [torch.default_generator, *on_gpu]


def accepted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the keyword `arguments` that `function` takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def describe_failure(error: BaseException) -> str:
    """The error in the user's code, and the line that raised it."""
    return f"{type(error).__name__}: {error}{_place(traceback.extract_tb(error.__traceback__))}"


def _place(stack: list[traceback.FrameSummary]) -> str:
    """The innermost line that `stack` has in the file of the user's function."""
    files = [frame.filename for frame in stack]
    start = max((at + 1 for at, file in enumerate(files) if file.startswith(os.path.dirname(__file__))), default=0)
    python = ("<", os.path.dirname(os.__file__))
    file = next((file for file in files[start:] if "-packages" in file or not file.startswith(python)), None)
    lines = [frame.lineno for frame in stack if frame.filename == file]
    return f" ({file}:{lines[-1]})" if lines else ""


def _read(setting: _Setting) -> Any:
    """None if the value cannot be read, as the working directory cannot once it has been deleted."""
    with suppress(OSError, RuntimeError):
        return setting[0]()


def _write(values: Mapping[_Setting, Any]) -> None:
    for setting, value in values.items():
        if value is not None and _read(setting) != value:
            setting[1](value)


async def _collect(waiting: dict[str, Awaitable[Any]], results: dict[str, Any]) -> None:
    """Moves each name from `waiting` to `results` as soon as it has its result."""

    async def collect(name: str) -> None:
        try:
            results[name] = await waiting[name]
        except FAILURES as error:
            results[name] = error
        del waiting[name]

    await asyncio.gather(*map(collect, waiting))

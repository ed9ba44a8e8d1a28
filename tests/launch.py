"""Real processes and real gloo ranks, started cheaply.

Importing torch and transformers takes far longer than any test here, so every process is forked from one
server that has imported them and done nothing else.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import pickle
import runpy
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle
import torch

ROOT = Path(__file__).resolve().parent.parent

# A process that has asked for CUDA cannot fork one that uses it, and some of the server's imports ask.
_context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_context.set_forkserver_preload(["tests.preloaded"])


@dataclass
class Result:
    status: int
    """The status of the first rank that failed, negative for a signal; else 0."""
    stdout: str
    stderr: str

    def ok(self):
        assert self.status == 0, f"exit status {self.status}\n{self.stdout}\n{self.stderr}"
        return self

    def refusal(self):
        """The message of a script that turned its input down."""
        assert self.status == 2 and "Traceback" not in self.stderr, f"status {self.status}\n{self.stderr}"
        return self.stderr

    def json(self):
        return json.loads(self.ok().stdout.splitlines()[-1])


class Job:
    """`nproc` processes that each call `function`, with the environment that torchrun would give them."""

    def __init__(self, function, nproc, env=None, cwd=None, distributed=False):
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        for stream in ("stdout", "stderr"):
            (self._folder / stream).touch()
        group = {}
        if distributed or nproc > 1:
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": _LOOPBACK}
            group |= {"WORLD_SIZE": nproc, "LOCAL_WORLD_SIZE": nproc}
        self.processes = []
        for rank in range(nproc):
            own = {"RANK": rank, "LOCAL_RANK": rank} if group else {}
            variables = {key: str(value) for key, value in (os.environ | group | own | (env or {})).items()}
            args = (cloudpickle.dumps(function), variables, cwd or os.getcwd(), self._folder, rank)
            self.processes.append(_context.Process(target=_enter, args=args))
            self.processes[-1].start()

    @property
    def stderr(self):
        return (self._folder / "stderr").read_text(errors="replace")

    def signal(self, number, rank=None):
        """Send a signal to one rank, or to all."""
        for process in self.processes if rank is None else [self.processes[rank]]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def wait_until(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert any(process.is_alive() for process in self.processes), f"ended early\n{self.stderr}"
            assert time.monotonic() < deadline, f"timed out\n{self.stderr}"
            time.sleep(0.005)

    def wait(self, timeout=600, grace=20):
        """Wait for every rank. Ranks that outlive a failed one by `grace` seconds count as hung."""
        deadline, status = time.monotonic() + timeout, 0
        running = {process.sentinel: process for process in self.processes}
        while running and (ended := wait(list(running), max(0, deadline - time.monotonic()))):
            for process in map(running.pop, ended):
                process.join()
                if process.exitcode and not status:
                    status, deadline = process.exitcode, time.monotonic() + grace
        for process in running.values():
            process.kill()
        assert not running, f"{len(running)} rank(s) hung\n{self.stderr}"
        return Result(status, (self._folder / "stdout").read_text(errors="replace"), self.stderr)

    def returned(self):
        self.wait().ok()
        ranks = range(len(self.processes))
        return [pickle.loads((self._folder / f"returned-{rank}").read_bytes()) for rank in ranks]


def on_ranks(nproc, function, *args, env=None):
    """Call `function(*args)` on each of `nproc` ranks, and list what they return.

    The function joins the group itself, with `Mesh.from_env("cpu")`.
    """
    module = sys.modules.get(function.__module__)
    if module is not None and function.__module__.startswith(("tests.", "test_")):
        cloudpickle.register_pickle_by_value(module)
    return Job(lambda: function(*args), nproc, env, distributed=True).returned()


def start_script(script, *flags, nproc=1, env=None, cwd=None, before=None):
    """Start a script as `python` or `torchrun` would. `before` runs first in each rank, to plant a fault."""
    path = ROOT / script

    def run():
        if before:
            before()
        sys.argv = [str(path), *map(str, flags)]
        sys.path.insert(0, str(path.parent))
        runpy.run_path(str(path), run_name="__main__")

    return Job(run, nproc, env, cwd)


def run_script(script, *flags, **options):
    return start_script(script, *flags, **options).wait()


def load_recipe(name, module):
    """Import one file of a recipe. Recipes reuse file names, so each one's modules are kept apart."""
    folder = ROOT / "recipes" / name
    own = _recipe_modules.setdefault(name, {})
    sys.modules.update(own)
    sys.path.insert(0, str(folder))
    try:
        loaded = importlib.import_module(module)
    finally:
        sys.path.remove(str(folder))
        own |= {file.stem: sys.modules.pop(file.stem) for file in folder.glob("*.py") if file.stem in sys.modules}
    return loaded


def read_metrics(folder, key="loss"):
    """One column of a run's metrics.jsonl."""
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [row[key] for row in map(json.loads, lines) if key in row]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_recipe_modules = {}


def _enter(pickled_function, variables, cwd, folder, rank):
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(cwd)
    for descriptor, stream in enumerate(("stdout", "stderr"), start=1):
        os.dup2(os.open(folder / stream, os.O_WRONLY | os.O_APPEND), descriptor)
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(1)
    status = 0
    try:
        (folder / f"returned-{rank}").write_bytes(pickle.dumps(pickle.loads(pickled_function)()))
        if torch.distributed.is_initialized():
            # The first rank to leave takes the rendezvous store with it.
            torch.distributed.barrier()
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)

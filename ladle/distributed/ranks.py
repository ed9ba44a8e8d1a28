"""Runs one job after another on the same ranks, each in new processes, so that a crash or a hang ends only that job.

The command's own process supervises. Alone, it starts every rank of a job. Under torchrun or Slurm there is one
supervisor for each rank, and each starts that rank. The supervisors agree through a key-value store and not through
collectives, since those are what is being tested.
"""

import faulthandler
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.utils.store import get_all

from libs.parallel import launched_world_size

# Importing these takes longer than a job. So every rank is forked from one server that has imported them.
_PRELOADED = """
    libs.finetuning torch._dynamo torch.distributed.checkpoint torch.distributed.fsdp torch.distributed.pipelining
    transformers.models.auto.modeling_auto transformers.models.auto.tokenization_auto transformers.modeling_utils peft
"""
_STORE_TIMEOUT = timedelta(hours=1)

Call = Callable[[], object]


class Ranks:
    """`nproc` ranks on this machine, or the ranks that a launcher started. Every supervisor must make the same calls.

    In each rank of a job, `prepare()` is called first, with the rank's environment variables set.
    """

    def __init__(self, device: str, nproc: int, limit_s: float = 300, prepare: Call | None = None) -> None:
        self.device, self.limit_s, self._prepare, self._calls = device, limit_s, prepare, 0
        # The ranks of every job meet at our store, as they meet at torchrun's after a restart.
        self._environment = {"TORCHELASTIC_USE_AGENT_STORE": "True"}
        store: Any
        if launched_world_size() > 1:
            store, rank, self.size = next(dist.rendezvous("env://", timeout=_STORE_TIMEOUT))
            self._own, self._supervisors = {rank: os.environ.get("LOCAL_RANK", "0")}, self.size
            self.per_node = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        else:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=_STORE_TIMEOUT)
            self._own, self._supervisors = {rank: str(rank) for rank in range(nproc)}, 1
            self.size = self.per_node = nproc
            self._environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            self._environment["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", loopback)
        self.is_main = 0 in self._own
        # torchrun keeps its store if it restarts us, so count our starts.
        self._store = dist.PrefixStore(f"doctor-{store.add(f'doctor-starts-{min(self._own)}', 1)}", store)
        self._context = _process_context(device, int(next(iter(self._own.values()))))

    def barrier(self) -> None:
        self.first_problem("")

    def share(self, text: str) -> str:
        """Rank 0's `text`."""
        return self.first_problem(text if self.is_main else "")

    def first_problem(self, problem: str) -> str:
        """Waits for every supervisor, and returns the earliest `problem` that is not empty, if any is."""
        earliest = self._store.compare_set(f"problem-{self._calls}", "", problem).decode() if problem else ""
        self._calls += 1
        prefix, rank = f"call-{self._calls}/", min(self._own)
        self._store.set(f"{prefix}{rank}", earliest)
        # Without torchrun, rank 0 holds the store, so it must be the last to exit. `get_all` sees to that.
        return max(get_all(self._store, rank, prefix, self._supervisors)).decode()

    def run(self, job: Call, logs: Path, alone: bool = False, two_nodes: bool = False) -> str:
        """Calls `job`, which must be picklable, on every rank, or with `alone` in only one process beside rank 0.

        Each rank's output goes into the folder `logs`. Returns what went wrong, or "" if all exited with status 0.
        """
        logs.mkdir(parents=True, exist_ok=True)
        size, per_node = (1, 1) if alone else (self.size, self.per_node)
        if two_nodes and per_node == size:
            per_node = size // 2
        shared = os.environ | self._environment | {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(per_node)}
        processes = {}
        try:
            for rank in [0] * self.is_main if alone else self._own:
                variables = shared | {"RANK": str(rank), "LOCAL_RANK": self._own[rank]}
                arguments = (self._prepare, job, variables, logs / f"rank-{rank}.log", self.limit_s)
                process = self._context.Process(target=_enter, args=arguments)
                process.start()
                processes[rank] = process
            problem = self._watch(processes)
        finally:
            for process in processes.values():
                process.kill()
                process.join()
        problem = self.first_problem(problem)
        return problem and f"{problem}. See {logs}"

    def _watch(self, processes: dict[int, Any]) -> str:
        deadline = time.monotonic() + self.limit_s + 2  # The ranks write their stacks first.
        running = {process.sentinel: rank for rank, process in processes.items()}
        while running and not self._store.check([f"problem-{self._calls}"]):
            for rank in map(running.pop, wait(list(running), timeout=0.5)):
                processes[rank].join()
                if status := processes[rank].exitcode:
                    return f"rank {rank} " + (f"exited with status {status}" if status > 0 else f"got signal {-status}")
            if running and time.monotonic() > deadline:
                return f"rank {min(running.values())} had not finished after {self.limit_s:g} s"
        return ""


def _process_context(device: str, local_rank: int) -> Any:
    # A process that has started CUDA cannot fork one that uses it. With this variable, asking for CUDA does not start
    # it. If some import starts it even so, each rank has to import everything for itself.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    os.environ["HF_HUB_OFFLINE"] = "1"  # It is read on import.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *_PRELOADED.split()])
    trial = context.Process(target=_use_device, args=(device, local_rank))
    trial.start()
    trial.join()
    return multiprocessing.get_context("spawn") if trial.exitcode else context


def _use_device(device: str, index: int) -> None:
    try:
        torch.zeros(1, device=torch.device(device, index))
    except RuntimeError:
        os._exit(1)


def _enter(prepare: Call | None, job: Call, variables: dict[str, str], log: Path, limit_s: float) -> None:
    os.environ.update(variables)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    faulthandler.enable(descriptor)
    faulthandler.dump_traceback_later(limit_s, file=descriptor)
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(1)  # The models are tiny.
    if prepare:
        prepare()
    job()

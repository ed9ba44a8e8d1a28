"""Which ranks there are, and which of them talk to each other.

The ranks form a grid with four axes: data, pipeline, context and tensor parallelism (dp, pp, cp, tp). Neighbouring
ranks differ in tp, so the axis that communicates most stays inside a node. Expert parallelism is not a fifth axis: it
divides dp into groups of consecutive ranks. A single process is a grid of size one, and starts no process group.
"""

import ctypes
import os
import re
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from libs.errors import UserError

T = TypeVar("T")

# Ranks wait on the host while one of them prepares a data set. A dead rank ends the wait at once anyway.
_HOST_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one along one axis only."""

    ranks: tuple[int, ...]
    """Their global ranks, in order along the axis."""
    rank: int
    """This process's place among them."""
    group: dist.ProcessGroup | None
    """None when the axis has one rank."""

    @property
    def size(self) -> int:
        return len(self.ranks)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """`values` added up over these ranks, as a new tensor without a gradient. All of them must call it."""
        total = values.detach().clone(memory_format=torch.contiguous_format)
        if self.group is not None:
            total = total.cuda() if dist.get_backend(self.group) == "nccl" else total
            dist.all_reduce(total, group=self.group)
        return total.to(values.device)


class Mesh:
    """This process's device and its place in the grid. Every rank must build it, with the same sizes.

    With `fsdp`, FSDP2 shards over that many neighbours among the dp × cp ranks, and replicates over the rest.
    """

    def __init__(
        self, device: torch.device, *, tp: int = 1, pp: int = 1, cp: int = 1, ep: int = 1, fsdp: int | None = None
    ) -> None:
        self.device = device
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        dp = self.world_size // (tp * pp * cp)
        if self.world_size % (tp * pp * cp):
            raise UserError(
                f"tp_size {tp} × pp_size {pp} × cp_size {cp} does not divide the {self.world_size} process(es). "
                f"Start a multiple of {tp * pp * cp}, with torchrun --nproc_per_node."
            )
        if dp % ep:
            fitting = ", ".join(str(size) for size in range(1, dp + 1) if dp % size == 0)
            raise UserError(
                f"--ep_size {ep} does not divide the {dp} process(es). Use one of {fitting}, "
                f"or start a multiple of {ep} with torchrun --nproc_per_node."
            )

        grid = torch.arange(self.world_size).view(dp, pp, cp, tp)
        by_stage = grid.transpose(0, 1).reshape(pp, dp * cp, tp)
        self._by_stage, self._fsdp = by_stage, fsdp if fsdp != dp * cp else None
        # A stage's experts are held whole by every rank that has the same place in its ep group.
        self._by_expert = grid.view(dp // ep, ep, pp, cp, tp).permute(2, 0, 3, 4, 1).reshape(pp, -1, ep)
        self._groups: dict[tuple[tuple[int, ...], ...], dist.ProcessGroup] = {}
        self.dp, self.pp, self.cp, self.tp = (self._axis(grid, dim) for dim in range(4))
        self.dp_cp = self._axis(by_stage, 1)
        """Ranks that hold the same weights and see different tokens: gradients are summed over them."""
        self.ep = self._axis(self._by_expert, 2)
        self.ep_replicas = self._axis(self._by_expert, 1)
        """Ranks that hold the same experts."""
        self.host_group = self.new_host_group()
        """All ranks, over gloo: for agreeing on things without waiting for a GPU."""

    @classmethod
    def from_env(
        cls, device: str = "auto", *, tp: int = 1, pp: int = 1, cp: int = 1, ep: int = 1, fsdp: int | None = None
    ) -> "Mesh":
        """Connect to the other ranks that torchrun started, over NCCL on GPUs and over gloo on CPUs."""
        chosen = choose_device(device)
        if launched_world_size() > 1 and not dist.is_initialized():
            store, rank, world_size = next(dist.rendezvous("env://"))
            # torchrun keeps its store over restarts, and the dead workers' addresses are still in it.
            store = dist.PrefixStore(f"attempt-{_agree_on_attempt(store, rank, world_size)}", store)
            _allow_more_open_files()
            # NCCL alone: every group inherits this choice, and with gloo each would open a socket to all its ranks.
            backend = "nccl" if chosen.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
        return cls(chosen, tp=tp, pp=pp, cp=cp, ep=ep, fsdp=fsdp)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def device_mesh(self, *names: str) -> DeviceMesh:
        """The grid as DTensor and FSDP2 take it. `names` are some of "pp", "dp_cp", "tp", in that order."""
        parts = {"dp_cp": ("replicate", "shard")} if self._fsdp else {}
        return self._root[tuple(part for name in names for part in parts.get(name, (name,)))]

    def expert_device_mesh(self, *names: str) -> DeviceMesh:
        """The same ranks, as experts are spread over them. `names` are some of "pp", "ep_replicas", "ep"."""
        return self._expert_root[names]

    def hybrid_device_mesh(self, ranks_per_copy: int | None = None) -> DeviceMesh:
        """All ranks as a [replicas, shards] mesh for hybrid sharding. By default each node holds one replica."""
        self._require_group()
        ranks_per_copy = ranks_per_copy or int(os.environ.get("LOCAL_WORLD_SIZE", self.world_size))
        grid = torch.arange(self.world_size).view(-1, ranks_per_copy)
        return DeviceMesh(self.device.type, grid, mesh_dim_names=("replicate", "shard"))

    def new_host_group(self) -> dist.ProcessGroup | None:
        """A gloo group of all ranks. A thread that communicates needs one of its own."""
        return dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT) if self.world_size > 1 else None

    def broadcast(self, value: T) -> T:
        """Rank 0's `value`."""
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0, group=self.host_group)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def barrier(self) -> None:
        if self.world_size > 1:
            dist.barrier(group=self.host_group)

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Rank 0 runs the block before the others do, so that they find its caches filled."""
        if not self.is_main:
            self.barrier()
        yield
        if self.is_main:
            self.barrier()
        self.barrier()  # Other machines may have caches of their own to fill, and NCCL would not wait that long.

    @cached_property
    def _root(self) -> DeviceMesh:
        self._require_group()
        if self._fsdp:
            grid = self._by_stage.unflatten(1, (-1, self._fsdp))
            return DeviceMesh(self.device.type, grid, mesh_dim_names=("pp", "replicate", "shard", "tp"))
        return DeviceMesh(self.device.type, self._by_stage, mesh_dim_names=("pp", "dp_cp", "tp"))

    @cached_property
    def _expert_root(self) -> DeviceMesh:
        return DeviceMesh(self.device.type, self._by_expert, mesh_dim_names=("pp", "ep_replicas", "ep"))

    def _require_group(self) -> None:
        if not dist.is_initialized():  # One process can use FSDP2 too, for its offloading.
            backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"  # torch saves through gloo.
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    def _axis(self, grid: torch.Tensor, dim: int) -> Axis:
        lines = tuple(map(tuple, grid.movedim(dim, -1).reshape(-1, grid.shape[dim]).tolist()))
        ranks = next(line for line in lines if self.rank in line)
        if len(ranks) > 1 and lines not in self._groups:
            self._groups[lines] = dist.new_subgroups_by_enumeration([list(line) for line in lines])[0]
        return Axis(ranks, ranks.index(self.rank), self._groups.get(lines))


def launched_world_size() -> int:
    """How many processes the launcher started, known before they have met."""
    return int(os.environ.get("WORLD_SIZE", 1))


def choose_device(name: str = "auto") -> torch.device:
    """The device that `--device` means for this process, made ready to compute."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise UserError(f'--device "{name}" is not one of auto, cpu, cuda, cuda:N, mps.')
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        keep_freed_memory()
        return torch.device("cpu")
    if name != "cuda" and launched_world_size() > 1:
        raise UserError(f"--device {name} would put every rank on one device. Use --device cuda or cpu.")
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise UserError("--device mps: this machine has no Apple GPU that torch can use. Use --device cpu.")
        return torch.device("mps")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"--device {name} needs GPU {index}, and torch sees {torch.cuda.device_count()} on this machine. "
            "Start one process for each GPU, or use --device cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _agree_on_attempt(store: Any, rank: int, world_size: int) -> int:
    """A number that these ranks share, and that no earlier start of the job has had.

    TORCHELASTIC_RESTART_COUNT will not do: a node counts only the restarts in which one of its own workers failed.
    Any value in the store may be an old one, so each rank takes a new ticket, and rank 0 answers every ticket.
    """
    if rank:
        attempt = int(store.get(f"attempt-of-ticket-{store.add('tickets', 1)}"))
        store.add(f"joined-{attempt}", 1)
        return attempt
    attempt, answered = store.add("attempts", 1), 0
    deadline = time.monotonic() + store.timeout.total_seconds()
    while (joined := 1 + store.add(f"joined-{attempt}", 0)) < world_size:
        if time.monotonic() > deadline:
            raise UserError(f"Only {joined} of the {world_size} ranks have started. See the logs of the other nodes.")
        while answered < store.add("tickets", 0):
            answered += 1
            store.set(f"attempt-of-ticket-{answered}", str(attempt))
        time.sleep(0.002)
    return attempt


def _allow_more_open_files() -> None:
    """A gloo group opens a socket to each of its ranks, and the usual soft limit is only 1,024 open files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # The system may refuse its own hard limit, if that is "unlimited".
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def keep_freed_memory(largest_mib: int = 256) -> None:
    """Have glibc reuse large blocks: faulting fresh pages in for each temporary costs a fifth of a step."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is not None and hasattr(libc, "mallopt"):
        trim_threshold, mmap_threshold, mib = -1, -3, 2**20
        libc.mallopt(trim_threshold, 2047 * mib)
        if not libc.mallopt(mmap_threshold, largest_mib * mib):
            libc.mallopt(mmap_threshold, 32 * mib)  # The most that glibc before 2.35 accepts.

"""How much of this machine's memory, and how many of its cores, a rank may use."""

import ctypes
import os
import re
from pathlib import Path

import torch

_OWN_GROUPS, _ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def host_memory_bytes() -> int:
    """The machine's memory, or less if a container or a batch system has set a limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    groups = _OWN_GROUPS.read_text() if _OWN_GROUPS.exists() else ""
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):  # cgroups v2 and v1
        own = re.search(rf"^\d+:{controller}:/(.*)", groups, re.MULTILINE)
        folder = _ALL_GROUPS / controller / (own[1] if own else "")
        for file in (parent / name for parent in (folder, *folder.parents)):
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits)


def release_threads() -> None:
    """End the calling thread's OpenMP workers, before another thread computes. They restart when they are needed.

    Each thread has workers of its own. While there are more than cores, GNU OpenMP puts them to sleep after every
    operation, and waking them halves the speed of small operations.
    """
    if hasattr(process := ctypes.CDLL(None), "omp_pause_resource_all"):
        process.omp_pause_resource_all(1)


def use_share_of_cores() -> None:
    """If torchrun has limited this rank to one thread, give it an equal share of the machine's cores instead."""
    import psutil

    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return
    try:
        # torchrun sets the variable after it starts. So if it started with it, the value is the user's own choice.
        if "OMP_NUM_THREADS" in psutil.Process(os.getppid()).environ():
            return
    except psutil.Error:
        return
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):  # Under Slurm, a job may have fewer cores than its machine.
        cores = min(cores, len(os.sched_getaffinity(0)))
    torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))

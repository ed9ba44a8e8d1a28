"""CPU threads for an optimizer that steps in host memory."""

import os

import torch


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

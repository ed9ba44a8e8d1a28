"""The layouts of `ladle doctor --distributed` over NCCL, on however many GPUs there are.

NCCL refuses two ranks on one GPU. It is reported to accept them if each claims to be on another host, and they then
talk through the loopback interface. If it does not, NCCL runs with one rank, and the several ranks use gloo on CUDA
tensors. Each result names the transport that it ran over. A toy run puts gloo in NCCL's place, and also tries
the fallback.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness import Bench
from ladle.distributed.comparison import Comparison
from ladle.distributed.layouts import LAYOUTS
from ladle.distributed.ranks import Ranks

_JOB_LIMIT_S = 180
# Only these start a process group when there is one rank.
_ON_ONE_RANK = ("offload", "zero1", "zero2", "zero3")
# gloo cannot send or receive CUDA tensors.
_NEED_SENDS = ("pipeline", "interleaved", "context", "tensor_pipeline")


def share_one_gpu() -> None:
    """This changes only the environment of the rank's own process."""
    os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=f"ladle-rank-{os.environ['RANK']}", NCCL_MULTI_RANK_GPU_ENABLE="1")
    os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1", NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_DEBUG="WARN")


def share_one_gpu_over_gloo() -> None:
    os.environ["LOCAL_RANK"] = "0"
    start = dist.init_process_group
    # Given plain "gloo", DeviceMesh would start an NCCL group of its own.
    backend = "cpu:gloo,cuda:gloo" if torch.cuda.is_available() else "gloo"
    dist.init_process_group = lambda _, **options: start(backend, **options)  # type: ignore[assignment, misc]


def compare_layouts(size: int, names: Sequence[str], bench: Bench) -> None:
    if not bench.toy and torch.cuda.device_count() >= size:
        attempts = [_check(bench, "NCCL", size, None, names)]
    else:
        attempts = [_check(bench, "NCCL, on one GPU", size, share_one_gpu, names)]
        if attempts[0] is None or bench.toy:
            alone = [name for name in names if name in _ON_ONE_RANK]
            over_gloo = [name for name in names if name not in _NEED_SENDS][: 1 if bench.toy else None]
            attempts = [passed for passed in attempts if passed is not None]
            attempts += [_check(bench, "NCCL", 1, None, alone)] if alone else []
            attempts += [_check(bench, "gloo, on one GPU", size, share_one_gpu_over_gloo, over_gloo)]
    sys.exit(not all(attempts))


def _check(
    bench: Bench, transport: str, size: int, prepare: Callable[[], None] | None, names: Sequence[str]
) -> bool | None:
    """Whether every layout agrees with one process. None if the ranks cannot connect."""
    layouts, passed = {layout.name: layout for layout in LAYOUTS}, True
    where = f"on {size} rank(s) over {f'gloo on the CPU, in place of {transport}' if bench.toy else transport}"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        comparison = Comparison(Ranks(bench.device.type, size, _JOB_LIMIT_S, prepare), folder)
        problem, note = comparison.connect()
        bench.save({"name": f"connecting {where}: {problem or note}", "details": _logs(problem)})
        if problem:
            return None
        for layout in map(layouts.__getitem__, names):
            if obstacle := layout.obstacle(size):
                bench.save({"name": f"{layout.name} {where}: skipped, {obstacle}"})
                continue
            problem, differences = comparison.check(layout)
            name = f"{layout.name} {where}: {problem or 'ok'}"
            bench.save({"name": name, **differences, "details": _logs(problem)})
            passed &= not problem
    return passed


def _logs(problem: str) -> dict[str, str]:
    """The end of each log in the folder that `problem` names, since that folder is about to be deleted."""
    folder = problem.partition(". See ")[2]
    return {log.name: log.read_text(errors="replace")[-3000:] for log in Path(folder).glob("*.log")} if folder else {}


GPU_PARTS = {
    "nccl": partial(compare_layouts, 2, ("ddp", "full_shard", "tensor", "pipeline", "context", "expert", "zero3")),
    "nccl_4": partial(compare_layouts, 4, ("ddp", "hybrid_shard", "tensor_fsdp", "tensor_pipeline", "expert")),
    "nccl_rest": partial(
        compare_layouts, 2, ("shard_grad_op", "no_shard", "offload", "lora", "interleaved", "zero1", "zero2")
    ),
}

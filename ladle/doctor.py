"""`ladle doctor`: test this machine's devices, collectives and kernels by running them. verify.py checks stored files.

The output is meant for pasting into a bug report, so it adds no host name, user name or path. Each line is printed as
soon as it is known: if a GPU driver crashes the process, the last line shows which check did it.
"""

import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from libs.data.forest import Branch, Forest
from libs.errors import printable
from libs.kernels import Kernels
from libs.kernels.attention.forest import ForestAttention
from libs.kernels.cross_entropy import log_probs
from libs.kernels.cross_entropy import op as cross_entropy
from libs.kernels.decode_attention import op as decode_attention
from libs.kernels.divergence import op as divergence
from libs.kernels.expert_mlp import linear as expert_linear
from libs.kernels.expert_mlp import op as expert_mlp
from libs.kernels.likeliest import op as likeliest
from libs.kernels.op import Op, Random, self_check
from libs.kernels.rms_norm import op as rms_norm
from libs.kernels.rope import op as rope
from libs.kernels.swiglu import op as swiglu
from libs.parallel import choose_device
from libs.training import choose_dtype

_REQUIRED = ("ladle", "torch", "triton", "transformers", "tokenizers", "peft", "numpy")
_OPTIONAL = {
    "deepspeed": "--deepspeed_config",
    "bitsandbytes": "--quantize",
    "torchao": "--optimizer adamw_8bit and --fp8",
    "pyarrow": "Parquet files",
    "datasets": "data sets on the Hub",
    "wandb": "--wandb_project",
    "tensorboard": "--tensorboard",
}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_TIMING_SECONDS = 0.1

Check = tuple[str, Callable[[], str]]
"""A check's name, and a function that returns what it found. The function raises an exception if the check fails."""


def examine(device_name: str = "auto") -> bool:
    """Print the findings, and return whether every check passed."""
    device = choose_device(device_name)
    sections = {
        "Machine": _machine(device),
        "Versions": _versions(),
        "Collectives": _collectives(device),
        f"Matrix products on {device}": _dtypes(device),
        f"Kernels on {device}, forward and backward against the reference": _kernels(device),
    }
    failures = 0
    for title, checks in sections.items():
        print(title)
        for name, check in checks:
            print(f"  {name:<30} ", end="", flush=True)
            try:
                print(check())
            except Exception as error:  # A compiler or a driver can fail in any way.
                failures += 1
                print(f"FAILED: {type(error).__name__}: {printable(' '.join(str(error).split()))[:400]}")
        print()
    print(f"{failures} check(s) failed." if failures else "Every check passed.")
    return not failures


def _machine(device: torch.device) -> Iterator[Check]:
    yield "system", platform.platform
    yield "processor", lambda: f"{_processor()}, {torch.backends.cpu.get_cpu_capability()}"
    yield "threads", lambda: f"{torch.get_num_threads()} for torch, of {os.cpu_count()} logical cores"
    yield "memory", lambda: f"{psutil.virtual_memory().total / 2**30:.1f} GiB"
    for index in range(torch.cuda.device_count()):
        yield f"cuda:{index}", partial(_gpu, index)
    if not torch.cuda.is_available():
        yield "CUDA", lambda: "no GPU or driver found" if torch.version.cuda else "not in this build of torch"
    if torch.backends.mps.is_available():
        yield "mps", lambda: "available, with --device mps"
    yield "training runs on", lambda: str(device)


def _processor() -> str:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.processor() or platform.machine()


def _gpu(index: int) -> str:
    card = torch.cuda.get_device_properties(index)
    return f"{card.name}, sm{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"


def _versions() -> Iterator[Check]:
    yield "python", platform.python_version
    for package in (*_REQUIRED, *_OPTIONAL):
        yield package, partial(_version, package)


def _version(package: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    use = _OPTIONAL.get(package)
    return f"not installed. For {use}: pip install {package}" if use else "not installed"


def _collectives(device: torch.device) -> Iterator[Check]:
    yield "gloo", partial(_all_reduce, "gloo", torch.device("cpu"))
    if device.type == "cuda":
        yield "nccl", partial(_all_reduce, "nccl", device)
    yield "gradients travel by", lambda: {"cuda": "nccl", "cpu": "gloo"}.get(device.type, "nothing: one process only")


def _all_reduce(backend: str, device: torch.device) -> str:
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=30))
    try:
        dist.all_reduce(one := torch.ones(1, device=device))
        one.item()
    finally:
        dist.destroy_process_group()
    version = f"{'.'.join(map(str, torch.cuda.nccl.version()))}, " if backend == "nccl" else ""
    return f"{version}an all-reduce on one rank ran"


def _dtypes(device: torch.device) -> Iterator[Check]:
    for dtype in _DTYPES:
        yield _name(dtype), partial(_matmul_speed, dtype, device)
    yield "--dtype auto", lambda: _name(choose_dtype("auto", device))


def _matmul_speed(dtype: torch.dtype, device: torch.device) -> str:
    size = {"cpu": 512, "cuda": 4096}.get(device.type, 2048)
    matrix = torch.randn(size, size, device=device).to(dtype)

    def seconds() -> float:
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()  # Reading a value waits for the device.
        return time.perf_counter() - start

    times = [seconds()]  # The first call includes one-off setup time.
    while sum(times[1:]) < _TIMING_SECONDS:
        times.append(seconds())
    return f"{2 * size**3 / min(times) / 1e9:,.0f} GFLOP/s"


def _kernels(device: torch.device) -> Iterator[Check]:
    dtype, fp32 = choose_dtype("auto", device), torch.float32
    cases: dict[str, tuple[Op, tuple[torch.dtype | int, ...]]] = {
        "linear_cross_entropy": (cross_entropy.OP, (dtype, fp32, 1000)),
        "linear_log_probs": (log_probs.OP, (dtype, fp32, 1000)),
        "linear_divergence": (divergence.OP, (dtype, fp32, 1000, 1000, 1000, False, False, False, True)),
        "rms_norm": (rms_norm.OP, (dtype, fp32, 256, False)),
        "add_rms_norm": (rms_norm.OP, (dtype, fp32, 256, True)),
        "rope": (rope.OP, (dtype, 4, 2, 64, False)),
        "swiglu": (swiglu.OP, (dtype, 256)),
        "expert_mlp": (expert_mlp.OP, (dtype, fp32, 64, 64, 2)),
        "expert_linear": (expert_linear.OP, (dtype, 64, 64, 2, True, False)),
        "decode_attention": (decode_attention.OP, (dtype, 4, 2, 64, 64, False, False, False, False)),
        "likeliest": (likeliest.OP, ()),
    }

    def check(op: Op, path: Callable[..., object], shape_class: tuple[torch.dtype | int, ...]) -> str:
        self_check(path, op.reference, op.example, shape_class, device, op.has_backward)
        interpreted = path is op.triton and device.type == "cpu"
        return f"agrees in {_name(dtype if shape_class else fp32)}{', in the interpreter' if interpreted else ''}"

    with_triton = device.type != "mps" and find_spec("triton") is not None
    for name, (op, shape_class) in cases.items():
        yield f"{name}, PyTorch", partial(check, op, op.pytorch, shape_class)
        if with_triton:
            yield f"{name}, Triton", partial(check, op, op.triton, shape_class)
    yield "attention, packed", partial(_attention, dtype, device, share_prefixes=False)
    yield "attention, shared prefixes", partial(_attention, dtype, device, share_prefixes=True)
    yield "--kernels auto", lambda: Kernels("auto", device).describe()


def _attention(dtype: torch.dtype, device: torch.device, share_prefixes: bool) -> str:
    """On a GPU, plainly packed sequences use flash attention, and sequences that share a prefix use FlexAttention."""
    branches = [Branch(np.repeat([0, token], 100), np.ones(200, bool)) for token in (1, 2)]
    forest = Forest.of(branches, share_prefixes=share_prefixes).to(device)
    index = torch.arange(len(forest), device=device)
    visible = (index <= index[:, None]) & (index[:, None] < forest.subtree_end)  # [queries, keys]

    def reference(*qkv: Tensor) -> Tensor:
        q, k, v = (x.transpose(0, 1) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible).transpose(0, 1)

    def example(random: Random) -> tuple[Tensor, ...]:
        return tuple(random(len(forest), 2, 64, dtype=dtype) for _ in "qkv")

    self_check(ForestAttention(forest.segments, device), reference, example, (), device)
    return f"agrees in {_name(dtype)}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

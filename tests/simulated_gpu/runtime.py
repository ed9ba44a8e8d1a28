"""Stand-ins for what would call the driver: `torch.cuda`, Triton's launcher and the choice of an attention kernel."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.jit import JITFunction

from libs.kernels import selection
from libs.kernels.attention import flex
from libs.models import causal_lm
from libs.models.nf4.imports import import_bitsandbytes
from tests.simulated_gpu import costs, tensors
from tests.simulated_gpu.trace import Launch, open_traces, place

PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 * 2**30,
    shared_memory_per_block_optin=227 * 1024,
)
"""What `torch.cuda.get_device_properties` gives. Patch its attributes to simulate another card."""


def install() -> None:
    import_bitsandbytes()  # It would look for its CUDA library, if it saw a GPU.
    torch.set_num_threads(1)
    for name, answer in _ANSWERS.items():
        setattr(torch.cuda, name, _returning(answer))
    patches: list[tuple[Any, dict[str, Any]]] = [
        (torch.cuda, {"Stream": _Idle, "Event": _Idle, "device": _Idle, "CUDAGraph": _Graph}),
        (torch.cuda, {"synchronize": lambda device=None: tensors.wait()}),
        (torch.cuda, {"is_current_stream_capturing": lambda: bool(tensors.capturing)}),
        (torch.cuda, {"get_device_capability": lambda device=None: (PROPERTIES.major, PROPERTIES.minor)}),
        (torch.accelerator, {"current_accelerator": _returning(torch.device("cuda"))}),
        (torch.accelerator, {"current_device_index": _returning(0), "current_stream": _returning(_Idle())}),
        (torch.utils, {"swap_tensors": _swap_tensors}),
        (Tensor, {"pin_memory": lambda tensor: tensor}),
        (fake_tensor, {"init_gpu_context": _returning(None)}),
        (fake_tensor.FakeTensor, {"tolist": lambda tensor: tensor.cpu().tolist()}),
        (threading.Thread, {"run": _simulated(threading.Thread.run)}),
        (JITFunction, {"run": _launch_triton}),
        (F, {"scaled_dot_product_attention": _sdpa}),
        (flex, {"_compiled": _returning(_Flex.apply)}),
        (selection, {"self_check": _returning(None)}),  # It needs values.
        (causal_lm, {"probe": _unobserved(causal_lm.probe)}),
    ]
    for owner, attributes in patches:
        for name, value in attributes.items():
            setattr(owner, name, value)


class _Idle(nullcontext):
    """A stream, an event or a choice of device. Of its methods, only `synchronize` does anything."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __getattr__(self, name: str) -> Callable[..., None]:
        return tensors.wait if name == "synchronize" else _returning(None)


_ANSWERS = {
    **dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "manual_seed", "manual_seed_all", "set_rng_state"]),
    **dict.fromkeys(["set_sync_debug_mode", "reset_peak_memory_stats"]),
    **dict.fromkeys(["current_device", "get_sync_debug_mode"], 0),
    **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"], 0),
    **dict.fromkeys(["is_available", "is_bf16_supported"], True),
    **dict.fromkeys(["current_stream", "stream"], _Idle()),
    "device_count": 1,
    "get_device_properties": PROPERTIES,
    "get_device_name": PROPERTIES.name,
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    "graph_pool_handle": (0, 1),
    "mem_get_info": (60 * 2**30, PROPERTIES.total_memory),
}


class _Graph:
    """As on a GPU, work is not done while it is captured, and waiting for the GPU is then an error."""

    def capture_begin(self, pool: Any = None, **options: Any) -> None:
        self._pool = pool or (id(self), 0)
        tensors.capturing.append([])

    def capture_end(self) -> None:
        self._work = tensors.capturing.pop()
        for trace in open_traces:
            trace.captures += 1

    def replay(self) -> None:
        for work in self._work:
            work()
        for trace in open_traces:
            trace.replays += 1

    def pool(self) -> Any:
        return self._pool


def _returning(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def _simulated(run: Callable[[Any], None]) -> Callable[[Any], None]:
    def run_simulated(thread: threading.Thread) -> None:
        with tensors.simulating():
            run(thread)

    return run_simulated


def _unobserved(function: Callable[..., Any]) -> Callable[..., Any]:
    """For work that is all on the CPU, which is several times faster outside the simulation."""

    def run(*args: Any) -> Any:
        with _disable_current_modes():
            return function(*args)

    return run


def _swap_tensors(a: Any, b: Any) -> None:
    """torch's own refuses a tensor that is weakly referenced, as every fake tensor is."""
    a.__class__, b.__class__ = b.__class__, a.__class__
    a.__dict__, b.__dict__ = b.__dict__, a.__dict__
    torch._C._swap_tensor_impl(a, b)


def _launch_triton(kernel: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> None:
    given = [x for x in (*args, *options.values()) if isinstance(x, Tensor)]
    if not all(x.is_cuda for x in given):
        raise ValueError(f"{place()} gives the Triton kernel {kernel.fn.__name__} a tensor that is not on the GPU.")
    name = kernel.fn.__module__.removesuffix(".kernel").rpartition(".")[2]
    tensors.launch(Launch(f"triton {name}.{kernel.fn.__name__}", costs.size(given)))


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A CPU build of torch would always choose the kernel that keeps every score."""
    if not q.is_cuda:
        return torch._C._nn.scaled_dot_product_attention(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if torch.is_autocast_enabled("cuda"):
        q, k, v = (x.to(torch.get_autocast_dtype("cuda")) for x in (q, k, v))
    if not all(x.is_cuda for x in (k, v, attn_mask) if x is not None):
        raise RuntimeError(f"{place()} gives attention a tensor that is not on the GPU.")
    aten = torch.ops.aten
    if attn_mask is None and (is_causal or enable_gqa) and q.itemsize == 2:
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, q.new_full((), -torch.inf))
    return aten._scaled_dot_product_efficient_attention(q, k, v, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


class _Flex(torch.autograd.Function):
    """What torch.compile makes of `flex.attend`: one kernel for forward, and two for backward."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, subtree_end: Tensor, *rest: Any) -> Any:
        out = q.new_empty(*q.shape[:2], v.shape[2])
        ctx.save_for_backward(q, k, v, out)
        ctx.work = int((tensors.values(subtree_end) - torch.arange(len(q))).sum()), q.shape[1] * q.shape[2]
        ctx.rest = [torch.empty_like(x) if isinstance(x, Tensor) and x.requires_grad else None for x in rest]
        tensors.launch(
            Launch("flex_attention", costs.size([q, k, v, out]), costs.attention_flops(*ctx.work, backward=False))
        )
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        q, k, v, out = ctx.saved_tensors
        name, flops = "flex_attention_backward", costs.attention_flops(*ctx.work, backward=True)
        tensors.launch(Launch(name, costs.size([out, dout])))
        tensors.launch(Launch(name, costs.size([q, k, v] * 2 + [dout]), flops))
        return *map(torch.empty_like, (q, k, v)), None, None, *ctx.rest

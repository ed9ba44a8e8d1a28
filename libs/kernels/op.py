"""`Op`, which describes a fused operation, and the self-check that its Triton kernel must pass before it is used."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# random(*shape, dtype=) returns seeded normal values on the device under test, with requires_grad set.
Random = Callable[..., Tensor]

# The error allowed, relative to the reference's norm. It is a few rounding errors of the call's least precise dtype.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Op:
    """One operation: three implementations with the same signature, and example arguments to compare them on."""

    name: str
    reference: Callable[..., Any]
    """The plain formula. The self-check calls it with the differentiable arguments converted to fp64."""
    pytorch: Callable[..., Any]
    """The tuned PyTorch version, for a CPU and for when Triton is not used."""
    triton: Callable[..., Any]
    """The Triton version. It imports Triton only when it is called, because most runs on a CPU never need it."""
    example: Callable[..., tuple[Any, ...]]
    """`example(random, *shape_class)` returns small arguments for the self-check. The shape class is the dtypes and
    sizes that a kernel is compiled for, so the check runs the same compiled kernel as the real call."""
    inductor_is_faster: bool = False
    """If true, `--kernels auto` uses the plain formula under torch.compile, which fuses it with its neighbours."""
    has_backward: bool = True
    """If false, the operation is only for inference, and the self-check compares only its outputs."""


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def custom_op(name: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function as the operator `ladle::name`, which torch.compile calls without tracing it.

    `fake` takes the same arguments and returns empty tensors of the right shapes. Eager code calls the function
    directly: torch's dispatcher takes longer than a small kernel, and its first use imports torch._dynamo, which takes
    seconds.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        torch.library.custom_op(f"ladle::{name}", function, mutates_args=()).register_fake(fake)
        registered = getattr(torch.ops.ladle, name).default

        def call(*args: Any) -> Any:
            return registered(*args) if torch.compiler.is_compiling() else function(*args)

        return call

    return register


def self_check(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    example: Callable[..., tuple[Any, ...]],
    shape_class: Sequence[Any],
    device: torch.device,
    has_backward: bool = True,
) -> None:
    """Raises `ArithmeticError` unless the candidate's outputs and gradients agree with the reference's."""

    def compare() -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # a new thread starts on the first GPU
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()

        args = example(random, *shape_class)
        exact = [arg.detach().double().requires_grad_() if _takes_gradient(arg) else arg for arg in args]
        tolerance = max(_TOLERANCE[arg.dtype] for arg in args if _takes_gradient(arg))
        if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            tolerance = max(tolerance, _TOLERANCE[torch.float16])  # tf32 is as precise as float16
        results, expected = _results(candidate, args, has_backward), _results(reference, exact, has_backward)
        for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            error = float((result.double() - wanted).norm() / wanted.norm().clamp(min=1e-30))
            if not error <= tolerance:
                raise ArithmeticError(f"result {index} is off by {error:.1e}; the limit is {tolerance:.0e}")

    # The check runs at a kernel's first use, in the middle of a forward pass. A new thread is not affected by the
    # caller's thread-local modes: no_grad, autocast, activation checkpointing's hooks and torch.compile's tracing.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(compare).result()


def _takes_gradient(arg: Any) -> bool:
    return isinstance(arg, Tensor) and arg.requires_grad


def _results(function: Callable[..., Any], args: Sequence[Any], has_backward: bool) -> list[Tensor]:
    """The outputs, then the gradient of each differentiable argument."""
    with torch.set_grad_enabled(has_backward):
        returned = function(*args)
    outputs = [returned] if isinstance(returned, Tensor) else list(returned)
    if not has_backward:
        return outputs
    generator = torch.Generator().manual_seed(1)
    incoming = [torch.randn(out.shape, generator=generator).to(out) for out in outputs]
    gradients = torch.autograd.grad(outputs, [arg for arg in args if _takes_gradient(arg)], incoming)
    return [tensor.detach() for tensor in (*outputs, *gradients)]

"""Which implementation of each operation runs."""

import importlib.util
import logging
import operator
import os
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from libs.errors import UserError
from libs.kernels import gelu
from libs.kernels.cross_entropy import log_probs
from libs.kernels.cross_entropy import op as cross_entropy
from libs.kernels.divergence import op as divergence
from libs.kernels.expert_mlp import op as expert_mlp
from libs.kernels.joined import as_joined
from libs.kernels.op import Op, self_check
from libs.kernels.rms_norm import op as rms_norm
from libs.kernels.rope import op as rope
from libs.kernels.swiglu import op as swiglu

logger = logging.getLogger(__name__)
# Ranks other than 0 usually log only errors. But a kernel can fail on one rank alone, which then slows all of them.
logger.setLevel(logging.WARNING)


class Kernels:
    """The fused operations for one device. A model holds one and calls its methods.

    `auto` uses Triton on a GPU and PyTorch elsewhere. `triton` raises an error rather than fall back to PyTorch,
    and on a CPU uses Triton's interpreter. Outputs have the activations' type, whatever the weights' type is.
    """

    def __init__(self, choice: str = "auto", device: torch.device | str = "cpu") -> None:
        if choice not in ("auto", "triton", "torch"):
            raise UserError(f"--kernels {choice} is not one of auto, triton, torch.")
        self.choice = choice
        self.device = torch.device(device)
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        installed = importlib.util.find_spec("triton") is not None
        if choice == "triton" and not installed:
            raise UserError("--kernels triton needs Triton, which is for Linux only. Use --kernels torch.")
        if choice == "triton" and self.device.type not in ("cuda", "cpu"):
            raise UserError(f"--kernels triton does not run on {self.device.type}. Use --kernels torch.")
        self.uses_triton = choice == "triton" or (choice == "auto" and installed and self.device.type == "cuda")
        self._verdicts: dict[tuple[Any, ...], bool] = {}

    def describe(self) -> str:
        if not self.uses_triton:
            return f"PyTorch on {self.device.type}"
        if self.device.type == "cpu":
            return "Triton's interpreter on cpu (slow: for checking, not for speed)"
        return "Triton on cuda, each kernel checked against its reference on first use"

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """x: [..., width]; weight: [width]."""
        return self.pick(rms_norm.OP, x.dtype, weight.dtype, x.shape[-1], False)(x, None, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Returns the norm of x + residual, and that sum."""
        if x.dtype != residual.dtype or x.shape != residual.shape:
            total = x + residual  # promotes and broadcasts, which the fused kernel does not
            return self.rms_norm(total, weight, eps), total
        return self.pick(rms_norm.OP, x.dtype, weight.dtype, x.shape[-1], True)(x, residual, weight, eps)

    def rope(
        self,
        q: Tensor,
        k: Tensor,
        position_ids: Tensor,
        inv_freq: Tensor,
        *,
        scale: float = 1.0,
        interleaved: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Rotates q: [..., heads, head_dim] and k: [..., kv_heads, head_dim], and multiplies them by `scale`.

        position_ids broadcasts to [...]. inv_freq: [head_dim / 2], in fp32.
        """
        if q.shape[:-2] != k.shape[:-2] or not q.shape[-1] == k.shape[-1] == 2 * inv_freq.shape[0]:
            raise ValueError(f"rope got q {q.shape}, k {k.shape} and inv_freq {inv_freq.shape}")
        run = self.pick(rope.OP, q.dtype, q.shape[-2], k.shape[-2], q.shape[-1], interleaved)
        return run(q, k, position_ids, inv_freq, scale, interleaved)

    def rope_qkv(
        self, q: Tensor, k: Tensor, v: Tensor, position_ids: Tensor, inv_freq: Tensor, scale: float, interleaved: bool
    ) -> tuple[Tensor, ...]:
        """`rope`, which also returns v. If the three are joined, v is copied out, and their gradients are joined."""
        if not (k.shape == v.shape and q.shape[-1] == 2 * len(inv_freq) and self._are_joined(-2, q, k, v)):
            return *self.rope(q, k, position_ids, inv_freq, scale=scale, interleaved=interleaved), v
        run = self.pick(rope.OP, q.dtype, q.shape[-2], k.shape[-2], q.shape[-1], interleaved, True)
        return run(q, k, position_ids, inv_freq, scale, interleaved, v)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        """silu(gate) * up, for two tensors of one shape."""
        if gate.shape != up.shape:
            raise ValueError(f"swiglu got gate {gate.shape} and up {up.shape}")
        return self.pick(swiglu.OP, gate.dtype, gate.shape[-1], self._are_joined(-1, gate, up))(gate, up)

    def gelu_linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """linear(gelu(x), weight, bias), with GPT-2's tanh GELU. It has no Triton kernel."""
        return gelu.gelu_linear(x, weight, bias)

    def linear_cross_entropy(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        *,
        target_weights: Tensor | None = None,
        logit_scale: float = 1.0,
        logit_cap: float | None = None,
        vocab_start: int = 0,
        vocab_size: int | None = None,
        group: ProcessGroup | None = None,
    ) -> Tensor:
        """The summed cross-entropy of logit_scale * hidden @ weight.T, in fp32.

        With `logit_cap`, each scaled logit x becomes `logit_cap * tanh(x / logit_cap)`.
        hidden: [..., width]. targets and target_weights: [...]; a target of -100 is ignored.
        weight: [rows, width] holds the ids from vocab_start on; those at or past vocab_size are padding.
        Under tensor parallelism, the ranks of `group` hold the other ids, and the same hidden and targets. Each
        rank gets the whole loss but only its own share of hidden's gradient, which the caller must sum over them.
        """
        hidden = _head_input("linear_cross_entropy", hidden, targets)
        run = self.pick(cross_entropy.OP, hidden.dtype, weight.dtype, weight.shape[0], logit_cap is not None)
        return run(hidden, weight, targets, target_weights, logit_scale, logit_cap, vocab_start, vocab_size, group)

    def linear_log_probs(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        *,
        logit_scale: float = 1.0,
        logit_cap: float | None = None,
        vocab_start: int = 0,
        vocab_size: int | None = None,
        group: ProcessGroup | None = None,
    ) -> Tensor:
        """The log-probability of each target, in fp32 and in the shape of `targets`. A target of -100 gives 0.

        The arguments are those of `linear_cross_entropy`, which is faster when a weighted sum is all that you need.
        """
        hidden = _head_input("linear_log_probs", hidden, targets)
        run = self.pick(log_probs.OP, hidden.dtype, weight.dtype, weight.shape[0], logit_cap is not None)
        return run(hidden, weight, targets, logit_scale, logit_cap, vocab_start, vocab_size, group)

    def linear_divergence(
        self, student: divergence.Logits, teacher: divergence.Logits, weights: Tensor, *, beta: float, vocab_size: int
    ) -> Tensor:
        """The divergence between two heads' distributions over the first `vocab_size` ids, summed with `weights`.

        weights: [tokens]. With `beta` 0 it is KL(teacher ‖ student), with 1 KL(student ‖ teacher), and in between the
        generalized Jensen-Shannon divergence. The result is in fp32, and the teacher gets no gradient.
        """
        student = student._replace(hidden=_head_input("linear_divergence", student.hidden, weights))
        teacher = teacher._replace(hidden=teacher.hidden.to(student.hidden.dtype))
        sizes = len(student.weight), len(teacher.weight), vocab_size
        if len(teacher.hidden) != len(weights) or vocab_size > min(sizes) or not 0 <= beta <= 1:
            raise ValueError(f"linear_divergence got the teacher's {teacher.hidden.shape}, sizes {sizes}, beta {beta}")
        switches = student.cap is not None, teacher.cap is not None, beta == 0, beta == 1
        run = self.pick(divergence.OP, student.hidden.dtype, student.weight.dtype, *sizes, *switches)
        return run(*student, *teacher, weights, float(beta), vocab_size)

    def expert_mlp(
        self, hidden: Tensor, expert_ids: Tensor, routing: Tensor, gate_up: Tensor, down: Tensor, *trained: Tensor
    ) -> Tensor:
        """The weighted sum of each token's SwiGLU experts. expert_mlp/op.py gives the shapes."""
        run = self.pick(expert_mlp.OP, hidden.dtype, routing.dtype, *down.shape[1:], routing.shape[1])
        return run(hidden, expert_ids, routing, gate_up, down, *trained)

    def pick(self, op: Op, *shape_class: torch.dtype | int) -> Callable[..., Any]:
        """The implementation of `op` to call.

        `shape_class` lists the types, sizes and switches that Triton compiles a separate kernel for. Each such kernel
        is checked against the reference once, the first time that it is asked for.
        """
        if not self.uses_triton:
            return op.pytorch
        if torch.compiler.is_compiling():
            if op.inductor_is_faster and self.choice == "auto":
                return op.pytorch
            # A size that the compiler has made symbolic becomes a number again.
            shape_class = tuple(
                item if isinstance(item, (torch.dtype, bool)) else operator.index(item) for item in shape_class
            )
        passed = self._passes(op.name, op.triton, op.reference, op.example, shape_class, op.has_backward)
        return op.triton if passed else op.pytorch

    def _are_joined(self, dim: int, *tensors: Tensor) -> bool:
        return self.uses_triton and not torch.compiler.is_compiling() and as_joined(tensors, dim) is not None

    def _passes(
        self,
        name: str,
        candidate: Callable[..., Any],
        reference: Callable[..., Any],
        example: Callable[..., tuple[Any, ...]],
        shape_class: tuple[Any, ...],
        has_backward: bool,
    ) -> bool:
        key = (name, shape_class)
        if key not in self._verdicts:
            try:
                self_check(candidate, reference, example, shape_class, self.device, has_backward)
                self._verdicts[key] = True
            except Exception as error:  # a compiler or a driver can fail in any way
                kernel, place = f"Triton kernel {name}{shape_class}", str(self.device)
                if "RANK" in os.environ:
                    place += f" (rank {os.environ['RANK']}, on {platform.node()})"
                if _is_out_of_memory(error):
                    # That says nothing about the kernel, so there is no verdict, and the next call checks again.
                    raise torch.OutOfMemoryError(f"{place} ran out of memory checking the {kernel}: {error}") from error
                failure = f"The {kernel} failed its check on {place}: {error}"
                if self.choice == "triton":
                    raise UserError(f"{failure}. Use --kernels auto or --kernels torch.") from error
                logger.warning("%s. Using PyTorch for it.", failure)
                self._verdicts[key] = False
        return self._verdicts[key]

    # torch.compile runs the check for real while it traces, and keeps only the verdict. This mark is all
    # that torch.compiler.assume_constant_result sets, but calling that would import torch._dynamo.
    _passes._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Only torch's GPU allocator has a class for this. Drivers raise RuntimeError, and compilers wrap any error."""
    if error is None:
        return False
    named = any(phrase in str(error).lower() for phrase in ("out of memory", "allocate memory", "alloc_failed"))
    cause = error.__cause__ or error.__context__
    return named or isinstance(error, (torch.OutOfMemoryError, MemoryError)) or _is_out_of_memory(cause)


def _head_input(operation: str, hidden: Tensor, targets: Tensor) -> Tensor:
    """`hidden` in the type that autocast would give a linear layer's input."""
    if hidden.shape[:-1] != targets.shape:
        raise ValueError(f"{operation} got hidden {hidden.shape} and targets {targets.shape}")
    if not hidden.is_meta and torch.is_autocast_enabled(hidden.device.type):
        return hidden.to(torch.get_autocast_dtype(hidden.device.type))
    return hidden

"""Stand-ins for the experts of a `CausalLM`. They keep transformers' parameter names and shapes."""

import copy
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from libs.kernels import Kernels
from libs.models.moe.grouped import Layout, agree, projections_of, random_weights, run_experts


class StackedExperts(nn.Module):
    """All of a layer's experts, which may be trained whole, frozen, or frozen under a LoRA adapter."""

    down_proj: Tensor

    def __init__(self, original: Any, layout: Layout, kernels: Kernels) -> None:
        super().__init__()
        for name, parameter in original.named_parameters():
            self.register_parameter(name, parameter)
        self.layout, self.kernels = layout, kernels
        self.is_transposed = getattr(original, "is_transposed", False)  # peft shapes an adapter by this attribute.

    def forward(
        self,
        hidden: Tensor,
        expert_ids: Tensor,
        routing: Tensor,
        factors: Mapping[str, tuple[Tensor, Tensor]] = MappingProxyType({}),
    ) -> Tensor:
        """hidden: [tokens, width]; expert_ids, routing: [tokens, top_k]. `factors` has each stack's LoRA adapter."""
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.down_proj.dtype
        projections = projections_of(lambda name: getattr(self, name), self.layout, factors)
        out = run_experts(self.kernels, self.layout, hidden.to(dtype), expert_ids, routing, projections)
        return out.to(hidden.dtype)


class InputScaledMixture(nn.Module):
    """A whole MoE layer in which the routing weight scales an expert's input, instead of its output.

    transformers runs such a layer by giving every token to every expert, mostly with a weight of zero.
    """

    def __init__(self, original: Any, kernels: Kernels) -> None:
        super().__init__()
        act_fn = original.experts.act_fn

        def activation(rows: Tensor) -> Tensor:
            gate, up = rows.chunk(2, 1)
            return act_fn(gate) * up

        self.experts = StackedExperts(original.experts, Layout(activation, transposed=True), kernels)
        self.router, self.shared_expert = _SigmoidRouter(original.router), original.shared_expert

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden_states.flatten(0, -2)
        logits, weights, expert_ids = self.router(hidden)
        rows, ids = (hidden[:, None] * weights[:, :, None]).flatten(0, 1), expert_ids.reshape(-1, 1)
        routed = self.experts(rows, ids, torch.ones_like(ids, dtype=weights.dtype))
        return self.shared_expert(hidden) + routed.unflatten(0, weights.shape).sum(1, dtype=routed.dtype), logits

    @classmethod
    def fits(cls, block: Any) -> bool:
        """Whether this class computes what `block` does. Both are run on narrow experts with random weights."""
        try:
            count, width = block.router.weight.shape
            twin, generator = copy.deepcopy(block), torch.Generator().manual_seed(1)
            for name, weight in random_weights(Layout(F.silu, transposed=True), count, width).items():
                setattr(twin.experts, name, nn.Parameter(weight))
            twin.router.weight = nn.Parameter(torch.randn(count, width, generator=generator) * width**-0.5)
            twin.shared_expert = nn.Linear(1, 1, device="meta")
            twin.shared_expert.forward = lambda hidden: 4096 * hidden.tanh()  # As large as the experts' output.
            candidate, hidden = cls(twin, Kernels("torch")), torch.randn(1, 5, width, generator=generator)
            same = all(agree(*pair) for pair in zip(candidate(hidden), twin(hidden), strict=True))
            return same and candidate.state_dict().keys() == twin.state_dict().keys()
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return False


class _SigmoidRouter(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight, self.top_k = original.weight, original.top_k

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = F.linear(hidden, self.weight)
        top, expert_ids = logits.topk(self.top_k)
        return logits, top.float().sigmoid().to(logits.dtype), expert_ids

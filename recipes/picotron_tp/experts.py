"""Qwen3-MoE's replacement for the MLP: a router sends each token to a few of many small MLPs, the experts.

As in model.py, nothing here knows about ranks. balance.py keeps the experts' loads even.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from libs.kernels import Kernels


def has_experts(config: Any, layer: int) -> bool:
    if config.model_type != "qwen3_moe":
        return False
    return layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0


def local_weight(weight: Any) -> Tensor:
    """Tensor and expert parallelism wrap a weight in a DTensor, and a kernel wants the plain tensor inside."""
    from torch.distributed.tensor import DTensor  # `--help` should not wait for it.

    return weight.to_local() if isinstance(weight, DTensor) else weight


class Router(nn.Module):
    bias: Tensor | None
    """[experts] Added to the probabilities when the experts are chosen, but not when their outputs are weighted."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.top_k, self.normalizes = config.num_experts_per_tok, config.norm_topk_prob
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.hidden_size))
        self.register_buffer("bias", None)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """hidden: [tokens, width] -> probabilities: [tokens, experts], expert_ids and routing: [tokens, top_k]"""
        with torch.autocast(hidden.device.type, enabled=False):  # Rounded scores would send tokens to other experts.
            probabilities = F.linear(hidden.float(), local_weight(self.weight).float()).softmax(1)
        expert_ids = (probabilities if self.bias is None else probabilities + self.bias).topk(self.top_k).indices
        routing = probabilities.gather(1, expert_ids)
        return probabilities, expert_ids, routing / routing.sum(1, keepdim=True) if self.normalizes else routing


class Experts(nn.Module):
    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        count, width, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * inner, width))
        self.down_proj = nn.Parameter(torch.empty(count, width, inner))

    def forward(self, hidden: Tensor, expert_ids: Tensor, routing: Tensor) -> Tensor:
        """[tokens, width] The weighted sum of each token's experts."""
        gate_up, down = local_weight(self.gate_up_proj), local_weight(self.down_proj)
        return self.kernels.expert_mlp(hidden, expert_ids, routing, gate_up, down)


class Mixture(nn.Module):
    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__()
        self.gate, self.experts = Router(config), Experts(config, kernels)
        self.run_experts: Callable[..., Tensor] | None = None
        """Expert parallelism sets this to a function that sends the tokens to the ranks that hold their experts."""

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output, [rows, seq, width], and the routing's sums over each row, [2, rows, experts].

        The first sum counts the tokens that chose each expert. The second adds up that expert's probabilities.
        """
        tokens = hidden.flatten(0, 1)
        probabilities, expert_ids, routing = self.gate(tokens)
        output = (self.run_experts or self.experts)(tokens, expert_ids, routing)
        chosen = torch.zeros_like(probabilities).scatter_(1, expert_ids, 1.0)
        return output.view_as(hidden), torch.stack([chosen, probabilities]).unflatten(1, hidden.shape[:2]).sum(2)

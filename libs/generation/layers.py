"""Layers for the snapshot that generates. They have no backward pass."""

import torch.nn.functional as F
from torch import Tensor, nn


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.out_features, self.in_features = weight.shape

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def prepare_linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    return Linear(weight, bias)

"""The norms of gradients and weights, on the device. An element that n ranks hold counts 1/n on each."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor


class Norms:
    """`copies` gives the number of ranks that hold the same elements of each parameter as this one, by its name."""

    def __init__(self, copies: Mapping[str, int], device: torch.device) -> None:
        self._copies, self._device = copies, device
        layers = list(map(layer_of, copies))
        self._layers = list(dict.fromkeys(layers))
        self._members = torch.tensor([[own == layer for own in layers] for layer in self._layers], device=device)
        self._shares = torch.tensor([1 / count for count in copies.values()], device=device)

    def squares(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """[parameters] This rank's share of each squared norm. A parameter that is not in `tensors` has 0."""
        if not tensors:
            return torch.zeros_like(self._shares)
        norms = dict(zip(tensors, _norms(list(tensors.values())), strict=True))
        zero = next(iter(norms.values())).new_zeros(()) if len(norms) < len(self._copies) else None
        stacked = torch.stack([norms.get(name, zero) for name in self._copies])  # type: ignore[misc]
        return stacked.to(self._device).square() * self._shares

    def by_layer(self, metric: str, squares: Tensor) -> dict[str, Tensor]:
        """The sum of `squares` for each layer, as `metric/LAYER`."""
        sums = torch.where(self._members, squares, 0).sum(1)
        return {f"{metric}/{layer}": total for layer, total in zip(self._layers, sums, strict=True)}


def layer_of(name: str) -> str:
    """blocks.3 for blocks.3.ffn.up.weight. Outside the numbered blocks, it is the parameter's module."""
    return found[0] if (found := re.match(r".*?\.\d+(?=\.)", name)) else name.rpartition(".")[0] or name


def _norms(tensors: list[Tensor]) -> list[Tensor]:
    if tensors[0].device.type != "cpu":
        return list(torch._foreach_norm(tensors))
    # A CPU adds a tensor's squares one after another, which loses digits over millions. So add each row first.
    return [t.norm(dim=-1).norm() if t.numel() > 2**16 else t.norm() for t in tensors]

"""PyTorch's Adafactor, with the same update and state. Its own step waits for the GPU twice for each parameter."""

from typing import Any

import torch
from torch import Tensor


class Adafactor(torch.optim.Adafactor):
    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                for together in [parameters] if group["foreach"] else [[each] for each in parameters]:
                    self._update(together, group)

    def _update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        eps, least_rms = torch.finfo(parameters[0].dtype).eps, group["eps"][1]
        updates = [self._variance(parameter, group["beta2_decay"], eps) for parameter in parameters]
        torch._foreach_clamp_min_(updates, eps * eps)
        torch._foreach_rsqrt_(updates)
        torch._foreach_mul_(updates, [parameter.grad for parameter in parameters])

        # Each update is clipped to an RMS of d, and then scaled by the RMS of its weight.
        rates = [min(group["lr"], float(self.state[parameter]["step"]) ** -0.5) for parameter in parameters]
        sizes, excesses = _rms(parameters, 1), _rms(updates, group["d"])
        torch._foreach_clamp_min_(sizes, least_rms)
        torch._foreach_clamp_min_(excesses, 1.0)
        torch._foreach_div_(sizes, excesses)
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        for parameter, update, size, rate in zip(parameters, updates, sizes, rates, strict=True):
            parameter.addcmul_(update, size, value=-rate)

    def _variance(self, parameter: Any, beta2_decay: float, eps: float) -> Tensor:
        """Updates the moving average of the squared gradient, and returns it in a new tensor."""
        gradient, state = parameter.grad, self.state[parameter]
        state["step"] = state.get("step", torch.zeros((), device="cpu")) + 1

        def average(name: str, squares: Tensor) -> Tensor:
            if name not in state:
                state[name] = torch.zeros_like(squares)
            return state[name].lerp_(squares, float(state["step"]) ** beta2_decay)

        if gradient.ndim < 2:
            return average("variance", gradient.square()).clone()
        rows, columns = (
            average(name, gradient.norm(dim=dim, keepdim=True).square_().div_(gradient.shape[dim]))
            for name, dim in (("row_var", -1), ("col_var", -2))
        )
        return rows / rows.mean(-2, keepdim=True).clamp_(min=eps) * columns


def _rms(tensors: list[Tensor], unit: float) -> list[Tensor]:
    norms = list(torch._foreach_norm(tensors))
    torch._foreach_div_(norms, [unit * each.numel() ** 0.5 for each in tensors])
    return norms

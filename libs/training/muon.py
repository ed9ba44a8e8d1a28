"""The Muon optimizer."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from libs.parallel import Mesh, local, whole
from libs.parallel.owners import ELEMENTS_AT_A_TIME, Owners
from libs.parallel.shards import local_slices

# The Newton-Schulz coefficients of torch's Muon. Five rounds take every singular value to between about 0.7 and 1.2.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ROUNDS = 5


class Muon(Optimizer):
    """Nesterov momentum, orthogonalised, then scaled to the size of an AdamW update so that one rate serves both.

    This is `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, except that it is correct on shards, batches
    matrices of equal shape, and orthogonalises in `dtype`: torch's always rounds to bf16, which magnifies
    the differences between layouts and which many CPUs only emulate. A 3-D parameter is a stack of matrices.

    In a `TorchEngine`, the ranks divide the matrices among them. Anywhere else, every rank orthogonalises all of them.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self._dtype = dtype
        self._owners: Owners | None = None
        self._named: dict[str, Tensor] = {}

    def share_work(self, named: Mapping[str, Tensor], mesh: Mesh) -> None:
        """`named` has this rank's trained parameters. From now on, all ranks must step together."""
        own = {parameter for group in self.param_groups for parameter in group["params"]}
        self._named = {name: parameter for name, parameter in named.items() if parameter in own}
        self._owners = Owners(self._named, mesh)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        groups = {p: group for group in self.param_groups for p in group["params"] if p.grad is not None}
        for parameter, group in groups.items():
            state = self.state[parameter]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            local(state["momentum_buffer"]).lerp_(local(parameter.grad), 1 - group["momentum"])
        owned = set(self._named.values())
        others = {parameter: group for parameter, group in groups.items() if parameter not in owned}
        for parameter, piece, update in chain(self._by_owners(groups), self._on_every_rank(others)):
            rate, decay = groups[parameter]["lr"], groups[parameter]["weight_decay"]
            step_size = rate * 0.2 * max(parameter.shape[-2:]) ** 0.5
            piece.mul_(1 - rate * decay).sub_(update.to(piece.device), alpha=step_size)

    def _by_owners(self, groups: dict[Any, dict[str, Any]]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields a parameter, a piece of it that this rank holds, and that piece's update."""

        def direction(name: str, expert: int) -> Tensor:
            parameter: Any = self._named[name]
            gradient, average = (_stack(x)[expert] for x in (parameter.grad, self.state[parameter]["momentum_buffer"]))
            return gradient.lerp(average, groups[parameter]["momentum"]).to(self._dtype)

        names = [name for name, parameter in self._named.items() if parameter in groups]
        for name, expert, update in (
            self._owners.map(_orthogonalize, direction, names, self._dtype) if self._owners else ()
        ):
            yield self._named[name], _stack(self._named[name])[expert], update

    def _on_every_rank(self, groups: dict[Any, dict[str, Any]]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        by_shape = defaultdict(list)
        for parameter in groups:
            by_shape[parameter.shape].append(parameter)
        for shape, parameters in by_shape.items():
            count = max(1, ELEMENTS_AT_A_TIME // shape.numel())
            for batch in (parameters[start : start + count] for start in range(0, len(parameters), count)):
                directions = (p.grad.lerp(self.state[p]["momentum_buffer"], groups[p]["momentum"]) for p in batch)
                stacked = torch.stack([whole(direction.to(self._dtype)) for direction in directions])
                updates = _orthogonalize(stacked.flatten(0, -3)).reshape(stacked.shape)
                yield from ((p, local(p), update[local_slices(p)]) for p, update in zip(batch, updates, strict=True))


def _stack(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, as [matrices, rows, columns]."""
    return local(tensor) if tensor.ndim == 3 else local(tensor)[None]


def _orthogonalize(matrices: Tensor) -> Tensor:
    """matrices: [count, rows, columns], each taken to nearly U Vᵀ of its singular value decomposition."""
    a, b, c = _NEWTON_SCHULZ
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x

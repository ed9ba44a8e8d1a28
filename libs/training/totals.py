"""Adding up named numbers over micro-batches and ranks, with one collective and one wait for the device."""

from collections.abc import Hashable
from typing import Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from libs.parallel import Mesh

K = TypeVar("K", bound=Hashable)


class Totals(Generic[K]):
    """Running sums by name. A rank need not know every name: only a pipeline's last stage sees the loss, say."""

    def __init__(self, mesh: Mesh, dtype: torch.dtype = torch.float32) -> None:
        self._mesh, self._dtype = mesh, dtype
        self._sums: dict[K, Tensor] = {}
        self._agreed: list[K] = []
        """The names that any rank has used so far, in the same order on all ranks."""

    def add(self, name: K, value: Tensor) -> None:
        value = value.detach().to(self._mesh.device, self._dtype)
        self._sums[name] = self._sums[name] + value if name in self._sums else value

    def take(self) -> dict[K, float]:
        """Each sum over all ranks. The sums then start again from nothing. Every rank must call it."""
        sums, self._sums = self._sums, {}
        if self._mesh.world_size == 1:
            return dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)) if sums else {}
        totals = self._sum_over_ranks(sums) if self._agreed else None
        if totals is None:  # Only when a name is new do the ranks exchange names.
            names = (name for part in self._mesh.gather(list(sums)) for name in part)
            self._agreed = list(dict.fromkeys([*self._agreed, *names]))
            totals = self._sum_over_ranks(sums)
        return totals or {}

    def _sum_over_ranks(self, sums: dict[K, Tensor]) -> dict[K, float] | None:
        """None if some rank has a name that the others do not know yet."""
        zero, one = torch.arange(2, dtype=self._dtype, device=self._mesh.device)
        values = [sums.get(name, zero) for name in self._agreed]
        present = [one if name in sums else zero for name in self._agreed]
        packed = torch.stack([*values, *present, one if sums.keys() - set(self._agreed) else zero])
        dist.all_reduce(packed)
        *numbers, has_new_name = packed.tolist()
        count = len(self._agreed)
        rows = zip(self._agreed, numbers[:count], numbers[count:], strict=True)
        return None if has_new_name else {name: total for name, total, ranks in rows if ranks}

"""Steps of preference pairs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

from libs.data.groups import Group, GroupBatches


class PairBatches(GroupBatches):
    """The steps of `Examples` of the kind "pairs". `Examples.pack` describes their micro-batches."""

    def group(self, index: int) -> Group:
        """One pair. Its value "chosen" says which of its branches are the chosen answer's."""
        return self.examples.pair(index)

    def used(self, steps: int) -> list[int]:
        """The indices of the pairs in the first `steps` steps, in the order of their first use."""
        used: dict[int, None] = {}
        for step in range(1, steps + 1):
            used.update(dict.fromkeys(self.indices(step)))
            if len(used) == len(self.examples):
                break
        return list(used)

    def with_values(self, add_values: Callable[[Group], Group]) -> Self:
        """The same steps, with the values that `add_values` gives each pair. They appear in its micro-batch too."""
        return type(self)(replace(self.examples, add_values=add_values), self.batching)

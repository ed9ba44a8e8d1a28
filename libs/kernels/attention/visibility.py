"""Which keys each query of a forest sees. forest.py explains the terms. Every path plans its work from this."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Visibility(NamedTuple):
    """Three arrays of [tokens]. They are NumPy arrays while a path plans, and tensors after `to`."""

    positions: Any
    subtree_end: Any
    earliest: Any
    """The lowest position that each token sees. A sliding window or a chunk raises it above 0."""

    @staticmethod
    def of(segments: np.ndarray, window: int | None = None, chunk: int | None = None) -> "Visibility":
        positions = positions_of(segments)
        earliest = np.zeros_like(positions) if chunk is None else positions // chunk * chunk
        if window is not None:
            earliest = np.maximum(earliest, positions - window + 1)
        return Visibility(positions, np.repeat(segments[:, 2], segments[:, 1] - segments[:, 0]), earliest)

    def to(self, device: torch.device) -> "Visibility":
        return Visibility(*(send(array.astype(np.int32), device) for array in self))

    def sees(self, query: Any, key: Any) -> Any:
        """Whether a query may attend to a key. The two are indices into the row, and broadcast together."""
        return (key <= query) & (query < self.subtree_end[key]) & (self.earliest[query] <= self.positions[key])

    def keys_of(self, runs: Iterable[tuple[int, int]]) -> Iterator[np.ndarray]:
        """The keys that each run of queries needs: the ancestors of its first token, then the run itself.

        The runs are (start, stop) pairs that cover the row in order.
        """
        # In depth-first order, a token's ancestor at a position is the latest token that had that position.
        latest = np.empty_like(self.positions)
        for start, stop in runs:
            own = np.arange(start, stop)
            yield np.concatenate([latest[self.earliest[start:stop].min() : self.positions[start]], own])
            latest[self.positions[start:stop]] = own


def positions_of(segments: np.ndarray) -> np.ndarray:
    """[tokens]: each token's position in its own sequence, which is its depth in the tree."""
    first_positions = []
    open_segments = [(int(segments[-1, 1]), 0)]  # For each ancestor: its subtree end and its child's position.
    for start, stop, end in segments.tolist():
        while open_segments[-1][0] <= start:
            open_segments.pop()
        first_positions.append(open_segments[-1][1])
        open_segments.append((end, first_positions[-1] + stop - start))
    starts, stops, _ = segments.T
    return np.arange(stops[-1]) + np.repeat(first_positions - starts, stops - starts)


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies an array to the device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

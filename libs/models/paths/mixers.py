"""Running a hybrid model's mixers on a packed row.

A *mixer* is a module that mixes tokens by a recurrence or a convolution: Mamba, the gated delta rule, a short
convolution. It needs each sequence whole and in order, so the row is spread out for it, and gathered again afterwards:

    the row   a b c d e f g        what the mixer gets   a b c d
                                                         a b e .
                                                         f g . .

The padding is on the right, where a causal module cannot see it. Most of a mixer's work is in its first and last linear
layers, and those still run once on the row. Only what lies between them is repeated for a shared prefix.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# What one more call of a mixer costs, in tokens of padding. A GPU does little in a small call but launch kernels.
_CALL_COST = {"cpu": 96}
_GPU_CALL_COST = 4096


def route_through_row(mixer: Any) -> None:
    """Make `mixer` hand its work to the `row` that it is called with."""
    mixer.forward = partial(_forward, mixer)
    # ZeRO-3 then gathers all its weights at once. Ranks run its parts different numbers of times.
    mixer._z3_leaf = True


def _forward(mixer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # The shapes differ from row to row, so a compiled block that traced this would compile for each row.
    return (torch.compiler.disable(_on_row) if torch.compiler.is_compiling() else _on_row)(mixer, *args, **kwargs)


def _on_row(mixer: nn.Module, *args: Any, row: Any, **kwargs: Any) -> Any:
    x, *others = args or (kwargs.pop("hidden_states"),)
    # Positions and masks describe the row, and would be wrong for its sequences.
    others = [None if isinstance(value, Tensor | tuple) else value for value in others]
    kwargs = {name: None if isinstance(value, Tensor | tuple) else value for name, value in kwargs.items()}
    extra_outputs: list[None] = []

    def run(hidden: Tensor, **extra: Any) -> Tensor:
        output = type(mixer).forward(mixer, hidden, *others, **(kwargs | extra))
        if isinstance(output, tuple):
            extra_outputs[:] = [None] * (len(output) - 1)
            return output[0]
        return output

    mixed = row.mix(mixer, run, x.squeeze(0)).unsqueeze(0)
    return (mixed, *extra_outputs) if extra_outputs else mixed


class Sequences:
    """The whole sequences of one row, in batches of similar length. `segments` is the `Forest`'s."""

    def __init__(self, segments: np.ndarray, device: torch.device) -> None:
        sequences = sorted(_root_to_leaf(segments), key=len, reverse=True)
        batches = [
            np.stack([np.pad(tokens, (0, len(batch[0]) - len(tokens)), "edge") for tokens in batch])
            for batch in _by_length(sequences, _CALL_COST.get(device.type, _GPU_CALL_COST))
        ]
        self._shapes = [batch.shape for batch in batches]
        spread = np.concatenate([batch.ravel() for batch in batches])
        # A token's first copy is never padding, because padding repeats the token before it.
        first = np.unique(spread, return_index=True)[1]
        self._spread, self._first = (torch.from_numpy(x).to(device, non_blocking=True) for x in (spread, first))

    def mix(self, mixer: nn.Module, run: Callable[..., Tensor], x: Tensor) -> Tensor:
        """x: [tokens, d_model] -> [tokens, d_model]"""
        linears = [child for child in mixer.children() if hasattr(child, "in_features")]
        projected: dict[nn.Module, list[Tensor]] = {}
        last, deferred, outputs = getattr(mixer, "out_proj", None), [], []

        def linear(
            batch: int, given: Tensor, layer: nn.Module, forward: Callable[..., Tensor], input: Tensor
        ) -> Tensor:
            if input is given:
                if layer not in projected:
                    projected[layer] = self._spread_out(forward(x))
                return projected[layer][batch]
            if layer is last:
                deferred.append(input)
                return input
            return forward(input)

        for batch, given in enumerate(self._spread_out(x)):
            with _intercepting(linears, partial(linear, batch, given)):
                outputs.append(run(given))
        mixed = torch.cat([output.flatten(0, 1) for output in outputs]).index_select(0, self._first)
        return last(mixed) if last is not None and deferred else mixed

    def _spread_out(self, x: Tensor) -> list[Tensor]:
        """[tokens, d] -> one [sequences, length, d] for each batch"""
        parts = x.index_select(0, self._spread).split([rows * length for rows, length in self._shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]


@contextmanager
def _intercepting(layers: list[nn.Module], instead: Callable[..., Tensor]) -> Iterator[None]:
    """Inside the block, calling one of `layers` calls `instead(layer, its forward, its input)`."""
    own = {layer: vars(layer).get("forward") for layer in layers}
    for layer in layers:
        vars(layer)["forward"] = partial(instead, layer, layer.forward)
    try:
        yield
    finally:
        for layer, forward in own.items():
            del vars(layer)["forward"]
            vars(layer).update({"forward": forward} if forward else {})


def _root_to_leaf(segments: np.ndarray) -> Iterator[np.ndarray]:
    """The row's indices along each sequence that is not the start of a longer one."""
    ancestors: list[tuple[np.ndarray, int]] = []
    for start, stop, subtree_end in segments.tolist():
        ancestors = [*(each for each in ancestors if each[1] > start), (np.arange(start, stop), subtree_end)]
        if stop == subtree_end:
            yield np.concatenate([tokens for tokens, _ in ancestors])


def _by_length(sequences: list[np.ndarray], call_cost: int) -> list[list[np.ndarray]]:
    """Cuts `sequences`, longest first, into the batches that cost least in padding and calls."""
    lengths, count = np.array([len(tokens) for tokens in sequences]), len(sequences)
    costs, starts = np.zeros(count + 1), [0] * (count + 1)
    for stop in range(1, count + 1):
        options = costs[:stop] + call_cost + lengths[:stop] * (stop - np.arange(stop))
        starts[stop], costs[stop] = int(options.argmin()), options.min()
    batches = []
    while count:
        batches.append(sequences[starts[count] : count])
        count = starts[count]
    return batches[::-1]

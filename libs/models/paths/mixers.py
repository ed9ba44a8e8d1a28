"""Running a hybrid model's mixers on a packed row.

A *mixer* is a module that mixes tokens by a recurrence or a convolution: Mamba, the gated delta rule, a short
convolution. It needs each sequence whole and in order, so the row is spread out for it, and gathered again afterwards:

    the row   a b c d e f g        what the mixer gets   a b c d
                                                         a b e .
                                                         f g . .

The padding is on the right, where a causal module cannot see it. Most of a mixer's work is in its first and last linear
layers, and those still run once on the row. Only what lies between them is repeated for a shared prefix.

That is cheap on a GPU, where the recurrence is one fused kernel. On a CPU the recurrence takes most of the time. So
there a long prefix runs once, and the sequences that share it continue from its final state, as they do in generation.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from libs.models.paths.schedule import schedule

# What one more call of a mixer costs, in tokens of padding. A GPU does little in a small call but launch kernels.
_CPU_CALL_COST, _GPU_CALL_COST = 64, 4096

StateKey = tuple[int, str, int]  # A layer's index, the kind of state, and its number in the layer.


def route_through_row(mixer: Any, continues: bool, is_delta_net: bool = False) -> None:
    """Make `mixer` hand its work to the `row` that it is called with.

    `continues` says whether it works with `States`, and `is_delta_net` whether `delta_net` can run in its place.
    """
    mixer.continues, mixer.is_delta_net = continues, is_delta_net
    mixer.forward = partial(_on_row, mixer)


# The shapes differ from row to row, so a compiled block that traced this would compile for each row.
@torch._disable_dynamo
def _on_row(mixer: nn.Module, *args: Any, row: Any, **kwargs: Any) -> Any:
    x, *others = args or (kwargs.pop("hidden_states"),)
    # Positions and masks describe the row, and would be wrong for its sequences.
    others = [None if isinstance(value, Tensor | tuple) else value for value in others]
    kwargs = {name: None if isinstance(value, Tensor | tuple) else value for name, value in kwargs.items()}
    extra_outputs: list[None] = []
    if hasattr(getattr(mixer, "out_proj", None), "lora_A"):
        # In training mode, Mamba's fused GPU kernel multiplies by this layer's weight itself, and skips the adapter.
        mixer.training = False

    def run(hidden: Tensor, **extra: Any) -> Tensor:
        output = type(mixer).forward(mixer, hidden, *others, **(kwargs | extra))
        if isinstance(output, tuple):
            extra_outputs[:] = [None] * (len(output) - 1)
            return output[0]
        return output

    mixed = row.mix(mixer, run, x.squeeze(0)).unsqueeze(0)
    return (mixed, *extra_outputs) if extra_outputs else mixed


class States:
    """A stand-in for transformers' cache in calls to mixers. Unlike that cache, it keeps the autograd graph.

    `read` gives the state to start from, or None at the start of a sequence. `held` has the latest states.
    """

    def __init__(self, read: Callable[[StateKey], Tensor | None]) -> None:
        self._read = read
        self.held: dict[StateKey, Tensor] = {}

    @staticmethod
    def after(held: dict[StateKey, Tensor], rows: int = 1) -> "States":
        """For `rows` sequences that continue the one in `held`. They get copies, which a mixer may change in place."""
        return States(lambda key: torch.cat([held[key]] * rows) if key in held else None)

    def _get(self, key: StateKey) -> Tensor | None:
        if key not in self.held and (state := self._read(key)) is not None:
            self.held[key] = state
        return self.held.get(key)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._get((layer_idx, "conv", state_idx))

    def update_conv_state(self, x: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """x: [rows, channels, length] -> the same, after the last inputs of the earlier call."""
        earlier = self.get_conv_state(layer_idx, state_idx)
        x = F.pad(x, (conv_kernel_size, 0)) if earlier is None else torch.cat([earlier, x], dim=-1)
        self.held[layer_idx, "conv", state_idx] = x[..., -conv_kernel_size:].contiguous()
        return x

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._get((layer_idx, "recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> None:
        self.held[layer_idx, "recurrent", state_idx] = state

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int = 0) -> None:
        pass


class Sequences:
    """The sequences of one row, in batches of similar length. `segments` is the `Forest`'s."""

    def __init__(
        self, segments: np.ndarray, device: torch.device, continuing: bool = False, call_cost: int | None = None
    ) -> None:
        # The probe checks the gradient through a state only in PyTorch's code, and a GPU may run other kernels.
        on_cpu = device.type == "cpu"
        if call_cost is None:
            call_cost = _CPU_CALL_COST if on_cpu else _GPU_CALL_COST
        self._calls = schedule(segments, call_cost, continuing and on_cpu)
        self._shapes = [call.tokens.shape for call in self._calls]
        spread = np.concatenate([call.tokens.ravel() for call in self._calls])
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

        continued = {call.after for call in self._calls}
        states: dict[int | None, States] = {}
        for batch, (call, given) in enumerate(zip(self._calls, self._spread_out(x), strict=True)):
            cache = {}
            if call.after is not None or batch in continued:
                before = {} if call.after is None else states[call.after].held
                cache["cache"] = states[batch] = States.after(before, len(given))
            with _intercepting(linears, partial(linear, batch, given)):
                outputs.append(run(given, **cache))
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

"""The buffers of keys, values and recurrent states, and the forward passes that fill them.

A pass is given to the model as `row=`, in place of the `Row` of training. Every attention layer calls its `attend`,
and every recurrent layer its `mix`.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from libs.kernels.decode_attention import op as decode_attention
from libs.kernels.decode_attention.layout import Layout
from libs.models.images.placing import Placed
from libs.models.layers import BaseRow
from libs.models.paths.mixers import StateKey, States


class Cache:
    """Buffers that are changed in place, as a CUDA graph needs. The first pass through a layer allocates for it."""

    def __init__(self, model: Any) -> None:
        kernels = model.kernels
        # A CPU's attention is several times as fast on keys and values in fp32.
        self.dtype = torch.float32 if kernels.device.type == "cpu" and not kernels.uses_triton else model.dtype
        self.slots, self.rows = 2, 1
        self.layers: list[list[Tensor]] = []
        """The keys and the values, each [kv_heads, slots, d], of each call to attention. A looped model makes several
        calls to one module."""
        self.states: dict[StateKey, Tensor] = {}
        """The recurrent states of the running sequences, each [rows, ...]. Row 0 is for padding."""

    @property
    def token_bytes(self) -> int:
        return sum(x[:, 0].nbytes for layer in self.layers for x in layer)

    @property
    def state_bytes(self) -> int:
        return sum(state[0].nbytes for state in self.states.values())

    def resize(self, slots: int, rows: int) -> None:
        """Grow, one buffer at a time, so that little is held twice."""
        for layer in self.layers if slots > self.slots else ():
            for index, old in enumerate(layer):
                layer[index] = old.new_empty(len(old), slots, old.shape[2])
                layer[index][:, : self.slots] = old
        for key, old in self.states.items() if rows > self.rows else ():
            self.states[key] = torch.cat([old, old.new_zeros(rows - self.rows, *old.shape[1:])])
        self.slots, self.rows = slots, rows


class Pass(BaseRow):
    """What the model reads: `input_ids` and `position_ids`, [tokens], and the tokens whose logits are wanted.

    In a prefill, `recurrences` lists runs of tokens, each with the states that it continues. In a decode step, it
    has each token's row in the cache's states. `targets` is None if all logits are wanted.
    """

    def __init__(
        self,
        model: Any,
        cache: Cache,
        input_ids: Tensor,
        layout: Layout,
        recurrences: Sequence[tuple[slice, States]] | Tensor,
        targets: Tensor | None = None,
        position_ids: Tensor | None = None,
        images: Placed | None = None,
    ) -> None:
        """`position_ids` are for RoPE, if images have shifted them from the layout's positions."""
        super().__init__(
            getattr(model, "body", None), layout.positions if position_ids is None else position_ids, images
        )
        self.input_ids, self.targets = input_ids, targets
        self._model, self._cache, self._layout, self._recurrences, self._calls = model, cache, layout, recurrences, 0

    @cached_property
    def target_positions(self) -> Tensor:
        return torch.arange(len(self.input_ids), device=self.input_ids.device) if self.targets is None else self.targets

    def attend(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        chunk: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        cache, dtype = self._cache, self._cache.dtype
        q, k, v = (x if x.dtype == dtype else x.to(dtype) for x in (q, k, v))
        if self._calls == len(cache.layers):
            cache.layers.append([x.new_zeros(x.shape[1], cache.slots, x.shape[2]) for x in (k, v)])
        self._calls += 1
        (_, heads, size), (_, kv_heads, value_size), options = q.shape, v.shape, (window, chunk, softcap, sinks)
        features = (option is not None for option in options)
        run = self._model.kernels.pick(decode_attention.OP, dtype, heads, kv_heads, size, value_size, *features)
        scale = size**-0.5 if scale is None else scale
        out = run(q, k, v, *(stored := cache.layers[self._calls - 1]), self._layout, scale, *options)
        if self.images:
            out = self.images.attend(out, q, *(x.transpose(0, 1) for x in stored), scale=scale, window=window)
        return out.to(self._model.dtype)

    def mix(self, mixer: nn.Module, run: Callable[..., Tensor], x: Tensor) -> Tensor:
        if not isinstance(rows := self._recurrences, Tensor):
            return torch.cat([run(x[None, tokens], cache=states)[0] for tokens, states in rows])
        buffers = self._cache.states
        states = States(lambda key: buffers[key].index_select(0, rows) if key in buffers else None)
        out = run(x[:, None], cache=states)[:, 0]
        for key, state in states.held.items():
            if key not in buffers:
                buffers[key] = state.new_zeros(self._cache.rows, *state.shape[1:])
            buffers[key].index_copy_(0, rows, state.to(buffers[key].dtype))
        return out

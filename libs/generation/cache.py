"""The cache of keys, values and recurrent states, and the two passes that fill it: the prefill and the decode step.

Each running sequence has a *row* of the cache for its own tokens. Shared blocks are in one pool beside the rows. All
buffers are allocated once and then changed in place, which a CUDA graph needs.

A pass is given to the model as `row=`, in place of the `Row` of training. Every attention layer calls its `attend`,
and every recurrent layer its `mix`.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from libs.data.forest import Branch, Forest
from libs.generation.prompts import BLOCK, Prompt
from libs.kernels.attention.forest import ForestAttention
from libs.kernels.decode_attention import op as decode_attention


class Layer(NamedTuple):
    """One attention layer's buffers, with the shapes that decode_attention/op.py describes."""

    own_k: Tensor
    own_v: Tensor
    shared_k: Tensor
    shared_v: Tensor


class Cache:
    """`rows` sequences of `capacity` own tokens, and `blocks` shared blocks. A layer's first pass allocates for it."""

    def __init__(self, rows: int, capacity: int, blocks: int) -> None:
        self.rows, self.capacity, self.blocks = rows, capacity, blocks
        self._layers: dict[Hashable, Layer] = {}
        self.states: dict[nn.Module, list[Tensor]] = {}
        """Each recurrent layer's states, each [rows, ...]."""
        self.carriers: dict[nn.Module, Any] = {}
        """For each recurrent layer, a transformers cache that has seen a prompt. It hands the states to the layer."""

    def layer(self, key: Hashable, k: Tensor, v: Tensor) -> Layer:
        if key not in self._layers:
            # Zeros, because attention multiplies a hidden value by 0, and 0 * NaN is NaN.
            own = (x.new_zeros(self.rows, x.shape[1], self.capacity, x.shape[2]) for x in (k, v))
            shared = (x.new_zeros(x.shape[1], self.blocks * BLOCK, x.shape[2]) for x in (k, v))
            self._layers[key] = Layer(*own, *shared)
        return self._layers[key]

    def by_row(self) -> Iterator[Tensor]:
        """Every buffer whose first dimension is the row."""
        for layer in self._layers.values():
            yield from layer[:2]
        for states in self.states.values():
            yield from states

    @property
    def token_bytes(self) -> int:
        return sum(x[0, :, 0].nbytes for layer in self._layers.values() for x in layer[:2])

    @property
    def state_bytes(self) -> int:
        return sum(state[0].nbytes for states in self.states.values() for state in states)


class Entry(NamedTuple):
    """A prompt that enters the cache."""

    prompt: Prompt
    rows: range
    """One row for each of the samples that start now."""
    places: np.ndarray
    """Where each of its shared blocks is in the pool."""
    cached: int
    """How many of those blocks an earlier prefill has filled."""


class Pass:
    """What the model reads: `input_ids` and `position_ids`, [tokens], and the tokens whose logits are wanted."""

    input_ids: Tensor
    position_ids: Tensor
    target_positions: Tensor

    def __init__(self, model: Any, cache: Cache) -> None:
        self._model, self._cache = model, cache
        rotary = getattr(getattr(model, "body", None), "rotary_emb", None)
        self.inv_freq: Any = getattr(rotary, "inv_freq", None)
        self.rope_scale: float = getattr(rotary, "attention_scaling", 1.0)
        self.kept: Tensor | None = None
        self._calls: Counter[nn.Module] = Counter()

    def _layer(self, module: nn.Module, k: Tensor, v: Tensor) -> Layer:
        """Each call has its own buffers: a looped model, or differential attention, calls a module more than once."""
        self._calls[module] += 1
        return self._cache.layer((module, self._calls[module]), k, v)

    def _cast(self, *tensors: Tensor) -> list[Tensor]:
        return [x if x.dtype == self._model.dtype else x.to(self._model.dtype) for x in tensors]


class Prefill(Pass):
    """Runs prompts as a forest, and stores their keys and values. There is one target for each entry, in order."""

    def __init__(self, model: Any, cache: Cache, entries: Sequence[Entry]) -> None:
        super().__init__(model, cache)
        device = model.kernels.device
        forest = Forest.of([Branch(e.prompt.ids, np.zeros(len(e.prompt.ids), dtype=bool)) for e in entries])
        paths = [np.flatnonzero(mask) for mask in forest.branch_mask().numpy()]
        # The forest shares single tokens and the pool shares whole blocks, so a token may be stored in several places.
        cached_at, sources, own = np.full(len(forest), -1), np.full(BLOCK * cache.blocks, -1), []
        for (prompt, rows, places, cached), path in zip(entries, paths, strict=True):
            pool, old = (BLOCK * places[:, None] + np.arange(BLOCK)).ravel(), BLOCK * cached
            cached_at[path[:old]], sources[pool[old:]] = pool[:old], path[old : len(pool)]
            own += [(path[len(pool) :], np.full(prompt.own, row), np.arange(prompt.own)) for row in rows]
        # Cached tokens are not computed again, except in a model with recurrent layers, which has no state for them.
        fresh = (cached_at < 0) | bool(getattr(model, "mixers", None))
        fresh[forest.branch_ends.numpy()] = True
        stored, read = np.flatnonzero(sources >= 0), np.flatnonzero(~fresh)

        def tensors(*arrays: np.ndarray) -> list[Tensor]:
            return [torch.from_numpy(array).to(device) for array in arrays]

        self._own = tensors(*(np.concatenate(parts) for parts in zip(*own, strict=True)))  # Tokens, rows, columns.
        self._stored = tensors(sources[stored], stored)  # Tokens, and their places in the pool.
        self._fresh, self._read, self._places = tensors(np.flatnonzero(fresh), read, cached_at[read])
        self._paths = list(zip(tensors(*paths), (entry.rows for entry in entries), strict=True))
        (self.target_positions,) = tensors(np.cumsum(fresh)[forest.branch_ends.numpy()] - 1)
        forest = forest.to(device)
        self.input_ids, self.position_ids = forest.input_ids[self._fresh], forest.position_ids[self._fresh]
        self._attention = ForestAttention(
            forest.segments, forest.position_ids, forest.subtree_end, kernels=model.kernels
        )

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        q, k, v = self._cast(q, k, v)
        layer = self._layer(module, k, v)
        if len(self._read):
            size = len(self._fresh) + len(self._read)
            q, k, v = (x.new_zeros(size, *x.shape[1:]).index_copy_(0, self._fresh, x) for x in (q, k, v))
        for x, own, shared in ((k, layer.own_k, layer.shared_k), (v, layer.own_v, layer.shared_v)):
            x[self._read] = shared[:, self._places].transpose(0, 1)
            own[self._own[1], :, self._own[2]] = x.index_select(0, self._own[0])
            shared[:, self._stored[1]] = x.index_select(0, self._stored[0]).transpose(0, 1)
        out = self._attention(q, k, v, **options)
        return out.index_select(0, self._fresh) if len(self._read) else out

    def mix(self, mixer: nn.Module, run: Callable[..., Tensor], x: Tensor) -> Tensor:
        from transformers import DynamicCache

        out = None
        for path, rows in self._paths:
            carrier = DynamicCache(config=self._model.config)
            mixed = run(x[path][None], cache=carrier)[0]
            out = mixed.new_empty(len(x), mixed.shape[1]) if out is None else out
            out[path] = mixed
            states = [holder[key] for holder, key in _states_in(carrier, mixer)]
            if mixer not in self._cache.states:
                self._cache.carriers[mixer] = carrier
                self._cache.states[mixer] = [state.new_zeros(self._cache.rows, *state.shape[1:]) for state in states]
            for buffer, state in zip(self._cache.states[mixer], states, strict=True):
                buffer[rows.start : rows.stop] = state
        assert out is not None
        return out


class Decode(Pass):
    """Runs one new token of each of the cache's first rows."""

    def __init__(self, model: Any, cache: Cache, input_ids: Tensor, layout: decode_attention.Layout) -> None:
        super().__init__(model, cache)
        self.input_ids, self.position_ids, self._layout = input_ids, layout.positions, layout
        self.target_positions = torch.arange(len(input_ids), device=input_ids.device)
        self._places: dict[int, Tensor] = {}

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
        q, k, v = self._cast(q, k, v)
        (rows, heads, size), (_, kv_heads, value_size) = q.shape, v.shape
        own_k, own_v, *shared = self._layer(module, k, v)
        if kv_heads not in self._places:
            starts = torch.arange(rows * kv_heads, device=q.device).view(rows, -1) * self._cache.capacity
            self._places[kv_heads] = (starts + self._layout.lengths[:, None] - 1).flatten()
        own_k.view(-1, size).index_copy_(0, self._places[kv_heads], k.reshape(-1, size))
        own_v.view(-1, value_size).index_copy_(0, self._places[kv_heads], v.reshape(-1, value_size))
        options = window, chunk, softcap, sinks
        features = (option is not None for option in options)
        run = self._model.kernels.pick(decode_attention.OP, q.dtype, heads, kv_heads, size, value_size, *features)
        scale = size**-0.5 if scale is None else scale
        return run(q, own_k[:rows], own_v[:rows], *shared, self._layout, scale, *options)

    def mix(self, mixer: nn.Module, run: Callable[..., Tensor], x: Tensor) -> Tensor:
        carrier = self._cache.carriers[mixer]
        places = _states_in(carrier, mixer)
        states = [buffer[: len(x)] for buffer in self._cache.states[mixer]]
        for (holder, key), state in zip(places, states, strict=True):
            holder[key] = state
        out = run(x[:, None], cache=carrier)[:, 0]
        for (holder, key), state in zip(places, states, strict=True):
            if holder[key] is not state:  # Most layers update their states in place.
                state.copy_(holder[key])
        return out


def _states_in(carrier: Any, mixer: Any) -> list[tuple[dict[int, Tensor], int]]:
    """Where a transformers cache holds `mixer`'s states: each is `holder[key]`."""
    layer = carrier.layers[mixer.layer_idx]
    holders = getattr(layer, "conv_states", {}), getattr(layer, "recurrent_states", {})
    return [(holder, key) for holder in holders for key, state in holder.items() if state is not None]

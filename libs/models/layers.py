"""Faster replacements ("stand-ins") for transformers' own modules.

A stand-in takes over the children of the module that it replaces, so parameter names do not change. It does not check
that it fits that module. The probe does, by running both on the same input and comparing the results.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from libs.data.forest import Forest
from libs.kernels import Kernels
from libs.kernels.attention.forest import ForestAttention
from libs.kernels.attention.streamed import attend_visible
from libs.kernels.delta_rule import Chunks
from libs.models.images.placing import Placed
from libs.models.paths.delta_net import delta_net
from libs.models.paths.mixers import Sequences
from libs.models.paths.schedule import root_to_leaf
from libs.models.projections import join_frozen, project, recomputable

ATTENTION_NAME = "ladle"


class KeyValueCache:
    """What each layer has seen so far, for generating one sequence token by token."""

    def __init__(self) -> None:
        self.length = 0
        self.shift = 0
        """What the images so far add to the positions, under multi-axis RoPE."""
        self._layers: dict[tuple[nn.Module, int], tuple[Tensor, ...]] = {}
        self._calls: Counter[nn.Module] = Counter()

    def begin_pass(self, tokens: int) -> None:
        self.length += tokens
        self._calls.clear()

    def extend(self, layer: nn.Module, *new: Tensor) -> tuple[Tensor, ...]:
        """Appends each of `new`, which are [tokens, ...], to what `layer` has stored, and returns the whole."""
        self._calls[layer] += 1  # A looped model calls a layer several times in a pass, with other keys each time.
        key = layer, self._calls[layer]
        if key in self._layers:
            new = tuple(torch.cat(pair) for pair in zip(self._layers[key], new, strict=True))
        self._layers[key] = new
        return new

    def attend(
        self,
        layer: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None,
        window: int | None,
        chunk: int | None = None,
        softcap: float | None = None,
        **options: Any,
    ) -> Tensor:
        k, v = self.extend(layer, k, v)
        keys = torch.arange(len(k), device=k.device)
        queries = keys[-len(q) :, None]
        visible = (keys <= queries) & (queries - keys < (window or len(k)))  # [queries, keys]
        if chunk:
            visible &= queries // chunk == keys // chunk
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        return attend_visible(visible, q, k, v, scale=scale, softcap=softcap or None, **options).to(v.dtype)


class BaseRow:
    """What the layers need to know about a pass's tokens. transformers passes it down to them as `row=`.

    Tokens meet only in a subclass's `attend` and `mix`, so those two methods give the row its meaning.
    """

    def __init__(self, body: nn.Module | None, position_ids: Tensor, images: Placed | None) -> None:
        self.position_ids, self.images = position_ids, images
        rotary = getattr(body, "rotary_emb", None)
        self.inv_freq: Any = getattr(rotary, "inv_freq", None)  # [head_dim / 2]
        self.rope_scale: float = getattr(rotary, "attention_scaling", 1.0)
        self.kept: Tensor | None = None
        """The only positions whose final hidden state is wanted; None for all."""
        self.normed: tuple[Any, ...] = None, None, None
        """In generation: a norm, its output and its input, which one block leaves for the next."""

    @functools.cached_property
    def rotation(self) -> Tensor:
        """[tokens, 1, head_dim / 2] RoPE's factors, as complex numbers."""
        angles = self.position_ids[:, None, None] * self.inv_freq.float()
        return torch.polar(torch.full_like(angles, self.rope_scale), angles)


class Row(BaseRow):
    """A packed row."""

    def __init__(
        self,
        body: nn.Module,
        forest: Forest,
        kernels: Kernels,
        cache: KeyValueCache | None = None,
        images: Placed | None = None,
    ) -> None:
        super().__init__(body, forest.position_ids, images)
        self._attention = ForestAttention(forest.segments, forest.position_ids.device, kernels=kernels)
        self._segments, self._cache = forest.segments, cache
        self._sequences: dict[bool, Sequences] = {}
        self._kernels, self._chunks = kernels, functools.cache(lambda: Chunks(root_to_leaf(forest.segments)))
        if cache is not None:
            self.position_ids = self.position_ids + cache.length + cache.shift
            cache.begin_pass(len(forest))

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """q: [tokens, heads, d]; k, v: [tokens, kv_heads, d] -> [tokens, heads, d]"""
        attend = self._attention if self._cache is None else functools.partial(self._cache.attend, layer)
        out = attend(q, k, v, **options)
        return self.images.attend(out, q, k, v, **options) if self.images else out

    def mix(self, mixer: Any, run: Callable[..., Tensor], x: Tensor) -> Tensor:
        """x: [tokens, d_model] -> the same. `run` is the mixer's own forward, on [sequences, length, d_model]."""
        if self._cache is not None:
            return run(self._cache.extend(mixer, x)[0][None])[0, -len(x) :]
        # ZeRO-3 (ds_id) fails to reduce the convolution's gradient when it comes from delta_net.
        if mixer.is_delta_net and x.is_cpu and not hasattr(mixer.conv1d.weight, "ds_id"):
            return delta_net(mixer, x, self._chunks(), self._kernels)
        if mixer.continues not in self._sequences:
            # ZeRO-3 gathers each part of a mixer when it is called, so every rank must make the same, single call.
            call_cost = 2**40 if hasattr(next(mixer.parameters()), "ds_id") else None
            self._sequences[mixer.continues] = Sequences(self._segments, x.device, mixer.continues, call_cost)
        return self._sequences[mixer.continues].mix(mixer, run, x)


def run_body(body: Any, input_ids: Tensor, row: Row, dtype: torch.dtype) -> Tensor:
    """input_ids: [tokens] -> final hidden states: [tokens, d_model]"""
    arguments = {"position_ids": row.position_ids[None]}
    if images := row.images:
        input_ids, arguments = images.input_ids, arguments | images.arguments
        if "position_ids" in images.arguments:  # The class's forward, because the module's may be `no_angles`.
            like = input_ids.new_zeros(0, dtype=torch.float32)
            images.angles = type(body.rotary_emb).forward(body.rotary_emb, like, arguments["position_ids"])

    def finish(module: nn.Module, args: Any, embedded: Tensor) -> Tensor:
        return images.embed(embedded.to(dtype)) if images else embedded.to(dtype)

    # The ids go in, and not their embeddings, because some models look them up again for each layer.
    with body.get_input_embeddings().register_forward_hook(finish):
        return body(input_ids=input_ids[None], use_cache=False, row=row, **arguments)[0].squeeze(0)


def rotated(kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, row: Row, interleaved: bool) -> tuple[Tensor, ...]:
    """q, k and v after RoPE."""
    if row.images and row.images.angles:
        return row.images.rotate(q), row.images.rotate(k), v
    return kernels.rope_qkv(q, k, v, row.position_ids, row.inv_freq, row.rope_scale, interleaved)


def prepare_attention(module: Any, limit: str | None, config: Any) -> None:
    """Leave on an attention module what `transformers_attention` needs to know, and is not told by the module."""
    if limit is not None:
        size = getattr(config, {"window": "sliding_window", "chunk": "attention_chunk_size"}[limit], None)
        module.mask_limit = {limit: size or None}
    if getattr(module, "attn_temperature_tuning", False) and not getattr(module, "use_rope", True):
        # The module would scale each query by its index in the row, which is not its position in its sequence.
        module.attn_temperature_tuning, module.scales_by_position = False, True


def transformers_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    row: Row,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """What transformers calls from an attention module that has no stand-in. Inputs: [1, heads, tokens, d]."""
    if attention_mask is not None:
        raise NotImplementedError("its attention builds a mask of its own")
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    if getattr(module, "scales_by_position", False):
        steps = ((row.position_ids + 1) // module.floor_scale).float()
        q = (q * (steps.log1p() * module.attn_scale + 1)[:, None, None]).to(v.dtype)
    given = {"window": sliding_window or None, "softcap": softcap, "sinks": s_aux}
    options = {"window": None} | getattr(module, "mask_limit", {}) | {n: x for n, x in given.items() if x is not None}
    return row.attend(module, q, k, v, scale=scaling, dropout=dropout, **options)[None].contiguous(), None


class RMSNorm(nn.Module):
    _settled = False

    def __init__(self, original: Any, kernels: Kernels) -> None:
        super().__init__()
        self.weight = original.weight
        self.eps = original.variance_epsilon if hasattr(original, "variance_epsilon") else original.eps
        self.kernels = kernels

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        """The norm of `x`; or, with a residual, the norm of their sum and the sum."""
        gain = self.gain()
        if residual is None:
            normed, total = self.kernels.rms_norm(x, gain, self.eps), x
        else:
            normed, total = self.kernels.add_rms_norm(x, residual, gain, self.eps)
        if normed.requires_grad and not gain.requires_grad:
            recomputable(normed, self._normalize, total, gain if self._settled else gain.clone())  # FSDP2 may free it.
        return normed if residual is None else (normed, total)

    def settle(self) -> None:
        self._settled = True

    def _normalize(self, x: Tensor, gain: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, gain, self.eps)

    def gain(self) -> Tensor:
        return self.weight


class OffsetRMSNorm(RMSNorm):
    """A norm whose weight is stored as its difference from 1."""

    def gain(self) -> Tensor:
        return 1 + self.weight.float()


class SwiGLU(nn.Module):
    def __init__(self, original: Any, kernels: Kernels) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = original.gate_proj, original.up_proj, original.down_proj
        self.kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(self.kernels, x, self.gate_proj, self.up_proj)
        inner = recomputable(self.kernels.swiglu(gate, up), self.kernels.swiglu, gate, up)
        return project(self.kernels, inner, self.down_proj)[0]

    def settle(self) -> None:
        join_frozen(self.gate_proj, self.up_proj)


class Attention(nn.Module):
    """Grouped-query attention with RoPE, and with a norm on each head of q and k if the original has one."""

    interleaved = False

    def __init__(self, original: Any, kernels: Kernels) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = original.q_proj, original.k_proj, original.v_proj
        self.o_proj = original.o_proj
        self.q_norm: Any = getattr(original, "q_norm", None)
        self.k_norm: Any = getattr(original, "k_norm", None)
        self.head_dim, self.scale = original.head_dim, original.scaling
        # Some configs write 0 for no window.
        self.window = getattr(original, "sliding_window", getattr(original.config, "sliding_window", None)) or None
        self.kernels = kernels

    def forward(self, hidden_states: Tensor, *_: Any, row: Row, **__: Any) -> tuple[Tensor, None]:
        projected = project(self.kernels, hidden_states, self.q_proj, self.k_proj, self.v_proj)  # [1, tokens, width]
        q, k, v = (x.squeeze(0).unflatten(1, (-1, self.head_dim)) for x in projected)
        del projected
        if self.q_norm is not None:
            q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)
        q, k, v = rotated(self.kernels, q, k, v, row, self.interleaved)
        out = row.attend(self, q, k, v, scale=self.scale, window=self.window)
        return project(self.kernels, out.flatten(1), self.o_proj)[0].unsqueeze(0), None

    def settle(self) -> None:
        join_frozen(self.q_proj, self.k_proj, self.v_proj)


def no_angles(x: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    """Replaces the forward of the model's table of cosines and sines, which `Attention` does not read."""
    return x.new_empty(0), x.new_empty(0)


class InterleavedAttention(Attention):
    interleaved = True


class Block(nn.Module):
    """A pre-norm block whose first residual add happens inside the second norm."""

    def __init__(self, original: Any, kernels: Kernels) -> None:
        super().__init__()
        self.self_attn, self.mlp = original.self_attn, original.mlp
        self.input_layernorm = original.input_layernorm
        self.post_attention_layernorm = original.post_attention_layernorm
        self.drops_unkept = False
        """Set on the last block, whose MLP then runs only on the positions in `row.kept`."""

    def forward(self, hidden_states: Tensor, *, row: Row, **kwargs: Any) -> Tensor:
        attended, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), row=row, **kwargs)
        if self.drops_unkept and row.kept is not None:
            attended, hidden_states = (x.index_select(1, row.kept) for x in (attended, hidden_states))
        normed, hidden_states = self.post_attention_layernorm(attended, hidden_states)
        return hidden_states + self.mlp(normed)


class Head(nn.Linear):
    """The output layer. The loss is computed inside its forward, where ZeRO-3 has gathered the weight."""

    def __init__(self, original: Any, kernels: Kernels) -> None:
        super().__init__(original.in_features, original.out_features, bias=False, device="meta")
        self.weight = original.weight

    def forward(self, input: Tensor, fused: Callable[[Tensor, Tensor], Any] | None = None) -> Any:
        """The logits, or else `fused(input, weight)`, which need not hold them all."""
        return super().forward(input) if fused is None else fused(input, self.weight)


STAND_INS: tuple[type[nn.Module], ...] = (RMSNorm, OffsetRMSNorm, SwiGLU, Attention, InterleavedAttention, Block)

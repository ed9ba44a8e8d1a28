"""A decoder-only transformer in four variants: GPT-2, Qwen3 ("modern"), CS336's and LightGPT's.

Two things differ from nanoGPT. A block returns its output and the residual stream separately, so that the next norm
can add them and normalise the sum in one pass over memory. And when the model is given targets it returns the loss,
computed by a fused kernel, so that the logits (the largest tensor in training) never exist all at once.
"""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from libs.kernels import DocumentMask, Kernels, training_flops
from libs.parallel import meta_parameters
from libs.pretraining import Attend


class Variant(NamedTuple):
    positions: str  # "learned", "rope" or "none"
    activation: str  # "gelu", "gelu_tanh", "silu" or "swiglu"
    norm_eps: float
    biases: bool = False  # A model with biases uses LayerNorm. One without uses RMSNorm.
    qk_norm: bool = False
    drops_tokens: bool = False  # LightGPT's dropout: it zeroes whole tokens, and only after the feed-forward.


VARIANTS = {
    "modern": Variant("rope", "swiglu", 1e-6, qk_norm=True),
    "gpt2": Variant("learned", "gelu_tanh", 1e-5, biases=True),
    "cs336": Variant("learned", "gelu", 1e-5),
    "lightgpt": Variant("none", "silu", torch.finfo(torch.float32).eps, drops_tokens=True),
}


@dataclass(frozen=True)
class GPTConfig:
    architecture: str
    vocab_size: int
    seq_len: int
    d_model: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    d_ff: int
    dropout: float = 0.0
    attention_dropout: float = 0.0
    tie_embeddings: bool = True
    rope_theta: float = 10_000.0

    @classmethod
    def of(cls, settings: dict[str, Any], vocab_size: int) -> "GPTConfig":
        """The model that a run's settings describe."""
        values: dict[str, Any] = settings | {"vocab_size": vocab_size}
        if values["attention_dropout"] is None:
            values["attention_dropout"] = values["dropout"]
        return cls(**{field.name: values[field.name] for field in fields(cls)})

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.architecture]

    @property
    def head_dim(self) -> int:
        return self.d_model // self.num_heads


class Norm(nn.Module):
    def __init__(self, config: GPTConfig, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, self.eps = kernels, config.variant.norm_eps
        self.weight = nn.Parameter(torch.ones(config.d_model))
        self.bias = nn.Parameter(torch.zeros(config.d_model)) if config.variant.biases else None

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the norm of x + residual, and that sum."""
        if self.bias is not None:
            x = x if residual is None else x + residual
            return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps).to(x.dtype), x
        if residual is None:
            return self.kernels.rms_norm(x, self.weight, self.eps), x
        return self.kernels.add_rms_norm(x, residual, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, config: GPTConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config, self.kernels = config, kernels
        self.heads = [config.num_heads, config.num_kv_heads, config.num_kv_heads]
        self.qkv = nn.Linear(config.d_model, sum(self.heads) * config.head_dim, config.variant.biases)
        self.out = nn.Linear(config.d_model, config.d_model, config.variant.biases)
        if config.variant.qk_norm:
            self.q_norm = nn.Parameter(torch.ones(config.head_dim))
            self.k_norm = nn.Parameter(torch.ones(config.head_dim))

    def forward(self, x: Tensor, position_ids: Tensor, inv_freq: Tensor, attend: Attend) -> Tensor:
        """x: [batch, tokens, d_model]"""
        config, variant = self.config, self.config.variant
        q, k, v = self.qkv(x).unflatten(-1, (-1, config.head_dim)).split(self.heads, dim=2)
        if variant.qk_norm:
            q = self.kernels.rms_norm(q, self.q_norm, variant.norm_eps)
            k = self.kernels.rms_norm(k, self.k_norm, variant.norm_eps)
        if variant.positions == "rope":
            q, k = self.kernels.rope(q, k, position_ids, inv_freq)
        dropout = config.attention_dropout if self.training else 0.0
        # To change attention, change this call: add window=256, for example. It serves training and sampling alike.
        return self.out(attend(self, q, k, v, dropout=dropout).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: GPTConfig, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, self.activation = kernels, config.variant.activation
        self.up = nn.Linear(config.d_model, config.d_ff, config.variant.biases)
        self.out = nn.Linear(config.d_ff, config.d_model, config.variant.biases)
        if self.activation == "swiglu":
            self.gate = nn.Linear(config.d_model, config.d_ff, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.activation == "swiglu":
            return self.out(self.kernels.swiglu(self.gate(x), self.up(x)))
        if self.activation == "gelu_tanh" and "forward" in vars(self.out):  # --fp8 has replaced that layer's matmul.
            return self.out(F.gelu(self.up(x), approximate="tanh"))
        if self.activation == "gelu_tanh":
            return self.kernels.gelu_linear(self.up(x), self.out.weight, self.out.bias)
        return self.out((F.silu if self.activation == "silu" else F.gelu)(self.up(x)))


class Block(nn.Module):
    def __init__(self, config: GPTConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.attention_norm, self.attention = Norm(config, kernels), Attention(config, kernels)
        self.ffn_norm, self.ffn = Norm(config, kernels), FeedForward(config, kernels)

    def forward(
        self, x: Tensor, residual: Tensor | None, position_ids: Tensor, inv_freq: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        drops_tokens, dropout = self.config.variant.drops_tokens, self.config.dropout if self.training else 0.0
        x, residual = self.attention_norm(x, residual)
        x = self.attention(x, position_ids, inv_freq, attend)
        if dropout and not drops_tokens:
            x = F.dropout(x, dropout)
        x, residual = self.ffn_norm(x, residual)
        x = self.ffn(x)
        if dropout:
            x = F.dropout1d(x, dropout) if drops_tokens else F.dropout(x, dropout)
        return x, residual


class GPT(nn.Module):
    """The parameters start on the meta device, so that they can be sharded before they take any memory."""

    inv_freq: Tensor

    def __init__(self, config: GPTConfig, kernels: Kernels, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, self.kernels, self.dtype = config, kernels, dtype
        with meta_parameters():
            self.embedding = _table(config.vocab_size, config.d_model)
            self.positions = _table(config.seq_len, config.d_model) if config.variant.positions == "learned" else None
            self.blocks = nn.ModuleList(Block(config, kernels) for _ in range(config.num_layers))
            self.norm = Norm(config, kernels)
            self.lm_head = None if config.tie_embeddings else nn.Linear(config.d_model, config.vocab_size, bias=False)
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        self.register_buffer("inv_freq", 1 / config.rope_theta**exponents, persistent=False)

    def forward(
        self,
        input_ids: Tensor,
        targets: Tensor | None = None,
        log_probs: bool = False,
        position_ids: Tensor | None = None,
        documents: DocumentMask | None = None,
    ) -> Tensor:
        """input_ids, targets: [batch, tokens]. A micro-batch has `position_ids` and `documents` with --mask_documents.

        Returns the loss summed over the targets that are not -100, or with `log_probs` each target's log-probability,
        [batch, tokens]. Without targets it returns the logits, [batch, tokens, vocab].
        """
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
        hidden = self._hidden(input_ids, position_ids, documents)
        head = self.embedding.weight if self.lm_head is None else self.lm_head.weight
        if targets is not None and log_probs:
            return self.kernels.linear_log_probs(hidden, head, targets)
        if targets is not None:
            return self.kernels.linear_cross_entropy(hidden, head, targets)
        return F.linear(hidden, head)

    def next_logits(self, row: Any) -> Tensor:
        """What `libs.generation` calls. `row` has the new tokens of all its sequences, and their attention's cache."""
        hidden = self._hidden(row.input_ids[None], row.position_ids, row)[0, row.target_positions]
        return F.linear(hidden, self.embedding.weight) if self.lm_head is None else self.lm_head(hidden)

    def _hidden(self, input_ids: Tensor, position_ids: Tensor, row: Any = None) -> Tensor:
        x = self.embedding(input_ids)
        if self.positions is not None:
            x = x + self.positions(position_ids)
        x, residual = x.to(self.dtype), None
        if self.config.dropout and not self.config.variant.drops_tokens:
            x = F.dropout(x, self.config.dropout, self.training)
        attend = Attend(self.kernels, row)
        for block in self.blocks:
            x, residual = block(x, residual, position_ids, self.inv_freq, attend)
            attend.check()
        return self.norm(x, residual)[0]

    def init_std(self, name: str) -> float:
        """The standard deviation of the initial weights of the matrix called `name`."""
        std = 0.02 if self.config.architecture != "modern" else 0.5 * self.config.d_model**-0.5
        # Each block adds to the residual stream twice. This keeps its variance from growing with depth.
        return std * (2 * self.config.num_layers) ** -0.5 if name.endswith("out.weight") else std

    def flops_per_token(self) -> float:
        """The work of training on one token, for the `mfu` metric."""
        config = self.config
        matrices = sum(p.numel() for p in self.blocks.parameters() if p.ndim == 2) + config.vocab_size * config.d_model
        return training_flops(matrices, attention_width=config.num_layers * config.d_model, seq_len=config.seq_len)


def _table(rows: int, width: int) -> nn.Embedding:
    # The usual constructor would draw values, which on the meta device costs a second of imports.
    return nn.Embedding.from_pretrained(torch.empty(rows, width, device="meta"), freeze=False)

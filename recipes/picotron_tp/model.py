"""Llama in plain PyTorch, with transformers' parameter names. It is also Qwen3, which normalises the queries and keys,
and Qwen3-MoE, which has experts.py's mixture in place of the MLP.

Nothing here knows about ranks: parallelize.py replaces some of the modules afterwards. Three choices make that
possible. The number of heads is worked out from a tensor's width, so tensor parallelism can give a rank fewer heads.
Positions are an argument, so context parallelism can give a rank part of a sequence. And a `Llama` can hold only some
of the layers, so that it can be one stage of a pipeline.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from balance import Balance
from experts import Mixture, has_experts, local_weight
from libs.kernels import DocumentMask, Kernels
from libs.pretraining import Attend
from libs.training import Loss

Config = Any  # transformers' LlamaConfig, Qwen3Config or Qwen3MoeConfig.


class RMSNorm(nn.Module):
    def __init__(self, config: Config, kernels: Kernels, width: int | None = None) -> None:
        super().__init__()
        self.kernels, self.eps = kernels, config.rms_norm_eps
        self.weight = nn.Parameter(torch.ones(width or config.hidden_size))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.kernels.rms_norm(hidden, local_weight(self.weight), self.eps)

    def of_sum(self, update: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of `hidden + update`, and that sum, in one pass over memory."""
        return self.kernels.add_rms_norm(update, hidden, local_weight(self.weight), self.eps)


class Rotary(nn.Module):
    """Half-split RoPE, at the frequencies that the config's scaling (Llama 3's, linear or YaRN) gives."""

    inv_freq: Tensor

    def __init__(self, config: Config, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, self.scale = kernels, 1.0
        rope = config.rope_parameters
        with torch.device("cpu"):  # No checkpoint holds the frequencies, so they must never be on the meta device.
            if rope["rope_type"] == "default":
                inv_freq = 1.0 / rope["rope_theta"] ** (torch.arange(0, config.head_dim, 2) / config.head_dim)
            else:
                from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

                inv_freq, self.scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        self.register_buffer("inv_freq", inv_freq, persistent=False)

    def forward(self, q: Tensor, k: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.kernels.rope(q, k, position_ids, self.inv_freq, scale=self.scale)


class Attention(nn.Module):
    def __init__(self, config: Config, kernels: Kernels) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        q_width = config.num_attention_heads * config.head_dim
        kv_width = config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, q_width, config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, kv_width, config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, kv_width, config.attention_bias)
        self.o_proj = nn.Linear(q_width, config.hidden_size, config.attention_bias)
        has_norms = config.model_type != "llama"
        self.q_norm = RMSNorm(config, kernels, config.head_dim) if has_norms else nn.Identity()
        self.k_norm = RMSNorm(config, kernels, config.head_dim) if has_norms else nn.Identity()
        self.rotary = Rotary(config, kernels)

    def forward(self, hidden: Tensor, position_ids: Tensor, attend: Attend) -> Tensor:
        q = self.q_proj(hidden).unflatten(-1, (-1, self.head_dim))  # [rows, seq, heads, head_dim]
        k = self.k_proj(hidden).unflatten(-1, (-1, self.head_dim))
        v = self.v_proj(hidden).unflatten(-1, (-1, self.head_dim))
        q, k = self.rotary(self.q_norm(q), self.k_norm(k), position_ids)
        # To change attention, change this call: add window=256, for example. It serves every layout, and sampling.
        return self.o_proj(attend(self, q, k, v).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: Config, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, bias = kernels, getattr(config, "mlp_bias", False)
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.kernels.swiglu(self.gate_proj(hidden), self.up_proj(hidden)))


class Block(nn.Module):
    def __init__(self, config: Config, kernels: Kernels, layer: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config, kernels)
        self.self_attn = Attention(config, kernels)
        self.post_attention_layernorm = RMSNorm(config, kernels)
        self.mlp = Mixture(config, kernels) if has_experts(config, layer) else MLP(config, kernels)

    def forward(self, hidden: Tensor, position_ids: Tensor, attend: Attend) -> tuple[Tensor, Tensor | None]:
        """Returns the new `hidden` and, if the block has experts, the sums of its routing."""
        attended = self.self_attn(self.input_layernorm(hidden), position_ids, attend)
        normed, hidden = self.post_attention_layernorm.of_sum(attended, hidden)
        update, sums = self.mlp(normed) if isinstance(self.mlp, Mixture) else (self.mlp(normed), None)
        return hidden + update, sums


class Head(nn.Linear):
    def __init__(self, config: Config, kernels: Kernels) -> None:
        super().__init__(config.hidden_size, config.vocab_size, bias=False)
        self.kernels = kernels

    def forward(self, hidden: Tensor, targets: Tensor | None = None, log_probs: bool = False) -> Tensor:
        if targets is None:
            return F.linear(hidden, self.weight)
        if log_probs:
            return self.kernels.linear_log_probs(hidden, self.weight, targets)
        return self.kernels.linear_cross_entropy(hidden, self.weight, targets)


class Llama(nn.Module):
    """The whole model, or a pipeline stage: `layers`, after the embedding if `first`, before the head if `last`."""

    def __init__(
        self,
        config: Config,
        kernels: Kernels,
        dtype: torch.dtype = torch.float32,
        layers: range | None = None,
        first: bool = True,
        last: bool = True,
    ) -> None:
        super().__init__()
        self.kernels, self.dtype, self.first, self.last = kernels, dtype, first, last
        self.config, self.tied = config, last and config.tie_word_embeddings
        self.balance: Balance | None = None
        self.ring: Any = None  # Context parallelism sets this.
        self.model: Any = nn.Module()
        # With tied embeddings, the last stage needs its own copy of the embedding. It gets the same name as the first
        # stage's, so that initialising, loading and saving treat the two copies as one weight.
        if first or self.tied:
            self.model.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        layers = range(config.num_hidden_layers) if layers is None else layers
        self.model.layers = nn.ModuleDict({str(index): Block(config, kernels, index) for index in layers})
        if last:
            self.model.norm = RMSNorm(config, kernels)
            self.lm_head: Any = Head(config, kernels)
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.tied:
            self.lm_head.weight = self.model.embed_tokens.weight

    def blocks(self) -> list[Any]:
        return list(self.model.layers.values())

    def forward(
        self,
        input_ids: Tensor,
        targets: Tensor | None = None,
        position_ids: Tensor | None = None,
        hidden: Tensor | None = None,
        log_probs: bool = False,
        logits: bool = False,
        documents: DocumentMask | None = None,
    ) -> Tensor | Loss:
        """The loss summed over `targets` [rows, seq], or their `log_probs`. With `logits` or no targets, the logits.

        Every pipeline stage but the first starts from `hidden`, and every stage but the last returns `hidden`. While
        a mixture of experts trains with a balance loss, the result is wrapped in a `Loss` that has that penalty.
        """
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
        hidden, routing = self._layers(input_ids, hidden, position_ids, documents)
        output = self.lm_head(self.model.norm(hidden), None if logits else targets, log_probs) if self.last else hidden
        if not (routing and self.balance and self.training):
            return output
        assert targets is not None, "Balancing needs the targets, to tell padding from text. Pass logits=True too."
        return self.balance.add_to(output, routing, is_real=(targets != -100).any(1))

    def next_logits(self, row: Any) -> Tensor:
        """What `libs.generation` calls. `row` has the new tokens of all its sequences, and their attention's cache."""
        hidden, _ = self._layers(row.input_ids[None], None, row.position_ids, row)
        return self.lm_head(self.model.norm(hidden[0, row.target_positions]))

    def _layers(
        self, input_ids: Tensor, hidden: Tensor | None, position_ids: Tensor, row: Any
    ) -> tuple[Tensor, dict[int, Tensor]]:
        if self.first:
            hidden = self.model.embed_tokens(input_ids).to(self.dtype)
        assert hidden is not None
        attend = Attend(self.kernels, row, self.ring)
        routing: dict[int, Tensor] = {}
        for layer, block in self.model.layers.items():
            hidden, sums = block(hidden, position_ids, attend)
            attend.check()
            routing |= {} if sums is None else {int(layer): sums}
        return hidden, routing

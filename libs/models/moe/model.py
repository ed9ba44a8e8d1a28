"""A mixture-of-experts (MoE) language model in which only selected experts train.

It takes any model whose experts have a gate, an up and a down projection, behind a top-k router. mixture.py finds them.
"""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from libs.errors import UserError
from libs.kernels import Kernels, training_flops
from libs.models.causal_lm import CausalLM
from libs.models.esft.selection import ExpertConfig
from libs.models.layers import Row
from libs.models.moe.experts import ONE_RANK, Experts
from libs.models.moe.mixture import MoeLayer
from libs.models.pretrained import Pretrained
from libs.parallel import allocate, round_unbiased
from libs.parallel.mesh import Axis

EXPERT_KEY = re.compile(r"(.*\.layers\.(\d+)\.mlp)\.experts\.(\d+)\.((gate|up|down)_proj\.(weight|bias))")
"""Matches the adapter key of a routed expert's tensor, such as `model.layers.3.mlp.experts.17.gate_proj.weight`."""
_FAMILIES = "DeepSeek-V2 or V3, Qwen3-MoE, Qwen3.5-MoE, gpt-oss, GLM-4-MoE, Mixtral or Granite MoE"


def adapter_key(parameter_name: str) -> str:
    """The name of a weight in an ESFT adapter. This is DeepSeek's name for it, whatever the model's family."""
    return parameter_name.replace(".block_sparse_moe.", ".mlp.")


def is_shared_expert(key: str) -> bool:
    return ".shared_expert" in key or ".shared_mlp." in key


class MoeLM(CausalLM):
    """A `CausalLM` whose experts run through the grouped kernel, spread over the ranks of `ep`.

    The model starts frozen and on the meta device. `load` reads only the weights that are still on the meta device.
    So the usual order is `load`, `score_experts`, `select`, and `load` again, which reads just the selected weights.
    """

    def __init__(
        self,
        config: Any,
        kernels: Kernels,
        *,
        ep: Axis = ONE_RANK,
        dtype: torch.dtype = torch.float32,
        seq_len: int = 2048,
    ) -> None:
        super().__init__(config, kernels, dtype=dtype, seq_len=seq_len)
        self.requires_grad_(False)
        self.selection: ExpertConfig | None = None
        self._ep = ep
        self._experts: dict[int, tuple[str, Experts]] = {}
        self._stored_shapes = {name: parameter.shape for name, parameter in self.named_parameters()}
        routers = [self._spread_layer(index, layer) for index, layer in self.mixture.layers.items()]
        if not self._experts:
            raise UserError(
                f"This {config.model_type} model is dense: it has no experts to choose from. Give a mixture of "
                f"experts, such as {_FAMILIES}, or fine-tune this one with the sft_llama_fsdp recipe."
            )
        if self.path == "stock" and ep.size > 1:
            raise UserError(
                f"This {config.model_type} model runs one sequence at a time, so its ranks cannot exchange tokens in "
                "step. Use --ep_size 1."
            )
        if self.path != "stock" and (last := self._experts.get(len(self.blocks) - 1)):
            block = self.blocks[-1]
            block.forward = partial(_on_kept_tokens, last[1], block.forward)  # type: ignore[method-assign]
        routing = {parameter for router in routers for parameter in router.parameters()}
        for parameter in self.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter in routing else dtype)

    @property
    def expert_counts(self) -> dict[int, int]:
        """The number of routed experts in each MoE layer, by the layer's index."""
        return {layer: experts.count for layer, (_, experts) in self._experts.items()}

    @property
    def expert_names(self) -> list[str]:
        """The names of the parameters that no other rank of this expert-parallel group holds."""
        return [name for path, experts in self._experts.values() for name, _ in experts.named_parameters(path)]

    @property
    def has_shared_experts(self) -> bool:
        return any(is_shared_expert(name) for name, _ in self.named_parameters())

    @property
    def routers_train(self) -> bool:
        return bool(self.selection and self.selection.non_expert_modules)

    @property
    def balance_weight(self) -> float:
        """The weight that the model's config gives to `balance_loss`."""
        return self.mixture.balance_weight

    def select(self, selection: ExpertConfig, source: str = "The expert config") -> None:
        """Unfreeze the weights in `selection`. They become fp32, and have no values until the next `load`."""
        if self.selection is not None:
            raise RuntimeError("select() can be called only once. Build a new model for another selection.")
        selection.check(self.expert_counts, self.has_shared_experts, source)
        # DeepSeek's loader looks up every MoE layer in the config, so a layer with no trained expert is listed too.
        every_layer = {layer: selection.experts.get(layer, []) for layer in self.expert_counts}
        self.selection, routed = selection.model_copy(update={"experts": every_layer}), set(self.expert_names)
        for name, parameter in self.named_parameters():
            wanted = selection.shared_experts if is_shared_expert(name) else selection.non_expert_modules
            if wanted and name not in routed:
                # The frozen value may have been rounded to the compute type, so it is read again.
                torch.utils.swap_tensors(parameter, nn.Parameter(torch.empty(parameter.shape, device="meta")))
        for layer, ids in selection.experts.items():
            self._experts[layer][1].unfreeze(ids)

    @torch.no_grad()
    def load(self, base: Pretrained, device: torch.device, trained: Mapping[str, Tensor] | None = None) -> None:
        """Read what is still on the meta device: from `trained`, by adapter key, if it is there, else from `base`."""
        for name, shape in self._stored_shapes.items():
            base.require_parameter(name, shape)
        empty = {name: parameter for name, parameter in self.named_parameters() if parameter.is_meta}
        allocate(self, device)
        layers, routers = dict(self._experts.values()), {layer.router for layer in self.mixture.layers.values()}
        for name, parameter in empty.items():
            path = f"{name.partition('.experts.')[0]}.experts"
            if trained and adapter_key(name) in trained:
                value = trained[adapter_key(name)]  # Routers and norms compute in fp32, and the rest in `dtype`.
                in_fp32 = name.rpartition(".")[0] in routers or (value.ndim == 1 and path not in layers)
                parameter.copy_(value if in_fp32 else round_unbiased(name, value, self.dtype))
            elif path in layers:
                for piece, value in layers[path].values(name[len(path) + 1 :], partial(_read_expert, base, path)):
                    piece.copy_(value)
            else:
                parameter.copy_(base.read_parameter(name))
        for name, buffer in self.named_buffers():
            if (stored := base.find_parameter(name)) is not None:
                buffer.copy_(stored)

    def trained_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every weight that trains on any rank, by adapter key."""
        routed = set(self.expert_names)
        shapes = {n: tuple(p.shape) for n, p in self.named_parameters() if p.requires_grad and n not in routed}
        for path, experts in self._experts.values():
            for expert in experts.trained:
                shapes |= {f"{path}.{expert}.{key}": shape for key, shape in experts.shapes.items()}
        return {adapter_key(name): shape for name, shape in shapes.items()}

    def flops_per_token(self) -> float:
        """`training_flops` for one token and the experts it visits. Attention, which depends on length, is left out."""
        layer_of = {parameter: index for index, block in enumerate(self.blocks) for parameter in block.parameters()}
        routed = {parameter for _, experts in self._experts.values() for parameter in experts.parameters()}
        lookup = self.get_submodule(self.embedding_name).weight
        work = [
            (layer_of.get(p, len(self.blocks)), float(p.numel()), float(p.requires_grad))
            for p in self.parameters()
            if p.ndim > 1 and p not in routed and (p is not lookup or p is self.get_submodule(self.head_name).weight)
        ]
        for layer, (_, experts) in self._experts.items():
            size = 3 * self.mixture.layers[layer].top_k * experts.inner * experts.width
            work.append((layer, size, len(experts.trained) / experts.count))
        lowest = min((layer for layer, _, trained in work if trained), default=math.inf)
        return sum(
            training_flops(size * trained, size * (1 - trained))
            if layer >= lowest
            else training_flops(0, forward_only=size)
            for layer, size, trained in work
        )

    def describe_selection(self) -> str:
        """For the log: what trains, and how the trained experts fall on the ranks."""
        layers = [experts for _, experts in self._experts.values()]
        counts = [len(experts.trained) for experts in layers]
        text = (
            f"Training {sum(counts):,} of {sum(self.expert_counts.values()):,} routed experts "
            f"({min(counts)} to {max(counts)} in a layer)"
        )
        text += ", the shared experts" * bool(self.selection and self.selection.shared_experts)
        text += ", and all that is not an expert" * self.routers_train
        if self._ep.size > 1:
            owners = [expert // experts.per_rank for experts in layers for expert in experts.trained]
            spread = ", ".join(f"rank {rank}: {owners.count(rank)}" for rank in range(self._ep.size))
            text += f". Trained experts in each expert-parallel group: {spread}"
        return text + "."

    def _spread_layer(self, index: int, layer: MoeLayer) -> nn.Module:
        """Keep this rank's share of the layer's experts, and return its router."""
        router: Any = self.get_submodule(layer.router) if layer.router else None
        experts, count = cast(Experts, self.get_submodule(layer.experts)), layer.num_experts
        known = EXPERT_KEY.fullmatch(adapter_key(f"{layer.experts}.0.down_proj.weight"))
        if not (known and layer.router and _is_plain_router(router) and layer.layout and layer.layout.gated):
            raise UserError(
                f"The MoE layers of this {self.config.model_type} model are not gated MLPs behind a plain top-k "
                f"router, so single experts cannot be trained. Use {_FAMILIES}, or fine-tune this model with the "
                "sft_llama_fsdp recipe."
            )
        if count % self._ep.size:
            fitting = ", ".join(str(size) for size in range(1, count + 1) if count % size == 0)
            raise UserError(f"--ep_size {self._ep.size} does not divide the {count} experts. Use one of {fitting}.")
        experts.spread(self._ep)
        self._experts[index] = layer.experts, experts
        router.forward = partial(_in_float32, router.forward)
        return router


def _in_float32(route: Callable[..., Any], hidden: Tensor, *others: Tensor) -> Any:
    """A router's forward. Rounding its logits would send tokens to other experts than those that were selected."""
    with torch.autocast(hidden.device.type, enabled=False):
        return route(hidden.float(), *others)


def _read_expert(base: Pretrained, path: str, stack: str, expert: int) -> Tensor:
    return base.read_parameter(f"{path}.{stack}", (slice(expert, expert + 1),))[0]


def _on_kept_tokens(experts: Experts, forward: Callable[..., Any], *args: Any, row: Row, **kwargs: Any) -> Any:
    """The last block's forward, whose experts run only on the tokens that have a loss. Its router still sees them all.

    This is not a hook, because a block that is recomputed in backward must find its own micro-batch's tokens again.
    """
    experts.kept = row.kept
    return forward(*args, row=row, **kwargs)


def _is_plain_router(router: Any) -> bool:
    return hasattr(router, "top_k") and hasattr(router, "weight") and not list(router.children())

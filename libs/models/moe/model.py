"""A mixture-of-experts (MoE) language model in which only selected experts train.

It takes any model whose experts have a gate, an up and a down projection, behind a top-k router. mixture.py finds them.
"""

import copy
import logging
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from libs.errors import UserError
from libs.kernels import Kernels, training_flops
from libs.models.causal_lm import CausalLM
from libs.models.esft.selection import ExpertConfig
from libs.models.layers import Row
from libs.models.moe import storage as moe_storage
from libs.models.moe.grouped import Part
from libs.models.moe.layers import Experts, Router
from libs.models.moe.mixture import MoeLayer
from libs.models.moe.storage import EXPERT_KEY, adapter_key, is_shared_expert
from libs.models.pretrained import Pretrained
from libs.parallel import Axis, allocate

logger = logging.getLogger(__name__)

_ALONE = Axis((0,), 0, None)
_FAMILIES = "DeepSeek-V2 or V3, Qwen3-MoE, Qwen3.5-MoE, gpt-oss, GLM-4-MoE, Mixtral or Granite MoE"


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
        ep: Axis = _ALONE,
        dtype: torch.dtype = torch.float32,
        seq_len: int = 2048,
    ) -> None:
        super().__init__(_with_deepseek_yarn(config), kernels, dtype=dtype, seq_len=seq_len)
        self.requires_grad_(False)
        self.selection: ExpertConfig | None = None
        self._ep = ep
        self._experts: dict[int, tuple[str, Experts]] = {}
        self._routers: list[Router] = []
        for index, layer in self.mixture.layers.items():
            self._replace_layer(index, layer)
        self.mixture.watch(self)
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
        routing = {parameter for router in self._routers for parameter in router.parameters()}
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
    def expert_parts(self) -> dict[str, Part]:
        """Where each tensor of an expert lies in its layer's stacks."""
        return next(iter(self._experts.values()))[1].parts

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
        given = trained or {}

        def read(key: str, shape: torch.Size) -> Tensor:
            return given[key] if key in given else moe_storage.read(base, key, shape, self.expert_parts)

        self.fill(read, device)
        for name, buffer in self.named_buffers():
            if place := moe_storage.locate(base, adapter_key(name), {}):
                buffer.copy_(base.read(place.name))

    @torch.no_grad()
    def fill(self, read: Callable[[str, torch.Size], Tensor], device: torch.device) -> None:
        """Give each weight that is still on the meta device the value `read(adapter key, shape)`."""
        empty = {name: parameter for name, parameter in self.named_parameters() if parameter.is_meta}
        stacked = [(path, experts) for path, experts in self._experts.values() if experts.stacks["down_proj"].is_meta]
        allocate(self, device)
        stacks = {stack for _, experts in stacked for stack in experts.stacks.values()}
        targets: list[tuple[str, Tensor]] = [(name, weight) for name, weight in empty.items() if weight not in stacks]
        targets += [(f"{path}.{name}", view) for path, experts in stacked for name, view in experts.frozen_matrices()]
        for name, target in targets:
            target.copy_(read(adapter_key(name), target.shape))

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
        for router, (layer, (_, experts)) in zip(self._routers, self._experts.items(), strict=True):
            size = 3 * router.top_k * experts.inner * experts.width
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

    def _replace_layer(self, index: int, layer: MoeLayer) -> None:
        router, count = self.get_submodule(layer.router) if layer.router else None, layer.num_experts
        original = self.get_submodule(layer.experts)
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
        normalizes = _deepseek_v2_normalizes(self.config)
        if normalizes and not self._routers:
            _warn_of_difference("norm_topk_prob")
        self._routers.append(Router(router, normalizes))
        self._experts[index] = layer.experts, Experts(original, self.kernels, self._ep, self.dtype)
        self.set_submodule(layer.router, self._routers[-1])
        self.set_submodule(layer.experts, self._experts[index][1])


def _on_kept_tokens(experts: Experts, forward: Callable[..., Any], *args: Any, row: Row, **kwargs: Any) -> Any:
    """The last block's forward, whose experts run only on the tokens that have a loss. Its router still sees them all.

    This is not a hook, because a block that is recomputed in backward must find its own micro-batch's tokens again.
    """
    experts.kept = row.kept
    return forward(*args, row=row, **kwargs)


def _is_plain_router(router: Any) -> bool:
    return hasattr(router, "top_k") and hasattr(router, "weight") and not list(router.children())


def _deepseek_v2_normalizes(config: Any) -> bool:
    """DeepSeek's own code divides the chosen weights by their sum, in place of scaling them."""
    return config.model_type == "deepseek_v2" and bool(config.norm_topk_prob) and config.num_experts_per_tok > 1


def _with_deepseek_yarn(config: Any) -> Any:
    """DeepSeek's own code reads a missing `mscale` as 1 and `mscale_all_dim` as 0. transformers then drops both."""
    rope = getattr(config, "rope_parameters", None) or {}
    if not config.model_type.startswith("deepseek_v") or rope.get("rope_type") != "yarn":
        return config
    mscale, all_dim, factor = rope.get("mscale") or 1, rope.get("mscale_all_dim") or 0, rope.get("factor") or 1
    agrees = (rope.get("mscale") and all_dim) or (mscale == 1 and not all_dim)
    if agrees or factor <= 1 or rope.get("attention_factor") is not None:
        return config
    _warn_of_difference("mscale" if rope.get("mscale") else "mscale_all_dim")
    config, growth = copy.deepcopy(config), 0.1 * math.log(factor)
    config.rope_parameters["attention_factor"] = (1 + growth * mscale) / (1 + growth * all_dim)
    return config


def _warn_of_difference(key: str) -> None:
    logger.warning(
        "This config's %s is applied as DeepSeek's own code applies it. transformers' built-in model ignores it, "
        "so serve the result with code that does not.",
        key,
    )

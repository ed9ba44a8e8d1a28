"""A mixture-of-experts (MoE) language model in which only selected experts train.

An MoE layer is recognised by its structure, not by the model's family: it has a router beside stacked `gate_up_proj`
and `down_proj` weights. In transformers, DeepSeek-V2 and V3, Qwen3-MoE, Mixtral, OLMoE and Granite are all built so.
"""

import copy
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from libs.errors import UserError
from libs.kernels import Kernels, training_flops
from libs.kernels.expert_mlp import op as expert_mlp
from libs.models.causal_lm import CausalLM
from libs.models.esft.selection import ExpertConfig
from libs.models.layers import Row
from libs.models.moe import storage as moe_storage
from libs.models.moe.layers import PROJECTIONS, Experts, Route, Router
from libs.models.moe.storage import adapter_key, is_shared_expert
from libs.models.pretrained import Pretrained
from libs.parallel import Axis, allocate

logger = logging.getLogger(__name__)

_ALONE = Axis((0,), 0, None)
_DEEPSEEK_BALANCE_WEIGHT = 0.001
_FAMILIES = "DeepSeek-V2 or V3, Qwen3-MoE, Mixtral, OLMoE or Granite MoE"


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
        for name, module in list(self.named_modules()):
            if name.endswith(".experts"):
                self._replace_mixture(name, module, kernels)
        if not self._experts:
            raise UserError(
                f"This {config.model_type} model is dense: it has no experts to choose from. Give a mixture of "
                f"experts, such as {_FAMILIES}, or fine-tune this one with the sft_llama_fsdp recipe."
            )
        if last := self._experts.get(len(self.blocks) - 1):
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
    def has_shared_experts(self) -> bool:
        return any(is_shared_expert(name) for name, _ in self.named_parameters())

    @property
    def routers_train(self) -> bool:
        return bool(self.selection and self.selection.non_expert_modules)

    @property
    def balance_weight(self) -> float:
        """The weight that the model's config gives to `balance_loss`."""
        if getattr(self.config, "aux_loss_alpha", None) is not None:
            return self.config.aux_loss_alpha
        if getattr(self.config, "router_aux_loss_coef", None) is not None:
            # transformers' loss is a mean over layers, and its fractions add up to top_k instead of to 1.
            return self.config.router_aux_loss_coef * self._routers[0].top_k / len(self._routers)
        return _DEEPSEEK_BALANCE_WEIGHT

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
        self.fill(lambda key, shape: given[key] if key in given else moe_storage.read(base, key, shape), device)
        for name, buffer in self.named_buffers():
            if place := moe_storage.locate(base, adapter_key(name)):
                buffer.copy_(base.read(place.name))

    @torch.no_grad()
    def fill(self, read: Callable[[str, torch.Size], Tensor], device: torch.device) -> None:
        """Give each weight that is still on the meta device the value `read(adapter key, shape)`."""
        empty = {name: parameter for name, parameter in self.named_parameters() if parameter.is_meta}
        stacked = [(path, experts) for path, experts in self._experts.values() if experts.stacks[0].is_meta]
        allocate(self, device)
        stacks = {stack for _, experts in stacked for stack in experts.stacks}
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
                shapes |= {f"{path}.{expert}.{n}.weight": s for n, s in zip(PROJECTIONS, experts.shapes, strict=True)}
        return {adapter_key(name): shape for name, shape in shapes.items()}

    @contextmanager
    def recording(self) -> Iterator[dict[int, Route]]:
        """Gives a dictionary that a forward pass fills with each layer's routing."""
        routes: dict[int, Route] = {}
        for router in self._routers:
            router.routes = routes
        try:
            yield routes
        finally:
            for router in self._routers:
                router.routes = None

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
        for router, (_, experts) in zip(self._routers, self._experts.values(), strict=True):
            size = 3 * router.top_k * experts.inner * experts.width
            work.append((router.layer, size, len(experts.trained) / experts.count))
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

    def _replace_mixture(self, name: str, original: nn.Module, kernels: Kernels) -> None:
        block = self.get_submodule(name.removesuffix(".experts"))
        router_name = next((child for child in ("gate", "router") if hasattr(block, child)), "")
        router, layer = getattr(block, router_name, None), re.search(r"\.layers\.(\d+)\.", name)
        if not (layer and _is_plain_router(router) and _is_stacked_swiglu(original)):
            raise UserError(
                f"The experts of this {self.config.model_type} model are not bias-free SwiGLU behind a top-k router, "
                f"so they cannot be trained here. Use {_FAMILIES}."
            )
        count = original.down_proj.shape[0]  # type: ignore[index]
        if count % self._ep.size:
            fitting = ", ".join(str(size) for size in range(1, count + 1) if count % size == 0)
            raise UserError(f"--ep_size {self._ep.size} does not divide the {count} experts. Use one of {fitting}.")
        normalizes = _deepseek_v2_normalizes(self.config)
        if normalizes and not self._routers:
            _warn_of_difference("norm_topk_prob")
        self._routers.append(Router(router, int(layer[1]), normalizes))
        self._experts[int(layer[1])] = name, Experts(original, kernels, self._ep, self.dtype)
        block.add_module(router_name, self._routers[-1])
        block.add_module("experts", self._experts[int(layer[1])][1])


def _on_kept_tokens(experts: Experts, forward: Callable[..., Any], *args: Any, row: Row, **kwargs: Any) -> Any:
    """The last block's forward, whose experts run only on the tokens that have a loss. Its router still sees them all.

    This is not a hook, because a block that is recomputed in backward must find its own micro-batch's tokens again.
    """
    experts.kept = row.kept
    return forward(*args, row=row, **kwargs)


def _is_plain_router(router: Any) -> bool:
    return hasattr(router, "top_k") and hasattr(router, "weight") and not list(router.children())


def _is_stacked_swiglu(experts: nn.Module) -> bool:
    """Whether the module computes what the grouped kernel does. Both are run on small random weights."""
    shapes = {name: parameter.shape for name, parameter in experts.named_parameters()}
    if shapes.keys() != {"gate_up_proj", "down_proj"}:
        return False
    count, generator = shapes["down_proj"][0], torch.Generator().manual_seed(0)
    # Large enough for a clamp on the activation to show.
    hidden, routing, gate_up, down = (
        4 * torch.randn(shape, generator=generator) for shape in ((5, 6), (5, 1), (count, 8, 6), (count, 6, 4))
    )
    expert_ids = torch.randint(count, (5, 1), generator=generator)
    try:
        weights = {"gate_up_proj": gate_up, "down_proj": down}
        actual = torch.func.functional_call(experts, weights, (hidden, expert_ids, routing))
        expected = expert_mlp.reference(hidden, expert_ids, routing, gate_up, down)
        return bool((actual - expected).norm() <= 1e-5 * expected.norm())
    except (RuntimeError, TypeError):
        return False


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

"""The MoE layers of a model: finding them, giving them faster experts, and recording what their routers decide.

An MoE layer is recognised by its structure, not by the model's family. It is a module with a child called `experts`,
whose weights are stacked, beside a router called `gate` or `router` that returns logits, weights and expert ids.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from libs.data.forest import Forest, branch_of_tokens
from libs.kernels import Kernels
from libs.models.moe.experts import Experts, InputScaledMixture
from libs.models.moe.grouped import Layout, layout_of

_DEEPSEEK_BALANCE_WEIGHT = 0.001


class Route(NamedTuple):
    """What one layer's router decided for the tokens of a forward pass."""

    logits: Tensor
    """[tokens, experts]"""
    weights: Tensor
    """[tokens, top_k] The weights by which the experts' outputs are multiplied."""
    expert_ids: Tensor
    """[tokens, top_k]"""
    sigmoid: bool
    """Whether the router scores each expert by itself, as DeepSeek-V3's does, instead of by a softmax."""
    softmaxed: bool
    """Whether the router has applied the softmax to `logits` already."""

    @property
    def probabilities(self) -> Tensor:
        """[tokens, experts] Each row sums to 1."""
        if self.softmaxed:
            return self.logits
        return (nn.functional.logsigmoid(self.logits) if self.sigmoid else self.logits).softmax(1)


class MoeLayer(NamedTuple):
    experts: str
    """The name of the module that holds the experts."""
    router: str | None
    """The router's name, or None if it does not return logits, weights and expert ids."""
    num_experts: int
    top_k: int
    layout: Layout | None
    """None if the experts still run through transformers' own code."""
    sigmoid: bool
    softmaxed: bool


class Mixture:
    """The MoE layers of `model`, whose experts are replaced in place. For a dense model, `layers` is empty."""

    def __init__(self, model: Any, kernels: Kernels) -> None:
        self.config = model.config
        self.layers: dict[int, MoeLayer] = {}
        """By the index of the layer's block."""
        self._routes: dict[int, Route] | None = None
        self._needs_gradients = self._has_recorded_gradients = False
        self._hooks: list[Any] = []
        for name, block in list(model.named_modules()):
            stack = getattr(getattr(block, "experts", None), "down_proj", None)
            if isinstance(stack, Tensor) and stack.ndim == 3 and (index := re.search(r"\.(\d+)(\.|$)", name)):
                with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
                    self.layers[int(index[1])] = _take_over(model, name, len(stack), kernels)
        self.watch(model)

    @property
    def can_record(self) -> bool:
        return bool(self.layers) and all(layer.router for layer in self.layers.values())

    @property
    def balance_weight(self) -> float:
        """The weight that the model's config gives to `balance_loss`."""
        if getattr(self.config, "aux_loss_alpha", None) is not None:
            return self.config.aux_loss_alpha
        if getattr(self.config, "router_aux_loss_coef", None) is not None:
            # transformers' loss is a mean over layers, and its fractions add up to top_k instead of to 1.
            return self.config.router_aux_loss_coef * next(iter(self.layers.values())).top_k / len(self.layers)
        return _DEEPSEEK_BALANCE_WEIGHT

    def share_used(self, parameter_name: str) -> float:
        """The fraction of a parameter that one token passes through."""
        inside = (layer for layer in self.layers.values() if parameter_name.startswith(f"{layer.experts}."))
        return next((layer.top_k / layer.num_experts for layer in inside), 1.0)

    def describe(self) -> str:
        """For the end of the log's line about the model."""
        ways = Counter(
            "transformers' loop" if layout is None else "the fused kernel" if layout.fused else "grouped matmuls"
            for layout in (layer.layout for layer in self.layers.values())
        )
        return "".join(f"; the experts of {count} layers run in {way}" for way, count in ways.items())

    def watch(self, model: nn.Module) -> None:
        """Hook the routers, for `recording`. Call it again after replacing or wrapping a router."""
        for hook in self._hooks:
            hook.remove()
        routers = {index: model.get_submodule(layer.router) for index, layer in self.layers.items() if layer.router}
        self._hooks = [router.register_forward_hook(partial(self._on_route, at)) for at, router in routers.items()]

    @contextmanager
    def recording(self) -> Iterator[dict[int, Route]]:
        """Gives a dictionary that a forward pass fills with each layer's routing.

        If gradients are on when the recording starts, passes without gradients (a reference model's) are left out.
        """
        self._routes, self._needs_gradients = {}, torch.is_grad_enabled()
        self._has_recorded_gradients |= self._needs_gradients
        try:
            yield self._routes
        finally:
            self._routes = None

    def join_branches(self, forest: Forest) -> None:
        """After one pass for each branch of `forest`, rearrange the recording as if the forest had run in one pass."""
        if not self._routes or self._skips_this_pass():
            return
        rows = forest.position_ids
        if len(forest.branch_ends):
            lengths = forest.branch_lengths.clamp(min=2)  # The stock path runs a single token twice.
            rows = rows + (lengths.cumsum(0) - lengths)[branch_of_tokens(forest)]
        for index, (logits, weights, expert_ids, *kind) in self._routes.items():
            self._routes[index] = Route(logits[rows], weights[rows], expert_ids[rows], *kind)

    def _skips_this_pass(self) -> bool:
        return self._needs_gradients and not torch.is_grad_enabled()

    def _on_route(self, index: int, router: nn.Module, args: Any, output: Any) -> None:
        # A recomputed forward records nothing, but its compiled graph must break where the first one's did.
        if self._has_recorded_gradients or self._routes is not None:
            self._record(index, *output[:3])

    @torch._disable_dynamo  # torch.compiler.disable, without importing the compiler until it is called.
    def _record(self, index: int, logits: Tensor, weights: Tensor, expert_ids: Tensor) -> None:
        if self._routes is None or self._skips_this_pass():
            return
        # Nothing here may save a tensor for backward, because a recomputed forward would not save it again.
        new = [tensor.flatten(0, -2) for tensor in (logits.float(), weights, expert_ids)]
        if index in self._routes:
            new = [torch.cat(pair) for pair in zip(self._routes[index][:3], new, strict=True)]
        self._routes[index] = Route(new[0], new[1], new[2], self.layers[index].sigmoid, self.layers[index].softmaxed)


def balance_loss(routes: Mapping[int, Route], forest: Forest) -> Tensor:
    """DeepSeek's per-sequence balance loss, summed over the layers and over the row's examples.

    For one example and layer it is `experts * sum(f * p)`, where f is an expert's share of the example's routing
    choices and p its mean probability. Even routing gives 1. Only p has a gradient. A token in a shared prefix is
    counted once for each example that has it.
    """
    probabilities, shares = [], []
    for route in routes.values():
        experts, top_k = route.logits.shape[1], route.expert_ids.shape[1]
        probabilities.append(route.probabilities)
        shares.append(torch.zeros_like(route.logits).scatter_(1, route.expert_ids, experts / top_k))
    p, f = (forest.sum_along_branches(torch.cat(parts, 1)) for parts in (probabilities, shares))
    return ((f * p).sum(1) / (forest.branch_lengths.square() * forest.branch_parts)).sum()


def _take_over(model: Any, name: str, count: int, kernels: Kernels) -> MoeLayer:
    block = model.get_submodule(name)
    if layout := layout_of(block.experts):
        block.experts = Experts(block.experts, layout, kernels)
    elif InputScaledMixture.fits(block):
        model.set_submodule(name, block := InputScaledMixture(block, kernels))
        layout = block.experts.layout

    child = next((child for child in ("gate", "router") if hasattr(block, child)), "")
    router = getattr(block, child, None)
    sample = _sample_route(router, count, model.config.hidden_size)
    top_k = getattr(router, "top_k", None) or (sample[2].shape[-1] if sample else count)
    # A router that needs more inputs than the hidden states cannot be sampled. Those with a top_k return all three.
    known = bool(sample) or (hasattr(router, "top_k") and not isinstance(router, nn.Linear))
    sigmoid = any(hasattr(module, "e_score_correction_bias") for module in (router, block))
    softmaxed = bool(sample) and bool(sample[0].min() >= 0 and (sample[0].sum(-1) - 1).abs().max() < 1e-4)
    return MoeLayer(f"{name}.experts", f"{name}.{child}" if known else None, count, top_k, layout, sigmoid, softmaxed)


def _sample_route(router: Any, count: int, width: int) -> tuple[Tensor, ...]:
    """The router's logits, weights and expert ids for random weights and tokens, or nothing if it has other outputs."""
    try:
        weights = {name: torch.randn(tensor.shape) for name, tensor in router.named_parameters()}
        logits, scores, expert_ids, *_ = torch.func.functional_call(router, weights, torch.randn(5, width))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return ()
    return (logits, scores, expert_ids) if logits.shape == (5, count) and not expert_ids.is_floating_point() else ()

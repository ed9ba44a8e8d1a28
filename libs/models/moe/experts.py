"""The module that runs an MoE layer's experts, in place of transformers' own.

Every family in transformers calls `router(hidden)` for logits, weights and ids, and hands the last two to
`experts`. The block around them stays transformers' own, with its shared experts.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from libs.kernels import Kernels
from libs.models.moe.grouped import Layout, Projection, agree, projections_of, random_weights, run_experts
from libs.parallel.expert import run_on_owners
from libs.parallel.mesh import Axis

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
ONE_RANK = Axis((0,), 0, None)

Factors = Mapping[str, tuple[Tensor, Tensor]]
"""The LoRA adapter of each stack, by the stack's name."""
NO_FACTORS: Factors = MappingProxyType({})


class Experts(nn.Module):
    """A layer's experts, in stacks with transformers' names and shapes. They train whole, under LoRA, or not at all.

    For ESFT, `spread` freezes the stacks and keeps only this rank's share, and `unfreeze` then moves each chosen expert
    into a submodule, which is named by the expert's id in the whole layer. So a trained matrix has the same name for
    any `--ep_size`, and optimizers, checkpoints and adapters can treat it as an ordinary parameter.
    """

    slots: Tensor | None
    """After `spread`, [experts]: each expert's index when they are listed rank by rank, a rank's frozen ones first."""

    def __init__(self, original: Any, layout: Layout, kernels: Kernels) -> None:
        super().__init__()
        for name, parameter in original.named_parameters():
            self.register_parameter(name, parameter)
        self.layout, self.kernels, self.axis = layout, kernels, ONE_RANK
        self.is_transposed = getattr(original, "is_transposed", False)  # peft shapes an adapter by this attribute.
        self.count, self.width, self.inner = (original.down_proj.mT if layout.transposed else original.down_proj).shape
        self.per_rank = self.count
        self.trained: list[int] = []
        """The ids of the experts that `unfreeze` chose, on any rank."""
        self.kept: Tensor | None = None
        """If set, the positions whose output is needed, in ascending order and maybe repeated. The others get zeros."""
        self._stack_names = {name: name for name in self._parameters}
        self._trained_tensors: dict[str, list[Tensor]] = {}
        self.register_buffer("slots", None, persistent=False)

    @property
    def stacks(self) -> dict[str, Tensor]:
        """The experts that have no submodule, under the names and in the layout of transformers' stacks."""
        return {original: getattr(self, name) for original, name in self._stack_names.items()}

    @property
    def held(self) -> range:
        return range(self.axis.rank * self.per_rank, (self.axis.rank + 1) * self.per_rank)

    def spread(self, axis: Axis) -> None:
        """Freeze the stacks, which are on the meta device, and keep the share of this rank of `axis`."""
        self.parts = self.layout.parts(self.inner)
        self.shapes = {key: tuple(part.of(self.stacks[part.stack][0]).shape) for key, part in self.parts.items()}
        """The shapes of one expert's tensors, by their names in a trained expert."""
        self.axis, self.per_rank, self.slots = axis, self.count // axis.size, torch.arange(self.count)
        for original, stack in self.stacks.items():
            # Each rank's stacks have a name of their own, so that counting parameters by name counts them all.
            self._stack_names[original] = name = f"frozen_{original.replace('_proj', '')}_{axis.rank}"
            delattr(self, original)
            self.register_parameter(name, nn.Parameter(stack[: self.per_rank].clone(), requires_grad=False))

    def unfreeze(self, expert_ids: Collection[int]) -> None:
        """Take these experts out of the frozen stacks. This rank's become fp32 parameters on the meta device."""
        if not expert_ids:
            return
        self.trained = sorted(expert_ids)
        kept = [place for place, expert in enumerate(self.held) if expert not in expert_ids]
        for name, stack in zip(self._stack_names.values(), self.stacks.values(), strict=True):
            setattr(self, name, nn.Parameter(stack[kept], requires_grad=False))
        for expert in filter(self.held.__contains__, self.trained):
            sizes = {name: self.shapes[f"{name}.weight"][::-1] for name in PROJECTIONS}
            child = {name: nn.Linear(a, b, self.layout.biased, device="meta") for name, (a, b) in sizes.items()}
            self.add_module(str(expert), nn.ModuleDict(child))
            for key, parameter in self.get_submodule(str(expert)).named_parameters():
                self._trained_tensors.setdefault(key, []).append(parameter)
        in_a_row = sorted(range(self.count), key=lambda expert: (expert // self.per_rank, expert in expert_ids))
        self.slots = torch.tensor(in_a_row).argsort().to(self.slots)

    def values(self, name: str, read: Callable[[str, int], Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """The parameter `name` in pieces, each with its value. `read(stack, id)` gives an expert of a whole stack."""
        parameter, (expert, _, key) = self.get_parameter(name), name.partition(".")
        if part := self.parts.get(key):
            yield parameter, part.of(read(part.stack, int(expert)))
            return
        stack = next(original for original, own in self._stack_names.items() if own == name)
        for place, frozen in enumerate(each for each in self.held if each not in self.trained):
            yield parameter[place], read(stack, frozen)

    def forward(self, hidden: Tensor, expert_ids: Tensor, routing: Tensor, factors: Factors = NO_FACTORS) -> Tensor:
        """hidden: [tokens, width]; expert_ids, routing: [tokens, top_k] -> [tokens, width]"""
        device = hidden.device.type
        autocast = torch.is_autocast_enabled(device)
        rows = hidden.to(torch.get_autocast_dtype(device) if autocast else self.stacks["down_proj"].dtype)
        if self.slots is None:
            return self._run_held(rows, expert_ids, routing, factors).to(hidden.dtype)
        return self._run_spread(rows, self.slots[expert_ids], routing).to(hidden.dtype)

    # Not compiled: layers train different numbers of experts, so each would need its own graph, and nothing would fuse.
    @torch._disable_dynamo
    def _run_spread(self, hidden: Tensor, slots: Tensor, routing: Tensor) -> Tensor:
        if (kept := self.kept) is None:
            return self._run_on_owners(hidden, slots, routing)
        # A repeated position gets weight 0. Removing it instead would make the CPU wait for the GPU.
        first = kept.diff(prepend=kept[:1] - 1)[:, None] > 0
        out = self._run_on_owners(hidden.index_select(0, kept), slots[kept], routing.index_select(0, kept) * first)
        return out.new_zeros(hidden.shape).index_add_(0, kept, out)

    def _run_on_owners(self, hidden: Tensor, slots: Tensor, routing: Tensor) -> Tensor:
        if self.axis.size == 1:
            return self._run_held(hidden, slots, routing)

        def here(rows: Tensor, ids: Tensor) -> Tensor:
            return self._run_held(rows, ids[:, None], routing.new_ones(len(rows), 1))

        options: dict[str, Any] = {"per_rank": self.per_rank, "axis": self.axis, "trains": bool(self.trained)}
        return run_on_owners(here, hidden, slots, routing, **options)

    def _run_held(self, hidden: Tensor, slots: Tensor, routing: Tensor, factors: Factors = NO_FACTORS) -> Tensor:
        first, down = projections_of(self.stacks.__getitem__, self.layout, factors)
        if self._trained_tensors and self.layout.fused:
            matrices = (matrix for expert in zip(*self._trained_tensors.values(), strict=True) for matrix in expert)
            return self.kernels.expert_mlp(hidden, slots, routing, first.stack, down.stack, *matrices)
        if self._trained_tensors:
            first, down = self._with_trained(first, PROJECTIONS[:2]), self._with_trained(down, PROJECTIONS[2:])
        return run_experts(self.kernels, self.layout, hidden, slots, routing, [first, down])

    def _with_trained(self, frozen: Projection, names: tuple[str, ...]) -> Projection:
        """`frozen`, followed by the trained experts' projections `names`, which are joined as in the frozen stack."""

        def joined(kind: str) -> Tensor:
            each = [torch.stack(self._trained_tensors[f"{name}.{kind}"]) for name in names]
            return torch.stack(each, 2 if self.layout.interleaved else 1).flatten(1, 2)

        bias = None if frozen.bias is None else torch.cat([frozen.bias, joined("bias")])
        return Projection(frozen.stack, bias, joined("weight").mT if self.layout.transposed else joined("weight"))


class InputScaledMixture(nn.Module):
    """A whole MoE layer in which the routing weight scales an expert's input, instead of its output.

    transformers runs such a layer by giving every token to every expert, mostly with a weight of zero.
    """

    def __init__(self, original: Any, kernels: Kernels) -> None:
        super().__init__()
        act_fn = original.experts.act_fn

        def activation(rows: Tensor) -> Tensor:
            gate, up = rows.chunk(2, 1)
            return act_fn(gate) * up

        self.experts = Experts(original.experts, Layout(activation, transposed=True), kernels)
        self.router, self.shared_expert = _SigmoidRouter(original.router), original.shared_expert

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden_states.flatten(0, -2)
        logits, weights, expert_ids = self.router(hidden)
        rows, ids = (hidden[:, None] * weights[:, :, None]).flatten(0, 1), expert_ids.reshape(-1, 1)
        routed = self.experts(rows, ids, torch.ones_like(ids, dtype=weights.dtype))
        return self.shared_expert(hidden) + routed.unflatten(0, weights.shape).sum(1, dtype=routed.dtype), logits

    @classmethod
    def fits(cls, block: Any) -> bool:
        """Whether this class computes what `block` does. Both are run on narrow experts with random weights."""
        try:
            count, width = block.router.weight.shape
            twin, generator = copy.deepcopy(block), torch.Generator().manual_seed(1)
            for name, weight in random_weights(Layout(F.silu, transposed=True), count, width).items():
                setattr(twin.experts, name, nn.Parameter(weight))
            twin.router.weight = nn.Parameter(torch.randn(count, width, generator=generator) * width**-0.5)
            twin.shared_expert = nn.Linear(1, 1, device="meta")
            twin.shared_expert.forward = lambda hidden: 4096 * hidden.tanh()  # As large as the experts' output.
            candidate, hidden = cls(twin, Kernels("torch")), torch.randn(1, 5, width, generator=generator)
            same = all(agree(*pair) for pair in zip(candidate(hidden), twin(hidden), strict=True))
            return same and candidate.state_dict().keys() == twin.state_dict().keys()
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return False


class _SigmoidRouter(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight, self.top_k = original.weight, original.top_k

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = F.linear(hidden, self.weight)
        top, expert_ids = logits.topk(self.top_k)
        return logits, top.float().sigmoid().to(logits.dtype), expert_ids

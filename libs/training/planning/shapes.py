"""What the planner needs to know of a model: how many weights each block has, and what it keeps for backward.

All of it is read from the model's structure, so the model can be on the meta device, and its family does not matter.
A "table" is the embedding matrix or the output head's matrix. A "sublayer" is a child of a block, such as its MLP.
"""

import copy
import math
import re
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from libs.models.images.tower import tower_blocks
from libs.models.nf4.layers import unquantized
from libs.models.nf4.model import quantizable
from libs.models.nf4.packing import BYTES_PER_WEIGHT

FP32 = 4

_ATTENTION = re.compile(r"(?<!linear_)(attn|attention)$")
_KEYS_AND_VALUES = re.compile(r"\b[kv]_proj\.")
_TRACED_TOKENS = 512


@dataclass(frozen=True)
class Weights:
    """Numbers of elements."""

    trained: float = 0
    frozen: float = 0
    packed: float = 0
    """Those of the frozen elements that are in NF4."""

    @property
    def total(self) -> float:
        return self.trained + self.frozen

    def bytes(self, item: int) -> float:
        """Their size if each element that is not packed takes `item` bytes."""
        return (self.total - self.packed) * item + self.packed * BYTES_PER_WEIGHT

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(self.trained + other.trained, self.frozen + other.frozen, self.packed + other.packed)

    def __mul__(self, factor: float) -> "Weights":
        return Weights(self.trained * factor, self.frozen * factor, self.packed * factor)


@dataclass
class Block:
    """One transformer block. What it keeps for the backward pass is in bytes for each token."""

    dense: Weights = Weights()
    routed: Weights = Weights()
    """The weights of the routed experts, of which a token visits `top_k` out of `experts`."""
    experts: int = 1
    top_k: int = 0
    vectors: int = 0
    """The elements of norms and biases, which tensor parallelism does not split."""
    kv_weights: int = 0
    kv_width: int = 0
    attention_width: int = 0
    kept: float = 0
    """The activations that tensor parallelism splits."""
    kept_inputs: float = 0
    """The sublayers' inputs, which every tensor-parallel rank keeps whole."""
    kept_adapter_inputs: float = 0
    """Under autocast, each of peft's fp32 adapters keeps a 16-bit copy of its input."""
    adapter_masks: float = 0
    """With --lora_dropout, each adapter also keeps a byte for each of its inputs."""
    recomputed: float = 0
    """The inputs that Ladle's fused adapters compute again, and so do not keep."""
    kept_in_tiles: float = 0
    """The part of `kept` that is inside the MLP or the experts, which --activation_offload runs in tiles."""
    working: float = 0
    """What the backward pass of the widest sublayer needs for a moment."""
    working_outside_tiles: float = 0
    dequantized: float = 0
    """The most elements of NF4 weights that are dequantized at once: one matrix, or all the experts."""


@dataclass(frozen=True)
class Tower:
    """A vision tower, for the largest image of the data. All zeros if there are no images."""

    weights: float = 0
    trains: bool = False
    """If so, its weights are among the model's `others`. Otherwise each rank has all of them, beside the model."""
    patches: float = 0
    """What the tower's blocks run on, for one image."""
    tokens: int = 1
    """What the language model gets of that image."""
    blocks: int = 0
    per_patch: float = 0
    """The elements that one block reads and writes for a patch."""

    @classmethod
    def of(cls, model: Any) -> Self:
        if not (vision := getattr(model, "vision", None)) or not (known := vision.images.known):
            return cls()
        tower, key = model.tower or vision.skeleton, max(known, key=lambda key: known[key].tokens)
        config, blocks = tower.config.vision_config, tower_blocks(tower)
        values = 3 * getattr(config, "patch_size", 16) ** 2 * getattr(config, "temporal_patch_size", 1)
        patches = max(x.numel() for x in vision.images.inputs([key]).values()) / values
        per_patch = sum(sum(p.shape) for p in blocks[0].parameters() if p.ndim == 2)
        weights = sum(map(whole_size, tower.parameters()))
        return cls(weights, model.tower is not None, patches, known[key].tokens, len(blocks), per_patch)


@dataclass(frozen=True)
class Shapes:
    blocks: list[Block]
    width: int
    vocabulary: int
    embedding: Weights
    head: Weights
    tied: bool
    fused_loss: bool
    """False if all the logits are held at once, as when the head has a bias or an adapter."""
    reduces_late: bool
    """Whether FSDP2 holds every block's whole gradient until the backward pass ends."""
    others: Weights
    """Everything else outside the blocks: the last norm, learned positions, and adapters on the tables."""
    largest_weight: int
    heads: int
    kv_heads: int
    tower: Tower

    @property
    def weights(self) -> Weights:
        outside = self.embedding + self.others + self.head * (not self.tied)
        return sum((block.dense + block.routed for block in self.blocks), outside)

    @classmethod
    def of(cls, model: Any, dtype: torch.dtype, lora_rank: int = 0, quantize: bool = False) -> Self:
        """With a `lora_rank`, the shapes that `model` would have if it were frozen and its blocks had adapters.

        With `quantize`, those that it would have in NF4, if it is not in NF4 already.
        """
        with unquantized(model) as names:
            packed = {id(model.get_parameter(name)) for name in names or (quantizable(model) if quantize else ())}
            return cls._of_plain(model, dtype, lora_rank, packed)

    @classmethod
    def _of_plain(cls, model: Any, dtype: torch.dtype, lora_rank: int, packed: set[int]) -> Self:
        blocks = _blocks(model)
        inside = {id(parameter) for block in blocks for parameter in block.parameters()}
        outside = {name: p for name, p in model.named_parameters() if id(p) not in inside}
        tables = [m.weight for m in model.modules() if isinstance(m, nn.Embedding) and id(m.weight) not in inside]
        embedding = tables[0] if tables else max(model.parameters(), key=whole_size)
        head = next((p for p in outside.values() if p is not embedding and _shape(p) == _shape(embedding)), embedding)
        vocabulary, width = _shape(embedding)[0], _shape(embedding)[-1]
        config = getattr(model, "config", None)
        heads = getattr(config, "num_attention_heads", None) or 1
        is_stock = getattr(model, "path", None) == "stock"  # It runs transformers' own forward on each sequence.
        reader = _Reader(width, dtype, lora_rank, getattr(config, "num_experts_per_tok", None) or 1, packed)
        whole_row = set(model.modules() if is_stock else getattr(model, "mixers", ()))
        return cls(
            [reader.block(block, whole_row) for block in blocks],
            width,
            vocabulary,
            reader.weights(embedding),
            reader.weights(head),
            tied=head is embedding,
            reduces_late=is_stock,
            fused_loss=not is_stock and not any(re.search(r"head\..*(bias|lora_)", name) for name in outside),
            others=reader.weights(*(p for p in outside.values() if p is not embedding and p is not head)),
            largest_weight=max(map(whole_size, model.parameters())),
            heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            tower=Tower.of(model),
        )


class _Reader:
    def __init__(self, width: int, dtype: torch.dtype, lora_rank: int, top_k: int, packed: set[int]) -> None:
        self.width, self.dtype, self.item, self.lora_rank, self.top_k = width, dtype, dtype.itemsize, lora_rank, top_k
        self._packed = packed
        self._traces: dict[Any, tuple[float, float] | None] = {}

    def weights(self, *parameters: Tensor) -> Weights:
        trained = sum(whole_size(p) for p in parameters if p.requires_grad and not self.lora_rank)
        packed = sum(whole_size(p) for p in parameters if id(p) in self._packed)
        return Weights(trained, sum(map(whole_size, parameters)) - trained, packed)

    def block(self, module: nn.Module, whole_row: set[nn.Module]) -> Block:
        """Attention, and the modules in `whole_row`, cannot run in tiles."""
        block, routed = Block(), set()
        for name, child in module.named_modules():
            if name.rpartition(".")[2] == "experts":
                routed |= set(map(id, child.parameters()))
                self._add_experts(block, child, module)
        dense = [parameter for parameter in module.parameters() if id(parameter) not in routed]
        block.dense += self.weights(*dense)
        block.dequantized = max([block.routed.packed, *(self.weights(parameter).packed for parameter in dense)])
        block.vectors = sum(whole_size(parameter) for parameter in dense if len(_shape(parameter)) < 2)
        block.kept_in_tiles = block.kept * (module not in whole_row)  # So far, it holds only the experts' part.
        for name, child in module.named_children():
            parameters = {name: p for name, p in child.named_parameters() if id(p) not in routed}
            if not parameters:
                continue
            has_experts, is_attention = len(parameters) < len(list(child.parameters())), bool(_ATTENTION.search(name))
            kept, working = self._add_sublayer(block, child, parameters, is_attention, has_experts)
            block.kept += kept
            block.working = max(block.working, working)
            if is_attention or whole_row.intersection(child.modules()):
                block.working_outside_tiles = max(block.working_outside_tiles, working)
            elif any(len(_shape(parameter)) > 1 for parameter in parameters.values()):
                block.kept_in_tiles += kept
        return block

    def _add_experts(self, block: Block, experts: Any, parent: Any) -> None:
        stacks = [_shape(p) for name, p in experts.named_parameters() if len(_shape(p)) == 3 and "lora" not in name]
        count = getattr(experts, "count", None) or (stacks[0][0] if stacks else len(list(experts.children())))
        block.experts = max(1, count)
        block.top_k = next((m.top_k for m in parent.modules() if hasattr(m, "top_k")), self.top_k)
        # A model that is already spread over ranks has only this rank's experts.
        block.routed = self.weights(*experts.parameters()) * (block.experts / getattr(experts, "per_rank", count or 1))
        inner = block.routed.total / (3 * block.experts * self.width)
        # The router's fp32 input and scores, and the gate and up projections of each expert that a token visits.
        block.kept += FP32 * (self.width + block.experts) + self.item * 2 * block.top_k * inner
        block.working = max(block.working, self.item * block.top_k * (self.width + 3 * inner))

    def _add_sublayer(
        self, block: Block, module: nn.Module, parameters: dict[str, Any], is_attention: bool, has_experts: bool
    ) -> tuple[float, float]:
        """Returns what the sublayer keeps besides its input, and what its backward pass needs for a moment."""
        width, item = self.width, self.item
        matrices = {name: _shape(p) for name, p in parameters.items() if len(_shape(p)) == 2 and "lora_" not in name}
        adapters = [_shape(p) for name, p in parameters.items() if "lora_A" in name]
        if self.lora_rank:
            adapters = [(self.lora_rank, shape[1]) for shape in matrices.values()]
            block.dense += Weights(self.lora_rank * sum(map(sum, matrices.values())))
        trains = bool(adapters) or self.weights(*parameters.values()).trained > 0

        # Each matrix has the residual stream on one side, and its other side is kept. A frozen MLP does not keep the
        # input of its last matrix, while attention always keeps its output.
        inner = [sum(shape) - width * (width in shape) for shape in matrices.values()]
        last_inputs = sum(columns for rows, columns in matrices.values() if rows == width != columns)
        kept = sum(inner) - last_inputs * (not trains and not is_attention)
        inputs = width * (trains or has_experts) if matrices else 0
        if is_attention and matrices:
            block.attention_width = last_inputs or width
            block.kv_weights = sum(math.prod(s) for name, s in matrices.items() if _KEYS_AND_VALUES.search(name))
            block.kv_width = block.kv_weights // (2 * width) or block.attention_width
            if any("norm" in name for name in parameters):
                kept += block.attention_width + block.kv_width
        kept += sum(shape[0] for shape in adapters) if matrices else width  # A norm keeps its input.
        is_stock = type(module).__module__.startswith("transformers")
        if adapters:
            shared = item * (inputs + last_inputs * (not is_attention))
            block.kept_adapter_inputs += item * sum(shape[-1] for shape in adapters) - shared
            block.adapter_masks += sum(shape[-1] for shape in adapters)
            block.recomputed += shared * (not is_stock)

        kept_bytes, working = float(item * kept), 2.0 * item * max(inner, default=width)
        if is_stock and not (is_attention or has_experts) and (traced := self._trace(module)):
            kept_bytes, working = max(kept_bytes, traced[0] - item * inputs), max(working, 2 * traced[1])
        block.kept_inputs += item * inputs
        return kept_bytes, working

    def _trace(self, module: nn.Module) -> tuple[float, float] | None:
        """The bytes that `module` saves for each token, in all and in its largest tensor, from a run without data.

        Ladle's own layers keep what their widths say. One of transformers', such as a state-space layer, can keep many
        times more. Returns None if the module cannot run on the meta device.
        """
        parameters = dict(module.named_parameters())
        key = (type(module), *((p.shape, p.requires_grad) for p in parameters.values()))
        if key in self._traces or not all(parameter.is_meta for parameter in parameters.values()):
            return self._traces.get(key)
        state = {name: buffer.to("meta") for name, buffer in module.named_buffers()}
        for name, parameter in parameters.items():
            trains = parameter.requires_grad and not self.lora_rank
            state[name] = torch.empty(parameter.shape, dtype=self.dtype, device="meta", requires_grad=trains)
        weights, saved = {tensor.untyped_storage() for tensor in state.values()}, set()

        def note(tensor: Tensor) -> Tensor:
            saved.add(tensor.untyped_storage())
            return tensor

        plain = copy.copy(module)
        vars(plain).pop("forward", None)  # Ladle's wrapper, which would need a packed row.
        hidden = torch.empty(1, _TRACED_TOKENS, self.width, dtype=self.dtype, device="meta", requires_grad=True)
        try:
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                torch.func.functional_call(plain, state, (hidden,))
            sizes = [storage.nbytes() / _TRACED_TOKENS for storage in saved - weights]
            self._traces[key] = sum(sizes), max(sizes, default=0)
        except Exception:  # It needs more arguments, real values, or a kernel that only runs on a GPU.
            self._traces[key] = None
        return self._traces[key]


def _blocks(model: Any) -> list[nn.Module]:
    """The model's `blocks` if it lists them, and otherwise the members of its longest list of modules."""
    if isinstance(blocks := getattr(model, "blocks", None), list | nn.ModuleList):
        return list(blocks)
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList | nn.ModuleDict))
    return list(max(lists, key=len, default=nn.ModuleList()).children())


def _shape(parameter: Tensor) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))  # ZeRO-3 empties a parameter.


def whole_size(parameter: Tensor) -> int:
    return math.prod(_shape(parameter))

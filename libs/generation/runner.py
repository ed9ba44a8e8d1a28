"""Running the model's forward pass for the generator."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from libs.data.forest import Forest
from libs.generation.batching.cache import Pass
from libs.generation.graphs import Graphs
from libs.generation.layers import fuse
from libs.generation.snapshot import snapshot, spare_bytes
from libs.models.causal_lm import CausalLM
from libs.parallel import local
from libs.parallel.mesh import Axis


class Runner:
    """Holds a snapshot of `model`, and frees it when dropped. If the model is sharded, every rank must build one."""

    def __init__(self, model: nn.Module) -> None:
        self.model = snapshot(model)
        self.device: torch.device = self.model.kernels.device
        self.positions = max_positions(model)
        modules = weakref.WeakSet(self.model.modules())
        fuse(self.model, spare_bytes(self.device))
        modules.update(self.model.modules())
        weakref.finalize(self, _take_apart, modules)
        self.static = self.device.type != "cpu"
        """Whether a decode step must keep its shapes and never wait for the host. A CPU is faster without that."""
        self.is_dense = not (isinstance(model, CausalLM) and model.mixture.layers)
        # Experts that are spread over ranks stay there, so those ranks must run the same number of passes.
        axes = (axis for module in self.model.modules() if isinstance(axis := getattr(module, "axis", None), Axis))
        self._partners = next((axis for axis in axes if axis.size > 1), None)
        self.captures = self.device.type == "cuda" and self._partners is None
        self.graphs = Graphs(self.captures)
        self._tensors = _tensors_of(self.model) if self.captures else []
        borrowed = {local(x).untyped_storage() for x in _tensors_of(model)} if self.captures else ()
        self.copies = {x for x in self._tensors if x.untyped_storage() not in borrowed}
        """With CUDA graphs, the tensors whose memory is not the model's."""
        self._forest = Forest.padding()
        if _rescales_rope(self.model):
            # No sequence gets long enough for that, and transformers' check of the length would wait for the GPU.
            for module in self.model.modules():
                if isinstance(getattr(module, "rope_type", None), str):
                    module.rope_type = "default"

    @torch.no_grad()
    def take_weights(self, new: "Runner") -> bool:
        """Copy a later snapshot of the same model into this one, so that its graphs stay valid, if that can be done."""
        if [(x.shape, x.dtype) for x in self._tensors] != [(x.shape, x.dtype) for x in new._tensors]:
            return False
        pairs = zip(self._tensors, new._tensors, strict=True)
        changed = [(ours, theirs) for ours, theirs in pairs if ours.untyped_storage() is not theirs.untyped_storage()]
        if not self.copies.issuperset(ours for ours, _ in changed):
            return False
        for ours, theirs in changed:
            ours.copy_(theirs)
        return True

    def logits(self, row: Pass, announced: bool = False) -> Tensor:
        """[targets, vocabulary] in fp32. `announced` is for a pass that follows `anyone_works`."""
        if not announced:
            self.anyone_works(True)
        if not isinstance(self.model, CausalLM):
            return self.model.next_logits(row).float()
        forest = replace(self._forest, input_ids=row.input_ids, target_positions=row.targets)  # type: ignore[arg-type]
        return self.model(forest, "all_logits" if row.targets is None else "logits", row=row)

    def anyone_works(self, working: bool) -> bool:
        if self._partners is None:
            return working
        return bool(self._partners.sum(torch.tensor([int(working)], device=self.device)))


def _tensors_of(model: nn.Module) -> list[Tensor]:
    values = (
        x for each in model.modules() for held in (vars(each), each._parameters, each._buffers) for x in held.values()
    )
    return [x for x in values if isinstance(x, Tensor)]


def _take_apart(modules: Iterable[nn.Module]) -> None:
    """Modules can refer to themselves, as a wrapped `forward` does. Their weights must not wait for the collector."""
    for module in list(modules):
        vars(module).clear()


@contextmanager
def computing(model: Any, inference: bool = True) -> Iterator[None]:
    """The modes of a forward pass. Leave the block before a yield, or the caller would run in them too.

    A model that trains must not run in `inference` mode, because FSDP2 keeps the buffers that it allocates there.
    """
    options = {"enabled": model.dtype != torch.float32, "cache_enabled": False}
    with (
        torch.inference_mode(inference),
        torch.no_grad(),
        torch.autocast(model.kernels.device.type, model.dtype, **options),
    ):
        yield


def max_positions(model: Any) -> int | None:
    """The length of the longest sequence, if there is a limit. A model with plain RoPE can run past its config's."""
    config = model.config
    if not isinstance(model, CausalLM):
        return config.seq_len
    stated = getattr(config, "max_position_embeddings", None)
    if _rescales_rope(model):  # Beyond this, one long sequence would change the others in its batch.
        return config.rope_parameters.get("original_max_position_embeddings", stated)
    return None if getattr(config, "rope_parameters", None) or not stated or stated < 0 else stated


def _rescales_rope(model: Any) -> bool:
    rope = getattr(model.config, "rope_parameters", None) or {}
    return rope.get("rope_type") in ("dynamic", "longrope") and model.path != "stock"

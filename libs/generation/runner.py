"""Running the model's forward pass for the generator."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from libs.data.forest import Forest
from libs.generation.cache import Cache, Entry, Pass, Prefill
from libs.generation.layers import pack_for_cpu
from libs.generation.prompts import Prompt
from libs.generation.snapshot import snapshot, spare_bytes
from libs.kernels.matmul import fastest_matmuls
from libs.models.causal_lm import CausalLM
from libs.parallel.mesh import Axis


class Runner:
    """Holds a snapshot of `model`, and frees it when dropped. If the model is sharded, every rank must build one."""

    def __init__(self, model: nn.Module) -> None:
        self.model = snapshot(model)
        self.device: torch.device = self.model.kernels.device
        modules = weakref.WeakSet(self.model.modules())
        pack_for_cpu(self.model, spare_bytes(self.device))
        modules.update(self.model.modules())
        weakref.finalize(self, _take_apart, modules)
        self.static = self.device.type != "cpu"
        """Whether a decode step must keep its shapes and never wait for the host. A CPU is faster without that."""
        # Experts that are spread over ranks stay there, so those ranks must run the same number of passes.
        axes = (axis for module in self.model.modules() if isinstance(axis := getattr(module, "axis", None), Axis))
        self._partners = next((axis for axis in axes if axis.size > 1), None)
        self.captures = self.device.type == "cuda" and self._partners is None
        self._forest = Forest.padding()
        if _rescales_rope(self.model):
            # No sequence gets long enough for that, and transformers' check of the length would wait for the GPU.
            for module in self.model.modules():
                if isinstance(getattr(module, "rope_type", None), str):
                    module.rope_type = "default"

    def logits(self, row: Pass) -> Tensor:
        """[targets, vocabulary] in fp32."""
        self._anyone_works(True)
        # oneDNN's cost for each call would slow down a decode step's attention, which makes thousands of small ones.
        with fastest_matmuls(self.device) if isinstance(row, Prefill) else nullcontext():
            return self._forward(row)

    def one_token(self) -> Cache:
        """The cache that a single token leaves, which shows what each token and each sequence will need."""
        with computing(self.model):
            self.logits(self._dummy(cache := Cache(1, 1, 0)))
        return cache

    def finish(self) -> None:
        """Keep serving this rank's experts until the other ranks have finished too."""
        with computing(self.model):
            while self._anyone_works(False):
                self._forward(self._dummy(Cache(1, 1, 0)))

    def _anyone_works(self, working: bool) -> bool:
        if self._partners is None:
            return working
        return bool(self._partners.sum(torch.tensor([int(working)], device=self.device)))

    def _dummy(self, cache: Cache) -> Prefill:
        nothing = np.zeros(0, np.int64)
        prompt = Prompt(np.zeros(1, np.int64), place=0, number=0, seeds=[], limit=1, blocks=nothing)
        return Prefill(self.model, cache, [Entry(prompt, range(1), nothing, 0)])

    def _forward(self, row: Pass) -> Tensor:
        if not isinstance(self.model, CausalLM):
            return self.model.next_logits(row).float()
        forest = replace(self._forest, input_ids=row.input_ids, target_positions=row.target_positions)
        return self.model(forest, "logits", row=row)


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

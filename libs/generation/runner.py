"""Running the model's forward pass for the generator."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from libs.data.forest import Forest
from libs.generation.cache import Cache, Entry, Pass, Prefill
from libs.generation.prompts import Prompt
from libs.generation.snapshot import snapshot
from libs.kernels.matmul import fastest_matmuls
from libs.models.causal_lm import CausalLM
from libs.parallel import Axis, Mesh


class Runner:
    """Holds a snapshot of `model`. If the model is sharded, every rank must build one."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self.model: Any = snapshot(model)
        self.device: torch.device = self.model.kernels.device
        self.static = self.device.type != "cpu"
        """Whether a decode step must keep its shapes and never wait for the host. A CPU is faster without that."""
        # Experts that are spread over ranks stay there, so those ranks must run the same number of passes.
        axes = (axis for module in self.model.modules() if isinstance(axis := getattr(module, "axis", None), Axis))
        self._partners = next((axis for axis in axes if axis.size > 1), None)
        self.captures = self.device.type == "cuda" and self._partners is None
        self._original, self._forest = model, Forest.padding()

    @contextmanager
    def computing(self) -> Iterator[None]:
        """The modes that `logits` needs. Leave the block before a yield, or the caller would run in them too."""
        dtype = self.model.dtype
        autocast = torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)
        with torch.inference_mode(), autocast, fastest_matmuls(self.device):
            yield

    def logits(self, row: Pass) -> Tensor:
        """[targets, vocabulary] in fp32."""
        self._anyone_works(True)
        return self._forward(row)

    def one_token(self) -> Cache:
        """The cache that a single token leaves, which shows what each token and each sequence will need."""
        with self.computing():
            self.logits(self._dummy(cache := Cache(1, 1, 0)))
        return cache

    def finish(self) -> None:
        """Keep serving this rank's experts until the other ranks have finished too."""
        with self.computing():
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
        if not hasattr(self.model, "path"):
            from libs.models.probe import run_body

            body, row.kept = self.model.get_submodule(self.model._body_name), row.target_positions
            rotary = getattr(body, "rotary_emb", None)
            row.inv_freq, row.rope_scale = getattr(rotary, "inv_freq", None), getattr(rotary, "attention_scaling", 1.0)
            hidden = run_body(body, row.input_ids, row, self.model.dtype)  # type: ignore[arg-type]
            hidden = hidden if self.model._drops_unkept else hidden[row.kept]
            return self.model.get_submodule(self.model.head_name)(hidden).float() * self.model.logit_scale
        forest = replace(self._forest, input_ids=row.input_ids, target_positions=row.target_positions)
        return self.model(forest, "logits", row=row)

"""A transformers language model that trains on a forest, with the loss inside its forward.

FSDP2 and ZeRO gather weights only during a forward, so the fused loss cannot be left to the loop.
"""

from collections import Counter
from collections.abc import Collection
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from libs.data.forest import Forest
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models.layers import ATTENTION_NAME, Block, Head, KeyValueCache, Row, SwiGLU
from libs.models.probe import build_skeleton, probe, run_body, swap_modules

Output = Literal["loss", "logits", "all_logits", "hidden"]


class CausalLM(nn.Module):
    """The model of `config`, under transformers' own parameter names, with Ladle's kernels where they fit.

    Parameters start on the meta device, in fp32. `dtype` is the type of the activations, and `seq_len` the
    length of the longest example.
    """

    def __init__(
        self,
        config: Any,
        kernels: Kernels,
        *,
        dtype: torch.dtype = torch.float32,
        seq_len: int = 2048,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        findings = probe(config, seq_len, trust_remote_code)
        original = build_skeleton(config, trust_remote_code, ATTENTION_NAME)
        self.config = original.config
        self.dtype, self.seq_len, self.logit_scale = dtype, seq_len, findings.logit_scale
        self.kernels = kernels

        names = {module: name for name, module in original.named_modules()}
        layers = (m for m in names if isinstance(m, nn.ModuleList) and len(m) == config.num_hidden_layers)
        self._layers_name, self._body_name = names[next(layers)], names[original.base_model]
        self.embedding_name = names[original.get_input_embeddings()]
        self.head_name = names[original.get_output_embeddings()]
        inside = {name: module for module, name in names.items() if name.startswith(f"{self._layers_name}.")}
        self._classes = {name: type(module).__name__ for name, module in inside.items()}

        self._stand_ins = dict(findings.stand_ins)
        if getattr(original.get_output_embeddings(), "bias", None) is None:
            self._stand_ins[self.head_name] = Head
        swap_modules(original, self._stand_ins, kernels)
        for name, child in original.named_children():
            self.add_module(name, child)
        last = self.blocks[-1]
        # A router's statistics are over all tokens, so only a dense MLP may skip the untrained ones.
        self._drops_unkept = isinstance(last, Block) and isinstance(last.mlp, SwiGLU)
        if isinstance(last, Block):
            last.drops_unkept = self._drops_unkept

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.get_submodule(self._layers_name).children())

    def modules_of_class(self, classes: Collection[str]) -> list[nn.Module]:
        """The blocks, or their parts, that transformers built from `classes`: children before their parents."""
        if unknown := set(classes).difference(self._classes.values()):
            known = ", ".join(dict.fromkeys(self._classes.values()))
            raise UserError(f"This model's blocks have no {min(unknown)} for FSDP to wrap. They have {known}.")
        modules = dict(self.named_modules())
        return [modules[name] for name, kind in reversed(self._classes.items()) if kind in classes and name in modules]

    def forward(self, forest: Forest, output: Output = "loss", cache: KeyValueCache | None = None) -> Tensor:
        """
        `loss`        the cross entropy summed over the trained tokens, in fp32
        `logits`      [targets, vocabulary], one row for each of `forest.target_ids`
        `all_logits`  [tokens, vocabulary]
        `hidden`      [tokens, d_model], before the head

        With a `cache`, the forest is one sequence that continues those given before.
        """
        body, head = self.get_submodule(self._body_name), self.get_submodule(self.head_name)
        row = Row(body, forest, self.kernels, cache)
        row.kept = forest.target_positions if output in ("loss", "logits") else None
        hidden = run_body(body, forest.input_ids, row, self.dtype)
        if output == "hidden":
            return hidden
        if row.kept is not None and not self._drops_unkept:
            hidden = hidden.index_select(0, row.kept)

        counts = forest.target_counts.float()
        if output == "loss" and isinstance(head, Head):
            return head(hidden.to(self.dtype), forest.target_ids, target_weights=counts, logit_scale=self.logit_scale)
        logits = head(hidden).float()
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        if output == "loss":  # The head has a bias or a LoRA, which the fused loss would leave out.
            return (F.cross_entropy(logits, forest.target_ids, reduction="none") * counts).sum()
        return logits

    def cast_frozen(self) -> None:
        """Put the weights that do not train in the compute type. Call it before sharding."""
        for parameter in self.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(self.dtype)

    def flops_per_token(self) -> float:
        """The matmuls of forward and backward, if every token is trained, without attention's scores."""
        embedding = self.get_submodule(self.embedding_name).parameters()
        lookups = set(embedding) - set(self.get_submodule(self.head_name).parameters())
        matrices = [p for p in self.parameters() if p.ndim > 1 and p not in lookups]
        # ZeRO-3 empties a parameter, and keeps its size beside it.
        return float(sum((6 if p.requires_grad else 4) * getattr(p, "ds_numel", p.numel()) for p in matrices))

    def describe(self) -> str:
        """For the log: which modules were swapped."""
        counts = Counter(stand_in.__name__ for stand_in in self._stand_ins.values())
        swapped = ", ".join(f"{count} {name}" for name, count in counts.items())
        return f"{self.config.model_type}, {len(self.blocks)} layers; swapped in: {swapped or 'nothing'}"

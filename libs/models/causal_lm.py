"""A transformers language model that runs on a packed row (a `Forest`) and computes its own loss.

The loss is fused with the head's matmul. FSDP2 and ZeRO gather the head's weight only during the model's forward
pass, so the loss has to be computed there rather than in the training loop.
"""

from collections import Counter
from collections.abc import Collection
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from libs.data.forest import Forest
from libs.errors import UserError
from libs.kernels import Kernels, training_flops
from libs.models.layers import ATTENTION_NAME, Block, Head, KeyValueCache, Row, SwiGLU
from libs.models.probe import build_skeleton, probe, run_body, swap_modules

Output = Literal["loss", "log_probs", "logits", "all_logits", "hidden"]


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
        # The last block's MLP is needed only where a token is predicted. An MoE must still see every token, because
        # its router's statistics are over all of them.
        self._drops_unkept = isinstance(last, Block) and isinstance(last.mlp, SwiGLU)
        if isinstance(last, Block):
            last.drops_unkept = self._drops_unkept

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.get_submodule(self._layers_name).children())

    def modules_of_class(self, classes: Collection[str]) -> list[nn.Module]:
        """The blocks, or parts of blocks, whose class in transformers is one of `classes`. Children come first."""
        if unknown := set(classes).difference(self._classes.values()):
            known = ", ".join(dict.fromkeys(self._classes.values()))
            raise UserError(f"This model's blocks have no {min(unknown)} for FSDP to wrap. They have {known}.")
        modules = dict(self.named_modules())
        return [modules[name] for name, kind in reversed(self._classes.items()) if kind in classes and name in modules]

    def forward(
        self, forest: Forest, output: Output = "loss", cache: KeyValueCache | None = None, *, temperature: float = 1.0
    ) -> Tensor:
        """Run the model on a packed row. `output` chooses the result:

        `loss`        the cross entropy summed over the trained tokens, in fp32
        `log_probs`   [trained tokens] The log-probability of each trained token, branch after branch, in fp32
        `logits`      [targets, vocabulary] One row for each of `forest.target_ids`, in fp32
        `all_logits`  [tokens, vocabulary]
        `hidden`      [tokens, d_model] The input of the head

        `loss` and `log_probs` never hold all the logits at once. The logits are divided by `temperature`. With a
        `cache`, the forest is a single sequence that continues the tokens of the earlier calls.
        """
        if output not in get_args(Output):
            raise ValueError(f'output="{output}" is not one of {", ".join(get_args(Output))}.')
        body, head = self.get_submodule(self._body_name), self.get_submodule(self.head_name)
        row = Row(body, forest, self.kernels, cache)
        row.kept = None if output in ("all_logits", "hidden") else forest.target_positions
        hidden = run_body(body, forest.input_ids, row, self.dtype)
        if output == "hidden":
            return hidden
        if row.kept is not None and not self._drops_unkept:
            hidden = hidden.index_select(0, row.kept)

        counts, scale = forest.target_counts.float(), self.logit_scale / temperature
        if output == "loss" and isinstance(head, Head):
            return head(hidden.to(self.dtype), forest.target_ids, target_weights=counts, logit_scale=scale)
        if output == "log_probs" and isinstance(head, Head):
            log_probs = head(hidden.to(self.dtype), forest.target_ids, log_probs=True, logit_scale=scale)
            return log_probs.index_select(0, forest.trained_targets)
        logits = head(hidden).float()
        if scale != 1:
            logits = logits * scale
        if output in ("logits", "all_logits"):
            return logits
        # The head has a bias or a LoRA adapter, which the fused operations would leave out.
        losses = F.cross_entropy(logits, forest.target_ids, reduction="none")
        return (losses * counts).sum() if output == "loss" else -losses.index_select(0, forest.trained_targets)

    def cast_frozen(self) -> None:
        """Put the weights that do not train in the compute type. Call it before sharding."""
        for parameter in self.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(self.dtype)

    def flops_per_token(self) -> float:
        """`training_flops` for one trained token. Attention is left out, because examples differ in length."""
        embedding = self.get_submodule(self.embedding_name).parameters()
        lookups = set(embedding) - set(self.get_submodule(self.head_name).parameters())
        matrices = [p for p in self.parameters() if p.ndim > 1 and p not in lookups]
        # ZeRO-3 empties a parameter, and keeps its size in ds_numel.
        sizes = [(getattr(p, "ds_numel", p.numel()), p.requires_grad) for p in matrices]
        trained = sum(size for size, trains in sizes if trains)
        return float(training_flops(trained, sum(size for size, _ in sizes) - trained))

    def describe(self) -> str:
        """One line for the log: the model's type, and which of its modules Ladle replaced with faster ones."""
        counts = Counter(stand_in.__name__ for stand_in in self._stand_ins.values())
        swapped = ", ".join(f"{count} {name}" for name, count in counts.items())
        return f"{self.config.model_type}, {len(self.blocks)} layers; swapped in: {swapped or 'nothing'}"

"""A transformers language model that runs on a packed row (a `Forest`) and computes its own loss.

The loss is fused with the head's matmul. FSDP2 and ZeRO gather the head's weight only during the model's forward
pass, so the loss has to be computed there rather than in the training loop.
"""

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import nn

from libs.data.forest import Forest
from libs.errors import UserError
from libs.kernels import Kernels, Logits, training_flops
from libs.models.classifier import SCORE, classifier_skeleton
from libs.models.images.placing import Placed
from libs.models.images.tower import made_whole, stock_inputs
from libs.models.images.vision import Vision
from libs.models.layers import Attention, Block, Head, KeyValueCache, RMSNorm, Row, SwiGLU, no_angles, run_body
from libs.models.moe.mixture import Mixture, Route
from libs.models.nf4.layers import unquantized
from libs.models.paths.stock import run_each_alone
from libs.models.probe.findings import probe
from libs.models.probe.skeleton import build_skeleton
from libs.models.projections import is_whole
from libs.models.structure import body_name, layers_name, name_of

Output = Literal["loss", "log_probs", "logits", "all_logits", "hidden", "scores"]

_CONTENTS = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")


class CausalLM(nn.Module):
    """The model of `config`, under transformers' own parameter names, with Ladle's kernels where they fit.

    Parameters start on the meta device, in fp32. `dtype` is the type of the activations, and `seq_len` the
    length of the longest example. `path` says how the model runs: see probe/findings.py. A `classifier`, which is a
    reward model, has the head `score` in place of the one that predicts tokens. An `obstacle` is a reason for the
    stock path.
    """

    vision: Vision | None = None
    """Set on a model that sees images."""

    def __init__(
        self,
        config: Any,
        kernels: Kernels,
        *,
        dtype: torch.dtype = torch.float32,
        seq_len: int = 2048,
        trust_remote_code: bool = False,
        classifier: bool = False,
        obstacle: str | None = None,
    ) -> None:
        super().__init__()
        findings = probe(config, seq_len, trust_remote_code, obstacle)
        original = (classifier_skeleton if classifier else build_skeleton)(
            config, trust_remote_code, findings.attention
        )
        self.config, self.classifier = original.config, classifier
        self.base_model_prefix = original.base_model_prefix  # peft reads it.
        self.dtype, self.seq_len, self.kernels = dtype, seq_len, kernels
        self.findings, self.path = findings, findings.path
        self.tower: Any = None
        """The vision tower, if it is among the weights that train or have trained."""

        self._layers_name, self._body_name = layers_name(original), body_name(original)
        self.embedding_name = name_of(original.get_input_embeddings(), original)
        self.head_name = SCORE if classifier else name_of(original.get_output_embeddings(), original)
        self.table_names = (self.embedding_name,) if classifier else (self.embedding_name, self.head_name)
        """The modules that have a row for each token."""
        inside = (pair for pair in original.named_modules() if pair[0].startswith(f"{self._layers_name}."))
        self._classes = {name: type(module).__name__ for name, module in inside}

        self._stand_ins = dict(findings.stand_ins)
        if self.path != "stock":
            head = original.get_submodule(self.head_name)
            if type(head) is nn.Linear and head.bias is None:  # A subclass may compute something else.
                self._stand_ins[self.head_name] = Head
            replace(findings, stand_ins=self._stand_ins).apply(original, kernels)
        self.mixture = Mixture(original, kernels)
        # This module takes over the original's contents, so that parameters keep transformers' names.
        vars(self).update({name: getattr(original, name) for name in _CONTENTS}, _original=original)
        last = next(reversed(self.blocks), None)
        # The last block's MLP is needed only where a token is predicted. An MoE must still see every token, because
        # its router's statistics are over all of them.
        self._drops_unkept = isinstance(last, Block) and isinstance(last.mlp, SwiGLU)
        if isinstance(last, Block):
            last.drops_unkept = self._drops_unkept
        if self.blocks and all(isinstance(b, Block) and isinstance(b.self_attn, Attention) for b in self.blocks):
            self.body.get_submodule("rotary_emb").forward = no_angles  # type: ignore[method-assign]

    @property
    def body(self) -> nn.Module:
        """transformers' decoder: everything before the head."""
        return self.get_submodule(self._body_name)

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.get_submodule(self._layers_name).children()) if self._layers_name else []

    @property
    def fuses_head(self) -> bool:
        """Whether the head is a plain matrix: no bias, no LoRA adapter, and not on the stock path."""
        return isinstance(self.get_submodule(self.head_name), Head)

    @property
    def mixers(self) -> list[nn.Module]:
        """The modules of a hybrid model that mix tokens by a recurrence or a convolution."""
        return [self.get_submodule(name) for name in self.findings.mixers]

    @property
    def stock(self) -> Any:
        """transformers' own model on this one's weights. It can be called only on the stock path."""
        original = vars(self)["_original"]
        vars(original).update({name: getattr(self, name) for name in (*_CONTENTS, "training")})
        return original

    def add_tower(self, tower: nn.Module) -> None:
        """Make the vision tower a part of the model. Call it before `add_lora`."""

        def ask_for_gradient(module: nn.Module, args: Any, embedded: torch.Tensor) -> torch.Tensor:
            return embedded.requires_grad_() if torch.is_grad_enabled() else embedded

        self.tower = tower
        # FSDP2 reduces the first block's gradients earlier if its input has one. Ranks must agree, images or not.
        self.get_submodule(self.embedding_name).register_forward_hook(ask_for_gradient)

    def stock_for(self, ids: torch.Tensor) -> tuple[Callable[..., Any], dict[str, torch.Tensor]]:
        """`stock` and its arguments for one sequence. With images, it is the whole multimodal model."""
        if self.vision is None or not (ids < 0).any():
            return self.stock, {"input_ids": ids[None]}
        tower = self.tower or self.vision.frozen

        def forward(**arguments: Any) -> Any:
            with made_whole(tower, self.stock) as whole:
                return whole(**arguments)

        return forward, stock_inputs(self.vision.images, ids.cpu().numpy(), ids.device, self.dtype)

    def modules_of_class(self, classes: Collection[str]) -> list[nn.Module]:
        """The blocks, or parts of blocks, whose class in transformers is one of `classes`. Children come first."""
        if unknown := set(classes).difference(self._classes.values()):
            known = ", ".join(dict.fromkeys(self._classes.values()))
            raise UserError(f"This model's blocks have no {min(unknown)} for FSDP to wrap. They have {known}.")
        modules = dict(self.named_modules())
        return [modules[name] for name, kind in reversed(self._classes.items()) if kind in classes and name in modules]

    def forward(
        self,
        forest: Forest,
        output: Output | Callable[[Logits], Any] = "loss",
        cache: KeyValueCache | None = None,
        *,
        temperature: float = 1.0,
        row: Row | None = None,
    ) -> Any:
        """Run the model on a packed row. `output` chooses the result:

        `loss`        the cross entropy summed over the trained tokens, in fp32
        `log_probs`   [trained tokens] The log-probability of each trained token, branch after branch, in fp32
        `logits`      [targets, vocabulary] One row for each of `forest.target_ids`, in fp32
        `all_logits`  [tokens, vocabulary]
        `hidden`      [tokens, d_model] The input of the head
        `scores`      [branches] For a classifier: the score at each branch's last token, in fp32
        a function    What it returns for the targets' `Logits`, which are not computed. This needs `fuses_head`

        `loss` and `log_probs` do not hold all the logits at once, except on the stock path. The logits are divided by
        `temperature`. With a `cache`, the forest is a single sequence that continues the tokens of the earlier calls.
        A `row` replaces the forest's own positions and attention, as a generator's cache does.
        """
        if not (self.fuses_head if callable(output) else output in get_args(Output)):
            raise ValueError(f'output="{output}" is not one of {", ".join(get_args(Output))}.')
        if output != "hidden" and self.classifier != (output == "scores"):
            raise ValueError(f'output="{output}" needs a {"language model" if self.classifier else "classifier"}.')
        body, head = self.body, self.get_submodule(self.head_name)
        if forest.ids_with_images is not None and self.vision is None:
            raise UserError(f"The data has images, and this {self.config.model_type} model reads text only.")
        if self.path == "stock" and isinstance(output, str):
            if row is not None:
                raise ValueError("A model on the stock path runs transformers' own attention, so it takes no `row`.")
            earlier = forest.input_ids[:0]
            if cache is not None:  # It keeps only the ids, and the whole sequence runs again.
                cache.begin_pass(len(forest))
                earlier = cache.extend(self, forest.input_ids)[0][: -len(forest)]
            result = run_each_alone(
                self.stock_for, head, forest, output, temperature, earlier, in_step=self._is_sharded()
            )
            self.mixture.join_branches(forest)
            return result
        if row is None:
            row = Row(body, forest, self.kernels, cache, self._images_of(forest, cache))
        row.kept = None if output in ("all_logits", "hidden") else forest.target_positions
        if output == "scores":  # With one more, which is dropped below, a padding row too has a token to compute.
            row.kept = torch.cat([forest.branch_ends, forest.target_positions[:1]])
        hidden = run_body(body, forest.input_ids, row, self.dtype)
        if output == "hidden":
            return hidden
        if row.kept is not None and not self._drops_unkept:
            hidden = hidden.index_select(0, row.kept)
        if output == "scores":
            return head(hidden.to(self.dtype))[:-1, 0]

        counts, scale = forest.target_counts.float(), self.findings.logit_scale / temperature
        cap = self.findings.logit_cap and self.findings.logit_cap / temperature
        options: dict[str, Any] = {"targets": forest.target_ids, "logit_scale": scale, "logit_cap": cap}
        if callable(output):
            return head(hidden.to(self.dtype), lambda states, weight: output(Logits(states, weight, scale, cap)))
        if output == "loss" and self.fuses_head:
            fused = partial(self.kernels.linear_cross_entropy, target_weights=counts, **options)
            return head(hidden.to(self.dtype), fused)
        if output == "log_probs" and self.fuses_head:
            log_probs = head(hidden.to(self.dtype), partial(self.kernels.linear_log_probs, **options))
            return log_probs.index_select(0, forest.trained_targets)
        logits = head(hidden).float()
        if scale != 1:
            logits = logits * scale
        if cap:
            logits = cap * (logits / cap).tanh()
        if output in ("logits", "all_logits"):
            return logits
        # The head has a bias, a LoRA adapter or code of its own, which the fused operations would leave out.
        losses = F.cross_entropy(logits, forest.target_ids, reduction="none")
        return (losses * counts).sum() if output == "loss" else -losses.index_select(0, forest.trained_targets)

    def _images_of(self, forest: Forest, cache: KeyValueCache | None) -> Placed | None:
        if self.vision is None or (ids := forest.ids_with_images) is None:
            return None
        placed = self.vision.in_forest(forest, self.vision.encode(ids, self.tower), self.vision.require_packed())
        if cache is not None:
            assert not cache.length, "images must be among the first tokens that a cache is given"
            cache.shift = int(self.vision.shifts(ids)[-1])
        return placed

    def recording(self) -> AbstractContextManager[dict[int, Route]]:
        """Gives a dictionary that a forward pass fills with the routing of each MoE layer, for `balance_loss`."""
        return self.mixture.recording()

    def _is_sharded(self) -> bool:
        """Whether FSDP2 or ZeRO-3 makes the ranks communicate in every pass through the model."""
        # An export's check runs the model on one rank, with plain tensors in place of the parameters.
        first = next(self.parameters())
        return isinstance(first, nn.Parameter) and (hasattr(self, "reshard") or hasattr(first, "ds_id"))

    def cast_frozen(self) -> None:
        """Put the weights that do not train in the compute type. Call it before sharding."""
        for parameter in self.parameters():
            if not parameter.requires_grad and parameter.is_floating_point():
                parameter.data = parameter.data.to(self.dtype)

    def settle(self) -> None:
        """Call this once the weights are loaded. If they are not sharded, LoRA's passes then take fewer launches."""
        if self.kernels.uses_triton and all(map(is_whole, self.parameters())):
            for module in self.modules():
                if isinstance(module, RMSNorm | SwiGLU | Attention):
                    module.settle()

    def flops_per_token(self) -> float:
        """`training_flops` for one trained token. Attention is left out, because examples differ in length."""
        embedding = self.get_submodule(self.embedding_name).parameters()
        lookups = set(embedding) - set(self.get_submodule(self.head_name).parameters())
        lookups |= set(self.tower.parameters() if self.tower else ())  # It runs on patches, and not on every token.
        with unquantized(self):
            matrices = [(name, p) for name, p in self.named_parameters() if p.ndim > 1 and p not in lookups]
        # ZeRO-3 empties a parameter, and keeps its size in ds_numel.
        sizes = [(getattr(p, "ds_numel", p.numel()) * self.mixture.share_used(n), p.requires_grad) for n, p in matrices]
        trained = sum(size for size, trains in sizes if trains)
        return float(training_flops(trained, sum(size for size, _ in sizes) - trained))

    def describe(self) -> str:
        """One line for the log: the model's type, its path, and which modules Ladle replaced with faster ones."""
        name = f"{self.config.model_type}, {len(self.blocks)} layers"
        if self.path == "stock":
            return (
                f"{name}; runs transformers' own forward on one sequence at a time. This is slower and shares no "
                f"prefixes. The reason is that {self.findings.obstacle}"
            )
        path = "forest attention"
        if self.mixers:
            fast = self.findings.delta_nets and self.kernels.device.type == "cpu"
            path += f", with {len(self.mixers)} {type(self.mixers[0]).__name__} mixers on "
            path += "Ladle's gated delta rule" if fast else "whole sequences"
        counts = Counter(stand_in.__name__ for stand_in in self._stand_ins.values())
        swapped = ", ".join(f"{count} {name}" for name, count in counts.items())
        return f"{name}; {path}; swapped in: {swapped or 'nothing'}{self.mixture.describe()}"

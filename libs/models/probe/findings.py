"""Choosing a model's path: the fastest of three ways to run it that gives transformers' own results.

| path | for |
|---|---|
| `forest` | models whose tokens mix only in attention. A packed row runs in one pass |
| `mixers` | hybrids. The same, except that each recurrent or convolutional module runs on whole sequences |
| `stock` | everything else. transformers' own forward runs on one sequence at a time |

The real model has no weights yet, and may be too large for one process. So the probe runs a twin (twin.py). A path is
taken only if a packed row gives in the twin what each sequence gives alone. Any failure leads to the stock path, and
only a model that no path could train is refused. Nothing here depends on the name of a model family.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import nn

from libs.errors import UserError, first_line
from libs.kernels import Kernels
from libs.models.layers import ATTENTION_NAME, prepare_attention
from libs.models.paths.mixers import route_through_row
from libs.models.probe.comparing import TOKENS, agree, mixers_are_delta_nets, mixers_continue, modules_that_differ
from libs.models.probe.head import logit_transform
from libs.models.probe.matching import masked_attention, match_modules
from libs.models.probe.skeleton import build_skeleton
from libs.models.probe.twin import VOCABULARY, build_twin
from libs.models.stored.multimodal import is_headless
from libs.models.structure import body_name, children_of, layers_name

_NOT_CAUSAL = (
    "is not causal: a token's output depends on the tokens after it, as in an encoder. Training it to predict the next "
    "token would teach it to copy. Use a decoder-only model."
)


@dataclass(frozen=True)
class Findings:
    stand_ins: dict[str, type[nn.Module]] = field(default_factory=dict)
    """The stand-in for each module that can be replaced, by the module's name. Children come before their parents."""
    logit_scale: float = 1.0
    """The factor by which the model multiplies its head's output."""
    logit_cap: float | None = None
    """If set, the scaled logits then go through cap * tanh(logits / cap)."""
    mixers: tuple[str, ...] = ()
    """The names of the modules that mix tokens by other means than attention."""
    mixers_continue: bool = False
    """Whether the mixers can continue several sequences from the state that their shared prefix left."""
    delta_nets: bool = False
    """Whether the mixers compute the gated delta rule, for which Ladle has faster code on a CPU."""
    limits: dict[str, str] = field(default_factory=dict)
    """The attention modules that see only a "window" or a "chunk", by name."""
    attention: str = ATTENTION_NAME
    """The attention implementation to build the model with."""
    obstacle: str | None = None
    """Why the model takes the stock path. None if it does not."""

    @property
    def path(self) -> Literal["forest", "mixers", "stock"]:
        return "stock" if self.obstacle else "mixers" if self.mixers else "forest"

    def apply(self, model: Any, kernels: Kernels) -> None:
        """Change transformers' `model` so that its decoder runs on a packed row. No parameter is renamed."""
        model.config._attn_implementation = ATTENTION_NAME
        for name, module in model.named_modules():
            prepare_attention(module, self.limits.get(name), model.config.get_text_config())
        for name in self.mixers:
            route_through_row(model.get_submodule(name), self.mixers_continue, self.delta_nets)
        for name, stand_in in self.stand_ins.items():
            model.set_submodule(name, stand_in(model.get_submodule(name), kernels))


def probe(config: Any, seq_len: int, trust_remote_code: bool, obstacle: str | None = None) -> Findings:
    """Find the fastest right way to train the model of `config`. Raises a `UserError` if there is none.

    `obstacle` is a reason for the stock path that is known already.
    """
    with probing():
        skeleton = _decoder_skeleton(config, trust_remote_code)
        try:
            twin = build_twin(config, trust_remote_code)
        except NotImplementedError as error:
            _refuse_likely_encoder(skeleton.config)
            return Findings(attention="eager", obstacle=str(error))
        try:
            _check_positions(twin, seq_len)
            if obstacle:
                raise NotImplementedError(obstacle)
            findings = _packing(twin, seq_len)
            scale, cap = logit_transform(skeleton, twin)
            return replace(findings, logit_scale=scale, logit_cap=cap)
        except UserError:
            raise
        except NotImplementedError as error:
            obstacle = first_line(error)
        except Exception as error:  # An unknown architecture can fail in any way.
            obstacle = f"its layers do not run on a packed row ({first_line(error)})"
        if not _is_causal(twin):
            raise UserError(f"This {config.model_type} model {_NOT_CAUSAL}")
        return Findings(attention=_stock_attention(twin, trust_remote_code), obstacle=obstacle)


@contextmanager
def probing() -> Iterator[None]:
    """For running a copy of a model, with no effect on the caller's random numbers and with transformers silenced.

    Its warnings about a copy, such as that it runs without GPU kernels, are not about the real model.
    """
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    plain = torch.autocast("cpu", enabled=False)
    try:
        with torch.inference_mode(False), torch.no_grad(), plain, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        logging.set_verbosity(level)
        logging.warning_once.cache_clear()
        if had_bars:
            logging.enable_progress_bar()


def _decoder_skeleton(config: Any, trust_remote_code: bool) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    name = f"This {config.model_type} model"
    if getattr(config, "is_encoder_decoder", False):
        raise UserError(f"{name} has an encoder and a decoder. Ladle trains decoder-only models.")
    has_class = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if not (has_class or is_headless(config)):
        raise UserError(f"{name} is not a causal language model in transformers. Use a decoder-only model.")
    try:
        return build_skeleton(config, trust_remote_code)
    except Exception as error:  # A config's values can be wrong in any way.
        raise UserError(f"{name} cannot be built from its config.json: {first_line(error)}") from None


def _refuse_likely_encoder(config: Any) -> None:
    """Without a twin to run, only the config can tell."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if encoder or not getattr(config, "is_causal", True):
        raise UserError(f"This {config.model_type} model {_NOT_CAUSAL}")


def _packing(twin: Any, seq_len: int) -> Findings:
    """What it takes to run `twin` on a packed row. Raises `NotImplementedError` if nothing is enough."""
    kernels, layers = Kernels("torch", torch.device("cpu")), layers_name(twin)
    if layers is None or not body_name(twin):
        raise NotImplementedError("it is not a list of blocks followed by a head")
    blocks = children_of(layers, twin)
    parts = [part for block in blocks for part in children_of(block, twin)]

    def with_applied(findings: Findings) -> Any:
        patched = copy.deepcopy(twin, {id(parameter): parameter for parameter in twin.parameters()})
        findings.apply(patched, kernels)
        return patched

    def differing(findings: Findings, names: list[str]) -> list[str]:
        patched = with_applied(findings)
        found = modules_that_differ(twin, patched, names, kernels)
        # A second row, because rounding can change a router's choice between two nearly equal experts.
        again = modules_that_differ(twin, patched, names, kernels) if found else []
        return [name for name in found if name in again]

    plain = Findings(limits=masked_attention(twin, parts))
    try:
        findings = replace(plain, stand_ins=match_modules(twin, seq_len, kernels))
        if not differing(findings, blocks):
            return findings
        mixers = tuple(name for name in differing(plain, parts + blocks) if name in parts)
    except TypeError as error:
        if "row" not in str(error):
            raise
        raise NotImplementedError("its blocks do not hand keyword arguments down to their attention") from None
    # A mixer runs transformers' own code, so nothing inside it is replaced.
    inside = tuple(f"{name}." for name in mixers)
    stand_ins = {name: kind for name, kind in findings.stand_ins.items() if not f"{name}.".startswith(inside)}
    findings = replace(findings, stand_ins=stand_ins, mixers=mixers)
    try:
        if mixers and not differing(findings, blocks):
            patched = with_applied(findings)
            continues, delta_nets = mixers_continue(patched, kernels), mixers_are_delta_nets(patched, kernels)
            return replace(findings, mixers_continue=continues, delta_nets=delta_nets)
    except Exception:  # What differed was not a mixer, but attention of an unknown kind.
        pass
    raise NotImplementedError("its attention or its positions work in a way that a packed row does not reproduce")


def _check_positions(twin: Any, seq_len: int) -> None:
    """Refuse a `seq_len` beyond the model's positions. Rule out packing if RoPE's frequencies change before it."""
    input_ids, near = torch.randint(VOCABULARY, (1, TOKENS)), torch.arange(TOKENS).clamp(max=seq_len - 1)[None]
    far = torch.cat([near[:, :-1], torch.tensor([[seq_len - 1]])], dim=1)
    options = {"attention_mask": torch.ones_like(input_ids), "use_cache": False}
    config = twin.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    limit = rope.get("original_max_position_embeddings", getattr(config, "max_position_embeddings", None))

    try:
        # The far one first, so that the twin is left with the frequencies that it started with.
        late, early = (twin(input_ids, position_ids=ids, **options).logits[:, :-1] for ids in (far, near))
    except (IndexError, RuntimeError):
        if limit and seq_len > limit:
            raise UserError(
                f"--seq_len {seq_len} is more positions than this model has. Use at most {limit}."
            ) from None
        raise
    if not agree(late, early):
        raise NotImplementedError(
            f"it rescales RoPE for sequences of more than {limit} tokens, so one long example would change the others "
            f"in its row (--seq_len {limit} avoids this)"
        )


def _is_causal(twin: Any) -> bool:
    """Whether the first half of a sequence has logits that do not depend on the second half."""
    half, first_late_id = TOKENS // 2, VOCABULARY // 2
    early, late = torch.randint(4, first_late_id, (2, 1, half))
    looked_up = []

    def keep(module: nn.Module, args: Any, embedded: torch.Tensor) -> None:
        looked_up.append((args[0], embedded))

    # Where nothing leaks, this gradient is exactly 0. So it shows a leak that is too faint to see in the logits.
    with torch.enable_grad(), twin.get_input_embeddings().register_forward_hook(keep), suppress(Exception):
        logits = twin(torch.cat([early, late + first_late_id], dim=1), use_cache=False).logits[:, :half]
        ids, embedded = looked_up[0]
        (gradient,) = torch.autograd.grad((logits * torch.randn_like(logits)).sum(), embedded)
        return not gradient[(ids >= first_late_id) & (ids < VOCABULARY)].norm() > 1e-6 * gradient.norm()
    # The twin has no backward pass, or uses its embedding in an unusual way.
    one, other = (twin(torch.cat([early, rest], dim=1), use_cache=False).logits[:, :half] for rest in (early, late))
    return agree(one, other, 1e-3)


def _stock_attention(twin: Any, trust_remote_code: bool) -> str:
    """PyTorch's fused attention if it gives the same logits. Some models leave a feature out when they use it."""
    input_ids = torch.randint(VOCABULARY, (1, TOKENS))
    expected = twin(input_ids, use_cache=False).logits
    try:
        fused = build_skeleton(twin.config, trust_remote_code, "sdpa").eval()
        fused.load_state_dict(twin.state_dict(), assign=True)
        return "sdpa" if agree(fused(input_ids, use_cache=False).logits, expected) else "eager"
    except Exception:  # This model has no such implementation.
        return "eager"

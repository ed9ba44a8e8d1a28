"""The probe: running an architecture to find out which optimizations keep its results the same.

The real model has no weights yet, and may be too large for one process. So the probe runs a twin: a model with the
same classes, layers and head size, but narrow and with random weights. It answers two questions.

- Which modules can be replaced by Ladle's faster ones (the stand-ins in layers.py)? Only those whose stand-in gives
  the same output in the twin.
- Can examples be packed? Only if a packed batch gives what transformers' own forward gives on each example alone.

Nothing here depends on the name of a model family.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from libs.data.forest import Branch, Forest
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models.layers import ATTENTION_NAME, STAND_INS, Row, transformers_attention
from libs.models.pretrained import first_line
from libs.parallel import allocate, meta_parameters

_VOCABULARY = 64
_TOKENS = 12
# The twin's sizes. Attention windows shrink too, so that the probe's short sequences are longer than a window.
_NARROW = {
    "vocab_size": _VOCABULARY,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "shared_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "sliding_window": 5,
    "window_size": 5,
    "attention_window_size": 5,
    "attention_chunk_size": 5,
}


@dataclass(frozen=True)
class Findings:
    stand_ins: dict[str, type[nn.Module]]
    """The stand-in for each module that can be replaced, by the module's name. Children come before their parents."""
    logit_scale: float
    """The factor by which the model multiplies its head's output."""


def build_skeleton(config: Any, trust_remote_code: bool, attention: str = "eager") -> Any:
    """transformers' model for `config`, with fp32 parameters on the meta device and real buffers."""
    from transformers import AttentionInterface, AutoModelForCausalLM

    AttentionInterface.register(ATTENTION_NAME, transformers_attention)
    with meta_parameters():
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=trust_remote_code,
        )
    model.config._attn_implementation = attention
    return model


def swap_modules(model: nn.Module, stand_ins: dict[str, type[nn.Module]], kernels: Kernels) -> None:
    for name, stand_in in stand_ins.items():
        model.set_submodule(name, stand_in(model.get_submodule(name), kernels))


def run_body(body: Any, input_ids: Tensor, row: Row, dtype: torch.dtype) -> Tensor:
    """input_ids: [tokens] -> final hidden states: [tokens, d_model]"""
    embedded = body.get_input_embeddings()(input_ids[None]).to(dtype)
    outputs = body(inputs_embeds=embedded, position_ids=row.position_ids[None], use_cache=False, row=row)
    return outputs[0].squeeze(0)


def probe(config: Any, seq_len: int, trust_remote_code: bool) -> Findings:
    """Find the modules that can be replaced. Refuses an architecture that would train wrongly on packed examples."""
    refusal = f"A {config.model_type} model cannot be trained on packed examples"
    if config.get_text_config() is not config:
        raise UserError(f"{refusal}: it is multimodal. Save its language model alone, and train that.")
    kernels = Kernels("torch", torch.device("cpu"))
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        try:
            twin = _twin(config, trust_remote_code)
            _check_positions(twin, seq_len)
            patched = copy.deepcopy(twin)
            stand_ins = _match_modules(copy.deepcopy(twin), seq_len, kernels)
            swap_modules(patched, stand_ins, kernels)
            patched.config._attn_implementation = ATTENTION_NAME
            # Try twice, because rounding can change a router's choice between two nearly equal experts.
            if not any(_packs_exactly(twin, patched, kernels) for _ in range(2)):
                raise NotImplementedError("its tokens mix in a way other than causal or sliding-window attention")
            logit_scale = _logit_scale(_twin(config, trust_remote_code, for_head=True))
        except UserError:
            raise
        except Exception as error:  # An unknown architecture can fail in any way.
            raise UserError(f"{refusal}: {first_line(error)}. Use a Llama-like model.") from None
    return Findings(stand_ins, logit_scale)


def _twin(config: Any, trust_remote_code: bool, for_head: bool = False) -> Any:
    config = copy.deepcopy(config)
    sizes: dict[str, Any] = {name: size for name, size in _NARROW.items() if getattr(config, name, None)}
    if heads := getattr(config, "num_attention_heads", None):
        sizes |= {"num_attention_heads": 2, "hidden_size": 2 * (config.hidden_size // heads)}
        if kv_heads := getattr(config, "num_key_value_heads", None):
            sizes["num_key_value_heads"] = 2 if kv_heads == heads else 1
    if for_head:  # A logit scale may depend on the width, but not on the depth.
        sizes |= {"hidden_size": config.hidden_size, "num_hidden_layers": 1}
    for name, size in {**sizes, "pad_token_id": None}.items():
        setattr(config, name, size)
    twin = build_skeleton(config, trust_remote_code)
    if sum(parameter.numel() for parameter in twin.parameters()) > 2**28:
        raise NotImplementedError("its config does not name its sizes as Llama's does")
    allocate(twin, torch.device("cpu"))
    for parameter in twin.parameters():
        if parameter.ndim < 2:
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.normal_(0, 1 / math.sqrt(parameter.shape[-1]))
    return twin.eval()


def _agree(actual: Any, expected: Any, tolerance: float = 1e-4) -> bool:
    if isinstance(expected, tuple):  # Attention also returns its weights.
        return isinstance(actual, tuple) and len(actual) == len(expected) and _agree(actual[0], expected[0])
    return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance * expected.norm())


def _check_positions(twin: Any, seq_len: int) -> None:
    """Refuse a `seq_len` beyond the model's positions, or at which dynamic or long RoPE changes its frequencies."""
    input_ids, near = (
        torch.randint(_VOCABULARY, (1, _TOKENS)),
        torch.arange(_TOKENS).clamp(max=seq_len - 1)[None],
    )
    far = torch.cat([near[:, :-1], torch.tensor([[seq_len - 1]])], dim=1)
    options = {"attention_mask": torch.ones_like(input_ids), "use_cache": False}
    expected = twin(input_ids, position_ids=near, **options).logits[:, :-1]
    try:
        if _agree(twin(input_ids, position_ids=far, **options).logits[:, :-1], expected):
            return
        cause = "makes this model rescale RoPE, so one long example would change the examples packed with it"
    except IndexError:
        cause = "is more positions than this model has"
    rope = getattr(twin.config, "rope_parameters", None) or {}
    limit = rope.get("original_max_position_embeddings", twin.config.max_position_embeddings)
    raise UserError(f"--seq_len {seq_len} {cause}. Use at most {limit}.")


def _match_modules(twin: Any, seq_len: int, kernels: Kernels) -> dict[str, type[nn.Module]]:
    """Records each module's inputs and output in one pass, and replays them through every stand-in."""
    calls: dict[str, tuple[tuple[Any, ...], dict[str, Any], Any]] = {}

    def recorder(name: str) -> Callable[..., None]:
        return lambda module, *call: calls.update({name: call})  # A child returns before its parent.

    # Make any feature that a stand-in lacks show in the output: large activations reveal a clamp, training mode
    # reveals dropout, and late positions reveal a scale that grows with the position.
    for parameter in twin.parameters():
        parameter.mul_(4 if parameter.ndim > 1 else 1)
    input_ids = torch.randint(_VOCABULARY, (min(_TOKENS, seq_len),))
    position_ids = torch.arange(seq_len - len(input_ids), seq_len)
    hooks = [module.register_forward_hook(recorder(n), with_kwargs=True) for n, module in twin.named_modules()]
    twin.train()(input_ids[None], position_ids=position_ids[None], use_cache=False)
    for hook in hooks:
        hook.remove()

    twin.config._attn_implementation = ATTENTION_NAME
    row = Row(twin.base_model, Forest.of([_branch(input_ids)]), kernels)
    row.position_ids = position_ids
    matches = {}
    for name, (args, kwargs, output) in calls.items():
        original = twin.get_submodule(name)
        for stand_in in STAND_INS:
            try:
                candidate = stand_in(original, kernels)
                actual = candidate(*args, **kwargs, **({"row": row} if kwargs else {}))
                if set(candidate.state_dict()) != set(original.state_dict()) or not _agree(actual, output):
                    continue
            except (AttributeError, TypeError, ValueError, RuntimeError, AssertionError):
                continue  # This stand-in is for another kind of module.
            matches[name] = stand_in
            twin.set_submodule(name, candidate)
            break
    return matches


def _packs_exactly(twin: Any, patched: Any, kernels: Kernels) -> bool:
    trunk, other, tail = torch.randint(_VOCABULARY, (3, _TOKENS))
    sequences = [trunk, other, torch.cat([trunk[:4], tail[4:]]), torch.cat([trunk[:7], tail[:3]])]
    forest = Forest.of([_branch(ids) for ids in sequences])
    body = patched.base_model
    try:
        hidden = run_body(body, forest.input_ids, Row(body, forest, kernels), torch.float32)
    except TypeError:
        raise NotImplementedError("its blocks do not hand keyword arguments down to their attention") from None
    return all(
        _agree(hidden[on_branch], twin.base_model(ids[None], use_cache=False)[0][0], tolerance=2e-4)
        for ids, on_branch in zip(sequences, forest.branch_mask(), strict=True)
    )


def _logit_scale(twin: Any) -> float:
    head, input_ids = twin.get_output_embeddings(), torch.randint(_VOCABULARY, (1, _TOKENS))
    head.weight.mul_(8)  # Large enough for a cap on the logits to show.
    plain = head(twin.base_model(input_ids, use_cache=False)[0]).double()
    logits = twin(input_ids, use_cache=False).logits.double()
    scale = float((plain * logits).sum() / plain.square().sum())
    if not _agree(plain * scale, logits, tolerance=1e-5):
        raise NotImplementedError("its logits are not a multiple of its head's output")
    return scale


def _branch(ids: Tensor) -> Branch:
    return Branch(ids.numpy(), np.ones(len(ids), dtype=bool))

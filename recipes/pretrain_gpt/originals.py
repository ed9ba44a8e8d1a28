"""Reads and writes the checkpoint files of CS336's train.py, and reads those of LightGPT's pretrain.py."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from libs.data import read_json
from libs.errors import UserError
from libs.parallel import fill
from model import GPT, GPTConfig

CS336_WEIGHTS, CS336_CONFIG = "model.pt", "model_config.json"

# Each weight's name in Ladle, in CS336 and in LightGPT. N stands for the layer's number.
_NAMES = [
    ("embedding.weight", "token_embeddings.weight", "token_embeddings.weight"),
    ("positions.weight", "position_embeddings.weight", None),
    ("blocks.N.attention_norm.weight", "layers.N.ln1.weight", "body.N.norm1.weight"),
    ("blocks.N.attention.qkv.weight", "layers.N.attn.in_proj_weight", "body.N.attention.in_proj_weight"),
    ("blocks.N.attention.out.weight", "layers.N.attn.out_proj.weight", "body.N.attention.out_proj.weight"),
    ("blocks.N.ffn_norm.weight", "layers.N.ln2.weight", "body.N.norm2.weight"),
    ("blocks.N.ffn.up.weight", "layers.N.ffn.w1.weight", "body.N.mlp.layers.0.weight"),
    ("blocks.N.ffn.out.weight", "layers.N.ffn.w2.weight", "body.N.mlp.layers.2.weight"),
    ("norm.weight", "ln_final.weight", "output_norm.weight"),
]
_TO_CS336 = {ours: cs336 for ours, cs336, _ in _NAMES}
_FROM_CS336 = {cs336: ours for ours, cs336, _ in _NAMES}
_FROM_LIGHTGPT = {lightgpt: ours for ours, _, lightgpt in _NAMES if lightgpt}
_CS336_SIZES = ("vocab_size", "d_model", "num_layers", "num_heads", "d_ff")
_SMALLEST_ENCODING = 50_257
_LIGHTGPT_ROW_LENGTH = 1024  # The file records no length. The model has no positions, so any length works.


@dataclass(frozen=True)
class LightGPTFile:
    config: GPTConfig
    weights: dict[str, Tensor]
    optimizer_state: dict[str, dict[str, Tensor]]
    """Adafactor's state for each parameter, keyed by Ladle's name for the parameter."""
    epoch: int
    encoding: str

    @property
    def usable_encoding(self) -> str | None:
        """The tiktoken encoding that the file names, or None if the model's vocabulary is too small to hold it."""
        return self.encoding if self.config.vocab_size >= _SMALLEST_ENCODING else None


def read_cs336(file: Path) -> tuple[GPTConfig, dict[str, Tensor]]:
    saved = read_json(file.with_name(CS336_CONFIG))
    try:
        sizes = {name: saved[name] for name in _CS336_SIZES}
        config = GPTConfig("cs336", seq_len=saved["context_length"], num_kv_heads=saved["num_heads"], **sizes)
    except (KeyError, TypeError) as error:
        raise UserError(f"{file.with_name(CS336_CONFIG)} is not a CS336 model's: it lacks {error}.") from None
    return config, _our_weights(_load(file), _FROM_CS336, "lm_head.weight", file)


def write_cs336(config: GPTConfig, weights: dict[str, Tensor], folder: Path) -> None:
    sizes = {name: getattr(config, name) for name in _CS336_SIZES} | {"context_length": config.seq_len}
    dropout = {"attn_pdrop": config.attention_dropout or None, "residual_pdrop": config.dropout or None}
    (folder / CS336_CONFIG).write_text(json.dumps(sizes | dropout, indent=4))
    theirs = {rename(name, _TO_CS336): tensor for name, tensor in weights.items()}
    with (folder / CS336_WEIGHTS).open("wb") as file:
        torch.save(theirs | {"lm_head.weight": weights["embedding.weight"]}, file)


def read_lightgpt(file: Path) -> LightGPTFile:
    saved = _load(file)
    try:
        args = saved["model_args"]
        width, heads = args["embedding_dimensions"], args["num_heads"]
        sizes = (width, args["num_layers"], heads, heads, width * args["feed_forward_ratio"])
        config = GPTConfig("lightgpt", args["vocabulary_size"], _LIGHTGPT_ROW_LENGTH, *sizes)
        weights = _our_weights(saved["model"], _FROM_LIGHTGPT, "output_layer.weight", file)
        # An optimizer numbers the parameters in the order in which the model lists them.
        states = saved.get("optimizer", {}).get("state", {})
        by_name = {name: states[index] for index, name in enumerate(weights) if index in states}
        return LightGPTFile(config, weights, by_name, saved["epoch"], saved["token_encoding"])
    except KeyError as error:
        raise UserError(
            f"{file} is not a LightGPT checkpoint (it lacks {error}), nor a CS336 one (no {CS336_CONFIG} is beside it)."
        ) from None


def import_original(file: Path, model: GPT, optimizer: torch.optim.Optimizer | None, epoch_steps: int | None) -> int:
    """Loads a CS336 or LightGPT file into `model`, which may be sharded.

    Given an `optimizer`, it also restores the optimizer state and returns the number of steps already trained.
    Otherwise it returns 0.
    """
    saved = None if file.with_name(CS336_CONFIG).exists() else read_lightgpt(file)
    config, weights = (saved.config, saved.weights) if saved else read_cs336(file)
    for name in ("architecture", *_CS336_SIZES, *([] if saved else ["seq_len"])):
        if getattr(config, name) != getattr(model.config, name):
            raise UserError(f"{file} has {name} {getattr(config, name)}, and this run {getattr(model.config, name)}.")
    load_weights(model, weights, file)
    if optimizer is None:
        return 0
    if not saved or not epoch_steps or "beta2_decay" not in optimizer.param_groups[0]:
        raise UserError(
            f"{file}: only a LightGPT checkpoint under --config lightgpt continues with its optimizer. "
            "Add --init_mode weights to start from its weights."
        )
    for name, parameter in model.named_parameters():
        state = saved.optimizer_state.get(name, {})
        if state.get("row_var", state.get("variance", torch.empty(0))).shape[:1] != parameter.shape[:1]:
            raise UserError(f"{file} has no whole optimizer state for {name}. Add --init_mode weights.")
        optimizer.state[parameter] = {
            key: value.to("cpu" if key == "step" else parameter.device, copy=True) for key, value in state.items()
        }
    return saved.epoch * epoch_steps


def load_weights(model: GPT, weights: dict[str, Tensor], source: Path) -> None:
    """`weights` must hold every parameter of `model`, and may hold its buffers."""
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in weights}
    wanted = {name: tensor.shape for name, tensor in (dict(model.named_parameters()) | buffers).items()}
    for name in sorted(wanted.keys() | weights.keys()):
        if name not in weights or wanted.get(name) != weights[name].shape:
            raise UserError(f"{source} does not fit its own description: {name} is missing, extra or of another shape.")
    fill(model, lambda name, slices: weights[name][slices])
    for name, buffer in buffers.items():
        buffer.copy_(weights[name])


def rename(name: str, table: dict[str, str]) -> str:
    """Looks a weight's name up in `table`, where N stands for the layer's number. Unknown names stay unchanged."""
    layer = re.search(r"\.\d+\.", name)
    return (
        table.get(name.replace(layer[0], ".N.", 1), name).replace(".N.", layer[0]) if layer else table.get(name, name)
    )


def _our_weights(state: dict[str, Any], table: dict[str, str], head: str, file: Path) -> dict[str, Tensor]:
    # DDP and torch.compile each put a prefix on every name.
    weights = {rename(re.sub(r"^(module\.|_orig_mod\.)+", "", name), table): tensor for name, tensor in state.items()}
    if "embedding.weight" not in weights:
        raise UserError(f"{file} has no token_embeddings.weight, so it is neither CS336's nor LightGPT's.")
    if not torch.equal(weights.pop(head, weights["embedding.weight"]), weights["embedding.weight"]):
        raise UserError(f"{file}: {head} differs from the token embedding, to which this architecture ties it.")
    return weights


def _load(file: Path) -> dict[str, Any]:
    try:
        saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except FileNotFoundError:
        raise UserError(f"{file} does not exist.") from None
    except Exception:  # A truncated file, another format and a pickle with code each raise a different type.
        raise UserError(f"{file} is cut short, is no PyTorch checkpoint, or holds code, which is never run.") from None
    if not isinstance(saved, dict):
        raise UserError(f"{file} holds a {type(saved).__name__}, not a checkpoint.")
    return saved

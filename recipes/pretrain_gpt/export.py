"""Write a gpt2 or modern model as a transformers folder: GPT2LMHeadModel or Qwen3ForCausalLM, with no custom code.

The export is run beside model.py's model, and is refused if their logits differ, as they may once you change model.py.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import export_new_model, note_average
from libs.parallel import round_unbiased
from libs.pretraining import for_export, require_own_model
from libs.training import Average, AverageFlags, ExportType, main, new_folder
from model import GPTConfig
from originals import rename
from storage import open_model

logger = logging.getLogger(__name__)

_GPT2_NAMES = {
    "embedding": "transformer.wte",
    "positions": "transformer.wpe",
    "blocks.N.attention_norm": "transformer.h.N.ln_1",
    "blocks.N.attention.qkv": "transformer.h.N.attn.c_attn",
    "blocks.N.attention.out": "transformer.h.N.attn.c_proj",
    "blocks.N.ffn_norm": "transformer.h.N.ln_2",
    "blocks.N.ffn.up": "transformer.h.N.mlp.c_fc",
    "blocks.N.ffn.out": "transformer.h.N.mlp.c_proj",
    "norm": "transformer.ln_f",
}
_QWEN3_NAMES = {
    "embedding": "model.embed_tokens",
    "blocks.N.attention_norm": "model.layers.N.input_layernorm",
    "blocks.N.attention.qkv": "model.layers.N.self_attn.{}_proj",
    "blocks.N.attention.q_norm": "model.layers.N.self_attn.q_norm",
    "blocks.N.attention.k_norm": "model.layers.N.self_attn.k_norm",
    "blocks.N.attention.out": "model.layers.N.self_attn.o_proj",
    "blocks.N.ffn_norm": "model.layers.N.post_attention_layernorm",
    "blocks.N.ffn.gate": "model.layers.N.mlp.gate_proj",
    "blocks.N.ffn.up": "model.layers.N.mlp.up_proj",
    "blocks.N.ffn.out": "model.layers.N.mlp.down_proj",
    "norm": "model.norm",
}


class ExportFlags(AverageFlags):
    checkpoint: str
    """A run's folder, or one of its checkpoints/step-N."""
    output_dir: str
    """A new or empty folder."""
    export_dtype: ExportType = "float32"
    """The type of the weights on disk."""
    tokenizer: str | None = None
    """The tokenizer to put in the export. By default the one that the model was trained with."""
    trust_remote_code: bool = False
    """Allow a transformers tokenizer to run the Python code that comes with it."""


def export(flags: ExportFlags) -> None:
    with new_folder(flags.output_dir) as folder:
        write(flags, folder)
    logger.info("Wrote %s", flags.output_dir)


def write(flags: ExportFlags, folder: Path) -> None:
    average = Average.open(flags.checkpoint, "gpt") if flags.average else None
    stored = open_model(average.path if average else flags.checkpoint)
    if average:
        for part in average.parts:
            require_own_model(flags.folder, part.run_dir, part)
        stored = replace(stored, weights={**average.weights(), **average.buffers()})
    config = stored.config
    if config.architecture not in ("gpt2", "modern"):
        raise UserError(
            f"transformers has no class for the {config.architecture} architecture. Only gpt2 and modern export."
        )
    tokenizer = stored.tokenizer(flags.tokenizer, flags.trust_remote_code)

    end = tokenizer.eot_id if tokenizer else None
    # A pad token in config.json would freeze the end-of-text embedding in any later training.
    shared = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": None}
    dtype = getattr(torch, flags.export_dtype)
    # The export is compared with the model itself, so the model gets the same rounded weights.
    weights = {name: round_unbiased(name, tensor, dtype) for name, tensor in stored.weights.items()}
    hf_config, renamed = (as_gpt2 if config.architecture == "gpt2" else as_qwen3)(config, weights, shared)
    # The embedding may have rows that stand for no text, and sampling must never choose one of them.
    meaningless = [*tokenizer.unassigned_ids, *range(tokenizer.vocab_size, config.vocab_size)] if tokenizer else []
    export_new_model(
        hf_config,
        renamed.items(),
        folder,
        tokenizer=tokenizer.to_transformers() if tokenizer else None,
        dtype=dtype,
        generation_changes={"pad_token_id": end, "suppress_tokens": meaningless or None},
        model=for_export(replace(stored, weights=weights).build(Kernels("torch"), torch.float32)),
        seq_len=config.seq_len,
        run_dir=stored.folder,
        step=stored.step,
    )
    if average:
        note_average(folder, average.steps)
    if not tokenizer:
        logger.warning("This model has no tokenizer, so the export has none. Name one with --tokenizer.")


def as_gpt2(config: GPTConfig, weights: dict[str, Tensor], shared: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    from transformers import GPT2Config

    hf_config = GPT2Config(
        architectures=["GPT2LMHeadModel"],
        vocab_size=config.vocab_size,
        n_positions=config.seq_len,
        n_embd=config.d_model,
        n_layer=config.num_layers,
        n_head=config.num_heads,
        n_inner=config.d_ff,
        resid_pdrop=config.dropout,
        embd_pdrop=config.dropout,
        attn_pdrop=config.attention_dropout,
        tie_word_embeddings=config.tie_embeddings,
        **shared,
    )
    renamed: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        module, _, kind = name.rpartition(".")
        # GPT-2 stores its blocks' matrices as [inputs, outputs].
        transposed = tensor.ndim == 2 and name.startswith("blocks.")
        renamed[f"{rename(module, _GPT2_NAMES)}.{kind}".removeprefix(".")] = tensor.T if transposed else tensor
    return hf_config, renamed


def as_qwen3(config: GPTConfig, weights: dict[str, Tensor], shared: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    from transformers import Qwen3Config

    hf_config = Qwen3Config(
        architectures=["Qwen3ForCausalLM"],
        vocab_size=config.vocab_size,
        max_position_embeddings=config.seq_len,
        hidden_size=config.d_model,
        num_hidden_layers=config.num_layers,
        num_attention_heads=config.num_heads,
        num_key_value_heads=config.num_kv_heads,
        head_dim=config.head_dim,
        intermediate_size=config.d_ff,
        rms_norm_eps=config.variant.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": config.rope_theta},
        attention_dropout=config.attention_dropout,
        tie_word_embeddings=config.tie_embeddings,
        **shared,
    )
    renamed: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        module = name.removesuffix(".weight")
        # A name that the table lacks stays as it is, so that a refusal can quote it.
        theirs = name if rename(module, _QWEN3_NAMES) == module else f"{rename(module, _QWEN3_NAMES)}.weight"
        if "{}" in theirs:  # Qwen3 has three matrices where this model has one.
            kv_rows = config.num_kv_heads * config.head_dim
            parts = tensor.tensor_split([config.d_model, config.d_model + kv_rows])
            renamed |= {theirs.format(letter): part for letter, part in zip("qkv", parts, strict=True)}
        else:
            renamed[theirs] = tensor
    return hf_config, renamed


if __name__ == "__main__":
    main(export, ExportFlags)

"""Today's popular architectures at a tiny size, each with the structure of its published config.

Windows and chunks are a few tokens long, and caps are low, so that short test sequences reach them.
"""

import copy
import re
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.tiny_tokenizer import CHATML, tiny_tokenizer

VOCAB_SIZE = 384
"""More than any family's tokenizer needs, as in the real models."""

_COMMON = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
_COMMON |= {"intermediate_size": 48, "max_position_embeddings": 8192, "initializer_range": 0.1}
_COMMON |= {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
_MROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
_MROPE |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
_DELTA = {"num_hidden_layers": 3, "layer_types": [_LINEAR, _FULL, _LINEAR], "head_dim": 32}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_QWEN_MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN_MOE |= {"shared_expert_intermediate_size": 16}
_GEMMA = {"num_hidden_layers": 2, "layer_types": [_SLIDING, _FULL], "head_dim": 16, "sliding_window": 7}
_GEMMA |= {"pad_token_id": 1}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "routed_scaling_factor": 2.5}

_TEXT = {
    "qwen3_5": _DELTA | {"rope_parameters": _MROPE, "tie_word_embeddings": True},
    "qwen3_5_moe": _DELTA | _QWEN_MOE | {"rope_parameters": _MROPE},
    "qwen3_next": _DELTA | _QWEN_MOE,
    "gemma2": _GEMMA | {"query_pre_attn_scalar": 12, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gemma3": _GEMMA
    | {
        "query_pre_attn_scalar": 12,
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        },
    },
    # Like E2B: per-layer embeddings, wider heads in global layers, and two layers that reuse keys and values.
    "gemma4": _GEMMA
    | {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2, "head_dim": 8}
    | {"global_head_dim": 16, "num_key_value_heads": 1, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0}
    | {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 8},
    "gpt_oss": {"num_hidden_layers": 2, "head_dim": 16, "sliding_window": 7, "intermediate_size": 64}
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "swiglu_limit": 1.0}
    | {"rope_parameters": _YARN | {"truncate": False}},
    # Like Ministral 3, whose queries grow with the position once it passes the original length.
    "mistral3": {"model_type": "ministral3", "num_hidden_layers": 2, "head_dim": 16}
    | {
        "rope_parameters": _YARN
        | {"original_max_position_embeddings": 16, "factor": 512.0, "llama_4_scaling_beta": 0.1}
        | {"mscale": 1.0, "mscale_all_dim": 1.0}
    },
    # Dense and MoE layers alternate, and the last layer has no RoPE and scales its queries by position.
    "llama4": {"num_hidden_layers": 3, "no_rope_layer_interval": 3, "attention_chunk_size": 8, "floor_scale": 8}
    | {"head_dim": 16, "interleave_moe_layer_step": 2, "num_local_experts": 4, "intermediate_size_mlp": 64},
    # Like Phi-4-mini: the long factors apply to sequences of over 4,096 tokens.
    "phi3": {"num_hidden_layers": 2, "max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
    | {"sliding_window": 262144, "tie_word_embeddings": True}
    | {
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
        | {"short_factor": [1.0, 1.1, 1.3], "long_factor": [1.0, 4.0, 30.0]}
    },
    "glm4_moe": _ROUTED | {"num_hidden_layers": 3, "head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": _ROUTED
    | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1, "num_key_value_heads": 4}
    | {"q_lora_rank": 12, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
    | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", _FULL, "conv"], "block_multiple_of": 16},
    "granitemoehybrid": {"num_hidden_layers": 3, "layer_types": [_LINEAR, _FULL, _LINEAR], "intermediate_size": 16}
    | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "position_embedding_type": "nope"}
    | {"num_local_experts": 8, "shared_intermediate_size": 32, "tie_word_embeddings": True, "logits_scaling": 6.0}
    | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 0.25},
    "nemotron_h": _ROUTED
    | {"layers_block_type": [_LINEAR, "moe", _FULL, "mlp", _LINEAR], "moe_shared_expert_intermediate_size": 32}
    | {"head_dim": 16, "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 16},
}

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 24, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 16}
_IMAGE = {"image_size": 8, "patch_size": 2}
_TOWERS = {
    "qwen3_5": {"vision_config": _QWEN_TOWER, "tie_word_embeddings": True},
    "qwen3_5_moe": {"vision_config": _QWEN_TOWER},
    "gemma3": {"vision_config": _TOWER | _IMAGE | {"vision_use_head": False}, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": _TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 16}
        | {"use_clipped_linears": True},
        "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
        | {"subsampling_conv_channels": [8, 4]},
    },
    "mistral3": {"vision_config": _TOWER | _IMAGE, "image_token_index": VOCAB_SIZE - 1, "tie_word_embeddings": False},
    "llama4": {
        "vision_config": _TOWER
        | _IMAGE
        | {"intermediate_size": 64, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
    },
}

# The name of TRL's copy of the chat template, the end token, and the other tokens that stop generation.
_CHAT = {
    "qwen3_5": ("qwen3_5_nothink", "<|im_end|>"),
    "qwen3_5_moe": ("qwen3_5_think", "<|im_end|>"),
    "qwen3_next": ("qwen3_instruct_2507", "<|im_end|>"),
    "gemma2": ("gemma", "<eos>", "<end_of_turn>"),
    "gemma3": ("gemma3", "<eos>", "<end_of_turn>"),
    "gemma4": ("gemma4", "<eos>", "<turn|>", "<|tool_response>"),
    "gpt_oss": ("gptoss", "<|return|>", "<|call|>"),
    "mistral3": ("mistral_medium_3_5", "</s>"),
    "llama4": (None, "<|im_end|>"),
    "phi3": ("phi4_mini", "<|endoftext|>", "<|end|>"),
    "glm4_moe": ("glm4moe", "<|endoftext|>", "<|user|>", "<|observation|>"),
    "deepseek_v3": ("deepseekv3", "<｜end▁of▁sentence｜>"),
    "lfm2": ("lfm2", "<|im_end|>"),
    "granitemoehybrid": (None, "<|im_end|>"),
    "nemotron_h": ("nemotron_3_nano", "<|im_end|>"),
}

FAMILIES = tuple(_TEXT)
MULTIMODAL = tuple(_TOWERS)
HYBRIDS = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h")
MIXTURES = ("qwen3_5_moe", "qwen3_next", "gpt_oss", "llama4", "glm4_moe", "deepseek_v3", "granitemoehybrid")
MIXTURES += ("nemotron_h",)


def family_config(family, text_only=False, **changes):
    """`changes` apply to the language model. With `text_only`, a multimodal family has no other towers."""
    text = copy.deepcopy(_COMMON | _TEXT[family] | changes)
    if family not in _TOWERS:
        return AutoConfig.for_model(family, **text)
    config = AutoConfig.for_model(family, text_config=text, **copy.deepcopy(_TOWERS[family]))
    return config.get_text_config() if text_only else config


def family_model(family, text_only=False, seed=0, **changes):
    """A plain transformers model with random weights, of the class that the family's checkpoints name."""
    config = family_config(family, text_only, **changes)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = _auto_class(config).from_config(config, attn_implementation="eager", experts_implementation="eager")
        for name, tensor in model.state_dict().items():
            # Ones and zeros would hide a norm's weight, a bias or a router's correction going unused.
            if tensor.is_floating_point() and tensor.ndim and (tensor.ndim == 1 or name.endswith("bias")):
                tensor.add_(0.1 * torch.randn_like(tensor))
            # The initial value erases the state at every token. That would hide a wrong state, and it leaves
            # transformers' own gradient of the decay with few correct digits.
            if name.endswith("linear_attn.dt_bias"):
                tensor.sub_(5)
    return model.eval()


def family_tokenizer(family):
    """The tiny tokenizer with the family's chat template and its tags. If TRL has no copy, it is ChatML."""
    name, end, *stops = _CHAT[family]
    template = CHATML
    if name and (trl := find_spec("trl")):
        template = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
    else:
        end = "<|im_end|>"
    tokenizer = tiny_tokenizer(template, eos_token=end)
    tags = re.findall(r"""<[\w/|｜▁]+>|<\|"\|>|\[/?[A-Z_]{4,}\]""", template)
    tokenizer.add_tokens(sorted({*tags, *stops}), special_tokens=True)
    return tokenizer


def save_family(folder, family, dtype=torch.float32, text_only=False, **changes):
    """Write a checkpoint as the family publishes it: its class, its tensor names on disk, and its stop tokens."""
    tokenizer = family_tokenizer(family)
    model = family_model(family, text_only, **({"eos_token_id": tokenizer.eos_token_id} | changes))
    stops = dict.fromkeys([tokenizer.eos_token, *_CHAT[family][2:]])
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(list(stops))
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load_family(folder):
    """The whole model as plain transformers loads it, which must need every tensor there and no other."""
    model, report = _auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model


def _auto_class(config):
    return AutoModelForCausalLM if config.get_text_config() is config else AutoModelForImageTextToText

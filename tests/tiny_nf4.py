"""References for NF4: transformers with bitsandbytes, and bitsandbytes' own rounding of the experts."""

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from libs.models.nf4.imports import import_bitsandbytes

import_bitsandbytes()


def load_nf4(folder, **options):
    """The model as transformers quantizes it. A checkpoint that is quantized already keeps its own settings."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    given = {} if "bitsandbytes" in (folder / "config.json").read_text() else {"quantization_config": config}
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", device_map="cpu", **given
    )
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # In evaluation mode, it would compute in bf16.
            module.support_avx512bf16_for_cpu = False
    return model


def rounded(matrix):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(matrix.contiguous(), quant_type="nf4"))


@torch.no_grad()
def round_experts(model):
    """transformers leaves stacks of experts unquantized."""
    for name, stack in model.named_parameters():
        if ".experts." in name and stack.ndim == 3:
            stack.copy_(torch.stack([rounded(matrix) for matrix in stack])).requires_grad_(False)
    return model

"""Tiny FP8 and MXFP4 checkpoints, in the forms in which DeepSeek, Mistral and OpenAI publish theirs."""

import json
import math

import torch
from safetensors.torch import load_file, save_file

from tests.tiny_families import save_family


def save_fp8(folder, family, block=None, dtype=torch.float32):
    """Each `block` of a projection has its own scale, or the whole matrix has one. Returns the true values, by name."""
    tensors = load_file(save_family(folder, family, dtype) / "model.safetensors")
    values = dict(tensors)
    for name, weight in values.items():
        if not name.endswith("_proj.weight") or "vision" in name:
            continue
        rows, columns = block or weight.shape
        scales = torch.empty(math.ceil(weight.shape[0] / rows), math.ceil(weight.shape[1] / columns))
        tensors[name], values[name] = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
        for row in range(scales.shape[0]):
            for column in range(scales.shape[1]):
                part = slice(row * rows, (row + 1) * rows), slice(column * columns, (column + 1) * columns)
                scales[row, column] = weight[part].abs().max() / 440
                tensors[name][part] = weight[part] / scales[row, column]
                values[name][part] = tensors[name][part].float() * scales[row, column]
        tensors[f"{name}_scale_inv"] = scales if block else scales.squeeze()
        if not block:
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5)
    scheme = "dynamic" if block else "static"
    _rewrite(folder, tensors, {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block})
    return values


def save_mxfp4(folder, dtype=torch.float32):
    """gpt-oss with random bytes for its experts."""
    tensors = load_file(save_family(folder, "gpt_oss", dtype) / "model.safetensors")
    options = {"generator": torch.Generator().manual_seed(0), "dtype": torch.uint8}
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), **options)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), **options)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    _rewrite(folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    return folder


def _rewrite(folder, tensors, quantization):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}, indent=2))

"""One layer's routed experts as the fine-tuning recipes run them, against transformers' grouped matmuls and peft."""

from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.esft import WithWeightGradients
from benchmarks.harness import Bench
from benchmarks.kernels import measure
from libs.kernels import Kernels
from libs.kernels.matmul import fastest_matmuls
from libs.models import CausalLM
from libs.models.lora import Lora, add_lora
from libs.parallel import allocate

# The sizes of Granite 3.1 1B-A400M's experts. They are also given to gpt-oss, whose experts are not plain SwiGLU.
_SIZES = {"hidden_size": 1024, "intermediate_size": 512, "num_local_experts": 32, "num_experts_per_tok": 8}
_TOY_SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
_REST = {"num_hidden_layers": 1, "vocab_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
_RANK = 16


def expert_training(bench: Bench) -> None:
    """Forward and backward through one layer's experts: all of them training, and with LoRA."""
    from transformers import AutoConfig

    device, sizes = bench.device, _TOY_SIZES if bench.toy else _SIZES
    tokens = 8 if bench.toy else 8192 if device.type == "cuda" else 512
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    hidden = torch.randn(tokens, sizes["hidden_size"], device=device, dtype=dtype)
    scores = torch.randn(tokens, sizes["num_local_experts"], device=device, dtype=dtype)
    routing, ids = scores.softmax(1).topk(sizes["num_experts_per_tok"])

    def run(experts: nn.Module, x: torch.Tensor, weights: torch.Tensor) -> Any:
        return WithWeightGradients.apply(experts, x, ids, weights)

    for family, rank in (("granitemoe", 0), ("granitemoe", _RANK), ("gpt_oss", 0)):
        modules = _both_sides(AutoConfig.for_model(family, **sizes, **_REST), rank, device)
        sides: dict[str, Any] = {side: partial(run, experts.to(dtype)) for side, experts in modules.items()}
        with fastest_matmuls(device):
            measured = measure(sides, [hidden, routing], 1 if bench.toy else 20 if device.type == "cuda" else 3, device)
        name = f"{family}'s experts, {f'LoRA of rank {rank}' if rank else 'all training'}, {tokens} tokens"
        bench.record(name, measured, tolerance=1e-2 if device.type == "cuda" else 1e-5, dtype=dtype)


def _both_sides(config: Any, rank: int, device: torch.device) -> dict[str, nn.Module]:
    from peft import inject_adapter_in_model
    from transformers import AutoModelForCausalLM

    ours: Any = CausalLM(config, Kernels("auto", device), seq_len=64)
    theirs = AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm")
    if rank:
        add_lora(ours, Lora(rank, 2 * rank, targets=("experts",)))
        inject_adapter_in_model(ours.peft_config["default"], theirs)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.02)
    allocate(ours, device)
    ours.load_state_dict(theirs.state_dict())
    name = ours.mixture.layers[0].experts
    return {"ladle": ours.get_submodule(name), "transformers": theirs.get_submodule(name).to(device)}


CPU_PARTS = {"expert_training": expert_training}
GPU_PARTS = {"expert_training": expert_training}

"""Small mixtures of experts, and what stock transformers makes of them one example at a time."""

import re
from unittest import mock

import numpy as np
import torch

from libs.kernels import Kernels
from libs.models import ExpertConfig, MoeLM, Pretrained
from libs.models.probe.findings import probe
from tests.tiny_models import save_tiny_model

EXPERTS, TOP_K = 8, 2

_DEEPSEEK = {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": EXPERTS,
    "moe_intermediate_size": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
MOE_FAMILIES = {
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 12, "n_group": 2, "topk_group": 1},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 16, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": EXPERTS},
    "olmoe": {"num_experts": EXPERTS},
    "granitemoe": {"num_local_experts": EXPERTS, "logits_scaling": 6.0, "residual_multiplier": 0.22}
    | {"embedding_multiplier": 12.0, "tie_word_embeddings": True},
}
_findings = {}


def save_tiny_moe(folder, family="deepseek_v2", **changes):
    """Three layers, of which 1 and 2 have experts in every family."""
    sizes = {"num_hidden_layers": 3, "num_experts_per_tok": TOP_K} | MOE_FAMILIES.get(family, {})
    return save_tiny_model(folder, family, **(sizes | changes))


def load_moe(folder, selection=None, device="cpu", kernels="torch", **options):
    base = Pretrained(folder)
    key = base.config.to_json_string()
    if key not in _findings:  # Probing an architecture takes longer than most tests.
        _findings[key] = probe(base.config, 256, False)
    with mock.patch("libs.models.causal_lm.probe", return_value=_findings[key]):
        model = MoeLM(base.config, Kernels(kernels, device), seq_len=256, **options)
    if selection:
        model.select(ExpertConfig(**selection))
    model.load(base, torch.device(device))
    return model


def counterpart(reference, name):
    """The stock model's parameter that holds Ladle's parameter or adapter key `name`, and where in it."""
    parameters = dict(reference.named_parameters(remove_duplicate=False))
    match = re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name)
    if match:
        name = f"{match[1]}.{'down' if match[3] == 'down' else 'gate_up'}_proj"
    parameter = parameters[name if name in parameters else name.replace(".mlp.", ".block_sparse_moe.")]
    if not match:
        return parameter, ...
    half = parameter.shape[1] // 2
    return parameter, (int(match[2]), {"gate": slice(half), "up": slice(half, None), "down": slice(None)}[match[3]])


def routing_of(reference, ids):
    """{layer: (logits, weights, expert ids)} of one sequence."""
    routes, hooks = {}, []
    for name, module in reference.named_modules():
        if match := re.fullmatch(r".*\.layers\.(\d+)\.(\w+\.)?(gate|router)", name):
            hooks.append(module.register_forward_hook(lambda _, __, out, at=int(match[1]): routes.update({at: out})))
    reference(torch.as_tensor(np.array(ids)).long()[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return routes


def reference_balance(reference, branches):
    """DeepSeek's per-sequence balance loss written out, summed over layers and examples."""
    total, config = 0, reference.config.get_text_config()
    family, top_k = config.model_type, getattr(config, "num_experts_per_tok", None)
    for branch in branches:
        for route in routing_of(reference, branch.ids).values():
            # Llama 4's router returns each expert's weight, which is 0 unless it was chosen, and then the logits.
            logits, chosen = route[::2] if len(route) == 3 else (route[1], route[0].topk(top_k).indices)
            if family in ("deepseek_v3", "glm4_moe", "nemotron_h"):
                scores = logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True)
            else:
                scores = logits if family == "gemma4_text" else logits.softmax(1)
            for expert in range(experts := logits.shape[1]):
                f = experts / chosen.numel() * (chosen == expert).sum()
                total = total + f * scores[:, expert].mean() / branch.parts
    return total

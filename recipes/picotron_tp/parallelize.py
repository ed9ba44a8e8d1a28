"""How model.py's Llama is spread over the ranks.

The order matters. The pipeline decides which layers a rank builds at all. Expert, tensor and context parallelism
change modules inside those layers, and FP8 their matmuls. Activation checkpointing and torch.compile then wrap each
block, and data parallelism wraps the whole. The parameters are on the meta device throughout, so a rank never allocates
more than its own share.
"""

import torch
from torch.distributed.device_mesh import DeviceMesh

from balance import Balance
from experts import Mixture
from layout import Layout
from libs.kernels import Kernels
from libs.parallel import Combined, Mesh, RingAttention, meta_parameters, optimize_blocks, split_experts
from libs.training import use_fp8
from model import Config, Llama


def parallelize(
    config: Config,
    layout: Layout,
    mesh: Mesh,
    kernels: Kernels,
    seq_len: int,
    dtype: torch.dtype = torch.float32,
    *,
    activation_checkpointing: bool = False,
    compile: bool = False,
    fp8: bool = False,
    balance: Balance | None = None,
) -> Combined:
    """This rank's part of the model. Its parameters are allocated, but have no values yet."""
    with meta_parameters():
        stages = {
            stage: Llama(config, kernels, dtype, stage.layers, stage.first, stage.last)
            for stage in layout.stages(config, seq_len)[mesh.pp.rank :: mesh.pp.size]
        }
    experts = []
    if mesh.ep.size > 1:  # Every rank must take part in making its groups, even one whose stage has no experts.
        mesh.expert_device_mesh("ep")
    for model in stages.values():
        model.balance = balance
        mixtures = {int(at): block.mlp for at, block in model.model.layers.items() if isinstance(block.mlp, Mixture)}
        for layer, mixture in mixtures.items():
            if balance:
                balance.watch(layer, mixture.gate)
            if mesh.ep.size > 1:
                mixture.run_experts = split_experts(mixture.experts, mesh)
                experts.append(mixture.experts)
        if mesh.tp.size > 1:
            split_tensors(model, config, mesh.device_mesh("tp"), kernels)
        if mesh.cp.size > 1:
            model.ring = RingAttention(mesh.cp)
        if fp8:
            use_fp8(model.blocks(), mesh.device)
        optimize_blocks(model.blocks(), activation_checkpointing=activation_checkpointing, compile=compile)
    return Combined(
        stages,
        Llama.blocks,
        mesh,
        fsdp=layout.fsdp,
        pp_engine=layout.pp_engine,
        dtype=dtype,
        width=config.hidden_size,
        tied="model.embed_tokens.weight" if config.tie_word_embeddings else None,
        experts=experts,
    )


def split_tensors(model: Llama, config: Config, tp: DeviceMesh, kernels: Kernels) -> None:
    from libs.parallel import tensor  # It imports DTensor, which `--help` should not wait for.

    heads = config.num_attention_heads, config.num_key_value_heads
    if model.first or model.tied:
        model.model.embed_tokens = tensor.VocabEmbedding(model.model.embed_tokens, tp)
    for block in model.blocks():
        attention, mlp = block.self_attn, block.mlp

        tensor.gather_sequence_before(attention, tp)
        attention.q_proj = tensor.ColumnLinear(attention.q_proj, tp)
        attention.k_proj = tensor.key_value_linear(attention.k_proj, tp, *heads)
        attention.v_proj = tensor.key_value_linear(attention.v_proj, tp, *heads)
        attention.o_proj = tensor.RowLinear(attention.o_proj, tp)

        if isinstance(mlp, Mixture):  # An expert is too small to split. Each rank routes its own positions instead.
            continue
        tensor.gather_sequence_before(mlp, tp)
        mlp.gate_proj = tensor.ColumnLinear(mlp.gate_proj, tp)
        mlp.up_proj = tensor.ColumnLinear(mlp.up_proj, tp)
        mlp.down_proj = tensor.RowLinear(mlp.down_proj, tp)
    if model.last:
        model.lm_head = tensor.VocabHead(model.lm_head, tp, kernels)
        model.tie_weights()
    tensor.replicate_the_rest(model, tp)

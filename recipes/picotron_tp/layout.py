"""A job's layout: how many ranks split the data (dp), the layers (pp), each sequence (cp) and each matrix (tp).
Groups of data-parallel ranks can also split the experts (ep).

This file checks that those sizes fit the model and the batch, and divides the layers among the pipeline's stages.
"""

from collections.abc import Callable
from dataclasses import dataclass

from experts import has_experts
from libs.errors import UserError
from libs.kernels import training_flops
from libs.parallel import PipelineEngine, Stage, split_layers
from model import Config


@dataclass(frozen=True)
class Layout:
    dp: int = 1
    pp: int = 1
    cp: int = 1
    tp: int = 1
    fsdp: bool = False
    pp_engine: PipelineEngine = "1f1b"
    pp_chunks: int = 2
    ep: int = 1
    fsdp_size: int | None = None

    def __str__(self) -> str:
        fsdp = f" (FSDP2 in groups of {self.fsdp_size})" if self.fsdp_size else " (FSDP2)"
        dp = f"dp {self.dp}{fsdp * (self.fsdp and self.dp * self.cp > 1)}{f' (ep {self.ep})' * (self.ep > 1)}"
        pp = f"pp {self.pp}{f' ({self.pp_engine})' * (self.pp > 1)}"
        return f"{dp} × {pp} × cp {self.cp} × tp {self.tp} = {self.world_size} rank(s)"

    @property
    def world_size(self) -> int:
        return self.dp * self.pp * self.cp * self.tp

    @property
    def stages_per_rank(self) -> int:
        return self.pp_chunks if self.pp_engine == "interleaved" and self.pp > 1 else 1

    def stages(self, config: Config, seq_len: int) -> list[Stage]:
        """The pipeline's stages, in order. The first and last get fewer layers: they also run the embedding or head."""
        table, layer = config.vocab_size * config.hidden_size, layer_matrix_parameters(config)
        head_cost = training_flops(table) / layer_flops_per_token(config, seq_len)
        # Costs are in layers. The embedding needs no matmul, but its gradient and optimizer update take time.
        embedding_cost = min(1.0, table / layer)
        count = self.pp * self.stages_per_rank
        return split_layers(config.num_hidden_layers, count, embedding_cost, head_cost)

    def check(self, config: Config, seq_len: int, global_batch_size: int) -> None:
        heads, layers = config.num_attention_heads, config.num_hidden_layers
        if heads % self.tp:
            raise UserError(
                f"--tp_size {self.tp} does not divide the model's {heads} attention heads. "
                f"Use one of {_sizes(heads, lambda tp: heads % tp == 0)}."
            )
        for what, width in ("vocabulary", config.vocab_size), ("MLP", config.intermediate_size):
            if -(-width // self.tp) * (self.tp - 1) >= width:
                raise UserError(
                    f"--tp_size {self.tp} would leave a rank no part of the {what}, which is {width} wide. "
                    "Use a smaller --tp_size."
                )
        if self.ep > 1 and not expert_layers(config):
            raise UserError(f"--ep_size {self.ep} splits experts, and this model has none. Try --config moe.")
        if self.ep > 1 and (config.num_experts % self.ep or self.dp % self.ep):
            fitting = _sizes(self.dp, lambda ep: config.num_experts % ep == self.dp % ep == 0)
            raise UserError(
                f"--ep_size {self.ep} must divide both the {config.num_experts} experts and the {self.dp} "
                f"data-parallel rank(s). Use one of {fitting}, or start more processes."
            )
        if (replicas := self.dp * self.cp) % (self.fsdp_size or 1):
            raise UserError(
                f"--fsdp_size {self.fsdp_size} does not divide the {replicas} data- and context-parallel rank(s). "
                f"Use one of {_sizes(replicas, lambda size: replicas % size == 0)}."
            )
        if self.pp * self.stages_per_rank > layers:
            chunks = f" × --pp_chunks {self.pp_chunks}" if self.stages_per_rank > 1 else ""
            raise UserError(
                f"--pp_size {self.pp}{chunks} makes more stages than the model's {layers} layers. "
                f"Use --pp_size {max(1, layers // self.stages_per_rank)} or less."
            )
        # Context parallelism gives each rank two chunks of a sequence. Tensor parallelism splits that share again.
        unit = self.cp * self.tp * (2 if self.cp > 1 and self.tp % 2 else 1)
        if seq_len % unit:
            below = seq_len - seq_len % unit
            raise UserError(
                f"--seq_len {seq_len} cannot be cut evenly for --cp_size {self.cp} and --tp_size {self.tp}. "
                f"Use a multiple of {unit}, such as {f'{below} or ' if below else ''}{below + unit}."
            )
        if global_batch_size % self.dp:
            below = global_batch_size - global_batch_size % self.dp
            raise UserError(
                f"--global_batch_size {global_batch_size} does not divide over {self.dp} data-parallel ranks. "
                f"Use {f'{below} or ' if below else ''}{below + self.dp}, or a --dp_size of "
                f"{_sizes(global_batch_size, lambda dp: global_batch_size % dp == 0)}."
            )


def data_parallel_size(world_size: int, dp: int | None, pp: int, cp: int, tp: int) -> int:
    """`world_size` divided by the other three sizes. Raises a `UserError` if that is not whole, or is not `dp`."""
    others = pp * cp * tp
    if world_size % others == 0 and dp in (None, world_size // others):
        return world_size // others
    given = f"--pp_size {pp} × --cp_size {cp} × --tp_size {tp}"
    if dp is None:
        problem, needed = f"{given} = {others} does not divide", f"a multiple of {others}"
    else:
        problem, needed = f"--dp_size {dp} × {given} = {dp * others} is not", str(dp * others)
    if world_size % others == 0:
        otherwise = f"use --dp_size {world_size // others}"
    else:
        otherwise = f"choose sizes whose product is one of {_sizes(world_size, lambda n: world_size % n == 0)}"
    raise UserError(
        f"{problem} the number of processes, {world_size}. "
        f"Start {needed} with torchrun --nproc_per_node, or {otherwise}."
    )


def expert_layers(config: Config) -> list[int]:
    return [layer for layer in range(config.num_hidden_layers) if has_experts(config, layer)]


def layer_matrix_parameters(config: Config) -> float:
    """The weights that one token passes through, in an average layer."""
    attention, mlp = (
        2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim,
        config.intermediate_size,
    )
    if share := len(expert_layers(config)) / config.num_hidden_layers:
        mlp += share * (config.num_experts_per_tok * config.moe_intermediate_size - mlp)
    return config.hidden_size * (attention + 3 * mlp)


def layer_flops_per_token(config: Config, seq_len: int) -> float:
    attention_width = config.num_attention_heads * config.head_dim
    return training_flops(layer_matrix_parameters(config), attention_width=attention_width, seq_len=seq_len)


def flops_per_token(config: Config, seq_len: int) -> float:
    head = training_flops(config.vocab_size * config.hidden_size)
    return config.num_hidden_layers * layer_flops_per_token(config, seq_len) + head


def _sizes(most: int, fits: Callable[[int], bool]) -> str:
    return ", ".join(str(size) for size in range(1, most + 1) if fits(size))

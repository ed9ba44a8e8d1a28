"""`--dry_run`: estimates a layout's memory and communication with formulas, on one process and with no GPU.

Memory is the size of the tensors that are alive at a rank's peak. The CUDA context, NCCL's buffers and memory that the
allocator has reserved but not used come on top. Communication is what a rank sends with ring collectives, which is the
least possible.

A "table" below is the embedding matrix or the output head's matrix.
"""

import json
import logging
import os
from dataclasses import dataclass
from itertools import islice, product
from typing import TYPE_CHECKING, Any

import torch

from config import Settings
from layout import Layout
from libs.data import Batching
from libs.kernels import Kernels
from libs.parallel import Stage, schedule_length
from libs.training import Schedule, choose_dtype, open_checkpoint
from model import Llama
from source import Source

if TYPE_CHECKING:
    from transformers import LlamaConfig

logger = logging.getLogger(__name__)

_FP32 = 4
_STATE_COPIES = {"adamw": 2, "muon": 1, "adafactor": 0}
_GRID_LINES = 8


@dataclass
class Costs:
    """The costs of the busiest rank at each pipeline position. Sizes count elements unless they are called bytes."""

    config: "LlamaConfig"
    layout: Layout
    settings: Settings
    dtype: torch.dtype
    on_gpu: bool

    def __post_init__(self) -> None:
        config, layout, settings = self.config, self.layout, self.settings
        rows_per_rank = settings.batch_size_on(layout.dp) // layout.dp
        rows = settings.micro_batch_size if layout.pp > 1 else min(settings.micro_batch_size, rows_per_rank)
        self.micro_batches = -(-rows_per_rank // rows)
        self.slots = schedule_length(layout.pp_engine, self.micro_batches, layout.pp)
        self.stages = layout.stages(config, settings.seq_len)
        self.tokens = rows * settings.seq_len // layout.cp
        self.item = self.dtype.itemsize
        self.replicas = layout.dp * layout.cp
        self.shards = self.replicas if layout.fsdp else 1

        # One tensor-parallel rank's share of each dimension, and of the weights.
        d, tp, kv_heads = config.hidden_size, layout.tp, config.num_key_value_heads
        self.q = config.num_attention_heads // tp * config.head_dim
        self.kv = -(-kv_heads // tp) * config.head_dim
        self.mlp, self.vocab = -(-config.intermediate_size // tp), -(-config.vocab_size // tp)
        self.whole_kv = 2 * d * kv_heads * config.head_dim if kv_heads % tp else 0
        self.layer = d * (2 * self.q + 3 * self.mlp + 2) + (self.whole_kv or 2 * d * self.kv)
        self.table = self.vocab * d
        self.hidden_bytes = self.tokens * d * self.item  # Between blocks, a rank holds 1 / tp of this.

    def _of_rank(self, pp_rank: int) -> tuple[list[Stage], int, int, bool, bool]:
        """This rank's stages, its numbers of layers and tables, and whether it has the first and the last stage."""
        stages = self.stages[pp_rank :: self.layout.pp]
        first, last = stages[0].first, stages[-1].last
        tables = int(first or last) if self.config.tie_word_embeddings else first + last
        return stages, sum(len(stage.layers) for stage in stages), tables, first, last

    def in_flight(self, pp_rank: int) -> list[int]:
        """For each of the rank's stages, how many micro-batches are waiting for their backward pass at the peak."""
        layout, count = self.layout, self.micro_batches
        later_ranks = layout.pp - 1 - pp_rank
        if layout.stages_per_rank == 1:
            return [count if layout.pp_engine == "afab" and layout.pp > 1 else min(count, later_ranks + 1)]
        # The interleaved schedule runs a round of micro-batches through one stage, then through the next.
        chunks, per_round = layout.pp_chunks, self.slots // max(1, self.slots // layout.pp)
        passes = min((chunks - 1) * per_round + 2 * later_ranks + 1, chunks * self.slots)
        return [min(count, sum(i // per_round % chunks == chunk for i in range(passes))) for chunk in range(chunks)]

    def memory(self, pp_rank: int) -> dict[str, float]:
        """The rank's peak memory in bytes, by what it is used for."""
        layout, item, hidden, count = self.layout, self.item, self.hidden_bytes, self.micro_batches
        stages, layers, tables, first, last = self._of_rank(pp_rank)
        held = layers * self.layer + tables * self.table
        state = _STATE_COPIES[self.settings.optimizer] * held
        state += tables * self.table * (self.settings.optimizer == "muon")  # Muon leaves the tables to AdamW.

        # For backward, a block saves both norms' inputs and gathered outputs; q, k, v and attention's output; and gate,
        # up and their product. Autocast also saves its 16-bit copies of the weights, unless FSDP2 did the casting.
        block = 2 * hidden / layout.tp + 2 * hidden + self.tokens * item * (2 * self.q + 2 * self.kv + 3 * self.mlp)
        block += self.layer * item * (item < _FP32 and self.shards == 1)
        recomputed = self.settings.activation_checkpointing
        in_flight = self.in_flight(pp_rank)
        layer_passes = sum(passes * len(stage.layers) for passes, stage in zip(in_flight, stages, strict=True))
        activations = layer_passes * (hidden / layout.tp if recomputed else block)

        # Temporary tensors of the one block or table that is being computed.
        in_block = (block if recomputed else 0) + self.tokens * item * 2 * self.mlp if layers else 0
        at_table = self.table * _FP32 if first else 0
        if last:
            # The fused loss works out its gradients in the forward pass, from one chunk of logits at a time.
            activations += in_flight[-1] * (hidden / layout.tp + hidden / item * _FP32 + self.table * _FP32)
            chunk = (2**29 if self.on_gpu else 2**25) // (2**15 if layout.tp > 1 else self.vocab)
            chunks = -(-self.tokens // max(chunk, 512))
            at_table = self.tokens / chunks * self.vocab * item + hidden + self.table * item * (item < _FP32)
        buffers = max(in_block, at_table)

        if self.shards > 1 and layout.pp > 1:  # Unsharded weights and gradients are kept for the whole step.
            buffers += held * (item + _FP32)
        elif self.shards > 1:  # The gathered tables, and two gathered blocks with their communication buffers.
            buffers += tables * self.table * item + self.layer * (3 * item + _FP32)
        elif self.replicas > 1 and layout.tp == layout.pp == 1 and count > 1:  # DDP's buckets, beside the gradients.
            buffers += held * _FP32
        if layout.pp > 1:  # torch keeps a buffer for every message that a rank receives in a step.
            buffers += self.slots * (2 * len(stages) - first - last) * hidden / layout.tp
        return {
            "weights": _FP32 * held / self.shards,
            "gradients": _FP32 * held / self.shards,
            "optimizer": _FP32 * state / self.shards,
            "activations": activations,
            "buffers": buffers,
        }

    def bytes_sent(self, pp_rank: int) -> dict[str, float]:
        """Bytes sent on each axis in one optimizer step. The gradient reduction over dp and cp counts as dp."""
        layout, item, count = self.layout, self.item, self.micro_batches
        stages, layers, tables, first, last = self._of_rank(pp_rank)
        held, again = layers * self.layer + tables * self.table, self.settings.activation_checkpointing

        # Two all-gathers and two reduce-scatters in each pass over a block. Recomputing stops before the last.
        collectives = layers * (8 + 3 * again) + 2 * last + 2 * first * _FP32 / item
        replicated = layers * (self.whole_kv + 2 * self.config.hidden_size) * _FP32 / self.shards
        tp = (count * collectives * self.hidden_bytes + 2 * replicated) * (1 - 1 / layout.tp)

        # Keys and values travel round the ring in each pass. In backward their gradients do too, in fp32.
        per_layer = 2 * self.tokens * self.kv * ((2 + again) * (layout.cp - 1) * item + layout.cp * _FP32)
        cp = count * layers * per_layer if layout.cp > 1 else 0

        pp = self.slots * (2 * len(stages) - first - last) * self.hidden_bytes / layout.tp
        if self.config.tie_word_embeddings and first != last:
            pp += self.table * _FP32 / self.shards

        if not layout.fsdp:
            dp = 2 * held * _FP32
        elif layout.pp > 1:
            dp = held * (item + _FP32)
        else:  # Each micro-batch gathers a block twice and the tables once, and reduce-scatters everything.
            dp = count * (held * (item + _FP32) + layers * self.layer * item)
        return {"dp": dp * (1 - 1 / self.replicas), "pp": pp, "cp": cp, "tp": tp}

    def bubble(self) -> float:
        """The share of a step that a rank spends waiting for the pipeline to fill and drain, if stages are equal."""
        busy = self.layout.stages_per_rank * self.micro_batches
        # With fewer micro-batches than ranks, each of a rank's stages waits for the whole round trip.
        span = self.layout.stages_per_rank * max(self.micro_batches, self.layout.pp)
        return 1 - busy / (span + min(self.micro_batches, self.layout.pp) - 1)


def print_plan(settings: Settings, layout: Layout) -> None:
    """Checks the settings and the data, and prints the plan. The last line repeats the main figures as JSON."""
    source = Source(settings, layout)
    data = source.read_data()
    if settings.init_from:
        open_checkpoint(settings.init_from)
    size = settings.batch_size_on(layout.dp)
    batches, _ = data.batches(Batching(size, settings.micro_batch_size, settings.seq_len, ranks=layout.dp))
    steps, tokens = Schedule.of(settings, settings.total_steps(batches)).total_steps, size * settings.seq_len
    if (found := batches[1].tokens) < tokens:
        logger.warning("The data does not fill one step: it has %s tokens of %s.", f"{found:,}", f"{tokens:,}")
    on_gpu = settings.device.startswith("cuda") or (settings.device == "auto" and torch.cuda.is_available())
    if on_gpu and settings.dtype == "auto" and not torch.cuda.is_available():
        dtype = torch.bfloat16
    else:
        dtype = choose_dtype(settings.dtype, torch.device("cuda" if on_gpu else "cpu"))
    costs = Costs(source.config, layout, settings, dtype, on_gpu)
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in Llama(source.config, Kernels("torch")).parameters())
    memory = [costs.memory(rank) for rank in range(layout.pp)]
    traffic = [costs.bytes_sent(rank) for rank in range(layout.pp)]
    sent = {axis: round(max(rank[axis] for rank in traffic)) for axis in traffic[0]}

    lines = [
        f"parameters: {parameters:,}, in {str(dtype).removeprefix('torch.')} on {'GPUs' if on_gpu else 'CPUs'}",
        f"data: {data.summary()}",
        f"tokens: {tokens:,} a step, about {tokens * steps:,} in {steps:,} steps, {steps / len(batches):,.2f} epochs",
        f"layout: {layout}",
        "",
        *_rank_grid(layout),
        "",
        "memory per rank:",
        _row("pp", *memory[0], "total", "layers"),
    ]
    for rank, parts in enumerate(memory):
        layers = ", ".join(map(_describe, costs.stages[rank :: layout.pp]))
        lines.append(_row(rank, *map(_size, [*parts.values(), sum(parts.values())]), layers))
    lines += [
        "",
        "bytes sent per step by the busiest rank: " + ", ".join(f"{axis} {_size(n)}" for axis, n in sent.items()),
        f"pipeline bubble: {costs.bubble():.1%} of a step, with {costs.micro_batches} micro-batch(es)",
    ]
    result = {
        "world_size": layout.world_size,
        "parameters": parameters,
        "tokens_per_step": tokens,
        "memory_bytes": [round(sum(parts.values())) for parts in memory],
        "bytes_sent": sent,
        "pipeline_bubble": costs.bubble(),
    }
    if int(os.environ.get("RANK", 0)) == 0:
        print(*lines, json.dumps(result), sep="\n")


def _rank_grid(layout: Layout) -> list[str]:
    """One line for each tensor-parallel group. A large grid shows only the first few groups and the last."""
    groups = layout.world_size // layout.tp
    places = product(range(layout.dp), range(layout.pp), range(layout.cp))
    shown = [*islice(enumerate(places), min(groups - 1, _GRID_LINES - 1))]
    shown.append((groups - 1, (layout.dp - 1, layout.pp - 1, layout.cp - 1)))
    lines = [
        f"{dp:6}{pp:6}{cp:6}  " + " ".join(str(index * layout.tp + tp) for tp in range(layout.tp))
        for index, (dp, pp, cp) in shown
    ]
    if groups > _GRID_LINES:
        lines.insert(-1, f"{'...':>6}")
    return ["rank grid:", "    dp    pp    cp  ranks, by tp", *lines]


def _describe(stage: Stage) -> str:
    layers = [f"{stage.layers[0]}-{stage.layers[-1]}"] if len(stage.layers) > 1 else list(map(str, stage.layers))
    return " + ".join(["embedding"] * stage.first + layers + ["head"] * stage.last)


def _row(first: Any, *cells: str) -> str:
    return f"{first:>6}" + "".join(f"{cell:>13}" for cell in cells[:-1]) + f"  {cells[-1]}"


def _size(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"

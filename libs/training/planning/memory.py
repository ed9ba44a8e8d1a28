"""A rank's memory: the bytes of the tensors that are alive at its peak, on its device and on the host."""

import torch

from libs.kernels.cross_entropy.op import chunk_rows
from libs.training.planning.job import Job, Share
from libs.training.planning.machines import GIB
from libs.training.planning.shapes import FP32, Block, Shapes, Weights

Parts = dict[str, float]

RESERVED = 1.0 * GIB
"""What a process needs besides tensors: on a GPU, CUDA's context and NCCL's buffers; on a CPU, Python and torch."""
SLACK = 0.08
"""The share that the allocator holds beyond what is in use."""

# For each trained element. Muon leaves the tables to AdamW.
_STATE_BYTES = {"adamw": 8, "adamw_8bit": 2 * (1 + FP32 / 256), "muon": 4, "adafactor": 0}
# On a CPU, attention over short packed examples keeps its probabilities, for up to this many keys a query.
_KEPT_KEYS = 320


def needed(job: Job) -> float:
    """The bytes that the job needs of one device. Ranks on a CPU share the machine's memory, with the host's parts."""
    if job.device.is_gpu:
        return peak(job) * (1 + SLACK) + RESERVED
    return job.ranks_per_node * ((peak(job) + sum(host_memory(job).values())) * (1 + SLACK) + RESERVED)


def fits(job: Job) -> bool | None:
    """None if the device's size is not known."""
    return None if job.device.memory_gib is None else needed(job) <= job.device.memory_gib * GIB


def peak(job: Job) -> float:
    return max(sum(device_memory(job, rank).values()) for rank in range(job.pp))


def device_memory(job: Job, pp_rank: int) -> Parts:
    share = job.shares[pp_rank]
    parts = {name: size * (not _on_host(job, name)) for name, size in _state(job, share).items()}
    if copies := job.work.frozen_copies:
        parts["weights"] += copies * job.shapes.weights.bytes(job.item)
    if job.teacher:
        parts["teacher"] = _teacher(job, job.teacher)
    activations, lasting = _activations(job, pp_rank), _communication_buffers(job, share)
    if (tower := job.shapes.tower).weights:
        parts["weights"] += tower.weights * job.item * (not tower.trains)
        activations += _image_activations(job)
    during_passes = parts | {"activations": activations, "buffers": lasting + _largest_temporary(job, share)}
    if job.micro_batches == 1 and job.sharding != "zero1" and not _uses_ddp(job):
        during_passes["gradients"] = 0  # With nothing to accumulate, they appear only as the activations are freed.
    at_the_end = parts | {"activations": 0.0, "buffers": _temporary_at_the_end(job, share, lasting)}
    return max(during_passes, at_the_end, key=lambda moment: sum(moment.values()))


def host_memory(job: Job) -> Parts:
    """The host memory of the rank that needs most."""
    share = max(job.shares, key=lambda share: share.held.total)
    state = _state(job, share)
    parts = {name: size for name, size in state.items() if size and _on_host(job, name)}
    # A save copies the state to the host and writes it in the background. Ranks with the same state split that work.
    saved = (FP32 + _STATE_BYTES[job.work.optimizer]) * _as_if_on_all_replicas(job, share).trained / job.replicas
    if job.sharding in ("zero1", "zero2"):
        saved += job.item * share.held.trained
    if job.teacher and job.work.shard_teacher and job.work.offload:
        parts["teacher"] = job.teacher.weights.bytes(job.item) / job.replicas
    if job.offloads_activations:
        parts["activations"] = len(share.blocks) * job.hidden_bytes
    return parts | {"saving and loading": max(saved, FP32 * job.shapes.largest_weight)}


def in_flight(job: Job, pp_rank: int) -> list[int]:
    """For each of the rank's stages, how many micro-batches are waiting for their backward pass at the peak."""
    count, chunks, later_ranks = job.micro_batches, len(job.stages) // job.pp, job.pp - 1 - pp_rank
    if chunks == 1:
        return [count if job.work.pp_engine == "afab" and job.pp > 1 else min(count, later_ranks + 1)]
    # The interleaved schedule runs a round of micro-batches through one stage, then through the next.
    per_round = job.slots // max(1, job.slots // job.pp)
    passes = min((chunks - 1) * per_round + 2 * later_ranks + 1, chunks * job.slots)
    return [min(count, sum(i // per_round % chunks == chunk for i in range(passes))) for chunk in range(chunks)]


def _state(job: Job, share: Share) -> Parts:
    """What lasts from step to step, wherever it is kept."""
    held = _as_if_on_all_replicas(job, share) if job.shards > 1 else share.held
    trained, optimizer = held.trained, job.work.optimizer
    moments = _STATE_BYTES[optimizer] * trained + FP32 * share.outside.trained * (optimizer == "muon")
    if not job.sharding.startswith("zero"):
        weights = held.bytes(job.item) + (FP32 - job.item) * trained
        parts = {"weights": weights, "gradients": FP32 * trained, "optimizer": moments}
        return {name: size / job.shards for name, size in parts.items()}
    # ZeRO computes with weights in the compute type, and its optimizer has a shard of an fp32 copy.
    return {
        "weights": job.item * share.held.total / (job.shards if job.sharding == "zero3" else 1),
        "gradients": trained * (job.item if job.sharding == "zero1" else FP32 / job.shards),
        "optimizer": (moments + FP32 * trained) / job.shards,
    }


def _teacher(job: Job, teacher: Shapes) -> float:
    whole, blocks = teacher.weights.bytes(job.item), [(b.dense + b.routed).bytes(job.item) for b in teacher.blocks]
    if not (job.work.shard_teacher and (job.replicas > 1 or job.work.offload)):
        return whole
    # Beside its shard, a rank has the gathered tables and two gathered blocks.
    return whole / job.replicas * (not job.work.offload) + whole - sum(blocks) + 2 * max(blocks, default=0)


def _as_if_on_all_replicas(job: Job, share: Share) -> Weights:
    """Weights that, divided by `job.replicas`, give a rank's part. An expert has another number of replicas."""
    return share.held + share.experts * (job.replicas / job.expert_replicas - 1)


def _on_host(job: Job, part: str) -> bool:
    if part == "weights":
        return job.offloads_weights
    return job.offloads_optimizer and not (part == "gradients" and job.sharding == "zero1")


def _uses_ddp(job: Job) -> bool:
    # A recipe with expert parallelism sums its gradients after the last pass, without DDP.
    sums_by_itself = job.ep > 1 or (job.work.ep_size is not None and job.work.fsdp is None)
    return job.sharding == "replicate" and job.replicas > 1 and job.tp == job.pp == 1 and not sums_by_itself


def _kept(job: Job, block: Block) -> float:
    """What one pass through `block` keeps for backward."""
    per_token = block.kept / job.tp + block.kept_inputs
    if job.tile < job.tokens:
        per_token -= block.kept_in_tiles * (1 - job.tile / job.tokens)
    elif job.work.lora_dropout:
        per_token += block.kept_adapter_inputs + block.adapter_masks
    else:
        per_token += -block.recomputed if job.fuses_adapters else block.kept_adapter_inputs * job.autocasts
    if job.ep > 1:  # The rows that arrive for this rank's experts, and those that come back.
        per_token += 2 * block.top_k * job.shapes.width * job.item
    if block.attention_width and not job.device.is_gpu and job.work.share_prefixes is not None:
        per_token += job.shapes.heads * min(job.work.seq_len / 2, _KEPT_KEYS) * FP32
        per_token += (block.attention_width + 2 * block.kv_width) * (FP32 - job.item)  # It keeps q, k and v in fp32.
    return job.tokens * per_token + _casts(job, job.on_rank(block))


def _casts(job: Job, weights: Weights) -> float:
    return weights.trained * job.item * job.autocasts


def _activations(job: Job, pp_rank: int) -> float:
    shapes, share, waiting = job.shapes, job.shares[pp_rank], in_flight(job, pp_rank)
    # Backward stops at the lowest weight that trains, so the blocks below that keep nothing.
    trains = [shapes.embedding.trained + shapes.others.trained, *((b.dense + b.routed).trained for b in shapes.blocks)]
    lowest = next((index - 1 for index, count in enumerate(trains) if count), 0)
    total, between_blocks = 0.0, job.hidden_bytes / job.tp
    for passes, stage in zip(waiting, share.stages, strict=True):
        for block in shapes.blocks[max(stage.layers.start, lowest) : stage.layers.stop]:
            total += passes * (between_blocks if job.work.activation_checkpointing else _kept(job, block))
    if job.offloads_activations:  # One block's input is in use, and the next is on its way back.
        total = min(total, 2 * between_blocks)
    if share.last:  # The fused loss works out its gradients in the forward pass, and keeps them in fp32.
        total += waiting[-1] * (between_blocks + FP32 * (job.hidden_bytes / job.item + shapes.head.trained / job.tp))
    return total


def _image_activations(job: Job) -> float:
    """A frozen tower holds one block's for one image. One that trains keeps all, for a row that is full of images."""
    tower = job.shapes.tower
    block = tower.patches * tower.per_patch * job.item
    # A recomputed block keeps only its input, which is about a sixteenth of that.
    kept = block * tower.blocks * (1 / 16 if job.work.activation_checkpointing else 1)
    return block + kept * max(1, job.tokens // tower.tokens) * tower.trains


def _largest_temporary(job: Job, share: Share) -> float:
    """What the one block or table that is being computed needs for a moment."""
    shapes, recomputed = job.shapes, job.work.activation_checkpointing
    sizes = [
        _kept(job, block) * recomputed
        + max(job.tile * block.working, job.tokens * block.working_outside_tiles) / job.tp
        + block.dequantized * job.item
        for block in share.blocks
    ]
    if share.first and job.pp > 1:
        sizes.append(FP32 * shapes.embedding.trained / job.tp)
    if share.last:
        heads = [shapes, *filter(None, [job.teacher])]
        columns = sum(-(-each.vocabulary // job.tp) for each in heads)
        hidden = torch.empty(job.tokens, 0, device="meta" if job.device.is_gpu else "cpu")
        logits = chunk_rows(hidden, 2**15 if job.tp > 1 else columns, None) * columns * job.item
        if not all(each.fused_loss for each in heads):  # Their log-softmax, its gradient and theirs, all in fp32.
            logits = 3 * FP32 * job.tokens * columns
        # Autocast holds its copies of the weights until the forward pass ends, even those of recomputed blocks.
        cast = share.held if recomputed else shapes.head * (1 / job.tp)
        if job.device.is_gpu and job.micro_batches > 1:  # The engine then keeps them through backward too.
            sizes = [size + _casts(job, cast) for size in sizes]
        sizes.append(logits + sum(each.width for each in heads) * job.tokens * job.item + _casts(job, cast))
    for block in job.teacher.blocks if job.teacher else ():
        sizes.append(job.tile * block.working + block.dequantized * job.item)
    return max(sizes, default=0)


def _communication_buffers(job: Job, share: Share) -> float:
    item, held = job.item, share.held
    block = max(map(job.on_rank, share.blocks), key=lambda weights: weights.total, default=Weights())
    # torch keeps a buffer for every message that a rank of a pipeline receives in a step.
    total = job.slots * (2 * len(share.stages) - share.first - share.last) * job.hidden_bytes / job.tp
    if job.sharding == "replicate":  # DDP's buckets, beside the gradients that accumulate.
        return total + FP32 * held.trained * (_uses_ddp(job) and job.micro_batches > 1)
    if job.sharding.startswith("zero"):
        return total + (share.outside.total + 2 * block.total) * item * (job.sharding == "zero3")
    if job.pp > 1:  # Unsharded weights and gradients are kept for the whole step.
        return total + held.total * item + held.trained * FP32
    total += held.trained * item * job.shapes.reduces_late
    if job.sharding in ("shard_grad_op", "no_shard"):
        return total + held.bytes(item) + block.trained * (item + FP32)
    # The gathered tables, and two gathered blocks with their communication buffers.
    return total + (share.outside + block * 2).bytes(item) + block.trained * (item + FP32)


def _temporary_at_the_end(job: Job, share: Share, lasting: float) -> float:
    """After the activations are gone: reducing the tables' gradients, and then the optimizer's step."""
    reduced = share.outside.trained * (job.item + FP32) * (job.sharding != "replicate")
    backward = lasting + max(reduced, FP32 * job.shapes.embedding.trained * share.first / job.tp)
    if job.sharding.startswith("zero"):  # It makes a flat fp32 copy of its shard of the gradient.
        return max(backward, FP32 * share.held.trained / job.shards * (not job.offloads_optimizer))
    if job.work.optimizer == "adafactor":  # Its update is as large as the weights that it works on at once.
        all_at_once = job.shards == job.tp == 1 and not job.work.adafactor_low_memory
        return max(backward, FP32 * (share.held.trained if all_at_once else 3 * job.shapes.largest_weight))
    return backward

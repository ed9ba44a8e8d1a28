"""What a rank sends in one optimizer step, and how long the step takes. Collectives are counted as rings."""

from dataclasses import replace

from libs.kernels import training_flops
from libs.training.planning.job import Job, Share
from libs.training.planning.shapes import FP32, Shapes, Weights

EFFICIENCY = 0.4
"""The share of a GPU's peak rate that training reaches."""
NETWORK_GB_S = 25
"""For each GPU, between nodes: one link of 200 Gbit/s."""
HOST_GB_S = 12
"""Between a GPU and its host."""
_HOST_UPDATES_PER_S = 5e8
_LAUNCH_SECONDS = 1e-3  # However small a block is, starting its kernels for one pass takes the host about this long.


def bytes_sent(job: Job, passes: int) -> dict[str, float]:
    """By the busiest rank on each axis, in a step of `passes` micro-batches. The reduction over dp and cp is dp's."""
    by_rank = [_bytes_sent(job, share, passes) for share in job.shares]
    return {axis: max(sent[axis] for sent in by_rank) for axis in by_rank[0]}


def bubble(job: Job) -> float:
    """The share of a step that a rank spends waiting for the pipeline to fill and drain, if stages are equal."""
    chunks, count = len(job.stages) // job.pp, job.micro_batches
    # With fewer micro-batches than ranks, each of a rank's stages waits for the whole round trip.
    return 1 - chunks * count / (chunks * max(count, job.pp) + min(count, job.pp) - 1)


def step_seconds(job: Job, tokens: int, length: float, passes: int) -> tuple[float, float] | None:
    """The time to compute a step of `tokens` in sequences of `length`, and the time to move its data.

    None if the device's speed is not known.
    """
    tflops = job.device.fp32_tflops if job.item == FP32 else job.device.tflops
    if tflops is None:
        return None
    computing = tokens * _flops_per_token(job, length) / (job.ranks * tflops * 1e12 * EFFICIENCY) / (1 - bubble(job))
    computing = max(computing, passes * len(job.shapes.blocks) / job.pp * _LAUNCH_SECONDS)

    # An axis whose groups fit in a node uses the fast links. Ranks are numbered by tp, then cp, pp and dp.
    spans = {"tp": job.tp, "cp": job.tp * job.cp, "pp": job.ranks // job.dp, "dp": job.ranks}
    spans["ep"] = job.ep * spans["pp"]
    link, sent = job.device.link_gb_s, bytes_sent(job, passes)
    rates = {axis: link if span <= job.ranks_per_node else min(link, NETWORK_GB_S) for axis, span in spans.items()}
    # A ring crosses the network once for each node, and the node's GPUs share that crossing among their links.
    rates["dp"] = min(link, rates["dp"] * max(1, job.ranks_per_node // spans["pp"]))
    moving = sum(count / (1e9 * rates.get(axis, HOST_GB_S)) for axis, count in sent.items())
    if job.offloads_optimizer:
        computing += max(share.held.trained for share in job.shares) / job.shards / _HOST_UPDATES_PER_S
    return computing, moving


def _flops_per_token(job: Job, length: float) -> float:
    (visited, width), head = _visited(job.shapes), job.shapes.head
    total = visited + head
    flops = training_flops(total.trained, total.frozen, attention_width=width, seq_len=round(length))
    forward = 2 * visited.total + 2 * width * length
    flops += forward * job.work.activation_checkpointing + (forward + 2 * head.total) * job.work.frozen_copies
    if (tower := job.shapes.tower).trains:  # As if every token were an image's.
        flops += 6 * tower.weights * tower.patches / tower.tokens
    if job.teacher:
        visited, width = _visited(job.teacher)
        flops += 2 * (visited + job.teacher.head).total + 2 * width * length
    return flops


def _visited(shapes: Shapes) -> tuple[Weights, int]:
    """The blocks' weights that a token is multiplied by, and their summed width of attention."""
    weights = (block.dense + block.routed * (block.top_k / block.experts) for block in shapes.blocks)
    return sum(weights, Weights()), sum(block.attention_width for block in shapes.blocks)


def _bytes_sent(job: Job, share: Share, passes: int) -> dict[str, float]:
    item, again, layers = job.item, job.work.activation_checkpointing, len(share.blocks)

    # Two all-gathers and two reduce-scatters in each pass over a block. Recomputing stops before the last.
    mixtures = sum(bool(block.top_k) for block in share.blocks)  # There, only attention is split.
    collectives = layers * (8 + 3 * again) - mixtures * (4 + again) + 2 * share.last + 2 * share.first * FP32 / item
    replicated = (sum(map(job.unsplit, share.blocks)) + share.experts.trained * (job.ep == 1)) * FP32 / job.shards
    tp = (passes * collectives * job.hidden_bytes + 2 * replicated) * (1 - 1 / job.tp)

    # Keys and values travel round the ring in each pass. In backward their gradients do too, in fp32.
    own_heads = -(-job.shapes.kv_heads // job.tp) / job.shapes.kv_heads
    keys_and_values = 2 * job.tokens * sum(block.kv_width for block in share.blocks) * own_heads
    cp = passes * keys_and_values * ((2 + again) * (job.cp - 1) * item + job.cp * FP32) * (job.cp > 1)

    pp = job.slots * (2 * len(share.stages) - share.first - share.last) * job.hidden_bytes / job.tp
    if job.shapes.tied and share.first != share.last:
        pp += job.shapes.head.trained / job.tp * FP32 / job.shards

    sent = {"dp": _data_parallel_bytes(job, share, passes), "pp": pp, "cp": cp, "tp": tp}
    if job.teacher and job.work.shard_teacher:  # Each pass gathers its blocks.
        blocks = sum((block.dense + block.routed).bytes(item) for block in job.teacher.blocks)
        sent["dp"] += passes * blocks * (1 - 1 / job.replicas)
    if job.ep > 1:  # Each token goes to its experts and comes back, in forward and in backward.
        visits = sum(block.top_k for block in share.blocks)
        sent["ep"] = passes * visits * (4 + 2 * again) * job.hidden_bytes / job.tp * (1 - 1 / job.ep)
    if job.offloads_optimizer or job.offloads_weights:
        weights = _gathered(job, share, passes) if job.offloads_weights else share.held.trained
        sent["host"] = (weights * item + passes * share.held.trained * FP32 * job.offloads_optimizer) / job.shards
    if job.offloads_activations:
        sent["host"] = sent.get("host", 0) + 2 * passes * len(share.blocks) * job.hidden_bytes
    return sent


def _gathered(job: Job, share: Share, passes: int) -> float:
    """The weights that are all-gathered in a step, counted in elements of the compute type."""
    if job.sharding in ("zero1", "zero2"):
        return share.held.trained
    held = share.held.bytes(job.item) / job.item
    if job.pp > 1 or job.sharding in ("shard_grad_op", "no_shard"):
        return held
    # Each micro-batch gathers a block twice. FSDP2 keeps the tables from forward to backward.
    return passes * (2 * held - share.outside.total * (job.sharding != "zero3"))


def _data_parallel_bytes(job: Job, share: Share, passes: int) -> float:
    gradients = FP32 * share.held.trained
    if job.sharding == "replicate":  # One all-reduce. An expert's gradient goes only to the ranks with that expert.
        experts = FP32 * share.experts.trained
        return 2 * (gradients - experts) * (1 - 1 / job.replicas) + 2 * experts * (1 - 1 / job.expert_replicas)
    if job.ep > 1:  # The experts go round a ring of another size.
        ratio = (1 - 1 / job.expert_replicas) / (1 - 1 / job.shards)
        share = replace(share, held=share.held + share.experts * (ratio - 1))
        gradients = FP32 * share.held.trained
    scatters = 1 if job.pp > 1 or job.sharding == "zero1" else passes
    if job.sharding in ("zero1", "zero2"):
        scatters *= 2  # DeepSpeed all-reduces each bucket.
    among_shards = (_gathered(job, share, passes) * job.item + scatters * gradients) * (1 - 1 / job.shards)
    reductions = passes if job.offloads_weights else 1  # Over the copies of a shard.
    return among_shards + 2 * reductions * gradients / job.shards * (1 - job.shards / job.replicas)

"""What each parallel algorithm must communicate in one step, as seen by one rank.

Each function yields `Need`s. Nothing here asks Ladle: the models' shapes and the groups are written out. The size of
a collective is that of the whole tensor: the output of an all-gather, and the input of a reduce-scatter.
"""

import math
from typing import NamedTuple

import numpy as np

from tests.scale.recording import RANKS_PER_NODE

FP32 = 4
MICRO_BATCHES = 4
TOKENS = 16
"""In each micro-batch, which is one row."""
WIDTH, MLP, HEADS, KV_HEADS, HEAD_DIM, VOCAB = 64, 96, 8, 4, 8, 320
EXPERTS, TOP_K, EXPERT_MLP = 8, 2, 16


class Need(NamedTuple):
    kind: str
    partners: tuple[int, ...]
    """The group of a collective, or the one peer of a send or a receive."""
    count: int
    bytes: int
    """Of all `count` calls together."""


def line(rank, shape, *axes):
    """The ranks that differ from `rank` only along `axes`, in a grid of that `shape`."""
    place = [slice(None) if axis in axes else at for axis, at in enumerate(np.unravel_index(rank, shape))]
    return tuple(np.arange(math.prod(shape)).reshape(shape)[tuple(place)].flatten().tolist())


def elements(shapes, shards=1):
    """FSDP2 pads the rows of each parameter to a multiple of the number of shards."""
    return sum(math.ceil(rows / shards) * shards * math.prod(rest) for rows, *rest in shapes)


def llama_block(tp=1):
    q, kv, mlp = HEADS * HEAD_DIM // tp, KV_HEADS * HEAD_DIM // tp, MLP // tp
    attention = [(q, WIDTH), (kv, WIDTH), (kv, WIDTH), (WIDTH, q)]
    return [*attention, (mlp, WIDTH), (mlp, WIDTH), (WIDTH, mlp), (WIDTH,), (WIDTH,)]


def llama_root(tp=1, last=True):
    """The embedding, which is also the head, and the last norm."""
    return [(VOCAB // tp, WIDTH), *[(WIDTH,)] * last]


def lora_block(rank):
    return [shape for out, *into in llama_block() if into for shape in ((rank, *into), (out, rank))]


def gpt_block():
    qkv = ((HEADS + 2 * KV_HEADS) * HEAD_DIM, WIDTH)
    return [qkv, (WIDTH, WIDTH), (MLP, WIDTH), (MLP, WIDTH), (WIDTH, MLP), *[(WIDTH,), (HEAD_DIM,)] * 2]


def all_reduce(shapes, group, times=1):
    """Replicas sum their gradients once a step, however many micro-batches it has. These models fit one bucket."""
    yield Need("all_reduce", group, times, times * FP32 * elements(shapes))


def fsdp(blocks, root, group, *, reshards, itemsize=FP32, trained=None, reductions=MICRO_BATCHES):
    """`blocks` and `root` are lists of shapes, and `trained` the same units without their frozen parameters."""
    in_blocks = sum(elements(block, len(group)) for block in blocks)
    if reshards:  # A block is gathered for each forward and each backward pass. The root stays between the two.
        count, size = 2 * len(blocks) + bool(root), 2 * in_blocks + elements(root, len(group))
        yield Need("all_gather", group, MICRO_BATCHES * count, MICRO_BATCHES * size * itemsize)
    else:
        yield Need("all_gather", group, len(blocks) + bool(root), (in_blocks + elements(root, len(group))) * itemsize)
    for unit in filter(None, trained or [*blocks, root]):
        yield Need("reduce_scatter", group, reductions, reductions * FP32 * elements(unit, len(group)))


def data_parallel(rank, world, blocks, root, sharding, *, trained=None, offload=False, **options):
    """`sharding` is a value of --fsdp."""
    units = [unit for unit in trained or [*blocks, root] if unit]
    if sharding == "none":
        yield from all_reduce([shape for unit in units for shape in unit], tuple(range(world)))
        return
    shards = {"hybrid_shard": RANKS_PER_NODE, "no_shard": 1}.get(sharding, world)
    replicas, group = (line(rank, (world // shards, shards), axis) for axis in (0, 1))
    reshards = sharding in ("full_shard", "hybrid_shard")
    yield from fsdp(blocks, root, group, reshards=reshards, trained=trained, **options)
    for unit in units:  # With offloading, a gradient cannot wait on the GPU for the last micro-batch.
        yield from all_reduce([(elements(unit, shards) // shards,)], replicas, MICRO_BATCHES if offload else 1)


def tensor_parallel(group, layers, first, last, tokens):
    """Attention and the MLP each gather the sequence and scatter it, forward and backward. Each end does it once."""
    count = MICRO_BATCHES * (4 * layers + first + last)
    for kind in ("all_gather", "reduce_scatter"):
        yield Need(kind, group, count, count * tokens * WIDTH * FP32)
    if last:  # The loss needs two numbers for each token from each rank, and no logits.
        yield Need("all_gather", group, MICRO_BATCHES, MICRO_BATCHES * len(group) * 2 * tokens * FP32)


def neighbours(rank, group, sends_to, receives_from, count, size):
    for kind, offset in (("send", sends_to), ("recv", receives_from)):
        peer = group[(group.index(rank) + offset) % len(group)]
        yield Need(kind, (peer,) if len(group) > 1 else (), count, count * size)


def ring_attention(rank, group, layers, tokens, kv_heads):
    """Keys and values visit every other rank, forward and backward. Their gradients also make the last hop home."""
    hops = 2 * (len(group) - 1) + len(group)
    yield from neighbours(rank, group, 1, -1, MICRO_BATCHES * layers * hops, 2 * tokens * kv_heads * HEAD_DIM * FP32)


def four_axes(rank, world, layers, tp=1, pp=1, cp=1, chunks=1, sharded=False):
    """A tied Llama whose `layers` divide equally among the pipeline's stages."""
    shape = (world // (pp * cp * tp), pp, cp, tp)
    pipeline, ring, tensor, data = (line(rank, shape, *axes) for axes in ([1], [2], [3], [0, 2]))
    tokens, stages = TOKENS // cp, pp * chunks
    own_layers, gradients, norms = layers // stages, [], []
    for stage in range(pipeline.index(rank), stages, pp):
        first, last = stage == 0, stage == stages - 1
        blocks, root = [llama_block(tp)] * own_layers, llama_root(tp, last) if first or last else []
        gradients += [shape for unit in (*blocks, root) for shape in unit]
        norms += [(WIDTH,)] * (2 * own_layers + last)
        yield from tensor_parallel(tensor, own_layers, first, last, tokens)
        yield from ring_attention(rank, ring, own_layers, tokens, KV_HEADS // tp)
        for side in [-1] * (not first) + [1] * (not last):  # An activation crosses each way: forward, and its gradient.
            yield from neighbours(rank, pipeline, side, side, MICRO_BATCHES, tokens // tp * WIDTH * FP32)
        if sharded:  # A pipeline's stage keeps its weights gathered, and reduces its gradients once.
            yield from fsdp(blocks, root, data, reshards=pp == 1, reductions=MICRO_BATCHES if pp == 1 else 1)

    def held(shapes):
        """This rank's part of each. Past the last row, a rank's part is empty."""
        parts, index = (len(data), data.index(rank)) if sharded else (1, 0)
        return [(len(range(rows)[index * -(-rows // parts) :][: -(-rows // parts)]), *rest) for rows, *rest in shapes]

    if not sharded:
        yield from all_reduce(gradients, data)
    yield from all_reduce(held(norms), tensor)  # Each rank has applied the norms to different positions.
    if pp > 1 and rank in (ends := (pipeline[0], pipeline[-1])):
        yield from all_reduce(held(llama_root(tp, last=False)), ends)


def expert_parallel(rank, world, ep):
    """Two layers of experts, all of which train, in a model that is otherwise frozen."""
    replicas, group = (line(rank, (world // ep, ep), axis) for axis in (0, 1))
    # Rows go out and come back, forward and backward. But nothing below the first layer needs a gradient, and the last
    # layer skips the last token, which predicts nothing.
    for trips, tokens in ((3, TOKENS), (4, TOKENS - 1)):
        count = MICRO_BATCHES * trips
        yield Need("all_to_all", group, count, count * tokens * TOP_K * WIDTH * FP32)
        yield Need("all_to_all", group, MICRO_BATCHES, MICRO_BATCHES * EXPERTS * 8)  # How many rows, as int64.
    yield from all_reduce([(EXPERT_MLP, WIDTH)] * (2 * 3 * EXPERTS // ep), replicas)

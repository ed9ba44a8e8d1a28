"""Runs a recipe's real train.py as a few of the ranks of a large job, and records what each of them communicates.

Every simulated rank is a process with torch's fake process group, whose collectives move no data. The losses are
therefore wrong, but the calls are those of the real job. Python objects and the step's few totals do travel between the
simulated ranks, because they decide what the ranks do next.
"""

import os
import pickle
import runpy
import sys
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from tests.launch import ROOT, Job

RANKS_PER_NODE = 8
STEPS = 3

# For each of torch's operations: our name for it, and the argument that is its size. That is the whole tensor, which
# for an all-gather is the output and for a reduce-scatter the input.
_OPERATIONS = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "allgather_": ("all_gather", "output_tensors"),
    "_allgather_base_": ("all_gather", "output_tensor"),
    "allgather_coalesced_": ("all_gather", "output_lists"),
    "allgather_into_tensor_coalesced_": ("all_gather", "outputs"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs"),
    "gather_": ("gather", "input_tensors"),
    "scatter_": ("scatter", "output_tensors"),
    "alltoall_": ("all_to_all", "input_tensors"),
    "alltoall_base_": ("all_to_all", "input"),
    "barrier": ("barrier", None),
    "send": ("send", "tensors"),
    "recv_": ("recv", "tensors"),
}


class Call(NamedTuple):
    kind: str
    ranks: tuple[int, ...]
    """The group's members."""
    bytes: int = 0
    detail: object = None
    """Whatever else the ranks must agree on, such as the dtype."""
    group: str = ""
    """Tells apart groups with the same members."""
    peer: int | None = None
    batch: int | None = None
    """Sends and receives that were posted together have the same number."""
    step: int | None = None

    def is_bookkeeping(self, world_size):
        """Whether it only shares a few numbers among all ranks, such as the layers' norms or a vote to stop."""
        return self.kind == "all_reduce" and len(self.ranks) == world_size and self.bytes < 256


def record(recipe, flags, world_size, ranks, before=None):
    """{rank: its calls}, from the start of train.py to the end of step `STEPS`. `before` runs first in each rank."""
    script = ROOT / "recipes" / recipe / "train.py"
    job = Job(
        partial(_simulate, script, list(map(str, flags)), world_size, ranks, before), len(ranks), distributed=True
    )
    return dict(zip(ranks, job.returned(), strict=True))


class _Done(BaseException):
    pass


def _simulate(script, flags, world_size, ranks, before):
    from libs.training import Run

    store, index, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=90)))
    rank = ranks[index]
    place = {"RANK": rank, "WORLD_SIZE": world_size, "LOCAL_RANK": rank % RANKS_PER_NODE}
    os.environ.update({name: str(value) for name, value in (place | {"LOCAL_WORLD_SIZE": RANKS_PER_NODE}).items()})
    recorder = _Recorder(dist.PrefixStore("objects", store), rank, world_size, ranks)
    all_steps = Run.steps

    def first_steps(*args, **kwargs):
        for step, batch in all_steps(*args, **kwargs):
            if step > STEPS:
                raise _Done
            recorder.step = step
            yield step, batch

    Run.steps = first_steps
    if before:
        before()
    sys.argv = [str(script), *flags, "--device", "cpu", "--train_steps", "100"]
    sys.path.insert(0, str(script.parent))
    with suppress(_Done):
        runpy.run_path(str(script), run_name="__main__")
    dist.destroy_process_group()
    store.set(f"done-{rank}", "")
    if index == 0:  # It holds the store.
        store.wait([f"done-{other}" for other in ranks])
    return recorder.calls


class _Recorder:
    """Starts the fake process group, and listens to it for the rest of the process."""

    def __init__(self, store, rank, world_size, simulated):
        import torch.testing._internal.distributed.fake_pg  # It registers the backend.

        self.calls, self.step = [], None
        self._store, self._rank, self._simulated = store, rank, simulated
        self._batch, self._batches, self._exchanges = None, count(), Counter()
        dist.init_process_group("fake", store=dist.PrefixStore("fake", store), rank=rank, world_size=world_size)

        # DDP, DTensor and custom ops call collectives from C++. Every call passes this key of the dispatcher.
        self._library = torch.library.Library("c10d", "IMPL")
        for name in _OPERATIONS:
            self._library.impl(name, self._listener(name), "BackendSelect", with_keyset=True)
        self._new_group, c10d._new_group_with_tag = c10d._new_group_with_tag, self._new_fake_group
        self._post, dist.batch_isend_irecv = dist.batch_isend_irecv, self._post_together
        dist.all_gather_object, dist.broadcast_object_list = self._all_gather_object, self._broadcast_object_list
        dist.barrier = lambda group=None, **_: self._exchange("barrier", group, None)
        DistributedDataParallel.__init__ = _with_python_all_reduce(DistributedDataParallel.__init__)

    def _note(self, kind, group, size=0, detail=None, peer=None):
        group = group or dist.group.WORLD
        ranks = tuple(dist.get_process_group_ranks(group))
        peer = None if peer is None else ranks[peer]
        batch = None if peer is None else next(self._batches) if self._batch is None else self._batch
        self.calls.append(Call(kind, ranks, size, detail, group.group_name, peer, batch, self.step))
        return self.calls[-1]

    def _listener(self, name):
        operation, (kind, sized) = getattr(torch.ops.c10d, name).default, _OPERATIONS[name]
        names = [argument.name for argument in operation._schema.arguments]
        later_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

        def listen(keys, *args, **kwargs):
            given = dict(zip(names, args, strict=False)) | kwargs
            tensors = torch.utils._pytree.tree_leaves(given.get(sized, []))
            detail = [str(tensor.dtype) for tensor in tensors[:1]] + [given.get("root_rank")]
            if kind == "all_to_all":
                detail.append(tuple(tensors[0].shape[1:]))
            group, size = dist.ProcessGroup.unbox(given["process_group"]), sum(tensor.nbytes for tensor in tensors)
            call = self._note(kind, group, size, tuple(detail), given.get("dst", given.get("src")))
            _fill_output(kind, args[0], args[1])
            if kind == "broadcast" and not tensors[0].is_floating_point():  # DeepSpeed compares its plans this way.
                tensors[0].copy_(self._values(call, tensors[0])[call.ranks[given["root_rank"]]])
            if kind == "all_reduce" and call.is_bookkeeping(dist.get_world_size()) and tensors[0].is_floating_point():
                values = self._values(call, tensors[0])
                tensors[0].data.copy_(sum(values[rank] for rank in self._simulated))
            return operation.redispatch(keys & later_keys, *args, **kwargs)

        return listen

    def _new_fake_group(self, ranks=None, timeout=None, backend=None, *args, **kwargs):
        self._note("new_group", None, detail=(ranks and tuple(ranks), backend))
        return self._new_group(ranks, timeout, "fake", *args, **kwargs)

    def _post_together(self, transfers):
        self._batch = next(self._batches)
        posted = self._post(transfers)
        self._batch = None
        return posted

    def _exchange(self, kind, group, value):
        return self._values(self._note(kind, group), value)

    def _values(self, call, value):
        """Each member's value. A rank that is not simulated gives that of the first one that is."""
        self._exchanges[call.group] += 1
        key = f"{call.group}/{self._exchanges[call.group]}"
        self._store.set(f"{key}/{self._rank}", pickle.dumps(value))
        values = {
            rank: pickle.loads(self._store.get(f"{key}/{rank}")) for rank in self._simulated if rank in call.ranks
        }
        return {rank: values.get(rank, values[min(values)]) for rank in call.ranks}

    def _all_gather_object(self, results, value, group=None):
        results[:] = self._exchange("all_gather_object", group, value).values()

    def _broadcast_object_list(self, values, src, group=None):
        values[:] = self._exchange("broadcast_object", group, values)[src]


def _with_python_all_reduce(initialize):
    """DDP's own all-reduce reads a result that the fake group does not give. This one sends the same buckets."""

    def all_reduce(group, bucket):
        dist.all_reduce(bucket.buffer(), group=group)
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    def build(ddp, *args, **kwargs):
        initialize(ddp, *args, **kwargs)
        ddp.register_comm_hook(ddp.process_group, all_reduce)

    return build


@torch.no_grad()
def _fill_output(kind, output, source):
    """The fake group may leave an output uninitialized, and a NaN would end the run. Give it this rank's own data."""
    outputs = [tensor.data for tensor in torch.utils._pytree.tree_leaves(output)]
    if kind == "recv":
        outputs[0].fill_(1)
    elif kind in ("all_gather", "reduce_scatter", "all_to_all"):
        own = torch.utils._pytree.tree_leaves(source)[0].detach().flatten().clone()
        for tensor in outputs:
            tensor.copy_(own.repeat(-(-tensor.numel() // max(1, len(own))))[: tensor.numel()].view_as(tensor))

"""Weights and optimizer state in torch.distributed.checkpoint's format, which any layout can read back.

Keys are `model/NAME` and `optimizer/NAME/KEY`, with the parameter's name and whole shape. Frozen weights are
not stored: they are the base model's.
"""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from libs.errors import UserError
from libs.parallel import Mesh, ParallelModel, local
from libs.parallel.shards import local_slices
from libs.training.adamw_8bit import SCALES, zero_scales
from libs.training.checkpoints.checkpoint import Checkpoint
from libs.training.checkpoints.stored_weights import StoredWeights, allow_one_process, first_failure

_NUMBER = ":number"  # Marks state that the optimizer keeps as a Python number.


def save_state(
    parallel: ParallelModel,
    trained: Mapping[str, Tensor],
    optimizer: Optimizer,
    folder: Path,
    group: dist.ProcessGroup | None,
) -> Callable[[], None]:
    """Copy the state to host memory, and write it from a thread. The result waits for every rank's files.

    `trained` are the optimizer's parameters. After a forward pass that failed, FSDP2's modules still show others.
    """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    state: dict[str, Tensor] = {}
    for name, parameter in trained.items():
        state[f"model/{name}"] = parameter.detach()
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, int | float):
                key += _NUMBER
                value = torch.tensor(value, dtype=torch.int64 if type(value) is int else torch.double)
            elif not isinstance(value, Tensor):
                raise UserError(
                    f'The optimizer\'s "{key}" is a {type(value).__name__}: only tensors and numbers are saved.'
                )
            state[f"optimizer/{name}/{key}"] = value

    allow_one_process()
    stager = DefaultStager(StagingOptions(False, False, False, False))  # Plain copies, made before the call returns.
    future: Any = dcp.async_save(
        _own_share(state, parallel.mesh),
        # To copy ahead, the writer asks for its thread's CUDA stream. A new thread is on GPU 0, so every rank would
        # open a context there. The state is in host memory by then anyway.
        storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0),
        async_stager=stager,
        process_group=group,
        no_dist=group is None,
    )

    def wait() -> None:
        try:
            future.result()
        except dcp.CheckpointException as failure:
            raise first_failure(failure, folder) from None
        finally:
            stager.close()

    return wait


def _own_share(state: dict[str, Tensor], mesh: Mesh) -> dict[str, Tensor]:
    """Ranks that hold the same slices of the same tensors, as all do under DDP, divide the tensors between them.

    torch would also write each tensor only once, but it decides that after every rank has copied all of them.
    """
    held = repr([(key, local_slices(state[key])) for key in sorted(state)])
    digests = mesh.gather(hashlib.sha256(held.encode()).digest())
    loads = [(0, rank) for rank, digest in enumerate(digests) if digest == digests[mesh.rank]]
    mine = set()
    for size, key in sorted(((local(tensor).nbytes, key) for key, tensor in state.items()), reverse=True):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + size, rank))
        if rank == mesh.rank:
            mine.add(key)
    return {key: tensor for key, tensor in state.items() if key in mine}


def load_state(
    parallel: ParallelModel, trained: Mapping[str, Tensor], optimizer: Optimizer | None, checkpoint: Checkpoint
) -> None:
    """Read this rank's slices, in place. With an optimizer, its state too."""
    parts = parallel.mesh.gather({name: parameter.shape for name, parameter in trained.items()})
    stored = checkpoint.masters()
    checkpoint.require_shapes(stored.shapes, {name: shape for part in parts for name, shape in part.items()})
    if not isinstance(stored, StoredWeights):  # DeepSpeed's, whose optimizer state this engine cannot use.
        for name, parameter in trained.items():
            local(parameter).copy_(stored[name][local_slices(parameter)])
        return

    state = {f"model/{name}": parameter.detach() for name, parameter in trained.items()}
    if optimizer is None:
        stored.read_into(state)
        return

    entries: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, entry in stored.entries.items():
        kind, name, key = (*path.split("/", 2), "")[:3]
        if kind == "optimizer":
            entries[name][key] = entry
    groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
    loaded: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, parameter in trained.items():
        on_device = groups[id(parameter)].get("fused") or groups[id(parameter)].get("capturable")
        for key, entry in entries[name].items():
            if key.endswith(SCALES):
                value = zero_scales(parameter)
            elif entry.size == parameter.shape:
                value = torch.zeros_like(parameter, dtype=entry.properties.dtype)
            else:
                on_host = key.endswith(_NUMBER) or (key == "step" and not on_device)
                value = torch.zeros(
                    entry.size, dtype=entry.properties.dtype, device="cpu" if on_host else parameter.device
                )
            loaded[name][key] = state[f"optimizer/{name}/{key}"] = value
    stored.read_into(state)
    for name, values in loaded.items():
        optimizer.state[trained[name]] = {
            key.removesuffix(_NUMBER): value.item() if key.endswith(_NUMBER) else value for key, value in values.items()
        }

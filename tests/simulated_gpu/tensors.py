"""Running torch's operators for the simulated GPU.

Its tensors are torch's fake tensors, which have a shape and no memory. Indices, masks and a few fp32 totals also get
values, kept in host memory, because the host's next move may depend on them: on the count of generated tokens, say. Any
other tensor reads as 1. An index computed from such a tensor is 0, and a total is 1.
Tensors on the CPU stay real.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated_gpu import costs, shapes
from tests.simulated_gpu.trace import Launch, open_traces, place

_INDICES = (torch.int64, torch.int32, torch.bool)
_BYTES_OF_TOTALS = 128
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


_one_thread = threading.RLock()  # The fake mode keeps state during a call.
capturing: list[list[Callable[[], object]]] = []
"""While a CUDA graph is captured, this holds its list of work."""


@contextmanager
def simulating() -> Iterator[None]:
    """Send this thread's operators through the simulation."""
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(data, device=)` then makes a copy that can be seen.
    with torch.autograd.set_multithreading_enabled(False), _Operators():
        yield


def launch(*launches: Launch) -> None:
    here = place()
    for index, each in enumerate(launches):
        _enqueue(partial(_note, each._replace(place=here, follows=index > 0)))


def wait() -> None:
    if capturing:
        raise RuntimeError(f"{place()} waits for the GPU while a CUDA graph is captured.")
    for trace in open_traces:
        trace.waits.append(place())
        trace.launches_before_waits.append(len(trace.launches))


def values(tensor: Tensor) -> Tensor:
    """What a tensor of the simulated GPU holds, on the CPU. If it has values, writing to it changes `tensor`."""
    with _disable_current_modes():
        if not _has_values(tensor):
            return torch.ones(tensor.shape, dtype=tensor.dtype)
        storage: Any = tensor.untyped_storage()
        if not hasattr(storage, "on_host"):
            storage.on_host = torch.full(
                (storage.nbytes() // tensor.itemsize,), tensor.is_floating_point(), dtype=tensor.dtype
            )
        empty = torch.empty(0, dtype=tensor.dtype)
        return empty.set_(storage.on_host.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _has_values(tensor: Tensor) -> bool:
    is_totals = tensor.dtype == torch.float32 and 0 < tensor.untyped_storage().nbytes() <= _BYTES_OF_TOTALS
    return tensor.dtype in _INDICES or is_totals


def _enqueue(work: Callable[[], object]) -> None:
    capturing[-1].append(work) if capturing else work()


def _note(each: Launch) -> None:
    for trace in open_traces:
        trace.launches.append(each)


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.prim.device.default:
            with _one_thread:
                return operator(*args)
        if not {FakeTensor, Tensor, torch.nn.Parameter}.issuperset(types):
            return NotImplemented  # A subclass such as DTensor first unwraps itself.
        if FakeTensor not in types and torch.device(kwargs.get("device") or "cpu").type != "cuda":
            return operator(*args, **{name: x for name, x in kwargs.items() if name != "pin_memory"})
        if operator.has_kernel_for_dispatch_key(_COMPOSITE):  # Inference mode has not yet split it into its parts.
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        with _one_thread:
            return _run(operator, args, kwargs)


def _run(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = operator.overloadpacket.__name__
    if name in ("_local_scalar_dense", "equal", "allclose"):
        wait()
        return _on_host(operator, args, kwargs)
    if name == "_to_copy" and (target := torch.device(kwargs.get("device") or shapes.GPU)).type != args[0].device.type:
        dtype = kwargs.get("dtype") or args[0].dtype
        on_gpu = target.type == "cuda"
        copy = shapes.empty(args[0], dtype) if on_gpu else torch.empty(args[0].shape, dtype=dtype, device=target)
        return (
            copy if "meta" in (target.type, args[0].device.type) else _send(copy, args[0], kwargs.get("non_blocking"))
        )
    if name == "copy_" and args[0].is_cpu != args[1].is_cpu:
        return _send(*args, **kwargs)
    if name in _INDEXING and not args[0].is_cuda:
        raise RuntimeError(f"{place()} indexes a tensor on the CPU with one on the GPU.")
    if name in _INDEXING and any(x is not None and (x.is_cpu or x.dtype == torch.bool) for x in args[1]):
        if name != "index" or all(x is None or x.dtype != torch.bool for x in args[1]):  # Otherwise it waits below.
            wait()
        args = (args[0], [x if x is None or x.is_cuda else _upload(x) for x in args[1]], *args[2:])
    try:
        result = shapes.result_of(operator, args, kwargs)
    except DynamicOutputShapeException:  # The host needs the result's size, as for `nonzero`.
        wait()
        result = tree_map_only(Tensor, _upload, _on_host(operator, args, kwargs))
    if not operator.is_view:
        inputs, outputs = _on_gpu((args, kwargs)), _on_gpu(result)
        if found := costs.launches(name, args, kwargs, inputs, outputs):
            launch(*found)
            if outputs and all(_has_values(x) for x in (*inputs, *outputs)):
                _enqueue(partial(_compute, operator, args, kwargs, outputs))
    return result


def _on_gpu(tree: Any) -> list[Tensor]:
    return list({id(x): x for x in tree_leaves(tree) if isinstance(x, FakeTensor)}.values())


def _on_host(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(FakeTensor, values, (args, kwargs))
    return operator(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))


def _compute(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Tensor]) -> None:
    with _disable_current_modes():
        for output, result in zip(outputs, tree_leaves(_on_host(operator, args, kwargs)), strict=True):
            values(output).copy_(result)


def _upload(tensor: Tensor) -> Tensor:
    copy = shapes.empty(tensor)
    if _has_values(copy):
        values(copy).copy_(tensor)
    return copy


def _send(target: Tensor, source: Tensor, non_blocking: bool | None = False) -> Tensor:
    """A copy between the host and the GPU."""
    if not target.numel():
        return target
    if not non_blocking:
        wait()
    launch(Launch("copy to the host" if target.is_cpu else "copy from the host", costs.size([target])))
    if target.is_cpu:
        target.copy_(values(source))
    elif _has_values(target):
        values(target).copy_(source)
    return target

"""A simulated GPU, on which Ladle's CUDA branches run with any build of torch and no card.

    def one_pass():
        model = ...  # on "cuda"
        with recording() as trace:
            model(forest).backward()
        return trace

    trace = on_simulated_gpu(one_pass)
    assert len(trace.launches) < 600 and not trace.waits

Mixing devices raises an error, as it does on a GPU. Floating-point tensors have no values, so the simulation cannot
check a result. Nor does it have the allocator, races between streams, NCCL or torch.compile.

process.py starts the process, runtime.py stands in for `torch.cuda`, tensors.py and shapes.py run the operators,
and costs.py says what each costs. They rely on private parts of torch, which is why none of this is in libs/.
"""

from tests.simulated_gpu.process import Unavailable, on_simulated_gpu
from tests.simulated_gpu.trace import Launch, Trace, recording

__all__ = ["Launch", "Trace", "Unavailable", "on_simulated_gpu", "recording"]

"""What a layout really allocates and sends on CPU ranks, beside what --dry_run says. Linux with glibc only."""

import contextlib
import ctypes
import gc
import io
import json
import threading
from pathlib import Path

from libs.kernels import Kernels
from libs.parallel import Mesh
from libs.training import TorchEngine, build_optimizer
from libs.training.flags.parsing import parse_flags
from tests.launch import load_recipe


class _Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena a b c mapped d e used f g".split()]  # noqa: SIM905


class HeapPeak:
    """The most bytes that malloc has had out, sampled from a thread. It sees gloo's buffers and kernels' too."""

    def __enter__(self):
        self._mallinfo = ctypes.CDLL(None).mallinfo2
        self._mallinfo.restype = _Mallinfo
        gc.collect()
        self._before, self._done, self.bytes = self._in_use(), threading.Event(), 0
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._done.set()
        self._thread.join()

    def _in_use(self):
        info = self._mallinfo()
        return info.used + info.mapped

    def _watch(self):
        while not self._done.wait(0.002):
            self.bytes = max(self.bytes, self._in_use() - self._before)


def bytes_written():
    """By this process, to files and sockets alike."""
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["wchar"])


def planned_and_measured(nproc, command_lines):
    """On each rank, for each list of flags: memory and bytes sent, as (planned, measured)."""
    results = []
    for flags in command_lines:
        # A short run first, so that imports and the matmul library's scratch space are not counted.
        _measure(nproc, [*flags, "--num_hidden_layers", "4", "--global_batch_size", "4"])
        results.append(_measure(nproc, flags))
    return results


def _measure(nproc, flags):
    recipe = load_recipe("picotron_tp", "train")
    settings = parse_flags(recipe.Settings, flags, nproc)
    layout = settings.layout()
    mesh = Mesh.from_env("cpu", tp=layout.tp, pp=layout.pp, cp=layout.cp)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        recipe.dry_run(settings)
    plan = json.loads(mesh.broadcast(printed.getvalue()).splitlines()[-1])
    source = recipe.Source(settings, layout)
    batch = source.read_data().batches(settings.batching(mesh), same_shape=layout.pp > 1)[0][1]
    options = {"activation_checkpointing": settings.activation_checkpointing}
    with HeapPeak() as peak:
        model = recipe.parallelize(
            source.config, layout, mesh, Kernels("torch"), settings.seq_len, settings.compute_dtype, **options
        )
        source.load_weights(model.module)
        engine = TorchEngine(model, build_optimizer(model.module, settings), settings, mesh)
        for _ in range(2):  # The first step makes the optimizer's state.
            before = bytes_written()
            engine.accumulate(batch)
            engine.update()
    sent = max(mesh.gather(bytes_written() - before))
    return {
        "memory": (plan["memory_bytes"][mesh.pp.rank], peak.bytes),
        "sent": (sum(plan["bytes_sent"].values()), sent),
    }

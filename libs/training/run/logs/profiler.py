"""`--profile`: a trace of a few steps, and the operations that they spent the most time in."""

import logging
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import torch

logger = logging.getLogger(__name__)

_WARMUP_STEPS = 2
_PROFILED_STEPS = 3


class StepProfiler:
    """Profiles up to three of `steps`. It skips the first two if it can, since they include compilation and warm-up."""

    def __init__(self, steps: Iterable[int], device: torch.device, folder: Path) -> None:
        first = list(islice(steps, _WARMUP_STEPS + _PROFILED_STEPS))
        self._steps = first[_WARMUP_STEPS:] or first[-1:]
        self._on_gpu, self._folder = device.type == "cuda", folder
        self._profile: Any = None

    def before(self, step: int) -> None:
        if step == self._steps[0]:
            kinds = torch.profiler.ProfilerActivity
            self._profile = torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA] if self._on_gpu else [kinds.CPU])
            self._profile.start()

    def after(self, step: int) -> None:
        if step != self._steps[-1]:
            return
        self._profile.stop()
        self._folder.mkdir(exist_ok=True)
        self._profile.export_chrome_trace(str(self._folder / "trace.json"))
        table = top_operations(self._profile, self._on_gpu, len(self._steps))
        (self._folder / "top.txt").write_text(table + "\n", encoding="utf-8")
        logger.info("%s\nOpen %s in Perfetto or chrome://tracing.", table, self._folder / "trace.json")


def top_operations(profile: Any, on_gpu: bool, steps: int) -> str:
    """A table of the ten operations (on a GPU, kernels) that took longest, not counting the time of their children."""
    events = profile.key_averages()
    if on_gpu:
        kernels = [e for e in events if e.device_type == torch.autograd.DeviceType.CUDA and not e.is_user_annotation]
        rows = [(event.self_device_time_total, event.count, event.key) for event in kernels]
    else:
        rows = [(event.self_cpu_time_total, event.count, event.key) for event in events]
    total = sum(microseconds for microseconds, _, _ in rows) or 1
    lines = [f"{'share':>6} {'ms/step':>9} {'calls/step':>10}  {'kernel' if on_gpu else 'operation'}"]
    for microseconds, calls, name in sorted(rows, reverse=True)[:10]:
        lines.append(
            f"{microseconds / total:6.1%} {microseconds / steps / 1e3:9.2f} {calls / steps:10.0f}  {name[:90]}"
        )
    return "\n".join(lines)

"""Side-by-side timing. The sides of a comparison take turns, so that changes in the machine's speed affect all alike.

A module in this folder offers its benchmarks in two tables, CPU_PARTS and GPU_PARTS, which map a part's name
to a function of a `Bench`. The function calls `bench.compare` once for each comparison.
"""

import functools
import json
import multiprocessing
import resource
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from libs.kernels.matmul import fastest_matmuls

# A side is one contestant of a comparison: Ladle or a peer. It sets itself up and then trains in a loop, calling
# report(loss) after every step. That call pauses the side until its next turn, and ends it after the last one.
Report = Callable[[Any], None]
Side = Callable[[Report], None]


@dataclass
class Measurement:
    """One side's timed steps, the losses of all its steps, and the most memory that it held."""

    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0


@dataclass
class Bench:
    device: torch.device
    toy: bool
    """Use tiny random models and built-in data: the run checks the benchmark, and its figures mean nothing."""
    results_path: Path

    def compare(
        self,
        name: str,
        sides: Mapping[str, Side],
        *,
        steps: int = 5,
        warmup: int = 1,
        **details: Any,
    ) -> dict[str, Any]:
        """Times each side in a process of its own, and records the result. The first side is Ladle's.

        A side must be picklable: a module's function, or a functools.partial of one. Separate processes give
        each its own peak memory, allocator and patches. `details` go to `record`.
        """
        context = multiprocessing.get_context("spawn")
        pipes, processes = {}, []
        measurements = {side: Measurement() for side in sides}
        peaks = []
        try:
            for side, function in sides.items():
                pipes[side], theirs = context.Pipe()
                processes.append(context.Process(target=_serve, args=(function, theirs, self.device)))
                processes[-1].start()
                theirs.close()
            for step in range(warmup + steps):
                # Set-up and compilation are not timed. To save GPU time, the sides do them at the same time.
                together = step == 0 and warmup > 0 and self.device.type == "cuda"
                for turn in [list(sides)] if together else [[side] for side in sides]:
                    for side in turn:
                        pipes[side].send(True)
                    for side in turn:
                        seconds, loss, measurements[side].peak_bytes = _receive(pipes[side], side)
                        measurements[side].losses.append(loss)
                        measurements[side].seconds += [seconds] if step >= warmup else []
                    if details.get("flops") and step >= warmup and self.device.type == "cpu":
                        # A shared CPU's rate wanders by a third within minutes, so it is sampled beside the steps.
                        peaks.append(
                            matmul_peak.__wrapped__(self.device, details.get("dtype", torch.float32), self.toy)
                        )
        finally:
            for pipe in pipes.values():
                pipe.close()
            for process in processes:
                process.join(10)
                process.kill()
        return self.record(name, measurements, peak=statistics.median(peaks) if peaks else None, **details)

    def record(
        self,
        name: str,
        measurements: Mapping[str, Measurement],
        *,
        tolerance: float = 1e-3,
        dtype: torch.dtype = torch.float32,
        flops: float | None = None,
        peak: float | None = None,
        bytes_moved: float | None = None,
        tokens: float | None = None,
        **notes: Any,
    ) -> dict[str, Any]:
        """Saves a comparison whose first side is Ladle's.

        Every step's losses must agree within the relative `tolerance`. `flops` (of matmuls in `dtype`),
        `bytes_moved` and `tokens` are the work that one step needs. `peak` is the machine's FLOP/s, if it has been
        measured already. `notes` are stored as they are.
        """
        ours = next(iter(measurements.values()))
        peak = peak or (matmul_peak(self.device, dtype, self.toy) if flops else None)
        sides = {}
        for side, measured in measurements.items():
            median = statistics.median(measured.seconds)
            row: dict[str, Any] = {
                "seconds": measured.seconds,
                "median_s": median,
                "spread": _spread(measured.seconds) / median,
                "peak_memory_gib": measured.peak_bytes / 2**30,
                "time_ratio": median / statistics.median(ours.seconds),
                "losses": measured.losses,
                "losses_agree": all(
                    abs(a - b) <= tolerance * abs(b) for a, b in zip(ours.losses, measured.losses, strict=True)
                ),
            }
            if flops and peak:
                row["share_of_matmul_peak"] = flops / median / peak
            if bytes_moved:
                row["share_of_copy_bandwidth"] = bytes_moved / median / copy_bandwidth(self.device, self.toy)
            if tokens:
                row["tokens_per_s"] = tokens / median
            sides[side] = row
        result = {"name": name, "steps": len(ours.seconds), "tolerance": tolerance, **notes, "sides": sides}
        if flops:
            result["matmul_peak_flops"] = peak
        if bytes_moved:
            result["copy_bytes_per_s"] = copy_bandwidth(self.device, self.toy)
        self.save(result)
        return result

    def profile(self, name: str, side: Side, warmup: int = 2) -> dict[str, Any]:
        """Runs `side` in this process, and for one step saves the time of each kernel (on a CPU, each operation)."""
        on_gpu = self.device.type == "cuda"
        ends: list[float] = []
        kinds = torch.profiler.ProfilerActivity
        profiler = torch.profiler.profile(activities=[kinds.CUDA if on_gpu else kinds.CPU])

        def report(loss: Any) -> None:
            synchronize(self.device)
            if len(ends) + 1 == warmup:
                profiler.start()
            ends.append(time.perf_counter())
            if len(ends) > warmup:
                profiler.stop()
                raise _Finished

        with suppress(_Finished):
            side(report)
        rows = [
            ((event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3, event.count, event.key)
            for event in profiler.key_averages()
            if not event.is_user_annotation
        ]
        table = [f"{ms:9.2f} ms {calls:6} calls  {key[:120]}" for ms, calls, key in sorted(rows, reverse=True) if ms]
        print(name, *table[:25], sep="\n")
        times = {"step_ms": round(1e3 * (ends[-1] - ends[-2]), 1), "busy_ms": round(sum(row[0] for row in rows), 1)}
        result = {"name": name, **times, "launches": sum(calls for ms, calls, _ in rows if ms), "details": table}
        self.save(result)
        return result

    def save(self, result: dict[str, Any]) -> None:
        """Adds any result that has a "name" to the file, at once, so that a later failure cannot lose it.

        The table at the end of the run shows every key but "details".
        """
        with self.results_path.open("a") as file:
            print(json.dumps(result), file=file)


class _Finished(BaseException):
    """Unwinds a side, through any trainer's loop, once its last step is timed."""


def _serve(side: Side, pipe: Connection, device: torch.device) -> None:
    started: float

    def wait_for_turn() -> float:
        try:
            pipe.recv()
        except (EOFError, ConnectionError):
            raise _Finished from None
        return time.perf_counter()

    def report(loss: Any) -> None:
        nonlocal started
        synchronize(device)
        seconds = time.perf_counter() - started
        pipe.send((seconds, float(loss.detach() if torch.is_tensor(loss) else loss), _peak_bytes(device)))
        started = wait_for_turn()

    try:
        started = wait_for_turn()
        side(report)
        wait_for_turn()
        pipe.send("It stopped before the last step.")
    except (_Finished, BrokenPipeError):
        pass
    except Exception:
        pipe.send(traceback.format_exc())


def _receive(pipe: Connection, side: str) -> tuple[float, float, int]:
    try:
        message = pipe.recv()
    except (EOFError, ConnectionError):
        message = "Its process died; it may have run out of memory."
    if isinstance(message, str):
        raise RuntimeError(f'The side "{side}" failed. {message}')
    return message


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # A side may run a whole command as its step.
    children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    if sys.platform == "darwin":
        return max(children, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    # Linux's ru_maxrss starts at the parent's peak. VmHWM is this process's alone.
    own = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return 1024 * max(children, own)


def _spread(seconds: list[float]) -> float:
    """The range of a few steps, or the interquartile range of many."""
    if len(seconds) < 8:
        return max(seconds) - min(seconds)
    low, _, high = statistics.quantiles(seconds)
    return high - low


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@functools.cache
def matmul_peak(device: torch.device, dtype: torch.dtype, toy: bool = False) -> float:
    """FLOP/s of a large square matmul on random numbers, in the faster library."""
    size = 64 if toy else 8192 if device.type == "cuda" else 2048
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    with fastest_matmuls(device):
        return 2 * size**3 / _best_time(lambda: torch.mm(a, b, out=out), device)


@functools.cache
def copy_bandwidth(device: torch.device, toy: bool = False) -> float:
    """Bytes read plus bytes written each second, by a copy far larger than the caches."""
    source, target = torch.rand(2, 2**10 if toy else 2**28 if device.type == "cuda" else 2**26, device=device)
    return 2 * source.nbytes / _best_time(lambda: target.copy_(source), device)


def _best_time(function: Callable[[], Any], device: torch.device) -> float:
    calls, times = 10 if device.type == "cuda" else 1, []
    for _ in range(5):
        synchronize(device)
        started = time.perf_counter()
        for _ in range(calls):
            function()
        synchronize(device)
        times.append((time.perf_counter() - started) / calls)
    return min(times)

"""Counts a GPU's work without a GPU, and estimates its time. The last line is JSON.

Everything is at Llama-3.2-1B's shape, in bf16. The counts come from running the real code on tests/simulated_gpu.
The times are estimates from those counts, and nothing here is a measurement. A *launch* is one call from the host that
starts work on the GPU. A few start several *kernels*, as flash attention's backward does.
"""

import argparse
import importlib.util
import io
import json
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks import kernels, pretrain
from benchmarks.against_trl import LORA, Job, engine_for, ladle, peers
from benchmarks.harness import Bench, Side, _Finished
from libs.generation import Sampling, complete
from libs.generation.graphs import Graphs
from libs.models.lora import Lora
from tests.simulated_gpu import Trace, Unavailable, on_simulated_gpu, recording

_MEASURED = Path(__file__).parent / "results" / "gpu-check-nvidia-h200.json"
_MEASURED_KERNELS = ("rms_norm", "add_rms_norm", "rope", "swiglu", "linear_cross_entropy")
ADAPTERS = {"sft": None, "lora": LORA, "lora_dropout": replace(LORA, dropout=0.05)}
_OF_BANDWIDTH, _GAP_S, _HOST_S, _TRITON_HOST_S = 0.88, 2e-6, 15e-6, 40e-6


@dataclass(frozen=True)
class Card:
    """The data sheet's dense bf16 FLOP/s and bytes per second, and the shares of the first that kernels reach."""

    name: str
    flops: float
    bandwidth: float
    matmul_share: float
    attention_share: float

    def estimate(self, trace: Trace, with_host: bool = True) -> float:
        """Seconds. The host queues one launch after another, and the GPU starts each when it is free."""
        host = gpu = 0.0
        waits = set(trace.launches_before_waits)
        for index, launch in enumerate(trace.launches):
            if with_host and not launch.follows:
                host = max(host, gpu) if index in waits else host
                host += _TRITON_HOST_S if launch.name.startswith(("triton", "flex")) else _HOST_S
            rate = self.flops * (self.matmul_share if "mm" in launch.name else self.attention_share)
            gpu = max(gpu, host) + _GAP_S + max(launch.flops / rate, launch.bytes / self.bandwidth / _OF_BANDWIDTH)
        return gpu


H200 = Card("H200", 989e12, 4.8e12, 0.72, 0.3)
CARDS = Card("H100", 989e12, 3.35e12, 0.72, 0.3), Card("RTX 4090", 165e12, 1.008e12, 0.9, 0.7)


def training_passes(lora: Lora | None, **sizes: int) -> tuple[Trace, Trace]:
    """Forward and backward on a row of 4 × 512 tokens: a step's first pass, with the casts, and the next."""
    job = Job.of(lora, steps=1)
    job.config.update(sizes)
    engine, batch = engine_for(job), job.batch(job.steps[0][:4])
    [forest], traces = batch.micro_batches[0].values(), list[Trace]()

    def loss_fn(model: Any, _: Any) -> Any:
        stack.close()
        traces.append(stack.enter_context(recording()))
        return model(forest.to(job.device, non_blocking=True))

    for passes in (1, 2):  # The first step also sets things up.
        with ExitStack() as stack:
            engine.accumulate(replace(batch, micro_batches=[{}] * passes), loss_fn)
        engine.update()
    return traces[1], traces[2]


def decode_step(lora: Lora | None) -> Trace:
    """What the CUDA graph holds when a model in training draws 8 samples each for 8 prompts of 100 tokens."""
    run, traces = Graphs.run, []

    def recorded(*args: Any) -> Any:
        with recording() as trace:
            traces.append(trace)
            return run(*args)

    model, prompts = engine_for(Job.of(lora, steps=1)).module, np.arange(800).reshape(8, 100).tolist()
    with mock.patch.object(Graphs, "run", recorded):
        next(complete(model, prompts, None, Sampling(8, temperature=1.0), num_samples=8))
    return traces[-1]


def second_step(side: Side) -> Trace:
    traces: list[Trace] = []
    with ExitStack() as stack, suppress(_Finished), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):

        def report(loss: Any) -> None:
            if traces:
                raise _Finished
            traces.append(stack.enter_context(recording()))

        side(report)
    return traces[0]


def kernel_traces() -> dict[tuple[str, str], Trace]:
    """The forward and backward passes that `make gpu-check ARGS=kernels` times, by the result's name and the side."""
    traces = {}

    def compare(bench: Bench, name: str, inputs: Any, ours: Any, eager: Any, *liger: Any, **_: Any) -> None:
        for side, function in ({"ladle": ours} | ({"liger": liger[0]} if _has("liger_kernel") else {})).items():
            leaves = [x.detach().requires_grad_() for x in inputs]
            with recording() as traces[name, side]:
                outputs = kernels._as_tuple(function(*leaves))
                torch.autograd.grad(outputs, leaves, [torch.empty_like(x) for x in outputs])

    with mock.patch.object(kernels, "_compare", compare):
        for function, all_sizes in kernels._GPU_SIZES.items():
            if function.__name__ in _MEASURED_KERNELS:
                function(Bench(torch.device("cuda"), False, Path()), *all_sizes[0])
    return traces


def gpt2_step() -> Trace:
    """The step that `make gpu-check ARGS=gpt2` times, but not compiled."""
    bench = Bench(torch.device("cuda"), False, Path())
    with pretrain._work(bench, 1, pretrain._GPU_SIZES) as work, mock.patch("torch.compile", lambda f, **_: f):
        return second_step(partial(pretrain.ladle, work))


def show(name: str, trace: Trace, with_host: bool = True, details: bool = False) -> dict[str, Any]:
    times = {card.name: round(1e3 * card.estimate(trace, with_host), 2) for card in CARDS}
    counts = f"{trace.calls:9,}{len(trace.launches):9,}{len(trace.waits):7}{trace.gigabytes:9.1f}{trace.teraflops:8.2f}"
    print(f"{name:48}{counts}", *(f"{ms:13.1f}" for ms in times.values()), flush=True)
    if details:
        print(trace.describe())
    totals: dict[str, Any] = {"launches": trace.calls, "kernels": len(trace.launches), "syncs": len(trace.waits)}
    totals["gigabytes"] = round(trace.gigabytes, 2)
    return totals | {"teraflops": round(trace.teraflops, 3), "estimated_ms": times}


def heading(title: str) -> None:
    print(f"\n{title:48} launches  kernels  waits       GB  TFLOPs", *(f"{card.name + ', ms':>13}" for card in CARDS))


def budgets(details: bool) -> dict[str, Any]:
    results = {}
    heading("Counted, with estimated times")
    for name, lora in ADAPTERS.items():
        first, later = on_simulated_gpu(training_passes, lora)
        results[name] = show(f"{name}: a step's first pass, on 4 × 512", first, details=details)
        results[name]["later_pass"] = show(f"{name}: each later pass", later)
    for name, lora in (("decode", None), ("decode_lora", LORA)):
        results[name] = show(f"{name}: a step of 64 rows", on_simulated_gpu(decode_step, lora), False, details)
    return results


def against_trl() -> None:
    """Call this last. Liger patches transformers' classes for the rest of the simulated GPU's process."""
    if not (_has("trl") and _has("liger_kernel")):
        print('\nTRL is left out. To count it, run: pip install -e ".[bench]"')
        return
    jobs = {"sft": Job.of(None, steps=3), "lora": Job.of(LORA, steps=3)}
    heading("A step of 16 × 512 tokens, with its update")

    def count(name: str, side: Side) -> dict[str, float]:
        return show(name, on_simulated_gpu(second_step, side))["estimated_ms"]

    ours = {name: count(f"{name}: ladle", partial(ladle, job)) for name, job in jobs.items()}
    for name, job in jobs.items():
        for peer, side in peers(job).items():
            theirs = count(f"{name}: {peer}", side)
            ratios = (f"{theirs[card] / ms:.2f}× as fast on an {card}" for card, ms in ours[name].items())
            print("    By the estimate, Ladle is", " and ".join(ratios))


def against_measurements() -> None:
    parts = json.loads(_MEASURED.read_text())["parts"]
    results = (result for name in ("kernels", "gpt2") for result in parts[name]["results"])
    measured = {(each["name"], side): row["median_s"] for each in results for side, row in each["sides"].items()}
    # The kernels were timed with their launches already queued.
    estimates = {key: H200.estimate(trace, False) for key, trace in on_simulated_gpu(kernel_traces).items()}
    estimates[parts["gpt2"]["results"][0]["name"], "ladle"] = H200.estimate(on_simulated_gpu(gpt2_step))
    print(f"\n{'The estimate against an H200, in ms':60} estimated  measured   error")
    for key in (key for key in estimates if key in measured):
        ours, theirs = 1e3 * estimates[key], 1e3 * measured[key]
        print(f"{': '.join(key):60}{ours:10.3f}{theirs:10.3f}{ours / theirs - 1:+8.0%}")
    print("The H200's rates were taken from Ladle's kernels, so their errors are small by construction.")
    print("Liger's kernels are estimated faster than they ran, which favours TRL in the ratios below.")
    print("GPT-2 was measured with torch.compile, and is simulated without it.")


def assumptions() -> None:
    print("\nThe times are estimates. They assume that:")
    print("- an operator is one kernel, and moves each of its tensors once (but see tests/simulated_gpu/costs.py)")
    print(f"- a kernel takes {1e6 * _GAP_S:g} µs plus the longer of the time for its FLOPs and the time for its bytes")
    for card in (*CARDS, H200):
        shares = f"{card.matmul_share:.0%} in matmuls and {card.attention_share:.0%} in attention"
        memory = f"{_OF_BANDWIDTH:.0%} of {card.bandwidth / 1e12:g} TB/s"
        print(f"- an {card.name} reaches {memory}, and of {card.flops / 1e12:g} TFLOP/s, {shares}")
    print(
        f"- the host takes {1e6 * _HOST_S:g} µs for a launch, {1e6 * _TRITON_HOST_S:g} in Triton, none in a CUDA graph"
    )
    print("- the work fits in the card's memory, which training every weight would not do on an RTX 4090.")
    print("The shares of bandwidth and of matmul rate are from the same H200 run. The other figures are guesses.")


def against_profiler(bench: Bench) -> None:
    """On a real GPU: the kernels that the profiler sees in a step, and the step's time, beside the simulated ones."""
    errors = []
    for name, lora in ADAPTERS.items():
        job = Job.of(lora, steps=3, toy=bench.toy)
        seen = bench.profile(f"A step of {name}", partial(ladle, job))
        trace = on_simulated_gpu(second_step, partial(ladle, replace(job, device=torch.device("cuda"))))
        errors.append(len(trace.launches) / seen["launches"] - 1)
        counts = {"simulated_kernels": len(trace.launches), "error": errors[-1], "target": "within 10%"}
        times = {card.name: round(1e3 * card.estimate(trace), 1) for card in (*CARDS, H200)}
        bench.save({"name": f"The same step of {name}, simulated", **counts, "estimated_ms": times})
    sys.exit(max(map(abs, errors)) > 0.1 and not bench.toy)  # At toy size, the profiler sees a CPU's operators.


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


GPU_PARTS = {"simulated_counts": against_profiler}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.simulated_gpu", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out TRL and the check against the H200")
    parser.add_argument("--details", action="store_true", help="list the launches by the function that makes them")
    flags = parser.parse_args()
    try:
        last_line = budgets(flags.details)
    except Unavailable as reason:
        sys.exit(str(reason))
    if not flags.quick:
        against_measurements()
        against_trl()
    assumptions()
    print(json.dumps(last_line))

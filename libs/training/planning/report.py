"""The plan as text. Its last line repeats the main figures as JSON."""

import json
from typing import Any

import numpy as np

from libs.data import Batches
from libs.parallel import Stage
from libs.training.flags.settings import TrainSettings
from libs.training.planning import memory, speed
from libs.training.planning.advice import Suggestion, suggestions
from libs.training.planning.job import Job, Planner
from libs.training.planning.machines import GIB, GPUS

_GRID_LINES = 8
_UNITS = ((86_400, "days"), (3600, "hours"), (60, "minutes"), (1, "s"))
# After running out of memory, a suggestion must save at least this share, whatever the planner thought would fit.
_LEAST_SAVING = 0.15


def describe_plan(planner: Planner, settings: TrainSettings, batches: Batches | None) -> str:
    job = planner.job(settings)
    weights, fits = job.shapes.weights, memory.fits(job)
    by_rank = [memory.device_memory(job, rank) for rank in range(job.pp)]
    host = memory.host_memory(job)
    advice = suggestions(planner, settings, (job.device.memory_gib or 0) * GIB) if fits is False else []

    tokens = computed = job.batch_size * job.work.sequences_per_example * settings.seq_len
    length, passes, steps = float(settings.seq_len), job.micro_batches, settings.train_steps
    if batches is None:
        data = f"at most {tokens:,} in a step. No data was read, so every example is taken to fill --seq_len"
    else:
        batch, steps = batches[1], settings.total_steps(batches)
        tokens, computed = batch.input_tokens, batch.computed_tokens or batch.input_tokens
        length = min(length, tokens / max(1, batch.examples * job.work.sequences_per_example))
        passes = min(passes, -(-computed // (job.replicas * job.tokens)))
        data = (
            f"{tokens:,} in the first step ({batch.tokens:,} trained), about {tokens * steps:,} in {steps:,} steps, "
            f"{steps / len(batches):,.2f} epochs"
        )
    sent, seconds = speed.bytes_sent(job, passes), speed.step_seconds(job, computed, length, passes)

    lines = [
        f"parameters: {round(weights.total):,} ({round(weights.trained):,} trained)",
        f"device: {_device(job, settings)}",
        f"layout: {_layout(job)}",
        f"tokens: {data}",
        f"micro-batches: {passes:,} a step on each rank, of up to {job.tokens:,} tokens",
        *_images(job),
        *_rank_grid(job),
        "",
        f"{'GPU memory' if job.device.is_gpu else 'memory'} per rank:",
        _row("pp" * (job.pp > 1), [*by_rank[0], "total"], "layers" * (job.pp > 1)),
    ]
    for rank, (parts, share) in enumerate(zip(by_rank, job.shares, strict=True)):
        sizes = list(map(size, [*parts.values(), sum(parts.values())]))
        lines.append(_row(rank, sizes, ", ".join(map(_stage, share.stages))) if job.pp > 1 else _row("", sizes, ""))
    lines += [_host_memory(job, host), "", _verdict(job, fits, bool(advice))]
    lines += [*(_suggestion(each, each.flags) for each in advice), ""]
    if any(sent.values()):
        counts = ", ".join(f"{axis} {size(count)}" for axis, count in sent.items() if count)
        lines.append(f"bytes sent per step by the busiest rank: {counts}")
    if job.pp > 1:
        lines.append(f"pipeline bubble: {speed.bubble(job):.1%} of a step")
    lines += [_time(seconds, steps), "", "assumptions:", *(f"  - {line}" for line in _assumptions(job, bool(seconds)))]
    result = {
        "world_size": job.ranks,
        "device": job.device.name,
        "dtype": job.dtype,
        "parameters": round(weights.total),
        "trained_parameters": round(weights.trained),
        "tokens_per_step": job.batch_size * settings.seq_len if batches is None else tokens,
        "micro_batch_size": settings.micro_batch_size,
        "memory_bytes": [round(sum(parts.values())) for parts in by_rank],
        "host_memory_bytes": round(sum(host.values())),
        "fits": fits,
        "suggestions": [each.flags for each in advice],
        "bytes_sent": {axis: round(count) for axis, count in sent.items()},
        "pipeline_bubble": speed.bubble(job),
        "step_seconds": seconds and [max(seconds), sum(seconds)],
    }
    return "\n".join([*lines, json.dumps(result)])


def advice_after_running_out(planner: Planner, settings: TrainSettings) -> str:
    """What to add to the out-of-memory message. It is empty if no flag would help."""
    job = planner.job(settings)
    overhead = memory.RESERVED * (1 if job.device.is_gpu else job.ranks_per_node)
    less = overhead + (memory.needed(job) - overhead) * (1 - _LEAST_SAVING)
    advice = suggestions(planner, settings, min(less, (job.device.memory_gib or 0) * GIB))
    lines = [_suggestion(each, each.flags.replace("--plan_ranks", "--nproc")) for each in advice]
    start = (
        f"With --micro_batch_size {settings.micro_batch_size}, this job is estimated to need "
        f"{size(memory.needed(job))}. Each of these lines would need less:"
    )
    return "\n".join([start, *lines]) if lines else ""


def size(count: float) -> str:
    return f"{count / GIB:,.2f} GiB" if count >= GIB else f"{count / 2**20:,.1f} MiB"


def _images(job: Job) -> list[str]:
    if not (tower := job.shapes.tower).weights:
        return []
    when = "trains with the model" if tower.trains else "is frozen, and runs once for each image"
    cost = f"{2 * tower.weights * tower.patches / 1e12:,.2f} TFLOP" + ", not in the time below" * (not tower.trains)
    return [
        f"images: up to {tower.tokens:,} tokens each. The tower has {round(tower.weights):,} parameters and {when}. "
        f"Encoding one takes about {cost}"
    ]


def _device(job: Job, settings: TrainSettings) -> str:
    device, dtype = job.device, job.dtype
    if not device.is_gpu:
        return f"this machine's {device.name}, in {dtype}. To plan for a GPU, add --plan_gpu NAME"
    if device.memory_gib is None:
        return f"{device.name}, in {dtype}. To name one, add --plan_gpu NAME"
    return f"{device.name} with {device.memory_gib:.1f} GiB{'' if settings.plan_gpu else ' free'}, in {dtype}"


def _layout(job: Job) -> str:
    sharding = f"ZeRO-{job.sharding[-1]}" if job.sharding.startswith("zero") else f"FSDP2 {job.sharding}"
    notes = [sharding] * (job.sharding != "replicate") + ["offload"] * (job.offloads_optimizer or job.offloads_weights)
    notes += [f"ep {job.ep}"] * (job.ep > 1)
    axes = [f"dp {job.dp}" + f" ({', '.join(notes)})" * bool(notes)]
    axes += [f"pp {job.pp} ({job.work.pp_engine})"] * (job.pp > 1)
    axes += [f"{name} {count}" for name, count in (("cp", job.cp), ("tp", job.tp)) if count > 1]
    return f"{' × '.join(axes)} = {job.ranks} rank(s)"


def _host_memory(job: Job, parts: memory.Parts) -> str:
    total, listed = sum(parts.values()), ", ".join(f"{name} {size(count)}" for name, count in parts.items())
    if not job.device.is_gpu:
        return f"besides that: {listed}"
    node = f", so {size(total * job.ranks_per_node)} on a node of {job.ranks_per_node}" * (job.ranks_per_node > 1)
    return f"host memory per rank: {size(total)} ({listed}){node}"


def _verdict(job: Job, fits: bool | None, has_advice: bool) -> str:
    needed = memory.needed(job)
    needs = f"With overheads it needs {size(needed)}"
    if job.device.memory_gib is None:
        large = sorted((gpu for gpu in GPUS if (gpu.memory_gib or 0) * GIB >= needed), key=lambda g: g.memory_gib or 0)
        return f"fits: {'on ' + large[0].name + ' or larger' if large else 'on no known GPU'}. {needs}."
    needs += f" of {size(job.device.memory_gib * GIB)}."
    if fits:
        return f"fits: yes. {needs}"
    return f"fits: NO. {needs} " + ("Each of these lines makes it fit:" if has_advice else "No flag would change that.")


def _suggestion(suggestion: Suggestion, flags: str) -> str:
    cost = suggestion.cost or "the same result"
    if suggestion.job.offloads_optimizer or suggestion.job.offloads_activations:
        host = sum(memory.host_memory(suggestion.job).values()) * suggestion.job.ranks_per_node
        cost += f", with {size(host)} of host memory a node"
    return f"  {flags}  # {size(memory.needed(suggestion.job))}; {cost}"


def _time(seconds: tuple[float, float] | None, steps: int | None) -> str:
    if seconds is None:
        return "time: not estimated. For that, give --plan_gpu the name of a card, such as H100"

    def span(count: int) -> str:
        unit, name = next(unit for unit in _UNITS if count * max(seconds) >= 2 * unit[0] or unit[0] == 1)
        return " to ".join(dict.fromkeys(f"{count * each(seconds) / unit:.3g}" for each in (max, sum))) + f" {name}"

    return f"time: about {span(1)} a step" + (f", and {span(steps)} for {steps:,} steps" if steps else "")


def _assumptions(job: Job, timed: bool) -> list[str]:
    overheads = "CUDA and NCCL" if job.device.is_gpu else "each process"
    lines = [
        "Memory is the tensors at a rank's peak, with full micro-batches in which every token is trained.",
        f"Overheads are {size(memory.RESERVED)} for {overheads}, and {memory.SLACK:.0%} for the allocator.",
    ]
    if job.work.compile:
        lines.append("What --compile saves is not counted.")
    if any(block.top_k for block in job.shapes.blocks):
        lines.append("The routers spread the tokens evenly over the experts.")
    if timed:
        lines.append(
            f"A GPU reaches {speed.EFFICIENCY:.0%} of its data sheet's rate. Evaluation and saving take no time."
        )
    if timed and job.ranks > 1:
        network = f", and {speed.NETWORK_GB_S} GB/s to other nodes" * (job.ranks > job.ranks_per_node)
        lines.append(f"A node has {job.ranks_per_node} GPUs. Each sends {job.device.link_gb_s:g} GB/s in it{network}.")
    if timed and (job.offloads_optimizer or job.offloads_weights or job.offloads_activations):
        lines.append(f"A GPU and its host exchange {speed.HOST_GB_S} GB/s.")
    if timed and (job.ranks > 1 or job.offloads_optimizer or job.offloads_activations):
        lines.append("The shorter time hides all communication behind computation, and the longer hides none.")
    return lines


def _rank_grid(job: Job) -> list[str]:
    """One line for each tensor-parallel group. A large grid shows only the first few groups and the last."""
    if job.dp == job.ranks:
        return []
    groups, lines = job.ranks // job.tp, []
    for index in (*range(min(groups, _GRID_LINES) - 1), groups - 1):
        dp, pp, cp = np.unravel_index(index, (job.dp, job.pp, job.cp))
        lines.append(f"{dp:6}{pp:6}{cp:6}  " + " ".join(str(index * job.tp + tp) for tp in range(job.tp)))
    if groups > _GRID_LINES:
        lines.insert(-1, f"{'...':>6}")
    return ["", "rank grid:", "    dp    pp    cp  ranks, by tp", *lines]


def _stage(stage: Stage) -> str:
    layers = [f"{stage.layers[0]}-{stage.layers[-1]}"] if len(stage.layers) > 1 else list(map(str, stage.layers))
    return " + ".join(["embedding"] * stage.first + layers + ["head"] * stage.last)


def _row(first: Any, cells: list[str], last: str) -> str:
    start = f"{first:>6}" if first != "" else ""
    return (start + "".join(f"{cell:>13}" for cell in cells) + f"  {last}").rstrip()

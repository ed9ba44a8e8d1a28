"""Searching the recipe's flags for settings that fit. Every answer has been planned, and found to fit."""

import shlex
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

from libs.errors import UserError
from libs.training.flags.settings import TrainSettings
from libs.training.planning.job import Job, Planner
from libs.training.planning.memory import fits, needed

Changes = dict[str, Any]

# A CPU gets no faster beyond about this many tokens in a pass.
_CPU_TOKENS = 4096
# With this many micro-batches for each of its ranks, a pipeline is idle for under a fifth of the step.
_MICRO_BATCHES_PER_STAGE = 4
_MOST_SUGGESTIONS = 4


@dataclass(frozen=True)
class Lever:
    """A flag that can save memory. A recipe that does not have the flag is not offered it."""

    flag: str
    values: Callable[[Job], list[Any]]
    """The values to try, the mildest first."""
    cost: str = ""
    """What the user gives up. It is empty if the result and the hardware stay the same."""


def _halved(number: int, least: int = 1) -> list[int]:
    return [number >> shift for shift in range(1, number.bit_length()) if number >> shift >= least]


def _doubled(number: int, most: int) -> list[int]:
    return [number << shift for shift in range(1, most.bit_length()) if number << shift <= most]


def _fsdp(job: Job, offload: bool) -> list[Any]:
    if isinstance(job.work.fsdp, bool):
        return [] if offload else [True]
    if job.sharding.startswith("zero") or (offload and not job.device.is_gpu):
        return []
    return ["full_shard offload" if offload or job.offloads_weights else "full_shard"]


def _zero(job: Job, *names: str) -> list[str]:
    shipped = [name for name in names if (job.work.folder / "configs" / f"{name}.json").exists()]
    return shipped if job.sharding.startswith("zero") else []


# In the order in which they are tried.
LEVERS = (
    Lever("micro_batch_size", lambda job: _halved(job.work.micro_batch_size)),
    Lever("fsdp", lambda job: _fsdp(job, offload=False)),
    Lever("shard_teacher", lambda job: [True] * (job.replicas > 1 or job.device.is_gpu)),
    Lever("ddp_sharding_level", lambda job: [2, 3]),
    Lever("deepspeed_config", lambda job: [] if job.offloads_optimizer else _zero(job, "zero2", "zero3")),
    Lever("ep_size", lambda job: _doubled(job.ep, job.dp) * any(block.top_k for block in job.shapes.blocks)),
    Lever("activation_checkpointing", lambda job: [True]),
    Lever("activation_offload", lambda job: [True]),
    Lever("adafactor_low_memory", lambda job: [True] * (job.work.optimizer == "adafactor")),
    Lever("tp_size", lambda job: _doubled(job.tp, job.ranks_per_node)),
    Lever("pp_size", lambda job: _doubled(job.pp, job.ranks)),
    Lever("cp_size", lambda job: _doubled(job.cp, job.ranks)),
    Lever("dtype", lambda job: ["bfloat16"] * (job.device.is_gpu and job.device.bf16), "computes in 16 bits"),
    Lever("plan_ranks", lambda job: _doubled(job.ranks, 4096) * job.device.is_gpu, "more GPUs"),
    Lever("fsdp", lambda job: _fsdp(job, offload=True), "slower"),
    Lever("deepspeed_config", lambda job: _zero(job, "zero2_offload", "zero3_offload") * job.device.is_gpu, "slower"),
    Lever("lora_rank", lambda job: [16] * (not job.shapes.weights.frozen), "trains adapters, not the weights"),
    Lever("quantize", lambda job: ["nf4"] * (not job.shapes.weights.packed), "rounds the frozen weights to 4 bits"),
    Lever("teacher_quantize", lambda job: ["nf4"], "rounds the teacher's weights to 4 bits"),
    Lever("optimizer", lambda job: ["adamw_8bit", "adafactor"], "another optimizer"),
    Lever("seq_len", lambda job: _halved(job.work.seq_len, 512), "shorter sequences"),
)


@dataclass(frozen=True)
class Suggestion:
    changes: Changes
    job: Job
    cost: str

    @property
    def flags(self) -> str:
        pairs = self.changes.items()
        return " ".join(f"--{k}" if value is True else f"--{k} {shlex.quote(str(value))}" for k, value in pairs)


def suggestions(planner: Planner, settings: TrainSettings, budget: float) -> list[Suggestion]:
    """A few ways to make the job need at most `budget` bytes. They change the result only if they must."""
    search = _Search(planner, settings, budget)
    levers = [lever for lever in LEVERS if lever.flag in type(settings).model_fields]
    free, costly = [lever for lever in levers if not lever.cost], [lever for lever in levers if lever.cost]
    if first := search.starting_with((), free):
        without_one = ([lever for lever in free if lever.flag != flag] for flag in first.changes)
        found = [first, *(search.starting_with((), others) for others in without_one)]
    else:
        found = [search.starting_with((lever,), free) for lever in costly]
        for count in (2, 3):
            if sum(map(bool, found)) < 2:
                unhelpful = [lever for lever, alone in zip(costly, found, strict=False) if not alone]
                found += [search.starting_with(some, free) for some in combinations(unhelpful, count)]
    return list({each.flags: each for each in found if each}.values())[:_MOST_SUGGESTIONS]


def largest_micro_batch(planner: Planner, settings: TrainSettings) -> int:
    """The largest --micro_batch_size that fits and is of use, or 1 if none fits."""
    job = planner.job(settings)
    most = job.rows_per_rank // (_MICRO_BATCHES_PER_STAGE * job.pp if job.pp > 1 else 1)
    if not job.device.is_gpu:
        most = min(most, _CPU_TOKENS * job.cp // settings.seq_len)

    def too_large(rows: int) -> bool:
        try:
            return not fits(planner.job(settings.model_copy(update={"micro_batch_size": rows})))
        except UserError:  # A DeepSpeed file fixes the size.
            return True

    # A step of one micro-batch accumulates nothing, so it can fit where a step of two does not.
    return most if most and not too_large(most) else max(1, bisect_left(range(1, most), True, key=too_large))


class _Search:
    def __init__(self, planner: Planner, settings: TrainSettings, budget: float) -> None:
        self._planner, self._budget, self._job = planner, budget, planner.job(settings)
        self._given = settings
        # The ranks and the batch stay as they are while other flags change.
        fixed = {"global_batch_size": self._job.batch_size, "gradient_accumulation_steps": None}
        fixed |= {"plan_ranks": self._job.ranks} | ({"dp_size": None} if self._job.work.dp_size else {})
        self._settings = settings.model_copy(update=fixed)

    def starting_with(self, costly: tuple[Lever, ...], free: list[Lever]) -> Suggestion | None:
        """The mildest values of `costly` with which some of the `free` levers make the job fit."""
        for values in product(*(lever.values(self._job) for lever in costly)):
            chosen = {lever.flag: value for lever, value in zip(costly, values, strict=True)}
            if any(vars(self._settings)[flag] == value for flag, value in chosen.items()):
                continue
            if (changes := self._fit(chosen, [lever for lever in free if lever.flag not in chosen])) is not None:
                job = self._plan(changes)
                assert job is not None
                return Suggestion(changes | self._implied(changes, job), job, "; ".join(each.cost for each in costly))
        return None

    def _fit(self, changes: Changes, levers: list[Lever]) -> Changes | None:
        tried: dict[str, list[Changes]] = {}
        for lever in levers:  # Pull each lever as far as it helps, until the job fits.
            job = self._plan(changes)
            if job and needed(job) > self._budget:
                tried[lever.flag] = [{}, *({lever.flag: value} for value in lever.values(job))]
                options = (changes | option for option in tried[lever.flag])
                changes = min(options, key=lambda option: max(self._needs(option), self._budget))
        if self._needs(changes) > self._budget:
            return None
        # Then put each flag back to its mildest value with which the job still fits.
        for flag, values in tried.items():
            options = ({name: v for name, v in changes.items() if name != flag} | option for option in values)
            changes = next(option for option in options if self._needs(option) <= self._budget)
        return changes

    def _implied(self, changes: Changes, job: Job) -> Changes:
        """The flags that must go with `changes`, so that the batch and the number of ranks are what was planned."""
        implied: Changes = {}
        if self._given.model_copy(update=changes).batch_size_on(job.dp) != job.batch_size:
            implied["global_batch_size"] = job.batch_size
        if job.dp != self._job.dp and self._job.work.dp_size:
            implied["dp_size"] = job.dp
        elif self._given.dry_run and not self._given.plan_ranks and changes.keys() & {"tp_size", "pp_size", "cp_size"}:
            implied["plan_ranks"] = job.ranks
        return implied

    def _plan(self, changes: Changes) -> Job | None:
        try:
            return self._planner.job(self._settings.model_copy(update=changes))
        except UserError:
            return None

    def _needs(self, changes: Changes) -> float:
        job = self._plan(changes)
        return needed(job) if job else float("inf")

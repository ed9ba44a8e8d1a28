"""What a rank is doing, as seen from another of its threads, and the report that names the ranks that have stalled."""

import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import torch.distributed as dist

from libs.parallel import Mesh

# A rank is recognised by the functions on its stack, so a recipe does not have to announce what it is doing.
_PASSES = {"Engine.predict", "Engine.evaluate_terms", "group_log_probs", "mean_loss"}
_SLOW_FUNCTIONS = {"Mesh.main_first", "Saver.wait"}
_COMPILERS = (
    *("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py", "torch/utils/cpp_extension.py"),
    *("triton/compiler/compiler.py", "triton/runtime/autotuner.py"),
)
_COLLECTIVES = ("torch/distributed/distributed_c10d.py", "torch/distributed/pipelining/schedules.py")


class Activity(NamedTuple):
    """One look at a rank. If two looks are equal, the rank has probably not moved between them."""

    step: int | None
    """None outside the training loop."""
    stack: list[tuple[str, int, str]]
    """The training thread's files, lines and functions, innermost last."""
    collectives: dict[str, int]
    """For each process group, by name, how many collectives this rank has started."""
    excused: bool
    """Whether it is doing something that may take any time, such as downloading, compiling or exporting."""

    @property
    def in_collective(self) -> bool:
        return self.stack[-1][0].endswith(_COLLECTIVES)


def process_groups() -> dict[Any, str]:
    """This rank's process groups, and their names. torch has no public list of them."""
    return dict(dist.distributed_c10d._world.pg_names)


def observe(thread: threading.Thread, step: int | None, mesh: Mesh) -> Activity:
    stacks = {
        ident: [(frame.f_code.co_filename, line, frame.f_code.co_qualname) for frame, line in traceback.walk_stack(top)]
        for ident, top in sys._current_frames().items()
        if ident != threading.get_ident()  # Holding this very frame would make a cycle that keeps all of them alive.
    }
    stack = stacks[thread.ident or 0][::-1]
    functions = {function for _, _, function in stack}
    # Sends and receives count too, so the numbers of a pipeline's ranks differ even when none is behind.
    groups = {group: name for group, name in process_groups().items() if group not in (mesh.pp.group, mesh.host_group)}
    activity = Activity(step, stack, {name: _started(group) for group, name in groups.items()}, excused=False)
    is_watched = step is not None or functions & _PASSES or activity.in_collective
    # On a GPU, the backward pass is compiled in a thread of its own.
    compiles = any(file.endswith(_COMPILERS) for of_thread in stacks.values() for file, _, _ in of_thread)
    return activity._replace(excused=bool(compiles or functions & _SLOW_FUNCTIONS or not is_watched))


def name_stalled(activities: Mapping[int, Activity], world_size: int) -> str:
    """Which ranks the others are waiting for. `activities` has those of the ranks that still answer."""
    if silent := set(range(world_size)) - activities.keys():
        return f"{_ranks(silent)} stopped responding"
    # A rank that has started a collective that another has not is waiting, even if its stack does not show that.
    fewest: dict[str, int] = {}
    for activity in activities.values():
        for group, count in activity.collectives.items():
            fewest[group] = min(count, fewest.get(group, count))
    stalled = [
        rank
        for rank, activity in activities.items()
        if not activity.in_collective and all(count == fewest[group] for group, count in activity.collectives.items())
    ]
    if 0 < len(stalled) < world_size:
        return f"{_ranks(stalled)} kept the other ranks waiting"
    return "the ranks stood still, and it is not known which of them is the cause"


def format_stacks(activities: Mapping[int, Activity]) -> str:
    """Each rank's stack. Ranks that are in the same place share one, so that a large job's report stays short."""
    places = defaultdict(list)
    for rank, activity in sorted(activities.items()):
        places[tuple(activity.stack)].append(rank)
    return "".join(
        f"Stack of {_ranks(ranks)} (most recent call last):\n"
        + "".join(traceback.format_list([(*frame, None) for frame in stack]))
        for stack, ranks in places.items()
    )


def _started(group: Any) -> int:
    try:
        return group._get_sequence_number_for_group()
    except RuntimeError:  # Only gloo and NCCL count.
        return 0


def _ranks(ranks: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 0-2, 4"."""
    numbers = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(numbers) > 1)} {listed}"

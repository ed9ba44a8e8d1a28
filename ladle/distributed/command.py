"""The command's flags, its folder and its table."""

import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch

from ladle.distributed.comparison import TOLERANCES, Comparison
from ladle.distributed.layouts import LAYOUTS, RESUME_AFTER, STEPS, Layout
from ladle.distributed.ranks import Ranks
from libs.errors import UserError, printable
from libs.parallel import launched_world_size

_NETWORK_HINT = (
    "No layout was tried. Set NCCL_DEBUG=INFO for more detail. Between nodes, NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME must often name the network interface."
)


def examine_ranks(device: str, nproc: int | None, layouts: str | None, output_dir: Path | None) -> bool:
    """Print a row for each layout as it ends, and return whether all that ran agree with one process."""
    chosen = _named_layouts(layouts)
    device, size = _device_and_size(device, nproc)
    if all(layout.obstacle(size) for layout in chosen):
        raise UserError(f"--layouts {chosen[0].name} {chosen[0].obstacle(size)}.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # Unwinds, and so stops the ranks.
    ranks = Ranks(device, size)
    folder = _new_folder(ranks, output_dir)

    def say(text: str = "") -> None:
        if ranks.is_main:
            print(printable(text), flush=True)

    say(f"{size} ranks on {device}, on {max(1, size // ranks.per_node)} node(s), with torch {torch.__version__}.")
    comparison = Comparison(ranks, folder)
    problem, note = comparison.connect()
    if problem:
        say(f"FAILED: in the first all-reduce, {problem}\n{_NETWORK_HINT}")
        ranks.barrier()  # torchrun kills rank 0 as soon as another rank fails, so let it print first.
        return False
    say(f"{note}\n\nEach layout trains for {RESUME_AFTER} steps, saves, resumes, and exports after step {STEPS}.")
    say("The figures are its relative differences from one process, in float32.\n")
    say(f"{'layout':<17}{'recipe':<19}{''.join(f'{name:>11}' for name in TOLERANCES)}{'time':>8}  result")
    counts = {"passed": 0, "failed": 0, "skipped": 0}
    for layout in chosen:
        start = f"{layout.name:<17}{layout.run.recipe:<19}"
        if obstacle := ranks.first_problem(layout.obstacle(size) or ""):
            counts["skipped"] += 1
            say(f"{start:<77}  skipped: {obstacle}")
            continue
        started = time.monotonic()
        problem, differences = comparison.check(layout)
        counts["failed" if problem else "passed"] += 1
        figures = "".join(f"{difference:11.0e}" for difference in differences.values())
        result = f"FAILED: {problem}" if problem else "ok"
        say(f"{start}{figures:<33}{time.monotonic() - started:6.0f} s  {result}")
    say(f"\n{', '.join(f'{count} {what}' for what, count in counts.items())}.")
    if counts["failed"] or output_dir:
        say(f"The runs and their logs are in {folder}")
    elif ranks.is_main:
        shutil.rmtree(folder, ignore_errors=True)
    ranks.barrier()
    return not counts["failed"]


def _named_layouts(names: str | None) -> list[Layout]:
    known = {layout.name: layout for layout in LAYOUTS}
    chosen = known if names is None else dict.fromkeys(name.strip() for name in names.split(","))
    if unknown := [name for name in chosen if name not in known]:
        raise UserError(f'--layouts: there is no layout "{unknown[0]}". The choices are: {", ".join(known)}.')
    return [known[name] for name in chosen]


def _device_and_size(device: str, nproc: int | None) -> tuple[str, int]:
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(f'--device "{device}" cannot run several ranks. Use auto, cpu or cuda.')
    gpus = torch.cuda.device_count()
    device = ("cuda" if gpus else "cpu") if device == "auto" else device
    if launched_world_size() > 1:
        if nproc is not None:
            raise UserError(f"--nproc would have no effect: the launcher has started {launched_world_size()} ranks.")
        size, needed = launched_world_size(), int(os.environ.get("LOCAL_RANK", 0)) + 1
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise UserError("These Slurm tasks do not know each other. Have srun start torchrun, once on each node.")
    elif nproc is not None and nproc < 2:
        raise UserError(f"--nproc {nproc} leaves nothing to compare with one process. Give 2 or more.")
    else:
        size = needed = nproc or (max(gpus, 2) if device == "cuda" else 2)
    if device == "cuda" and needed > gpus:
        raise UserError(
            f"--distributed needs a GPU for each of {needed} ranks, and torch sees {gpus} on this machine. "
            "Use --device cpu to run the ranks on the CPU."
        )
    return device, size


def _new_folder(ranks: Ranks, parent: Path | None) -> Path:
    """It is in the working directory by default, because the nodes of a cluster rarely share /tmp."""
    parent = (parent or Path()).absolute()
    folder = problem = ""
    if ranks.is_main:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            folder = tempfile.mkdtemp(prefix="ladle-doctor-", dir=parent)
        except OSError as error:
            problem = f"Cannot make a folder in {parent}: {error.strerror}. Give another --output_dir."
    if problem := ranks.first_problem(problem):
        raise UserError(problem)
    return Path(ranks.share(folder))

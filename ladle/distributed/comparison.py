"""Trains with one layout, stopping and resuming half-way, and measures how far the result is from one process's."""

import json
import math
import os
import runpy
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from ladle.distributed.layouts import RESUME_AFTER, STEPS, Layout, Run, write_data
from ladle.distributed.ranks import Ranks
from ladle.recipes import RECIPES
from libs.errors import UserError
from libs.parallel import Mesh
from libs.training.run.metrics import read_metrics

TOLERANCES = {"loss": 1e-4, "grad_norm": 1e-3, "weights": 1e-4}
"""The largest relative differences that pass."""


class Comparison:
    """Its runs, their data and their logs go into `folder`, which every rank must see."""

    def __init__(self, ranks: Ranks, folder: Path) -> None:
        self._ranks, self._folder, self._logs = ranks, folder, folder / "logs"
        self._references: dict[Run, str] = {}
        """What went wrong with each run that one process has done, or ""."""
        if ranks.is_main:
            write_data(folder, ranks.size)
        ranks.barrier()
        if ranks.first_problem("" if (folder / "chats.jsonl").is_file() else "missing"):
            raise UserError(f"Not every node sees {folder}. Give an --output_dir on a shared file system.")

    def connect(self) -> tuple[str, str]:
        """Tries an all-reduce. Returns what went wrong, or else "" and a description of what ran."""
        note = self._folder / "all-reduce.txt"
        problem = self._ranks.run(partial(_all_reduce, self._ranks.device, note), self._logs / "all-reduce")
        return problem, self._ranks.share(note.read_text() if self._ranks.is_main and not problem else "")

    def check(self, layout: Layout) -> tuple[str, dict[str, float]]:
        """Returns what went wrong, or "" if the layout agrees with one process, and its `differences` if it ran."""
        if problem := self._reference(layout.run):
            return f"on one process, {problem}", {}
        for stage, flags in {"training": f"--stop_after_steps {RESUME_AFTER}", "resuming": ""}.items():
            train = self._training(layout.run, layout.name, f"{layout.flags} {flags}")
            if problem := self._ranks.run(train, self._logs / f"{layout.name}-{stage}", two_nodes=layout.two_nodes):
                return f"while {stage}, {problem}", {}
        folders = self._folder / layout.name, self._folder / layout.run.name
        found = json.loads(self._ranks.share(json.dumps(differences(*folders)) if self._ranks.is_main else ""))
        wrong = [name for name, difference in found.items() if not difference <= TOLERANCES[name]]
        return (f"differs from one process in {', '.join(wrong)}" if wrong else ""), found

    def _reference(self, run: Run) -> str:
        if run not in self._references:
            of_base, train = run.base and self._reference(run.base), self._training(run, run.name)
            self._references[run] = of_base or self._ranks.run(train, self._logs / run.name, alone=True)
        return self._references[run]

    def _training(self, run: Run, name: str, flags: str = "") -> partial[None]:
        arguments = [*run.arguments(self._folder, self._ranks.size), *flags.split()]
        arguments += ["--device", self._ranks.device, "--output_dir", str(self._folder / name)]
        # If ranks stall, the run's own report names the one at fault. So let it come before our limit.
        arguments += ["--timeout_minutes", f"{0.6 * self._ranks.limit_s / 60:g}"]
        return partial(_train, RECIPES / run.recipe / "train.py", arguments, self._folder / "cache")


def differences(ours: Path, reference: Path) -> dict[str, float]:
    """How far two runs are apart, relative to `reference`: at the worst step, and over all the exported weights."""

    def values(folder: Path, *keys: str) -> torch.Tensor:
        rows = read_metrics(folder / "metrics.jsonl")
        return torch.tensor([row[key] or math.nan for row in rows for key in keys if key in row], dtype=torch.float64)

    def weights(folder: Path) -> torch.Tensor:
        named = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
        return torch.cat([torch.zeros(0), *(named[name].flatten().double() for name in sorted(named))])

    found = {}
    for name, keys in {"loss": ("loss", "eval_loss"), "grad_norm": ("grad_norm",)}.items():
        a, b = values(ours, *keys), values(reference, *keys)
        found[name] = float((a / b - 1).abs().max()) if len(a) == len(b) >= STEPS else math.inf
    a, b = weights(ours), weights(reference)
    return found | {"weights": float((a - b).norm() / b.norm()) if len(a) == len(b) else math.inf}


def _train(script: Path, arguments: list[str], cache: Path) -> None:
    os.environ["LADLE_CACHE"] = str(cache)
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.parent))
    print(*sys.argv, flush=True)
    runpy.run_path(str(script), run_name="__main__")


def _all_reduce(device: str, note: Path) -> None:
    mesh = Mesh.from_env(device)
    mesh.device_mesh("dp_cp")  # One process has no group until something asks for one.
    mesh.barrier()
    seconds, mebibytes = [], 64 if device == "cuda" else 4
    for _ in range(3):
        values = torch.ones(mebibytes * 2**18, device=mesh.device)
        started = time.perf_counter()
        dist.all_reduce(values)
        is_right = bool((values == mesh.world_size).all())
        seconds.append(time.perf_counter() - started)
        if not is_right:
            raise RuntimeError("The all-reduce gave a wrong sum.")
    if mesh.is_main:
        backend = "NCCL" if "nccl" in dist.get_backend() else "gloo"
        note.write_text(f"An all-reduce of {mebibytes} MiB over {backend} took {1e3 * min(seconds):.1f} ms.")
    mesh.barrier()
    dist.destroy_process_group()

"""The command behind `make bench` and `make gpu-check`.

It finds the benchmarks ("parts") and runs each in its own process. Each kind of machine has one result file, in which
a part replaces its earlier result.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import os
import pkgutil
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Bench

ROOT = Path(__file__).resolve().parent.parent
_FORMAT_VERSION = 2
_PACKAGES = ("torch", "triton", "transformers", "liger-kernel", "trl", "peft", "accelerate", "tiktoken")


def main(command: str, table: str, description: str, limit_s: float, first: Sequence[str] = ()) -> None:
    """Runs the parts that this folder's modules list in `table` (CPU_PARTS or GPU_PARTS), starting with `first`."""
    parts = _find_parts(table)
    parts = {name: parts[name] for name in (*first, *parts) if name in parts}
    parser = argparse.ArgumentParser(f"python -m benchmarks.{command}", description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--toy", action="store_true", help="tiny sizes on the CPU, to check the benchmarks")
    parser.add_argument("--output_dir", type=Path, default=ROOT / "benchmarks" / "results")
    parser.add_argument("--commit", help="for the stamp, where the copy has no .git")
    parser.add_argument("--limit_s", type=float, default=limit_s, help="seconds that each part may take")
    parser.add_argument("--append_to", type=Path, help=argparse.SUPPRESS)  # makes this one part's process
    flags = parser.parse_args()
    if unknown := [name for name in flags.parts if name not in parts]:
        parser.error(f"no part is called {unknown[0]}; choose from {', '.join(parts)}")
    device = torch.device("cuda" if table == "GPU_PARTS" and not flags.toy else "cpu")
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device. --toy runs the same code on the CPU, at tiny sizes.")
    if flags.append_to:
        parts[flags.parts[0]](Bench(device, flags.toy, flags.append_to))
        return

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwinds, and so stops the running part
    machine, stamp = _machine(device), _stamp(flags.commit)
    words = " ".join(["toy"] * flags.toy + [command, *machine.values()])
    path = flags.output_dir / f"{'-'.join(re.findall('[a-z0-9]+', words.lower()))}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    earlier = json.loads(path.read_text())["parts"] if path.exists() else {}
    ran = {}
    for name in flags.parts or parts:
        print(f"Running {name}", file=sys.stderr, flush=True)
        ran[name] = stamp | _run_part(command, name, flags.toy, flags.limit_s)
        report = {"format_version": _FORMAT_VERSION, **machine, "toy": flags.toy, "parts": earlier | ran}
        path.write_text(json.dumps(report, indent=1) + "\n")  # after every part: a later one may hang
    heading = f"{machine['hardware']}, torch {torch.__version__}, commit {stamp['commit']}"
    print(heading, _table(ran), f"Written to {path}", sep="\n")
    sys.exit(any(part["status"] != "passed" for part in ran.values()))


def _find_parts(table: str) -> dict[str, Callable[[Bench], Any]]:
    parts: dict[str, Callable[..., Any]] = {}
    for module in pkgutil.iter_modules([str(ROOT / "benchmarks")]):
        name = f"benchmarks.{module.name}"
        try:
            parts.update(getattr(importlib.import_module(name), table, {}))
        except Exception:
            # It becomes a part that fails with this error, and the other modules' parts still run.
            parts[module.name] = lambda _, name=name: importlib.import_module(name)
    return parts


def _run_part(command: str, name: str, toy: bool, limit_s: float) -> dict[str, Any]:
    """Runs one part in its own process, because after a CUDA error a process cannot use the GPU again."""
    started = time.monotonic()
    with tempfile.NamedTemporaryFile("r") as results:
        arguments = [sys.executable, "-m", f"benchmarks.{command}", name, "--append_to", results.name]
        process = subprocess.Popen(arguments + ["--toy"] * toy, cwd=ROOT, stdout=2, start_new_session=True)
        try:
            status = f"failed with status {process.returncode}" if process.wait(limit_s) else "passed"
        except subprocess.TimeoutExpired:
            status = f"stopped after {limit_s:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its sides too
            process.wait()
        comparisons = [json.loads(line) for line in results]
    agree = all(side["losses_agree"] for result in comparisons for side in result.get("sides", {}).values())
    status = "losses disagree" if status == "passed" and not agree else status
    return {"status": status, "seconds": round(time.monotonic() - started, 1), "results": comparisons}


def _machine(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        return {"hardware": torch.cuda.get_device_name(device)}
    # A virtual machine may give several generations of a CPU one name.
    return {"hardware": _processor(), "cpu_capability": torch.backends.cpu.get_cpu_capability()}


def _stamp(commit: str | None) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    if commit is None:
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            describe = ["git", "describe", "--always", "--dirty"]
            commit = subprocess.check_output(describe, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    return {
        "date": datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S"),
        "commit": commit,
        "processor": _processor(),
        "threads": torch.get_num_threads(),
        "versions": versions,
    }


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def _table(parts: dict[str, Any]) -> str:
    lines = []
    for name, part in parts.items():
        lines.append(f"\n{name}: {part['status']} in {part['seconds']:.0f} s")
        for result in part["results"]:
            lines.append(f"  {result['name']}")
            shown = {key: value for key, value in result.items() if key not in ("name", "details")}
            if shown and "sides" not in result:
                lines.append(f"    {json.dumps(shown)}")
            for side, row in result.get("sides", {}).items():
                cells = [f"    {side:<18}{1e3 * row['median_s']:11.3f} ms ±{row['spread'] / 2:4.0%}"]
                cells += [f"{row['time_ratio']:5.2f}x", f"{row['peak_memory_gib']:6.2f} GiB"]
                cells += [f"{row[key]:.0%} of {key[9:].replace('_', ' ')}" for key in row if "share_of" in key]
                cells += [f"{row['tokens_per_s']:,.0f} tokens/s"] if "tokens_per_s" in row else []
                cells += [] if row["losses_agree"] else [f"LOSSES DISAGREE: {row['losses']}"]
                lines.append("  ".join(cells))
    return "\n".join(lines)

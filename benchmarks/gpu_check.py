"""Runs the GPU tests and benchmarks offline, on random weights, and writes a stamped result file."""

import os
import signal
import subprocess
import sys
import tempfile
from functools import partial
from xml.etree import ElementTree

from benchmarks.harness import Bench
from benchmarks.runner import ROOT, main

# Time on a GPU may run out, so these parts run first, in this order. Any other part in a GPU_PARTS table follows them.
_FIRST = (
    *("tests", "kernel_tests", "grpo_memory"),
    *("sft", "lora", "sft_shared_prefix"),
    *("nccl", "nccl_4", "nccl_rest"),
    *("generate", "dpo", "grpo", "episodes", "distill", "images"),
    "simulated_counts",
    *("esft", "expert_mlp", "expert_training", "esft_whole"),
    *("gpt2_profile", "gpt2"),
    *("qlora_8b", "fp8"),
)
_LIMIT_S = 470
_KERNEL_TESTS = "tests/libs/kernels"


def tests(selection: str, bench: Bench) -> None:
    """`pytest -m gpu`. Most of its time goes on compiling, so several workers share the card."""
    workers = 0 if bench.toy else min(12, os.cpu_count() or 1)
    with tempfile.NamedTemporaryFile(suffix=".xml") as report:
        flags = ["-m", "gpu", "-q", "--tb=short", "--continue-on-collection-errors", f"-n{workers}", selection]
        pytest = subprocess.Popen([sys.executable, "-m", "pytest", *flags, f"--junitxml={report.name}"], cwd=ROOT)
        try:
            pytest.wait(_LIMIT_S - 40)
        except subprocess.TimeoutExpired:
            pytest.send_signal(signal.SIGINT)  # An interrupted pytest still reports the tests that have ended.
        status = pytest.wait()
        cases = [case for case in ElementTree.parse(report.name).iter("testcase") if case.get("name")]
    outcomes: dict[str, list[str]] = {"passed": [], "failed": [], "skipped": []}
    for case in cases:
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        outcomes[outcome].append(f"{case.get('classname')}::{case.get('name')}")
    counts = ", ".join(f"{len(names)} {outcome}" for outcome, names in outcomes.items())
    bench.save({"name": f"pytest -m gpu {selection}: {counts}", "failed": outcomes.pop("failed"), "details": outcomes})
    sys.exit(status)


GPU_PARTS = {"tests": partial(tests, f"--ignore={_KERNEL_TESTS}"), "kernel_tests": partial(tests, _KERNEL_TESTS)}

if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    main("gpu_check", "GPU_PARTS", __doc__, _LIMIT_S, _FIRST)

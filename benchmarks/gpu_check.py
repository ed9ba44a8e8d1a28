"""Runs the GPU tests and benchmarks offline, on random weights, and writes a stamped result file."""

import os
import subprocess
import sys
import tempfile
from xml.etree import ElementTree

from benchmarks.harness import Bench
from benchmarks.runner import ROOT, main


def tests(bench: Bench) -> None:
    """`pytest -m gpu`. Most of its time goes on compiling, so several workers share the card."""
    workers = 0 if bench.toy else min(12, os.cpu_count() or 1)
    with tempfile.NamedTemporaryFile(suffix=".xml") as report:
        flags = [
            "-m",
            "gpu",
            "-q",
            "--tb=short",
            "--continue-on-collection-errors",
            "-n",
            str(workers),
            f"--junitxml={report.name}",
        ]
        status = subprocess.run([sys.executable, "-m", "pytest", *flags], cwd=ROOT, check=False).returncode
        cases = list(ElementTree.parse(report.name).iter("testcase"))
    failed = [case.get("name") for case in cases if any(child.tag in ("failure", "error") for child in case)]
    skipped = sum(case.find("skipped") is not None for case in cases)
    passed = len(cases) - len(failed) - skipped
    bench.save({"name": f"pytest -m gpu: {passed} passed, {len(failed)} failed, {skipped} skipped", "failed": failed})
    sys.exit(status)


GPU_PARTS = {"tests": tests}

if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    main("gpu_check", "GPU_PARTS", __doc__, limit_s=470)

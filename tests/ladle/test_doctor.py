import dataclasses
import re
from pathlib import Path

import pytest
import torch

from ladle import doctor
from ladle.commands import main
from libs.kernels.swiglu import op as swiglu
from tests.launch import Job

SOURCES = Path(swiglu.__file__).parents[1].rglob("*.py")
KERNELS = [name for path in SOURCES for name in re.findall(r'^OP = Op\("(\w+)"', path.read_text(), re.MULTILINE)]


def examine(device, before=lambda: None):
    result = Job(lambda: (before(), main(["doctor", "--device", device])), 1).wait()
    return result, dict(re.findall(r"^  (\S.*?) {2,}(.*)$", result.stdout, re.MULTILINE))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_doctor_tries_the_backend_the_types_and_every_kernel(device):
    result, found = examine(device)
    assert result.ok().stdout.endswith("Every check passed.\n")
    assert found["torch"].startswith(torch.__version__.partition("+")[0])
    assert "ran" in found[found["gradients travel by"]]
    assert all(found[dtype].endswith("GFLOP/s") for dtype in ("float32", "bfloat16", "float16"))
    paths = ("PyTorch", "Triton") if doctor.find_spec("triton") else ("PyTorch",)
    assert "swiglu" in KERNELS and all(found[f"add_rms_norm, {path}"].startswith("agrees") for path in paths)
    assert all(found[f"{kernel}, {path}"].startswith("agrees") for kernel in KERNELS for path in paths)
    assert found["attention, shared prefixes"].startswith("agrees")


def test_a_wrong_kernel_fails_the_doctor_and_a_missing_extra_does_not():
    def break_things():
        swiglu.OP = dataclasses.replace(swiglu.OP, pytorch=lambda gate, up: gate * up)
        doctor.find_spec = lambda name: None
        doctor._OPTIONAL["not-a-package"] = "--something"

    result, found = examine("cpu", break_things)
    assert result.status == 1 and result.stdout.endswith("1 check(s) failed.\n")
    assert found["swiglu, PyTorch"].startswith("FAILED") and found["expert_mlp, PyTorch"].startswith("agrees")
    assert found["not-a-package"].endswith("pip install not-a-package")

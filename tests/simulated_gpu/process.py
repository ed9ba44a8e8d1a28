"""The process that has the simulated GPU. It needs no_driver.cpp from its start, and its torch is patched for good."""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import SkipTest, mock

import cloudpickle
import torch

T = TypeVar("T")


class Unavailable(SkipTest):
    """This machine cannot simulate a GPU. pytest reports the test as skipped, with the reason."""


def on_simulated_gpu(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """`function(*args, **kwargs)`, in a process whose torch sees one H100. All calls share that process."""
    module = sys.modules.get(function.__module__)
    if module is not None and function.__module__.rpartition(".")[2].startswith("test_"):
        cloudpickle.register_pickle_by_value(module)  # pytest imports test files under names of its own.
    try:
        return _process().submit(_call, cloudpickle.dumps(partial(function, *args, **kwargs))).result()
    except BrokenProcessPool:
        _process.cache_clear()
        raise


@cache
def _process() -> ProcessPoolExecutor:
    if sys.platform != "linux" or not shutil.which("g++"):
        raise Unavailable("The simulated GPU needs Linux and g++.")
    with tempfile.TemporaryDirectory() as folder:
        library = _build(Path(folder))
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, LD_PRELOAD=str(library), CUDA_VISIBLE_DEVICES=""):
            process.submit(_start).result()
    return process


def _build(folder: Path) -> Path:
    library, home = folder / "no_driver.so", Path(torch.__file__).parent
    source = Path(__file__).with_name("no_driver.cpp")
    options = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
    built = subprocess.run(["g++", source, *options, "-lc10", "-o", library], capture_output=True, text=True)
    if built.returncode:
        raise Unavailable(f"The simulated GPU needs a g++ that compiles torch's headers:\n{built.stderr[-1000:]}")
    return library


def _start() -> None:
    ctypes.CDLL(os.environ.pop("LD_PRELOAD")).ignore_device_guards()
    from tests.simulated_gpu.runtime import install

    install()


def _call(pickled: bytes) -> Any:
    from torch._subclasses.fake_tensor import FakeTensorDeviceMismatchError

    from tests.simulated_gpu.tensors import simulating

    with simulating():
        try:
            return cloudpickle.loads(pickled)()
        except FakeTensorDeviceMismatchError as error:  # It holds an operator, which cannot be pickled.
            raise RuntimeError(str(error)) from error

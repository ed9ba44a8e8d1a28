import asyncio
import os
import random
import re
import signal
import threading
import time

import numpy as np
import pytest
import torch

from libs.errors import UserError
from libs.generation import user_code
from libs.generation.user_code import UserCode

MEDDLING = """
import os, random, signal, numpy, torch
import neighbour
os.chdir("/")
torch.set_grad_enabled(False)
torch.set_default_dtype(torch.float64)
torch.set_default_device("meta")
torch.set_num_threads(7)
torch.backends.cuda.matmul.allow_tf32 = True
torch.use_deterministic_algorithms(True)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
random.seed(1), numpy.random.seed(1), torch.manual_seed(1)

def f():
    signal.alarm(1)
    draws = random.random(), numpy.random.rand(), torch.rand((), device="cpu").item()
    return (os.getcwd(), torch.is_grad_enabled(), torch.get_default_dtype()), draws
"""


def process_state():
    x = torch.ones(1, requires_grad=True) * 2
    return [
        *(os.getcwd(), x.requires_grad, x.dtype, x.device, torch.get_num_threads(), threading.active_count()),
        *(torch.get_float32_matmul_precision(), torch.backends.mkldnn.matmul.fp32_precision),
        *(torch.are_deterministic_algorithms_enabled(), [*map(signal.getsignal, range(1, 32))]),
        *(random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        0 < signal.getitimer(signal.ITIMER_REAL)[0] <= 1,
    ]


def test_user_code_keeps_its_own_settings_and_changes_none_of_the_runs(tmp_path):
    (tmp_path / "meddling.py").write_text(MEDDLING)
    (tmp_path / "neighbour.py").touch()
    before, code = process_state(), UserCode("--reward", 1)
    _, f = code.load(f"{tmp_path}/meddling.py:f")
    assert process_state() == before and [file.name for file in code.files] == ["meddling.py", "neighbour.py"]
    (later := UserCode("--reward", 1)).load(f"{tmp_path}/meddling.py:f")
    assert later.files == code.files
    first, again, other = (code.run({"f": f}, seed)["f"] for seed in (3, 3, 4))
    assert process_state() == before
    assert first == again and first[0] == ("/", False, torch.float64) and not set(first[1]) & set(other[1])


def sleeps():
    while True:
        try:
            time.sleep(100)
        except Exception:
            continue


def backtracks():
    re.match("(a+)+$", "a" * 60 + "b")


async def waits():
    await asyncio.Event().wait()


async def returns():
    return 1


@pytest.mark.parametrize("function", [sleeps, backtracks, waits])
def test_a_call_that_hangs_is_named(function):
    where = "" if function is waits else r" \(.*test_user_code.py:\d+\)"
    with pytest.raises(UserError, match=rf"--reward stuck has not returned after \d+ s{where}\. If"):
        UserCode("--reward", 0.002).run({"stuck": function, "fine": returns}, 0)


def test_a_slow_call_is_named_while_it_runs(monkeypatch, caplog):
    monkeypatch.setattr(user_code, "_SECONDS_BEFORE_WARNING", 0.05)
    assert UserCode("--reward", 1).run({"slow": lambda: time.sleep(1.3)}, 0) == {"slow": None}
    assert caplog.text.count("--reward slow has not returned") == 1


def test_async_code_runs_under_a_notebooks_event_loop():
    async def cell():
        return UserCode("--reward", 1).run({"f": returns}, 0)

    assert asyncio.run(cell()) == {"f": 1}

import os
import signal

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_configure(config):
    # Tensors here are tiny, and pytest-xdist runs one worker to a core.
    torch.set_num_threads(1)
    # A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["LADLE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["WANDB_MODE"] = "offline"


@pytest.fixture
def encodings(monkeypatch):
    """A list that grows whenever a vision tower, other than the probe's, runs."""
    from libs.models.images import vision

    calls, encode = [], vision.encode
    monkeypatch.setattr(vision, "encode", lambda *args, **kwargs: calls.append(1) or encode(*args, **kwargs))
    return calls

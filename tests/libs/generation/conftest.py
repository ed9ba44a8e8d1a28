from dataclasses import replace

import pytest
import torch

from libs.generation.batching import batch
from libs.parallel import Mesh
from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny model's folder. Its generation_config.json asks for settings that must have no effect."""
    folder = save_tiny_model(tmp_path_factory.mktemp("llama"), initializer_range=0.3)
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 2, "repetition_penalty": 9.0}')
    return folder


@pytest.fixture
def limit(monkeypatch):
    """A function that changes a batch's limits, such as its `rows`, on every device."""

    def change(**limits):
        for name in ("_CPU", "_GPU"):
            monkeypatch.setattr(batch, name, replace(getattr(batch, name), **limits))

    return change


@pytest.fixture
def mesh():
    return Mesh(torch.device("cpu"))

from argparse import ArgumentParser
from inspect import getsource

import pytest

from tests.launch import start_script

TINY = {
    "--d_model": 16,
    "--num_layers": 2,
    "--num_heads": 2,
    "--seq_len": 16,
    "--global_batch_size": 6,
    "--micro_batch_size": 2,
    "--train_steps": 8,
    "--eval_interval": 4,
    "--sample_tokens": 0,
    "--device": "cpu",
}


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """About 28 windows of real text, so that eight steps cross an epoch's end, in a short step."""
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text(getsource(ArgumentParser)[:470])
    return path


@pytest.fixture(scope="session")
def start(text):
    """Starts train.py on a tiny model. Later flags win."""

    def start(folder, *flags, **options):
        tiny = [word for pair in TINY.items() for word in pair]
        where = ["--output_dir", folder] if folder else []
        return start_script("recipes/pretrain_gpt/train.py", *tiny, "--train_path", text, *where, *flags, **options)

    return start


@pytest.fixture(scope="session")
def train(start):
    return lambda *args, **options: start(*args, **options).wait()


@pytest.fixture(scope="session")
def baseline(train, tmp_path_factory):
    """A finished run's folder. Tests only read it."""
    folder = tmp_path_factory.mktemp("baseline") / "run"
    train(folder).ok()
    return folder

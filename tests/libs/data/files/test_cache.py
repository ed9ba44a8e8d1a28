import os
import signal
import time

import pytest

from libs.data.files.cache import cache_dir, cache_entry
from libs.errors import UserError
from tests.launch import Job, on_ranks


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LADLE_CACHE", str(tmp_path / "cache"))


def writing(text):
    return lambda folder: (folder / "file").write_text(text)


def test_an_entry_is_built_once_for_each_key():
    first = cache_entry("kind", {"a": 1, "b": 2}, writing("first"))
    assert cache_entry("kind", {"b": 2, "a": 1}, writing("again")) == first
    assert (first / "file").read_text() == "first"
    assert (cache_entry("kind", {"a": 2}, writing("other")) / "file").read_text() == "other"


def test_ranks_that_ask_at_once_share_one_build(tmp_path):
    def build(folder):
        (tmp_path / f"built-{os.getpid()}").touch()
        time.sleep(0.3)
        (folder / "file").write_text("whole")

    assert on_ranks(3, lambda: (cache_entry("kind", 1, build) / "file").read_text()) == ["whole"] * 3
    assert len(list(tmp_path.glob("built-*"))) == 1


def test_a_killed_build_leaves_no_entry_and_no_lock():
    def build(folder):
        (folder / "half").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    assert Job(lambda: cache_entry("kind", 1, build), 1).wait().status == -signal.SIGKILL
    assert os.listdir(cache_entry("kind", 1, writing("whole"))) == ["file"]


def test_a_cache_that_cannot_be_written_names_the_variable(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(UserError, match="LADLE_CACHE"):
        cache_entry("kind", 1, writing("any"))


def test_the_default_place_is_the_users_cache_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("LADLE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_dir() == tmp_path / "ladle"

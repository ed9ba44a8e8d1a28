import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from libs.data.files.sources import fingerprint_files, parse_sources, stamp_files
from libs.errors import UserError


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.bin", "shard_2.bin", "shard_10.bin"):
        Path(name).write_text(name)


def parsed(text):
    return [([str(path) for path in source.files], source.weight) for source in parse_sources(text)]


def test_a_list_has_weights_globs_and_shards_in_numeric_order():
    expected = [(["a.bin"], 0.7), (["shard_2.bin", "shard_10.bin"], 3.0)]
    assert parsed("a.bin:0.7, shard_*.bin: 3") == parsed(["a.bin:.7", "shard_*:3e0"]) == expected


@pytest.mark.parametrize("name", ["x,y.txt", "x:2", "x #1.txt", " x ", "007", "1.10", "x[1].txt", "a.bin,x", "12:30,x"])
def test_an_odd_name_means_the_file_alone_and_in_a_mix(name):
    Path(name).touch()
    assert parsed(name) == [([name], None)]
    assert parsed(f"{name}:2,shard_2.bin:1") == [([name], 2.0), (["shard_2.bin"], 1.0)]


@given(st.lists(st.text("ab1,:# ", max_size=5), min_size=1, max_size=3))
def test_any_names_survive_a_weighted_list(tmp_path_factory, stems):
    folder = tmp_path_factory.mktemp("names")
    paths = [folder / f"f{stem}" for stem in stems]
    for path in paths:
        path.touch()
    assert parsed(",".join(f"{path}:0.5" for path in paths)) == [([str(path)], 0.5) for path in paths]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.bim:2", r"a\.bim: no such file.*Did you mean a\.bin"),
        ("a.bin,b*", r"b\*: no file matches"),
        ("a.bin:2,shard_2.bin", "shard_2.bin: has no weight"),
        ("a.bin:0", "above 0"),
        ("a.bin:70%", '"70%" is not a number'),
        ("empty", "no data files"),
        ("", "is empty"),
        ("a.bin,", "has an empty entry"),
        ("ftp://bucket/a.bin:2", "a.bin: is a URL"),
    ],
)
def test_a_source_that_means_nothing_is_refused_by_name(text, cause):
    Path("empty").mkdir()
    with pytest.raises(UserError, match=cause):
        parse_sources(text)


def test_a_fingerprint_follows_the_content_and_a_stamp_any_edit():
    big, moved = Path("big"), Path("moved")
    big.write_bytes(bytes(2**22))
    shutil.copy(big, moved)
    assert fingerprint_files([big]) == fingerprint_files([moved]) != fingerprint_files([Path("a.bin")])
    before = stamp_files([big])
    with big.open("r+b") as file:
        file.seek(30_000)  # Between two samples.
        file.write(b"x")
    os.utime(big, ns=(0, before[0][1] + 1))
    assert stamp_files([big]) != before

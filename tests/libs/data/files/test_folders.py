import os
from pathlib import Path

import pytest

from libs.data import parse_sources
from libs.data.files.sources import source_names
from libs.errors import UserError


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create(*names, text="x"):
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(text)


def found(path="data", **options):
    return [os.path.relpath(file, "data") for source in parse_sources(path, **options) for file in source.files]


@pytest.mark.parametrize(
    ("train", "dev", "others"),
    [
        (["train.jsonl"], ["validation.jsonl"], ["test.jsonl"]),
        (["Train.csv"], ["TEST.csv"], ["all.csv"]),
        (["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"], ["data/valid-0-ab.parquet"], []),
        (["train/a.txt", "train/test_cases.txt"], ["dev/a.txt"], ["testing/a.txt"]),
        (["en/training/0.json.gz", "fr/training/0.json.gz"], ["en/eval/0.json.gz"], []),
        (["fineweb_train_000001.bin"], ["fineweb_val_000000.bin"], []),
        (["wiki.train.raw"], ["wiki.valid.raw"], ["wiki.test.raw"]),
        (["corpus.train"], ["corpus.dev"], []),
        (["myTrainData.json"], ["testset.json"], []),
        (["train_sft.jsonl"], ["test_sft.jsonl"], []),
        (["a.jsonl", "b.jsonl", "c.jsonl"], ["val.jsonl"], ["test/0.jsonl"]),
        (["alpaca.json"], ["alpaca_eval.json"], []),
    ],
)
def test_a_folder_with_splits_is_not_trained_on_whole(caplog, train, dev, others):
    create(*train, *dev, *others)
    for path in ("data", "data/*", "data/**"):
        caplog.clear()
        assert found(path) == train
        assert all(name in caplog.text.partition("leaving out")[2] for name in dev + others)
        assert f"{path}@all" in caplog.text
        assert found(path, split="validation") == dev
        assert sorted(found(f"{path}@all")) == sorted(train + dev + others)


@pytest.mark.parametrize(
    "names",
    [
        ["contest.txt", "interval.txt", "constraints.txt", "devices.txt"],
        ["a.txt", "b.txt", "c.txt", "night_train.txt", "the_final_test.txt"],
        ["main.py", "test_main.py", "test/cases.py"],
        ["test.jsonl", "test_hard.jsonl"],
        ["train_1.jsonl", "extra.jsonl"],
    ],
)
def test_a_folder_without_splits_is_read_whole(caplog, names):
    create(*names)
    assert found() == found(split="validation") == sorted(names) and not caplog.text


def test_a_split_can_be_named_and_a_file_with_such_a_name_wins():
    create("train.jsonl", "dev.jsonl", "test.jsonl")
    assert found("data@test:1,data@val:2") == ["test.jsonl", "dev.jsonl"]
    assert found("data/test.jsonl") == ["test.jsonl"]
    with pytest.raises(UserError, match=r"no tset split \(splits found: test, train, validation\)"):
        found("data@tset")
    Path("data@test").touch()
    assert found("data@test") == ["../data@test"]


def test_a_file_reached_twice_through_a_link_is_read_once(caplog):
    create("a.jsonl", "sub/b.jsonl")
    Path("data/latest.jsonl").symlink_to("a.jsonl")
    Path("data/view").symlink_to("sub")
    Path("data/sub/loop").symlink_to("..")
    os.link("data/sub/b.jsonl", "data/z.jsonl")
    assert found() == ["a.jsonl", "sub/b.jsonl"] and "leaving out latest.jsonl, view/b.jsonl, z.jsonl" in caplog.text
    assert found("data/a.jsonl,data/latest.jsonl") == ["a.jsonl"]
    assert found("data/a.jsonl,data/a.jsonl") == ["a.jsonl", "a.jsonl"]
    assert len(found("data@all")) == 5


@pytest.mark.parametrize("run", ["runs/one", "."])
def test_a_runs_own_folder_is_not_data(run):
    create("a.jsonl")
    create(f"{run}/metrics.jsonl", text="")
    assert found() == ["a.jsonl"]
    create(f"{run}/run.yaml", text="seed: 0\nladle:\n  format_version: 1\n")
    create(*(f"{run}/{name}" for name in ("metrics.jsonl", "checkpoints/step-1/checkpoint.json", "sample.txt")))
    for path in ("data", "data/*", "data/**/*.json*", "data@all"):
        assert found(path) == ["a.jsonl"], path


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("math.jsonl.gz,code.v2.txt,web/", ["math", "code.v2", "web"]),
        ("en/dev.txt,fr/dev.txt,other.txt", ["en_dev", "fr_dev", "other"]),
        ("a/x/dev.txt,b/x/dev.txt,y/dev.txt", ["a_x_dev", "b_x_dev", "y_dev"]),
        ("a.txt,a.csv", ["a_txt", "a_csv"]),
        ("a.txt,a.txt", ["a_txt_1", "a_txt_2"]),
        ("web/*.txt,web/part-*", ["web", "part"]),
    ],
)
def test_a_sources_name_is_its_stem_and_is_lengthened_only_on_a_clash(paths, names):
    create("web/part-1.txt", *(path for path in paths.split(",") if not path.startswith("web")))
    assert source_names(parse_sources([f"data/{path}" for path in paths.split(",")])) == names

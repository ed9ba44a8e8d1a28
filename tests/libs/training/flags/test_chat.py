import pytest

from libs.data.chat.dataset import ChatOptions
from libs.errors import UserError
from libs.training.flags.chat import ChatFlags, ChatTrainSettings
from libs.training.flags.parsing import parse_flags
from libs.training.run.file import read_run_file, write_run_file
from libs.training.run.folder import refuse_changed_maths


def test_flags_reach_the_options():
    line = "--seq_len 64 --seed 3 --val_set_size 0.02 --overlong cut --share_prefixes false --columns prompt=1"
    assert parse_flags(ChatTrainSettings, line.split()).chat_options("a.jsonl", max_per_label=5) == ChatOptions(
        "a.jsonl",
        val_set_size=0.02,
        seq_len=64,
        seed=3,
        overlong="cut",
        share_prefixes=False,
        columns={"prompt": "1"},
        max_per_label=5,
    )


@pytest.mark.parametrize("text", ["think=False, n=2,date=1 May", '{"think": false, "n": 2, "date": "1 May"}'])
def test_template_kwargs_are_pairs_or_json(text):
    flags = parse_flags(ChatFlags, ["--chat_template_kwargs", text])
    assert flags.chat_template_kwargs == {"think": False, "n": 2, "date": "1 May"}


def test_template_kwargs_keep_their_types_in_yaml(tmp_path):
    (tmp_path / "c.yaml").write_text("chat_template_kwargs:\n  think: false\ncolumns: {}\n")
    assert parse_flags(ChatFlags, ["--config", str(tmp_path / "c.yaml")]).chat_template_kwargs == {"think": False}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--columns query", "name=value"),
        ("--chat_template_kwargs {oops", "--chat_template_kwargs"),
        ("--val_set_size 1.5", "--val_set_size"),
        ("--val_set_size 5 --dev_path dev.jsonl", "no effect"),
    ],
)
def test_bad_flag_is_refused(line, cause):
    with pytest.raises(UserError, match=cause):
        parse_flags(ChatTrainSettings, line.split())


def test_ignored_keys_are_a_list():
    assert parse_flags(ChatFlags, ["--ignore_keys", "label, images"]).chat_options(None).ignore_keys == (
        "label",
        "images",
    )


def test_a_run_keeps_the_data_version_that_it_began_with(tmp_path):
    def version(*flags):
        return parse_flags(ChatTrainSettings, [str(flag) for flag in flags]).chat_options(None).data_version

    old, new = tmp_path / "old", tmp_path / "new"
    for folder, settings in ((old, {"val_set_size": 0}), (new, {"data_version": 2})):
        (folder / "checkpoints/step-1").mkdir(parents=True)
        write_run_file(folder, settings, {})
    assert version("--output_dir", old) == version("--init_from", old) == 1
    assert version("--init_from", old / "checkpoints") == 1
    assert version("--output_dir", tmp_path / "next", "--init_from", old / "checkpoints/step-1") == 1
    resumed = parse_flags(ChatTrainSettings, ["--output_dir", str(old)])
    refuse_changed_maths(resumed, read_run_file(old)[0] | {"output_dir": str(old)}, old)
    assert version() == version("--output_dir", new, "--init_from", old) == version("--output_dir", tmp_path) == 2


def test_only_a_run_that_continues_reads_records_as_an_earlier_release_did(tmp_path):
    write_run_file(tmp_path, {"val_set_size": 0}, {})
    flags = (["--output_dir", str(tmp_path)], ["--init_from", str(tmp_path)], [])
    assert [parse_flags(ChatTrainSettings, line).reader_version for line in flags] == [1, 2, 2]

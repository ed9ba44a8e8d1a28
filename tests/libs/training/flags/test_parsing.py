import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from libs.errors import UserError
from libs.training import OriginalFlags, TrainSettings
from libs.training.flags.help import help_text
from libs.training.flags.parsing import parse_flags


class OldFlags(OriginalFlags):
    length: int = 8
    eval_interval: int = 2
    """In epochs."""

    renames = {"length": "seq_len"}

    def translate(self, world_size):
        return super().translate(world_size) | {
            "eval_interval": 10 * self.eval_interval,
            "train_steps": 50 * world_size,
        }


class Settings(TrainSettings):
    options: dict = {}
    """Free-form."""
    originals = {"old": OldFlags}


@pytest.fixture
def parse(tmp_path):
    def parse(*argv, yaml=None, encoding="utf-8"):
        if yaml is not None:
            (tmp_path / "mine.yaml").write_text(yaml, encoding)
            argv = ("--config", str(tmp_path / "mine.yaml"), *argv)
        return parse_flags(Settings, argv, world_size=2)

    return parse


def test_a_flag_beats_the_file_which_beats_the_default(parse):
    settings = parse("--seq-len", "3", yaml="seq_len: 2\nseed: 5")
    assert (settings.seq_len, settings.seed, settings.grad_clip) == (3, 5, 1.0)


@pytest.mark.parametrize("argv", [["--shuffle", "false"], ["--shuffle=False"], ["--noshuffle"], ["--shuffle", "0"]])
def test_false_is_false(parse, argv):
    assert parse(*argv).shuffle is False


def test_numbers_may_be_written_with_exponents(parse):
    settings = parse(
        "--train_steps", "1e3", "--adafactor_beta2_decay", "-5e-1", yaml="learning_rate: 1e-5\noptimizer: Adafactor"
    )
    assert (settings.learning_rate, settings.train_steps, settings.adafactor_beta2_decay) == (1e-5, 1000, -0.5)


@pytest.mark.parametrize("path", ["a,b", "a#b", "007", "1.10", "1e5", "my run", "[x]", "{y}", "true", "-", "é 漢"])
def test_a_path_stays_as_it_was_typed(parse, path):
    assert parse("--output_dir", path).output_dir == path
    assert parse(yaml=f"output_dir: {path if path[0].isalnum() else json.dumps(path)}").output_dir == path


@given(st.text(min_size=1).filter(lambda text: text.strip() not in ("None", "none", "null", "", "--")))
def test_any_text_survives_the_command_line(text):
    assert parse_flags(Settings, [f"--output_dir={text}"]).output_dir == text


@given(
    st.lists(
        st.sampled_from(
            [
                "--seed",
                "--seq-len",
                "--compile",
                "--x",
                "-",
                "--",
                "1",
                "-1",
                "a",
                "",
                "=",
                "--=",
                "--options",
                "{",
                "-s",
            ]
        )
    )
)
def test_any_command_line_gives_settings_or_one_message(argv):
    try:
        assert isinstance(parse_flags(Settings, argv), Settings)
    except UserError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_means_the_same(parse, encoding):
    assert parse(yaml="# note\r\n\r\nSeq-Len : 7 \r\n", encoding=encoding).seq_len == 7


def test_a_mapping_keeps_its_types_in_a_flag_and_in_a_file(parse):
    assert (
        parse("--options", '{"think": false}').options
        == parse(yaml="options: {think: false}").options
        == {"think": False}
    )


def test_the_higher_layer_clears_the_other_way_to_say_a_thing(parse):
    settings = parse(
        "--num_epochs", "2", "--global_batch_size", "6", yaml="train_steps: 9\ngradient_accumulation_steps: 4"
    )
    assert (settings.train_steps, settings.gradient_accumulation_steps, settings.total_steps(range(5))) == (
        None,
        None,
        10,
    )


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--learning_rte", "1"], "Did you mean --learning_rate"),
        (["--optimizer", "adam"], "Did you mean adamw"),
        (["--seq_len", "many"], '--seq_len "many".*integer'),
        (["--seq_len", "0"], "greater than 0"),
        (["--learning_rate", "nan"], "finite"),
        (["--output_dir"], "needs a value"),
        (["--config", ""], "neither a preset nor a file"),
        (["--config"], "neither a preset nor a file"),
        (["--output_dir", "s3://bucket/run"], "--output_dir .*s3://bucket/run.* is a URL"),
        (["--tensorboard", "--tensorboard_dir=gs://bucket"], "--tensorboard_dir .* is a URL"),
        (["--output_dir", "--seed", "1"], "needs a value"),
        (["stray"], "belongs to no flag"),
        (["--train_steps", "1", "--num_epochs", "1"], "exclude each other"),
        (["--decay_steps", "5"], "no effect.*wsd"),
        (["--wandb_run_name", "x"], "no effect.*wandb_project"),
        (["--config", "nowhere"], "neither a preset nor a file"),
        (["--length", "4"], "--config old"),
    ],
)
def test_a_bad_command_line_is_refused_with_its_cause(parse, argv, message):
    with pytest.raises(UserError, match=message):
        parse(*argv)


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("sed: 1", "mine.yaml: sed .* Did you mean seed"),
        ("- 1", "name: value"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("ladle: {format_version: 99}", "format version 99"),
        ("", "is empty"),
        ("dev_path:", "--dev_path .* is empty"),
        ("output_dir: s3://bucket/run", "is a URL"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(parse, yaml, message):
    with pytest.raises(UserError, match=message):
        parse(yaml=yaml)


def test_an_originals_flags_keep_their_old_meaning_and_then_vanish(parse):
    settings = parse("--length", "4", "--eval_interval", "3", yaml="original_flags: old\nseq_len: 99")
    assert (settings.seq_len, settings.eval_interval, settings.train_steps) == (4, 30, 100)
    assert "length" not in settings.model_dump()
    assert parse("--num_epochs", "1", yaml="original_flags: old").train_steps is None
    with pytest.raises(UserError, match="two names"):
        parse("--length", "4", "--seq_len", "5", yaml="original_flags: old")


def test_help_explains_every_flag():
    text = " ".join(help_text(Settings, ["--help"], "train.py", "About.").split())
    for name, field in Settings.model_fields.items():
        assert f"--{name} " in text and field.description.split()[0] in text
    assert "--optimizer adamw|adamw_8bit|adafactor|muon (default: adamw)" in text

import json
import os
import signal

import numpy as np
import pytest

from libs.data import TokenData
from libs.data.tokens import writer as token_writer
from libs.errors import UserError
from tests.launch import run_script

SCRIPT = "recipes/pretrain_gpt/prepare.py"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
DOCUMENTS = [f"Document {number} says é. " * 200 for number in range(150)]  # Enough for several workers' turns.
IDS = [i for text in DOCUMENTS for i in (*text.encode(), 256)]


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "data" / "train.jsonl"
    path.parent.mkdir()
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    return path


def prepare(*flags, tokenizer="bytes", **options):
    return run_script(SCRIPT, "--tokenizer", tokenizer, *flags, **options)


def ids_in(path):
    return np.fromfile(path, "<u2", offset=1024).tolist()


def test_the_splits_are_the_text_up_to_the_cap(corpus, tmp_path):
    flags = ("--train_path", corpus, "--output_dir", tmp_path / "out", "--max_tokens", "4e5", "--val_fraction", 0.25)
    result = prepare(*flags).json()
    assert (result["train_tokens"], result["dev_tokens"]) == (300_000, 100_000)
    assert ids_in(result["train_path"]) + ids_in(result["dev_path"]) == IDS[:400_000]


def test_the_files_do_not_depend_on_the_number_of_workers(corpus, tmp_path):
    for workers in (1, 3):
        flags = ("--output_dir", tmp_path / str(workers), "--workers", workers, "--vocab_size", 280)
        prepare("--train_path", corpus, *flags, tokenizer="bpe").ok()
    assert (tmp_path / "1" / "train.bin").read_bytes() == (tmp_path / "3" / "train.bin").read_bytes()
    ids = ids_in(tmp_path / "3" / "train.bin") + ids_in(tmp_path / "3" / "dev.bin")
    assert TokenData(tmp_path / "3").tokenizer.decode(ids) == "".join(text + "<|endoftext|>" for text in DOCUMENTS)


def test_the_same_command_does_nothing_and_another_overwrites_nothing(corpus, tmp_path):
    flags = ("--train_path", corpus, "--output_dir", tmp_path / "out")
    path = prepare(*flags).json()["train_path"]
    written = os.stat(path).st_mtime_ns
    assert "prepared already" in prepare(*flags).ok().stderr
    assert "is there already" in prepare(*flags, "--max_tokens", 999).refusal()
    assert os.stat(path).st_mtime_ns == written


def test_a_killed_preparation_leaves_nothing_that_passes_for_finished(corpus, tmp_path):
    def die_after_one_block():
        tokenize = token_writer.tokenize

        def dying(*args):
            yield next(tokenize(*args))
            os.kill(os.getpid(), signal.SIGKILL)

        token_writer.tokenize = dying

    flags = ("--train_path", corpus, "--output_dir", tmp_path / "out", "--val_fraction", 0)
    assert prepare(*flags, before=die_after_one_block).status == -signal.SIGKILL
    (left,) = (tmp_path / "out").rglob("*.bin")
    for path, cause in ((tmp_path / "out", "no data files"), (left, "did not finish")):
        with pytest.raises(UserError, match=cause):
            TokenData(path)
    assert ids_in(prepare(*flags).json()["train_path"]) == IDS


def test_a_full_disk_is_one_message_and_leaves_no_file(corpus, tmp_path):
    def limit_file_size():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    result = prepare("--train_path", corpus, "--output_dir", tmp_path / "out", before=limit_file_size)
    assert "cannot be written" in result.refusal() and not list((tmp_path / "out").rglob("*.bin"))


def test_a_data_set_is_streamed_through_the_datasets_library(corpus, tmp_path):
    pytest.importorskip("datasets")
    flags = ("--dataset", corpus.parent, "--output_dir", tmp_path / "out", "--val_fraction", 0)
    assert ids_in(prepare(*flags, env=OFFLINE | {"HF_HOME": tmp_path}).json()["train_path"]) == IDS


@pytest.mark.slow
def test_no_network_is_one_message(tmp_path):
    message = prepare("--dataset", "fineweb", "--output_dir", tmp_path / "out", env=OFFLINE).refusal()
    assert "HuggingFaceFW/fineweb: cannot be read from the Hub" in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--dataset", "fineweb"], "exclude each other"),
        (["--vocab_size", 300], "would have no effect"),
        (["--text_column", "body"], 'train.jsonl:1: has no "body"'),
    ],
)
def test_a_mistake_is_refused(corpus, tmp_path, flags, cause):
    assert cause in prepare("--train_path", corpus, "--output_dir", tmp_path / "out", *flags).refusal()

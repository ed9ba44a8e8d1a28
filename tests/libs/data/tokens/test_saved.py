import shutil

import pytest

from libs.data import corpora_of, load_tokenizer, prepare_folder, saved_tokenizer
from libs.errors import UserError
from tests.launch import ROOT, run_script

RELEASED = ROOT / "tests" / "formats" / "tokens-v1"
TINY = ("--depth", 1, "--seq_len", 8, "--global_batch_size", 2, "--train_steps", 1, "--sample_tokens", 0)


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def start_run(folder):
    folder.mkdir(exist_ok=True)
    (folder / "metrics.jsonl").touch()


@pytest.fixture(params=["the user's", "prepared", "released", "another run's"])
def occupied(request, tmp_path):
    """An output folder whose tokenizer/ holds something other than the byte tokenizer."""
    out, bpe = tmp_path / "out", saved_tokenizer(RELEASED)
    (tmp_path / "a.txt").write_text("one two three " * 20)
    if request.param == "the user's":
        (out / "tokenizer").mkdir(parents=True)
        (out / "tokenizer" / "tokenizer.json").write_text("{}")
    elif request.param == "prepared":
        prepare_folder(corpora_of(tmp_path / "a.txt"), bpe, out)
        (out / "train.bin").unlink()
    elif request.param == "released":
        shutil.copytree(RELEASED / "tokenizer", out / "tokenizer")
    else:
        start_run(tmp_path / "other")
        bpe.save(tmp_path / "other")
        shutil.copytree(tmp_path / "other" / "tokenizer", out / "tokenizer")
    return out


def test_saving_and_preparing_never_touch_a_tokenizer_folder_that_they_did_not_write(occupied, tmp_path):
    before = contents(occupied / "tokenizer")
    with pytest.raises(UserError, match="tokenizer: already holds"):
        prepare_folder(corpora_of(tmp_path / "a.txt"), load_tokenizer("bytes"), occupied)
    start_run(occupied)
    with pytest.raises(UserError, match="tokenizer: already holds"):
        load_tokenizer("bytes").save(occupied)
    assert contents(occupied / "tokenizer") == before and not (occupied / "train.bin").exists()


def test_a_run_may_replace_its_own_tokenizer_until_it_has_a_checkpoint(tmp_path):
    start_run(tmp_path)
    saved_tokenizer(RELEASED).save(tmp_path)
    load_tokenizer("bytes").save(tmp_path)
    assert [path.name for path in (tmp_path / "tokenizer").iterdir()] == ["ladle_tokenizer.json"]
    (tmp_path / "checkpoints" / "step-1").mkdir(parents=True)
    with pytest.raises(UserError, match=r"another tokenizer \(bytes\)"):
        saved_tokenizer(RELEASED).save(tmp_path)


def test_training_into_a_prepared_folder_leaves_its_files_as_they_are(tmp_path):
    (tmp_path / "a.txt").write_text("one two three " * 20)
    out = tmp_path / "out"
    prepare_folder(corpora_of(tmp_path / "a.txt"), saved_tokenizer(RELEASED), out)
    before = contents(out)
    script = "recipes/pretrain_gpt/train.py"
    assert (
        "already holds" in run_script(script, *TINY, "--train_path", tmp_path / "a.txt", "--output_dir", out).refusal()
    )
    run_script(script, *TINY, "--train_path", out, "--output_dir", out).ok()
    assert contents(out).items() >= before.items()

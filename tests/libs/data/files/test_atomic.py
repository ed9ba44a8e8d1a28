from pathlib import Path

import pytest

from libs.data import cache_entry, corpora_of, load_tokenizer, prepare_folder
from libs.data.files.atomic import drafting, write_atomically
from libs.errors import UserError
from libs.models.export.model import writing_export
from libs.training import new_folder


@pytest.mark.parametrize(
    "create", [lambda draft: draft.write_text("half"), lambda draft: (draft / "a").mkdir(parents=True)]
)
def test_a_failed_write_keeps_the_old_file_and_leaves_no_draft(tmp_path, create):
    write_atomically(tmp_path / "file", "old")
    with pytest.raises(KeyboardInterrupt), drafting(tmp_path / "file") as draft:
        create(draft)
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]


def test_a_folder_that_has_files_is_never_replaced(tmp_path):
    (tmp_path / "folder/mine").mkdir(parents=True)
    with pytest.raises(OSError, match="not empty"), drafting(tmp_path / "folder") as draft:
        draft.mkdir()
    assert [path.name for path in tmp_path.rglob("*")] == ["folder", "mine"]


def test_a_url_never_becomes_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LADLE_CACHE", "s3://bucket/cache")
    tokenizer = load_tokenizer("bytes")
    for write in (
        lambda: cache_entry("kind", "key", print),
        lambda: tokenizer.save("gs://bucket/run"),
        lambda: prepare_folder(corpora_of(None), tokenizer, Path("s3://bucket/tokens")),
        lambda: new_folder("s3://bucket").__enter__(),
        lambda: writing_export("hf://someone/model").__enter__(),
    ):
        with pytest.raises(UserError, match="is a URL"):
            write()
    assert not list(tmp_path.iterdir())

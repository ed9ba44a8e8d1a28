import pytest

from libs.data.files.atomic import drafting, write_atomically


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

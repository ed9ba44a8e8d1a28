import numpy as np
import pytest

from libs.data import HubCorpus, load_tokenizer, prepare_lightgpt
from libs.data.tokens import fineweb
from libs.data.tokens.files import TokenFile
from libs.data.tokens.tokenizer import TiktokenTokenizer
from libs.errors import UserError


@pytest.fixture
def asked(monkeypatch):
    """Three documents in place of the Hub's, and small vocabularies in place of tiktoken's."""
    asked = []

    def rows(corpus):
        asked.append((corpus.name, corpus.subset))
        return ({"text": text} for text in "abc")

    wide = TiktokenTokenizer("cl100k_base", {bytes([i]): i for i in range(256)}, ".", {"<|endoftext|>": 100_257})
    monkeypatch.setattr(HubCorpus, "_rows", rows)
    monkeypatch.setattr(fineweb, "load_tokenizer", lambda name: wide if name == wide.name else load_tokenizer("bytes"))
    return asked


def test_the_files_have_lightgpts_names_and_format_and_are_made_once(tmp_path, asked):
    for _ in range(2):
        train, test = prepare_lightgpt(tmp_path, "sample-10BT", "r50k_base", test_documents=2)
    assert train == str(tmp_path / "fineweb-sample-10BT-train-r50k_base.bin") and test == train.replace(
        "-train-", "-test-"
    )
    assert np.fromfile(test, "<u2").tolist() == [97, 256, 98, 256] and np.fromfile(train, "<u2").tolist() == [99, 256]
    assert asked == [("HuggingFaceFW/fineweb", "sample-10BT")]


def test_files_whose_ids_did_not_fit_are_refused_and_kept(tmp_path, asked, caplog):
    old = [tmp_path / f"fineweb-sample-10BT-{split}-cl100k_base.bin" for split in ("train", "test")]
    for path in old:
        path.write_bytes(b"\1\0")
    train, _ = prepare_lightgpt(tmp_path, "sample-10BT", "cl100k_base", test_documents=2)
    assert TokenFile.open(tmp_path / train).read([(0, 2)])[0].tolist() == [99, 100_257]
    assert all(path.read_bytes() == b"\1\0" and f"Refusing {path}" in caplog.text for path in old)


def test_a_half_written_or_lone_file_is_refused(tmp_path, asked):
    np.array([5] * 100 + [0] * 900, "<u2").tofile(tmp_path / "fineweb-x-train-r50k_base.bin")
    with pytest.raises(UserError, match=r"test-r50k_base\.bin: is missing"):
        prepare_lightgpt(tmp_path, "x", "r50k_base", 2)
    np.array([5] * 100, "<u2").tofile(tmp_path / "fineweb-x-test-r50k_base.bin")
    with pytest.raises(UserError, match="only half written"):
        prepare_lightgpt(tmp_path, "x", "r50k_base", 2)
    assert not asked

"""An interrupted preparation continues. A folder of Parquet shards stands in for the Hub."""

import json

import pytest

from libs.data import HubCorpus, corpora_of, load_tokenizer, prepare_folder, prepare_lightgpt
from libs.data.tokens import documents, fineweb, progress, writer
from libs.data.tokens.tokenizer import ByteTokenizer
from libs.errors import UserError

DOCUMENTS = [f"Document {index}." + " word" * (index * 37 % 90) for index in range(120)]


@pytest.fixture
def encoded(monkeypatch):
    """The text that has been tokenized. Set `encoded.limit` to interrupt after so many pieces."""

    class Texts(list):
        limit = None

    texts, encode = Texts(), ByteTokenizer.encode_array

    def encode_array(tokenizer, text):
        if len(texts) == texts.limit:
            raise KeyboardInterrupt
        texts.append(text)
        return encode(tokenizer, text)

    monkeypatch.setattr(ByteTokenizer, "encode_array", encode_array)
    monkeypatch.setattr(progress, "_SAVE_SECONDS", 0)
    for module in (documents, writer):
        monkeypatch.setattr(module, "PIECE_CHARS", 300)
    return texts


@pytest.fixture
def shards(tmp_path, monkeypatch):
    pytest.importorskip("datasets")
    import pyarrow
    import pyarrow.parquet

    (folder := tmp_path / "hub").mkdir()
    for shard in range(4):
        table = pyarrow.table({"text": DOCUMENTS[30 * shard : 30 * shard + 30], "id": range(30)})
        pyarrow.parquet.write_table(table, folder / f"train-{shard}.parquet", row_group_size=7)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(fineweb, "_DATASET", str(folder))
    monkeypatch.setattr(fineweb, "load_tokenizer", lambda _: load_tokenizer("bytes"))
    return folder


def interrupt(prepare, encoded, *limits):
    for encoded.limit in limits:
        encoded.clear()
        with pytest.raises(KeyboardInterrupt):
            prepare()
    encoded.limit = None
    encoded.clear()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.mark.parametrize("source", ["file", "hub", "lightgpt"])
def test_an_interrupted_preparation_continues_and_gives_the_same_files(tmp_path, encoded, request, source):
    (file := tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    hub = None if source == "file" else request.getfixturevalue("shards")

    def prepare(name):
        if source == "lightgpt":
            return prepare_lightgpt(tmp_path / name, None, "r50k_base", test_documents=5)
        corpora = [HubCorpus(str(hub))] if hub else corpora_of(str(file))
        return prepare_folder(corpora, load_tokenizer("bytes"), tmp_path / name, val_fraction=0.1, max_tokens=27_000)

    prepare("whole")
    pieces = len(encoded)
    interrupt(lambda: prepare("parts"), encoded, 50, 61)
    assert not list((tmp_path / "parts").glob("*.bin"))
    prepare("parts")
    assert files_of(tmp_path / "parts") == files_of(tmp_path / "whole") and len(encoded) < pieces - 90


def test_finished_shards_are_not_read_again_and_a_changed_data_set_is_refused(tmp_path, encoded, shards):
    def prepare():
        return prepare_folder([HubCorpus(str(shards))], load_tokenizer("bytes"), tmp_path / "tokens")

    interrupt(prepare, encoded, 120)
    (shards / "train-4.parquet").write_bytes((shards / "train-0.parquet").read_bytes())
    with pytest.raises(UserError, match="has changed"):
        prepare()
    (shards / "train-4.parquet").unlink()
    (shards / "train-1.parquet").write_bytes(b"This shard can no longer be read.")
    assert prepare()[0].tokens == sum(len(text) + 1 for text in DOCUMENTS)


@pytest.mark.parametrize("change", ["settings", "record", "tokens"])
def test_work_that_does_not_fit_the_request_or_is_damaged_is_done_again(tmp_path, encoded, change):
    (file := tmp_path / "text.txt").write_text("<|endoftext|>".join(DOCUMENTS))

    def prepare(name, max_tokens=None):
        prepare_folder(corpora_of(str(file)), load_tokenizer("bytes"), tmp_path / name, max_tokens=max_tokens)

    interrupt(lambda: prepare("parts"), encoded, 100)
    if change != "settings":
        (tmp_path / "parts/.ladle.partial" / {"record": "progress.json", "tokens": "train.bin"}[change]).write_text("[")
    for name in ("parts", "whole"):
        prepare(name, 1000 if change == "settings" else None)
    assert files_of(tmp_path / "parts") == files_of(tmp_path / "whole")

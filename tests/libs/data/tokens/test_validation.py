import json

import numpy as np
import pytest

from libs.data import Batching, TokenData, corpora_of, load_tokenizer, prepare_folder
from libs.data.tokens import dataset, overlap
from tests.launch import ROOT


def write(path, *documents):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path


def rows(batches):
    steps = (batches[step] for step in range(1, len(batches) + 1))
    pairs = ((micro["input_ids"], micro["targets"]) for batch in steps for micro in batch.micro_batches)
    return [row.tolist() for inputs, targets in pairs for row in inputs[targets[:, 0] != -100]]


def test_each_dev_source_is_a_part_under_its_own_name(tmp_path, caplog):
    train, math = write(tmp_path / "train.jsonl", "some words"), write(tmp_path / "math.jsonl", "12345678")
    prepare_folder(corpora_of(write(tmp_path / "b.jsonl", "abcd")), load_tokenizer("bytes"), tmp_path / "letters")
    training, dev = TokenData(train, f"{math},{tmp_path}/letters").batches(Batching(2, 1, 4))
    expected = {"math": [[*b"1234"], [*b"5678"]], "letters": [[*b"abcd"]]}
    assert {name: rows(part) for name, part in dev.parts.items()} == expected
    assert rows(dev) == expected["math"] + expected["letters"]
    assert training.parts == TokenData(train, math).batches(Batching(2, 1, 4))[1].parts == {}
    assert not caplog.text  # A prepared folder's tokenizer and dev.bin are used, so they are not "left out".


@pytest.mark.parametrize("held_out", [False, True])
def test_the_evaluation_windows_do_not_depend_on_the_ranks_the_batch_sizes_or_the_seed(tmp_path, held_out):
    np.save(tmp_path / "a.npy", np.arange(400))
    np.save(tmp_path / "b.npy", np.arange(300, 400))
    data = TokenData(tmp_path / "a.npy", None if held_out else tmp_path / "b.npy", vocab_size=400, val_fraction=0.25)
    for size, micro, ranks, seed in [(1, 1, 1, 0), (5, 2, 3, 1), (64, 4, 2, 7)]:
        layouts = [Batching(size, micro, 8, seed, rank=rank, ranks=ranks) for rank in range(ranks)]
        found = [row for layout in layouts for row in rows(data.batches(layout, random_windows=True)[1])]
        assert sorted(found) == [list(range(start, start + 8)) for start in range(300, 392, 8)]


@pytest.mark.parametrize("chunk", [3, 2**20])
def test_documents_that_are_also_in_the_dev_data_are_reported(tmp_path, caplog, monkeypatch, chunk):
    monkeypatch.setenv("LADLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(overlap, "_CHUNK_TOKENS", chunk)
    train = write(tmp_path / "a.jsonl", "first", "in both", "almost the same", "also in both")
    dev = write(tmp_path / "b.jsonl", "almost the same!", "also in both", "both", "in both")
    clean = write(tmp_path / "c.jsonl", "new")
    for _ in range(2):
        caplog.clear()
        TokenData(train, f"{clean},{dev}").summary()
        (message,) = caplog.messages
        assert "b.jsonl: 2 of its 4 document(s) are also in the training data" in message and "document 2." in message


def test_a_large_token_file_is_not_read_to_look_for_dev_documents(tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO")
    text = write(tmp_path / "a.jsonl", "in both")
    prepare_folder(corpora_of(text), load_tokenizer("bytes"), tmp_path / "tokens")
    TokenData(tmp_path / "tokens", text).summary()
    assert "1 of its 1 document(s)" in caplog.text
    caplog.clear()
    monkeypatch.setattr(dataset, "_COMPARED_TOKENS", 10)
    TokenData(tmp_path / "tokens", text).summary()
    assert "Not checking" in caplog.text and "document(s)" not in caplog.text


def test_a_folder_with_splits_gives_its_train_split_to_training_and_its_test_split_to_evaluation(tmp_path, caplog):
    write(tmp_path / "train.jsonl", "abcd")
    write(tmp_path / "test.jsonl", "1234")
    training, dev = TokenData(tmp_path, tmp_path).batches(Batching(2, 1, 4))
    assert (rows(training), rows(dev)) == ([[*b"abcd"]], [[*b"1234"]]) and "leaving out test.jsonl" in caplog.text
    assert rows(TokenData(None, tmp_path, evaluation_only=True).batches(Batching(2, 1, 4))[1]) == [[*b"1234"]]


def test_the_text_tokenizer_serves_text_in_a_padded_vocabulary_and_is_not_loaded_for_token_files(tmp_path):
    folder = str(ROOT / "tests" / "formats" / "tokens-v1")
    data = TokenData(write(tmp_path / "a.jsonl", "to be"), vocab_size=512, text_tokenizer=folder)
    assert (data.tokenizer.name, data.vocab_size) == ("bpe", 512)
    np.save(tmp_path / "a.npy", np.arange(400))
    assert TokenData(tmp_path / "a.npy", vocab_size=512, text_tokenizer="./absent").tokenizer is None

import json

import numpy as np
import pytest

from libs.data import Batching, TokenData, corpora_of, load_tokenizer, prepare_folder, train_bpe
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
    _, dev = TokenData(train, f"{math},{tmp_path}/letters").batches(Batching(2, 1, 4))
    expected = {"math": [[*b"1234"], [*b"5678"]], "letters": [[*b"abcd"]]}
    assert {name: rows(part) for name, part in dev.parts.items()} == expected
    assert rows(dev) == expected["math"] + expected["letters"]
    assert TokenData(train, math).batches(Batching(2, 1, 4))[1].parts == {}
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


def test_prepare_holds_out_the_end_of_every_source_and_each_is_a_part(tmp_path):
    texts = {"web": ["a" * 29, "b" * 9], "math": ["1" * 59, "2" * 19], "code": ["{" * 29, "}" * 9]}
    paths = [str(write(tmp_path / f"{name}.jsonl", *documents)) for name, documents in texts.items()]
    prepare_folder(corpora_of(paths), load_tokenizer("bytes"), tmp_path / "tokens", val_fraction=0.25)
    training, dev = TokenData(tmp_path / "tokens").batches(Batching(2, 1, 1, shuffle=False))
    assert [row[0] for row in rows(training)] == [*b"a" * 29, 256, *b"1" * 59, 256, *b"{" * 29]
    found = {name: bytes(row[0] for row in rows(part)) for name, part in dev.parts.items()}
    assert found == {"web": b"b" * 9, "math": b"2" * 19, "code": b"}" * 9}
    losses = {"loss/web": 1.0, "loss/math": 2.0, "loss/code": 7.0}
    assert dev.summarise(losses, most_steps=1)["loss"] == pytest.approx(3.0)


def test_bits_per_byte_divide_the_nats_by_the_bytes_of_the_targets(tmp_path):
    text = write(tmp_path / "a.jsonl", "é" * 40, "é" * 24)
    tokenizer = train_bpe(corpora_of(text), 259)
    assert len(tokenizer.encode("é" * 40)) == 20
    dev = TokenData(text, text, tokenizer=tokenizer).batches(Batching(1, 1, 11))[1]
    assert dev.summarise({"loss": 2.0})["bpb"] == pytest.approx(2 * 33 / (31 * 4) / np.log(2))
    assert dev.summarise({"loss": 2.0}, most_steps=1)["bpb"] == pytest.approx(2 / 4 / np.log(2))


def test_a_row_that_leaves_out_what_was_read_has_true_targets_and_begins_a_document_there(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(201))
    data = TokenData(tmp_path / "a.npy", tokenizer="bytes", mask_documents=True)
    short, long = (data.batches(Batching(5, 5, length))[0] for length in (4, 16))
    long.order.seek(short.order.position(4))
    (micro,) = long[5].micro_batches
    gaps = micro["input_ids"].diff() != 1
    assert (micro["targets"] == micro["input_ids"] + 1).all() and gaps.any()
    assert ((micro["position_ids"][:, 1:] == 0) == gaps).all()

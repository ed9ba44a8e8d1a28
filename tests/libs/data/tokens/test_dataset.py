import json
import re
import shutil
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from libs.data import (
    Batching,
    TokenData,
    corpora_of,
    load_tokenizer,
    prepare_folder,
    train_bpe,
)
from libs.data.tokens import documents
from libs.data.tokens import writer as token_writer
from libs.data.tokens.files import TokenFile
from libs.data.tokens.tokenizer import TiktokenTokenizer
from libs.errors import UserError
from tests.launch import ROOT, on_ranks

IDS = np.arange(1000, 1401)  # 50 windows of 8, and each id says where it is.
IN_ORDER = Batching(global_batch_size=16, micro_batch_size=4, seq_len=8, shuffle=False)
SHUFFLED = replace(IN_ORDER, shuffle=True)


def raw(path, ids=IDS, header=()):
    padded = np.array([*header, *[0] * (256 - len(header))] if header else [], "<i4")
    path.write_bytes(padded.tobytes() + np.asarray(ids, "<u2").tobytes())
    return path


def windows(batch):
    """The rows that are not padding, each with its last target."""
    inputs, targets = (torch.cat([micro[key] for micro in batch.micro_batches]) for key in ("input_ids", "targets"))
    real = targets[:, 0] != -100
    assert (targets[~real] == -100).all() and torch.equal(inputs[real, 1:], targets[real, :-1])
    return torch.cat([inputs, targets[:, -1:]], dim=1)[real].tolist()


def epoch(batches):
    return [row for step in range(1, len(batches) + 1) for row in windows(batches[step])]


def train_batches(path, batching=IN_ORDER, vocab_size=2000, **options):
    return TokenData(path, vocab_size=vocab_size).batches(batching, **options)[0]


def all_ids(data):
    rows = epoch(data.batches(Batching(4096, 4096, 1, shuffle=False))[0])
    return [rows[0][0], *(row[1] for row in rows)]


def test_every_format_reads_the_same_and_no_header_is_trained_on(tmp_path):
    paths = [raw(tmp_path / "plain.bin"), raw(tmp_path / "no-suffix"), tmp_path / "shards"]
    paths.append(raw(tmp_path / "llmc.bin", header=(20240520, 1, len(IDS))))
    for name, array in {"u2": IDS.astype("<u2"), "i8": IDS, "big": IDS.astype(">u4"), "rows": IDS[None]}.items():
        np.save(tmp_path / f"{name}.npy", array)
        paths.append(tmp_path / f"{name}.npy")
    (tmp_path / "shards").mkdir()
    for number, part in zip((1, 2, 10), np.split(IDS, [101, 104]), strict=True):
        raw(tmp_path / "shards" / f"shard_{number}.bin", part, header=(20240520, 1, len(part)))
    for path in paths:
        assert epoch(train_batches(path)) == [IDS[start : start + 9].tolist() for start in range(0, 400, 8)], path


def test_ids_over_65535_round_trip(tmp_path):
    ranks = {bytes([byte]): 70_000 + byte for byte in range(256)}
    wide = TiktokenTokenizer("wide", ranks, r"[\s\S]", {"<|endoftext|>": 70_256})
    (tmp_path / "text.txt").write_text("abc")
    prepare_folder(corpora_of(tmp_path / "text.txt"), wide, tmp_path / "out")
    assert all_ids(TokenData(tmp_path / "out")) == [70_097, 70_098, 70_099, 70_256]


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: raw(path, [*IDS, 2000]), "token 401 has id 2000, outside the vocabulary size of 2000"),
        (lambda path: path.write_bytes(bytes(101)), "odd number of bytes"),
        (lambda path: raw(path, IDS[:8]), "has 8 tokens, fewer than one window"),
        (lambda path: path.touch(), "has no tokens"),
        (lambda path: raw(path, header=(20240520, 1, 999)), "says 999 tokens, but it holds 401"),
        (lambda path: raw(path, header=(20240520, 2, 401)), "version 2"),
        (lambda path: IDS.astype("<u4").tofile(path), "wider ids"),
        (lambda path: np.save(path, IDS * 1.0), "float64"),
        (lambda path: np.save(path, -IDS), "has id -1000"),
        (lambda path: np.save(path, np.array([print]), allow_pickle=True), "holds object"),
        (lambda path: path.write_bytes(b'LADLETOK{"version": 2}'), "format version 2"),
        (lambda path: path.write_bytes(b'LADLETOK{"version": 1}'), "did not finish"),
    ],
)
def test_a_bad_token_file_is_refused_by_name(tmp_path, write, cause):
    write(tmp_path / "bad.npy")
    with pytest.raises(UserError, match=rf"bad\.npy: .*{cause}"):
        train_batches(tmp_path / "bad.npy")


def test_an_id_that_the_sample_missed_is_refused_in_its_batch(tmp_path):
    ids = np.zeros(2**22, np.uint16)
    ids[5000] = 2000
    batches = train_batches(raw(tmp_path / "big.bin", ids), Batching(1, 1, 1000, shuffle=False))
    assert windows(batches[4])
    with pytest.raises(UserError, match="token 5,000 has id 2000"):
        batches[5]


def test_a_file_that_shrinks_under_a_run_is_refused(tmp_path):
    batches = train_batches(raw(tmp_path / "a.bin"))
    raw(tmp_path / "a.bin", IDS[:9])
    with pytest.raises(UserError, match="changed while"):
        batches[2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_on_a_sparse_100_gb_file(tmp_path):
    def resident_mib():
        return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024

    def growth():
        with open(tmp_path / "huge.bin", "wb") as file:
            file.truncate(100 * 10**9)
        before = resident_mib()
        batches = train_batches(tmp_path / "huge.bin", Batching(64, 64, 2048))
        tokens = sum(batches[step].tokens for step in range(1, 201))
        return resident_mib() - before, tokens

    ((grown, tokens),) = on_ranks(1, growth)
    (tmp_path / "huge.bin").unlink()
    assert grown < 30 < 2 * tokens / 2**20


@given(st.integers(1, 17), st.integers(1, 5), st.integers(1, 4), st.integers(1, 12), st.booleans(), st.booleans())
def test_ranks_and_micro_batches_only_divide_a_step(tmp_path_factory, size, micro, ranks, step, random, same_shape):
    path, batching = raw(tmp_path_factory.getbasetemp() / "ids.bin"), Batching(size, size, 8)
    whole = train_batches(path, batching, random_windows=random)[step]
    layouts = [replace(batching, micro_batch_size=micro, rank=rank, ranks=ranks) for rank in range(ranks)]
    parts = [train_batches(path, layout, random_windows=random, same_shape=same_shape)[step] for layout in layouts]
    assert [row for part in parts for row in windows(part)] == windows(whole)
    assert {part.tokens for part in parts} == {8 * len(windows(whole))}
    assert len({len(part.micro_batches) for part in parts}) == 1
    rows = {len(micro_batch["targets"]) for part in parts for micro_batch in part.micro_batches}
    assert rows == {micro} if same_shape else rows <= set(range(1, micro + 1))


def test_each_epoch_has_every_window_once_in_a_new_order(tmp_path):
    batches = train_batches(raw(tmp_path / "a.bin"), SHUFFLED)
    first, second = (
        [row[0] for step in steps for row in windows(batches[step])] for steps in ((1, 2, 3, 4), (5, 6, 7, 8))
    )
    assert sorted(first) == sorted(second) == list(range(1000, 1400, 8)) and first != second
    assert [batches[step].examples for step in (3, 4, 5)] == [16, 2, 16]


def test_random_windows_start_anywhere_that_fits(tmp_path):
    batches = train_batches(raw(tmp_path / "a.bin", IDS[:12]), SHUFFLED, random_windows=True)
    starts = Counter(row[0] for step in range(1, 26) for row in windows(batches[step]))
    assert sorted(starts) == [1000, 1001, 1002, 1003] and min(starts.values()) > 70


@pytest.mark.parametrize("random", [False, True])
def test_a_mix_follows_its_weights_and_not_its_sizes(tmp_path, random):
    mix = f"{raw(tmp_path / 'small.bin', range(30))}:3,{raw(tmp_path / 'large.bin')}:1"
    assert sum(row[0] < 1000 for row in windows(train_batches(mix, SHUFFLED, random_windows=random)[2])) == 12


def test_the_held_out_tail_is_never_trained_on(tmp_path):
    data = TokenData(raw(tmp_path / "a.bin"), vocab_size=2000, val_fraction=0.1)
    train, dev = data.batches(SHUFFLED, random_windows=True)
    assert max(row[-1] for step in range(1, 200) for row in windows(train[step])) == 1359
    assert [row[0] for row in epoch(dev)] == [1360, 1368, 1376, 1384, 1392]


def test_the_fingerprint_follows_the_tokens_and_the_weights_and_not_the_path(tmp_path):
    a, moved, edited = raw(tmp_path / "a.bin"), raw(tmp_path / "moved.bin"), raw(tmp_path / "b.bin", [*IDS[:-1], 0])
    found = [train_batches(path).fingerprint for path in (a, moved, edited, f"{a}:1,{edited}:1", f"{a}:1,{edited}:2")]
    assert found[0] == found[1] and len(set(found)) == 4


def test_text_and_records_become_documents_that_each_end(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "hi"}\n{"text": ""}\n{" Text ": "yo\\n"}\n')
    (tmp_path / "a.csv").write_text("id;TEXT\n1;hi\n2;yo\n")
    (tmp_path / "a.txt").write_bytes("hi<|endoftext|>yo\r\n<|endoftext|>\r\n".encode("utf-16"))
    for name, last in (("a.jsonl", b"yo\n"), ("a.csv", b"yo"), ("a.txt", b"yo\n")):
        assert all_ids(TokenData(tmp_path / name)) == [*b"hi", 256, *last, 256], name


def test_a_record_without_text_is_refused_or_counted_also_from_the_cache(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "hi"}\n{"body": "yo"}\n{"text": null}\n')
    with pytest.raises(UserError, match=r'a\.jsonl:2: has no "text" \(it has body\)'):
        TokenData(tmp_path / "a.jsonl")
    for _ in range(2):
        assert "2 bad record(s) skipped" in TokenData(tmp_path / "a.jsonl", skip_bad_records=True).summary()
    assert all_ids(TokenData(tmp_path / "a.jsonl", text_column="body", skip_bad_records=True)) == [*b"yo", 256]


def test_long_text_cut_up_for_the_workers_gets_the_tokens_of_the_whole(tmp_path, monkeypatch):
    # The text differs between Python's versions, and each of these small pieces needs a word to end at.
    text = re.sub(r"(.*\n){3}", r"\g<0>a word\n", documents.builtin_text()[:40_000])
    (tmp_path / "a.txt").write_text(f"{text}<|endoftext|>{text}", "utf-8")
    (tmp_path / "a.jsonl").write_text(2 * (json.dumps({"text": text}) + "\n"))
    tokenizer = train_bpe(corpora_of(tmp_path / "a.txt"), 500)
    for module in (documents, token_writer):
        monkeypatch.setattr(module, "PIECE_CHARS", 1000)
    for name in ("a.txt", "a.jsonl"):
        assert all_ids(TokenData(tmp_path / name, tokenizer=tokenizer)) == 2 * [*tokenizer.encode(text), 499]


def test_the_cache_is_keyed_by_the_data_and_the_tokenizer(tmp_path, monkeypatch):
    path = tmp_path / "a.txt"
    path.write_text("abab abab")
    assert all_ids(TokenData(path)) == [*b"abab abab", 256]
    assert len(all_ids(TokenData(path, tokenizer="bpe", vocab_size=258))) == 6
    path.write_text("cdcd cdcd")
    assert all_ids(TokenData(path)) == [*b"cdcd cdcd", 256]
    monkeypatch.setattr(token_writer, "tokenize", None)
    assert all_ids(TokenData(path)) == [*b"cdcd cdcd", 256]


def test_bytes_by_default_in_a_large_vocabulary_get_a_warning(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("words")
    TokenData(tmp_path / "a.txt", vocab_size=50_304)
    assert "use 257 of the 50304 ids" in caplog.text


def test_no_path_means_the_built_in_text():
    data = TokenData(None)
    assert bytes(windows(data.batches(IN_ORDER)[0][1])[0]) == documents.builtin_text().encode()[:9]


def test_a_prepared_folder_brings_its_tokenizer_and_dev_set_wherever_it_moves(tmp_path):
    (tmp_path / "a.txt").write_text("one two three four " * 50)
    corpora = corpora_of(tmp_path / "a.txt")
    tokenizer = train_bpe(corpora, 262)
    _, dev_file = prepare_folder(corpora, tokenizer, tmp_path / "out", val_fraction=0.2)
    data = TokenData(shutil.move(tmp_path / "out", tmp_path / "moved"))
    assert data.tokenizer.fingerprint == tokenizer.fingerprint
    assert len(epoch(data.batches(IN_ORDER)[1])) == (dev_file.tokens - 1) // 8
    with pytest.raises(UserError, match="written with the tokenizer bpe"):
        TokenData(tmp_path / "moved", tokenizer="bytes")


def test_data_whose_ids_could_disagree_is_refused(tmp_path):
    tokens, text = raw(tmp_path / "train_0.bin"), tmp_path / "text" / "a.txt"
    text.parent.mkdir()
    text.write_text("words")
    for paths, options, cause in [
        ((tokens,), {}, "Give --vocab_size"),
        ((tokens, text), {"vocab_size": 2000}, "must get the same ids"),
        ((tokens,), {"tokenizer": "bpe", "vocab_size": 2000}, "tokenized already"),
        ((text,), {"vocab_size": 200}, "less than the 257 ids"),
        ((text, f"{text}:2"), {}, "takes no weights"),
    ]:
        with pytest.raises(UserError, match=cause):
            TokenData(*paths, **options)


def test_the_stored_sample_of_token_format_1_still_opens():
    data = TokenData(ROOT / "tests" / "formats" / "tokens-v1")
    assert TokenFile.open(ROOT / "tests" / "formats" / "tokens-v1" / "train.bin").header["version"] == 1
    assert data.tokenizer.decode(all_ids(data)) == "to be, or not to be<|endoftext|>"
    assert data.tokenizer.signature != load_tokenizer("bytes").signature

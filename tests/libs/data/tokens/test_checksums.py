import shutil
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from libs.data import Batching, TokenData, corpora_of, load_tokenizer, prepare_folder, saved_tokenizer
from libs.data.tokens import files as token_files
from libs.data.tokens.checksums import table_path
from libs.data.tokens.files import TokenFile
from libs.data.tokens.verify import verify_tokens
from libs.data.tokens.writer import finish_header, write_tokens
from libs.errors import UserError
from tests.launch import ROOT

FORMATS = ROOT / "tests" / "formats"


def prepared(folder, chars):
    (folder / "a.txt").write_bytes(np.random.default_rng(0).integers(97, 123, chars, np.uint8).tobytes())
    prepare_folder(corpora_of(folder / "a.txt"), load_tokenizer("bytes"), folder / "out", val_fraction=0.1)
    return folder / "out"


def flip(path, position):
    with open(path, "r+b") as file:
        file.seek(position)
        (byte,) = file.read(1)
        file.seek(position)
        file.write(bytes([byte ^ 1]))


@given(st.lists(st.sampled_from([0, 1, 100, 4095, 4096, 4097, 9000]), max_size=6))
def test_the_table_has_each_blocks_crc_however_the_ids_arrive(tmp_path_factory, sizes):
    path = tmp_path_factory.getbasetemp() / "table.bin"
    write_tokens(path, [np.arange(size) % 251 for size in sizes], load_tokenizer("bytes"))
    finish_header(path, load_tokenizer("bytes"))
    data = path.read_bytes()[1024:]
    expected = [zlib.crc32(data[start : start + 8192]) for start in range(0, len(data), 8192)]
    assert np.frombuffer(table_path(path).read_bytes()[16:], "<u4").tolist() == expected


def test_one_changed_byte_anywhere_in_a_token_file_is_found(tmp_path):
    train = prepared(tmp_path, 10_000) / "train.bin"
    size = train.stat().st_size
    for position in [*range(1024), *range(1024, size, 997), size - 1]:
        flip(train, position)
        for check in (TokenData, verify_tokens):
            with pytest.raises(UserError, match=r"train\.bin"):
                check(train)
        flip(train, position)
    assert [line.partition(": ")[2] for line in verify_tokens(train.parent)] == [
        "intact, 1,001 tokens.",
        "intact, 9,000 tokens.",
        "intact.",
    ]


def test_a_large_file_is_not_read_at_the_start_but_a_damaged_block_is_never_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "_VERIFIED_AT_START_BYTES", 0)
    monkeypatch.setattr(token_files, "_SAMPLES", 4)
    train = prepared(tmp_path, 200_000) / "train.bin"
    flip(train, 1024 + 2 * 20_500)
    batches = TokenData(train).batches(Batching(1, 1, 1000, shuffle=False))[0]
    assert batches[20].tokens == 1000
    with pytest.raises(UserError, match="damaged: the ids between tokens 16,384 and 24,576"):
        batches[21]


def test_a_token_file_is_verified_without_its_table_and_a_damaged_table_is_named(tmp_path):
    train = prepared(tmp_path, 10_000) / "train.bin"
    flip(table_path(train), 17)
    for check in (TokenData, verify_tokens):
        with pytest.raises(UserError, match=r"\.train\.bin\.checksums: is damaged"):
            check(train)
    table_path(train).unlink()
    assert TokenData(train).vocab_size == 257
    flip(train, 5000)
    with pytest.raises(UserError, match="do not match their checksum"):
        TokenData(train)


def test_one_changed_byte_anywhere_in_a_saved_tokenizer_is_found(tmp_path):
    folder = shutil.copytree(FORMATS / "tokens-v1-checksums", tmp_path / "copy")
    for name, step in (("ladle_tokenizer.json", 1), ("ranks.tiktoken", 97)):
        file = folder / "tokenizer" / name
        for position in range(0, file.stat().st_size, step):
            flip(file, position)
            with pytest.raises(UserError):
                saved_tokenizer(folder)
            flip(file, position)
    flip(folder / "tokenizer" / "ranks.tiktoken", 0)
    flip(folder / "dev.bin", 1024)
    with pytest.raises(UserError, match=r"dev\.bin: is damaged.*\n.*ranks\.tiktoken: is damaged"):
        verify_tokens(folder)


def test_the_stored_sample_with_checksums_still_opens():
    data = TokenData(FORMATS / "tokens-v1-checksums")
    files = [TokenFile.open(FORMATS / "tokens-v1-checksums" / name) for name in ("train.bin", "dev.bin")]
    ids = [token for file in files for token in file.read([(0, file.tokens)])[0]]
    assert data.tokenizer.decode(ids) == "to be, or not to be<|endoftext|>"
    assert all(file.has_block_checksums for file in files)


def test_a_token_file_from_before_checksums_is_verified_by_its_digest(tmp_path):
    folder = shutil.copytree(FORMATS / "tokens-v1", tmp_path / "copy")
    assert "intact" in verify_tokens(folder)[0] and "no checksums" in verify_tokens(folder)[1]
    flip(folder / "train.bin", 1024)
    assert "Either it is damaged" in verify_tokens(folder)[0]

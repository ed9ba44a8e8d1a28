import bz2
import contextlib
import datetime
import gzip
import json
import lzma
import pickle
import random
import tarfile

import numpy as np
import pytest
from xopen import zstd

from libs.data import BadRecords, corpora_of, parse_sources, read_json, read_records
from libs.errors import UserError

ROWS = [{"text": f"Row {number}: é 🙂\n  indented\n", "answer": "x"} for number in range(300)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


def records(path):
    return [record.data for record in read_records(path)]


def documents(path):
    return [piece.text for corpus in corpora_of(path) for piece in corpus.pieces()]


def assert_reads_as_rows(path):
    assert records(path) == ROWS
    assert documents(path) == [row["text"] for row in ROWS]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_gives_the_records_and_the_text_of_the_plain_one(tmp_path, suffix):
    compress = COMPRESSORS[suffix]
    (tmp_path / f"a.jsonl.{suffix}").write_bytes(compress(LINES[:5000]) + compress(LINES[5000:]))
    assert_reads_as_rows(tmp_path / f"a.jsonl.{suffix}")
    (tmp_path / f"a.csv.{suffix}").write_bytes(compress(b"text,n\nhi,1\n"))
    assert records(tmp_path / f"a.csv.{suffix}") == [{"text": "hi", "n": "1"}]
    (tmp_path / "book").write_bytes(compress(b"Once upon a time"))
    assert documents(tmp_path / "book") == ["Once upon a time"]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_that_is_cut_short_is_never_read_in_part(tmp_path, suffix):
    (tmp_path / f"a.jsonl.{suffix}").write_bytes(COMPRESSORS[suffix](LINES)[:-20])
    with pytest.raises(UserError, match="cut short or damaged"):
        list(read_records(tmp_path / f"a.jsonl.{suffix}", BadRecords(skip=True)))


@pytest.mark.parametrize("writer", ["new_stream", "new_file"])
def test_both_arrow_formats_are_read(tmp_path, writer):
    pyarrow = pytest.importorskip("pyarrow")
    table = pyarrow.Table.from_pylist(ROWS)
    with getattr(pyarrow.ipc, writer)(tmp_path / "shard", table.schema) as file:
        file.write_table(table)
    assert_reads_as_rows(tmp_path / "shard")
    (tmp_path / "cut.arrow").write_bytes((tmp_path / "shard").read_bytes()[:-500])
    with pytest.raises(UserError, match="not a whole Arrow file"):
        records(tmp_path / "cut.arrow")


def test_save_to_disk_folders_are_read_without_their_metadata_caches_or_other_splits(tmp_path):
    datasets = pytest.importorskip("datasets")
    train, other = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list([{"text": "held out"}])
    train.save_to_disk(tmp_path / "one", num_shards=3)
    datasets.load_from_disk(tmp_path / "one").map(lambda row: {"text": "cached"})
    assert list((tmp_path / "one").glob("cache-*.arrow"))
    datasets.DatasetDict(train=train, test=other, hard=other).save_to_disk(tmp_path / "dict")
    for path in ("one", "one/*", "dict", "dict/train"):
        assert_reads_as_rows(f"{tmp_path}/{path}")
    assert records(f"{tmp_path}/dict@hard") == [{"text": "held out"}]
    assert parse_sources(tmp_path / "dict", split="validation")[0].files[0].parent.name == "test"
    datasets.DatasetDict(en=train, fr=other).save_to_disk(tmp_path / "languages")
    with pytest.raises(UserError, match=r"no train split \(splits found: en, fr\)"):
        records(tmp_path / "languages")


def test_objects_that_arrow_stores_as_json_are_objects_again(tmp_path):
    pyarrow = pytest.importorskip("pyarrow", minversion="19")
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "tool_calls": [1]}]
    column = pyarrow.ListArray.from_arrays([0, 2], pyarrow.array(map(json.dumps, messages), pyarrow.json_()))
    table = pyarrow.table({"messages": column})
    with pyarrow.ipc.new_stream(tmp_path / "a.arrow", table.schema) as file:
        file.write_table(table)
    assert records(tmp_path / "a.arrow") == [{"messages": messages}]


def test_an_excel_sheet_is_read_and_other_sheets_are_named(tmp_path, caplog):
    workbook = pytest.importorskip("openpyxl").Workbook()
    workbook.create_sheet("Notes").append(["Ask before sharing"])
    workbook.create_sheet("Blank")
    for row in (["My questions"], [], list(ROWS[0]), *(list(row.values()) for row in ROWS)):
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    assert_reads_as_rows(tmp_path / "a.xlsx")
    assert next(read_records(tmp_path / "a.xlsx")).line == 4
    assert 'To use "Notes", save each' in caplog.text


def test_an_excel_cell_is_the_text_that_the_sheet_shows(tmp_path):
    cells = [(3.1, "0.00"), (7, "000"), (0.25, "0%"), (3.14159, "0.00"), (12.0, "General"), (True, "General")]
    cells += [(datetime.date(2020, 1, 2), "yyyy-mm-dd"), (None, "General")]
    workbook = pytest.importorskip("openpyxl").Workbook()
    workbook.active.append(["question", "answer"])
    for row, (value, number_format) in enumerate(cells, start=2):
        workbook.active.append(["q", value])
        workbook.active.cell(row, 2).number_format = number_format
    workbook.save(tmp_path / "a.xlsx")
    expected = ["3.10", "007", "25%", "3.14159", "12", "TRUE", "2020-01-02", ""]
    assert [row["answer"] for row in records(tmp_path / "a.xlsx")] == expected


BINARIES = {
    "random": random.Random(0).randbytes(5000),
    "short": random.Random(1).randbytes(100),
    "zeros": bytes(5000),
    "high bytes": bytes(range(128, 256)) * 20,
    "uint16": np.arange(30, 3000, dtype="<u2").tobytes(),
    "int64": np.arange(3000).tobytes(),
    "floats": np.linspace(0, 1, 999, dtype="<f4").tobytes(),
    "pickle": pickle.dumps(ROWS),
    "old pickle": pickle.dumps(ROWS, protocol=2),
    "png": b"\x89PNG\r\n\x1a\n" + bytes(50),
    "tar": tarfile.TarInfo("a.jsonl").tobuf() + LINES,
    "compressed": gzip.compress(random.Random(2).randbytes(5000)),
}


@pytest.mark.parametrize("kind", BINARIES)
def test_a_binary_file_is_never_blamed_on_its_encoding(tmp_path, kind):
    for name in ("a.jsonl", "a.csv", "a.txt", "a.dat"):
        (tmp_path / name).write_bytes(BINARIES[kind])
        for read in (records, documents, read_json):
            with pytest.raises(UserError, match=r"binary|pickle|image|tar archive") as error:
                read(tmp_path / name)
            assert not any(word in str(error.value).lower().rpartition(name)[2] for word in ("utf", "encoding"))


@pytest.mark.parametrize(
    ("text", "encoding"), [("café\n", "cp1252"), ("你好，世界。\n" * 99, "gbk")], ids=["1252", "gbk"]
)
def test_text_in_a_code_page_is_not_called_binary(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match="Save it as UTF-8"):
        documents(tmp_path / "a.txt")


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_changed_byte_in_a_compressed_file_is_refused_or_changes_no_record(tmp_path, suffix):
    data = bytearray(COMPRESSORS[suffix](LINES))
    for position in range(0, len(data), 23):
        (tmp_path / f"a.jsonl.{suffix}").write_bytes(
            data[:position] + bytes([data[position] ^ 255]) + data[position + 1 :]
        )
        with contextlib.suppress(UserError):
            assert records(tmp_path / f"a.jsonl.{suffix}") == ROWS or suffix == "zst"  # Its checksum is optional.

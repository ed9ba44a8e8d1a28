import csv
import gzip
import io
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from libs.data import BadRecords, read_records
from libs.data.files import records, tables
from libs.errors import UserError

ROWS = [
    {"question": 'Où est "ça", alors; vite?', "answer": "line one\nline two"},
    {"question": "a\u2028b\x85c", "answer": "12"},
    {"question": "🙂 | x", "answer": "tab\there"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(rows, delimiter=",", **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


FORMS = {
    "lines.jsonl": LINES,
    "lines.txt": LINES,
    "lines.json": LINES,
    "no-last-newline.jsonl": LINES.rstrip("\n"),
    "blank-lines.jsonl": "\n \n" + LINES.replace("\n", "  \n\n"),
    "commas.jsonl": LINES.replace("\n", ",\n"),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "comma.csv": as_csv(ROWS),
    "semicolon.CSV": as_csv(ROWS, ";"),
    "tab.tsv": as_csv(ROWS, "\t"),
    "bar.csv": as_csv(ROWS, "|"),
    "quoted.csv": as_csv(ROWS, quoting=csv.QUOTE_ALL),
    "excel-hint.csv": "sep=;\n" + as_csv(ROWS, ";"),
    "title.csv": "Questions, as of May\n\n" + as_csv(ROWS, ";"),
    "padded-title.csv": "Questions,\n,\n" + as_csv(ROWS) + ",\n,\n",
    "spaces.csv": as_csv(ROWS).replace("question,answer", " question , answer "),
    "index-column.csv": as_csv([{"": index} | row for index, row in enumerate(ROWS)]),
    "repeated-header.csv": as_csv(ROWS[:1]) + as_csv(ROWS[1:]),
}
SAVERS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def read(folder, name, content, bad=None):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_records(folder / name, bad))


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_records(tmp_path, name):
    for saver, save in SAVERS.items():
        found = read(tmp_path, name + ".gz" * (saver == "gzip"), save(FORMS[name]))
        assert [record.data for record in found] == ROWS, saver


def test_parquet_gives_the_same_records(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "shard", row_group_size=2)
    assert [(record.line, record.data) for record in read_records(tmp_path / "shard")] == list(enumerate(ROWS, 1))
    with pytest.raises(UserError, match="not a whole Parquet file"):
        read(tmp_path, "cut.parquet", (tmp_path / "shard").read_bytes()[:-9])


def test_a_folder_and_a_glob_give_the_same_records(tmp_path):
    (tmp_path / "README.md").write_text("About this data")
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    for number, row in zip((1, 2, 10), ROWS, strict=True):
        (tmp_path / f"part-{number}.jsonl").write_text(json.dumps(row))
    for path in (tmp_path, f"{tmp_path}/part-*"):
        assert [record.data for record in read_records(path)] == ROWS


CELLS = st.text(st.sampled_from('ab é,;\t|"\n\u2028{}[]\\'), min_size=1, max_size=12).map(lambda text: f"x{text}x")
TABLES = st.lists(st.fixed_dictionaries({"prompt": CELLS, "completion": CELLS}), min_size=1, max_size=5)


@given(TABLES, st.sampled_from(",;\t|"), st.sampled_from(list(SAVERS.values())), st.booleans())
def test_any_table_survives_a_spreadsheet(tmp_path_factory, rows, separator, save, titled):
    text = f"Title{separator}\n" * titled + as_csv(rows, separator)
    assert [record.data for record in read(tmp_path_factory.getbasetemp(), "any.csv", save(text))] == rows


@given(TABLES, st.sampled_from([None, 0, 2]), st.integers(1, 40))
def test_an_array_reads_the_same_wherever_its_blocks_end(tmp_path_factory, rows, indent, block):
    rows = [row | {"n": [1.5e-7, True, None]} for row in rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_BLOCK_CHARS", block)
        found = read(tmp_path_factory.getbasetemp(), "any.json", json.dumps(rows, indent=indent))
    assert [record.data for record in found] == rows


@given(st.sampled_from(list(FORMS)), st.integers(0, 400), st.binary(max_size=4), st.integers(0, 30))
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path_factory, name, at, junk, lost):
    data = FORMS[name].encode()
    at %= len(data)
    try:
        found = read(tmp_path_factory.getbasetemp(), name, data[:at] + junk + data[at + lost :])
    except UserError as error:
        assert name in str(error)
    else:
        assert json.dumps([record.data for record in found], ensure_ascii=False).encode()


def test_headings_over_groups_of_columns_are_not_the_header(tmp_path):
    (record,) = read(tmp_path, "a.csv", "Text,,Marks\nquestion,answer,score\nWhy?,So.,1\n")
    assert record.data == {"question": "Why?", "answer": "So.", "score": "1"}


def test_an_empty_file_is_reported(tmp_path, caplog):
    assert read(tmp_path, "a.jsonl", "\n") == [] and "a.jsonl has no records" in caplog.text


def test_one_column_of_prose_is_not_cut_at_its_punctuation(tmp_path):
    rows = [{"text": text} for text in ("Well; it rained", "Then, later; it stopped", "So; there")]
    assert [record.data for record in read(tmp_path, "prose.csv", as_csv(rows))] == rows


@pytest.mark.parametrize(
    ("name", "lines"), [("blank-lines.jsonl", [3, 5, 7]), ("array.jsonl", [2, 6, 10]), ("title.csv", [4, 6, 7])]
)
def test_a_record_knows_the_line_where_it_starts(tmp_path, name, lines):
    assert [record.line for record in read(tmp_path, name, FORMS[name])] == lines


@pytest.mark.parametrize(
    ("name", "second", "cause"),
    [
        ("a.jsonl", b'{"a": 1', "not valid JSON"),
        ("a.jsonl", b"[1, 2]", "must be an object"),
        ("a.jsonl", b'{"a": "caf\xe9"}', "not UTF-8"),
        ("a.jsonl", b'{"a": "\\ud83d"}', "emoji is cut"),
        ("a.jsonl", b'{"a":' * 65 + b"1" + b"}" * 65, "nested over the limit"),
        ("a.jsonl", b'{"a":' + b"[" * 200_000, "nested over the limit"),
        ("a.json", b"17,", "must be an object"),
        ("a.csv", b"1,2,3", "3 cell"),
        ("a.csv", b"1", "1 cell"),
        ("a.csv", b"```", "Markdown fence"),
        ("a.csv", b"caf\xe9,2", "not UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_record_is_refused_with_its_place_or_skipped_and_counted(tmp_path, name, second, cause):
    first, last = {"a.jsonl": (b'{"a": 1}',) * 2, "a.json": (b"[", b'{"a": 1}]'), "a.csv": (b"a,b", b"1,2")}[name]
    data = b"\n".join([first, second, last])
    with pytest.raises(UserError, match=f"{name}:2: .*{cause}.*--skip_bad_records"):
        read(tmp_path, name, data)
    bad = BadRecords(skip=True)
    assert read(tmp_path, name, data, bad)[-1].line == 3
    assert bad.count == 1 and f"{name}:2" in bad.examples[0]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.json", '[{"a": 1},\n{"a": 2}', "no closing bracket"),
        ("a.json", '[{"a": 1},\n{"a": oops}, {"a": 3}]', ":2: is not valid JSON"),
        ("a.csv", 'a,b\n1,"open\n2,3\n', ":2: a quoted cell"),
        ("a.csv", "a,A\n1,2\n", 'column "a" twice'),
        ("a.csv", "```csv\na,b\n1,2\n```\n", ":1: .*Markdown fence"),
        ("a.xlsx", b"PK\x03\x04...", "Excel workbook"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_damage_that_hides_other_records_is_never_skipped(tmp_path, name, data, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, name, data, BadRecords(skip=True))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"a": "'), ("a.json", '[{"a": "'), ("a.csv", "a,b\n1,")])
def test_an_endless_record_is_refused_in_the_memory_of_the_limit(tmp_path, monkeypatch, name, start):
    for module in (records, tables):
        monkeypatch.setattr(module, "MAX_RECORD_CHARS", 2**16)
    (tmp_path / name).write_text(start + "x" * 2**24)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="over the limit"):
            list(read_records(tmp_path / name))
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()

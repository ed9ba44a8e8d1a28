import copy
import csv
import io
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from libs.data import corpora_of, read_records
from libs.data.files.records import parse_file
from libs.errors import UserError

MESSAGES = [
    {"role": "user", "content": 'It\'s "quoted",\n\\ array([1]) None é', "tool_calls": None},
    {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "tags": ["a", "b"], "x": [1.0, -2.5]}] * 2},
]


def read(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return [record.data for record in read_records(folder / name)]


CELLS = st.text(st.sampled_from(' \t\nx",'), max_size=8).flatmap(lambda text: st.sampled_from([f"x{text}", f"{text}x"]))


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(["\n", "\r\n"]))
def test_a_quoted_cell_keeps_its_indentation_and_line_ends(tmp_path_factory, rows, line_end):
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator=line_end).writerows([("prompt", "completion"), *rows])
    found = read(tmp_path_factory.getbasetemp(), "a.csv", text.getvalue())
    assert [tuple(row.values()) for row in found] == rows


def test_only_spaces_outside_quotes_are_removed(tmp_path):
    text = 'a,b,c\n one , "  say ""hi""  \r\n" ,x\n'.replace('" ,x', '",x ') + '1,2,"  3\n"  \n'
    assert read(tmp_path, "a.csv", text) == [
        {"a": "one", "b": '  say "hi"  \r\n', "c": "x"},
        {"a": "1", "b": "2", "c": "  3\n"},
    ]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    ("text", "first"),
    [
        (",text\n0,one\n1,two\n", {"text": "one"}),
        (",body\n0,one two three four five\n1,two\n", {"body": "one two three four five"}),
        ("text,\none,x\ntwo,y\n", {"text": "one"}),
        ("question,,answer\nWhy,x,So\nHow,y,Thus\n", {"question": "Why", "answer": "So"}),
        (",q,,a\n0,Why,x,So\n1,How,y,Thus\n", {"q": "Why", "a": "So"}),
        ("question,answer,\nWhy,So,note\nHow,Thus,\n", {"question": "Why", "answer": "So"}),
    ],
)
def test_an_unnamed_column_does_not_cost_the_header(tmp_path, caplog, separator, text, first):
    found = read(tmp_path, "a.csv", text.replace(",", separator))
    assert len(found) == 2 and found[0] == first
    assert ("has no name" in caplog.text) == ("x," in text or ",x" in text or "note" in text)


def test_the_users_own_column_names_find_the_header_under_group_headings(tmp_path):
    (tmp_path / "a.csv").write_text("Words,,Marks\nask,reply,score\nWhy,So,1\n")
    ((_, data),) = parse_file(tmp_path / "a.csv", expected=["ask", "reply"])
    assert data == {"ask": "Why", "reply": "So", "score": "1"}


@pytest.mark.parametrize("through_arrow", [False, True])
def test_a_list_of_messages_as_pandas_writes_it_is_that_list(tmp_path, through_arrow):
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    rows = [{"messages": MESSAGES, "prompt": MESSAGES, "answer": "[{'name': 'Bob', 'role': 'CEO'}]"}]
    frame = pyarrow.Table.from_pylist(rows).to_pandas() if through_arrow else pandas.DataFrame(rows)
    (row,) = read(tmp_path, "a.csv", frame.to_csv())
    assert json.loads(row["messages"]) == row["prompt"] == MESSAGES
    assert row["answer"] == rows[0]["answer"]
    assert [piece.text for piece in corpora_of(tmp_path / "a.csv", "prompt")[0].pieces()] == [str(frame.prompt[0])]


def test_a_list_of_messages_as_json_is_that_list_and_other_json_is_text(tmp_path):
    text, answer = io.StringIO(), '[{"name": "Bob", "role": "CEO"}]'
    csv.writer(text).writerows([("prompt", "completion"), (json.dumps(MESSAGES, indent=1), answer)])
    assert read(tmp_path, "a.csv", text.getvalue()) == [{"prompt": MESSAGES, "completion": answer}]


def test_code_in_a_cell_stays_text(tmp_path):
    cell = "[{'role': 'user', 'content': str(1)}]"
    assert read(tmp_path, "a.csv", f'messages\n"{cell}"\n') == [{"messages": cell}]


@pytest.mark.parametrize(
    "rows",
    [
        [('"Hello', "one"), ("plain", "two"), ('a 5"', "three")],
        [("one", '"Hello'), ("two", 'a 5"'), ("three", "plain")],
        [('"Hello" he said', "one"), ("two", '"never closed'), ("three", "plain")],
        [('"one', 'two"'), ("three", 'in "the" middle')],
    ],
)
def test_a_stray_quote_in_a_tsv_merges_no_rows(tmp_path, rows):
    (tmp_path / "a.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in [("question", "answer"), *rows]))
    found = [(record.line, tuple(record.data.values())) for record in read_records(tmp_path / "a.tsv")]
    assert found == list(enumerate(rows, start=2))


def test_a_tsv_that_quotes_its_cells_keeps_them_whole(tmp_path):
    rows = [("one\ntwo", 'say "hi"'), ("code", "def f():\n\treturn 1"), ("a\tb", "c\n\nd")]
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows([("question", "answer"), *rows])
    assert [tuple(row.values()) for row in read(tmp_path, "a.tsv", text.getvalue())] == rows


@pytest.mark.parametrize("text", ['{"a": 3.10, "b": 2.5}', '[{"a": 3.10, "b": 2.5}]'])
def test_a_json_number_remembers_its_spelling_and_is_still_that_number(tmp_path, text):
    (row,) = read(tmp_path, "a.json", text)
    for same in (row, pickle.loads(pickle.dumps(row)), copy.deepcopy(row)):
        assert same["a"].spelling == "3.10" and json.dumps(same) == '{"a": 3.1, "b": 2.5}'
    assert read(tmp_path, "a.csv", "a,b\n3.10,007\n") == [{"a": "3.10", "b": "007"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"text": "hi"}\n"\x1b[2J"\n'),
        ("a.jsonl", '{"\\u001b[2J": "hi"}\n'),
        ("a.csv", "\x1b[2J title\ntext,\x1b[2J,\x1b[2J\n1,2,3\n"),
    ],
)
def test_a_message_never_has_the_datas_control_characters_raw(tmp_path, caplog, name, text):
    caplog.set_level("INFO")
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=r"\\x1b\[2[Jj]") as error:
        list(corpora_of(tmp_path / name)[0].pieces())
    assert "\x1b" not in str(error.value) + "".join(caplog.messages)

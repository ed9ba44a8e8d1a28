import gzip
import json
import math
import time

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from libs.data import read_json, read_text, read_yaml
from libs.data.files.text_files import MAX_NESTING, MAX_YAML_CHARS
from libs.errors import UserError

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
WORDS = st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]), max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.sampled_from("abc"), children),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "file"

    def save(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@given(VALUES, st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n", "\r"]), st.booleans())
def test_json_and_yaml_read_the_same_however_they_were_saved(saved, value, encoding, newline, zipped):
    document = {"key": value}
    for read, text in (
        (read_json, json.dumps(document, indent=1, ensure_ascii=False)),
        (read_yaml, yaml.dump(document)),
    ):
        data = text.replace("\n", newline).encode(encoding)
        assert read(saved(gzip.compress(data) if zipped else data)) == document


def test_a_code_page_is_refused_with_its_line_rather_than_guessed(saved):
    with pytest.raises(UserError, match=r"file:2: byte 0xe9 is not UTF-8.*Windows-1252"):
        read_text(saved("one\ncafé\n".encode("cp1252")))


@pytest.mark.parametrize(
    ("data", "cause"),
    [("text".encode("utf-16")[:-1], "not valid utf-16"), (gzip.compress(b"text" * 99)[:-9], "cut short")],
    ids=["utf-16", "gzip"],  # A gzip header holds the time, and pytest's workers must agree on the ids.
)
def test_a_file_that_is_cut_short_is_refused(saved, data, cause):
    with pytest.raises(UserError, match=cause):
        read_text(saved(data))


def test_a_missing_file_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match=r"absent\.json: cannot be read"):
        read_json(tmp_path / "absent.json")


def test_an_exponent_in_yaml_is_a_number(saved):
    assert read_yaml(saved("a: 1e-5\nb: 3E4\nc: '1e-5'")) == {"a": 1e-5, "b": 3e4, "c": "1e-5"}


def test_no_break_spaces_from_a_web_page_serve_as_yamls_own(saved):
    assert read_yaml(saved("a:\xa01\nb:\n\xa0\xa0c: x\xa0y")) == {"a": 1, "b": {"c": "x\xa0y"}}


def test_a_nan_in_json_is_not_taken_for_a_repeated_key(saved):
    assert math.isnan(read_json(saved('{"a": NaN}'))["a"])


def test_raw_yaml_keeps_scalars_as_they_were_typed(saved):
    expected = {"a": "007", "b": "1.10", "c": "no", "d": "", "e": "x#y"}
    assert read_yaml(saved("a: 007\nb: 1.10\nc: no\nd:\ne: x#y"), raw=True) == expected


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (read_json, '{"a": 1,\n"a": 2}', '"a" is given twice'),
        (read_json, '{"a": 1,\n}', "remove the comma"),
        (read_json, '{\n// note\n"a": 1}', ":2: .*remove the comment"),
        (read_json, "{'a': 1}", "double quotes"),
        (read_json, '{"a": True}', "lower case"),
        (read_json, " ", "empty"),
        (read_json, "```json\n{}\n```", "Markdown fence"),
        (read_yaml, "```yaml\na: 1\n```", "Markdown fence"),
        (read_yaml, "a: 1\na: 2", ':2: the key "a" is given twice'),
        (read_yaml, "a:\n\tb: 1", ":2: .*tab"),
        (read_yaml, 'a: "C:\\data"', "single quotes"),
        (read_yaml, "a: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_slip_is_refused_with_its_cause(saved, read, text, cause):
    with pytest.raises(UserError, match=cause):
        read(saved(text))


@pytest.mark.parametrize("read", [read_json, read_yaml])
def test_nesting_is_read_up_to_the_limit_and_refused_past_it(saved, read):
    assert read(saved("[" * MAX_NESTING + "]" * MAX_NESTING))
    for depth in (MAX_NESTING + 1, 100_000):
        with pytest.raises(UserError, match="nested over the limit"):
            read(saved("[" * depth + "]" * depth))


def test_yaml_aliases_work_but_cannot_multiply_without_end(saved):
    assert read_yaml(saved("a: &x {k: 1}\nb: {<<: *x, j: 2}"))["b"] == {"k": 1, "j": 2}
    lists = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20))
    merges = "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(25))
    started = time.process_time()
    for text in (lists, merges, "&a [*a]"):
        with pytest.raises(UserError, match="over the limit"):
            read_yaml(saved(text))
    assert time.process_time() - started < 2


def test_a_large_file_is_not_parsed_as_yaml(saved):
    with pytest.raises(UserError, match="over the limit"):
        read_yaml(saved("#" * (MAX_YAML_CHARS + 1)))

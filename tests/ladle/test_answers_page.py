"""`ladle report` on the output of `ladle generate`."""

import html
import json

import pytest

from ladle.commands import main
from libs.finetuning.answering.file import AnswerFile
from tests.launch import ROOT

SAMPLE = ROOT / "tests/formats/answers_v1.jsonl"
MARKUP = '</pre><script>alert("{{ 1 + 1 }}")</script>'


def page_of(file, tmp_path):
    main(["report", str(file), "--output", str(tmp_path / "page.html")])
    return (tmp_path / "page.html").read_text()


def test_a_file_of_version_1_is_shown_with_its_summary_and_can_be_continued(tmp_path):
    page = page_of(SAMPLE, tmp_path)
    for text in ("Better than the baseline: 1", "The same reward as the baseline: 1", "Skipped: 1", "+0.500", "-5.853"):
        assert text in page
    (copy := tmp_path / "copy.jsonl").write_bytes(SAMPLE.read_bytes()[:-5])
    assert "it has 2 of its 3 rows" in page_of(copy, tmp_path)
    file = AnswerFile(copy, json.loads(SAMPLE.read_text().splitlines()[0])["ladle"])
    file.close()
    assert file.rows == 2


def test_text_stays_text(tmp_path):
    first = json.loads(SAMPLE.read_text().splitlines()[0])
    first |= dict.fromkeys(["record", "prompt", "reference"], MARKUP)
    first |= {"completions": [MARKUP], "baseline_completions": [MARKUP], f"rewards/{MARKUP}": [1]}
    first["ladle"] |= {"checkpoint": MARKUP, "baseline": MARKUP}
    (tmp_path / "out.jsonl").write_text(json.dumps(first))
    page = page_of(tmp_path / "out.jsonl", tmp_path)
    assert "<script" not in page and html.unescape(page).count(MARKUP) == 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"prompt": "a"}\n', "out.jsonl:1: this is not a row"),
        ("", "no complete row"),
        (SAMPLE.read_text().replace('"format_version": 1', '"format_version": 2'), "Upgrade Ladle"),
    ],
    ids=["other file", "empty", "newer"],
)
def test_another_file_is_refused(tmp_path, capsys, text, message):
    (tmp_path / "out.jsonl").write_text(text)
    with pytest.raises(SystemExit):
        page_of(tmp_path / "out.jsonl", tmp_path)
    assert message in capsys.readouterr().err

from libs.data import builtin_text
from libs.data.builtin import builtin_task


def test_the_text_is_prose_and_code_and_always_the_same():
    text = builtin_text()
    assert text == builtin_text() and 2_000_000 <= len(text) < 2_500_000
    assert 'The "while" statement' in text and "\nimport sys\n" in text


def test_the_task_hides_each_answer_and_repeats_none():
    records = builtin_task(60)
    assert records[:20] == builtin_task(20)
    assert len({record["prompt"] for record in records}) == len({record["completion"] for record in records}) == 60
    assert all("def " in record["prompt"] and record["completion"] not in record["prompt"] for record in records)

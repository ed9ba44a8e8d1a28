"""`ladle report FILE`: the output of `ladle generate` as one HTML page, with the two models' answers side by side."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from ladle.pages import render_page
from libs.errors import UserError
from libs.finetuning.answering.file import read_rows
from libs.finetuning.answering.summary import BASELINE, difference_of, summarize
from libs.training.run.file import STAMP_KEY
from libs.training.run.logs.samples import answer_texts
from libs.training.run.metrics import Row

_SHOWN_ROWS = 500
_BETTER, _WORSE, _SAME = (f"{word} the baseline" for word in ("Better than", "Worse than", "The same reward as"))
_OTHER, _SKIPPED = "Answers", "Skipped"


def render_answers(file: Path) -> bytes:
    """The file is only read, so it may be unfinished."""
    shown: dict[str, list[Row]] = defaultdict(list)
    counts: Counter[str] = Counter()
    stamp: dict[str, Any] = {}
    for row in read_rows(file):
        stamp = stamp or row.get(STAMP_KEY, {})
        counts[section := _section_of(row)] += 1
        if counts[section] <= _SHOWN_ROWS:
            shown[section].append(row)
    if not counts:
        raise UserError(f"{file} has no complete row as `ladle generate` writes them.")

    summary = summarize(read_rows(file))
    sides = {"": stamp.get("checkpoint", "Model")}
    if f"{BASELINE}new_tokens" in summary:
        sides[BASELINE] = stamp.get("baseline", "Baseline")
    names = [name for name in summary if name.partition("/")[0] == "reward" or name.startswith("pass@")]
    return render_page(
        "answers.html",
        title=file.name,
        answer_texts=answer_texts,
        stamp=stamp,
        summary=summary,
        sides=sides,
        figures=[*names, *["truncated"] * ("truncated" in summary)],
        sections=[(name, counts[name], shown[name]) for name in (_BETTER, _WORSE, _SAME, _OTHER) if counts[name]],
        skipped=shown[_SKIPPED],
    )


def _section_of(row: Row) -> str:
    if (difference := difference_of(row)) is None:
        return _OTHER if row["completions"] else _SKIPPED
    return _BETTER if difference > 0 else _WORSE if difference < 0 else _SAME

"""Reading multiple-choice files. The prompts are those of lm-evaluation-harness's tasks hellaswag, arc and mmlu."""

import re
from string import ascii_uppercase
from typing import Any, NamedTuple

from libs.data import parse_sources
from libs.data.files.records import parse_file
from libs.data.files.sources import source_names
from libs.errors import UserError, printable

_LAYOUTS = (
    "Use HellaSwag's keys (activity_label, ctx_a, ctx_b, endings, label), ARC's (question, choices with text and "
    "label, answerKey) or MMLU's (question, choices, answer, and optionally subject)"
)


class Question(NamedTuple):
    prompt: str
    choices: list[str]
    answer: int
    where: str


def read_questions(paths: str) -> dict[str, list[Question]]:
    """The questions of each source in `paths`, by the source's name."""
    sources, found = parse_sources(paths, split="validation"), dict[str, list[Question]]()
    for name, source in zip(source_names(sources), sources, strict=True):
        if source.weight is not None:
            raise UserError(f"--choice_path: {source.name} has a weight. Each file is scored alone, so leave it out.")
        found[name] = [_question(data, f"{file}:{line}") for file in source.files for line, data in parse_file(file)]
        if not found[name]:
            raise UserError(f"--choice_path: {source.name} has no questions.")
    return found


def _question(record: dict[str, Any] | str, where: str) -> Question:
    """A score on fewer questions would not be the benchmark's, so no flag skips a bad record."""
    try:
        if isinstance(record, str):  # The reader's own complaint.
            raise ValueError(record)
        return Question(*_parse(record), where)
    except (KeyError, ValueError) as error:
        cause = f"has no {error}. {_LAYOUTS}" if isinstance(error, KeyError) else str(error)
        raise UserError(printable(f"{where}: {cause.rstrip('.')}.")) from None


def _parse(record: dict[str, Any]) -> tuple[str, list[str], int]:
    if "endings" in record:
        topic, first, second = (_text(record, key) for key in ("activity_label", "ctx_a", "ctx_b"))
        choices = [_without_markup(ending) for ending in _texts(record, "endings")]
        prompt = _without_markup(f"{topic}: {first} {second.capitalize()}")
        return prompt, choices, _index(record, "label", list(range(len(choices))))
    if isinstance(table := record["choices"], dict):
        choices, labels = _texts(table, "text"), table["label"]
        if not isinstance(labels, list) or len(labels) != len(choices):
            raise ValueError("its choices need one label for each text")
        return f"Question: {_text(record, 'question')}\nAnswer:", choices, _index(record, "answerKey", labels)
    choices = _texts(record, "choices")
    if len(choices) > len(ascii_uppercase):
        raise ValueError(f"has {len(choices)} choices, and MMLU's layout names them by letter, so at most 26")
    letters = list(ascii_uppercase[: len(choices)])
    subject = _text(record, "subject").replace("_", " ") if record.get("subject") else None
    lines = [f"The following are multiple choice questions (with answers) about {subject}.\n"] if subject else []
    lines += [_text(record, "question").strip(), *map("{}. {}".format, letters, choices), "Answer:"]
    labels = letters if record["answer"] in letters else list(range(len(choices)))
    return "\n".join(lines), letters, _index(record, "answer", labels)


def _text(record: dict[str, Any], key: str) -> str:
    if not isinstance(record[key], str):
        raise ValueError(f"its {key} should be text")
    return record[key]


def _texts(record: dict[str, Any], key: str) -> list[str]:
    values = record[key]
    if not isinstance(values, list) or len(values) < 2 or not all(isinstance(value, str) for value in values):
        raise ValueError(f"its {key} should be a list of two or more texts")
    return values


def _index(record: dict[str, Any], key: str, labels: list[Any]) -> int:
    names, given = list(map(str, labels)), str(record[key]).removesuffix(".0")  # A spreadsheet may write 2 as 2.0.
    if given not in names:
        raise ValueError(f'its {key} "{given[:40]}" is not one of {", ".join(names)[:80]}. Use a split with answers')
    return names.index(given)


def _without_markup(text: str) -> str:
    """HellaSwag's texts from WikiHow have tags such as [title] and [step]."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

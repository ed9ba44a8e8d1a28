"""Relation extraction: turning OpenNRE records into prompts and answers, and scoring predictions with micro-F1.

A record names two entities in a sentence, the head "h" and the tail "t", and the relation between them:

    {"text": "Ann lives in Oslo", "h": {"pos": [0, 3]}, "t": {"pos": [13, 17]}, "relation": "lives_in"}

"pos" counts characters. A record may have "token", a list of words, in place of "text", and then "pos" counts words.

The prompts are the files in prompts/. The text before the sentence is the same in every example, and packed examples
share such a prefix. So listing all the relations there costs almost no compute.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from libs.data import (
    BadRecords,
    RecordError,
    cache_entry,
    file_form,
    parse_sources,
    plain_keys,
    read_json,
    read_records,
    read_text,
    stamp_files,
)
from libs.errors import UserError, check_format_version

NEGATIVE_LABELS = {"na", "other", "others", "no_relation"}
SAVED_NAME = "relations.json"

_VERSION = 1
_PROMPTS = Path(__file__).parent / "prompts"
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PLACEHOLDERS = ("relations", "sentence", "marked_sentence", "head", "tail")
_WHOLE = re.compile(r"-?[0-9]{1,9}(\.0)?")
_RECORDS_SNIFFED = 10


@dataclass(frozen=True)
class RelationTask:
    """Turns a relation record into a prompt and an answer, as `ChatData`'s `convert`. Other records stay unchanged."""

    prompt: str
    labels: tuple[str, ...]

    @classmethod
    def of(cls, data_path: str | None, prompt: str = "listed", split: str = "train") -> "RelationTask | None":
        """The task whose labels are the relations in `data_path`, or None if no file there has relation records."""
        sources = parse_sources(data_path, split=split, log=False) if data_path else []
        files = [file for source in sources for file in source.files if _holds_relations(file)]
        return cls(_read_prompt(prompt), _labels_in(files)) if files else None

    @classmethod
    def load(cls, folder: str | Path) -> "RelationTask | None":
        """The task that `save` left in a run's folder, so that evaluation uses the prompt that training used."""
        path = Path(folder, SAVED_NAME)
        if not path.is_file():
            return None
        saved = read_json(path)
        check_format_version(saved.get("version") if isinstance(saved, dict) else None, _VERSION, path)
        return cls(saved["prompt"], tuple(saved["labels"]))

    def save(self, folder: str | Path) -> None:
        Path(folder, SAVED_NAME).write_text(json.dumps({"version": _VERSION, **asdict(self)}, indent=2))

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        fields = plain_keys(record)
        if not _is_relation(fields):
            return record
        label = relation_of(record)
        sentence, offsets = _sentence(fields)
        (head, head_span), (tail, tail_span) = (_entity(fields, key, sentence, offsets) for key in "ht")
        values = {
            "relations": "\n".join(self.labels),
            "sentence": sentence,
            "marked_sentence": _bracketed(sentence, {head_span, tail_span}),
            "head": head,
            "tail": tail,
        }
        # Replace all placeholders in one pass, so that braces in the sentence are not taken for placeholders.
        prompt = _PLACEHOLDER.sub(lambda match: values[match[1]], self.prompt)
        return {"prompt": prompt, "completion": label, "label": label}


def relation_of(record: dict[str, Any]) -> str:
    label = plain_keys(record).get("relation")
    if not (isinstance(label, str) and label.strip()):
        raise RecordError('"relation" must be the name of a relation')
    return label.strip()


def score(gold: Sequence[str], predicted: Sequence[str]) -> dict[str, Any]:
    """Micro-F1 over every relation but the negative class, and the same figures for each relation."""
    correct = Counter(label for label, guess in zip(gold, predicted, strict=True) if label == guess)
    counts = (correct, Counter(predicted), Counter(gold))
    labels = sorted(label for label in {*gold, *predicted} if label.lower() not in NEGATIVE_LABELS)
    total = _figures(*(sum(count[label] for label in labels) for count in counts))
    return {
        "micro_f1": total["f1"],
        "precision": total["precision"],
        "recall": total["recall"],
        "per_relation": {label: _figures(*(count[label] for count in counts)) for label in labels},
    }


def score_table(scores: dict[str, Any]) -> Table:
    table = Table("relation", "precision", "recall", "F1", "examples", box=None)
    for column in table.columns[1:]:
        column.justify = "right"
    for label, figures in scores["per_relation"].items():
        rates = (f"{figures[key]:.3f}" for key in ("precision", "recall", "f1"))
        table.add_row(Text(label), *rates, str(figures["support"]))
    support = sum(figures["support"] for figures in scores["per_relation"].values())
    rates = (f"{scores[key]:.3f}" for key in ("precision", "recall", "micro_f1"))
    table.add_row("micro average", *rates, str(support), style="bold")
    return table


def _figures(correct: int, predicted: int, gold: int) -> dict[str, float]:
    return {
        "precision": correct / max(predicted, 1),
        "recall": correct / max(gold, 1),
        "f1": 2 * correct / max(predicted + gold, 1),
        "support": gold,
    }


def _is_relation(fields: dict[str, Any]) -> bool:
    """Two of the three keys are enough. A record that lacks one is then refused, and not trained as plain text."""
    return len(fields.keys() & {"relation", "h", "t"}) >= 2


def _holds_relations(file: Path) -> bool:
    if file_form(file) == "text":
        return False
    records = islice(read_records([file], BadRecords(skip=True)), _RECORDS_SNIFFED)
    return any(_is_relation({key.strip().lower(): None for key in record.data}) for record in records)


def _labels_in(files: list[Path]) -> tuple[str, ...]:
    def build(folder: Path) -> None:
        labels = set()
        for record in read_records(files, BadRecords(skip=True)):
            with suppress(RecordError):  # The bad record is reported, with its line, when it is tokenized.
                labels.add(relation_of(record.data))
        (folder / "labels.json").write_text(json.dumps(sorted(labels)))

    return tuple(read_json(cache_entry("relations", [_VERSION, stamp_files(files)], build) / "labels.json"))


def _read_prompt(name: str) -> str:
    shipped = {path.stem: path for path in sorted(_PROMPTS.glob("*.txt"))}
    path = shipped.get(name, Path(name).expanduser())
    if not path.is_file():
        raise UserError(f"--relation_prompt {name}: is neither a file nor one of {', '.join(shipped)}.")
    prompt = read_text(path).strip()
    used = set(_PLACEHOLDER.findall(prompt))
    if unknown := sorted(used.difference(_PLACEHOLDERS)):
        raise UserError(f"{path}: {{{unknown[0]}}} is not one of {{{'}, {'.join(_PLACEHOLDERS)}}}.")
    if not used & {"sentence", "marked_sentence"}:
        raise UserError(f"{path}: the prompt never shows the sentence. Add {{sentence}} or {{marked_sentence}}.")
    return prompt


def _sentence(fields: dict[str, Any]) -> tuple[str, list[int] | None]:
    """The sentence. For a list of words, also the character offset of each word and of the position after the last."""
    if isinstance(fields.get("text"), str):
        return fields["text"], None
    words = fields.get("token")
    if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
        raise RecordError('a relation record needs "text", a string, or "token", a list of words')
    words = [word.strip() for word in words]
    return " ".join(words), [0, *accumulate(len(word) + 1 for word in words)]


def _entity(fields: dict[str, Any], key: str, sentence: str, offsets: list[int] | None) -> tuple[str, tuple[int, int]]:
    """An entity's name, and its span in characters."""
    entity = plain_keys(fields[key]) if isinstance(fields.get(key), dict) else {}
    span = entity.get("pos")
    if not (isinstance(span, list) and len(span) == 2 and all(_WHOLE.fullmatch(str(end)) for end in span)):
        raise RecordError(f'"{key}" must be {{"name": ..., "pos": [start, stop]}}')
    start, stop = (int(float(end)) for end in span)
    size, unit = (len(sentence), "characters") if offsets is None else (len(offsets) - 1, "words")
    if not 0 <= start < stop <= size:
        raise RecordError(f'"{key}" has pos {span}, which is no span of its {size} {unit}')
    if offsets is not None:
        start, stop = offsets[start], offsets[stop] - 1
    return str(entity.get("name") or sentence[start:stop]), (start, stop)


def _bracketed(sentence: str, spans: set[tuple[int, int]]) -> str:
    # Insert from the end, so that earlier offsets stay valid. Where two spans touch, "]" comes before "[".
    marks = [(start, 1, "[") for start, _ in spans] + [(stop, 0, "]") for _, stop in spans]
    for at, _, mark in sorted(marks, reverse=True):
        sentence = sentence[:at] + mark + sentence[at:]
    return sentence

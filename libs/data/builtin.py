"""The default training data, made at run time from Python's standard library, so that no download is needed.

The data is the same on every run with one version of Python, and differs a little between versions.
"""

import ast
import random
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from libs.data.shuffling import permute

_TEXT_CHARS = 2_000_000
_MAX_FUNCTION_CHARS = 400
_PACKAGES = ("asyncio", "collections", "email", "http", "importlib", "logging", "unittest", "urllib", "xml")
_CHATTER = (
    "Sure! Here it is: {}",
    "{} I hope this helps!",
    "The first line could be: {}",
    "{} Let me know if you want more.",
)
_WORDS = [
    *("apple", "river", "chair", "cloud", "horse", "bread", "stone", "window", "garden", "pencil", "tiger", "ocean"),
    *("candle", "forest", "button", "lemon", "train", "mirror", "rabbit", "island", "coffee", "bridge", "flower"),
    *("hammer", "planet", "guitar", "winter", "basket", "doctor", "castle", "monkey", "silver", "engine", "pillow"),
]


def builtin_text() -> str:
    """About 2 MB of text for pretraining: topics of Python's language reference, and the source of its modules."""
    from pydoc_data.topics import topics

    documents = sorted(set(topics.values()))
    chars = sum(map(len, documents))
    for source in _sources():
        if chars >= _TEXT_CHARS:
            break
        documents.append(source)
        chars += len(source)
    # Shuffled, so that the end of the text, which --val_fraction holds out, resembles the rest.
    order = permute(np.arange(len(documents)), len(documents), 0, 0, 0)
    return "\n\n".join(documents[index] for index in order)


def builtin_task(count: int = 1000) -> list[dict[str, str]]:
    """Up to `count` prompt/completion records for fine-tuning.

    The prompt shows a short function without its docstring, and the completion is the docstring's first line. No two
    records have the same function or the same completion.
    """
    records: dict[str, dict[str, str]] = {}
    seen = set()
    for source in _sources():
        for code, summary in _documented_functions(source):
            if code not in seen and summary not in records:
                seen.add(code)
                prompt = f"Write the first line of this function's docstring.\n\n{code}"
                records[summary] = {"prompt": prompt, "completion": summary}
        if len(records) >= count:
            break
    return list(records.values())[:count]


def builtin_pairs(count: int = 600) -> list[dict[str, str]]:
    """Preference pairs on the prompts of `builtin_task`. The chosen answer is the docstring's real first line.

    The rejected one has one of two faults: it describes another function, or it wraps the right line in chatter.
    """
    records, pairs = builtin_task(count), []
    for index, record in enumerate(records):
        wanted = record["completion"]
        rejected = records[index - 1]["completion"] if index % 3 == 0 else _CHATTER[index % 4].format(wanted)
        pairs.append({"prompt": record["prompt"], "chosen": wanted, "rejected": rejected})
    return pairs


def builtin_prompts(count: int = 2000) -> list[dict[str, Any]]:
    """Questions for learning from a reward: which word of a short list is the second.

    Three worked examples come before each question, so that even a very small model sometimes answers in one word.
    """
    draw, answers = random.Random(0), dict[str, str]()
    while len(answers) < 3 + count:
        words = draw.sample(_WORDS, draw.randint(3, 5))
        answers[f"What is the second word? {', '.join(words)}"] = words[1]
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in answers.items()]
    examples = [message for chat in chats[:3] for message in chat]
    return [{"prompt": [*examples, question], "answer": answer["content"]} for question, answer in chats[3:]]


def _sources() -> Iterator[str]:
    root = Path(sysconfig.get_path("stdlib"))
    paths = [path for folder in (".", *_PACKAGES) for path in sorted((root / folder).glob("[a-z]*.py"))]
    paths = [path for path in paths if path.name != "sitecustomize.py"]  # That file differs between machines.
    order = permute(np.arange(len(paths)), len(paths), 0, 0, 0)
    return (paths[index].read_text("utf-8", errors="replace") for index in order)


def _documented_functions(source: str) -> Iterator[tuple[str, str]]:
    lines = source.split("\n")
    nodes = ast.parse(source).body
    methods = [node for parent in nodes if isinstance(parent, ast.ClassDef) for node in parent.body]
    for node in nodes + methods:
        if not isinstance(node, ast.FunctionDef) or len(node.body) < 2:
            continue
        summary = (ast.get_docstring(node) or "").partition("\n")[0].strip()
        if not summary.endswith(".") or len(summary.split()) < 3:
            continue
        docstring = node.body[0]
        kept = lines[node.lineno - 1 : docstring.lineno - 1] + lines[docstring.end_lineno : node.end_lineno]
        code = textwrap.dedent("\n".join(line for line in kept if line.strip()))
        if len(code) <= _MAX_FUNCTION_CHARS:
            yield code, summary


def blank_records() -> list[dict[str, int]]:
    """For an environment or an agent that makes up its own tasks."""
    return [{"index": index} for index in range(1000)]

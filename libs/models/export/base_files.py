"""Copying the base model's files into an export, and editing a copied JSON file without reformatting it."""

import json
import logging
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from libs.data import read_json, read_text
from libs.models.download import ADAPTER_CONFIG
from libs.models.pretrained import Pretrained
from libs.models.weight_files import is_weight_file, model_files

logger = logging.getLogger(__name__)

CARD_FILE, RUN_FILE, METRICS_FILE = "README.md", "run.yaml", "metrics.jsonl"

# What Ladle and transformers' Trainer write beside a model. These files describe the base's training, not ours.
_TRAINING_RECORDS = (
    *(
        RUN_FILE,
        METRICS_FILE,
        "finished",
        "sample.txt",
        "result.json",
        "report.html",
        "README-[0-9]*.md",
        "relations.json",
    ),
    *("checkpoints", "profile", "tensorboard", "wandb", "ladle_tokenizer.json"),
    *("checkpoint-*", "trainer_state.json", "*_results.json", "events.out.tfevents.*", "*.log", "slurm-*.out"),
)


def copy_base_files(base: Pretrained, folder: Path, skip: Collection[str] = ()) -> None:
    """Copy the base's files into `folder`, except its weights and `skip`. The log names each other file left out."""
    replaced = {file.name for file in model_files(base.folder)} | {"model.safetensors.index.json", CARD_FILE, *skip}
    left_out: dict[str, list[str]] = {}
    for path in sorted(base.folder.iterdir()):
        if path.name in replaced or folder.resolve().is_relative_to(path.resolve()):
            continue
        if reason := _reason_to_leave_out(path):
            left_out.setdefault(reason, []).append(path.name + "/" * path.is_dir())
            continue
        # The files in the Hugging Face cache are links, and may be read-only. Their contents alone are copied.
        for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
            target = folder / file.relative_to(base.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
    if left_out:
        groups = (f"{', '.join(map(ascii, names))} ({reason})" for reason, names in left_out.items())
        logger.info("Not copied from %s: %s.", base.name, "; ".join(groups))


@contextmanager
def editing_json(path: Path) -> Iterator[dict[str, Any]]:
    """Gives the file's content to change, or {} if there is no file. The file is rewritten only if it changed."""
    before, content = (read_json(path), read_json(path)) if path.exists() else ({}, {})
    yield content
    if content != before:
        text = read_text(path) if path.exists() else "{\n  }\n"
        indent = re.match(r"\s*\{\r?\n([ \t]*)", text)
        changed = json.dumps(content, indent=indent[1] if indent else None, ensure_ascii=text.isascii())
        path.write_text(changed + "\n" * text.endswith("\n"), encoding="utf-8")


def _reason_to_leave_out(path: Path) -> str | None:
    if (path.name.startswith(".") and path.name != ".gitattributes") or path.name == "__pycache__":
        return "hidden files and caches"
    if not (path.is_file() or path.is_dir()):
        return "unreadable"
    # A folder goes as a whole: beside old weights, such as Llama's original/, are the configs for those weights.
    names = [path.name, *(inner.name for inner in path.rglob("*"))]
    if any(fnmatch(name, pattern) for name in names for pattern in _TRAINING_RECORDS):
        return "records of earlier training"
    if any(is_weight_file(name) or name == ADAPTER_CONFIG for name in names):
        return "old weights"
    return None

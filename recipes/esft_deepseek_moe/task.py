"""The two data sets of an ESFT run: the task's examples, and general ones that show what the model forgets.

Training can mix the two. Expert scores and validation losses are always computed on one of them at a time.
"""

import json
import logging
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from config import Settings
from libs.data import Batch, Batches, Batching, ChatData, Examples, builtin_text, cache_entry
from libs.parallel import Mesh
from toy import HELD_OUT_CHARS, open_base

logger = logging.getLogger(__name__)

_GENERAL_HELD_OUT_SHARE, _GENERAL_EVALUATED = 0.1, 32


class Task:
    """The training batches, and the validation batches of the task and of the general data."""

    def __init__(self, settings: Settings, tokenizer: Any, batching: Batching) -> None:
        self.settings = settings
        self.data = ChatData(settings.chat_options(settings.train_dataset), tokenizer)
        logger.info("%s", self.data.summary())
        general_train, general_dev, general = _general_examples(settings, tokenizer)
        if settings.general_dataset:
            logger.info(
                "The general data%s:\n%s", "" if general_train else " (only validated on)", general[0].summary()
            )
        self._all_data = [self.data, *general]
        train = self.data.train.mixed(general_train, settings.general_weight) if general_train else self.data.train
        in_order = replace(batching, shuffle=False)
        self.batches = train.batches(batching)
        self.held_out: dict[str, Batches] = {"general": general_dev.head(_GENERAL_EVALUATED).batches(in_order)}
        """The validation batches: "general" and, if the task has validation data, "task"."""
        if self.data.dev:
            self.held_out["task"] = self.data.dev.batches(in_order)

    def require_vocabulary(self, size: int) -> None:
        """Raises a `UserError` if the task or the general data has a token that `size` embedding rows lack."""
        for data in self._all_data:
            data.require_vocabulary(size)


def scoring_sample(examples: Examples, tokens: int, rows: int, seed: int, mesh: Mesh) -> Batch:
    """One batch of examples, drawn by `seed`, that has about `tokens` tokens in all."""
    count = min(len(examples), max(1, round(tokens / examples.mean_length)))
    return examples.batches(Batching(count, rows, examples.seq_len, seed, True, mesh.dp.rank, mesh.dp.size))[1]


def with_batch_in_examples(settings: Settings, mesh: Mesh) -> Settings:
    """Converts --full_micro_batches, which counts full rows of tokens, into a batch size in examples."""
    if not settings.full_micro_batches:
        return settings
    tokenizer = open_base(settings.base_model_path, mesh, toy_steps=0, weights=False).tokenizer
    examples = ChatData(settings.chat_options(settings.train_dataset), tokenizer).train
    if settings.general_weight and (general := _general_examples(settings, tokenizer)[0]):
        examples = examples.mixed(general, settings.general_weight)
    steps = max(1, round(settings.full_micro_batches * settings.seq_len / examples.mean_length))
    return settings.model_copy(update={"gradient_accumulation_steps": steps, "full_micro_batches": None})


def _general_examples(settings: Settings, tokenizer: Any) -> tuple[Examples | None, Examples, list[ChatData]]:
    """The general examples to train on (None if --general_weight is 0), those to validate on, and their data sets.

    The validation examples do not depend on the weight, so runs with different weights can be compared.
    """

    def load(path: str, held_out: float = 0, overlong: str = settings.overlong) -> ChatData:
        options = settings.chat_options(
            path, dev_path=None, val_set_size=held_out, columns={}, random_concat_ratio=0.0, overlong=overlong
        )
        return ChatData(options, tokenizer)

    if settings.general_dataset:
        data = load(settings.general_dataset, _GENERAL_HELD_OUT_SHARE)
        assert data.dev is not None
        return data.train if settings.general_weight else None, data.dev, [data]
    # Passages of the built-in text, short enough to fit --seq_len even at one token for each character.
    size = min(500, settings.seq_len // 2)
    folder = cache_entry("passages", [sys.version, size, HELD_OUT_CHARS], lambda folder: _write_passages(folder, size))
    train = load(str(folder / "train.jsonl"), overlong="cut") if settings.general_weight else None
    dev = load(str(folder / "dev.jsonl"), overlong="cut")
    return train.train if train else None, dev.train, [train, dev] if train else [dev]


def _write_passages(folder: Path, size: int) -> None:
    text = builtin_text()
    for name, part in (("train", text[:-HELD_OUT_CHARS]), ("dev", text[-HELD_OUT_CHARS:])):
        passages = (part[start : start + size] for start in range(0, len(part) - size + 1, size))
        lines = (json.dumps({"text": passage}) + "\n" for passage in passages if passage.strip())
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")

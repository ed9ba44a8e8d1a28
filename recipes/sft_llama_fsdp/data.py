"""This recipe's data: conversations, prompts with answers, plain text, and relation records (see relations.py)."""

from contextlib import suppress
from typing import Any

from config import Settings
from libs.data import ChatData
from libs.errors import UserError
from libs.finetuning import ModelSource
from relations import RelationTask


def load_data(settings: Settings, tokenizer: Any) -> tuple[ChatData, RelationTask | None]:
    """The tokenized training and validation data. If it has relation records, also the task that poses them."""
    task = RelationTask.of(settings.data_path, settings.relation_prompt)
    if task is None and settings.asks_about_relations:
        raise UserError(
            f"{settings.data_path} is no relation file, which --relation_prompt and --max_per_relation are for. "
            'Its records need "relation", "h" and "t".'
        )
    options = settings.chat_options(
        settings.data_path, max_per_label=settings.max_per_relation, keep_prompts=bool(settings.reward)
    )
    return ChatData(options, tokenizer, convert=task), task


def trained_task(source: ModelSource) -> RelationTask | None:
    """The prompt and the relations that a model was trained with, or None if it was not trained on relations."""
    task = RelationTask.load(source.run_dir) if source.run_dir else None
    if task is None and source.checkpoint:  # A run saves its task only when it finishes, so read its data again.
        with suppress(UserError):  # The data may have moved, or may be on another machine.
            task = RelationTask.of(source.settings.data_path, source.run_settings.get("relation_prompt", "listed"))
    return task

"""Write a run or a checkpoint as a transformers model or a LoRA adapter, or merge an adapter into its base model.

This is `ladle export`, plus one file: a model that was trained on relations keeps its prompt and its list of
relations, which evaluate.py needs.
"""

from pathlib import Path

from data import trained_task
from libs.finetuning import ExportFlags, ModelSource, run_export
from libs.training import main


def export(flags: ExportFlags) -> None:
    run_export(flags, add_files=save_relation_task)


def save_relation_task(source: ModelSource, folder: Path) -> None:
    if task := trained_task(source):
        task.save(folder)


if __name__ == "__main__":
    main(export, ExportFlags)

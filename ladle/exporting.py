"""Write a run, a checkpoint or an adapter as a folder that transformers, peft and servers can load.

A full fine-tune or a pretrained model becomes a transformers model. A LoRA run becomes a peft adapter or, with --merge,
a whole model. An ESFT run is always merged into its base model, because transformers cannot load an ESFT adapter.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ladle.child import run_child
from ladle.recipes import RECIPES
from libs.finetuning import ExportFlags, ModelSource, run_export
from libs.models import HubRepository
from libs.training.run.kind import OtherRecipeError

PRETRAINING = {"gpt": "pretrain_gpt", "picotron": "picotron_tp"}
"""The recipe of each kind of run whose model only that recipe's model.py can build."""


def export(flags: ExportFlags) -> None:
    try:
        run_export(flags)
    except OtherRecipeError as other:
        if PRETRAINING.get(str(other.kind)) != other.recipe:  # A copy of the recipe may have changed the model.
            raise
        _export_with(other.recipe, **flags.model_dump(exclude_defaults=True, exclude={"push_to_hub"}))
        if flags.push_to_hub:
            HubRepository(flags.push_to_hub).upload(flags.output_dir)


@contextmanager
def opened(path: str, base_model: str | None, trust_remote_code: bool) -> Iterator[ModelSource]:
    """`ModelSource.open`, which here also opens a pretraining run, from an export that lasts as long as the block."""
    with tempfile.TemporaryDirectory(prefix="ladle-") as scratch:
        try:
            source = ModelSource.open(path, base_model, trust_remote_code)
        except OtherRecipeError as other:
            if other.kind not in PRETRAINING:
                raise
            folder = f"{scratch}/model"
            recipe = str(RECIPES / PRETRAINING[other.kind])
            _export_with(recipe, checkpoint=path, output_dir=folder, trust_remote_code=trust_remote_code)
            source = ModelSource.open(folder, base_model, trust_remote_code)
            source.kind = other.kind
        yield source


def _export_with(recipe: str, **flags: Any) -> None:
    with tempfile.TemporaryDirectory(prefix="ladle-") as scratch:
        run_child([recipe, "export", *(f"--{name}={value}" for name, value in flags.items())], Path(scratch))

"""Refusing a run whose model only another recipe's code can build. A run records its kind: see `run_kind`."""

import shlex
from pathlib import Path

from libs.errors import UserError
from libs.training.checkpoints.checkpoint import CHECKPOINTS, Checkpoint, open_checkpoint
from libs.training.run.file import RUN_FILE, read_run_file

FINETUNING_KINDS = ("sft", "dpo", "grpo", "distill", "reward", "esft")
"""The runs that train a transformers model, which `ModelSource` builds."""


class OtherRecipeError(UserError):
    """`path` is a run of the kind `kind`, which the recipe called `recipe` trained."""

    def __init__(self, path: Path, kind: str | None, recipe: str) -> None:
        self.kind, self.recipe = kind, recipe
        script, flag = f"ladle run {shlex.quote(recipe)}", f"--checkpoint {shlex.quote(str(path))}"
        export = "ladle export" if kind in FINETUNING_KINDS else f"{script} export"
        super().__init__(
            f"{path} is a run of another recipe, {recipe}, and this script cannot build its model.\n"
            f"To write it as a transformers model: {export} {flag} --output_dir NEW_FOLDER"
            + f"\nTo generate text with it: {script} sample {flag} --prompt TEXT"
            * (kind in ("gpt", "picotron"))
        )


def require_kind(path: str | Path, *kinds: str) -> None:
    """If `path` is a run's folder, or lies in its checkpoints/, refuse it unless the run is of one of `kinds`."""
    path = Path(path).expanduser()
    inside = (folder.parent for folder in (path.resolve(), path.resolve().parent) if folder.name == CHECKPOINTS)
    if run_dir := next((folder for folder in (path, *inside) if (folder / RUN_FILE).is_file()), None):
        stamp = read_run_file(run_dir)[1]
        if stamp["kind"] not in kinds:
            raise OtherRecipeError(path, stamp["kind"], str(stamp.get("recipe", "RECIPE")))


def open_checkpoint_of(path: str | Path, *kinds: str) -> Checkpoint:
    """`open_checkpoint`, for a script that can build only the models of runs of `kinds`."""
    require_kind(path, *kinds)
    checkpoint = open_checkpoint(path)
    if checkpoint.kind not in kinds:  # It was copied out of its run's folder.
        raise OtherRecipeError(checkpoint.path, checkpoint.kind, "RECIPE")
    return checkpoint

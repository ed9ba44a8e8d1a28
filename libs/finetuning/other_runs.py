"""Runs that `ModelSource` cannot open: those of ESFT, which trains experts, and those of the pretraining recipes."""

import shlex
from pathlib import Path
from typing import Any

from libs.errors import UserError
from libs.models import ExpertAdapter, Pretrained
from libs.training import open_checkpoint, read_run_file, verify_model

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def run_folder_of(path: str) -> Path:
    """The run's folder, if `path` is one of a run's checkpoints. Otherwise `path` itself."""
    folder = Path(path).expanduser()
    for inside in (folder.resolve(), folder.resolve().parent):
        if inside.name == "checkpoints" and (inside.parent / "run.yaml").is_file():
            return inside.parent
    return folder


def is_expert_adapter(path: str) -> bool:
    """Whether `path` is an ESFT adapter, an ESFT run or one of its checkpoints."""
    folder = run_folder_of(path)
    has_selection = (folder / ExpertAdapter.CONFIG_FILE).is_file() or (folder / "last_checkpoint_ep0").is_dir()
    return has_selection and not (folder / "config.json").exists()


def open_expert_adapter(path: str, base_model: str | None) -> tuple[ExpertAdapter, Pretrained, int | None]:
    """An ESFT adapter, its base model, and the step if the adapter is read from a checkpoint."""
    verify_model(path)
    adapter, step = ExpertAdapter.find(path), None
    if adapter is None:
        checkpoint = open_checkpoint(path)
        adapter, step = ExpertAdapter(checkpoint.path, checkpoint.weights(), checkpoint.run_dir, checkpoint.step), None
    name = base_model or (adapter.origin and adapter.origin.base_model)
    if not name:
        raise UserError(f"--base_model is needed: the ESFT adapter {path} does not name its base model.")
    return adapter, Pretrained(name), step


def has_experts(config: Any) -> bool:
    """Whether a transformers config describes a mixture of experts."""
    return any(getattr(config, key, None) for key in _EXPERT_COUNTS)


def refuse_other_recipe(path: str, output_dir: str = "NEW_FOLDER") -> None:
    """If `path` is a run that only its own recipe can read, raise a `UserError` that gives the commands to use."""
    folder = run_folder_of(path)
    if (Path(path).expanduser() / "config.json").exists():  # The run has finished, and wrote a transformers model.
        return
    flags = shlex.join(["--checkpoint", str(Path(path).expanduser()), "--output_dir", output_dir])
    if is_expert_adapter(path):
        raise UserError(
            f"{path} is an ESFT adapter, from another recipe. Merge it into its base model first: "
            f"ladle export {flags} --merge"
        )
    if not (folder / "run.yaml").is_file():
        return
    settings, stamp = read_run_file(folder)
    if "lora_rank" in settings:
        return
    recipe = shlex.quote(str(stamp.get("recipe", "RECIPE")))
    message = (
        f"{path} is a run of another recipe, {recipe}, and only that recipe's code can build its model.\n"
        f"To write it as a transformers model: ladle run {recipe} export {flags}"
    )
    if "sample_tokens" in settings:  # pretrain_gpt or a copy of it, which has sample.py.
        checkpoint = shlex.quote(str(Path(path).expanduser()))
        message += f"\nTo generate text with it: ladle run {recipe} sample --checkpoint {checkpoint} --prompt TEXT"
    raise UserError(message)

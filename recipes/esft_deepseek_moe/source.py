"""Opening the base model and an adapter, for all of this recipe's scripts."""

import logging
from pathlib import Path
from typing import Any

import torch

from config import SelectionFlags, Settings
from libs.errors import UserError
from libs.models import AdapterOrigin, ExpertAdapter, Pretrained
from libs.parallel import Mesh
from libs.training import Run, open_checkpoint, verify_model
from toy import DEFAULT_STEPS, toy_folder

logger = logging.getLogger(__name__)


def open_base(path: str | None, mesh: Mesh, toy_steps: int = DEFAULT_STEPS, weights: bool = True) -> Pretrained:
    """The model at `path`, or the toy model if that is None."""
    with mesh.main_first():  # Rank 0 downloads or pretrains the model, and the others then find it in the cache.
        if path is None:
            logger.info("The base model is a toy, which shows the pipeline only. Give a real one as --base_model_path.")
            torch.set_num_threads(1)  # The toy is so small that threads would mostly wait for each other.
        try:
            return Pretrained(path or toy_folder(toy_steps), weights=weights)
        except UserError as error:
            if "--trust_remote_code" not in str(error):
                raise
    raise UserError(
        f"{path} needs its own Python code. This recipe takes only models that are built into transformers."
    )


def earlier_run(run: Run[Settings], base: Pretrained) -> Path | None:
    """The folder of the run that `run` resumes or starts from. Refuses a different base model or selection flags."""
    settings, folder = run.settings, run.folder
    if run.fresh:
        if not settings.init_from:
            return None
        checkpoint = open_checkpoint(settings.init_from)
        folder = checkpoint.run_dir
        for name in SelectionFlags.model_fields.keys() & settings.model_fields_set:
            if getattr(settings, name) != checkpoint.settings.get(name):
                raise UserError(f"--{name} would have no effect: --init_from keeps the experts that its run selected.")
    if origin := AdapterOrigin.read(folder):
        origin.check(base, folder)
    return folder


def open_adapter(path: str) -> ExpertAdapter:
    """The adapter in an adapter's folder, a run's folder, or one of a run's checkpoints."""
    if not Path(path).expanduser().is_dir():
        raise UserError(f"--adapter_dir {path} is not a folder.")
    verify_model(path)
    if adapter := ExpertAdapter.find(path):
        return adapter
    try:
        checkpoint = open_checkpoint(Path(path).expanduser())
    except UserError as error:
        raise UserError(f"--adapter_dir {path} has no .safetensors file, and {error}") from None
    return ExpertAdapter(checkpoint.path, checkpoint.weights(), checkpoint.run_dir, checkpoint.step)


def base_of(adapter: ExpertAdapter | None, base_model_path: str | None) -> str:
    """--base_model_path if it was given, and otherwise the base model that the adapter names."""
    if base_model_path:
        return base_model_path
    if adapter and adapter.origin:
        return adapter.origin.base_model
    raise UserError(f"--base_model_path is needed{f': {adapter.name} does not name its base' if adapter else ''}.")


def tokenizer_of(base: Pretrained, adapter: ExpertAdapter | None) -> Any:
    """The base's tokenizer, with the chat template that the adapter was trained with."""
    tokenizer = base.tokenizer()
    if adapter and adapter.origin and adapter.origin.chat_template:
        tokenizer.chat_template = adapter.origin.chat_template
    return tokenizer

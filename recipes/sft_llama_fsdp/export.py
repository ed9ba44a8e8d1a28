"""Write any checkpoint as a transformers model, or as a LoRA adapter, merged into its base or not."""

import logging

import torch

from data import trained_task
from libs.errors import UserError
from libs.finetuning import ModelSource
from libs.kernels import Kernels
from libs.training import ExportType, Flags, list_checkpoints, main, new_folder

logger = logging.getLogger(__name__)


class ExportFlags(Flags):
    checkpoint: str
    """A run's folder, one of its checkpoints, or an adapter."""
    output_dir: str
    """A new or empty folder."""
    merge: bool = False
    """Fold a LoRA adapter into its base model, so that loading needs no peft."""
    export_dtype: ExportType | None = None
    """By default the base model's type. An adapter is always float32."""
    base_model: str | None = None
    """Where the base model is, if it has moved."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""


def export(flags: ExportFlags) -> None:
    with new_folder(flags.output_dir) as folder:
        source = ModelSource.open(flags.checkpoint, flags.base_model, flags.trust_remote_code)
        if flags.merge and not source.lora:
            raise UserError(f"--merge would have no effect: {flags.checkpoint} has no LoRA adapter.")
        if flags.export_dtype and source.lora and not flags.merge:
            raise UserError("--export_dtype would have no effect: an adapter is always float32. Add --merge.")
        if source.run_dir and not (source.checkpoint or source.lora):
            # A finished model has been rounded to its base's type. The run's last checkpoint has not.
            ours = [found for found in list_checkpoints(source.run_dir) if "base_model" in found.settings]
            source.checkpoint = ours[-1] if ours else None

        model, read = source.build(Kernels("torch"), torch.float32, source.settings.seq_len)
        weights = ((name, read(name, ())) for name, parameter in model.named_parameters() if parameter.requires_grad)
        stop = source.template.stop_token_id
        source.export(model, weights, folder, stop_token_id=stop, dtype=flags.export_dtype, merge=flags.merge)
        if task := trained_task(source):
            task.save(folder)
    logger.info("Written to %s", flags.output_dir)


if __name__ == "__main__":
    main(export, ExportFlags)

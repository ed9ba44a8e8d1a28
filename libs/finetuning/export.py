"""`ladle export` for everything that `ModelSource` opens, and for the mean of several checkpoints."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from libs.errors import UserError
from libs.finetuning.source import ModelSource
from libs.kernels import Kernels
from libs.models import ExpertAdapter, HubRepository, export_model, note_average
from libs.models.export.allowed import HEADS_FILE
from libs.models.weight_files import WeightFiles
from libs.training import Average, AverageFlags, ExportType, new_folder, open_checkpoint
from libs.training.checkpoints.checkpoint import list_checkpoints
from libs.training.run.kind import FINETUNING_KINDS

logger = logging.getLogger(__name__)


class ExportFlags(AverageFlags):
    checkpoint: str
    """What to export: a run's folder, one of its checkpoints, an adapter, or a transformers model."""
    output_dir: str
    """The folder to write. It must be new or empty."""
    merge: bool = False
    """Fold the LoRA adapter into its base model and write the whole model, which loads without peft."""
    export_dtype: ExportType | None = None
    """The type to store the weights in. The default is the base model's type. An adapter is always float32."""
    push_to_hub: str | None = None
    """Also upload the folder to this Hugging Face Hub repository, such as your-name/my-model. A new repository is
    private. Log in first, with `hf auth login`."""
    base_model: str | None = None
    """The base model of the checkpoint or adapter, if it is no longer where it was during training."""
    trust_remote_code: bool = False
    """Allow transformers to run the Python code that comes with the model."""


def run_export(flags: ExportFlags, add_files: Callable[[ModelSource, Path], None] | None = None) -> None:
    """What `ladle export` does. A recipe's `add_files(source, folder)` can put files of its own into the export."""
    # Check the repository's name and the login first, so that a mistake does not cost a long export.
    repository = HubRepository(flags.push_to_hub) if flags.push_to_hub else None
    with new_folder(flags.output_dir) as folder:
        average = Average.open(flags.checkpoint, *FINETUNING_KINDS) if flags.average else None
        source = ModelSource.open(
            average.path if average else flags.checkpoint, flags.base_model, flags.trust_remote_code, any_head=True
        )
        if average:
            _take_average(source, average)
        _write(source, flags, folder)
        if average:
            note_average(folder, average.steps)
        if add_files:
            add_files(source, folder)
    logger.info("Written to %s", flags.output_dir)
    if repository:
        repository.upload(Path(flags.output_dir).expanduser())


def _take_average(source: ModelSource, average: Average) -> None:
    """Give `source`, which is one of the average's parts, the weights of the average."""
    if source.experts:
        source.experts = ExpertAdapter(average.path, average.weights(), average.run_dir, average.step)
        return
    if lora := source.lora:
        if source.adapter:  # The run started from an adapter. Building keeps its frozen tensors, such as embeddings.
            source.build(Kernels("torch"), torch.float32, source.settings.seq_len)
        count, average = len(average.parts), replace(average, lora_rank=lora.rank)
        wider = replace(lora, rank=lora.rank * count, alpha=lora.alpha * (count**0.5 if lora.rslora else count))
        source.adapter, source.lora = None, wider
        logger.info("The exact mean of %d adapters of rank %d is an adapter of rank %d.", count, lora.rank, wider.rank)
    source.checkpoint = average


def _write(source: ModelSource, flags: ExportFlags, folder: Path) -> None:
    if flags.merge and not (source.lora or source.experts):
        raise UserError(f"--merge would have no effect: {flags.checkpoint} has no adapter.")
    if flags.export_dtype and source.lora and not flags.merge:
        raise UserError("--export_dtype would have no effect: an adapter is always float32. Add --merge.")
    dtype = getattr(torch, flags.export_dtype) if flags.export_dtype else None
    heads = [*source.run_dir.glob(HEADS_FILE)] if source.run_dir and not source.checkpoint else []  # See `add_head`.
    if source.checkpoint or source.lora:
        model, read = source.build(Kernels("torch"), torch.float32, source.settings.seq_len)
        weights = ((name, read(name, ())) for name, parameter in model.named_parameters() if parameter.requires_grad)
        stops = source.template.stop_token_ids
        source.export(model, weights, folder, stop_token_ids=stops, dtype=flags.export_dtype, merge=flags.merge)
    elif source.experts:
        logger.info("%s is an ESFT adapter. Merging it into %s.", flags.checkpoint, source.base.name)
        source.experts.export(source.base, folder, dtype=dtype)
    else:  # A whole model, which may be a finished run, already has its final tokenizer and configs.
        run_dir = source.run_dir if source.run_settings else None
        # A finished run's model was rounded to its base model's type. The last checkpoint still has float32 weights.
        checkpoint = open_checkpoint(run_dir) if run_dir and list_checkpoints(run_dir) else None
        saved, step = (checkpoint.weights(), checkpoint.step) if checkpoint else ({}, None)
        of_heads = WeightFiles(heads)
        tensors = ((name, saved[name]) for name in saved if name not in of_heads)
        export_model(source.base, tensors, folder, dtype=dtype, run_dir=run_dir, step=step)
    for file in heads:
        shutil.copyfile(file, folder / HEADS_FILE)

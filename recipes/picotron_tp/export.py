"""Write a checkpoint as a transformers folder, however the run was sharded. This needs one process and no GPU."""

import logging

from libs.models import note_average
from libs.training import Average, AverageFlags, ExportType, main, new_folder
from source import Source

logger = logging.getLogger(__name__)


class ExportFlags(AverageFlags):
    checkpoint: str
    """A run's folder, for its newest checkpoint, or one of its checkpoints/step-N."""
    output_dir: str
    """A new or empty folder."""
    export_dtype: ExportType | None = None
    """The type of the weights on disk. By default the run's --export_dtype."""
    model_name: str | None = None
    """Where the run's --model_name is, if it has moved."""
    trust_remote_code: bool = False
    """Allow a transformers tokenizer to run the Python code that comes with it."""


def export(flags: ExportFlags) -> None:
    source = Source.open(flags.checkpoint, **flags.model_dump(exclude={"checkpoint", "output_dir"}))
    checkpoint = source.checkpoint
    with new_folder(flags.output_dir) as folder:
        source.export(checkpoint.weights().items(), folder, run_dir=checkpoint.run_dir, step=checkpoint.step)
        if isinstance(checkpoint, Average):
            note_average(folder, checkpoint.steps)
    logger.info("Wrote %s to %s", "the mean" if flags.average else f"step {checkpoint.step}", flags.output_dir)


if __name__ == "__main__":
    main(export, ExportFlags)

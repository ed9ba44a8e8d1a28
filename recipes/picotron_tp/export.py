"""Write any checkpoint, from any layout, as a transformers folder. It needs one process and no GPU."""

import logging

from libs.training import ExportType, Flags, main, new_folder, open_checkpoint
from source import Source

logger = logging.getLogger(__name__)


class ExportFlags(Flags):
    checkpoint: str
    """A run's folder, for its newest checkpoint, or one of its checkpoints/step-N."""
    output_dir: str
    """A new or empty folder."""
    export_dtype: ExportType | None = None
    """By default the run's."""
    model_name: str | None = None
    """Where the run's --model_name is, if it has moved."""
    trust_remote_code: bool = False
    """Let a tokenizer that comes with Python code run it."""


def export(flags: ExportFlags) -> None:
    checkpoint = open_checkpoint(flags.checkpoint)
    source = Source.of_checkpoint(checkpoint, **flags.model_dump(exclude={"checkpoint", "output_dir"}))
    with new_folder(flags.output_dir) as folder:
        source.export(checkpoint.weights().items(), folder)
    logger.info("Wrote step %d to %s", checkpoint.step, flags.output_dir)


if __name__ == "__main__":
    main(export, ExportFlags)

"""Write any checkpoint, from any layout, as a transformers folder. It needs one process and no GPU."""

import logging
import tempfile
from pathlib import Path

from libs.errors import UserError
from libs.training import ExportType, Flags, main, open_checkpoint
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
    target = Path(flags.output_dir).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"--output_dir {flags.output_dir} is not empty. Name a new folder.")
    checkpoint = open_checkpoint(flags.checkpoint)
    source = Source.of_checkpoint(checkpoint, **flags.model_dump(exclude={"checkpoint", "output_dir"}))
    # Written beside the target and then renamed, so that half a model never passes for a whole one.
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        source.export(checkpoint.weights().items(), Path(scratch, "model"))
        Path(scratch, "model").replace(target)
    logger.info("Wrote step %d to %s", checkpoint.step, flags.output_dir)


if __name__ == "__main__":
    main(export, ExportFlags)

"""Write the base model with an adapter's weights in place of its own, as a plain transformers folder.

It works a file of at most 4 GiB at a time. Whatever the adapter does not hold is copied bit for bit.
"""

import logging

import torch

from libs.kernels import Kernels
from libs.models import MoeLM, export_model
from libs.parallel import Mesh
from libs.training import ExportType, Flags, main, new_folder
from model import base_of, open_adapter, open_base, tokenizer_of

logger = logging.getLogger(__name__)


class MergeFlags(Flags):
    base_model_path: str | None = None
    """The model that the adapter was trained on. An adapter of Ladle's names it."""
    adapter_dir: str
    """An adapter, a run, one of its checkpoints, or the folder with the original's last_checkpoint_ep* in it."""
    output_dir: str
    """A new or empty folder."""
    export_dtype: ExportType | None = None
    """By default the base model's type. float32 keeps small updates that bfloat16 would round away."""


def merge(flags: MergeFlags) -> None:
    with new_folder(flags.output_dir) as folder:
        adapter = open_adapter(flags.adapter_dir)
        base = open_base(base_of(adapter, flags.base_model_path), Mesh(torch.device("cpu")))
        adapter.apply(MoeLM(base.config, Kernels("torch"), seq_len=16), base)  # Shapes only: it checks the fit.
        dtype = getattr(torch, flags.export_dtype) if flags.export_dtype else None
        tokenizer, stop = tokenizer_of(base, adapter), adapter.origin.stop_token_id if adapter.origin else None
        export_model(base, adapter.merged(base, dtype), folder, tokenizer=tokenizer, dtype=dtype, stop_token_id=stop)
    logger.info("Merged %d tensors of %s into %s", len(adapter.weights), adapter.name, flags.output_dir)


if __name__ == "__main__":
    main(merge, MergeFlags)

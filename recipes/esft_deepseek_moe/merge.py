"""Merge an adapter into its base model, and write the result as a plain transformers folder.

Only one layer's experts and one file of 4 GiB are in memory at a time. Untrained weights are copied bit for bit.
"""

import logging

import torch

from libs.parallel import Mesh
from libs.training import ExportType, Flags, main, new_folder
from source import base_of, open_adapter, open_base

logger = logging.getLogger(__name__)


class MergeFlags(Flags):
    base_model_path: str | None = None
    """The model that the adapter was trained on. The default is the one that the adapter names."""
    adapter_dir: str
    """An adapter, a run or one of its checkpoints, or the folder that holds train_ep.py's last_checkpoint_ep*."""
    output_dir: str
    """A new or empty folder."""
    export_dtype: ExportType | None = None
    """The type of the weights on disk, by default the base's. float32 keeps small updates that bfloat16 rounds away."""


def merge(flags: MergeFlags) -> None:
    with new_folder(flags.output_dir) as folder:
        adapter = open_adapter(flags.adapter_dir)
        base = open_base(base_of(adapter, flags.base_model_path), Mesh(torch.device("cpu")))
        adapter.export(base, folder, dtype=getattr(torch, flags.export_dtype) if flags.export_dtype else None)
    logger.info("Merged %d tensors of %s into %s", len(adapter.weights), adapter.name, flags.output_dir)


if __name__ == "__main__":
    main(merge, MergeFlags)

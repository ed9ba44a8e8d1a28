"""Merge an adapter into its base model, and write the result as a plain transformers folder, as `ladle export` does.

Only one layer's experts and one file of 4 GiB are in memory at a time. Untrained weights are copied bit for bit.
"""

from libs.finetuning import ExportFlags, run_export
from libs.training import ExportType, Flags, main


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
    output = flags.model_dump(include={"output_dir", "export_dtype"})
    run_export(ExportFlags(checkpoint=flags.adapter_dir, base_model=flags.base_model_path, merge=True, **output))


if __name__ == "__main__":
    main(merge, MergeFlags)

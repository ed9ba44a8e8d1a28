"""Print a checkpoint's loss, perplexity and token count as one line of JSON: on a file, or on its run's held-out data.

The tokens are cut into consecutive rows of --seq_len, and every row is scored once. Each rank loads the whole model,
whichever parallel layout wrote the checkpoint.
"""

import json

from pydantic import PositiveInt

from libs.data import Batching, TokenData
from libs.parallel import Mesh, allocate, fill, meta_parameters
from libs.training import (
    ComputeFlags,
    ComputeType,
    held_out_batches,
    main,
    mean_loss,
    open_checkpoint_of,
    perplexity,
)
from model import Llama
from source import Source


class EvaluateFlags(ComputeFlags):
    checkpoint: str
    """One of a run's checkpoints/step-N, or the run's folder for its newest checkpoint."""
    dev_path: str | None = None
    """The data: text, JSON records or token files. The default is the run's validation data."""
    seq_len: PositiveInt | None = None
    """The number of tokens in a row. The default is the run's value."""
    micro_batch_size: PositiveInt | None = None
    """The number of rows in one forward pass. The default is the run's value."""
    text_column: str | None = None
    """The key that holds the text in a JSON record. The default is the run's value."""
    skip_bad_records: bool = False
    """Skip and count the records that cannot be read, instead of refusing the file."""
    dtype: ComputeType = "float32"
    model_name: str | None = None
    """The model that the run's --model_name named, if it is no longer where it was during training."""
    trust_remote_code: bool = False
    """Allow a transformers tokenizer to run the Python code that comes with it."""

    def unused(self) -> dict[str, str]:
        names = () if self.dev_path else ("text_column", "skip_bad_records")
        return dict.fromkeys(names, "without --dev_path, the run's data is read as it was in training")


def evaluate(flags: EvaluateFlags) -> None:
    mesh, checkpoint = Mesh.from_env(flags.device), open_checkpoint_of(flags.checkpoint, "picotron")
    kept = {"checkpoint", "device"} if flags.dev_path else {"checkpoint", "device", "skip_bad_records"}
    source = Source.of_checkpoint(checkpoint, **flags.model_dump(exclude=kept))  # Flags replace the run's settings.
    settings, dtype = source.settings, flags.dtype_on(mesh.device)
    weights = checkpoint.weights(dtype)

    # With a --dev_path, given now or to the run, the training data is not needed.
    train_path = None if settings.dev_path else settings.train_path
    options = settings.model_dump(
        include={"dev_path", "text_column", "skip_bad_records", "val_fraction", "mask_documents"}
    )
    options |= {"tokenizer": source.tokenizer, "vocab_size": source.config.vocab_size}
    with mesh.main_first():
        data = TokenData(train_path, evaluation_only=bool(settings.dev_path), **options)
    rows = settings.micro_batch_size
    batching = Batching(rows * mesh.dp.size, rows, settings.seq_len, rank=mesh.dp.rank, ranks=mesh.dp.size)
    batches = data.batches(batching)[1] if settings.dev_path else held_out_batches(checkpoint.run_dir, data, batching)
    assert batches is not None

    with meta_parameters():
        model = Llama(source.config, flags.kernels_on(mesh.device), dtype)
    allocate(model, mesh.device)
    fill(model, lambda name, slices: weights[name])
    for name, values in checkpoint.buffers().items():  # Such as the routers' biases.
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, values.to(mesh.device))
    loss, tokens = mean_loss(model.eval(), batches, mesh, dtype)
    if mesh.is_main:
        print(json.dumps({"loss": loss, "perplexity": perplexity(loss), "tokens": tokens}))


if __name__ == "__main__":
    main(evaluate, EvaluateFlags)

"""Print a checkpoint's loss, perplexity and token count over the consecutive rows of a file, as one line of JSON.

Each rank holds the whole model, whatever layout wrote the checkpoint.
"""

import json

import torch
from pydantic import PositiveInt

from libs.data import Batching, TokenData
from libs.kernels import Kernels
from libs.parallel import Mesh, allocate, fill
from libs.training import ComputeType, Flags, KernelChoice, choose_dtype, main, mean_loss, open_checkpoint, perplexity
from model import Llama
from source import Source


class EvaluateFlags(Flags):
    checkpoint: str
    """A run's folder, for its newest checkpoint, or one of its checkpoints/step-N."""
    dev_path: str
    """Text, records or token files."""
    seq_len: PositiveInt | None = None
    """Tokens in a row; by default the run's."""
    micro_batch_size: PositiveInt | None = None
    """Rows in a forward pass; by default the run's."""
    text_column: str | None = None
    """The field of a record that holds its text; by default the run's."""
    skip_bad_records: bool = False
    """Count unreadable records and go on, instead of refusing the file."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    dtype: ComputeType = "float32"
    """The compute type."""
    kernels: KernelChoice = "auto"
    """Triton kernels or PyTorch."""
    model_name: str | None = None
    """Where the run's --model_name is, if it has moved."""
    trust_remote_code: bool = False
    """Let a tokenizer that comes with Python code run it."""


def evaluate(flags: EvaluateFlags) -> None:
    mesh, checkpoint = Mesh.from_env(flags.device), open_checkpoint(flags.checkpoint)
    source = Source.of_checkpoint(checkpoint, **flags.model_dump(exclude={"checkpoint", "device"}))
    settings, dtype, weights = source.settings, choose_dtype(flags.dtype, mesh.device), checkpoint.weights()
    options = settings.model_dump(include={"text_column", "skip_bad_records"})
    data = TokenData(
        flags.dev_path, flags.dev_path, tokenizer=source.tokenizer, vocab_size=source.config.vocab_size, **options
    )
    rows = settings.micro_batch_size
    _, batches = data.batches(
        Batching(rows * mesh.dp.size, rows, settings.seq_len, rank=mesh.dp.rank, ranks=mesh.dp.size)
    )
    assert batches is not None

    with torch.device("meta"):
        model = Llama(source.config, Kernels(flags.kernels, mesh.device), dtype)
    allocate(model, mesh.device)
    fill(model, lambda name, slices: weights[name])
    loss, tokens = mean_loss(model.eval(), batches, mesh, dtype)
    if mesh.is_main:
        print(json.dumps({"loss": loss, "perplexity": perplexity(loss), "tokens": tokens}))


if __name__ == "__main__":
    main(evaluate, EvaluateFlags)

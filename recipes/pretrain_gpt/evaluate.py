"""Print a model's loss, perplexity and token count over the consecutive windows of a file, as one line of JSON."""

import json
import logging

from pydantic import PositiveInt

from libs.data import Batching, TokenData
from libs.errors import UserError
from libs.kernels import Kernels
from libs.parallel import Mesh
from libs.training import ComputeType, Flags, KernelChoice, choose_dtype, main, mean_loss, perplexity
from storage import open_model

logger = logging.getLogger(__name__)

_TOKENS_PER_PASS = 4096


class EvaluateFlags(Flags):
    checkpoint: str
    """A run's folder, one of its checkpoints/step-N, or a CS336 or LightGPT checkpoint."""
    dev_path: str
    """Token files, text or JSON Lines."""
    seq_len: PositiveInt | None = None
    """Tokens in a window; by default the model's."""
    micro_batch_size: PositiveInt | None = None
    """Windows in a forward pass; by default about 4,096 tokens."""
    tokenizer: str | None = None
    """For text; by default the model's own."""
    text_column: str = "text"
    """Where a record holds its text."""
    skip_bad_records: bool = False
    """Count and skip a record without text, rather than refuse the file."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    dtype: ComputeType = "float32"
    """The compute type."""
    kernels: KernelChoice = "auto"
    """Triton kernels or PyTorch."""
    trust_remote_code: bool = False
    """Let a transformers tokenizer run its own code."""


def evaluate(flags: EvaluateFlags) -> None:
    mesh = Mesh.from_env(flags.device)
    stored = open_model(flags.checkpoint)
    config, dtype = stored.config, choose_dtype(flags.dtype, mesh.device)
    seq_len = flags.seq_len or config.seq_len
    if config.variant.positions == "learned" and seq_len > config.seq_len:
        raise UserError(f"--seq_len {seq_len} is more than the {config.seq_len} positions that this model has.")

    tokenizer = stored.tokenizer(flags.tokenizer, flags.trust_remote_code)
    options = flags.model_dump(include={"text_column", "skip_bad_records"})
    data = TokenData(flags.dev_path, flags.dev_path, tokenizer=tokenizer, vocab_size=config.vocab_size, **options)
    if data.tokenizer and not tokenizer:
        logger.warning(
            "The model does not say which tokenizer it had. Taking %s; see --tokenizer.", data.tokenizer.name
        )
    rows = flags.micro_batch_size or max(1, _TOKENS_PER_PASS // seq_len)
    _, batches = data.batches(Batching(rows * mesh.dp.size, rows, seq_len, rank=mesh.dp.rank, ranks=mesh.dp.size))
    assert batches is not None
    model = stored.build(Kernels(flags.kernels, mesh.device), dtype)
    loss, tokens = mean_loss(model, batches, mesh, dtype)
    if mesh.is_main:
        print(json.dumps({"loss": loss, "perplexity": perplexity(loss), "tokens": tokens}))


if __name__ == "__main__":
    main(evaluate, EvaluateFlags)

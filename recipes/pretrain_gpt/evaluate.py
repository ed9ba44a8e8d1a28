"""Print a model's loss, perplexity and token count as one line of JSON: on a file, or on the data its run held out.

The tokens are cut into consecutive windows of --seq_len, and every window is scored once.
"""

import json
import logging

from pydantic import PositiveInt

from config import Settings
from libs.data import Batches, Batching, TokenData
from libs.errors import UserError
from libs.parallel import Mesh
from libs.training import (
    ComputeFlags,
    ComputeType,
    held_out_batches,
    main,
    mean_loss,
    perplexity,
    read_run_file,
)
from storage import StoredModel, open_model
from train import load_data

logger = logging.getLogger(__name__)

_TOKENS_PER_PASS = 4096


class EvaluateFlags(ComputeFlags):
    checkpoint: str
    """A run's folder, one of its checkpoints/step-N, or a CS336 or LightGPT checkpoint."""
    dev_path: str | None = None
    """The data: token files, text or JSON Lines. The default is the run's validation data."""
    seq_len: PositiveInt | None = None
    """The number of tokens in a window. The default is the model's context length."""
    micro_batch_size: PositiveInt | None = None
    """The number of windows in one forward pass. The default makes about 4,096 tokens."""
    tokenizer: str | None = None
    """The tokenizer for text data. The default is the one that the model was trained with."""
    text_column: str = "text"
    """The key that holds the text in a JSON record."""
    skip_bad_records: bool = False
    """Skip and count the records that have no text, instead of refusing the file."""
    dtype: ComputeType = "float32"
    trust_remote_code: bool = False
    """Allow a transformers tokenizer to run the Python code that comes with it."""

    def unused(self) -> dict[str, str]:
        names = () if self.dev_path else ("tokenizer", "text_column", "skip_bad_records")
        return dict.fromkeys(names, "without --dev_path, the run's data is read as it was in training")


def evaluate(flags: EvaluateFlags) -> None:
    mesh = Mesh.from_env(flags.device)
    stored = open_model(flags.checkpoint)
    config, dtype = stored.config, flags.dtype_on(mesh.device)
    seq_len = flags.seq_len or config.seq_len
    if config.variant.positions == "learned" and seq_len > config.seq_len:
        raise UserError(f"--seq_len {seq_len} is more than the {config.seq_len} positions that this model has.")

    rows = flags.micro_batch_size or max(1, _TOKENS_PER_PASS // seq_len)
    batching = Batching(rows * mesh.dp.size, rows, seq_len, rank=mesh.dp.rank, ranks=mesh.dp.size)
    with mesh.main_first():
        batches = read_file(stored, flags, batching) if flags.dev_path else read_held_out(stored, flags, batching)
    model = stored.build(flags.kernels_on(mesh.device), dtype)
    loss, tokens = mean_loss(model, batches, mesh, dtype)
    if mesh.is_main:
        print(json.dumps({"loss": loss, "perplexity": perplexity(loss), "tokens": tokens}))


def read_file(stored: StoredModel, flags: EvaluateFlags, batching: Batching) -> Batches:
    tokenizer = stored.tokenizer(flags.tokenizer, flags.trust_remote_code)
    options = flags.model_dump(include={"text_column", "skip_bad_records"})
    if (
        stored.folder and (stored.folder / "run.yaml").is_file()
    ):  # A model is scored with the mask that it learned with.
        options["mask_documents"] = read_run_file(stored.folder)[0].get("mask_documents", False)
    vocab_size = stored.config.vocab_size
    data = TokenData(None, flags.dev_path, evaluation_only=True, tokenizer=tokenizer, vocab_size=vocab_size, **options)
    if data.tokenizer and not tokenizer:
        logger.warning(
            "The model does not say which tokenizer it had. Taking %s; see --tokenizer.", data.tokenizer.name
        )
    _, batches = data.batches(batching)
    assert batches is not None
    return batches


def read_held_out(stored: StoredModel, flags: EvaluateFlags, batching: Batching) -> Batches:
    """The validation data of the run that trained the model."""
    if not (stored.folder and (stored.folder / "run.yaml").is_file()):
        raise UserError(f"--dev_path is needed: {flags.checkpoint} is not a run, so it has no held-out data.")
    values = read_run_file(stored.folder)[0]
    if values.get("dev_path"):  # The training data is not needed, and may be on another machine.
        as_trained = {name: values[name] for name in ("dev_path", "text_column", "skip_bad_records")}
        return read_file(stored, flags.model_copy(update=as_trained), batching)
    # The stored value of trust_remote_code is never used: a file must not be able to allow its own code to run.
    values["trust_remote_code"] = flags.trust_remote_code
    settings = Settings.model_construct(**values)
    return held_out_batches(stored.folder, load_data(settings), batching)


if __name__ == "__main__":
    main(evaluate, EvaluateFlags)

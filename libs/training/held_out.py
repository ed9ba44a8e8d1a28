"""Finding the examples that a run held out, so that an evaluation script can score them again."""

from dataclasses import replace
from pathlib import Path

from libs.data import Batching, TokenData
from libs.data.tokens.validation import HeldOut
from libs.errors import UserError
from libs.training.run.file import read_run_file


def require_training_data(run_dir: Path, fingerprint: str, flag: str) -> None:
    """Raise a `UserError` unless `fingerprint` is that of the data that the run in `run_dir` trained on.

    A run that holds out part of its training file does not store which part. Splitting the same file again gives the
    same part, but splitting a changed file could put trained examples in it. The message suggests giving `flag`.
    """
    if read_run_file(run_dir)[1].get("data_fingerprint") != fingerprint:
        raise UserError(
            f"The training data has changed since {run_dir} was trained, so the examples that the run held out cannot "
            f"be found again. Restore the data, or give {flag} to evaluate on a file."
        )


def held_out_batches(run_dir: Path, data: TokenData, batching: Batching) -> HeldOut:
    """The tokens that a pretraining run held out, as batches. `data` is the run's data, loaded with its settings."""
    # Where the data is split can depend on --seq_len, so split with the run's value and cut into windows afterwards.
    train, dev = data.batches(replace(batching, seq_len=read_run_file(run_dir)[0]["seq_len"]))
    if dev is None:
        raise UserError(f"--dev_path is needed: {run_dir} held out no data.")
    require_training_data(run_dir, train.fingerprint, "--dev_path")
    return HeldOut(dev.mix, batching, dev.tokenizer, mask_documents=dev.mask_documents)

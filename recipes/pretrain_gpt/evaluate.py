"""Print a model's loss, perplexity and token count as one line of JSON: on a file, or on the data its run held out.

The tokens are cut into consecutive windows of --seq_len, and every window is scored once. With --choice_path, the
line has the accuracy on multiple-choice files.
"""

from config import Settings
from libs.errors import UserError
from libs.parallel import Mesh
from libs.pretraining import EvaluateTokensFlags, evaluate_exported, evaluate_model, is_exported
from libs.training import main, read_run_file
from storage import open_model
from train import load_data


class EvaluateFlags(EvaluateTokensFlags):
    checkpoint: str
    """A run's folder, one of its checkpoints/step-N, a transformers folder, or a CS336 or LightGPT checkpoint."""
    tokenizer: str | None = None
    """The tokenizer for text data. The default is the one that the model was trained with."""
    text_column: str | None = "text"
    """The key or column of each record of --dev_path that holds its text."""


def evaluate(flags: EvaluateFlags) -> None:
    mesh = Mesh.from_env(flags.device)
    if is_exported(flags.checkpoint):
        return evaluate_exported(flags, mesh, flags.tokenizer)
    stored = open_model(flags.checkpoint)
    config, folder = stored.config, stored.folder
    seq_len = flags.seq_len or config.seq_len
    if config.variant.positions == "learned" and seq_len > config.seq_len:
        raise UserError(f"--seq_len {seq_len} is more than the {config.seq_len} positions that this model has.")

    trained = read_run_file(folder)[0] if folder and (folder / "run.yaml").is_file() else {}
    # The stored value of trust_remote_code is never used: a file must not be able to allow its own code to run.
    current = {"trust_remote_code": flags.trust_remote_code, "output_dir": str(folder)}  # The run may have been moved.
    as_trained = Settings.model_construct(**trained).model_copy(update=current)
    evaluate_model(
        flags,
        mesh,
        stored.build,
        folder,
        trained,
        seq_len=seq_len,
        tokenizer=stored.tokenizer(flags.tokenizer, flags.trust_remote_code),
        vocab_size=config.vocab_size,
        training_data=lambda: load_data(as_trained),
    )


if __name__ == "__main__":
    main(evaluate, EvaluateFlags)

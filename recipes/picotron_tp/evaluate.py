"""Print a checkpoint's loss, perplexity and token count as one line of JSON: on a file, or on its run's held-out data.

The tokens are cut into consecutive rows of --seq_len, and every row is scored once. Each rank loads the whole model,
whichever parallel layout wrote the checkpoint. With --choice_path, the line has the accuracy on multiple-choice files.
"""

from libs.errors import UserError
from libs.parallel import Mesh
from libs.pretraining import EvaluateTokensFlags, evaluate_exported, evaluate_model, is_exported
from libs.training import main
from source import Source


class EvaluateFlags(EvaluateTokensFlags):
    model_name: str | None = None
    """The model that the run's --model_name named, if it is no longer where it was during training."""


def evaluate(flags: EvaluateFlags) -> None:
    mesh = Mesh.from_env(flags.device)
    if is_exported(flags.checkpoint):
        if flags.model_name:
            raise UserError(f"--model_name would have no effect: {flags.checkpoint} is a whole model.")
        return evaluate_exported(flags, mesh)
    source = Source.open(flags.checkpoint, **flags.model_dump(include={"model_name", "seq_len", "trust_remote_code"}))
    tokenizer, vocab_size = source.tokenizer, source.config.vocab_size
    evaluate_model(
        flags,
        mesh,
        source.build,
        source.checkpoint.run_dir,
        source.checkpoint.settings,
        seq_len=source.settings.seq_len,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        training_data=lambda: source.settings.token_data(tokenizer=tokenizer, vocab_size=vocab_size),
    )


if __name__ == "__main__":
    main(evaluate, EvaluateFlags)

"""Print a checkpoint's loss, perplexity and token count as one line of JSON: on a file, or on its run's held-out data.

The tokens are cut into consecutive rows of --seq_len, and every row is scored once. Each rank loads the whole model,
whichever parallel layout wrote the checkpoint.
"""

from libs.parallel import Mesh, allocate, fill, meta_parameters
from libs.pretraining import EvaluateTokensFlags, print_loss, validation_batches
from libs.training import main, open_checkpoint_of
from model import Llama
from source import Source


class EvaluateFlags(EvaluateTokensFlags):
    model_name: str | None = None
    """The model that the run's --model_name named, if it is no longer where it was during training."""


def evaluate(flags: EvaluateFlags) -> None:
    mesh, checkpoint = Mesh.from_env(flags.device), open_checkpoint_of(flags.checkpoint, "picotron")
    changes = flags.model_dump(include={"model_name", "seq_len", "trust_remote_code"})
    source, dtype = Source.of_checkpoint(checkpoint, **changes), flags.dtype_on(mesh.device)
    tokenizer, vocab_size = source.tokenizer, source.config.vocab_size
    batches = validation_batches(
        flags,
        mesh,
        checkpoint.run_dir,
        checkpoint.settings,
        seq_len=source.settings.seq_len,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        training_data=lambda: source.settings.token_data(tokenizer=tokenizer, vocab_size=vocab_size),
    )

    weights = checkpoint.weights(dtype)
    with meta_parameters():
        model = Llama(source.config, flags.kernels_on(mesh.device), dtype)
    allocate(model, mesh.device)
    fill(model, lambda name, slices: weights[name])
    for name, values in checkpoint.buffers().items():  # Such as the routers' biases.
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, values.to(mesh.device))
    print_loss(model.eval(), batches, flags, mesh)


if __name__ == "__main__":
    main(evaluate, EvaluateFlags)

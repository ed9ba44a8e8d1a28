"""Continue a prompt with a trained model: a run's folder, one of its checkpoints, or a CS336 or LightGPT file."""

from libs.parallel import choose_device
from libs.pretraining import SampleFlags, print_sample
from libs.training import main
from storage import open_model


class Flags(SampleFlags):
    checkpoint: str
    """A run's folder, one of its checkpoints/step-N, or a CS336 or LightGPT checkpoint."""
    tokenizer: str | None = None
    """The tokenizer to use. The default is the one that the model was trained with."""


def sample(flags: Flags) -> None:
    device, stored = choose_device(flags.device), open_model(flags.checkpoint)
    model = stored.build(flags.kernels_on(device), flags.dtype_on(device))
    print_sample(model, stored.tokenizer(flags.tokenizer, flags.trust_remote_code), flags)


if __name__ == "__main__":
    main(sample, Flags)

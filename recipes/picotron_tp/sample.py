"""Continue a prompt with a checkpoint's model. One process loads the whole of it, whichever layout trained it."""

from libs.parallel import choose_device
from libs.pretraining import SampleFlags, print_sample
from libs.training import main
from source import Source


class Flags(SampleFlags):
    model_name: str | None = None
    """The model that the run's --model_name named, if it is no longer where it was during training."""


def sample(flags: Flags) -> None:
    device = choose_device(flags.device)
    source = Source.open(flags.checkpoint, model_name=flags.model_name, trust_remote_code=flags.trust_remote_code)
    source.config.seq_len = source.settings.seq_len  # The longest context that the sampler gives the model.
    print_sample(source.build(flags.kernels_on(device), flags.dtype_on(device)), source.tokenizer, flags)


if __name__ == "__main__":
    main(sample, Flags)

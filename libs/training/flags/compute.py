"""The flags of a script that runs a model without training it: on which device, in which type, with which kernels."""

import torch

from libs.kernels import Kernels
from libs.training.flags.parsing import Flags
from libs.training.flags.settings import ComputeType, KernelChoice, choose_dtype


class ComputeFlags(Flags):
    """--device, --dtype and --kernels, for scripts such as evaluate.py and sample.py."""

    device: str = "auto"
    """Where the model runs: cpu, cuda, cuda:N or mps. auto means CUDA if there is a GPU, and otherwise the CPU."""
    dtype: ComputeType = "auto"
    """The floating-point type to compute in. auto picks the fastest type that the device supports."""
    kernels: KernelChoice = "auto"
    """Whether to use Ladle's Triton kernels or plain PyTorch. auto uses Triton on a GPU."""

    def dtype_on(self, device: torch.device) -> torch.dtype:
        """The type that --dtype means on `device`."""
        return choose_dtype(self.dtype, device)

    def kernels_on(self, device: torch.device) -> Kernels:
        """The kernels that --kernels means on `device`."""
        return Kernels(self.kernels, device)

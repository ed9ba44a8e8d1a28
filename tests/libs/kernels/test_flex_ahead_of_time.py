import pytest
import torch

from tests.libs.kernels.ahead_of_time import SHARED_MEMORY
from tests.libs.kernels.flex_code import generated_code, shared_bytes
from tests.simulated_gpu import on_simulated_gpu

HEADS = {
    "Llama 1B": (64, 64, torch.bfloat16, None),
    "Phi-3": (96, 96, torch.bfloat16, None),
    "Llama 8B": (128, 128, torch.bfloat16, None),
    "DeepSeek": (192, 128, torch.bfloat16, None),
    "Gemma 2": (256, 256, torch.bfloat16, 50.0),
    "Llama 8B in float32": (128, 128, torch.float32, None),
}


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, 89, 90])
@pytest.mark.parametrize("model", HEADS)
def test_flex_attention_fits_in_shared_memory(model, capability, tmp_path):
    forward, backward = on_simulated_gpu(generated_code, capability, *HEADS[model])
    for name, module in ("forward", forward), ("backward", backward):
        used = shared_bytes(module, capability, tmp_path / f"{name}.py")
        assert 0 < used <= SHARED_MEMORY[capability], name

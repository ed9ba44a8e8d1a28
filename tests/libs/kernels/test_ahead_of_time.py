import pytest
import torch

from libs.kernels.cross_entropy import op as cross_entropy
from libs.kernels.rms_norm import op as rms_norm
from libs.kernels.rope import op as rope
from libs.kernels.swiglu import op as swiglu
from tests.libs.kernels.ahead_of_time import build, meta

TOKENS = 16384


def norm(width, residual):
    return (
        rms_norm.triton,
        meta(TOKENS, width),
        meta(TOKENS, width) if residual else None,
        meta(width, dtype=torch.float32),
        1e-5,
    )


def rotation(heads, kv_heads, head_dim, interleaved):
    angles = meta(TOKENS, dtype=torch.long), meta(head_dim // 2, dtype=torch.float32)
    return rope.triton, meta(TOKENS, heads, head_dim), meta(TOKENS, kv_heads, head_dim), *angles, 1.0, interleaved


def loss(width, vocab_size):
    return cross_entropy.triton, meta(TOKENS, width), meta(vocab_size, width), meta(TOKENS, dtype=torch.long), None, 1.0


CALLS = {
    "rms_norm of GPT-2": norm(768, False),
    "rms_norm of Llama 8B": norm(4096, True),
    "rms_norm of Llama 70B": norm(8192, True),
    "rope of Llama 8B": rotation(32, 8, 128, False),
    "rope of DeepSeek": rotation(16, 1, 64, True),
    "swiglu of two projections": (swiglu.triton, meta(TOKENS, 14336), meta(TOKENS, 14336)),
    "swiglu of one": (swiglu.triton, *meta(TOKENS, 2 * 1536).chunk(2, -1)),
    "loss of GPT-2": loss(768, 50257),
    "loss of Llama 3": loss(4096, 128256),
}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("call", CALLS)
def test_kernels_build_with_wide_loads_and_no_spills(call, capability):
    builds = build(capability, *CALLS[call])
    assert builds
    for kernel in builds:
        assert kernel.stack_bytes == 0, kernel.name
        assert kernel.has_16_byte_loads, kernel.name
        assert kernel.two_byte_accesses <= call.startswith("loss"), kernel.name  # it reads one target logit

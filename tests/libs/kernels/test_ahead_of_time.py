from itertools import product

import pytest
import torch

from libs.kernels.cross_entropy import op as cross_entropy
from libs.kernels.decode_attention import op as decode_attention
from libs.kernels.expert_mlp import op as expert_mlp
from libs.kernels.rms_norm import op as rms_norm
from libs.kernels.rope import op as rope
from libs.kernels.swiglu import op as swiglu
from tests.libs.kernels.ahead_of_time import SHARED_MEMORY, build, meta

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


def loss(width, vocab_size, cap=None):
    targets = meta(TOKENS, dtype=torch.long)
    return cross_entropy.triton, meta(TOKENS, width), meta(vocab_size, width), targets, None, 1.0, cap


def decoding(heads, kv_heads, size, value_size, window=None, chunk=None, softcap=None, sinks=None):
    own = meta(64, kv_heads, 1024, size), meta(64, kv_heads, 1024, value_size)
    shared = meta(kv_heads, 4096, size), meta(kv_heads, 4096, value_size)
    layout = decode_attention.Layout(*(meta(count, dtype=torch.long) for count in [64] * 3 + [4096] * 3))
    return decode_attention.triton, meta(64, heads, size), *own, *shared, layout, 0.1, window, chunk, softcap, sinks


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
    "loss of Gemma 2": loss(2304, 256000, 30.0),
    "decoding of Llama 8B": decoding(32, 8, 128, 128),
    "decoding of gpt-oss": decoding(64, 8, 64, 64, window=128, sinks=meta(64, dtype=torch.float32)),
    "decoding of Gemma 2": decoding(8, 4, 256, 256, window=4096, softcap=50.0),
    "decoding of Llama 4": decoding(40, 8, 128, 128, chunk=8192),
    "decoding of DeepSeek": decoding(16, 16, 192, 128),
}


# A build takes about a second, so `make test` runs only these.
QUICK = [("loss of Llama 3", "gfx942"), ("decoding of gpt-oss", 80)]
QUICK += [(call, sm) for call in CALLS for sm in (80, 90) if not call.startswith(("decoding", "loss of Gemma"))]


@pytest.mark.parametrize(
    ("call", "capability"),
    [pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow) for case in product(CALLS, SHARED_MEMORY)],
)
def test_kernels_build_with_wide_loads_and_no_spills(call, capability):
    builds = build(capability, *CALLS[call])
    assert builds
    for kernel in builds:
        assert kernel.stack_bytes == 0, kernel.name
        assert kernel.has_16_byte_loads, kernel.name
        if not call.startswith("decoding"):
            assert kernel.two_byte_accesses <= call.startswith("loss"), kernel.name  # it reads one target logit
        elif kernel.name != "_merge_kernel":
            assert kernel.uses_tensor_cores and not kernel.has_2_byte_accesses, kernel.name


@pytest.mark.slow
def test_the_expert_mlp_builds_for_rocm():
    routing = meta(4096, 6, dtype=torch.int64), meta(4096, 6, dtype=torch.float32)
    frozen = meta(59, 2816, 2048).detach(), meta(59, 2048, 1408).detach()
    trained = [meta(*shape, dtype=torch.float32) for shape in [(1408, 2048), (1408, 2048), (2048, 1408)]]
    builds = build("gfx942", expert_mlp.OP.triton, meta(4096, 2048), *routing, *frozen, *trained)
    assert builds and all(kernel.uses_tensor_cores and kernel.stack_bytes == 0 for kernel in builds)

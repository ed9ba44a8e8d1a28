from importlib import import_module
from itertools import product

import pytest
import torch
from triton.runtime.jit import JITFunction

from libs.kernels.attention.copies import Copies
from libs.kernels.cross_entropy import op as cross_entropy
from libs.kernels.decode_attention import op as decode_attention
from libs.kernels.divergence import op as divergence
from libs.kernels.expert_mlp import launch as expert_launch
from libs.kernels.expert_mlp import op as expert_mlp
from libs.kernels.likeliest import op as likeliest
from libs.kernels.rms_norm import op as rms_norm
from libs.kernels.rope import op as rope
from libs.kernels.swiglu import op as swiglu
from tests.launch import ROOT
from tests.libs.kernels.ahead_of_time import SHARED_MEMORY, build, intercept, meta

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


def joined_rotation(heads, kv_heads, head_dim):
    q, k, v = meta(TOKENS, heads + 2 * kv_heads, head_dim).split([heads, kv_heads, kv_heads], 1)
    return rope.triton, q, k, *rotation(heads, kv_heads, head_dim, False)[3:], v


def copies(kv_heads, head_dim):
    indices = (meta(size, dtype=torch.int32) for size in (TOKENS + 450, TOKENS + 450, TOKENS + 1))
    return Copies.apply, meta(TOKENS, kv_heads, head_dim), meta(TOKENS, kv_heads, head_dim), *indices


def loss(width, vocab_size, cap=None):
    targets = meta(TOKENS, dtype=torch.long)
    return cross_entropy.OP.triton, meta(TOKENS, width), meta(vocab_size, width), targets, None, 1.0, cap


def decoding(heads, kv_heads, size, value_size, window=None, chunk=None, softcap=None, sinks=None):
    new = meta(64, kv_heads, size), meta(64, kv_heads, value_size)
    cache = meta(kv_heads, 4096, size), meta(kv_heads, 4096, value_size)
    layout = decode_attention.Layout(
        *(meta(*shape, dtype=torch.long) for shape in [(64,)] * 4 + [(64, 256), (4, 1024)])
    )
    return decode_attention.triton, meta(64, heads, size), *new, *cache, layout, 0.1, window, chunk, softcap, sinks


CALLS = {
    "top-k and top-p": (
        likeliest.triton,
        meta(64, 128256, dtype=torch.float32),
        meta(64, dtype=torch.long),
        meta(64, dtype=torch.float32),
    ),
    "rms_norm of GPT-2": norm(768, False),
    "rms_norm of Llama 8B": norm(4096, True),
    "rms_norm of Llama 70B": norm(8192, True),
    "rope of Llama 8B": rotation(32, 8, 128, False),
    "rope of DeepSeek": rotation(16, 1, 64, True),
    "rope of one projection": joined_rotation(32, 8, 64),
    "copied keys of Llama 1B": copies(8, 64),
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
QUICK = [("loss of Llama 3", "gfx942"), ("decoding of gpt-oss", 86)]
QUICK += [(call, sm) for call in CALLS for sm in (86, 90) if not call.startswith(("decoding", "loss of Gemma"))]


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
        else:
            assert kernel.uses_tensor_cores and not kernel.has_2_byte_accesses, kernel.name


def experts(dtype=torch.bfloat16):
    routing = meta(4096, 6, dtype=torch.int64), meta(4096, 6, dtype=torch.float32)
    frozen = meta(59, 2816, 2048, dtype=dtype).detach(), meta(59, 2048, 1408, dtype=dtype).detach()
    trained = [meta(*shape, dtype=torch.float32) for shape in [(1408, 2048), (1408, 2048), (2048, 1408)]]
    return expert_mlp.OP.triton, meta(4096, 2048, dtype=dtype), *routing, *frozen, *trained


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_expert_mlp_builds_with_tensor_cores_and_no_spills(capability, monkeypatch):
    if capability == 90:
        monkeypatch.setattr(expert_launch, "tiles_for", lambda hidden: expert_launch.HOPPER_TILES)
    builds = build(capability, *experts())
    assert builds and all(kernel.uses_tensor_cores and kernel.stack_bytes == 0 for kernel in builds)


@pytest.mark.slow
def test_in_float32_the_largest_tiles_fit_the_smallest_shared_memory():
    def widened(function, *args):
        is_half = [torch.is_tensor(x) and x.dtype == torch.bfloat16 for x in args]
        return function, *(x.float() if half else x for x, half in zip(args, is_half, strict=True))

    calls = [widened(*CALLS[name]) for name in ("rms_norm of Llama 70B", "decoding of Gemma 2")]
    for call in (*calls, experts(torch.float32)):
        assert max(kernel.shared_bytes for kernel in build(86, *call)) <= SHARED_MEMORY[86]


def test_these_calls_launch_every_kernel():
    launched = set()
    models = (each for width in (1536, 3584) for each in (meta(TOKENS, width), meta(151936, width), 1.0, None))
    distilling = divergence.OP.triton, *models, meta(TOKENS).detach(), 1.0, 151936  # test_divergence.py builds it.
    for call in (*CALLS.values(), experts(), distilling):
        intercept(lambda kernel, *_: launched.add(kernel.fn), *call)
    files = (file for file in (ROOT / "libs").rglob("*.py") if "\n@triton.jit" in file.read_text())
    modules = [import_module(".".join(file.relative_to(ROOT).with_suffix("").parts)) for file in files]
    functions = (each.fn for module in modules for each in vars(module).values() if isinstance(each, JITFunction))
    assert launched == {each for each in functions if each.__name__.endswith("kernel")}

import pytest
import torch

from libs.kernels.expert_mlp.linear import OP
from libs.kernels.expert_mlp.op import sort_by_expert
from libs.kernels.op import self_check
from tests.libs.kernels.ahead_of_time import build, meta

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BOTH = [False, True]


def assert_matches_reference(function, gather, transposed, tokens=21, frozen=2, trained=3, n=24, m=7, top_k=2):
    """The input and the incoming gradient are strided, and the last expert but one gets no token."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(DEVICE)

    scores = normal(tokens, frozen + trained)
    scores[:, -2] = -torch.inf
    routes = sort_by_expert(scores.topk(top_k).indices, frozen + trained)
    x = normal(n, tokens * (1 if gather else top_k)).T.requires_grad_()
    stacks = [normal(count, *((n, m) if transposed else (m, n))) for count in (frozen, trained)]
    leaves = [x, stacks[1].requires_grad_()] if trained else [x]
    actual, expected = (each(x, *stacks, *routes, top_k, gather, transposed) for each in (function, OP.reference))
    grad = 1024 * normal(m, len(expected)).T
    torch.testing.assert_close(actual, expected)
    for got, wanted in zip(*(torch.autograd.grad(out, leaves, grad) for out in (actual, expected)), strict=True):
        assert got.shape == wanted.shape and (got - wanted).norm() <= 1e-5 * wanted.norm()


@pytest.mark.parametrize("gather", BOTH)
@pytest.mark.parametrize("transposed", BOTH)
@pytest.mark.parametrize("path", ["pytorch", "onednn", "triton"])
def test_output_and_gradients_equal_the_reference(path, transposed, gather, monkeypatch):
    monkeypatch.setattr("libs.kernels.expert_mlp.loops.uses_onednn", lambda _: path == "onednn")
    assert_matches_reference(OP.triton if path == "triton" else OP.pytorch, gather, transposed)


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"frozen": 0}, {"frozen": 3, "trained": 0, "top_k": 1}], ids=str)
@pytest.mark.parametrize("function", [OP.pytorch, OP.triton], ids=["pytorch", "triton"])
def test_no_tokens_and_empty_stacks_work(function, sizes):
    assert_matches_reference(function, True, False, **sizes)


def test_it_compiles_as_one_graph():
    compiled = torch.compile(lambda *args: OP.pytorch(*args), fullgraph=True, backend="aot_eager")
    assert_matches_reference(compiled, False, True)


def test_the_kernel_passes_its_self_check():
    self_check(OP.triton, OP.reference, OP.example, (torch.bfloat16, 8, 24, 2, True, False), torch.device(DEVICE))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("matrix", [(2880, 5760), (2880, 16)], ids=["gpt_oss", "lora"])
def test_builds_at_real_sizes_use_tensor_cores_and_spill_nothing(matrix, capability, monkeypatch):
    from libs.kernels.expert_mlp import launch

    tiles = launch.HOPPER_TILES if capability == 90 else launch.PORTABLE_TILES
    monkeypatch.setattr(launch, "tiles_for", lambda _: tiles)
    routes = meta(4 * 4096, dtype=torch.int64), meta(33, dtype=torch.int32)
    stacks = meta(24, *matrix).detach(), meta(8, *matrix)
    builds = build(capability, OP.triton, meta(4096, 2880), *stacks, *routes, 4, True, True)
    assert len(builds) == 3
    for kernel in builds:
        assert kernel.stack_bytes == 0 and ("wgmma" if capability == 90 else "mma.sync") in kernel.ptx, kernel.name


@pytest.mark.gpu
@pytest.mark.parametrize("gather", BOTH)
@pytest.mark.parametrize("transposed", BOTH)
def test_on_a_gpu_bfloat16_equals_the_float64_reference(transposed, gather):
    for sizes in ((2880, 5760), (2880, 16)):
        shape_class = (torch.bfloat16, *sizes, 4, gather, transposed)
        self_check(OP.triton, OP.reference, OP.example, shape_class, torch.device("cuda"))

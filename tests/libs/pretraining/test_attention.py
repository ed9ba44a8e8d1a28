"""`Attend`'s options hold on whole rows, on documents and under context parallelism."""

import pytest
import torch

from libs.errors import UserError
from libs.kernels import DocumentMask, Kernels
from libs.parallel import Mesh, RingAttention
from libs.parallel.context import zigzag_positions
from libs.pretraining import Attend
from tests.launch import on_ranks
from tests.tiny_models import assert_near

SEQ = 24


def dense(q, k, v, starts, window=SEQ, scale=0.25, softcap=None, sinks=None):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    back, document = torch.arange(SEQ)[:, None] - torch.arange(SEQ), starts.cumsum(1).to("cpu")
    seen = (back >= 0) & (back < window) & (document[:, None, :, None] == document[:, None, None, :])
    weights = scores.exp() * seen
    total = weights.sum(3, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("bhqk,bkhd->bqhd", weights / total, v)


def check(cp, device="cpu"):
    mesh, torch_random = Mesh.from_env(device, cp=cp), torch.Generator().manual_seed(0)
    ours = zigzag_positions(SEQ, mesh.cp, torch.device("cpu")) if cp > 1 else slice(None)
    for heads, kv_heads, masked, options in [
        (4, 2, False, {"window": 5}),
        (3, 1, True, {"window": 4, "scale": 0.7}),
        (3, 3, False, {"softcap": 2.0, "sinks": torch.tensor([0.5, -1.0, 2.0])}),
        (4, 2, True, {}),
    ]:
        q, k, v, grad = (torch.randn(2, SEQ, h, 16, generator=torch_random) for h in (heads, kv_heads, kv_heads, heads))
        starts = torch.rand(2, SEQ, generator=torch_random) < 0.1 * masked
        expected = dense(*(x.requires_grad_() for x in (q, k, v)), starts, **options)
        expected.backward(grad)
        parts = [x.detach()[:, ours].to(device).requires_grad_() for x in (q, k, v)]
        ring = RingAttention(mesh.cp) if cp > 1 else None
        attend = Attend(Kernels("torch", mesh.device), DocumentMask(starts) if masked else None, ring)
        found = attend(None, *parts, **{n: x.to(device) if n == "sinks" else x for n, x in options.items()})
        found.backward(grad[:, ours].to(device))
        assert_near(found.cpu(), expected[:, ours])
        for part, whole in zip(parts, (q, k, v), strict=True):
            assert_near(part.grad.cpu(), whole.grad[:, ours])


def test_options_hold_on_rows_and_on_documents():
    check(1)


def test_options_hold_under_context_parallelism():
    on_ranks(2, check, 2)


def compiled_graphs(cp):
    mesh, graphs = Mesh.from_env("cpu", cp=cp), []
    ring = RingAttention(mesh.cp) if cp > 1 else None
    layer = torch.compile(
        lambda x, attend: attend(None, x, x, x) + x,
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    for _ in range(2):
        attend, x = Attend(Kernels("torch"), None, ring), torch.randn(1, 8, 2, 8, requires_grad=True) + 0
        for _ in range(3):
            x = layer(x, attend)
            attend.check()
    return len(graphs)


@pytest.mark.parametrize("cp", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_all_layers_and_passes_share_one_compiled_graph(cp):
    assert on_ranks(cp, compiled_graphs, cp) == [1] * cp


@pytest.mark.gpu
def test_options_hold_on_a_gpu():
    check(1, "cuda")


def test_a_block_that_attends_by_itself_is_refused_unless_its_rows_are_plain():
    Attend(Kernels("torch")).check()
    with pytest.raises(UserError, match="does not call attend"):
        Attend(Kernels("torch"), DocumentMask(torch.zeros(1, 4, dtype=torch.bool))).check()

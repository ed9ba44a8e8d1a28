import pytest
import torch

from libs.kernels import DocumentMask
from libs.parallel import Mesh, RingAttention
from libs.parallel.context import (
    _blocks,
    _visible,
    attend_block,
    attend_block_backward,
    merge_block,
    zigzag_positions,
)
from libs.parallel.mesh import Axis
from tests.launch import on_ranks


def inputs(seq_len, heads, kv_heads, head_dim, dtype=torch.float32, device="cpu"):
    """q, k, v and the output's gradient, with positions before heads in memory as a model has them."""
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(2, seq_len, count, head_dim, generator=generator).to(device, dtype).transpose(1, 2)
        for count in (heads, kv_heads, kv_heads, heads)
    ]


def written_out(q, k, v, grad):
    """Causal attention and its gradients, in fp64."""
    q, k, v = (x.double().requires_grad_() for x in (q, k, v))
    keys, values = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ keys.mT / q.shape[-1] ** 0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    out = scores.masked_fill(future, -torch.inf).softmax(-1) @ values
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), grad.double())]


def error(actual, expected):
    return float((actual.detach().double() - expected).norm() / expected.norm())


def positions_of(rank, size, seq_len):
    return zigzag_positions(seq_len, Axis(tuple(range(size)), rank, None), torch.device("cpu"))


def ring_errors():
    errors = []
    for size in (2, 4):
        mesh = Mesh.from_env("cpu", cp=size)
        for shape in [(48, 6, 2, 16), (2 * size, 3, 3, 8), (40, 4, 1, 6)]:
            q, k, v, grad = inputs(*shape)
            ours = zigzag_positions(shape[0], mesh.cp, mesh.device)
            parts = [x[:, :, ours].requires_grad_() for x in (q, k, v)]
            out = RingAttention(mesh.cp)(*parts)
            results = [out, *torch.autograd.grad(out, parts, grad[:, :, ours])]
            errors += [error(a, b[:, :, ours]) for a, b in zip(results, written_out(q, k, v, grad), strict=True)]
    return errors


def test_ring_attention_and_its_gradients_equal_causal_attention():
    assert torch.tensor(on_ranks(4, ring_errors)).max() < 1e-5


@pytest.mark.parametrize("size", [2, 3, 8])
def test_each_visit_is_the_causal_mask_and_costs_every_rank_the_same(size):
    seq_len, costs = 6 * size, set()
    assert sorted(torch.cat([positions_of(r, size, seq_len) for r in range(size)])) == list(range(seq_len))
    for rank in range(size):
        for source in range(size):
            queries, keys, causal = _visible(rank, source, 6)
            mask = torch.zeros(6, 6, dtype=torch.bool)
            mask[queries, keys] = True
            expected = positions_of(rank, size, seq_len)[:, None] >= positions_of(source, size, seq_len)
            assert torch.equal(mask.tril() if causal else mask, expected)
            costs.add((source == rank, int(expected.sum())))
    assert costs == {(True, 21), (False, 18)}


@pytest.mark.parametrize("size", [2, 3])
def test_the_blocks_of_documents_cover_each_visible_pair_once(size):
    seq_len = 8 * size
    starts = DocumentMask(torch.rand(5, seq_len, generator=torch.Generator().manual_seed(0)) < 0.2).starts
    ids, seen = starts.cumsum(1), torch.zeros(5, 1, seq_len, seq_len)
    for rank in range(size):
        for source in range(size):
            ours, theirs = (positions_of(each, size, seq_len) for each in (rank, source))
            for (rows, _, queries), (_, _, keys), causal in _blocks(rank, source, size, 8, starts):
                block = torch.ones(len(ours[queries]), len(theirs[keys]))
                seen[rows, 0, ours[queries, None], theirs[keys]] += block.tril() if causal else block
    assert torch.equal(seen[:, 0], (ids[:, :, None] == ids[:, None]).float().tril())


def on_cuda(dtype, tolerance):
    return pytest.param("cuda", dtype, tolerance, marks=pytest.mark.gpu)


@pytest.mark.parametrize("shape", [(3 * 2 * 25, 6, 2, 64), (3 * 2 * 128, 2, 2, 128)])
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        on_cuda(torch.float32, 1e-5),
        on_cuda(torch.float16, 2e-3),
        on_cuda(torch.bfloat16, 1.5e-2),
    ],
)
def test_merged_blocks_equal_attention_over_the_whole_sequence(device, dtype, tolerance, shape):
    """Three ranks' visits, made one after another on one device."""
    q, k, v, grad = inputs(*shape, dtype, device)
    scale, held = shape[-1] ** -0.5, [positions_of(rank, 3, shape[0]) for rank in range(3)]
    whole_out, dq, dk, dv = (torch.zeros(x.shape, device=device) for x in (q, q, k, v))
    for rank, ours in enumerate(held):
        visits = [
            (held[source], *_visible(rank, source, len(ours))) for source in (rank, (rank - 1) % 3, (rank - 2) % 3)
        ]
        our_q, our_grad = q[:, :, ours], grad[:, :, ours]
        out = torch.zeros(our_q.shape, device=device)
        lse = torch.full(our_q.shape[:3], -torch.inf, device=device)
        for theirs, queries, keys, causal in visits:
            kv = [x[:, :, theirs][:, :, keys] for x in (k, v)]
            block = attend_block(our_q[:, :, queries], *kv, causal, scale)
            merge_block(out[:, :, queries], lse[:, :, queries], *block)
        whole_out[:, :, ours] = out
        for theirs, queries, keys, causal in visits:
            kv = [x[:, :, theirs][:, :, keys] for x in (k, v)]
            sliced = [x[:, :, queries] for x in (our_grad, our_q, out.to(dtype), lse)]
            block_dq, block_dk, block_dv = attend_block_backward(*sliced, *kv, causal, scale)
            dq[:, :, ours[queries]] += block_dq
            dk[:, :, theirs[keys]] += block_dk
            dv[:, :, theirs[keys]] += block_dv
    for actual, expected in zip((whole_out, dq, dk, dv), written_out(q, k, v, grad), strict=True):
        assert error(actual, expected) < tolerance

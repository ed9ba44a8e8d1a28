import pytest
import torch
import torch.distributed as dist

from libs.kernels import Kernels
from libs.kernels.cross_entropy import op as cross_entropy
from libs.parallel import Mesh
from tests.launch import on_ranks
from tests.libs.kernels.cases import TOLERANCE, error, every_dtype, every_path, randn, shared_kernels, strided


def problem(device="cpu", dtype=torch.float32, rows=8, width=24, vocab_size=257):
    """Every third target is ignored, and the incoming gradient has both signs and a zero."""
    targets = torch.randint(vocab_size, (rows,), generator=torch.Generator().manual_seed(0))
    targets[1::3] = -100
    incoming = randn(rows, device=device, seed=3)
    incoming[:1] = 0
    weight = randn(vocab_size, width, device=device) * width**-0.5
    return randn(rows, width, device=device, dtype=dtype), weight, targets.to(device), incoming


def formula(hidden, weight, targets, logit_scale=1.0, cap=None):
    logits = logit_scale * hidden @ weight.T
    log_probs = (cap * (logits / cap).tanh() if cap else logits).log_softmax(-1)
    return log_probs.gather(-1, targets.clamp(min=0)[..., None])[..., 0] * (targets != -100)


def with_gradients(function, hidden, weight, incoming):
    hidden, weight = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    result = function(hidden, weight)
    return result, *torch.autograd.grad(result, [hidden, weight], incoming.to(result.dtype))


@every_path
@every_dtype
@pytest.mark.parametrize("cap", [None, 0.8])
def test_log_probs_and_their_gradients_equal_the_formula_for_any_incoming_gradient(
    choice, device, dtype, cap, monkeypatch
):
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda *_: 3)
    hidden, weight, targets, incoming = problem(device, dtype)
    kernels, before = shared_kernels(choice, device), incoming.clone()
    found = with_gradients(
        lambda h, w: kernels.linear_log_probs(h, w, targets, logit_scale=0.5, logit_cap=cap),
        strided(hidden),
        weight,
        strided(incoming),
    )
    expected = with_gradients(lambda h, w: formula(h, w, targets, 0.5, cap), hidden.double(), weight.double(), incoming)
    assert found[0].dtype == torch.float32 and torch.equal(incoming, before)
    assert max(error(*pair) for pair in zip(found, expected, strict=True)) <= TOLERANCE[dtype]


@every_path
@pytest.mark.parametrize("rows", [0, 2])
def test_no_tokens_or_only_ignored_ones_give_zeros(choice, device, rows):
    hidden, weight, targets, incoming = problem(device, rows=rows)
    kernels = shared_kernels(choice, device)
    found = with_gradients(lambda h, w: kernels.linear_log_probs(h, w, targets * 0 - 100), hidden, weight, incoming)
    assert [tensor.shape for tensor in found] == [(rows,), hidden.shape, weight.shape]
    assert not any(tensor.any() for tensor in found)


def test_backward_keeps_no_logits():
    hidden, weight, targets, _ = problem()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        Kernels().linear_log_probs(hidden.requires_grad_(), weight.requires_grad_(), targets)
    assert {tensor.data_ptr() for tensor in saved} == {tensor.data_ptr() for tensor in (hidden, weight, targets)}


def test_log_probs_compile_into_one_graph():
    hidden, weight, targets, incoming = problem()
    kernels = Kernels()
    compiled = torch.compile(lambda h, w: kernels.linear_log_probs(h, w, targets), fullgraph=True, backend="aot_eager")
    found = with_gradients(compiled, hidden, weight, incoming)
    expected = with_gradients(lambda h, w: formula(h, w, targets), hidden.double(), weight.double(), incoming)
    assert max(error(*pair) for pair in zip(found, expected, strict=True)) <= TOLERANCE[torch.float32]


def test_vocabulary_shards_give_the_whole_log_probs_and_their_share_of_the_gradients():
    def errors():
        mesh, (hidden, weight, targets, incoming) = Mesh.from_env("cpu", tp=2), problem()
        ids = slice(0, 130) if mesh.rank == 0 else slice(130, None)
        options = {"vocab_start": ids.start, "vocab_size": len(weight), "group": mesh.tp.group}
        found = with_gradients(
            lambda h, w: Kernels().linear_log_probs(h, w, targets, **options), hidden, weight[ids], incoming
        )
        dist.all_reduce(found[1])
        *expected, dweight = with_gradients(
            lambda h, w: formula(h, w, targets), hidden.double(), weight.double(), incoming
        )
        return [error(*pair) for pair in zip(found, [*expected, dweight[ids]], strict=True)]

    assert max(map(max, on_ranks(2, errors))) <= TOLERANCE[torch.float32]

from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from libs.kernels import Kernels
from libs.kernels.cross_entropy import op as cross_entropy
from tests.launch import on_ranks
from tests.libs.kernels.cases import (
    TOLERANCE,
    assert_matches,
    error,
    every_dtype,
    every_path,
    padded_rows,
    plain_loss,
    randn,
    shared_kernels,
    strided,
)


def problem(device="cpu", dtype=torch.float32, rows=6, width=24, vocab_size=257):
    """Every third target is ignored, and the first and last ids occur."""
    targets = torch.randint(vocab_size, (rows,), generator=torch.Generator().manual_seed(0))
    targets[:1], targets[-1:], targets[1::3] = 0, vocab_size - 1, -100
    weight = randn(vocab_size, width, device=device) * width**-0.5
    return randn(rows, width, device=device, dtype=dtype), weight, targets.to(device)


def check(kernels, hidden, weight, targets, layout=lambda x: x, **options):
    assert_matches(
        lambda hidden, weight: kernels.linear_cross_entropy(hidden, weight, targets, **options),
        lambda hidden, weight: plain_loss(hidden, weight, targets, **options),
        hidden,
        weight,
        layout=layout,
    )


class Matmuls(TorchDispatchMode):
    """Records the shape of every product."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "mm" in function.__name__:
            self.shapes.append(tuple(result.shape))
        return result


@pytest.fixture
def chunks_of_three(monkeypatch):
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda *_: 3)
    monkeypatch.setattr("libs.kernels.matmul._CPU_PIECE", 600)  # two rows of logits
    monkeypatch.setattr(cross_entropy, "_LARGE_VOCABULARY", 0)
    monkeypatch.setattr(cross_entropy, "_IDS_PER_THREAD", 7)


@every_path
@every_dtype
def test_loss_equals_its_formula_over_several_chunks(choice, device, dtype, chunks_of_three):
    hidden, weight, targets = problem(device, dtype, rows=8)
    target_weights = torch.tensor([[1, 2, 0, 40], [1, -3, 1, 5]], device=device)
    inputs = hidden.view(2, 4, -1), weight, targets.view(2, 4)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        check(shared_kernels(choice, device), *inputs, target_weights=target_weights, logit_scale=1 / 6)


@every_path
@every_dtype
@pytest.mark.parametrize(("logit_scale", "logit_cap"), [(0.5, 1), (4.0, 30.0)])
def test_capped_loss_equals_its_formula(choice, device, dtype, logit_scale, logit_cap, chunks_of_three):
    check(shared_kernels(choice, device), *problem(device, dtype), logit_scale=logit_scale, logit_cap=logit_cap)


@every_path
def test_logits_far_past_the_cap_are_right(choice, device):
    check(shared_kernels(choice, device), *problem(device), logit_scale=100.0, logit_cap=2.0)


@every_path
@pytest.mark.parametrize("layout", [strided, padded_rows])
def test_loss_takes_views(choice, device, layout):
    hidden, weight, targets = problem(device)
    targets = torch.stack([targets.abs(), targets], 1)[:, 0]
    weights = strided(randn(6, device=device))
    check(shared_kernels(choice, device), hidden, weight, targets, layout, target_weights=weights)


@every_path
def test_a_vocabulary_of_several_tiles_with_huge_logits_is_right(choice, device):
    hidden, weight, targets = problem(device, rows=3, vocab_size=50257)
    check(shared_kernels(choice, device), 30 * hidden, weight, targets)


@every_path
@pytest.mark.parametrize("rows", [0, 4])
def test_no_trained_target_gives_zero_and_not_nan(choice, device, rows):
    hidden, weight, targets = problem(device, rows=rows)
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    loss = shared_kernels(choice, device).linear_cross_entropy(*leaves, targets.fill_(-100))
    assert loss == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, leaves))


@every_path
def test_padding_rows_of_the_head_take_no_probability_and_no_gradient(choice, device):
    kernels, (hidden, weight, targets) = shared_kernels(choice, device), problem(device)
    assert_matches(
        lambda hidden, weight: kernels.linear_cross_entropy(hidden, weight, targets, vocab_size=257),
        lambda hidden, weight: plain_loss(hidden, weight[:257], targets),
        hidden,
        torch.cat([weight, 5 * weight[:63]]),
    )


@every_path
def test_backward_can_run_again_with_another_scale(choice, device):
    hidden, weight, targets = problem(device)
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    loss = shared_kernels(choice, device).linear_cross_entropy(*leaves, targets)
    results = {scale: torch.autograd.grad(scale * loss, leaves, retain_graph=scale != 7) for scale in (3, 5, 7)}
    expected = torch.autograd.grad(plain_loss(hidden.double(), weight.double(), targets), leaves)
    for scale, gradients in results.items():
        assert all(error(result, scale * wanted) < 1e-5 for result, wanted in zip(gradients, expected, strict=True))


@every_path
@pytest.mark.parametrize(("count", "scale"), [(1e-4, 2.0**16), (1e6, 2.0**-16)])
def test_float16_gradients_neither_vanish_nor_overflow_under_a_loss_scale(choice, device, count, scale):
    hidden, weight, targets = problem(device, torch.float16, rows=3, vocab_size=50257)
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    counts = torch.full((3,), count, device=device)
    loss = shared_kernels(choice, device).linear_cross_entropy(*leaves, targets, target_weights=counts)
    dhidden, dweight = torch.autograd.grad(scale * loss, leaves)
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    expected = torch.autograd.grad(scale * plain_loss(*exact, targets, counts), exact)
    assert error(dhidden, expected[0]) < 1e-3
    assert error(dweight[1:-1], expected[1][1:-1]) < 2e-3  # rows that only tiny probabilities reach


def test_only_the_matmuls_that_are_needed_run():
    def products(hidden_trains, weight_trains):
        hidden, weight, targets = problem()
        leaves = hidden.requires_grad_(hidden_trains), weight.requires_grad_(weight_trains)
        with Matmuls() as matmuls:
            loss = Kernels("torch").linear_cross_entropy(*leaves, targets)
            if loss.requires_grad:
                loss.backward()
        assert error(loss, plain_loss(hidden.double(), weight.double(), targets)) < 1e-6
        return matmuls.shapes

    logits, dhidden, dweight = (4, 257), (4, 24), (257, 24)  # two rows of the six are ignored
    assert products(True, True) == [logits, dhidden, dweight]
    assert products(True, False) == [logits, dhidden]
    assert products(False, True) == [logits, dweight]
    with torch.no_grad():
        assert products(True, True) == [logits]


def test_a_gpu_gets_large_aligned_chunks_of_an_odd_vocabulary_and_never_all_the_logits():
    hidden = torch.empty(65536, 768, device="meta", requires_grad=True)
    weight = torch.empty(50257, 768, device="meta", requires_grad=True)
    with Matmuls() as matmuls:
        Kernels("torch").linear_cross_entropy(hidden, weight, hidden.new_empty(65536, dtype=torch.long))
    assert all(size % 128 == 0 for shape in matmuls.shapes for size in shape)
    assert all(2048 <= rows <= 16384 for rows, columns in matmuls.shapes if columns > 768)


@pytest.mark.parametrize("target", [257, -1])
def test_a_target_outside_the_vocabulary_is_refused(target):
    hidden, weight, targets = problem()
    targets[2] = target
    with pytest.raises(IndexError, match=f"target {target} is outside"):
        Kernels("torch").linear_cross_entropy(hidden, weight, targets)


def sharded_errors():
    dist.init_process_group("gloo")
    errors = []
    # Unequal shards, a padded shard, and a shard that is all padding.
    for choice, bounds, cap in product(("torch", "triton"), ([0, 100, 257], [0, 160, 320], [0, 272, 320]), (None, 2)):
        hidden, weight, targets = problem()
        weight, counts = torch.cat([weight, 5 * weight[:63]]), randn(6).abs()
        start, stop = bounds[dist.get_rank() : dist.get_rank() + 2]
        leaves = hidden.clone().requires_grad_(), weight[start:stop].clone().requires_grad_()
        loss = Kernels(choice).linear_cross_entropy(
            *leaves,
            targets,
            target_weights=counts,
            logit_cap=cap,
            vocab_start=start,
            vocab_size=257,
            group=dist.group.WORLD,
        )
        dhidden, dweight = torch.autograd.grad(loss, leaves)
        dist.all_reduce(dhidden)
        exact = hidden.double().requires_grad_(), weight.double().requires_grad_()
        expected = plain_loss(exact[0], exact[1][:257], targets, counts, logit_cap=cap)
        expected.backward()
        errors += [error(loss, expected), error(dhidden, exact[0].grad), error(dweight, exact[1].grad[start:stop])]
    return errors


def test_vocabulary_shards_give_the_whole_loss_and_their_share_of_the_gradients():
    assert all(value <= TOLERANCE[torch.float32] for errors in on_ranks(2, sharded_errors) for value in errors)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "vocab_size"), [(3001, 50257), (1201, 128256)])
def test_loss_is_right_at_real_sizes(rows, vocab_size, monkeypatch):
    monkeypatch.setattr(cross_entropy, "_GPU_CHUNK", 2**26)  # several chunks, with a reference that fits
    check(shared_kernels("triton", "cuda"), *problem("cuda", torch.bfloat16, rows, 256, vocab_size))
    torch.cuda.empty_cache()

from itertools import product

import pytest
import torch

from libs.kernels import Kernels
from libs.kernels.cross_entropy import op as cross_entropy
from libs.kernels.divergence import op as divergence
from libs.kernels.divergence.op import Logits
from tests.libs.kernels.ahead_of_time import SHARED_MEMORY, build, meta
from tests.libs.kernels.cases import TOLERANCE, error, every_dtype, every_path, randn, shared_kernels, strided

VOCAB_SIZE = 257
every_beta = pytest.mark.parametrize("beta", [0, 0.3, 1])


def problem(device="cpu", dtype=torch.float32, rows=5, caps=(None, None), scale=0.5):
    """The models differ in width, in scale, and in how far they pad the vocabulary."""
    options = {"device": device, "dtype": dtype}
    student = Logits(randn(rows, 24, **options), randn(260, 24, device=device) / 2, scale, caps[0])
    teacher = Logits(randn(rows, 40, **options), randn(272, 40, **options) / 4, 1.5 * scale, caps[1])
    return student, teacher, torch.arange(rows, device=device) % 3


def formula(student, teacher, weights, beta, vocab_size=VOCAB_SIZE):
    def distribution(hidden, weight, scale, cap):
        logits = scale * hidden.double() @ weight[:vocab_size].double().T
        return torch.distributions.Categorical(logits=cap * (logits / cap).tanh() if cap else logits)

    p, q, kl = distribution(*student), distribution(*teacher), torch.distributions.kl_divergence
    m = torch.distributions.Categorical((1 - beta) * p.probs + beta * q.probs)
    return (weights * {0: kl(q, p), 1: kl(p, q)}.get(beta, beta * kl(q, m) + (1 - beta) * kl(p, m))).sum()


def with_gradients(function, student, *args, **kwargs):
    hidden, weight = student.hidden.detach().requires_grad_(), student.weight.detach().requires_grad_()
    loss = function(student._replace(hidden=hidden, weight=weight), *args, **kwargs)
    return loss, *torch.autograd.grad(3 * loss, [hidden, weight])


def worst_error(kernels, student, teacher, weights, beta):
    found = with_gradients(kernels.linear_divergence, student, teacher, weights, beta=beta, vocab_size=VOCAB_SIZE)
    exact = student._replace(hidden=student.hidden.double(), weight=student.weight.double())
    assert found[0].dtype == torch.float32 and not found[2][VOCAB_SIZE:].any()
    return max(error(*pair) for pair in zip(found, with_gradients(formula, exact, teacher, weights, beta), strict=True))


@every_path
@every_dtype
@pytest.mark.parametrize(("beta", "caps"), [(0, (2.0, None)), (0.3, (2.0, 3.0)), (1, (None, 3.0))])
def test_the_loss_and_gradients_equal_the_formula_in_chunks(choice, device, dtype, beta, caps, monkeypatch):
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda *_: 2)
    student, teacher, weights = problem(device, dtype, caps=caps)
    student, before = student._replace(hidden=strided(student.hidden)), [each.clone() for each in teacher[:2]]
    assert (
        worst_error(shared_kernels(choice, device), student, teacher, strided(weights.float()), beta)
        <= TOLERANCE[dtype]
    )
    assert all(map(torch.equal, before, teacher))


@every_path
@every_beta
def test_a_row_longer_than_a_tile_and_probabilities_that_underflow_are_right(choice, device, beta):
    student = Logits(randn(2, 8, device=device), randn(9008, 8, device=device), 8.0)
    teacher = Logits(randn(2, 8, device=device, seed=1), randn(9001, 8, device=device), 8.0)
    args = teacher, torch.ones(2, device=device)
    found = with_gradients(shared_kernels(choice, device).linear_divergence, student, *args, beta=beta, vocab_size=9001)
    exact = student._replace(hidden=student.hidden.double(), weight=student.weight.double())
    expected = with_gradients(lambda each: divergence.reference(*each, *teacher, args[1], beta, 9001), exact)
    # Log-ratios here pass 128, where fp32 has steps of 2**-16. The chain rule multiplies one by 3, 8 and a weight.
    one_step = 2**-16 * 3 * 8 * float(student.weight.abs().max())
    for result, wanted in zip(found, expected, strict=True):
        torch.testing.assert_close(result.double(), wanted, rtol=1e-5, atol=one_step)


@every_path
def test_float16_holds_the_gradient_of_a_student_that_is_sure_of_what_the_teacher_rules_out(choice, device):
    hidden, weight = torch.ones(1, 1, device=device).half(), torch.zeros(2, 1, device=device).half()
    teacher = Logits(hidden, torch.tensor([[0.0], [-400.0]]).to(weight))
    run = shared_kernels(choice, device).linear_divergence
    *_, gradient = with_gradients(run, Logits(hidden, weight), teacher, hidden[0], beta=1, vocab_size=2)
    assert gradient.flatten().tolist() == pytest.approx([-300, 300], rel=1e-3)


@every_path
@pytest.mark.parametrize("rows", [0, 1])
def test_no_tokens_or_only_unweighted_ones_give_zeros(choice, device, rows):
    run = shared_kernels(choice, device).linear_divergence
    found = with_gradients(run, *problem(device, rows=rows, caps=(None, 3.0)), beta=1, vocab_size=VOCAB_SIZE)
    assert not any(tensor.any() for tensor in found)


@every_path
def test_a_frozen_head_and_evaluation_give_the_same_loss(choice, device):
    (student, *rest), kernels = problem(device, caps=(None, 3.0)), shared_kernels(choice, device)
    expected = with_gradients(kernels.linear_divergence, student, *rest, beta=1, vocab_size=VOCAB_SIZE)
    assert kernels.linear_divergence(student, *rest, beta=1, vocab_size=VOCAB_SIZE) == expected[0]
    student.hidden.requires_grad_()
    (3 * kernels.linear_divergence(student, *rest, beta=1, vocab_size=VOCAB_SIZE)).backward()
    assert torch.equal(student.hidden.grad, expected[1])


def test_no_tensor_holds_more_than_a_chunk_of_either_models_logits():
    student = Logits(torch.randn(2048, 2), torch.randn(2**15, 2))
    with torch.profiler.profile(profile_memory=True) as profile:
        with_gradients(Kernels().linear_divergence, student, student, torch.ones(2048), beta=1, vocab_size=2**15)
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 4 * 512 * 2**15


def test_a_wrong_kernel_fails_its_self_check_and_pytorch_takes_its_place(monkeypatch, caplog):
    monkeypatch.setattr("libs.kernels.divergence.kernel.divergence_step", lambda logits, *_: logits.sum(1))
    kernels = Kernels()
    kernels.uses_triton = True
    assert worst_error(kernels, *problem(), 1) <= TOLERANCE[torch.float32]
    assert "linear_divergence" in caplog.text


# Qwen2.5 pads its 151,665 ids in two ways, and Gemma 2 caps its logits.
MODELS = {"qwen": (151936, 152064, 151665, None), "gemma": (256000, 256000, 256000, 30.0)}


@pytest.mark.parametrize(
    ("model", "beta", "capability"),
    [
        pytest.param(*case, marks=[] if case == ("qwen", 1.0, 90) else pytest.mark.slow)
        for case in product(MODELS, (0.0, 0.5, 1.0), SHARED_MEMORY)
    ],
)
def test_the_kernel_builds_with_wide_loads_and_no_spills(model, beta, capability):
    rows, teacher_rows, vocab_size, cap = MODELS[model]
    student = Logits(meta(4096, 1536), meta(rows, 1536), 1.0, cap)
    teacher = Logits(meta(4096, 3584).detach(), meta(teacher_rows, 3584).detach(), 1.0, cap)
    builds = build(capability, divergence.OP.triton, *student, *teacher, meta(4096).detach(), beta, vocab_size)
    assert "_kernel" in [kernel.name for kernel in builds]
    for kernel in builds:
        assert kernel.stack_bytes == 0 and kernel.has_16_byte_loads and not kernel.has_2_byte_accesses, kernel.name

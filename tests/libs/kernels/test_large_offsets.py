"""Addresses past 2**31 elements, where 32-bit arithmetic wraps around."""

import mmap

import pytest
import torch

from tests.libs.kernels.cases import (
    assert_matches,
    error,
    frequencies,
    plain_rms_norm,
    plain_rope,
    plain_swiglu,
    randn,
    shared_kernels,
)


def cases(kernels, width):
    """Each operation as a function of two [rows, width] tensors, with its formula."""
    weight, inv_freq = randn(width, device=kernels.device), frequencies(64, kernels.device)
    position = torch.tensor([9], device=kernels.device)
    return {
        "rms_norm": (
            lambda x, r: kernels.add_rms_norm(x, r, weight, 1e-3),
            lambda x, r: (plain_rms_norm(x + r, weight), x + r),
        ),
        "swiglu": (lambda gate, up: [kernels.swiglu(gate, up)], lambda gate, up: [plain_swiglu(gate, up)]),
        "rope": (
            lambda *qk: [
                x.flatten(1) for x in kernels.rope(*(x.unflatten(1, (-1, 64)) for x in qk), position, inv_freq)
            ],
            lambda *qk: [plain_rope(x.unflatten(1, (-1, 64)), position, inv_freq).flatten(1) for x in qk],
        ),
    }


def far_apart(tensor):
    """Three rows 2**30 elements apart. The pages between them are never touched, so they take no memory."""
    memory = mmap.mmap(-1, (2**31 + 1024) * tensor.element_size(), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, (2**30, 1)).copy_(tensor)


@pytest.mark.parametrize("name", ["rms_norm", "swiglu", "rope"])
def test_rows_may_lie_over_2_to_the_31_elements_apart(name):
    inputs = [randn(3, 64, dtype=torch.float16, seed=seed) for seed in (0, 1)]
    assert_matches(*cases(shared_kernels("triton", "cpu"), 64)[name], *inputs, layout=far_apart)


def test_the_loss_reaches_logits_past_2_to_the_31_elements(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder

    from libs.kernels import launch
    from libs.kernels.cross_entropy import kernel as cross_entropy_triton

    rows, width = 2**20 + 1, 2048
    memory = mmap.mmap(-1, 2 * rows * width, flags=mmap.MAP_PRIVATE)
    logits = torch.frombuffer(memory, dtype=torch.float16).view(rows, width)
    last = logits[-1].copy_(randn(width)).double()
    # Only the last row's program runs: the interpreter would take hours over the others.
    monkeypatch.setattr(cross_entropy_triton, "launch", lambda kernel, _, *a, **k: launch.launch(kernel, (1,), *a, **k))
    monkeypatch.setattr(
        interpreter_builder, "set_grid_idx", lambda *_: setattr(interpreter_builder, "grid_idx", (rows - 1, 0, 0))
    )
    losses = cross_entropy_triton.softmax_step(logits, torch.zeros(rows, dtype=torch.long), None, width, None, True)
    assert error(losses[-1], -last.log_softmax(0)[0]) < 1e-5
    assert error(logits[-1, 1:], last.softmax(0)[1:]) < 1e-3


@pytest.mark.gpu
def test_tensors_may_have_over_2_to_the_31_elements():
    from libs.kernels.cross_entropy.kernel import softmax_step

    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    x = torch.randn(2**20 + 3, 2048, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for function, formula in cases(shared_kernels("triton", "cuda"), 2048).values():
        tail = x.detach()[-5:].double().requires_grad_()
        outputs, expected = function(x, x), formula(tail, tail)
        assert error(outputs[0][-5:], expected[0]) < 1e-2
        (gradient,) = torch.autograd.grad(outputs, x, [x.detach()] * len(outputs))
        (wanted,) = torch.autograd.grad(expected, tail, [tail.detach()] * len(outputs))
        assert error(gradient[-5:], wanted) < 1e-2
        del outputs, gradient

    logits, tail = x.detach(), x.detach()[-5:].double()
    losses = softmax_step(logits, torch.zeros(len(x), dtype=torch.long, device="cuda"), None, 2048, None, True)
    assert error(losses[-5:], -tail.log_softmax(1)[:, 0]) < 1e-5
    assert error(logits[-5:, 1:], tail.softmax(1)[:, 1:]) < 1e-2
    del x, logits
    torch.cuda.empty_cache()

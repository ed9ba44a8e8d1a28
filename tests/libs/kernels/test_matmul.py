"""The choice of a CPU's matmul library. Any CPU is offered oneDNN here: where it rounds, the check must refuse."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from libs.kernels import matmul
from libs.kernels.matmul import fastest_matmuls, uses_onednn

CPU, X = torch.device("cpu"), torch.ones(1)
AMD = {"cpu_name": "AMD EPYC", "avx512_f": True, "amx_tile": False}
LARGE, SMALL = (nn.Linear(width, width, device="meta") for width in (4096, 1024))


@pytest.fixture(autouse=True)
def _forget_verdicts():
    verdicts = matmul._onednn_is_faster, matmul._onednn_keeps_fp32
    for verdict in verdicts:
        verdict.cache_clear()
    yield
    for verdict in verdicts:
        verdict.cache_clear()


@pytest.fixture
def amd(monkeypatch):
    cpu = dict(AMD)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu, raising=False)
    monkeypatch.setattr(matmul, "_onednn_keeps_fp32", lambda: True)
    return cpu


@pytest.mark.parametrize(
    ("cpu", "device", "model", "expected"),
    [
        ({}, "cpu", LARGE, True),
        ({}, "cpu", SMALL, False),
        ({}, "cuda", LARGE, False),
        ({"cpu_name": "Intel Xeon"}, "cpu", LARGE, False),
        ({"avx512_f": False}, "cpu", LARGE, False),
        ({"amx_tile": True}, "cpu", LARGE, False),
    ],
)
def test_onednn_is_for_large_models_on_amd_without_matrix_units(amd, cpu, device, model, expected):
    amd.update(cpu)
    with fastest_matmuls(torch.device(device), model):
        assert uses_onednn(X) == expected


def test_the_setting_is_put_back_after_an_error(amd):
    with pytest.raises(KeyError), fastest_matmuls(CPU):
        raise KeyError
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_a_precision_that_the_script_set_is_kept(amd):
    torch.backends.mkldnn.matmul.fp32_precision = "ieee"
    try:
        with fastest_matmuls(CPU):
            assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_a_library_that_rounds_is_not_used(monkeypatch):
    def rounding(a, b):
        return torch.matmul(a.bfloat16().to(a.dtype) if uses_onednn(a) else a, b)

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: AMD, raising=False)
    monkeypatch.setattr(torch.Tensor, "__matmul__", rounding)
    with fastest_matmuls(CPU):
        assert not uses_onednn(X)


def test_the_check_leaves_the_random_numbers_alone():
    state = torch.get_rng_state()
    matmul._onednn_keeps_fp32()
    assert torch.equal(torch.get_rng_state(), state)


LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "columns of a wider matrix": lambda x: torch.cat([x, x], -1)[..., x.shape[-1] :],
    "one row, expanded": lambda x: x[..., :1, :].expand_as(x),
}


@given(
    sizes=st.tuples(*[st.sampled_from([1, 7, 64, 130, 300])] * 3),
    batch=st.sampled_from([(), (3,)]),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 2, st.sampled_from(list(LAYOUTS)[:3])),
    beta=st.sampled_from([0, 1]),
)
def test_products_keep_fp32_in_every_layout(sizes, batch, layouts, beta):
    (m, k, n), generator = sizes, torch.Generator().manual_seed(0)
    shapes = (m, k), (k, n), (m, n)
    a, b, out = (
        LAYOUTS[layout](torch.randn(*batch, *shape, generator=generator))
        for layout, shape in zip(layouts, shapes, strict=True)
    )
    exact = 0.5 * a.double() @ b.double() + beta * out.double()
    if not beta:
        out.fill_(torch.nan)  # as in memory that was never written
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "_onednn_is_faster", lambda: True)
        with fastest_matmuls(CPU):
            (out.baddbmm_ if batch else out.addmm_)(a, b, beta=beta, alpha=0.5)
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=1e-5 * k**0.5)

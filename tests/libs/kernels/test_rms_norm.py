import pytest
import torch

from tests.libs.kernels.cases import (
    assert_matches,
    error,
    every_dtype,
    every_path,
    padded_rows,
    plain_rms_norm,
    randn,
    shared_kernels,
    strided,
)


def check_both_norms(kernels, shape, dtype=torch.float32, **options):
    x, residual = (randn(*shape, device=kernels.device, dtype=dtype, seed=seed) + 0.5 for seed in (0, 1))
    weight = randn(shape[-1], device=kernels.device)
    assert_matches(lambda x, w: kernels.rms_norm(x, w, 1e-3), plain_rms_norm, x, weight, **options)
    assert_matches(
        lambda x, r, w: kernels.add_rms_norm(x, r, w, 1e-3),
        lambda x, r, w: (plain_rms_norm(x + r, w), x + r),
        x,
        residual,
        weight,
        **options,
    )


@every_path
@every_dtype
def test_rms_norm_equals_its_formula_with_an_fp32_weight(choice, device, dtype):
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        check_both_norms(shared_kernels(choice, device), (3, 7, 50), dtype)


@every_path
@pytest.mark.parametrize("shape", [(0, 50), (50,), (41, 576)], ids=["no rows", "a vector", "many tiles"])
def test_rms_norm_takes_any_number_of_rows(choice, device, shape):
    check_both_norms(shared_kernels(choice, device), shape)


@every_path
@pytest.mark.parametrize("layout", [strided, padded_rows, lambda x: x.transpose(0, -1).contiguous().transpose(0, -1)])
def test_rms_norm_takes_views_as_inputs_and_gradients(choice, device, layout):
    check_both_norms(shared_kernels(choice, device), (3, 7, 50), layout=layout)


@every_path
@pytest.mark.parametrize("output", [0, 1])
def test_either_output_of_add_rms_norm_may_go_unused_and_the_weight_may_be_frozen(choice, device, output):
    kernels, weight = shared_kernels(choice, device), randn(50, device=device)
    assert_matches(
        lambda x, r: kernels.add_rms_norm(x, r, weight, 1e-3)[output],
        lambda x, r: (plain_rms_norm(x + r, weight), x + r)[output],
        randn(5, 50, device=device),
        randn(5, 50, device=device, seed=1),
    )


@every_path
def test_float16_squares_do_not_overflow(choice, device):
    x, weight = 3000 * randn(5, 50, device=device, dtype=torch.float16), randn(50, device=device)
    y = shared_kernels(choice, device).rms_norm(x, weight, 1e-3)
    assert error(y, plain_rms_norm(x.double(), weight)) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(70001, 128), (9001, 768), (4099, 4096), (1025, 16384)])
def test_rms_norm_is_right_at_real_sizes(shape):
    check_both_norms(shared_kernels("triton", "cuda"), shape, torch.bfloat16)

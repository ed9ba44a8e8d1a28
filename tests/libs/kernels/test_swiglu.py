import pytest
import torch

from tests.libs.kernels.cases import (
    assert_matches,
    every_dtype,
    every_path,
    padded_rows,
    plain_swiglu,
    randn,
    shared_kernels,
    strided,
)


def check(kernels, shape, dtype=torch.float32, spread=3, **options):
    gate, up = (randn(*shape, device=kernels.device, dtype=dtype, seed=seed) for seed in (0, 1))
    assert_matches(kernels.swiglu, plain_swiglu, spread * gate, up, **options)


@every_path
@every_dtype
def test_swiglu_equals_its_formula(choice, device, dtype):
    check(shared_kernels(choice, device), (3, 11, 77), dtype)


@every_path
@pytest.mark.parametrize("layout", [strided, padded_rows])
def test_swiglu_takes_views_as_inputs_and_gradients(choice, device, layout):
    check(shared_kernels(choice, device), (3, 11, 77), layout=layout)


@every_path
def test_swiglu_takes_no_rows(choice, device):
    check(shared_kernels(choice, device), (0, 77))


@every_path
def test_swiglu_is_right_where_the_exponential_overflows(choice, device):
    check(shared_kernels(choice, device), (5, 77), spread=100)


@pytest.mark.gpu
def test_swiglu_is_right_on_the_halves_of_a_real_projection():
    check(shared_kernels("triton", "cuda"), (1031, 1536), torch.bfloat16, layout=padded_rows)

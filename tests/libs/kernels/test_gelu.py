import math

import pytest
import torch

from libs.kernels import Kernels
from tests.libs.kernels.cases import assert_matches, every_dtype, padded_rows, randn, strided


def formula(x, weight, bias):
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) @ weight.T + bias


def check(shape, dtype=torch.float32, spread=3, **options):
    x, weight, bias = (randn(*size, dtype=dtype) for size in (shape, (5, shape[-1]), (5,)))
    assert_matches(Kernels("torch").gelu_linear, formula, spread * x, weight, bias, **options)


@every_dtype
def test_gelu_linear_equals_its_formula(dtype):
    check((3, 11, 77), dtype)


@pytest.mark.parametrize("layout", [strided, padded_rows])
def test_gelu_linear_takes_views_as_inputs_and_gradients(layout):
    check((3, 11, 77), layout=layout)


@pytest.mark.parametrize(("shape", "spread"), [((2, 0, 77), 3), ((300, 1001), 3), ((7, 77), 1e4), ((77,), 3)])
def test_gelu_linear_takes_no_rows_many_chunks_large_values_and_a_vector(shape, spread):
    check(shape, spread=spread)

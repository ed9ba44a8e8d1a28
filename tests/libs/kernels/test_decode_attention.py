import pytest
import torch

from libs.kernels.decode_attention import op


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("value_size", [16, 8])
@pytest.mark.parametrize("features", [(), (0,), (1,), (2,), (3,), (0, 1, 2, 3)])
def test_the_merged_parts_equal_one_softmax_over_all_keys(monkeypatch, static, value_size, features):
    monkeypatch.setattr(op, "_CALL_COST", 0)  # Every stretch of shared tokens gets its own tile.
    generator = torch.Generator().manual_seed(0)

    def random(*shape, dtype):
        return torch.randn(shape, generator=generator, dtype=dtype)

    args = op.example(random, torch.float32, 6, 2, 16, value_size, *(index in features for index in range(4)))
    args[5].static = static
    assert len(args[5].tiles) == (1 if static else 2)
    torch.testing.assert_close(op.pytorch(*args), op.reference(*args))

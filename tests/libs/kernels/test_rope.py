import pytest
import torch

from tests.libs.kernels.cases import (
    assert_matches,
    every_dtype,
    every_path,
    frequencies,
    padded_rows,
    plain_rope,
    randn,
    shared_kernels,
    strided,
)

both_pairings = pytest.mark.parametrize("interleaved", [False, True], ids=["half-split", "interleaved"])


def check(kernels, leading, position_ids, dtype=torch.float32, heads=(3, 1, 12), layout=lambda x: x, **options):
    q, k = (randn(*leading, count, heads[2], device=kernels.device, dtype=dtype) for count in heads[:2])
    angles = position_ids.to(kernels.device), frequencies(heads[2], kernels.device)
    assert_matches(
        lambda q, k: kernels.rope(q, k, *angles, **options),
        lambda q, k: [plain_rope(x, *angles, **options) for x in (q, k)],
        q,
        k,
        layout=layout,
    )


@every_path
@every_dtype
@both_pairings
def test_rope_is_right_at_position_8191_and_beyond(choice, device, dtype, interleaved):
    position_ids = torch.tensor([8191, 8190, 1_000_003])
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        check(shared_kernels(choice, device), (3,), position_ids, dtype, scale=1.3, interleaved=interleaved)


@every_path
@pytest.mark.parametrize(
    ("leading", "positions"), [((2, 3), (3,)), ((2, 3), (2, 3)), ((2, 3), (2, 1)), ((2, 1, 2), (2,)), ((0,), (0,))]
)
def test_position_ids_broadcast(choice, device, leading, positions):
    check(shared_kernels(choice, device), leading, (100 * randn(*positions)).abs().long())


@every_path
@pytest.mark.parametrize("layout", [strided, padded_rows, lambda x: x.transpose(1, 2).contiguous().transpose(1, 2)])
def test_rope_takes_views_as_inputs_and_gradients(choice, device, layout):
    check(shared_kernels(choice, device), (2, 2), strided(torch.tensor([5.0, 2.0])).int(), layout=layout)


@every_path
@both_pairings
def test_rope_covers_more_heads_than_one_tile(choice, device, interleaved):
    check(shared_kernels(choice, device), (1,), torch.tensor([77]), heads=(19, 2, 128), interleaved=interleaved)


def test_frequencies_for_another_head_size_are_refused():
    with pytest.raises(ValueError, match="inv_freq"):
        shared_kernels("triton", "cpu").rope(randn(2, 3, 12), randn(2, 1, 12), torch.arange(2), frequencies(8))


@pytest.mark.gpu
@both_pairings
def test_rope_is_right_at_real_sizes(interleaved):
    kernels = shared_kernels("triton", "cuda")
    check(kernels, (2, 2049), torch.arange(2049), torch.bfloat16, heads=(32, 8, 64), interleaved=interleaved)

"""Stochastic rounding and dithering keep changes that are far below one rounding step."""

import pytest
import torch

from libs.parallel import round_unbiased
from libs.parallel.rounding import Shard, add_unbiased

both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def base_and_change(dtype, size):
    generator = torch.Generator().manual_seed(0)
    base = (0.05 * torch.randn(1100, 1024, generator=generator)).to(dtype).float()
    return base, size * torch.finfo(dtype).eps * base.abs() * torch.randn(base.shape, generator=generator)


def kept_share(rounded, base, change):
    return float(((rounded.double() - base) * change).sum() / change.double().square().sum())


@both_types
@pytest.mark.parametrize("size", [0.02, 0.2, 3])
def test_each_way_of_rounding_keeps_a_change_on_average(dtype, size):
    base, change = base_and_change(dtype, size)
    dithered = base.clone()
    Shard.of("weight", dithered).dither(dtype, seed=1)
    assert torch.equal(dithered.to(dtype), base.to(dtype))
    results = round_unbiased("weight", base + change, dtype), (dithered + change).to(dtype)
    for rounded in (*results, add_unbiased(base.to(dtype), change)):
        assert kept_share(rounded, base, change) == pytest.approx(1, abs=0.06)
    if size < 0.1:
        assert kept_share((base + change).to(dtype), base, change) < 0.01


@both_types
def test_numbers_that_the_type_holds_are_unchanged(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    numbers = every[~every.isnan()]
    assert torch.equal(round_unbiased("weight", numbers.float(), dtype).view(torch.int16), numbers.view(torch.int16))
    assert torch.equal(add_unbiased(numbers, torch.zeros_like(numbers)), numbers)
    assert add_unbiased(every, torch.zeros_like(every))[every.isnan()].isnan().all()
    finite = numbers[numbers.isfinite()]
    Shard.of("weight", dithered := finite.float()).dither(dtype, seed=0)
    assert torch.equal(dithered.to(dtype), finite) and not dithered[finite == 0].any()


@both_types
def test_weights_that_began_at_random_are_rounded_to_the_nearest(dtype):
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    assert torch.equal(round_unbiased("weight", weight, dtype), weight.to(dtype))


def test_the_draw_depends_on_the_seed_the_name_and_the_index_alone():
    def dithered(name="weight", seed=0, slices=(slice(None),) * 3, start=0, size=None):
        values = torch.ones(3, 5, 7)[slices].clone() if size is None else torch.ones(size)
        Shard(name, values, torch.Size([3, 5, 7]), slices, start).dither(torch.bfloat16, seed)
        return values

    whole, part = dithered(), (slice(1, 3), slice(0, 5), slice(4, 6))
    assert torch.equal(dithered(slices=part), whole[part])
    assert torch.equal(dithered(start=11, size=50), whole.flatten()[11:61])
    assert (dithered(seed=1) != whole).all() and (dithered(name="other") != whole).all()

import dataclasses

import pytest
import torch

from libs.errors import UserError
from libs.kernels import Kernels
from libs.kernels.decode_attention import op
from tests.libs.kernels.cases import TOLERANCE, error, every_dtype, padded_rows, randn


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("value_size", [16, 8])
@pytest.mark.parametrize("features", [(), (0,), (1,), (2,), (3,), (0, 1, 2, 3)])
def test_the_merged_parts_equal_one_softmax_over_all_keys(static, value_size, features):
    args = step("cpu", torch.float32, 6, 2, 16, value_size, features)
    args[3:5], args[5].static = (x.contiguous() for x in args[3:5]), static
    assert_right(op.pytorch, args)


def test_the_pytorch_path_does_not_round_large_scores_to_16_bits():
    args = step("cpu", torch.bfloat16)
    args[0][..., 0] = args[1][..., 0] = args[3][..., 0] = 40  # This adds 1600 to every score.
    assert_right(op.pytorch, args)


every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def step(device, dtype, heads=4, kv_heads=2, size=24, value_size=16, features=()):
    """The arguments of one decode step, as views with NaN between their rows."""
    seeds = iter(range(9))

    def random(*shape, dtype):
        values = randn(*shape, device=device, dtype=dtype, seed=1000 * next(seeds))
        return padded_rows(values)

    return list(op.example(random, dtype, heads, kv_heads, size, value_size, *(n in features for n in range(4))))


def assert_right(function, args):
    exact = [arg.double().nan_to_num() if torch.is_tensor(arg) else arg for arg in args]
    result = function(*args)
    assert result.dtype == args[0].dtype
    assert error(result, op.reference(*exact)) <= TOLERANCE[result.dtype]
    assert all(torch.equal(args[cache].double().nan_to_num(), exact[cache]) for cache in (3, 4))


@every_device
@pytest.mark.parametrize("features", [(), (0,), (1,), (2, 3)], ids=["plain", "window", "chunk", "cap and sinks"])
def test_the_kernel_equals_one_softmax_over_all_keys(device, features):
    args = step(device, torch.float32, features=features)
    assert_right(op.triton, args)


@every_device
@every_dtype
def test_the_kernel_is_right_with_many_parts_and_several_tiles_of_queries(device, dtype, monkeypatch):
    monkeypatch.setattr("libs.kernels.decode_attention.kernel._PROGRAMS_PER_MULTIPROCESSOR", 8)
    monkeypatch.setattr("libs.kernels.decode_attention.kernel._TILE_BYTES", 0)
    args = step(device, dtype, 5, 1, 8, 40, features=(0, 1, 2, 3))
    assert_right(op.triton, args)


@every_device
def test_the_kernel_is_right_with_no_shared_tokens_and_huge_scores(device):
    args = step(device, torch.float32, 1, 1, features=(3,))
    args[5].shared, args[6] = args[5].shared[:, :0], 10.0
    assert_right(op.triton, args)


@every_device
@pytest.mark.parametrize("path", ["pytorch", "triton"])
@pytest.mark.parametrize("features", [(), (0, 3)], ids=["plain", "window and sinks"])
def test_in_a_prefill_new_tokens_see_each_other_and_no_slot_that_is_not_yet_written(
    device, path, features, monkeypatch
):
    monkeypatch.setattr("libs.kernels.decode_attention.layout._CPU_TILE", 2)
    args, numbers = step(device, torch.float32, value_size=24, features=features), torch.arange(1100, device=device)
    # Sequence 1 has 100 tokens, of which 94 are cached and 5 are new. Before them in the list are 1,000 of sequence 0.
    mine = numbers // 1000
    shared = torch.stack([(numbers - 999).clamp(min=0), numbers % 1000, mine, mine + 1])
    args[5] = op.Layout(numbers[94:99], numbers[95:100], mine[-5:], mine[:5], numbers.new_zeros(5, 0), shared, False)
    args[3][:, 95:] = args[4][:, 95:] = torch.nan
    assert_right(getattr(op, path), args)


def test_the_self_check_compares_outputs_only_and_still_finds_a_fault():
    shape_class = torch.float32, 1, 1, 16, 16, False, False, False, True
    assert Kernels("triton").pick(op.OP, *shape_class) is op.triton
    without_sinks = dataclasses.replace(op.OP, triton=lambda *args: op.pytorch(*args[:-1], None))
    with pytest.raises(UserError, match=r"decode_attention.*off by"):
        Kernels("triton").pick(without_sinks, *shape_class)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(32, 8, 128, 128), (64, 8, 64, 64), (8, 4, 256, 256), (16, 16, 192, 128)])
def test_a_cuda_graph_of_the_kernel_follows_the_layout(sizes):
    args, graph = step("cuda", torch.bfloat16, *sizes, features=(0, 1, 2, 3)), torch.cuda.CUDAGraph()
    assert_right(op.triton, args)  # This compiles it.
    with torch.cuda.graph(graph):
        result = op.triton(*args)
    layout = args[5]
    for tensor in layout.positions, layout.slots, layout.sequences, layout.lengths, layout.own:
        tensor.copy_(tensor.roll(1, 0))
    assert_right(lambda *_: graph.replay() or result, args)

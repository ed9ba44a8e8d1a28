import pytest
import torch

from libs.kernels.expert_mlp.op import OP
from libs.kernels.matmul import fastest_matmuls
from libs.kernels.op import self_check
from tests.libs.kernels.ahead_of_time import build, meta

PATHS = pytest.mark.parametrize("use_triton", [False, True], ids=["torch", "triton"])
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The largest error, as a share of the largest value: a few roundings of each type.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def expert_mlp(trained, use_triton, **tensors):
    return (OP.triton if use_triton else OP.pytorch)(*tensors.values(), *trained)


def reference(trained, **tensors):
    return OP.reference(*tensors.values(), *trained)


def sample(tokens=37, width=40, inner=24, frozen=3, trained=2, top_k=2, dtype=torch.float32):
    generator = torch.Generator(DEVICE).manual_seed(0)

    def normal(*shape):
        return (torch.randn(*shape, generator=generator, device=DEVICE) / shape[-1] ** 0.5).to(dtype)

    routing, ids = (normal(tokens, frozen + trained).float() * 2).softmax(1).topk(top_k)
    shapes = [(inner, width), (inner, width), (width, inner)] * trained
    return {
        "hidden": (normal(tokens, width) * width**0.5).requires_grad_(),
        "expert_ids": ids,
        "routing_weights": routing.requires_grad_(),
        "gate_up": normal(frozen, 2 * inner, width),
        "down": normal(frozen, width, inner),
        "trained": [normal(*shape).float().requires_grad_() for shape in shapes],
    }


def results(function, inputs, grad, **options):
    out = function(**inputs, **options)
    tensors = [inputs[name] for name in ("hidden", "routing_weights", "gate_up", "down")] + inputs["trained"]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    return [out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))]


def in_float64(value):
    if isinstance(value, list):
        return [in_float64(item) for item in value]
    return value.detach().double().requires_grad_(value.requires_grad) if value.is_floating_point() else value


def assert_matches_reference(inputs, use_triton, grad=None, function=expert_mlp):
    hidden = inputs["hidden"]
    grad = torch.randn_like(hidden) if grad is None else grad
    actual = results(function, inputs, grad, use_triton=use_triton)
    expected = results(reference, {name: in_float64(value) for name, value in inputs.items()}, grad)
    assert actual[0].dtype == hidden.dtype
    for got, wanted in zip(actual, expected, strict=True):
        scale = wanted.abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=TOLERANCE[hidden.dtype] * scale)


@PATHS
@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"tokens": 150, "width": 96, "inner": 72, "frozen": 1, "trained": 1},
        {"frozen": 0},
        {"trained": 0},
        {"top_k": 1},
        {"tokens": 1},
        {"tokens": 0},
        {"tokens": 9, "dtype": torch.float16},
        {"tokens": 9, "dtype": torch.bfloat16},
    ],
    ids=str,
)
def test_output_and_gradients_equal_the_float64_reference(sizes, use_triton):
    assert_matches_reference(sample(**sizes), use_triton)


@pytest.mark.parametrize("sizes", [{}, {"tokens": 150}, {"tokens": 3}, {"frozen": 0, "trained": 7}], ids=str)
@pytest.mark.parametrize("lowest", [False, True])
def test_rows_rounded_up_for_onednn_change_no_result(sizes, lowest, monkeypatch):
    monkeypatch.setattr("libs.kernels.expert_mlp.loops.uses_onednn", lambda _: True)
    inputs = sample(**sizes)
    inputs["hidden"].requires_grad_(not lowest)
    inputs["routing_weights"].requires_grad_(not lowest)
    with fastest_matmuls(torch.device(DEVICE)):
        assert_matches_reference(inputs, use_triton=False)


@PATHS
def test_an_expert_with_no_token_gets_a_zero_gradient(use_triton):
    inputs = sample()
    inputs["expert_ids"] = torch.tensor([[0, 4]], device=DEVICE).repeat(37, 1)
    assert_matches_reference(inputs, use_triton)


@PATHS
def test_the_lowest_trained_layer_gets_weight_gradients_alone(use_triton):
    inputs = sample()
    inputs["hidden"].requires_grad_(False)
    inputs["routing_weights"].requires_grad_(False)
    assert_matches_reference(inputs, use_triton)


@PATHS
def test_strided_inputs_and_a_scaled_strided_gradient_are_right_and_left_untouched(use_triton):
    inputs = sample()
    for name in ("hidden", "expert_ids", "routing_weights", "gate_up", "down"):
        inputs[name] = inputs[name].detach().mT.contiguous().mT.requires_grad_(inputs[name].requires_grad)
    grad = 1024 * torch.randn(40, 37, device=DEVICE).T
    tensors = [grad, *inputs["trained"], *(value for value in inputs.values() if torch.is_tensor(value))]
    before = [tensor.clone() for tensor in tensors]
    assert_matches_reference(inputs, use_triton, grad)
    assert all(map(torch.equal, tensors, before))


@PATHS
def test_a_second_backward_gives_the_same_bits(use_triton):
    inputs = sample()
    loss = expert_mlp(**inputs, use_triton=use_triton).square().sum()
    leaves = [inputs["hidden"], *inputs["trained"]]
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, leaves)))


@PATHS
def test_the_output_is_the_same_without_gradients(use_triton):
    inputs = sample()
    with torch.no_grad():
        quiet = expert_mlp(**inputs, use_triton=use_triton)
    assert torch.equal(quiet, expert_mlp(**inputs, use_triton=use_triton))


def test_more_experts_than_a_byte_counts_are_sorted_right():
    assert_matches_reference(sample(width=8, inner=4, frozen=255, top_k=8), use_triton=False)


@PATHS
def test_it_compiles_as_one_graph(use_triton):
    compiled = torch.compile(expert_mlp, fullgraph=True, backend="aot_eager")
    assert_matches_reference(sample(), use_triton, function=compiled)


def test_the_kernel_passes_its_self_check():
    shape_class = (torch.float32, torch.float32, 24, 16, 2)
    self_check(OP.triton, OP.reference, OP.example, shape_class, torch.device(DEVICE))


@pytest.mark.parametrize("capability", [80, 90])
def test_builds_at_real_sizes_use_tensor_cores_and_spill_nothing(capability, monkeypatch):
    from libs.kernels.expert_mlp import launch as expert_mlp_triton

    tiles = expert_mlp_triton.HOPPER_TILES if capability == 90 else expert_mlp_triton.PORTABLE_TILES
    monkeypatch.setattr(expert_mlp_triton, "tiles_for", lambda hidden: tiles)
    routing = meta(4096, 6, dtype=torch.int64), meta(4096, 6, dtype=torch.float32)
    frozen = meta(59, 2816, 2048).detach(), meta(59, 2048, 1408).detach()
    trained = [meta(*shape, dtype=torch.float32) for shape in [(1408, 2048), (1408, 2048), (2048, 1408)] * 5]
    builds = build(capability, OP.triton, meta(4096, 2048), *routing, *frozen, *trained)
    assert len(builds) == 6
    for kernel in builds:
        assert kernel.stack_bytes == 0, kernel.name
        assert ("wgmma" if capability == 90 else "mma.sync") in kernel.ptx, kernel.name
        assert kernel.has_16_byte_loads and not kernel.has_2_byte_accesses, kernel.name
        assert capability == 90 or kernel.shared_bytes <= 99 * 1024, kernel.name


def with_trained_stacks(inputs, names=("gate_up", "down")):
    return inputs | {name: inputs[name].float().requires_grad_() for name in names}


@PATHS
@pytest.mark.parametrize("sizes", [{}, {"tokens": 1}, {"tokens": 9, "dtype": torch.bfloat16}, {"trained": 1}], ids=str)
def test_stacked_experts_get_the_reference_gradient(sizes, use_triton):
    assert_matches_reference(with_trained_stacks(sample(**{"trained": 0} | sizes)), use_triton)


def test_one_stack_can_train_alone_in_a_compiled_graph():
    compiled = torch.compile(expert_mlp, fullgraph=True, backend="aot_eager")
    assert_matches_reference(with_trained_stacks(sample(trained=0), ["down"]), False, function=compiled)


@pytest.mark.gpu
def test_stacked_experts_train_on_a_gpu():
    inputs = sample(2048, 1024, 512, frozen=32, trained=0, top_k=8, dtype=torch.bfloat16)
    assert_matches_reference(with_trained_stacks(inputs), use_triton=True)


@pytest.mark.gpu
@PATHS
@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 2048, "width": 2048, "inner": 1408, "frozen": 59, "trained": 5, "top_k": 6},
        {"tokens": 777, "width": 200, "inner": 136, "frozen": 5, "trained": 2, "top_k": 3},
    ],
    ids=["deepseek_v2_lite", "ragged"],
)
def test_bfloat16_on_a_gpu_equals_the_float64_reference(sizes, use_triton):
    assert_matches_reference(sample(**sizes, dtype=torch.bfloat16), use_triton)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [{"frozen": 0}, {"trained": 0}, {"tokens": 0}, {"top_k": 1}], ids=str)
def test_float32_on_a_gpu_equals_the_float64_reference(sizes):
    assert_matches_reference(sample(**sizes), use_triton=True)


@pytest.mark.gpu
def test_on_a_gpu_it_never_waits_for_the_device_and_repeats_bit_for_bit():
    inputs = sample(2048, 2048, 1408, frozen=59, trained=5, top_k=6, dtype=torch.bfloat16)
    grad = torch.randn_like(inputs["hidden"])
    first = results(expert_mlp, inputs, grad, use_triton=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = results(expert_mlp, inputs, grad, use_triton=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements_are_right():
    inputs = sample(2**18 + 2**13, 2048, 1408, frozen=5, trained=1, top_k=6, dtype=torch.bfloat16)
    grad = torch.zeros_like(inputs["hidden"])
    grad[-256:] = torch.randn_like(grad[-256:])
    out, grad_hidden, grad_routing, *grad_weights = results(expert_mlp, inputs, grad, use_triton=True)
    last = {**inputs, **{name: inputs[name][-256:] for name in ("hidden", "expert_ids", "routing_weights")}}
    expected = results(reference, {name: in_float64(value) for name, value in last.items()}, grad[-256:])
    for got, wanted in zip([out[-256:], grad_hidden[-256:], grad_routing[-256:], *grad_weights], expected, strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=2e-2 * wanted.abs().max().item())

import dataclasses
import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from libs.errors import UserError
from libs.kernels import Kernels
from libs.kernels.swiglu import op as swiglu
from libs.training.flags import script
from tests.libs.kernels.cases import (
    assert_matches,
    every_path,
    frequencies,
    plain_loss,
    plain_rms_norm,
    plain_rope,
    plain_swiglu,
    randn,
)


def block(kernels, x, norm, head, position_ids, inv_freq, targets):
    """Every operation once. x: [tokens, 32]."""
    y, total = kernels.add_rms_norm(x, x.sin(), norm, 1e-3)
    q, k = kernels.rope(*y.unflatten(1, (4, 8)).chunk(2, 1), position_ids, inv_freq)
    hidden = kernels.rms_norm(kernels.swiglu(torch.cat([q, k], 1).flatten(1), total), norm, 1e-3)
    return kernels.linear_cross_entropy(hidden, head, targets)


def plain_block(x, norm, head, position_ids, inv_freq, targets):
    total = x + x.sin()
    turned = plain_rope(plain_rms_norm(total, norm).unflatten(1, (4, 8)), position_ids, inv_freq)
    return plain_loss(plain_rms_norm(plain_swiglu(turned.flatten(1), total), norm), head, targets)


def block_inputs(device, tokens=3):
    position_ids = torch.arange(tokens, device=device)
    leaves = [randn(*shape, device=device) for shape in [(tokens, 32), (32,), (41, 32)]]
    return leaves, (position_ids, frequencies(8, device), torch.where(position_ids == 1, -100, position_ids))


def check_block(function, kernels, tokens=3):
    leaves, rest = block_inputs(kernels.device, tokens)
    assert_matches(lambda *x: function(kernels, *x, *rest), lambda *x: plain_block(*x, *rest), *leaves)


@every_path
def test_first_use_may_come_inside_activation_checkpointing(choice, device):
    check_block(lambda *args: checkpoint(block, *args, use_reentrant=False), Kernels(choice, device))


@every_path
def test_first_use_may_come_inside_a_full_graph_compilation(choice, device):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(
        lambda *args: checkpoint(block, *args, use_reentrant=False), fullgraph=True, backend=backend
    )
    kernels = Kernels(choice, device)
    for tokens in (3, 5):  # the second length makes the compiler's sizes symbolic
        check_block(compiled, kernels, tokens)


@pytest.mark.parametrize(
    ("choice", "expected"), [("torch", set()), ("triton", {"rms_norm", "rope", "swiglu", "linear_cross_entropy"})]
)
def test_the_compiler_sees_triton_as_custom_ops_and_pytorch_as_formulas(choice, expected):
    seen = set()

    def backend(graph, _):
        nodes = [node for module in graph.modules() for node in module.graph.nodes]
        seen.update(str(node.target).split(".")[1] for node in nodes if str(node.target).startswith("ladle."))
        return graph

    torch.compiler.reset()
    leaves, rest = block_inputs("cpu")
    torch.compile(block, fullgraph=True, backend=backend)(Kernels(choice), *leaves, *rest)
    assert seen == expected


def test_the_check_leaves_the_random_stream_alone_and_works_under_inference_mode():
    state = torch.get_rng_state()
    leaves, rest = block_inputs("cpu")
    with torch.inference_mode():
        loss = block(Kernels("triton"), *leaves, *rest)
    assert float(loss) == pytest.approx(float(plain_block(*(leaf.double() for leaf in leaves), *rest)), 1e-5)
    assert torch.equal(torch.get_rng_state(), state)


def fails_to_compile(gate, up):
    raise RuntimeError("ptxas is missing")


BROKEN = {
    "a wrong output": lambda gate, up: 1.001 * plain_swiglu(gate, up),
    "a wrong gradient": lambda gate, up: gate * gate.sigmoid().detach() * up,
    "NaN": lambda gate, up: gate * up * torch.nan,
    "no build": fails_to_compile,
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_kernel_is_an_error_under_triton_and_one_warning_under_auto(fault, monkeypatch, caplog):
    monkeypatch.setattr(swiglu, "OP", dataclasses.replace(swiglu.OP, triton=BROKEN[fault]))
    with pytest.raises(UserError, match=r"swiglu.*failed its check"):
        Kernels("triton").swiglu(randn(2, 8), randn(2, 8))

    kernels = Kernels("auto")
    kernels.uses_triton = True  # as on a GPU
    with caplog.at_level(logging.WARNING):
        for rows, width in [(2, 8), (3, 8), (2, 16)]:
            assert_matches(kernels.swiglu, plain_swiglu, randn(rows, width), randn(rows, width, seed=1))
    assert ["Using PyTorch" in message for message in caplog.messages] == [True, True]  # one for each width


def wrapped(error):
    outer = RuntimeError("the backend compiler failed")
    outer.__cause__ = error
    return outer


@pytest.mark.parametrize("choice", ["auto", "triton"])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        wrapped(MemoryError()),
    ],
)
def test_running_out_of_memory_in_the_check_does_not_turn_the_kernel_off(choice, error, caplog):
    errors = [error]

    def short_of_memory_once(gate, up):
        if errors:
            raise errors.pop()
        return plain_swiglu(gate, up)

    kernels, op = Kernels(choice), dataclasses.replace(swiglu.OP, triton=short_of_memory_once)
    kernels.uses_triton = True  # as on a GPU
    with pytest.raises(torch.OutOfMemoryError, match="swiglu"):
        kernels.pick(op, torch.float32, 8)
    assert kernels.pick(op, torch.float32, 8) is op.triton
    assert not caplog.messages


def test_every_rank_reports_its_fallbacks(monkeypatch, capsys):
    logger = logging.getLogger("libs")
    for name in "handlers", "propagate":
        monkeypatch.setattr(logger, name, getattr(logger, name))
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setattr(script, "logging", SimpleNamespace(**vars(logging) | {"getLogger": lambda name: logger}))
    kernels, level = Kernels("auto"), logger.level
    kernels.uses_triton = True  # as on a GPU
    try:
        script._start_log(block)
        kernels.pick(dataclasses.replace(swiglu.OP, triton=fails_to_compile), torch.float32, 8)
    finally:
        logger.setLevel(level)
    assert "failed its check on cpu (rank 3, on " in capsys.readouterr().err


def test_auto_leaves_an_operation_to_the_compiler_only_where_that_is_faster(monkeypatch):
    auto, insisting = Kernels("auto"), Kernels("triton")
    auto.uses_triton = True  # as on a GPU
    op = dataclasses.replace(swiglu.OP, triton=plain_swiglu, inductor_is_faster=True)
    assert auto.pick(op, torch.float32, 8) is op.triton
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert auto.pick(op, torch.float32, 8) is op.pytorch
    assert insisting.pick(op, torch.float32, 8) is op.triton


def test_impossible_choices_are_refused():
    with pytest.raises(UserError, match="not one of auto, triton, torch"):
        Kernels("cuda")
    with pytest.raises(UserError, match="does not run on mps"):
        Kernels("triton", "mps")


def test_the_description_names_the_path():
    assert "PyTorch" in Kernels("auto").describe()
    assert "interpreter" in Kernels("triton").describe()


def test_the_cpu_path_imports_neither_triton_nor_the_compiler():
    code = """
import sys, torch
from libs.kernels import Kernels
kernels, x = Kernels(), torch.randn(2, 4, 8, requires_grad=True)
x = kernels.swiglu(*kernels.rope(*kernels.add_rms_norm(x, x, x[0, 0], 1e-5), torch.arange(2), torch.ones(4)))
kernels.linear_cross_entropy(x[0], x[1], torch.arange(4)).backward()
print([name for name in ("triton", "torch._dynamo") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.gpu
@pytest.mark.parametrize("choice", ["torch", "triton"])
def test_no_operation_makes_the_host_wait(choice):
    kernels, (leaves, rest) = Kernels(choice, "cuda"), block_inputs("cuda")
    leaves = [leaves[0].bfloat16().requires_grad_(), *(leaf.requires_grad_() for leaf in leaves[1:])]
    first = block(kernels, *leaves, *rest)  # the self-checks do wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = block(kernels, *leaves, *rest)
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss == first

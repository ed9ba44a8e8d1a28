"""--fp8, in torchao's emulation on a CPU and for real on a GPU."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from libs.errors import UserError
from libs.training import use_fp8
from libs.training.fp8 import require_fp8
from tests.launch import read_metrics, run_script
from tests.tiny_models import assert_near


def rounded(x, dtype):
    scale = 2 ** (torch.finfo(dtype).max / x.abs().max()).log2().floor()
    return (x * scale).to(dtype).float() / scale


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_all_three_matmuls_take_inputs_that_are_rounded_to_fp8(device):
    torch.manual_seed(0)
    layer, x, grad = nn.Linear(32, 48).to(device), torch.randn(7, 32, device=device), torch.randn(7, 48, device=device)
    plain = copy.deepcopy(layer)
    use_fp8([layer], torch.device(device))
    out = layer(x.requires_grad_())
    out.backward(grad)
    x8, weight8 = (rounded(each.detach(), torch.float8_e4m3fn) for each in (x, layer.weight))
    grad8, tolerance = rounded(grad, torch.float8_e5m2), 1e-5 if device == "cpu" else 2e-3  # A GPU adds in fewer bits.
    assert_near(out, x8 @ weight8.T + layer.bias, tolerance)
    assert_near(x.grad, grad8 @ weight8, tolerance)
    assert_near(layer.weight.grad, grad8.T @ x8, tolerance)
    assert 0.01 < (out - plain(x)).norm() / out.norm() < 0.1 and layer.state_dict().keys() == plain.state_dict().keys()


def test_a_card_without_fp8_and_a_matrix_of_another_size_are_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    with pytest.raises(UserError, match="--fp8: NVIDIA A100 has no FP8"):
        require_fp8(torch.device("cuda"))
    with pytest.raises(UserError, match=r"multiple of 16, and this rank's part of up is \[24, 16\]"):
        use_fp8([nn.ModuleDict({"up": nn.Linear(16, 24)})], torch.device("cpu"))


COMMON = "--train_steps 4 --global_batch_size 4 --seq_len 16 --dtype float32 --eval_interval 0 --val_fraction 0"
GPT = "--d_model 32 --num_layers 2 --sample_tokens 0 --optimizer adamw"
LLAMA = "--hidden_size 64 --intermediate_size 64 --num_attention_heads 4 --num_key_value_heads 2 --num_hidden_layers 2"


@pytest.mark.parametrize(
    ("recipe", "flags", "nproc", "layout"),
    [
        ("picotron_tp", LLAMA, 4, "--tp_size 2 --fsdp --micro_batch_size 1"),
        pytest.param("picotron_tp", LLAMA, 2, "--tp_size 2 --compile", marks=pytest.mark.slow),
        pytest.param("pretrain_gpt", GPT, 2, "--ddp_sharding_level 3 --micro_batch_size 1", marks=pytest.mark.slow),
    ],
)
def test_a_layout_changes_the_result_far_less_than_fp8_does(tmp_path, recipe, flags, nproc, layout):
    (tmp_path / "text.txt").write_text("It was the best of times, it was the worst of times. " * 40)

    def first_step(name, more="", nproc=1):
        words = f"{COMMON} {flags} {more} --train_path {tmp_path}/text.txt --output_dir {tmp_path}/{name}".split()
        run_script(f"recipes/{recipe}/train.py", *words, nproc=nproc).ok()
        losses = read_metrics(tmp_path / name)
        assert losses[-1] < losses[0]
        return np.array([losses[0], read_metrics(tmp_path / name, "grad_norm")[0]])

    plain, one, sharded = first_step("plain"), first_step("one", "--fp8"), first_step("many", f"--fp8 {layout}", nproc)
    np.testing.assert_allclose(one, plain, rtol=0.03)
    assert (abs(sharded - one) < 0.1 * abs(one - plain)).all(), (plain, one, sharded)

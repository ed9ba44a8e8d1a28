import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, FineGrainedFP8Config, Mxfp4Config

from libs.errors import UserError
from libs.models import Pretrained, export_model
from tests.tiny_families import load_family
from tests.tiny_quantized import save_fp8, save_mxfp4

WEIGHT = "model.layers.0.mlp.up_proj.weight"


def assert_exports_as(base, expected, folder, caplog):
    with caplog.at_level(logging.INFO):
        export_model(base, (), folder)
    assert "is quantized, but the export is not" in caplog.text
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    torch.testing.assert_close(load_family(folder).state_dict(), expected.float().state_dict(), rtol=0, atol=0)


def test_mxfp4_is_read_as_transformers_dequantizes_it(tmp_path, caplog):
    base = Pretrained(save_mxfp4(tmp_path / "base", torch.bfloat16))
    expected = AutoModelForCausalLM.from_pretrained(base.folder, quantization_config=Mxfp4Config(dequantize=True))
    assert base.shapes == {name: tensor.shape for name, tensor in expected.state_dict().items()}
    assert "MXFP4 weights, which are dequantized to torch.bfloat16" in base.describe()[0]
    name, slices = "model.layers.1.mlp.experts.down_proj", (slice(2, 5), slice(7, 41), slice(3, 9))
    for count in range(4):
        assert torch.equal(base.read(name, slices[:count]), expected.get_parameter(name)[slices[:count]])
    assert_exports_as(base, expected, tmp_path / "export", caplog)


@pytest.mark.parametrize(
    ("family", "block", "loader"),
    [("glm4_moe", [8, 16], AutoModelForCausalLM), ("mistral3", None, AutoModelForImageTextToText)],
)
def test_fp8_is_read_as_transformers_dequantizes_it(tmp_path, caplog, family, block, loader):
    save_fp8(tmp_path / "base", family, block, torch.bfloat16)
    expected = loader.from_pretrained(tmp_path / "base", quantization_config=FineGrainedFP8Config(dequantize=True))
    assert_exports_as(Pretrained(tmp_path / "base"), expected, tmp_path / "export", caplog)


def test_the_last_fp8_block_may_be_smaller(tmp_path):
    """DeepSeek-V3 has a matrix of 576 rows, in blocks of 128."""
    values, base = save_fp8(tmp_path, "gemma2", [20, 12]), Pretrained(tmp_path)
    assert base.shapes.keys() == values.keys()
    for slices in [(), (slice(19, 45),), (slice(41, 48), slice(11, 30))]:
        assert torch.equal(base.read(WEIGHT, slices), values[WEIGHT][slices])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(f"{WEIGHT}_scale_inv"), "is FP8, but has no scale"),
        (lambda tensors: tensors.update({f"{WEIGHT}_scale_inv": torch.ones(5, 2)}), "do not fit the weight_block_size"),
        (lambda tensors: tensors.update({WEIGHT: tensors[WEIGHT].view(torch.int8)}), "torch.int8 and not FP8"),
    ],
)
def test_a_weight_that_cannot_be_dequantized_is_refused(tmp_path, change, message):
    save_fp8(tmp_path, "gemma2", [16, 16])
    tensors = load_file(tmp_path / "model.safetensors")
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        Pretrained(tmp_path).read(WEIGHT)

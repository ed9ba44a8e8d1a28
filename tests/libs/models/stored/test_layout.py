"""Parameters are read as transformers loads them, and are written back as the base stores them."""

import pytest
import torch
from safetensors.torch import load_file

from libs.errors import UserError
from libs.models import Pretrained, export_model
from libs.models.weight_files import write_weights
from tests.tiny_families import FAMILIES, family_model, load_family, save_family
from tests.tiny_models import save_tiny_model

QUICK = ("gemma3", "nemotron_h")


@pytest.mark.parametrize("family", [pytest.param(f, marks=[pytest.mark.slow] * (f not in QUICK)) for f in FAMILIES])
def test_parameters_are_read_and_written_under_their_names_in_the_text_model(tmp_path, family):
    base = Pretrained(save_family(tmp_path / "base", family))
    loaded = load_family(base.folder).state_dict()
    names = list(family_model(family, text_only=True).state_dict())
    for name in names:
        expected = loaded[base.names.whole(name)]
        assert base.parameter_shape(name) == expected.shape
        assert torch.equal(base.read_parameter(name), expected), name
        for slices in [(slice(1, 3),), (slice(0, 0),), (slice(2, 4), slice(1, 5))][: expected.ndim + 1]:
            assert torch.equal(base.read_parameter(name, slices), expected[slices]), name

    export_model(base, ((name, 2 * base.read_parameter(name)) for name in names), tmp_path / "export")
    before, after = (load_file(tmp_path / folder / "model.safetensors") for folder in ("base", "export"))
    assert after.keys() == before.keys()
    for name, tensor in before.items():
        is_tower = any(word in name for word in ("vis", "audio", "projector"))
        assert torch.equal(after[name], tensor if is_tower else 2 * tensor), name


def test_a_slice_of_a_stack_reads_only_its_own_experts(tmp_path, monkeypatch):
    base, names = Pretrained(save_tiny_model(tmp_path, "mixtral")), []
    read = base.read
    monkeypatch.setattr(base, "read", lambda name: names.append(name) or read(name))
    base.read_parameter("model.layers.1.mlp.experts.gate_up_proj", (slice(5, 6),))
    assert names == [f"model.layers.1.block_sparse_moe.experts.5.{matrix}.weight" for matrix in ("w1", "w3")]


def test_a_missing_expert_shows_in_the_shape_of_its_stack(tmp_path):
    tensors = load_file(save_tiny_model(tmp_path, "mixtral") / "model.safetensors")
    del tensors["model.layers.0.block_sparse_moe.experts.2.w1.weight"]
    del tensors["model.layers.0.block_sparse_moe.experts.2.w2.weight"]
    write_weights(tensors.items(), tmp_path)
    base = Pretrained(tmp_path)
    assert base.parameter_shape("model.layers.0.mlp.experts.gate_up_proj") is None
    assert base.parameter_shape("model.layers.0.mlp.experts.down_proj")[0] == base.config.num_local_experts - 1
    with pytest.raises(UserError, match="export was refused"):
        export_model(base, (), tmp_path / "export")


@pytest.mark.slow
def test_one_of_several_parameters_in_a_stored_tensor_can_change_alone(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8}
    base = Pretrained(save_tiny_model(tmp_path / "base", "sarvam_moe", **sizes))
    expected = load_family(base.folder).state_dict()
    name = next(name for name in expected if name.endswith("k_proj.weight"))
    assert not base.stored_as(name)
    expected[name] = 2 * base.read_parameter(name)
    export_model(base, [(name, expected[name])], tmp_path / "export")
    assert Pretrained(tmp_path / "export").shapes == base.shapes
    torch.testing.assert_close(load_family(tmp_path / "export").state_dict(), expected, rtol=0, atol=0)

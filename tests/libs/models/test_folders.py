"""A folder means what it means to transformers and peft."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from libs.data import Forest
from libs.errors import UserError
from libs.models import Adapter, Pretrained, export_model, export_trained
from libs.models.download import _wanted
from tests.tiny_models import (
    assert_near,
    load_patched,
    load_reference,
    random_branches,
    reference_loss,
    save_tiny_model,
    tiny_model,
)


def save_adapter(base, folder, safe_serialization=True, **options):
    config = LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options)
    model = get_peft_model(load_reference(base), config)
    model.save_pretrained(folder, safe_serialization=safe_serialization)
    return model


def test_an_rslora_adapter_in_a_bin_file_gives_pefts_loss_and_stays_one_when_exported(tmp_path):
    base, branches = save_tiny_model(tmp_path / "base"), random_branches()
    expected = reference_loss(save_adapter(base, tmp_path / "adapter", False, use_rslora=True), branches)
    assert (tmp_path / "adapter" / "adapter_model.bin").exists()
    adapter = Adapter.find(tmp_path / "adapter")
    model = load_patched(base, adapter.lora)
    model.load_state_dict(adapter.weights(model), strict=False)
    assert_near(model(Forest.of(branches)), expected)
    for merge in (False, True):
        export_trained(model, Pretrained(base), adapter.weights(model).items(), tmp_path / str(merge), merge=merge)
        assert_near(reference_loss(AutoModelForCausalLM.from_pretrained(tmp_path / str(merge)), branches), expected)


def test_an_adapter_beside_a_config_is_an_adapter(tmp_path):
    base, folder = save_tiny_model(tmp_path / "base"), tmp_path / "adapter"
    save_adapter(base, folder)
    shutil.copy(base / "config.json", folder)
    assert Adapter.find(folder).base_name == str(base) and Adapter.find(base) is None

    save_tiny_model(folder, seed=1)  # With a whole model beside it, transformers applies the adapter to that model.
    with pytest.raises(UserError, match="is an adapter"):
        Pretrained(folder)
    adapter, branches = Adapter.find(folder), random_branches()
    own_base = Pretrained(adapter.base_name, ignore_adapter=adapter.holds_base)
    model = load_patched(base, adapter.lora)
    export_trained(model, own_base, adapter.weights(model).items(), tmp_path / "merged", merge=True)
    expected = reference_loss(AutoModelForCausalLM.from_pretrained(folder), branches)
    assert_near(reference_loss(load_reference(tmp_path / "merged"), branches), expected)


@pytest.mark.parametrize("layout", ["one file", "before torch 1.6", "shards"])
def test_bin_weights_load_and_are_exported_as_safetensors_only(tmp_path, layout):
    base, weights, branches = save_tiny_model(tmp_path / "base"), tiny_model().state_dict(), random_branches()
    (base / "model.safetensors").unlink()
    if layout == "shards":
        files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(weights)}
        for file in set(files.values()):
            torch.save({name: weights[name] for name in weights if files[name] == file}, base / file)
        (base / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    else:
        torch.save(weights, base / "pytorch_model.bin", _use_new_zipfile_serialization=layout == "one file")
        if layout == "before torch 1.6" and torch.__version__ >= "2.16":  # It has no safe way to read that format.
            with pytest.raises(UserError, match="convert it to safetensors"):
                Pretrained(base)
            return
    assert_near(load_patched(base)(Forest.of(branches)), reference_loss(tiny_model(), branches))
    export_model(Pretrained(base), [], tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), dict(weights), rtol=0, atol=0)
    assert list((tmp_path / "out").glob("pytorch_model*")) == []


def test_a_bin_file_that_holds_code_is_refused_without_running_it(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (save_tiny_model(tmp_path) / "model.safetensors").unlink()
    torch.save({"weight": MakesAFile()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="holds Python code"):
        Pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_the_stop_tokens_are_those_that_transformers_generates_with(tmp_path):
    file = save_tiny_model(tmp_path, eos_token_id=[2, 5]) / "generation_config.json"
    file.write_text('{"eos_token_id": [7, 2, 1]}')
    assert Pretrained(tmp_path).stop_token_ids == load_reference(tmp_path).generation_config.eos_token_id == [7, 2, 1]
    file.unlink()
    assert Pretrained(tmp_path).stop_token_ids == load_reference(tmp_path).generation_config.eos_token_id == [2, 5]


def test_a_download_takes_the_licence_and_the_weights_in_one_format():
    small = ["LICENSE", "config.json", "additional_chat_templates/tool_use.jinja"]
    old = ["pytorch_model-00001-of-00001.bin", "pytorch_model.bin.index.json"]
    files = [*small, *old, "onnx/model.onnx", "original/params.json", "training_args.bin", "tf_model.h5"]
    assert _wanted(files, weights=True) == small + old
    assert _wanted([*files, "model.safetensors"], weights=True) == [*small, "model.safetensors"]
    assert _wanted([*files, "model.safetensors"], weights=False) == small

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from libs.data import Forest
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import (
    AdapterOrigin,
    ExpertAdapter,
    ExpertConfig,
    MoeLM,
    Pretrained,
    export_model,
    weight_files,
    write_adapter_weights,
)
from libs.parallel import Mesh
from tests.tiny_models import assert_near, load_reference, random_branches, reference_loss
from tests.tiny_moe import counterpart, load_moe, save_tiny_moe

SAMPLE = Path(__file__).parents[3] / "formats" / "esft-adapter-v1"
SOME = {"experts": {1: [5, 0], 2: [3]}}
KEYS = {
    f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight"
    for layer, ids in SOME["experts"].items()
    for expert in ids
    for name in ("gate", "up", "down")
}


def write_changed_adapter(base_folder, folder, selection=SOME):
    """Returns the model, whose trained weights are moved as if by training."""
    model = load_moe(base_folder, selection)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    folder.mkdir()
    write_adapter_weights(model, folder, Mesh(torch.device("cpu")))
    model.selection.write(folder / "expert_cfg.json")
    AdapterOrigin.of(Pretrained(base_folder)).write(folder)
    return model


def applied(adapter_folder, base_folder):
    adapter, base = ExpertAdapter.find(adapter_folder), Pretrained(base_folder)
    model = MoeLM(base.config, Kernels("torch"), seq_len=256)
    adapter.apply(model, base)
    model.load(base, torch.device("cpu"), adapter.weights)
    return model


def merge(adapter_folder, base_folder, folder):
    base = Pretrained(base_folder)
    export_model(base, ExpertAdapter.find(adapter_folder).merged(base), folder)
    return folder


def assert_same_weights(model, other):
    torch.testing.assert_close(dict(model.named_parameters()), dict(other.named_parameters()), rtol=0, atol=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    base = save_tiny_moe(folder / "base")
    return base, folder / "adapter", write_changed_adapter(base, folder / "adapter", SOME | {"shared_experts": True})


@pytest.mark.parametrize("family", ["deepseek_v2", "mixtral", "granitemoe"])
def test_a_merge_changes_the_selected_experts_and_no_other_bit(family, tmp_path):
    base = save_tiny_moe(tmp_path / "base", family, dtype=torch.bfloat16)
    write_changed_adapter(base, tmp_path / "adapter")
    adapter = load_file(tmp_path / "adapter" / "adapter.safetensors")
    assert adapter.keys() == KEYS and {tensor.dtype for tensor in adapter.values()} == {torch.float32}

    merged = merge(tmp_path / "adapter", base, tmp_path / "merged")
    before, after = (load_file(folder / "model.safetensors") for folder in (base, merged))
    assert {n: (t.shape, t.dtype) for n, t in before.items()} == {n: (t.shape, t.dtype) for n, t in after.items()}
    expected, actual = load_reference(base), load_reference(merged)
    for key, tensor in adapter.items():
        parameter, part = counterpart(expected, key)
        parameter.data[part] = rounded = counterpart(actual, key)[0].data[part]
        assert ((rounded - tensor).abs() < 2**-7 * tensor.abs()).all()  # It is one of the two nearest bf16 numbers.
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["deepseek_v3", "mixtral", "granitemoe"])
def test_a_merged_model_with_trained_routers_gives_the_adapters_loss_in_plain_transformers(family, tmp_path):
    base, branches = save_tiny_moe(tmp_path / "base", family), random_branches()
    model = write_changed_adapter(base, tmp_path / "adapter", SOME | {"non_expert_modules": True})
    merged = load_reference(merge(tmp_path / "adapter", base, tmp_path / "merged"))
    assert_near(model(Forest.of(branches)), reference_loss(merged, branches))
    assert_same_weights(applied(tmp_path / "adapter", base), model)


def test_small_updates_outside_the_experts_survive_loading_in_bfloat16(tmp_path):
    base = Pretrained(save_tiny_moe(tmp_path, dtype=torch.bfloat16))
    attention, router = "model.layers.1.self_attn.o_proj.weight", "model.layers.1.mlp.gate.weight"
    weights = {name: base.read_parameter(name).float() * 1.001 for name in (attention, router)}
    model = MoeLM(base.config, Kernels("torch"), dtype=torch.bfloat16, seq_len=256)
    model.select(ExpertConfig(**SOME, non_expert_modules=True))
    model.load(base, torch.device("cpu"), weights)
    growth = model.get_parameter(attention).bfloat16().float() / base.read_parameter(attention)
    assert growth.mean().item() == pytest.approx(1.001, abs=4e-4)
    assert torch.equal(model.get_parameter(router), weights[router])


def test_a_large_adapter_is_written_as_several_files(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_files, "_FILE_BYTES", 5000)
    model = write_changed_adapter(trained[0], tmp_path / "adapter")
    assert len(list((tmp_path / "adapter").glob("adapter-*-of-00005.safetensors"))) == 5
    assert_same_weights(applied(tmp_path / "adapter", trained[0]), model)


def test_the_originals_older_keys_without_a_prefix_are_read(trained, tmp_path):
    base, adapter, model = trained
    tensors = load_file(adapter / "adapter.safetensors")
    save_file({key.removeprefix("model."): tensor for key, tensor in tensors.items()}, tmp_path / "model.safetensors")
    shutil.copy(adapter / "expert_cfg.json", tmp_path)
    assert_same_weights(applied(tmp_path, base), model)


def test_the_originals_folder_for_each_rank_is_joined_and_a_missing_one_refused(trained, tmp_path):
    base, adapter, model = trained
    tensors = load_file(adapter / "adapter.safetensors")
    for rank in range(2):
        held = {k: t for k, t in tensors.items() if "shared" in k or int(k.split(".")[5]) // 4 == rank}
        (tmp_path / f"last_checkpoint_ep{rank}").mkdir()
        save_file(held, tmp_path / f"last_checkpoint_ep{rank}" / "model.safetensors")
    assert_same_weights(applied(tmp_path, base), model)
    shutil.rmtree(tmp_path / "last_checkpoint_ep0")
    with pytest.raises(UserError, match="lacks last_checkpoint_ep0"):
        applied(tmp_path, base)


@pytest.mark.parametrize(
    ("changes", "keeps_origin", "message"),
    [
        ({"seed": 1}, True, "trained on another base model"),
        ({"moe_intermediate_size": 8}, False, "not an adapter for .* has shape"),
        ({"n_routed_experts": 4}, False, "not an adapter for .* names expert 5 of layer 1"),
        ({"num_hidden_layers": 2}, False, "not an adapter for .* names layer 2"),
    ],
)
def test_an_adapter_for_another_base_is_refused(changes, keeps_origin, message, trained, tmp_path):
    adapter = shutil.copytree(trained[1], tmp_path / "adapter")
    if not keeps_origin:
        (adapter / "adapter_origin.json").unlink()
    with pytest.raises(UserError, match=message):
        applied(adapter, save_tiny_moe(tmp_path / "other", **changes))


def test_the_same_base_in_another_type_is_no_other_base(trained, tmp_path):
    model = applied(trained[1], save_tiny_moe(tmp_path, dtype=torch.bfloat16))
    assert model.selection == trained[2].selection


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("expert_cfg.json", {"experts": {"1": [5, 0], "2": [3, 4]}}, "lacks model.layers.2.mlp.experts.4"),
        ("expert_cfg.json", {"experts": {"1": [5, 0]}}, "which its expert config does not select"),
        ("adapter_origin.json", {"format_version": 2}, "format version 2"),
        ("adapter_origin.json", [], "damaged"),
        ("adapter.safetensors", {}, "damaged"),
    ],
)
def test_a_damaged_or_newer_adapter_is_refused(file, content, message, trained, tmp_path):
    adapter = shutil.copytree(trained[1], tmp_path / "adapter")
    (adapter / file).write_text(json.dumps(content))
    with pytest.raises(UserError, match=message):
        applied(adapter, trained[0])


def test_the_first_releases_adapter_still_gives_its_loss():
    expected = json.loads((SAMPLE / "expected.json").read_text())
    forest = Forest.of([random_branches()[0]._replace(ids=expected["ids"], trained=[True] * len(expected["ids"]))])
    assert applied(SAMPLE / "adapter", SAMPLE / "base")(forest).item() == pytest.approx(expected["loss"], rel=1e-5)

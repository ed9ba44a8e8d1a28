import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import CausalLM, Pretrained, export_model
from libs.models.weights import weight_reader
from libs.parallel import Mesh, data_parallel, fill, whole
from tests.launch import on_ranks
from tests.tiny_models import load_patched, save_tiny_model, tiny_model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_slice_is_read_from_whichever_file_holds_it(tmp_path):
    model = tiny_model("qwen3").to(torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    base = Pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2 and base.dtype == torch.bfloat16
    for name, weight in model.state_dict().items():
        slices = (slice(3, 11), slice(2, 5))[: weight.ndim]
        assert torch.equal(base.read(name, slices), weight[slices])


def test_each_rank_reads_only_its_shard(tmp_path):
    folder = save_tiny_model(tmp_path)

    def load():
        base, elements = Pretrained(folder), []
        model = CausalLM(base.config, Kernels("torch"))
        read, read_stored = weight_reader(model, base), base.read
        base.read = lambda *args: (tensor := read_stored(*args), elements.append(tensor.numel()))[0]
        data_parallel(model, model.blocks, Mesh.from_env("cpu"), "full_shard")
        fill(model, read)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        return sum(elements), {name: whole(parameter) for name, parameter in model.named_parameters()}

    expected = dict(tiny_model().named_parameters())
    for elements, weights in on_ranks(2, load):
        assert elements == sum(weight.numel() for weight in expected.values()) // 2
        assert all(torch.equal(weights[name], weight) for name, weight in expected.items())


def test_a_tied_weight_loads_under_either_name_and_is_untied_if_the_two_differ(tmp_path):
    path = save_tiny_model(tmp_path) / "model.safetensors"
    tensors = load_file(path)
    table = tensors.pop("model.embed_tokens.weight")
    save_file(tensors | {"lm_head.weight": table}, path)
    assert torch.equal(load_patched(tmp_path).model.embed_tokens.weight, table)
    save_file(tensors | {"lm_head.weight": table, "model.embed_tokens.weight": -table}, path)
    model = load_patched(tmp_path)
    assert torch.equal(model.lm_head.weight, table) and torch.equal(model.model.embed_tokens.weight, -table)
    export_model(Pretrained(tmp_path), [], tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "config.json").unlink(), "not a transformers model"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json cannot be loaded"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"version https://git-lfs"), "damaged"),
        (lambda folder: edit_config(folder, intermediate_size=64), r"gate_proj.weight has shape \(48, 32\)"),
        (lambda folder: edit_config(folder, num_hidden_layers=3), "no tensor for model.layers.2"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}), "is quantized"),
    ],
)
def test_an_unusable_folder_is_refused_with_the_cause(tmp_path, damage, cause):
    damage(save_tiny_model(tmp_path))
    with pytest.raises(UserError, match=cause):
        load_patched(tmp_path)


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        Pretrained(tmp_path / "absent")


def test_offline_a_cached_model_loads_and_another_is_one_message(tmp_path):
    repository, revision = tmp_path / "models--someone--cached", "0" * 40
    save_tiny_model(repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)

    def resolve():
        from huggingface_hub import constants

        constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE = True, str(tmp_path)
        assert Pretrained("someone/cached").config.model_type == "llama"
        with pytest.raises(UserError) as refusal:
            Pretrained("someone/absent")
        return str(refusal.value)

    [message] = on_ranks(1, resolve)
    assert "\n" not in message and "not in the Hugging Face cache" in message
    assert "hf download someone/absent" in message


def test_a_models_own_code_runs_only_when_trusted(tmp_path):
    folder, ran = save_tiny_model(tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import LlamaConfig\nopen({str(ran)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
    )
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.OwnConfig"})

    def load():
        from transformers import dynamic_module_utils

        dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path / "modules")
        with pytest.raises(UserError, match="--trust_remote_code"):
            Pretrained(folder)
        assert not ran.exists()
        return Pretrained(folder, trust_remote_code=True).config.model_type

    assert on_ranks(1, load) == ["own"] and ran.exists()

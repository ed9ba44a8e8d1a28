import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from libs.data.forest import Forest
from libs.models import Pretrained, export_model, export_trained, weight_files
from tests.tiny_models import (
    FAMILIES,
    assert_near,
    load_patched,
    load_reference,
    random_branches,
    save_tiny_model,
)
from tests.tiny_tokenizer import tiny_tokenizer


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
def test_an_export_gives_the_trained_logits_in_plain_transformers(tmp_path, family, monkeypatch):
    monkeypatch.setattr(weight_files, "_FILE_BYTES", 50_000)
    model = load_patched(save_tiny_model(tmp_path / "base", family)).eval()
    model(Forest.of(random_branches())).backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    export_trained(model, Pretrained(tmp_path / "base"), model.named_parameters(), tmp_path / "out")

    assert (tmp_path / "out" / "model.safetensors.index.json").exists()
    branch = random_branches()[0]
    logits = load_reference(tmp_path / "out")(torch.from_numpy(branch.ids)[None]).logits[0]
    assert_near(logits, model(Forest.of([branch]), output="all_logits"))


def test_an_export_keeps_the_bases_names_types_and_config_keys(tmp_path):
    base = save_tiny_model(tmp_path / "base", dtype=torch.bfloat16)
    stored = load_file(base / "model.safetensors")
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()  # As Qwen3 stores a tied head.
    stored["model.norm.weight"] = stored["model.norm.weight"].float()
    save_file(stored, base / "model.safetensors")
    config = json.loads((base / "config.json").read_text())
    config |= {"torch_dtype": config.pop("dtype"), "rope_theta": config.pop("rope_parameters")["rope_theta"]}
    (base / "config.json").write_text(json.dumps(config))

    changed = {name: stored[name].float() * 2 for name in ("model.embed_tokens.weight", "model.norm.weight")}
    export_model(Pretrained(base), changed.items(), tmp_path / "out")
    changed["lm_head.weight"] = changed["model.embed_tokens.weight"]
    written = load_file(tmp_path / "out" / "model.safetensors")
    assert written.keys() == stored.keys()
    for name, tensor in stored.items():
        assert written[name].dtype == tensor.dtype
        assert torch.equal(written[name], changed.get(name, tensor).to(tensor.dtype))
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == config

    export_model(Pretrained(base), [], tmp_path / "fp32", dtype=torch.float32)
    assert {tensor.dtype for tensor in load_file(tmp_path / "fp32" / "model.safetensors").values()} == {torch.float32}
    assert json.loads((tmp_path / "fp32" / "config.json").read_text()) == config | {"torch_dtype": "float32"}


def test_an_export_has_the_template_and_stops_at_the_taught_token(tmp_path):
    untemplated = tiny_tokenizer(chat_template=None, eos_token="<|endoftext|>")
    base = Pretrained(save_tiny_model(tmp_path / "base", tokenizer=untemplated, eos_token_id=0))
    tokenizer = base.tokenizer()
    tokenizer.chat_template = tiny_tokenizer().chat_template
    export_model(base, [], tmp_path / "out", tokenizer=tokenizer, stop_token_id=2)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tokenizer.chat_template
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [2, 0]
    assert load_reference(tmp_path / "out").generation_config.eos_token_id == [2, 0]

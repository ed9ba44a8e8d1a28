"""Which files an export has, and how they differ from the base's."""

import json
import logging

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoTokenizer

from libs.models import Pretrained, export_model, export_new_model, export_trained
from libs.models.lora import Lora
from libs.models.vocabulary import add_special_tokens
from tests.launch import ROOT
from tests.tiny_families import save_family
from tests.tiny_models import load_patched, load_reference, save_tiny_model, tiny_config, tiny_model
from tests.tiny_moe import save_tiny_moe
from tests.tiny_tokenizer import CHATML, VOCAB_SIZE, tiny_tokenizer


def read(path):
    return json.loads(path.read_text())


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def differing(base, export):
    """The files that only one folder has or that differ between them, except those that every export writes."""
    old, new = contents(base), contents(export)
    own = {"README.md", "Modelfile", "model.safetensors"}
    return {name for name in old | new if old.get(name) != new.get(name)} - own


@pytest.fixture
def base(tmp_path):
    """A model as transformers 4 saved it: with the template in tokenizer_config.json, and no pad token."""
    folder = save_tiny_model(tmp_path / "base", vocab_size=VOCAB_SIZE + 8)
    (folder / "chat_template.jinja").unlink()
    special = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    added = {str(token.pop("id")): token for token in read(folder / "tokenizer.json")["added_tokens"]}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHATML, "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | special, indent=4))
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    (folder / "config.json").write_text(json.dumps(read(folder / "config.json"), indent="\t"))
    return folder


def test_the_files_that_define_the_model_are_copied_and_the_log_names_the_rest(base, tmp_path, caplog):
    code = {"modeling_own.py": "from .layers import Block", "layers.py": "NAMES = {'vocab_file': 'own.vocab'}"}
    carried = dict.fromkeys(["LICENSE", "USE_POLICY.md", "own.vocab", "preprocessor_config.json"], "{}") | code
    carried["processor_config.json"] = json.dumps({"auto_map": {"AutoProcessor": "modeling_own.Processor"}})
    left_out = ["pytorch_model.bin", "onnx/model.onnx", "original/params.json", ".env", "notes/mine.txt", "train.py"]
    left_out += ["run.yaml", "completions.jsonl", "checkpoints/step-2/config.json", "db_config.json", "license_key.txt"]
    for name, text in (carried | dict.fromkeys(left_out, "private")).items():
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).write_text(text)
    tokenizer = Pretrained(base).tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    with caplog.at_level(logging.INFO, "libs"):
        export_model(Pretrained(base), [], tmp_path / "out", tokenizer=tokenizer, stop_token_id=2)
    assert differing(base, tmp_path / "out") == set(left_out)
    assert all(f"'{name.partition('/')[0]}" in caplog.text for name in left_out)


def test_an_export_inside_its_bases_folder_does_not_copy_itself(base):
    names = set(contents(base))
    export_model(Pretrained(base), [], base / "tuned" / "first")
    assert set(contents(base / "tuned" / "first")) == names | {"README.md", "Modelfile"}


@pytest.mark.parametrize("template", ["{{ messages[0].content }} é", {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}])
def test_a_new_template_is_written_where_the_base_had_its_own(base, tmp_path, template):
    untemplated = save_tiny_model(tmp_path / "untemplated", tokenizer=tiny_tokenizer(chat_template=None))
    own_files = {"chat_template.jinja", *["additional_chat_templates/tool_use.jinja"] * isinstance(template, dict)}
    for folder, changed in [
        (base, {"tokenizer_config.json"}),
        (untemplated, {"tokenizer_config.json"}),
        (save_tiny_model(tmp_path / "jinja"), own_files),
    ]:
        tokenizer, out = Pretrained(folder).tokenizer(), tmp_path / f"{folder.name}-out"
        tokenizer.chat_template = template
        export_model(Pretrained(folder), [], out, tokenizer=tokenizer)
        assert differing(folder, out) == changed
        assert AutoTokenizer.from_pretrained(out).chat_template == template
        old, new = (read(one / "tokenizer_config.json") | {"chat_template": None} for one in (folder, out))
        assert new == old


def test_added_tokens_are_listed_in_each_file_in_which_the_base_lists_its_own(base, tmp_path):
    tokenizer, out = Pretrained(base).tokenizer(), tmp_path / "out"
    tokenizer.chat_template += "<|turn|>"
    assert list(add_special_tokens(tokenizer)) == [320, 321, 322]
    export_model(Pretrained(base), [], out, tokenizer=tokenizer)

    assert differing(base, out) == {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"}
    old, new = read(base / "tokenizer.json"), read(out / "tokenizer.json")
    expected = {"<unk>": 320, "[PAD]": 321, "<|turn|>": 322}
    assert {token["content"]: token["id"] for token in new["added_tokens"][3:]} == expected
    assert new | {"added_tokens": new["added_tokens"][:3]} == old
    assert read(out / "tokenizer_config.json")["added_tokens_decoder"]["322"]["content"] == "<|turn|>"
    assert read(out / "special_tokens_map.json")["pad_token"] == "[PAD]"
    assert AutoTokenizer.from_pretrained(out).encode("<|turn|>[PAD]") == [322, 321]


def test_tokens_with_whitespace_stay_as_they_are_when_others_are_added(base, tmp_path):
    """Llama 2's, Mistral's and Gemma's vocabularies have such tokens."""
    old = read(base / "tokenizer.json")
    old["model"]["vocab"] |= {token: VOCAB_SIZE + at for at, token in enumerate([";\r", "\n", "\t"])}
    (base / "tokenizer.json").write_text(json.dumps(old))
    tokenizer, out = Pretrained(base).tokenizer(), tmp_path / "out"
    add_special_tokens(tokenizer)
    export_model(Pretrained(base), [], out, tokenizer=tokenizer)
    assert read(out / "tokenizer.json") | {"added_tokens": None} == old | {"added_tokens": None}
    assert differing(base, out) == {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"}


def test_settings_for_training_are_off_and_the_config_keeps_its_layout(tmp_path):
    base = save_tiny_moe(tmp_path / "base", "mixtral", output_router_logits=True)
    export_model(Pretrained(base), [], tmp_path / "out")
    expected = (base / "config.json").read_text().replace('router_logits": true', 'router_logits": false')
    assert (tmp_path / "out" / "config.json").read_text() == expected
    assert load_reference(tmp_path / "out").config.output_router_logits is False


def test_a_new_stop_token_keeps_the_generation_settings_of_a_base_that_has_no_file_for_them(base, tmp_path):
    (base / "generation_config.json").unlink()
    export_model(Pretrained(base), [], tmp_path / "same", stop_token_id=2)
    export_model(Pretrained(base), [], tmp_path / "other", stop_token_id=[1, 2, 7])
    assert differing(base, tmp_path / "same") == set()
    generation = load_reference(tmp_path / "other").generation_config
    assert (generation.eos_token_id, generation.bos_token_id) == ([1, 7, 2], 0)


def test_a_model_with_no_base_is_also_written_in_the_keys_that_transformers_4_reads(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    weights = tiny_model().named_parameters()
    export_new_model(tiny_config(rope_parameters=rope), weights, tmp_path, tokenizer=tiny_tokenizer(), dtype=torch.half)
    config, tokenizer = read(tmp_path / "config.json"), read(tmp_path / "tokenizer_config.json")
    assert (config["rope_theta"], config["torch_dtype"]) == (500, "float16")
    assert config["rope_scaling"] == {"rope_type": "linear", "factor": 2.0}
    assert (tokenizer["tokenizer_class"], tokenizer["chat_template"]) == ("PreTrainedTokenizerFast", CHATML)
    assert load_reference(tmp_path).config.rope_parameters == rope


def test_an_adapter_has_the_bases_tokenizer_files_and_licence_but_no_config(base, tmp_path):
    (base / "LICENSE").write_text("Terms")
    model, out = load_patched(base, Lora(2, 4)), tmp_path / "out"
    weights = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    export_trained(model, Pretrained(base), weights, out, tokenizer=Pretrained(base).tokenizer())
    assert differing(base, out) == {"config.json", "adapter_config.json", "adapter_model.safetensors"}
    assert ModelCard.load(out / "README.md").data.library_name == "peft"


def test_the_card_names_the_base_its_licence_and_the_training_but_no_local_folder(base, tmp_path):
    (base / "README.md").write_text("---\nlicense: apache-2.0\ntags: [onnx]\n---\nThe base's own card.")
    run, named = ROOT / "tests/formats/run-v1/run", Pretrained(base)
    export_model(named, [], tmp_path / "local", run_dir=run, step=2)
    named.name = "someone/base"
    export_model(named, [], tmp_path / "named")

    card = ModelCard.load(tmp_path / "local" / "README.md")
    assert (card.data.license, card.data.base_model, card.data.tags) == ("apache-2.0", None, ["ladle"])
    loss = json.loads((run / "metrics.jsonl").read_text().splitlines()[1])["loss"]
    for fact in (
        "a local `llama`",
        "| recipe | `pretrain_gpt` |",
        "| learning_rate | `0.01` |",
        f"step 2 | `{loss:.4f}`",
    ):
        assert fact in card.text
    assert tmp_path.name not in card.content and "text.txt" not in card.content
    assert ModelCard.load(tmp_path / "named" / "README.md").data.base_model == "someone/base"

    export_model(Pretrained(tmp_path / "named"), [], tmp_path / "again", run_dir=tmp_path / "named")
    again = ModelCard.load(tmp_path / "again" / "README.md").data
    assert (again.base_model, again.license) == ("someone/base", "apache-2.0")


def test_a_readme_that_is_already_there_is_kept(base, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "README.md").write_text("My notes")
    export_model(Pretrained(base), [], tmp_path / "out")
    assert (tmp_path / "out" / "README.md").read_text() == "My notes"


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_16_bit_export_does_not_round_what_transformers_loads_in_float32(tmp_path, is_trained):
    base = Pretrained(save_family(tmp_path / "base", "deepseek_v3"))
    router = [name for name in base.shapes if name.endswith((".gate.weight", ".e_score_correction_bias"))]
    tensors = {name: base.read(name) + 1e-4 * is_trained for name in router}
    export_model(base, tensors.items() if is_trained else [], tmp_path / "out", dtype=torch.bfloat16)
    export = Pretrained(tmp_path / "out")
    assert router and all(torch.equal(export.read(name), tensors[name]) for name in router)
    assert {export.dtype_of(name) for name in export.shapes if name not in router} == {torch.bfloat16}

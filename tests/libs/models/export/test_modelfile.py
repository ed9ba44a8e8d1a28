"""The Modelfile, and what an export says about other programs. tests/test_served_exports.py runs the programs."""

import json
import logging

import pytest
from tokenizers import Regex, pre_tokenizers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from libs.data import ChatTemplate
from libs.models import Pretrained, export_model, export_trained
from libs.models.export.allowed import ready_to_send
from libs.models.export.layout import CHATS, WITH_TOOLS, learn_layout
from libs.models.export.modelfile import go_template
from libs.models.lora import Lora
from tests.tiny_models import load_patched, save_tiny_model
from tests.tiny_tokenizer import CHATML, VOCAB_SIZE, tiny_tokenizer


@pytest.fixture
def export(tmp_path, caplog):
    """Exports a tiny model that has this tokenizer. Gives the Modelfile, or None."""

    def run(tokenizer, **options):
        base = Pretrained(save_tiny_model(tmp_path / "base", tokenizer=tokenizer))
        with caplog.at_level(logging.INFO, "libs"):
            export_model(base, [], tmp_path / "out", **options)
        return file.read_text() if (file := tmp_path / "out/Modelfile").exists() else None

    return run


def test_the_layout_has_the_default_system_text_and_what_lies_between_turns():
    layout = learn_layout(ChatTemplate(tiny_tokenizer()), CHATS)
    assert layout == {
        ("start", "user"): "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n",
        ("user", "assistant"): "<|im_end|>\n<|im_start|>assistant\n",
        ("assistant", "user"): "<|im_end|>\n<|im_start|>user\n",
        ("user", "end"): "<|im_end|>\n<|im_start|>assistant\n",
    }
    assert learn_layout(ChatTemplate(tiny_tokenizer()), WITH_TOOLS) is None
    assert learn_layout(ChatTemplate(tiny_tokenizer(), "chatml"), WITH_TOOLS)


def test_a_chat_model_has_a_modelfile_with_its_system_text_and_every_stop_token(export, tmp_path, caplog):
    text = export(tiny_tokenizer(), stop_token_id=0)
    assert text.startswith("FROM .\n") and r"system\nBe brief.<|im_end|>" in text and ".Tools" not in text
    assert 'stop "<|im_end|>"' in text and 'stop "<|endoftext|>"' in text and "repeat_penalty 1\n" in text
    assert "except for" not in caplog.text and "into other tokens" in caplog.text and "into other tokens" in text
    with ready_to_send(tmp_path / "out") as sent:
        assert (sent / "Modelfile").read_text() == text
    (tmp_path / "out/Modelfile").write_text(text.replace("FROM .", f"FROM {tmp_path}"))
    with ready_to_send(tmp_path / "out") as sent:
        assert not (sent / "Modelfile").exists()


def test_a_tokenizer_that_ollama_knows_needs_no_conversion(export, caplog):
    tokenizer = tiny_tokenizer()
    steps = [pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated"), pre_tokenizers.ByteLevel(use_regex=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    assert "#" not in export(tokenizer) and "Ollama" not in caplog.text


def test_the_modelfile_has_the_variables_that_the_run_gave_its_template(export, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.yaml").write_text('ladle: {}\nchat_template_kwargs: {mood: \'Be """ kind\u00a0\'}\n')
    text = export(tiny_tokenizer("{{ mood }}" + CHATML), run_dir=tmp_path / "run")
    assert r"Be \"\"\" kind\U000000a0<|im_start|>" in text and text.count('"""') == 2


@pytest.mark.parametrize("change", ["(loop.index | string) + m.content", "m.content + m.content", "m.content[:20]"])
def test_a_template_with_no_equal_gets_no_modelfile_but_the_llama_cpp_command(export, caplog, change):
    assert export(tiny_tokenizer(CHATML.replace("m.content", change))) is None
    assert "no Modelfile" in caplog.text and "llama-server -m gguf/model.gguf --jinja" in caplog.text


def test_a_template_that_is_equal_only_without_tools_says_so_and_takes_none(export, caplog):
    text = export(tiny_tokenizer("{% for tool in tools or [] %}{{ tool | tojson(indent=2) }}{% endfor %}" + CHATML))
    assert ".Tools" not in text and "except for tools." in caplog.text and "llama-server" in caplog.text


def test_a_start_token_that_ollama_adds_is_not_written_twice():
    template = ChatTemplate(tiny_tokenizer(eos_token="<|im_end|>"), "esft")
    assert "<|endoftext|>User" in go_template(template, False)[0]
    assert '"User: "' in go_template(template, True)[0] and "<|endoftext|>" not in go_template(template, True)[0]
    assert go_template(ChatTemplate(tiny_tokenizer()), True) == ("", [])


def test_a_base_model_has_no_modelfile_and_gpt2_has_the_key_that_llama_cpp_reads(tmp_path):
    base = save_tiny_model(tmp_path / "base", "gpt2", tokenizer=tiny_tokenizer(None), max_position_embeddings=48)
    export_model(Pretrained(base), [], tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["n_ctx"] == 48
    assert not (tmp_path / "out/Modelfile").exists()


@pytest.mark.parametrize("new_tokens", [range(0), range(VOCAB_SIZE - 2, VOCAB_SIZE)])
def test_an_adapter_with_whole_embeddings_is_pointed_to_merge(tmp_path, caplog, new_tokens):
    base = Pretrained(save_tiny_model(tmp_path / "base"))
    model = load_patched(base.folder, Lora(2, 4))
    weights = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    export_trained(model, base, weights, tmp_path / "out", new_tokens=new_tokens)
    assert ("vLLM rejects" in caplog.text and "--merge" in caplog.text) == bool(new_tokens)

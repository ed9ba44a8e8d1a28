"""Multimodal and quantized checkpoints, through the commands that train, resume, chat and export."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from libs.data import Forest
from libs.finetuning import FinetuneSettings, ModelSource, load_frozen
from libs.kernels import Kernels
from libs.parallel import Mesh
from tests.launch import read_metrics, run_script
from tests.recipes.sft_llama_fsdp.cases import COMMON, call, conversations, write_records
from tests.tiny_families import MULTIMODAL, VOCAB_SIZE, family_tokenizer, load_family, save_family
from tests.tiny_models import assert_near, random_branches
from tests.tiny_quantized import save_fp8, save_mxfp4

slow = pytest.mark.slow
BRANCH = random_branches()[0]
IDS = torch.as_tensor(BRANCH.ids)[None]


@pytest.fixture
def flags(tmp_path):
    data_path = write_records(tmp_path / "chats.jsonl", conversations())
    return COMMON | {"base_model": tmp_path / "base", "data_path": data_path, "seq_len": 2048, "train_steps": 2}


def assert_same_logits(ours, reference):
    assert_near(ours(Forest.of([BRANCH]), "all_logits"), reference(IDS, use_cache=False).logits[0], 1e-4)


def opened(path):
    return ModelSource.open(str(path)).load(Kernels("torch"), torch.float32, 128)


def test_a_multimodal_model_opens_without_its_weights(tmp_path):
    (save_family(tmp_path, "gemma3") / "model.safetensors").unlink()
    source = ModelSource(FinetuneSettings(base_model=str(tmp_path)), weights=False)
    assert (source.base.config.model_type, source.base.whole_config.model_type) == ("gemma3_text", "gemma3")
    assert source.base.names.whole("model.norm.weight") == "model.language_model.norm.weight"


@slow
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_multimodal_run_resumes_chats_and_exports_from_a_checkpoint(tmp_path, flags, lora_rank):
    base, run = save_family(tmp_path / "base", "qwen3_5"), tmp_path / "run"
    flags |= {"lora_rank": lora_rank}
    call("train", **flags, output_dir=tmp_path / "unbroken")
    call("train", **flags, output_dir=run, stop_after_steps=1)
    call("export", checkpoint=run, output_dir=tmp_path / "early", merge=bool(lora_rank))
    early = load_family(tmp_path / "early")
    assert_same_logits(opened(run), early)
    assert not any("visual" in name for name, _ in opened(run).named_parameters())
    source = ModelSource(FinetuneSettings(base_model=str(base), dtype="float32"))
    assert_same_logits(load_frozen(source, Mesh.from_env("cpu"), str(run)), early)
    assert_same_logits(load_frozen(source, Mesh.from_env("cpu")), load_family(base))

    call("train", **flags, output_dir=run)
    assert read_metrics(run) == read_metrics(tmp_path / "unbroken")
    chat = ("chat", "--checkpoint", run, "--prompt", "Hello", "--max_new_tokens", 4)
    assert run_script("ladle/__main__.py", *chat).ok().stdout


@slow
@pytest.mark.parametrize("family", MULTIMODAL)
def test_the_model_card_loads_the_adapter_and_the_causal_class_never_drops_it_silently(tmp_path, flags, family):
    base, run = save_family(tmp_path / "base", family), tmp_path / "run"
    call("train", **flags | {"learning_rate": 0.05}, lora_rank=4, output_dir=run)
    variables = {"PATH": run}
    exec((run / "README.md").read_text().split("```python")[1].split("```")[0], variables)
    assert_same_logits(opened(run), variables["model"])
    assert all("language_model" in name for name, _ in variables["model"].named_parameters() if "lora_" in name)
    try:
        causal = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run)
    except ValueError:
        assert family not in ("gemma3", "gemma4")
    else:
        assert_same_logits(opened(run), causal)


@slow
def test_an_adapter_that_peft_made_on_the_whole_model_loads(tmp_path):
    base = AutoModelForImageTextToText.from_pretrained(save_family(tmp_path / "base", "gemma3"))
    targets = [f"model.language_model.layers.{layer}.self_attn.q_proj" for layer in range(2)]
    model = get_peft_model(base, LoraConfig(target_modules=targets, init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(opened(tmp_path / "adapter"), model)


@slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("lora", [{}, {"lora_rank": 4, "lora_targets": "q_proj,embed_tokens,lm_head"}])
def test_new_tokens_and_another_type_reach_the_text_config(tmp_path, flags, lora):
    base, run, export = save_family(tmp_path / "base", "gemma3"), tmp_path / "run", tmp_path / "export"
    tokenizer = family_tokenizer("gemma3")
    tokenizer.add_tokens([f"<new{number}>" for number in range(VOCAB_SIZE)])
    tokenizer.save_pretrained(base)
    call("train", **flags, **lora, smart_embedding=True, output_dir=run)
    call("export", checkpoint=run, output_dir=export, merge=bool(lora))
    assert_same_logits(opened(run), load_family(export))
    assert json.loads((export / "config.json").read_text())["text_config"]["vocab_size"] > len(tokenizer)
    call("export", checkpoint=export, output_dir=tmp_path / "half", export_dtype="bfloat16")
    assert "float32" not in (tmp_path / "half" / "config.json").read_text()


@slow
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "mistral3"])
def test_a_quantized_model_trains_as_its_dequantized_copy(tmp_path, flags, family, lora_rank):
    base, plain = tmp_path / "base", tmp_path / "plain"
    save_mxfp4(base) if family == "gpt_oss" else save_fp8(base, family, [8, 8] if family == "deepseek_v3" else None)
    call("export", checkpoint=base, output_dir=plain)
    for model in (base, plain):
        call("train", **flags | {"base_model": model}, lora_rank=lora_rank, output_dir=f"{model}-run")
        call("export", checkpoint=f"{model}-run", output_dir=f"{model}-export", merge=bool(lora_rank))
    assert read_metrics(f"{base}-run") == read_metrics(f"{plain}-run")
    ours, expected = (load_file(f"{model}-export/model.safetensors") for model in (base, plain))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    assert_same_logits(opened(f"{base}-run"), load_family(f"{base}-export"))

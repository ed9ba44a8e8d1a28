"""A model in NF4 computes what transformers with bitsandbytes computes, and holds no dequantized weight."""

import importlib.util
import weakref

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from libs.data import Forest
from libs.errors import UserError
from libs.finetuning import FinetuneSettings, ModelSource
from libs.generation import generate
from libs.generation import snapshot as snapshots
from libs.kernels import Kernels
from libs.models import Pretrained
from libs.models.nf4 import layers, packing
from libs.models.tiling import tile_token_wise_modules
from libs.parallel import Mesh, allocate, fill, optimize_blocks
from tests.tiny_families import save_family
from tests.tiny_models import assert_near, load_reference, random_branches, reference_loss, save_tiny_model
from tests.tiny_moe import save_tiny_moe
from tests.tiny_nf4 import load_nf4, round_experts, rounded

slow = pytest.mark.slow
BRANCHES = random_branches()
IDS = torch.arange(3, 23)[None]
MODELS = {
    "llama": lambda folder: save_tiny_model(folder, intermediate_size=128),
    "qwen2": lambda folder: save_tiny_model(folder, "qwen2"),
    "gpt2": lambda folder: save_tiny_model(folder, "gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "deepseek_v3": lambda folder: save_tiny_moe(folder, "deepseek_v3", num_hidden_layers=2),
    "gpt_oss": lambda folder: save_family(folder, "gpt_oss"),
    "qwen3_next": lambda folder: save_family(folder, "qwen3_next"),
}


def load(folder, device="cpu", dtype=torch.float32, **flags):
    """A QLoRA model in which no adapter is zero, and its source."""
    source = ModelSource(FinetuneSettings(**{"base_model": str(folder), "lora_rank": 2, "quantize": "nf4"} | flags))
    model, read = source.build(Kernels("torch", device), dtype, 64)
    allocate(model, torch.device(device))
    fill(model, read)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            parameter.data.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model, source


def export(model, source, folder, **options):
    trained = [(name, p.detach()) for name, p in model.named_parameters() if p.requires_grad]
    source.export(model, trained, folder, stop_token_ids=[], **options)
    return folder


def assert_same_step(model, reference):
    loss, expected = model(Forest.of(BRANCHES)), reference_loss(reference, BRANCHES)
    assert_near(loss, expected)
    (loss + expected).backward()
    gradients = {name: p.grad for name, p in reference.base_model.model.named_parameters() if p.requires_grad}
    assert gradients.keys() == {name for name, p in model.named_parameters() if p.requires_grad}
    for name, gradient in gradients.items():
        assert_near(model.get_parameter(name).grad, gradient, 1e-4, name)


@pytest.mark.parametrize("shape", [(4, 128), (6, 50), (3, 10, 12)])
def test_packing_rounds_as_bitsandbytes_does_also_in_pieces(shape, monkeypatch):
    monkeypatch.setattr(packing, "_QUANTIZED_AT_A_TIME", 128)
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    packed = packing.quantize(weight)
    assert packed.shape == packing.packed_shape(shape)
    expected = torch.stack([rounded(matrix) for matrix in weight.view(-1, *shape[-2:])]).view(shape)
    assert torch.equal(packing.dequantize(packed, shape, torch.float32), expected)


@pytest.mark.parametrize("family", ["llama", *(pytest.param(name, marks=slow) for name in list(MODELS)[1:])])
def test_qlora_is_pefts_on_bitsandbytes_and_merges_into_the_rounded_weights(tmp_path, family, caplog):
    base = MODELS[family](tmp_path / "base")
    has_experts = family in ("deepseek_v3", "gpt_oss", "qwen3_next")
    model, source = load(base, lora_targets=["all-linear", *["experts"] * has_experts])
    adapter = export(model, source, tmp_path / "adapter")
    reference = PeftModel.from_pretrained(round_experts(load_nf4(base)), adapter, is_trainable=True)
    assert_same_step(model, reference)

    assert "BitsAndBytesConfig" in (adapter / "README.md").read_text()
    with caplog.at_level("INFO"):
        merged = export(model, source, tmp_path / "merged", merge=True)
    assert "Merging the adapter into the dequantized NF4 weights" in caplog.text
    assert_near(load_reference(merged)(IDS).logits, reference(IDS).logits)
    reopened = ModelSource.open(str(adapter)).load(Kernels("torch"), torch.float32, 64)
    assert torch.equal(reopened(Forest.of(BRANCHES)), model(Forest.of(BRANCHES)))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}),
        pytest.param("qwen2", {"bnb_4bit_quant_storage": torch.bfloat16}, marks=slow),
        pytest.param("gpt2", {}, marks=slow),
        pytest.param("deepseek_v3", {}, marks=slow),
    ],
)
def test_a_checkpoint_in_4_bits_stays_in_4_bits_with_its_own_codes(tmp_path, family, options):
    stored, plain = tmp_path / "stored", MODELS[family](tmp_path / "base")
    load_nf4(plain, **options).save_pretrained(stored)
    Pretrained(plain).tokenizer().save_pretrained(stored)
    model, source = load(stored, quantize=None)
    reference = PeftModel.from_pretrained(load_nf4(stored), export(model, source, tmp_path / "lora"), is_trainable=True)
    count = sum(
        type(module).__name__ == "Linear4bit" and not hasattr(module, "lora_A") for module in reference.modules()
    )
    assert sum(isinstance(module, layers.NF4Module) for module in model.modules()) == count > 0
    assert_same_step(model, reference)
    merged = load_reference(export(model, source, tmp_path / "merged", merge=True))
    assert_near(merged(IDS).logits, reference(IDS).logits)

    whole = ModelSource.open(str(stored)).load(Kernels("torch"), torch.float32, 64)
    assert sum(isinstance(module, layers.NF4Module) for module in whole.modules()) == count

    tensors = load_file(stored / "model.safetensors")
    del tensors[next(name for name in tensors if name.endswith("weight.absmax"))]
    save_file(tensors, stored / "model.safetensors")
    with pytest.raises(UserError, match=r"the 4-bit weight .* is incomplete or damaged"):
        Pretrained(stored)


@pytest.mark.parametrize("recomputed", [False, True])
def test_no_dequantized_weight_waits_for_backward(tmp_path, monkeypatch, recomputed):
    model, _ = load(MODELS["deepseek_v3"](tmp_path))
    model(Forest.of(BRANCHES)).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    model.zero_grad()
    storages, operators = [], packing._operators()

    class Watched:
        gemm_4bit = operators.gemm_4bit

        def dequantize_4bit(*args):
            storages.append(weakref.ref((weight := operators.dequantize_4bit(*args)).untyped_storage()))
            return weight

    monkeypatch.setattr(packing, "_operators", lambda: Watched)
    optimize_blocks(model.blocks, activation_checkpointing=recomputed)
    loss = model(Forest.of(BRANCHES))
    assert storages and not any(storage() for storage in storages)
    loss.backward()
    assert all(torch.equal(model.get_parameter(name).grad, gradient) for name, gradient in expected.items())


@pytest.mark.parametrize("family", ["llama", *(pytest.param(name, marks=slow) for name in ("gpt2", "deepseek_v3"))])
def test_generation_is_the_same_whether_or_not_there_is_room_to_dequantize(tmp_path, monkeypatch, family):
    model, source = load(base := MODELS[family](tmp_path / "base"))
    reference = PeftModel.from_pretrained(round_experts(load_nf4(base)), export(model, source, tmp_path / "adapter"))
    expected = reference.generate(input_ids=IDS, max_new_tokens=6, do_sample=False, eos_token_id=None)[0, -6:].tolist()
    for room in (True, False):
        monkeypatch.setattr(snapshots, "spare_bytes", lambda device, room=room: room * 2**30)
        packed = [module for module in snapshots.snapshot(model).modules() if isinstance(module, layers.NF4Module)]
        assert bool(packed) != room
        assert list(generate(model, IDS[0].tolist(), Mesh.from_env("cpu"), max_new_tokens=6)) == expected


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_decoding_a_token_dequantizes_only_its_experts(tmp_path, monkeypatch, family):
    model, _ = load(MODELS[family](tmp_path), lora_targets=["all-linear", "experts"])
    token, stacks = Forest.of([BRANCHES[0]._replace(ids=[5], trained=[False])]), []
    expected = model(token, "all_logits")
    dequantize = layers.dequantize
    monkeypatch.setattr(
        layers, "dequantize", lambda x, shape, dtype: stacks.append(shape) or dequantize(x, shape, dtype)
    )
    with torch.no_grad():
        torch.testing.assert_close(model(token, "all_logits"), expected)
    assert {shape[0] for shape in stacks if len(shape) == 3} == {model.config.num_experts_per_tok}


def test_experts_that_run_in_tiles_generate_what_they_do_without(tmp_path):
    model, _ = load(MODELS["deepseek_v3"](tmp_path / "base"))
    expected = list(generate(model, IDS[0].tolist(), Mesh.from_env("cpu"), max_new_tokens=4))
    assert any(isinstance(module, layers.NF4Module) for module in tile_token_wise_modules(model))
    assert list(generate(model, IDS[0].tolist(), Mesh.from_env("cpu"), max_new_tokens=4)) == expected


@slow
def test_a_compiled_block_gives_the_same_gradients_and_saves_no_dequantized_weight(tmp_path):
    model, source = load(base := MODELS["llama"](tmp_path / "base"))
    reference = PeftModel.from_pretrained(load_nf4(base), export(model, source, tmp_path / "lora"), is_trainable=True)
    optimize_blocks(model.blocks, compile=True)
    assert_same_step(model, reference)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(tuple(x.shape)) or x, lambda x: x):
        model(Forest.of(BRANCHES))
    assert saved and not {(128, 32), (32, 128)} & set(saved)


def test_a_missing_bitsandbytes_is_one_message_before_the_model_is_opened(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"--quantize nf4 needs bitsandbytes\. .* pip install bitsandbytes$"):
        load("no/such/folder")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_gpu_gives_the_cpus_loss_and_generates_from_packed_weights(tmp_path, family):
    base = MODELS[family](tmp_path)
    (expected, _), (model, _) = load(base), load(base, "cuda")
    loss, wanted = model(Forest.of(BRANCHES).to(torch.device("cuda"))), expected(Forest.of(BRANCHES))
    (loss.cpu() + wanted).backward()
    assert_near(loss.cpu(), wanted, 1e-3)
    for name, parameter in expected.named_parameters():
        if parameter.requires_grad:
            assert_near(model.get_parameter(name).grad.cpu(), parameter.grad, 1e-2, name)
    assert any(isinstance(module, layers.NF4Module) for module in snapshots.snapshot(model).modules())
    answer = list(generate(model, IDS[0].tolist(), Mesh.from_env("cuda"), max_new_tokens=4))
    assert answer == list(generate(expected, IDS[0].tolist(), Mesh.from_env("cpu"), max_new_tokens=4))

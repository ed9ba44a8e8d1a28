"""One folder is one model, whichever command opens it. The references are peft and transformers."""

import json
import shutil

import pytest
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from libs.data import Forest
from libs.errors import UserError
from libs.finetuning import ExportFlags, FinetuneSettings, ModelSource, run_export
from libs.generation import generate
from libs.kernels import Kernels
from libs.parallel import Mesh
from libs.training import open_checkpoint_of
from libs.training.run.kind import OtherRecipeError
from tests.launch import ROOT, read_metrics, run_script
from tests.recipes.sft_llama_fsdp.cases import COMMON, call
from tests.tiny_models import assert_near, load_reference, random_branches, reference_loss, save_tiny_model
from tests.tiny_moe import save_tiny_moe
from tests.tiny_tokenizer import tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
BRANCHES = random_branches()


def load(path, **options):
    return ModelSource.open(path, **options).load(Kernels("torch"), torch.float32, 256)


def loss_of(path, branches=BRANCHES, **options):
    return load(path, **options)(Forest.of(branches))


def export(path, folder, **flags):
    run_export(ExportFlags(checkpoint=str(path), output_dir=str(folder), **flags))
    return folder


def with_adapter(model, **options):
    """peft's model, after all that it trains has been moved as if by training."""
    model, generator = get_peft_model(model, LoraConfig(r=2, **options)), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": r".*\.1\.self_attn\.(q|v)_proj"},
        {"target_modules": "all-linear", "exclude_modules": r".*\.0\.mlp\..*", "init_lora_weights": "gaussian"},
        {"target_modules": ["q_proj", "query_key_value"], "layers_to_transform": 0, "use_rslora": True},
        {"target_modules": ["q_proj", "query_key_value"], "bias": "all"},
    ],
)
def test_an_adapter_gives_pefts_loss_as_it_is_and_after_either_export(options, tmp_path):
    base = save_tiny_model(tmp_path / "base", "qwen2")
    model = with_adapter(load_reference(base), **options)
    model.save_pretrained(tmp_path / "adapter")
    expected = reference_loss(model, BRANCHES)
    assert_near(loss_of(tmp_path / "adapter"), expected)
    again = PeftModel.from_pretrained(load_reference(base), export(tmp_path / "adapter", tmp_path / "again"))
    merged = load_reference(export(tmp_path / "adapter", tmp_path / "merged", merge=True))
    for each in (again, merged):
        assert_near(reference_loss(each, BRANCHES), expected)


def test_an_option_that_changes_what_an_adapter_computes_is_refused_by_name(inputs, tmp_path):
    with_adapter(load_reference(inputs["base_model"]), target_modules=["q_proj"]).save_pretrained(tmp_path)
    original = (tmp_path / "adapter_config.json").read_text()
    options = [("init_lora_weights", start) for start in ("pissa", "pissa_niter_4", "olora", "loftq", "corda")]
    options += [("use_dora", True), ("lora_bias", True), ("alpha_pattern", {"q_proj": 1}), ("peft_type", "ADALORA")]
    options += [("trainable_token_indices", [1]), ("ensure_weight_tying", True), ("of_a_later_peft", 2)]
    for name, value in options:
        edit_config(tmp_path, **{name: value})
        with pytest.raises(UserError, match=f"uses {name}="):
            ModelSource.open(tmp_path)
        (tmp_path / "adapter_config.json").write_text(original)

    expected = loss_of(tmp_path)
    edit_config(tmp_path, of_a_later_peft=None, base_model_name_or_path=None)
    with pytest.raises(UserError, match=r"does not name its base model.* --base_model"):
        ModelSource.open(tmp_path)
    assert loss_of(tmp_path, base_model=str(inputs["base_model"])) == expected


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapters_tables_and_added_rows_survive_training_and_every_export(tied, inputs, tmp_path):
    base, tokenizer = save_tiny_model(tmp_path / "base", tie_word_embeddings=tied), tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])

    def resized():
        model = load_reference(base)
        model.resize_token_embeddings(len(tokenizer) + 3, mean_resizing=False)
        return model

    model, branches = with_adapter(resized(), target_modules=["q_proj"]), random_branches()
    branches[0].ids[-3:] = len(tokenizer) - 1
    for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        table.data += 0.1 * torch.randn_like(table)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    expected = reference_loss(model, branches)

    # With this learning rate, the run's result is the adapter that it began with.
    flags = COMMON | inputs | {"base_model": tmp_path / "adapter", "learning_rate": 1e-12, "train_steps": 1}
    call("train", **flags, output_dir=tmp_path / "run")
    for index, path in enumerate([tmp_path / "adapter", tmp_path / "run", tmp_path / "run/checkpoints/step-1"]):
        assert_near(loss_of(path, branches), expected)
        merged = load_reference(export(path, tmp_path / f"merged{index}", merge=True))
        assert_near(reference_loss(merged, branches), expected)
    assert_near(reference_loss(PeftModel.from_pretrained(resized(), tmp_path / "run"), branches), expected)


def test_a_qlora_run_stays_in_nf4_when_it_is_trained_further(inputs, tmp_path):
    base = save_tiny_model(tmp_path / "base", hidden_size=64, intermediate_size=64)
    flags = COMMON | inputs | {"base_model": base, "dev_path": inputs["data_path"], "train_steps": 2}
    call("train", **flags, lora_rank=2, quantize="nf4", output_dir=tmp_path / "first")
    ended = read_metrics(tmp_path / "first", "eval_loss")[-1]
    ways = {
        "as base": {"base_model": tmp_path / "first"},
        "as adapter": {"lora_adapter": tmp_path / "first"},
        "as start": {"init_from": tmp_path / "first", "init_mode": "weights", "lora_rank": 2},
    }
    for name, way in ways.items():
        call("train", **flags | way, stop_after_steps=1, output_dir=tmp_path / name)
        assert ModelSource.open(tmp_path / name).nf4
        call("train", **flags | way, output_dir=tmp_path / name)
        assert read_metrics(tmp_path / name, "eval_loss")[0] == pytest.approx(ended, rel=1e-6)
        assert ModelSource.open(tmp_path / name).nf4

    # Earlier releases trained it further on the unquantized weights. Such a run continues on those.
    flags |= {"base_model": tmp_path / "first", "output_dir": tmp_path / "wide"}
    call("train", **flags, quantize="none", stop_after_steps=1)
    call("train", **flags)
    assert read_metrics(tmp_path / "wide", "eval_loss")[0] != pytest.approx(ended, rel=1e-6)
    assert not ModelSource.open(tmp_path / "wide").nf4


def test_norm_topk_prob_holds_under_lora_in_generation_and_in_a_merge(tmp_path):
    base = save_tiny_moe(tmp_path / "base", norm_topk_prob=True, routed_scaling_factor=30.0, initializer_range=0.3)
    reference = load_reference(base)
    for layer in reference.model.layers[1:]:
        layer.mlp.gate.register_forward_hook(lambda _, __, out: (out[0], out[1] / out[1].sum(1, keepdim=True), out[2]))
    assert_near(loss_of(base), reference_loss(reference, BRANCHES))
    (reference := with_adapter(reference, target_modules=["o_proj"])).save_pretrained(tmp_path / "adapter")
    for path in (tmp_path / "adapter", export(tmp_path / "adapter", tmp_path / "merged", merge=True)):
        assert_near(loss_of(path), reference_loss(reference, BRANCHES))
    prompt = [5, 6, 7]
    expected = reference.generate(input_ids=torch.tensor([prompt]), max_new_tokens=8, min_new_tokens=8, do_sample=False)
    answer = generate(load(tmp_path / "adapter"), prompt, Mesh(torch.device("cpu")), stop_ids=(), max_new_tokens=8)
    assert prompt + list(answer) == expected[0].tolist()


def test_an_esft_run_loads_exports_and_trains_further_as_one_model(inputs, tmp_path):
    data = ["--train_dataset", inputs["data_path"], "--dev_path", inputs["data_path"], "--seq_len", COMMON["seq_len"]]
    data += ["--general_dataset", inputs["data_path"], "--train_steps", 1, "--dtype", "float32"]

    def esft(base, name, *flags):
        script = "recipes/esft_deepseek_moe/train.py"
        return run_script(script, *data, "--base_model_path", base, "--output_dir", tmp_path / name, *flags)

    run = tmp_path / "run"
    esft(save_tiny_moe(tmp_path / "base"), "run", "--learning_rate", 0.05, "--train_shared_experts").ok()
    expected = reference_loss(load_reference(export(run, tmp_path / "merged")), BRANCHES)
    assert expected.item() != pytest.approx(loss_of(tmp_path / "base").item(), rel=1e-4)
    for path in (run, run / "checkpoints/step-1"):
        assert_near(loss_of(path), expected)
        assert ModelSource.open(path).kind == "esft"

    assert "--top_p would have no effect" in esft(run, "further", "--top_p", 0.5).refusal()
    esft(run, "further").ok()
    assert load_file(tmp_path / "further/adapter.safetensors").keys() == load_file(run / "adapter.safetensors").keys()
    flags = {"base_model": run, "dev_path": inputs["data_path"], "train_steps": 1, "learning_rate": 1e-12}
    call("train", **COMMON | inputs | flags, output_dir=tmp_path / "whole")
    for name in ("further", "whole"):
        began = read_metrics(tmp_path / name, "eval_loss")[0]
        assert began == pytest.approx(read_metrics(run, "eval_loss")[-1], rel=1e-5)
    assert_near(reference_loss(load_reference(tmp_path / "whole"), BRANCHES), expected)
    with pytest.raises(UserError, match="not a whole model"):
        ModelSource(FinetuneSettings(base_model=str(run), lora_rank=2))


def test_a_script_refuses_the_run_of_another_kind_by_what_the_run_recorded(tmp_path):
    (tmp_path / "text.txt").write_text("the cat is going to sea. " * 80)
    flags = ["--hidden_size", 48, "--intermediate_size", 64, "--num_hidden_layers", 1, "--seq_len", 16]
    flags += ["--train_steps", 1, "--train_path", tmp_path / "text.txt", "--output_dir", tmp_path / "run"]
    run_script("recipes/picotron_tp/train.py", *flags).ok()
    assert yaml.safe_load((tmp_path / "run/run.yaml").read_text())["ladle"]["kind"] == "picotron"
    refusal = run_script("recipes/pretrain_gpt/sample.py", "--checkpoint", tmp_path / "run").refusal()
    assert "another recipe, picotron_tp" in refusal
    alone = shutil.copytree(tmp_path / "run/checkpoints/step-1", tmp_path / "step-1")
    for open_it in (ModelSource.open, lambda path: open_checkpoint_of(path, "gpt")):
        with pytest.raises(OtherRecipeError) as error:
            open_it(alone)
        assert error.value.kind == "picotron"


@pytest.mark.parametrize("sample", ["run-v1", "run-v2"])
def test_a_run_of_an_earlier_release_has_a_kind(sample):
    with pytest.raises(OtherRecipeError) as error:
        ModelSource.open(ROOT / "tests/formats" / sample / "run")
    assert error.value.kind == "gpt"


def test_a_checkpoint_says_what_it_needs_if_its_base_or_its_first_adapter_has_moved(inputs, tmp_path):
    base, first = shutil.copytree(inputs["base_model"], tmp_path / "base"), tmp_path / "first"
    with_adapter(load_reference(base)).save_pretrained(first)
    call("train", **inputs | {"base_model": first, "stop_after_steps": 1, "output_dir": tmp_path / "run"})
    expected, moved = loss_of(tmp_path / "run"), str(base.rename(tmp_path / "moved"))
    for path in (first, tmp_path / "run"):
        with pytest.raises(UserError, match=f"on top of {base}, .* --base_model"):
            load(path)
    assert_near(loss_of(tmp_path / "run", base_model=moved), expected)
    shutil.rmtree(first)
    with pytest.raises(UserError, match=f"on top of {first}, "):
        load(tmp_path / "run", base_model=moved)

"""The model, sampling from it, and exporting it."""

from types import SimpleNamespace

import pytest
import torch

from libs.errors import UserError
from libs.kernels import DocumentMask, Kernels
from libs.parallel import allocate, initialize
from libs.pretraining import sampling as sample
from libs.training.flags.parsing import parse_flags
from tests.launch import load_recipe, read_metrics, run_script
from tests.tiny_models import assert_near

gpt, config, storage = (load_recipe("pretrain_gpt", name) for name in ("model", "config", "storage"))


def build(architecture, **changes):
    model = gpt.GPT(
        gpt.GPTConfig(architecture, 30, 8, 16, 2, 4, **{"num_kv_heads": 4, "d_ff": 24} | changes), Kernels()
    )
    allocate(model, torch.device("cpu"))
    initialize(model, 0, lambda name: 0.5)
    return model.eval()


def sized(*argv):
    return parse_flags(config.Settings, list(argv)).gpt_config(50_257)


def test_the_gpt2_preset_has_gpt2s_parameter_count():
    assert sum(p.numel() for p in gpt.GPT(sized("--config", "gpt2"), Kernels()).parameters()) == 124_439_808


def test_depth_sizes_the_whole_model_and_every_preset_parses():
    model = sized("--depth", "20")
    assert (model.num_layers, model.d_model, model.num_heads, model.num_kv_heads, model.d_ff) == (
        20,
        1280,
        20,
        20,
        3840,
    )
    assert {sized("--config", name).architecture for name in config.Settings.presets()} == set(gpt.VARIANTS)
    with pytest.raises(UserError, match="4 would"):
        sized("--d_model", "64", "--num_heads", "5")


@pytest.mark.parametrize("architecture", gpt.VARIANTS)
def test_the_cache_gives_the_tokens_of_a_full_pass_also_past_the_context(architecture):
    model, ids = build(architecture, **({"num_kv_heads": 2} if architecture == "modern" else {})), [3, 1, 4]
    for _ in range(12):
        ids.append(model(torch.tensor([ids[-8:]]))[0, -1].argmax().item())
    assert list(sample.generate(model, ids[:3], max_new_tokens=12, temperature=0)) == ids[3:]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("architecture", gpt.VARIANTS)
def test_masked_documents_give_each_documents_log_probabilities_and_gradient_alone(architecture, device):
    model = build(architecture).to(device)
    ids = torch.randint(30, (2, 9), generator=torch.Generator().manual_seed(0)).to(device)
    lengths = [[3, 1, 4], [8]]
    documents = DocumentMask(torch.tensor([[0, 0, 0, 1, 1, 0, 0, 0], [0] * 8]).bool())
    together = model(ids[:, :-1], ids[:, 1:], True, documents.position_ids().to(device), documents).flatten()
    alone = [
        model(inputs[None], targets[None], log_probs=True)[0]
        for row, sizes in zip(ids, lengths, strict=True)
        for inputs, targets in zip(row[:-1].split(sizes), row[1:].split(sizes), strict=True)
    ]
    assert_near(together, torch.cat(alone))
    gradients = [torch.autograd.grad(each.sum(), model.parameters()) for each in (together, torch.cat(alone))]
    assert_near(*(torch.cat([gradient.flatten() for gradient in each]) for each in gradients))


def test_a_run_with_masked_documents_is_evaluated_with_the_mask(train, tmp_path):
    records = tmp_path / "short.jsonl"
    records.write_text("".join(f'{{"text": "line {index}"}}\n' for index in range(60)))
    flags = ["--train_path", records, "--dev_path", records]
    train(tmp_path / "masked", *flags, "--mask_documents").ok()
    train(tmp_path / "plain", *flags).ok()
    masked, plain = (read_metrics(tmp_path / run, "eval_loss")[-1] for run in ("masked", "plain"))
    assert masked != pytest.approx(plain, rel=1e-4)
    result = run_script("recipes/pretrain_gpt/evaluate.py", "--checkpoint", tmp_path / "masked").json()
    assert result["loss"] == pytest.approx(masked, rel=1e-5)


def test_lightgpt_drops_whole_tokens_after_the_feed_forward():
    block = build("lightgpt", dropout=0.5).train().blocks[0]
    dropped = block(torch.randn(4, 8, 16), None, None, None, gpt.Attend(Kernels("torch")))[0] == 0
    assert torch.equal(dropped.any(-1), dropped.all(-1)) and 0 < dropped.float().mean() < 1


def test_sampling_never_emits_a_padded_or_unassigned_id():
    tokenizer = SimpleNamespace(vocab_size=6, unassigned_ids=(2, 4), eot_id=None)
    assert set(sample.generate(build("modern"), [1], tokenizer, max_new_tokens=100, temperature=100)) == {0, 1, 3, 5}


def test_any_checkpoint_evaluates_and_samples_with_the_runs_tokenizer(train, text, tmp_path):
    train(tmp_path, "--dev_path", text, "--tokenizer", "bpe", "--vocab_size", 270, "--save_interval", 4).ok()
    for checkpoint, expected in zip(
        (tmp_path / "checkpoints/step-4", tmp_path), read_metrics(tmp_path, "eval_loss")[1:], strict=True
    ):
        result = run_script("recipes/pretrain_gpt/evaluate.py", "--checkpoint", checkpoint, "--dev_path", text).json()
        assert result["loss"] == pytest.approx(expected, rel=1e-5)
    flags = ["--checkpoint", tmp_path / "checkpoints/step-4", "--prompt", "[bold] 1,2", "--max_new_tokens", 5]
    assert run_script("recipes/pretrain_gpt/sample.py", *flags).ok().stdout.startswith("[bold] 1,2")


def test_an_untied_export_has_the_same_logits_and_tokenizer_in_transformers(train, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    train(tmp_path / "run", "--tie_embeddings", "false", "--rope_theta", 500, "--vocab_size", 260).ok()
    flags = ["--checkpoint", tmp_path / "run", "--output_dir", tmp_path / "hf"]
    run_script("recipes/pretrain_gpt/export.py", *flags).ok()
    assert "not empty" in run_script("recipes/pretrain_gpt/export.py", *flags).refusal()

    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert type(theirs).__name__ == "Qwen3ForCausalLM" and not report["missing_keys"] and not report["unexpected_keys"]
    assert theirs.generation_config.suppress_tokens == [257, 258, 259] and theirs.generation_config.eos_token_id == 256
    ids = AutoTokenizer.from_pretrained(tmp_path / "hf")("def é(x):", return_tensors="pt").input_ids
    assert ids.tolist() == [list("def é(x):".encode())]
    ours = storage.open_model(tmp_path / "run").build(Kernels(), torch.float32)
    torch.testing.assert_close(ours(ids), theirs(ids).logits, rtol=1e-5, atol=1e-5)

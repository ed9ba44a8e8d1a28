"""A copy of a pretraining recipe whose model.py was changed: its export gives the same logits, or is refused."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.launch import ROOT, read_metrics, run_script

TEXT = "It was the best of times, it was the worst of times. " * 40
COMMON = ("--tokenizer", "bytes", "--seq_len", 32, "--train_steps", 2, "--global_batch_size", 2, "--dtype", "float32")
GPT = (*COMMON, "--vocab_size", 257, "--num_layers", 1, "--d_model", 16, "--num_heads", 2, "--sample_tokens", 3)
LLAMA = (*COMMON, "--vocab_size", 257, "--num_hidden_layers", 2, "--hidden_size", 32, "--intermediate_size", 32)
LLAMA += ("--num_attention_heads", 2, "--num_key_value_heads", 2)
SWIGLU = "self.kernels.swiglu("
OTHER_ACTIVATION = "(lambda gate, up: F.gelu(gate) * up)("


def changed_copy(recipe, folder, *replacements):
    copy = shutil.copytree(ROOT / "recipes" / recipe, folder / "copy")
    code = (copy / "model.py").read_text()
    for old, new in replacements:
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    (copy / "model.py").write_text(code)
    (folder / "text.txt").write_text(TEXT)

    def script(name, *flags, **options):
        data = ["--train_path", folder / "text.txt", "--output_dir", folder / "run"] * (name == "train")
        return run_script(copy / f"{name}.py", *data, *flags, **options)

    return script


def test_a_gpt_with_another_activation_is_not_exported(tmp_path):
    script = changed_copy("pretrain_gpt", tmp_path, (SWIGLU, OTHER_ACTIVATION))
    script("train", *GPT).ok()
    refusal = script("export", "--checkpoint", tmp_path / "run", "--output_dir", tmp_path / "out").refusal()
    assert "logits of transformers' Qwen3ForCausalLM differ" in refusal and not (tmp_path / "out").exists()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_llama_with_another_activation_is_not_exported_and_keeps_its_checkpoint(tmp_path, ranks):
    script, run = changed_copy("picotron_tp", tmp_path, (SWIGLU, OTHER_ACTIVATION)), tmp_path / "run"
    refusal = script("train", *LLAMA, "--pp_size", ranks, nproc=ranks).refusal()
    assert "logits of transformers' LlamaForCausalLM differ" in refusal and "keeps its checkpoints" in refusal
    assert not {"finished", "config.json", "model.safetensors"} & {file.name for file in run.iterdir()}
    result = script("evaluate", "--checkpoint", run / "checkpoints" / "step-2", "--dev_path", tmp_path / "text.txt")
    assert result.json()["tokens"] > 0


def test_a_gpt_with_a_buffer_is_evaluated_with_the_buffers_trained_value_and_is_not_exported(tmp_path):
    anchor = '        self.register_buffer("inv_freq"'
    forward = "        hidden = self._hidden(input_ids, position_ids, documents)\n"
    counting = "        self.passes += int(self.training)\n        hidden = hidden * (1 + 5 * self.passes)\n"
    script = changed_copy(
        "pretrain_gpt",
        tmp_path,
        (anchor, f'        self.register_buffer("passes", torch.tensor(0))\n{anchor}'),
        (forward, forward + counting),
    )
    run, dev = tmp_path / "run", ["--dev_path", tmp_path / "text.txt"]
    script("train", *GPT, *dev).ok()
    assert load_file(run / "model.safetensors")["passes"].equal(torch.tensor(2))
    expected = pytest.approx(read_metrics(run, "eval_loss")[-1], rel=1e-5)
    for stored in (run, run / "checkpoints" / "step-2"):
        assert script("evaluate", "--checkpoint", stored, *dev, "--dtype", "float32").json()["loss"] == expected
    assert "no place for passes" in script("export", "--checkpoint", run, "--output_dir", tmp_path / "out").refusal()


ATTEND = {
    "pretrain_gpt": ("attend(self, q, k, v, dropout=dropout)", GPT),
    "picotron_tp": ("attend(self, q, k, v)", LLAMA),
}


@pytest.mark.parametrize("recipe", ["pretrain_gpt", pytest.param("picotron_tp", marks=pytest.mark.slow)])
def test_a_sliding_window_holds_in_training_and_sampling_and_no_recipe_exports_it(tmp_path, recipe):
    call, flags = ATTEND[recipe]
    script, run = changed_copy(recipe, tmp_path, (call, f"{call[:-1]}, window=1)")), tmp_path / "run"
    # A token then sees only itself. In this text, "b" and "d" follow "a" equally often, which costs log(2) / 2.
    (tmp_path / "text.txt").write_text("abad" * 500)
    flags += ("--train_steps", 60, "--learning_rate", 0.01, "--mask_documents", "--eval_interval", 0)
    if recipe == "picotron_tp":
        assert "limits how far back" in script("train", *flags, "--cp_size", 2, nproc=2).refusal()
    else:
        script("train", *flags).ok()
    assert 0.33 < read_metrics(run)[-1] < 0.6
    greedy = "--checkpoint", run, "--temperature", 0, "--max_new_tokens", 6, "--dtype", "float32"
    first, second = (script("sample", *greedy, "--prompt", text).ok().stdout[4:] for text in ("daba", "bada"))
    assert first == second and len(first) == 7

    export = "--checkpoint", run, "--output_dir", tmp_path / "out"
    assert "limits how far back" in script("export", *export).refusal()
    assert "was trained with another model.py" in run_script(f"recipes/{recipe}/export.py", *export).refusal()


def test_attention_code_of_ones_own_trains_on_plain_rows_and_is_refused_elsewhere(tmp_path):
    own = "F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True).transpose(1, 2)"
    script = changed_copy("pretrain_gpt", tmp_path, (ATTEND["pretrain_gpt"][0], own))
    assert "does not call attend" in script("train", *GPT, "--mask_documents", "--output_dir", tmp_path / "m").refusal()
    assert "There is no sample" in script("train", *GPT).ok().stderr
    assert "does not call attend" in script("sample", "--checkpoint", tmp_path / "run").refusal()

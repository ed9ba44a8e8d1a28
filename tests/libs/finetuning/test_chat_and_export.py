"""`ladle chat` and `ladle export` on each kind of folder, against transformers and peft."""

import json
import shlex
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from ladle.commands import main
from libs.errors import UserError
from tests.launch import ROOT, Job, run_script
from tests.mock_hub import MockHub
from tests.recipes.sft_llama_fsdp.cases import COMMON, RECIPE, call, command_line
from tests.tiny_models import load_reference, save_tiny_model
from tests.tiny_moe import save_tiny_moe
from tests.tiny_tokenizer import tiny_tokenizer

QUESTION = [{"role": "user", "content": "the cat"}]


def ladle(*words, **options):
    return Job(lambda: main([str(word) for word in words]), 1, **options).wait()


def chat(checkpoint, **options):
    flags = ["--prompt", QUESTION[0]["content"], "--max_new_tokens", 8, "--dtype", "float32"]
    return ladle("chat", "--checkpoint", checkpoint, *flags, **options)


def answer_ids(model, tokenizer):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    padding = list(range(len(tokenizer), model.config.vocab_size)) or None
    ids = model.generate(**prompt, max_new_tokens=8, do_sample=False, suppress_tokens=padding)
    return ids[0, prompt["input_ids"].shape[1] :].tolist()


def as_printed(ids, tokenizer):
    text = tokenizer.decode(ids, skip_special_tokens=True)
    is_control = [(c < " " and c not in "\t\n") or "\x7f" <= c <= "\x9f" for c in text]
    return "".join(repr(c)[1:-1] if control else c for c, control in zip(text, is_control, strict=True)) + "\n"


def transformers_answer(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return as_printed(
        answer_ids(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokenizer), tokenizer
    )


def test_an_unfinished_run_of_a_copy_with_flags_of_its_own_is_merged_and_answers_as_its_export(inputs, tmp_path):
    copy = shutil.copytree(ROOT / "recipes" / RECIPE, tmp_path / "mine")
    own = '    beta: float = 0.1\n    wandb_watch: str = "never"\n    eval_only: bool'
    (copy / "config.py").write_text((copy / "config.py").read_text().replace("    eval_only: bool", own))
    flags = COMMON | inputs | {"learning_rate": 0.05, "lora_rank": 2, "stop_after_steps": 2, "beta": 0.5}
    run_script(copy / "train.py", *command_line(flags), "--output_dir", tmp_path / "run").ok()

    home = {"env": {"HOME": tmp_path}}
    ladle("export", "--checkpoint=~/run", "--output_dir=~/merged", "--merge", **home).ok()
    expected = transformers_answer(tmp_path / "merged")
    assert chat("~/run/checkpoints/step-2", **home).ok().stdout == expected
    assert expected != transformers_answer(inputs["base_model"])


def test_a_checkpoint_of_a_copy_that_froze_the_embedding_is_exported_with_the_bases_embedding(inputs, tmp_path):
    copy = shutil.copytree(ROOT / "recipes" / RECIPE, tmp_path / "mine")
    line = "        engine = job.build_engine("
    freeze = "        model.get_submodule(model.embedding_name).requires_grad_(False)\n"
    (copy / "train.py").write_text((copy / "train.py").read_text().replace(line, freeze + line))
    run_script(copy / "train.py", *command_line(COMMON | inputs | {"output_dir": tmp_path / "run"})).ok()
    call("export", checkpoint=tmp_path / "run/checkpoints/step-3", output_dir=tmp_path / "model")
    base, final, exported = (
        load_file(tmp_path / f / "model.safetensors") for f in (inputs["base_model"], "run", "model")
    )
    torch.testing.assert_close(exported, final, rtol=0, atol=0)
    assert [name for name in base if torch.equal(base[name], exported[name])] == ["model.embed_tokens.weight"]


@pytest.mark.parametrize("beside", ["config.json", "*"])
def test_an_adapter_beside_a_config_is_an_adapter(inputs, tmp_path, beside):
    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = get_peft_model(load_reference(inputs["base_model"]), config)
    model.save_pretrained(tmp_path)
    for file in inputs["base_model"].glob(beside):
        shutil.copy(file, tmp_path)
    expected = as_printed(answer_ids(model, tiny_tokenizer()), tiny_tokenizer())
    assert chat(tmp_path).ok().stdout == expected != transformers_answer(inputs["base_model"])


def test_every_id_in_a_list_of_stop_tokens_stops_the_answer(tmp_path):
    folder, tokenizer = save_tiny_model(tmp_path / "model", tie_word_embeddings=False), tiny_tokenizer()
    ids = answer_ids(load_reference(folder), tokenizer)
    stop = next(token for token in ids[2:] if token not in ids[:2])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokenizer.eos_token_id, stop]}))
    assert chat(folder).ok().stdout == as_printed(ids[: ids.index(stop)], tokenizer)


def test_a_model_with_learned_positions_is_never_run_past_them(tmp_path):
    flags = ["chat", "--checkpoint", save_tiny_model(tmp_path, "gpt2", max_position_embeddings=48), "--prompt"]
    assert "has 48 positions" in ladle(*flags, "the cat").ok().stderr
    assert "only 48 positions" in ladle(*flags, "the cat " * 30).refusal()


def test_control_characters_in_an_answer_are_escaped(inputs, tmp_path):
    record = {"messages": [*QUESTION, {"role": "assistant", "content": "a\x1b[2Jb"}]}
    (tmp_path / "data.jsonl").write_text(json.dumps(record))
    flags = {"data_path": tmp_path / "data.jsonl", "train_steps": 25, "learning_rate": 0.02, "global_batch_size": 1}
    call("train", **COMMON | inputs | flags, output_dir=tmp_path / "run")
    assert chat(tmp_path / "run").ok().stdout == "a\\x1b[2Jb\n"


def test_an_esft_run_is_merged_as_merge_py_does_and_answers_as_the_merged_model(inputs, tmp_path):
    flags = ["--base_model_path", save_tiny_moe(tmp_path / "base"), "--train_dataset", inputs["data_path"]]
    flags += ["--selection", "all", "--train_steps", 2, "--learning_rate", 0.05, "--dtype", "float32", "--seq_len", 128]
    run_script("recipes/esft_deepseek_moe/train.py", *flags, "--val_set_size", 2, "--output_dir", tmp_path / "run").ok()
    merge = ["--adapter_dir", tmp_path / "run", "--output_dir", tmp_path / "theirs"]
    run_script("recipes/esft_deepseek_moe/merge.py", *merge).ok()
    ladle("export", "--checkpoint", tmp_path / "run/checkpoints/step-2", "--output_dir", tmp_path / "ours").ok()
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    expected = transformers_answer(tmp_path / "ours")
    assert chat(tmp_path / "run").ok().stdout == chat(tmp_path / "ours").ok().stdout == expected
    assert expected != transformers_answer(tmp_path / "base")


def test_a_pretrain_gpt_run_gets_the_commands_that_work_on_it(inputs, tmp_path):
    run, output = tmp_path / "my run", tmp_path / "my model"
    flags = ["--d_model", 16, "--num_layers", 1, "--num_heads", 2, "--seq_len", 16, "--train_steps", 1]
    flags += ["--sample_tokens", 0, "--train_path", inputs["data_path"].with_name("text.txt"), "--output_dir", run]
    inputs["data_path"].with_name("text.txt").write_text("the cat is going to sea. " * 40)
    run_script("recipes/pretrain_gpt/train.py", *flags).ok()
    export, sample = chat(run).refusal().splitlines()[1:]
    for line in (export, sample):
        _, _, recipe, script, *words = shlex.split(line.partition(": ")[2].replace("NEW_FOLDER", f"'{output}'"))
        run_script(f"recipes/{recipe}/{script}.py", *words).ok()
    load_reference(output)


def test_a_finished_picotron_run_is_exported_from_its_float32_checkpoint_and_gains_no_template(tmp_path):
    (tmp_path / "text.txt").write_text("the cat is going to sea. " * 80)
    flags = ["--hidden_size", 48, "--intermediate_size", 64, "--num_hidden_layers", 1, "--seq_len", 16]
    flags += ["--train_steps", 1, "--train_path", tmp_path / "text.txt", "--export_dtype", "bfloat16"]
    run_script("recipes/picotron_tp/train.py", *flags, "--dtype", "float32", "--output_dir", tmp_path / "run").ok()
    flags = ["--checkpoint", tmp_path / "run", "--export_dtype", "float32", "--output_dir"]
    run_script("recipes/picotron_tp/export.py", *flags, tmp_path / "theirs").ok()
    ladle("export", *flags, tmp_path / "ours").ok()
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "ours").chat_template is None
    chat(tmp_path / "run").ok()


def test_push_to_hub_uploads_the_export_and_a_bad_name_is_refused_before_anything_is_written(inputs, tmp_path):
    call("train", **COMMON | inputs, train_steps=1, output_dir=tmp_path / "run")
    flags = {"checkpoint": tmp_path / "run", "output_dir": tmp_path / "model"}
    with MockHub() as hub:
        with pytest.raises(UserError, match="not/a/name"):
            call("export", **flags, push_to_hub="not/a/name")
        assert not (tmp_path / "model").exists()
        call("export", **flags, push_to_hub="someone/name")
    written = {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}
    assert hub.files["someone/name"] == written and "README.md" in written
    assert not {"run.yaml", "metrics.jsonl", "finished"} & written.keys()


def test_a_chat_warns_that_a_run_on_plain_text_never_saw_the_template(tmp_path):
    (tmp_path / "pairs.jsonl").write_text(json.dumps({"prompt": "a", "chosen": " b", "rejected": " c"}))
    flags = {"base_model": save_tiny_model(tmp_path / "base"), "data_path": tmp_path / "pairs.jsonl", "val_set_size": 0}
    flags |= {"plain_text": True, "train_steps": 1, "global_batch_size": 1, "output_dir": tmp_path / "run"}
    run_script("recipes/dpo/train.py", *command_line(flags)).ok()
    assert "trained with --plain_text" in chat(tmp_path / "run").ok().stderr

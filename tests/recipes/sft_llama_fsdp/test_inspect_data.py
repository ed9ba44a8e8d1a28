import json
import re

from tests.launch import run_script
from tests.tiny_models import tiny_config
from tests.tiny_tokenizer import tiny_tokenizer


def test_shows_the_trained_tokens_and_the_lengths_without_weights(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    records = [{"prompt": "[red]Hi\x1b[2J", "completion": "Hello :smile:"}] + [{"text": "z" * 99}] * 2
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    result = run_script(
        "recipes/sft_llama_fsdp/inspect_data.py",
        *("--base_model", str(tmp_path), "--data_path", str(tmp_path / "data.jsonl")),
        *("--val_set_size", "0", "--shuffle", "false", "--examples", "1"),
    ).ok()
    assert "user\n[red]Hi\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦Hello :smile:<|im_end|>⟧" in result.stdout
    assert "zzz" not in result.stdout
    assert [line.split()[3] for line in result.stdout.splitlines() if "█" in line] == ["1", "2"]
    assert (result.json()["examples"], result.json()["max_tokens"]) == (3, 100)


def test_shows_the_dropped_lengths_the_seq_len_that_would_keep_them_and_the_table(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    records = [{"input_ids": [5] * count, "id\x1b[2J": 1} for count in [10] * 17 + [60, 80, 200]]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    result = run_script(
        "recipes/sft_llama_fsdp/inspect_data.py",
        *("--base_model", str(tmp_path), "--data_path", str(tmp_path / "data.jsonl")),
        *("--val_set_size", "0", "--seq_len", "50", "--examples", "0"),
    ).ok()
    dropped = result.stdout.partition("dropped as too long")[2]
    assert [line.split()[0] for line in dropped.splitlines() if "█" in line] == ["60", "72", "192"]
    assert "--seq_len 80 would keep 95% of them, and --seq_len 200 all" in result.stdout
    assert re.search(r"3 +18  dropped: longer than --seq_len 50", result.stdout)
    assert "have unused keys" in result.stdout and "\x1b" not in result.stdout + result.stderr


def test_a_flag_that_only_training_uses_is_refused():
    refusal = run_script("recipes/sft_llama_fsdp/inspect_data.py", "--learning_rate", "1e-4").refusal()
    assert "--learning_rate would have no effect" in refusal

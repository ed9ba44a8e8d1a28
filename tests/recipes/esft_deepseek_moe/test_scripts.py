import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.launch import load_recipe
from tests.tiny_models import load_reference
from tests.tiny_moe import save_tiny_moe
from tests.tiny_tokenizer import CHATML, tiny_tokenizer


@pytest.fixture(scope="module")
def merged(shop, finished, tmp_path_factory):
    folder = tmp_path_factory.mktemp("merged")
    shop.script("merge", "--base_model_path", shop.base, "--adapter_dir", finished[0], "--output_dir", folder).ok()
    return folder


def prompt_ids(tokenizer, question):
    turns = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]


def test_after_training_with_weight_decay_and_a_merge_all_that_was_not_selected_is_the_bases(shop, finished, merged):
    base, result = (load_file(folder / "model.safetensors") for folder in (shop.base, merged))
    adapter = load_file(finished[0] / "adapter.safetensors")
    torch.testing.assert_close(result, base | adapter, rtol=0, atol=0)
    assert not any(torch.equal(tensor, base[key]) for key, tensor in adapter.items())
    assert json.loads((merged / "config.json").read_text()) == json.loads((shop.base / "config.json").read_text())


def test_a_merged_model_has_the_template_and_the_stop_token_that_training_taught(shop, tmp_path):
    tokenizer = tiny_tokenizer(chat_template=None, eos_token="<|endoftext|>")
    base, run, merged = (
        save_tiny_moe(tmp_path / "base", tokenizer=tokenizer, eos_token_id=0),
        tmp_path / "run",
        tmp_path / "merged",
    )
    (tmp_path / "chat.jinja").write_text(CHATML)
    flags = ["--base_model_path", base, "--chat_template", tmp_path / "chat.jinja", "--selection", "all"]
    shop.train(run, *flags, "--train_steps", 1).ok()
    shop.script("merge", "--adapter_dir", run, "--output_dir", merged).ok()
    assert AutoTokenizer.from_pretrained(merged).chat_template == CHATML
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in load_reference(merged).generation_config.eos_token_id


def test_merge_never_writes_into_a_used_folder(shop, finished):
    assert "not empty" in shop.script("merge", "--adapter_dir", finished[0], "--output_dir", shop.base).refusal()


def test_the_loss_of_a_checkpoint_equals_the_merged_models_in_plain_transformers(shop, finished, merged):
    model, tokenizer = load_reference(merged), AutoTokenizer.from_pretrained(merged)
    total = tokens = 0
    for question, answer in shop.conversations:
        prompt = prompt_ids(tokenizer, question["content"])
        wanted = tokenizer.encode(answer["content"] + "<|im_end|>", add_special_tokens=False)
        logits = model(torch.tensor([prompt + wanted])).logits[0, len(prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(wanted), reduction="sum").item()
        tokens += len(wanted)
    flags = ["--adapter_dir", finished[0] / "checkpoints" / "step-4", "--data_path", shop.data, "--dtype", "float32"]
    expected = {"loss": pytest.approx(total / tokens, rel=1e-5), "examples": 17, "tokens": tokens}
    assert shop.script("evaluate", *flags).json() == expected


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_evaluation_rows_are_answered_as_transformers_would_and_matched_exactly(
    ranks, shop, finished, merged, tmp_path
):
    model, tokenizer = load_reference(merged), AutoTokenizer.from_pretrained(merged)
    rows, predictions = [], []
    for index, question in enumerate(["Echo 1", "Echo 22", "Echo 333"]):
        prompt = torch.tensor([prompt_ids(tokenizer, question)])
        padding = list(range(len(tokenizer), model.config.vocab_size)) or None
        output = model.generate(prompt, max_new_tokens=5, do_sample=False, suppress_tokens=padding)
        predictions.append(tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True).strip())
        answers = ["something else", *[predictions[-1]] * (index != 1)]
        rows.append(
            {"idx": index, "prompt": f"User: {question}\n\nAssistant:", "raw_answers": answers, "answers": answers}
        )
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    flags = ["--adapter_dir", finished[0], "--data_path", tmp_path / "rows.jsonl", "--max_new_tokens", 5]
    flags += ["--output_path", tmp_path / "out.jsonl", "--dtype", "float32", "--ep_size", ranks]
    assert shop.script("evaluate", *flags, nproc=ranks).json()["exact_match"] == 2 / 3
    assert [json.loads(line)["prediction"] for line in (tmp_path / "out.jsonl").open()] == predictions


def test_an_answer_in_json_matches_whatever_its_spacing_and_order():
    comparable = load_recipe("esft_deepseek_moe", "evaluate")._comparable
    assert comparable('{"a": 1, "b": [2]}') == comparable('{"b":[2],"a":1}') != comparable('{"a": 1}')
    assert comparable("1.0") != comparable("1")


def test_selecting_from_a_model_and_then_from_its_stored_scores_gives_one_config(shop, tmp_path):
    flags = ["--score_function", "gate", "--top_p", 0.15]
    model = ["--base_model_path", shop.base, "--train_dataset", shop.data, "--dtype", "float32"]
    config = shop.script("select_experts", *model, *flags, "--output_path", tmp_path / "echo.json").json()
    assert config == json.loads((tmp_path / "echo.json").read_text()) and config["experts"].keys() == {"1", "2"}
    assert (tmp_path / "echo.png").read_bytes().startswith(b"\x89PNG")

    stored = ["--scores", tmp_path / "echo_scores.json"]
    assert shop.script("select_experts", *stored, *flags).json() == config
    drawn = shop.script("select_experts", *stored, *flags, "--selection", "random").json()["experts"]
    assert drawn != config["experts"] and list(map(len, drawn.values())) == list(map(len, config["experts"].values()))
    every = shop.script("select_experts", *stored, "--selection", "all").json()["experts"]
    assert every == {"1": list(range(8)), "2": list(range(8))}
    assert "no effect" in shop.script("select_experts", *stored, "--base_model_path", shop.base).refusal()

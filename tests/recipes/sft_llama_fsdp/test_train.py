import csv
import gzip
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from libs.errors import UserError
from tests.launch import read_metrics, run_script
from tests.recipes.sft_llama_fsdp.cases import (
    COMMON,
    call,
    command_line,
    conversations,
    encode,
    history_of,
    mean_loss,
    write_records,
)
from tests.tiny_models import load_reference, save_tiny_model
from tests.tiny_tokenizer import VOCAB_SIZE, tiny_tokenizer

TRAIN = "recipes/sft_llama_fsdp/train.py"


@pytest.fixture
def train(inputs, tmp_path):
    def run(name="run", **flags):
        call("train", **COMMON | inputs | {"output_dir": tmp_path / name} | flags)
        return tmp_path / name

    return run


def assert_same_weights(first, second, file="model.safetensors"):
    first, second = load_file(first / file), load_file(second / file)
    assert first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def test_the_default_preset_learns_the_builtin_task_and_shows_an_answer_before_and_after(inputs, tmp_path):
    flags = ["--base_model", inputs["base_model"], "--output_dir", tmp_path, "--learning_rate", 0.01]
    log = run_script(TRAIN, *flags).ok().stderr
    assert log.startswith("kernels:") and "Sharing prefixes saves" in log
    assert log.index("Before training") < log.index("step 0  eval_loss") < log.index("After training")
    assert (tmp_path / "sample.txt").read_text().startswith("After training")
    before, after = read_metrics(tmp_path, "eval_loss")
    assert len(read_metrics(tmp_path)) == 20 and after < before - 0.5
    assert (tmp_path / "finished").exists()


def test_stopping_and_evaluating_leave_a_run_with_dropout_bit_for_bit_the_same(train, inputs):
    flags = {"lora_rank": 2, "lora_dropout": 0.3, "shuffle": True, "num_epochs": 2}
    whole = train("whole", **flags)
    flags |= {"dev_path": inputs["data_path"], "eval_interval": 1, "preview_tokens": 2}
    assert len(read_metrics(train("parts", stop_after_steps=2, **flags))) == 2
    parts = train("parts", **flags)
    assert history_of(parts) == history_of(whole)
    assert_same_weights(parts, whole, "adapter_model.safetensors")
    # transformers loads an adapter's folder with its base, and with dropout off.
    expected = mean_loss(AutoModelForCausalLM.from_pretrained(parts), conversations()).item()
    assert read_metrics(parts, "eval_loss")[-1] == pytest.approx(expected, rel=1e-5)


def test_a_lora_run_refuses_a_base_model_whose_weights_have_changed(train, tmp_path):
    flags = {"base_model": save_tiny_model(tmp_path / "base"), "lora_rank": 2}
    run = train(stop_after_steps=1, **flags)
    save_tiny_model(tmp_path / "base", seed=1)
    for use in (
        lambda: train(**flags),
        lambda: train("branch", init_from=run, **flags),
        lambda: call("export", checkpoint=run, output_dir=tmp_path / "merged", merge=True),
    ):
        with pytest.raises(UserError, match="does not have the weights that this run was trained on"):
            use()


def test_each_epoch_visits_every_example_once_in_a_new_order(train):
    tokens = read_metrics(train(shuffle=True, global_batch_size=1, num_epochs=2), "tokens")
    expected = sorted(sum(encode(record)[1]) for record in conversations())
    assert sorted(tokens[:13]) == sorted(tokens[13:]) == expected and tokens[:13] != tokens[13:]


def test_every_file_form_and_schema_trains_alike(train, inputs, tmp_path):
    pairs = [("the cat\u2028is", "going to sea"), ("of the sea", "the cat")]
    sharegpt = [{"Conversations": [{"from": "Human", "value": q}, {"from": "GPT", "value": a}]} for q, a in pairs]
    (tmp_path / "sharegpt.json").write_text(json.dumps(sharegpt, ensure_ascii=False), encoding="utf-16")
    alpaca = "\r\n\r\n".join(json.dumps({"instruction": q, "input": "", "output": a}) for q, a in pairs)
    (tmp_path / "alpaca.jsonl.gz").write_bytes(gzip.compress(alpaca.encode("utf-8-sig")))
    with (tmp_path / "own.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("ask", "reply"), *pairs])

    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs]
    expected = mean_loss(load_reference(inputs["base_model"]), [{"messages": messages} for messages in turns]).item()
    for name, columns in (("sharegpt.json", None), ("alpaca*.gz", None), ("own.csv", "prompt=ask,completion=reply")):
        run = train(name[:3], data_path=tmp_path / name, columns=columns)
        assert read_metrics(run) == pytest.approx([expected], rel=1e-5)


def test_tool_calls_need_a_template_that_renders_them_and_it_is_exported(train, tmp_path):
    function = {"name": "tide", "arguments": '{"port": "Cork"}'}
    messages = [
        {"role": "user", "content": "When is high tide?"},
        {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": function}]},
        {"role": "tool", "content": "a long result that is not trained " * 5},
        {"role": "assistant", "content": "At noon."},
    ]
    flags = {"data_path": write_records(tmp_path / "tools.jsonl", [{"messages": messages}]), "seq_len": 512}
    with pytest.raises(UserError, match="tool"):
        train(**flags)
    run = train(chat_template="chatml", **flags)
    tokenizer = AutoTokenizer.from_pretrained(run)
    messages[1] |= {"content": "", "tool_calls": [{"function": function | {"arguments": {"port": "Cork"}}}]}
    assert tokenizer.apply_chat_template(messages, tokenize=False).count('{"port": "Cork"}') == 1
    assert read_metrics(run, "tokens") == [sum(encode({"messages": messages}, tokenizer)[1])]


def test_a_bad_record_is_one_message_with_its_line_or_is_skipped_and_counted(inputs, tmp_path):
    records = [*conversations(5), {"messages": [{"role": "narrator", "content": "so"}]}]
    flags = inputs | {"data_path": write_records(tmp_path / "bad.jsonl", records), "output_dir": tmp_path / "run"}
    flags = command_line(COMMON | flags)
    message = run_script(TRAIN, *flags, nproc=2).refusal()
    assert message.count("bad.jsonl:6") == 1 and "narrator" in message
    log = run_script(TRAIN, *flags, "--skip_bad_records", "--seq_len", 55, "--overlong", "cut").ok().stderr
    assert "bad.jsonl:6" in log and "longer than --seq_len 55" in log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"seq_len": 8}, "nothing to train on.*longer than --seq_len 8"),
        ({"lora_dropout": 0.1}, "add --lora_rank"),
        ({"lora_rank": 2, "export_dtype": "float16"}, "an adapter is always float32"),
        ({"eval_interval": 5}, "add --dev_path or --val_set_size"),
        ({"fsdp": "full_shard", "deepspeed_config": "zero2"}, "exclude each other"),
        ({"fsdp": "full_shard no_shard"}, "give one of full_shard"),
        ({"fsdp_wrap": "GPT2Block"}, "no GPT2Block.*LlamaDecoderLayer"),
        ({"deepspeed_config": "zero2", "optimizer": "muon"}, "AdamW|adamw"),
        ({"max_per_relation": 3}, "is no relation file"),
        ({"config": "semeval", "data_path": None}, "--data_path is needed"),
    ],
)
def test_an_impossible_run_is_refused_before_any_step(train, tmp_path, flags, cause):
    with pytest.raises(UserError, match=cause):
        train(**flags)
    assert not (tmp_path / "run" / "run.yaml").exists()


def test_a_deepspeed_file_that_contradicts_a_flag_is_refused_by_name(train, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, "gradient_clipping": 5}))
    with pytest.raises(UserError, match="gradient_clipping is 5, but --grad_clip is 1"):
        train(deepspeed_config=tmp_path / "ds.json")


def test_a_loss_that_is_not_finite_stops_the_run_and_is_never_saved(train, tmp_path):
    base = save_tiny_model(tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    tensors["model.norm.weight"][0] = torch.nan
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(UserError, match="step 1"):
        train(base_model=base, save_interval=1)
    assert not list((tmp_path / "run").glob("checkpoints/step-*"))


@pytest.mark.slow
def test_small_updates_in_bf16_move_the_weights_as_they_do_in_fp32(train, inputs):
    def movement(dtype):
        run = train(dtype, dtype=dtype, learning_rate=1e-5, train_steps=100, global_batch_size=2)
        before, after = (load_file(folder / "model.safetensors") for folder in (inputs["base_model"], run))
        return torch.cat([(after[name] - before[name]).flatten() for name in before])

    exact = movement("float32")
    assert (movement("bfloat16") - exact).norm() < 0.05 * exact.norm()


def test_a_base_model_learns_a_new_template_only_if_its_new_rows_train(train, tmp_path):
    untemplated = tiny_tokenizer(chat_template=None, eos_token="<|endoftext|>")
    base = save_tiny_model(tmp_path / "base", dtype=torch.bfloat16, tokenizer=untemplated, eos_token_id=0)
    (tmp_path / "own.jinja").write_text(tiny_tokenizer().chat_template.replace("im_end", "over"))
    flags = {"base_model": base, "chat_template": tmp_path / "own.jinja", "smart_embedding": True}
    with pytest.raises(UserError, match=r"<\|over\|>.*--lora_targets all-linear,embed_tokens,lm_head"):
        train(lora_rank=2, **flags)

    full = train(**flags)
    adapter = train("lora", lora_rank=2, lora_targets="all-linear,embed_tokens,lm_head", **flags)
    call("export", checkpoint=adapter, output_dir=tmp_path / "merged", merge=True)
    for folder in (full, tmp_path / "merged"):
        model, tokenizer = load_reference(folder), AutoTokenizer.from_pretrained(folder)
        assert model.config.vocab_size == len(tokenizer) == VOCAB_SIZE + 2
        assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == ["<|over|>", "<|endoftext|>"]
        assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}


def test_exporting_a_finished_run_in_fp32_keeps_what_its_bf16_model_rounded_away(train, tmp_path):
    run = train(base_model=save_tiny_model(tmp_path / "base", dtype=torch.bfloat16))
    call("export", checkpoint=run, output_dir=tmp_path / "fp32", export_dtype="float32")
    rounded, exact = (load_file(folder / "model.safetensors") for folder in (run, tmp_path / "fp32"))
    for name, tensor in rounded.items():
        assert 0 < ((exact[name] - tensor) / exact[name]).abs().max() < 2**-7  # One of the two nearest bf16 numbers.


def test_a_dry_run_prints_the_plan_and_writes_nothing(train, capsys):
    assert not train(dry_run=True, preview_tokens=4).exists()
    assert "memory per rank" in capsys.readouterr().out

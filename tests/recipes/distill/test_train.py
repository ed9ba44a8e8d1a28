import json

import pytest

import ladle
from libs.errors import UserError
from tests.launch import read_metrics
from tests.recipes.distill.cases import STOP_IDS, recorded_run, step_loss
from tests.recipes.grpo.test_episodes import CODE as AGENT_CODE
from tests.recipes.sft_llama_fsdp.cases import call, conversations, encode, write_records
from tests.tiny_models import load_reference, save_tiny_model, tiny_model
from tests.tiny_tokenizer import tiny_tokenizer


@pytest.mark.parametrize(
    ("changes", "weights"),
    [({"on_policy": 0.7}, "model.safetensors"), ({"lora_rank": 4, "dtype": "bfloat16"}, "adapter_model.safetensors")],
)
def test_stop_and_resume_is_bit_for_bit_with_the_samples(flags, tmp_path, changes, weights):
    flags = flags | changes | {"num_epochs": 2, "val_set_size": 3, "eval_interval": 2}
    call("train", **flags, output_dir=tmp_path / "whole")
    call("train", **flags, output_dir=tmp_path / "parts", stop_after_steps=3)
    call("train", **flags, output_dir=tmp_path / "parts")
    for name in ("completions.jsonl", weights):
        assert (tmp_path / "parts" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    for key in ("loss", "eval_loss", "completion_tokens", "truncated"):
        assert read_metrics(tmp_path / "parts", key) == read_metrics(tmp_path / "whole", key) != [], key
    assert "validation_changed_at" not in (tmp_path / "parts" / "run.yaml").read_text()


def test_a_run_does_not_continue_with_a_teacher_whose_weights_have_changed(flags, tmp_path):
    teacher = save_tiny_model(tmp_path / "teacher", seed=1)
    flags = flags | {"teacher_model": teacher, "output_dir": tmp_path / "run", "stop_after_steps": 1}
    call("train", **flags)
    tiny_model(seed=2).save_pretrained(teacher)
    with pytest.raises(UserError, match="teacher has changed"):
        call("train", **flags)


def test_the_evaluation_is_the_divergence_on_each_held_out_file(flags, tmp_path):
    records = {name: conversations(5, seed) for seed, name in enumerate("ab", 1)}
    files = ",".join(str(write_records(tmp_path / f"{name}.jsonl", each)) for name, each in records.items())
    flags = flags | {"dev_path": files, "num_epochs": None, "train_steps": 1}
    call("train", **flags | {"max_new_tokens": None}, on_policy=0, output_dir=tmp_path / "data")
    models = load_reference(tmp_path / "data"), load_reference(flags["teacher_model"])
    for name, each in records.items():
        sequences = [(ids, [at for at, flag in enumerate(mask) if flag]) for ids, mask in map(encode, each)]
        expected = step_loss(*models, sequences).item()
        assert read_metrics(tmp_path / "data", f"eval_loss/{name}")[1] == pytest.approx(expected, rel=1e-5)
    call("train", **flags, output_dir=tmp_path / "own")
    whole, *parts = (read_metrics(tmp_path / "own", key)[0] for key in ("eval_loss", "eval_loss/a", "eval_loss/b"))
    assert min(parts) < whole < max(parts) and whole != read_metrics(tmp_path / "data", "eval_loss")[0]


@pytest.mark.slow
def test_from_python_the_built_in_task_lowers_the_held_out_divergence_and_the_run_generates(flags, tmp_path):
    own = {"data_path": None, "num_epochs": None, "max_new_tokens": None, "val_set_size": 16, "seq_len": 512}
    given = {name: value for name, value in (flags | own).items() if value is not None and name != "recipe"}
    run = ladle.train("distill", **given, train_steps=8, output_dir=tmp_path)
    before, after = (row["eval_loss"] for row in run.metrics if "eval_loss" in row)
    assert run.finished and after < before and len(ladle.load(run.folder).generate(["Hi"], 2)) == 1


@pytest.mark.parametrize("dry_run", [False, True])
def test_another_tokenizer_is_refused_before_its_weights_are_needed_with_the_way_through_text(flags, tmp_path, dry_run):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["mine"])
    student = save_tiny_model(tmp_path / "student", tokenizer=tokenizer, vocab_size=324)
    (other := tiny_tokenizer()).add_tokens(["theirs"])
    teacher = save_tiny_model(tmp_path / "teacher", tokenizer=other, vocab_size=324)
    (teacher / "model.safetensors").unlink()
    changes = {"base_model": student, "teacher_model": teacher, "dry_run": dry_run}
    with pytest.raises(UserError, match=r"token 320 is 'mine'.*ladle generate --checkpoint .*sft_llama_fsdp"):
        call("train", **flags | changes, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_new_tokens": 128}, "must have room"),
        ({"overlong": "cut"}, "cannot be cut"),
        ({"plain_text": True, "on_policy": 0.5}, "is for --on_policy 1"),
        ({"on_policy": 1.5}, "on_policy"),
        ({"loss": "jsd", "beta": 1}, "beta"),
        ({"teacher_model": "./nowhere"}, "nowhere"),
    ],
)
def test_a_run_that_could_not_work_is_refused_and_leaves_nothing(flags, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        call("train", **flags | changes, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_plan_counts_the_teacher_whole_sharded_or_in_nf4_from_its_config_alone(flags, tmp_path, capsys):
    config = json.loads((flags["teacher_model"] / "config.json").read_text())
    sizes = {"hidden_size": 4096, "intermediate_size": 4096, "num_hidden_layers": 64, "num_key_value_heads": 4}
    (teacher := tmp_path / "teacher").mkdir()
    (teacher / "config.json").write_text(json.dumps(config | sizes))
    weights = 64 * 7 * 4096**2

    def plan(**changes):
        machine = {"dtype": "bfloat16", "plan_gpu": "8GB", "plan_ranks": 8, "device": None}
        call("train", **flags | {"teacher_model": teacher} | machine | changes, dry_run=True)
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    whole, sharded, packed = plan(), plan(shard_teacher=True), plan(teacher_quantize="nf4")
    assert whole["memory_bytes"] == [pytest.approx(2 * weights, rel=0.01)]
    assert sharded["memory_bytes"] == [pytest.approx(2 * weights * (1 / 8 + 2 / 64), rel=0.02)]
    assert packed["memory_bytes"] == [pytest.approx(weights * (0.5 + 4 / 64), rel=0.02)]
    assert sharded["bytes_sent"]["dp"] == pytest.approx(2 * weights * 7 / 8, rel=0.01)
    assert not whole["fits"] and whole["suggestions"][0] == "--shard_teacher" and sharded["fits"]


def test_every_turn_of_an_episode_is_distilled_once(flags, tmp_path):
    (tmp_path / "code.py").write_text(AGENT_CODE)
    data = write_records(tmp_path / "tasks.jsonl", [{"task": at, "log": str(tmp_path / "log")} for at in range(2)])
    changes = {"data_path": data, "agent": f"{tmp_path}/code.py:agent", "seq_len": 160, "global_batch_size": 2}
    call("train", **flags | changes, output_dir=tmp_path / "run")
    calls = [each for line in (tmp_path / "log").read_text().splitlines() for each in json.loads(line)["calls"]]
    assert read_metrics(tmp_path / "run", "tokens") == [sum(len(ids) for _, ids in calls)]
    assert read_metrics(tmp_path / "run", "turns") == [4] and read_metrics(tmp_path / "run", "grad_norm")[0] > 0


def test_an_answer_that_seq_len_cuts_counts_as_truncated(flags, tmp_path):
    record = {"messages": [{"role": "user", "content": "the sea"}, {"role": "assistant", "content": "a"}]}
    data, seq_len = write_records(tmp_path / "chats.jsonl", [record] * 6), len(encode(record)[0])
    changes = {"data_path": data, "seq_len": seq_len, "max_new_tokens": seq_len - 1, "on_policy": 0.9999}
    (step,) = recorded_run(**flags | changes, output_dir=tmp_path / "run")
    cut = [ids[-1] not in STOP_IDS for ids, _ in step]
    assert any(cut) and read_metrics(tmp_path / "run", "truncated") == [pytest.approx(sum(cut) / 6)]
    tokens = sum(len(trained) for _, trained in step)
    assert read_metrics(tmp_path / "run", "completion_tokens") == [pytest.approx(tokens / 6)]


def test_a_held_out_prompt_that_no_episode_can_start_with_is_refused(flags, tmp_path):
    (tmp_path / "code.py").write_text('def now() -> str:\n    """The time."""\n    return "noon"\n')
    started = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At"}]
    files = {"data_path": [{"prompt": "When?"}], "dev_path": [{"prompt": started}]}
    changes = {name: write_records(tmp_path / f"{name}.jsonl", records) for name, records in files.items()}
    changes |= {"tools": f"{tmp_path}/code.py:now", "chat_template": "chatml", "seq_len": 1024}
    with pytest.raises(UserError, match=r"dev_path\.jsonl:1: an episode's prompt cannot end"):
        call("train", **flags | changes, output_dir=tmp_path / "run")

"""--sampler_url, against a mock of vLLM and against `ladle serve`."""

import copy
import itertools
import threading
import time

import pytest
import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from pytest import approx

from libs.errors import UserError
from libs.training import TorchEngine
from tests.launch import read_metrics, run_script
from tests.mock_vllm import ABORTED, ENGINE_DEAD, MockVllm, refusal
from tests.recipes.dpo.test_losses import train_on_ranks
from tests.recipes.grpo.cases import GROUP, TEMPERATURE, logged_groups, step_loss
from tests.recipes.grpo.test_losses import assert_same_history
from tests.recipes.sft_llama_fsdp.cases import BATCH, call, command_line, history_of, train_reference, write_records
from tests.servers import ladle_serve
from tests.tiny_models import load_reference, tiny_model
from tests.tiny_tokenizer import tiny_tokenizer

SCALE, CAP, KEY = 1.03, 1.02, "sk-not-for-the-logs"
CODE = """
async def agent(client, prompt):
    messages = [{"role": "user", "content": prompt}]
    for _ in range(2):
        text = (await client.chat.completions.create(model="m", messages=messages)).choices[0].message.content or ""
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Go on."}]
    return sum(text.encode()) % 7 / 10
"""


@pytest.fixture
def remote(flags, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setattr("libs.finetuning.sampler._PROBE_SAMPLES", 1)
    return flags | {"lora_rank": 2}


@pytest.fixture
def vllm(flags):
    with MockVllm(flags["base_model"], mode="processed_logprobs") as server:
        yield server


def is_sample(body):
    return body["temperature"] == TEMPERATURE


def by_formula(base, start, groups, updates_per_batch=1, **options):
    """The server draws step n with the weights from before step n - 1. Also gives each token's uncut ratio."""
    model = get_peft_model(load_reference(base), LoraConfig(r=2, lora_alpha=4, target_modules="all-linear"))
    set_peft_model_state_dict(model, start)
    steps = [groups[at : at + BATCH] for at in range(0, len(groups), BATCH)]
    updates, starts, ratios = itertools.product(steps, range(updates_per_batch)), [copy.deepcopy(model)], []

    @torch.no_grad()
    def weight(prompt, ids, before):
        logits = starts[-2](torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] * SCALE / TEMPERATURE
        ratios.append((before - logits.log_softmax(-1)[range(len(ids)), ids]).exp())
        return ratios[-1].clamp(max=CAP)

    def loss_of(model, _):
        step, update = next(updates)
        starts.extend([] if update else [copy.deepcopy(model)])
        return step_loss(model, starts[-1], starts[0], step, weight=weight, **options)

    history = train_reference(model, [None], epochs=len(steps) * updates_per_batch, loss_of=loss_of)
    return {key: torch.tensor(each).view(len(steps), -1).mean(1).tolist() for key, each in history.items()}, ratios


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({}, 1),
        pytest.param({"loss": "grpo", "beta": 0.2, "updates_per_batch": 2}, 2, marks=pytest.mark.slow),
        pytest.param({"loss": "gspo", "updates_per_batch": 2}, 1, marks=pytest.mark.slow),
        pytest.param({"loss": "cispo", "beta": 0.2}, 3, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_gradient_has_the_truncated_ratio_to_a_server_that_is_one_step_behind(
    remote, vllm, tmp_path, options, ranks
):
    vllm.logit_scale = SCALE
    remote |= options | {"sampler_url": vllm.url, "max_sampler_ratio": CAP, "output_dir": tmp_path}
    train_on_ranks([remote | {"fsdp": "full_shard"}], ranks) if ranks > 1 else call("train", **remote)
    expected, ratios = by_formula(remote["base_model"], vllm.received[1][1], logged_groups(tmp_path), **options)
    assert_same_history(tmp_path, expected)
    assert torch.cat(ratios).min() < 0.95 and torch.cat(ratios).max() > CAP + 0.03
    if "beta" in options:  # Then every token is run.
        first = torch.cat(ratios[: BATCH * GROUP]).log().abs().mean().item()
        assert read_metrics(tmp_path, "sampler_gap")[0] == approx(first, rel=1e-3)
    assert len({name for name, _ in vllm.received}) == len(vllm.received)
    assert not vllm.adapters and not (tmp_path / ".sampler").exists()


def test_the_server_samples_during_the_update_and_no_rank_opens_a_generator(remote, vllm, tmp_path, monkeypatch):
    drawn, update = [], TorchEngine._update

    def wait_for_samples(engine, factor):
        deadline, wanted = time.monotonic() + 30, 2 * BATCH * GROUP
        while (count := sum(is_sample(body) for body, _ in vllm.samples)) < wanted and time.monotonic() < deadline:
            time.sleep(0.01)
        drawn.append(count)
        return update(engine, factor)

    monkeypatch.setattr(TorchEngine, "_update", wait_for_samples)
    monkeypatch.setattr("libs.generation.Generator.load", None)
    changes = {"val_set_size": 1, "eval_interval": 1, "train_steps": 2, "sampler_url": f"{vllm.url}/v1/"}
    call("train", **remote | changes, output_dir=tmp_path)
    assert drawn == [2 * BATCH * GROUP] * 2
    # Each evaluation is of the newest adapter.
    assert [body["model"] for body, _ in vllm.samples if not body["temperature"]] == [x[0] for x in vllm.received[1:]]
    assert len(read_metrics(tmp_path, "eval_reward")) == 3 and not any(
        thread.name.startswith("ahead") for thread in threading.enumerate()
    )


def test_a_restart_a_timeout_and_passing_errors_change_nothing(remote, vllm, tmp_path):
    remote |= {"sampler_url": vllm.url, "train_steps": 2, "global_batch_size": 3}
    call("train", **remote, output_dir=tmp_path / "calm")
    faults = {2: "hang", 16: ENGINE_DEAD, 17: "drop", 18: ABORTED, 19: refusal(503, "ServiceUnavailableError", "Busy")}
    counter = itertools.count()

    def fault(body):
        if (number := next(counter) if is_sample(body) else None) == 17:
            vllm.adapters.clear()
        return faults.pop(number, None)

    vllm.fault = fault
    call("train", **remote, sampler_timeout=3, output_dir=tmp_path / "rough")
    assert not faults and logged_groups(tmp_path / "rough") == logged_groups(tmp_path / "calm")
    assert history_of(tmp_path / "rough") == history_of(tmp_path / "calm")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_server_that_stays_down_costs_no_step_and_the_key_is_written_nowhere(
    remote, vllm, tmp_path, ranks, monkeypatch, capfd
):
    def train(**changes):
        flags = remote | {"sampler_url": vllm.url, "train_steps": 4, "global_batch_size": 2, "output_dir": tmp_path}
        if ranks > 1:
            line = command_line(flags | changes | {"recipe": None})
            return run_script("recipes/grpo/train.py", *line, nproc=ranks, env={"VLLM_API_KEY": KEY}).stderr
        try:
            call("train", **flags | changes)
        except UserError as error:
            return f"{error} {capfd.readouterr()}"
        return ""

    monkeypatch.setenv("VLLM_API_KEY", KEY)
    counter, vllm.key = itertools.count(), KEY
    vllm.fault = lambda body: is_sample(body) and next(counter) >= 4 * GROUP and refusal(500, "", f"Bearer {KEY}")
    log = train(sampler_timeout=2)
    assert "Bearer ***" in log and "Gave up after --sampler_timeout 2" in log and KEY not in log
    assert len(read_metrics(tmp_path)) == 2 and (tmp_path / "checkpoints" / "step-2").is_dir()
    vllm.fault = lambda body: None
    train(stop_after_steps=3)
    assert len(read_metrics(tmp_path)) == 3 and not vllm.adapters
    train()
    # A run that continues has sent the weights of its checkpoint.
    first, stale, *continued = read_metrics(tmp_path, "sampler_gap")
    assert max(first, *continued) < 1e-4 < stale and (tmp_path / "adapter_model.safetensors").exists()
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("server", "changes", "message"),
    [
        ({}, {"lora_rank": 0}, "only a LoRA adapter"),
        ({}, {"sampler_url": "http://me:secret@127.0.0.1"}, "^--sampler_url must be like http://HOST:PORT, with no"),
        ({}, {"sampler_url": "http://127.0.0.1:99999"}, "must be like"),
        ({"key": KEY}, {}, "401.*Set VLLM_API_KEY"),
        ({"allows_adapters": False}, {}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"max_lora_rank": 1}, {}, "LoRA rank 2 is greater than max_lora_rank 1"),
        ({"sees_files": False}, {}, "No adapter found.*must see the run's folder"),
        ({"max_model_len": 64}, {}, "--max-model-len"),
        ({"gives_ids": False}, {}, "newer vLLM"),
        ({"mode": "raw_logprobs"}, {}, "from before --temperature"),
        ({}, {"top_p": 0.9}, "from after --top_p"),
    ],
)
def test_what_cannot_work_is_refused_before_the_data_is_read(remote, vllm, tmp_path, server, changes, message):
    vars(vllm).update(server)
    (tmp_path / "broken.jsonl").write_text("{")
    remote |= {"sampler_url": vllm.url, "data_path": tmp_path / "broken.jsonl", "output_dir": tmp_path / "run"}
    with pytest.raises(UserError, match=message):
        call("train", **remote | changes)
    assert not (tmp_path / "run").exists() and not vllm.adapters


def test_an_adapter_with_new_tokens_is_refused(remote, vllm, tmp_path):
    vllm.base.save_pretrained(tmp_path / "base")
    (tokenizer := copy.deepcopy(tiny_tokenizer())).add_tokens([f"<new{at}>" for at in range(300)])
    tokenizer.save_pretrained(tmp_path / "base")
    remote |= {"base_model": tmp_path / "base", "smart_embedding": True, "sampler_url": vllm.url}
    with pytest.raises(UserError, match="whole embedding tables"):
        call("train", **remote, output_dir=tmp_path / "run")


@pytest.mark.parametrize("fault", ["model", "logits"])
def test_a_server_that_computes_something_else_is_refused_before_the_first_step(remote, vllm, tmp_path, fault):
    vars(vllm).update({"base": tiny_model(seed=1).eval()} if fault == "model" else {"mode": "raw_logits"})
    with pytest.raises(UserError, match="does not compute this run's model"):
        call("train", **remote | {"temperature": 1}, sampler_url=vllm.url, output_dir=tmp_path)
    assert max(body["max_tokens"] for body, _ in vllm.samples) == 24 and len(vllm.samples) == 1


def test_a_server_that_comes_back_with_another_model_gets_a_warning(remote, vllm, tmp_path, caplog):
    other = tiny_model(seed=1).eval()
    vllm.fault = lambda body: setattr(vllm, "base", other) if is_sample(body) else None
    call("train", **remote | {"global_batch_size": 1}, train_steps=7, sampler_url=vllm.url, output_dir=tmp_path)
    assert caplog.text.count("still has this run's base model") == 1


def test_top_p_at_temperature_one_works_with_the_default_of_vllm(remote, vllm, tmp_path):
    vllm.mode = "raw_logprobs"
    call("train", **remote | {"temperature": 1}, top_p=0.5, train_steps=1, sampler_url=vllm.url, output_dir=tmp_path)
    assert vllm.samples[-1][0]["top_p"] == 0.5 and read_metrics(tmp_path, "sampler_gap")[0] < 1e-4


def test_episodes_are_trained_on_the_ids_that_the_server_read_and_wrote(remote, vllm, tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    data = write_records(tmp_path / "tasks.jsonl", [{"prompt": f"the cat {at}"} for at in range(4)])
    remote |= {"data_path": data, "reward": None, "agent": f"{tmp_path}/code.py:agent", "global_batch_size": 2}
    call("train", **remote, sampler_url=vllm.url, output_dir=(run := tmp_path / "run"))
    assert read_metrics(run, "turns") == [2, 2]
    assert sum(read_metrics(run, "tokens")) == sum(len(ids) for body, ids in vllm.samples if is_sample(body))
    fresh, stale = read_metrics(run, "sampler_gap")
    assert fresh < 1e-4 < stale


@pytest.mark.gpu
def test_a_trainer_on_a_gpu_in_bf16_is_close_to_the_server(remote, vllm, tmp_path):
    call("train", **remote | {"device": "cuda", "dtype": "bfloat16"}, sampler_url=vllm.url, output_dir=tmp_path)
    assert read_metrics(tmp_path, "sampler_gap")[0] < 0.1 and min(read_metrics(tmp_path, "grad_norm")[:2]) > 0


@pytest.mark.slow
def test_ladle_serve_gives_the_log_probabilities_of_the_trained_adapter(remote, tmp_path):
    remote |= {"output_dir": tmp_path / "run", "top_p": 0.9, "train_steps": 8, "val_set_size": 1}
    with ladle_serve(remote["base_model"], "--adapter_dir", tmp_path, "--device", "cpu", "--dtype", "float32") as url:
        call("train", **remote, sampler_url=url, stop_after_steps=6)
        call("train", **remote, sampler_url=url)
    gaps = read_metrics(tmp_path / "run", "sampler_gap")
    assert max(gaps[0], gaps[6]) < 1e-4 < min(gaps[1:6]) and len(gaps) == 8
    with pytest.raises(UserError, match="did not answer"):
        call("train", **remote | {"output_dir": tmp_path / "other"}, sampler_url=url)

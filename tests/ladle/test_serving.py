"""`ladle serve` as a real process, with OpenAI's client. The reference is transformers."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model

from ladle.serving.command import ServeFlags, run_serve
from libs.errors import UserError
from tests.generating import greedy
from tests.launch import run_script
from tests.servers import client_of, ladle_serve, post
from tests.tiny_models import load_reference, save_tiny_model
from tests.tiny_tokenizer import tiny_tokenizer

TOKENIZER, QUESTION = tiny_tokenizer(), [{"role": "user", "content": "What is the sea?"}]
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=False, max_position_embeddings=2**16)


@pytest.fixture(scope="module")
def url(model):
    with ladle_serve(model, "--dtype", "float32") as url:
        yield url


def request(method, url, **options):
    return httpx.request(method, url, trust_env=False, timeout=30, **options)


def assert_refused(response, status, words=""):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"} and words in response.text


def test_a_chat_has_the_greedy_tokens_and_log_probabilities_of_transformers(url, model):
    client, reference = client_of(url), load_reference(model)
    [listed] = client.models.list()
    assert listed.id == str(model) == client.models.retrieve(listed.id).id
    asked = {"model": listed.id, "messages": QUESTION, "max_tokens": 12, "temperature": 0, "extra_body": IDS}
    found = client.chat.completions.create(**asked, logprobs=True, top_logprobs=3)
    prompt = TOKENIZER.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    ids, [choice] = greedy(reference, prompt, 12, [2]), found.choices
    assert found.prompt_token_ids == prompt and choice.token_ids == ids and found.usage.total_tokens == len(prompt) + 12
    assert choice.message.content == TOKENIZER.decode(ids, skip_special_tokens=True)
    best = reference(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).topk(3).values
    tops = [[entry.logprob for entry in token.top_logprobs] for token in choice.logprobs.content]
    torch.testing.assert_close(torch.tensor(tops), best)

    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert streamed.choices[0].message.content == choice.message.content and streamed.usage.completion_tokens == 12
    assert streamed.usage.prompt_tokens_details.cached_tokens > len(prompt) - 17


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_each_prompt_of_a_batch(url, model, max_tokens):
    texts, reference = ["the cat is", "going to the sea"], load_reference(model)
    options = {"echo": True, "logprobs": 1, "temperature": 0, "max_tokens": max_tokens, "n": 2}
    found = client_of(url).completions.create(model="any", prompt=texts, **options)
    assert [choice.index for choice in found.choices] == [0, 1, 2, 3]
    for choice in found.choices:
        ids = TOKENIZER.encode(text := texts[choice.index // 2])
        ids += greedy(reference, ids, max_tokens)
        expected = reference(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        assert choice.text.startswith(text) and choice.logprobs.token_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-5)
        assert "".join(choice.logprobs.tokens).startswith(text) and len(choice.logprobs.text_offset) == len(ids)


def test_a_seed_gives_the_same_samples_whoever_else_is_served(url):
    def samples(seed):
        body = {"prompt": [5, 6, 7], "n": 3, "max_tokens": 10, "seed": seed} | IDS
        return [tuple(choice["token_ids"]) for choice in post(f"{url}/v1/completions", body)["choices"]]

    with ThreadPoolExecutor(6) as pool:
        first, again, *others = pool.map(samples, [1, 1, 2, None, None, -1])
    assert first == again == samples(1) and len({each for group in (first, *others) for each in group}) == 15


def test_extreme_settings_give_finite_log_probabilities(url):
    for extreme in ({"temperature": 1e-300}, {"top_p": 1e-300}, {"top_k": 2**31 - 1}, {"stop_token_ids": [2**31 - 1]}):
        body = {"prompt": [5], "max_tokens": 2, "logprobs": 20, "echo": True, "seed": 2**64 - 1} | extreme
        json.dumps(found := post(f"{url}/v1/completions", body), allow_nan=False)
        assert max(found["choices"][0]["logprobs"]["token_logprobs"][1:]) <= 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_place(url, stream):
    def wait_for(count):
        deadline = time.monotonic() + 20
        while request("GET", f"{url}/health").json()["sequences"] != count:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    # Greedy decoding of this prompt falls into a loop, and would take minutes to reach the limit.
    body = json.dumps({"prompt": "the", "temperature": 0, "max_tokens": 60_000, "n": 1024, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with ExitStack() as connections:
        for _ in range(4):
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(url).port)))
            connection.sendall((head + body).encode())
        wait_for(4096)
        assert_refused(request("POST", f"{url}/v1/completions", json={"prompt": "a"}), 429)
    wait_for(0)
    assert request("POST", f"{url}/v1/completions", json={"prompt": "a"}).status_code == 200


def test_bad_and_oversized_requests_get_openais_error_form(url):
    with pytest.raises(openai.BadRequestError) as error:
        client_of(url).completions.create(model="any", prompt="x" * 2**22)
    assert (error.value.code, error.value.param) == ("context_length_exceeded", "prompt")
    for content in (b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"prompt": ""}', b'{"prompt": [999]}', b"{}"):
        assert_refused(request("POST", f"{url}/v1/completions", content=content), 400)
    assert_refused(request("POST", f"{url}/v1/completions", json={"prompt": [2**70, -1]}), 400)
    for content in (b" " * 2**24, iter([b" " * 2**20] * 16)):
        assert_refused(request("POST", f"{url}/v1/completions", content=content), 413, "8 MiB")
    assert_refused(request("GET", f"{url}/v1/completions"), 405)
    assert_refused(request("GET", f"{url}/docs"), 404)
    assert_refused(request("POST", f"{url}/v1/load_lora_adapter", json={}), 403, "--adapter_dir")


def test_a_web_page_is_refused_even_under_a_name_that_means_this_machine(url):
    rebound = {"Host": "page.example:8000", "Origin": "http://page.example:8000"}
    pages = [{"Origin": "https://page.example"}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}, rebound]
    for headers in (*pages, {"Sec-Fetch-Site": "cross-site"}, {"Host": "127.0.0.1.page.example"}):
        assert_refused(request("GET", f"{url}/v1/models", headers=headers), 403)
        assert_refused(request("POST", f"{url}/v1/completions", json={"prompt": "a"}, headers=headers), 403)
    assert request("GET", f"{url}/v1/models", headers={"Host": "localhost:8000"}).status_code == 200


def test_an_open_address_without_a_key_and_a_busy_port_are_refused_before_the_model_opens(url):
    def refusal(*flags):
        return run_script("ladle/__main__.py", "serve", "--checkpoint", "/no/such/model", *flags).refusal()

    assert "needs --api_key" in refusal("--host", "0.0.0.0")
    assert "empty" in refusal("--api_key", "")
    assert "Address already in use" in refusal("--port", httpx.URL(url).port)


def test_the_kernel_caches_are_bounded_before_the_model_opens_unless_the_user_has_set_them(monkeypatch):
    monkeypatch.setattr(os, "environ", {"LRU_CACHE_CAPACITY": "5000"})
    with pytest.raises(UserError, match="needs --api_key"):
        run_serve(ServeFlags(checkpoint="unread", host="0.0.0.0", device="cpu"))
    assert os.environ["LRU_CACHE_CAPACITY"] == "5000" and int(os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"]) < 256


def test_a_key_is_required_and_adapters_load_only_from_their_folder(model, tmp_path):
    expected, prompt = {}, [5, 6, 7]
    for seed, name in enumerate(["allowed/one", "allowed/two", "outside"]):
        torch.manual_seed(seed)
        config = LoraConfig(r=4, lora_alpha=64, target_modules="all-linear", init_lora_weights=False)
        (adapted := get_peft_model(load_reference(model), config)).save_pretrained(tmp_path / name)
        expected[name] = greedy(adapted, prompt, 8, [2])
    (tmp_path / "allowed/link").symlink_to(tmp_path / "outside")
    flags = ["--dtype", "float32", "--adapter_dir", tmp_path / "allowed"]
    with ladle_serve(model, *flags, env={"LADLE_API_KEY": "secret"}) as url:
        with pytest.raises(openai.AuthenticationError):
            client_of(url, "wrong").models.list()
        assert_refused(request("POST", f"{url}/v1/load_lora_adapter", json={}), 401)
        client = client_of(url, "secret")

        def ask(route, **body):
            return request("POST", f"{url}/v1/{route}", json=body, headers={"Authorization": "Bearer secret"})

        def answer(name):
            options = {"temperature": 0, "max_tokens": 8, "extra_body": IDS}
            return client.completions.create(model=name, prompt=prompt, **options).choices[0].token_ids

        for path in (str(tmp_path / "outside"), "../outside", "link", "someone/adapter"):
            assert_refused(ask("load_lora_adapter", lora_name="a", lora_path=path), 400, "--adapter_dir")
        assert ask("load_lora_adapter", lora_name="a", lora_path=str(tmp_path / "allowed/one")).status_code == 200
        assert answer("a") == expected["allowed/one"] != answer(str(model)) == greedy(load_reference(model), prompt, 8)
        assert_refused(ask("load_lora_adapter", lora_name="a", lora_path="two"), 400, "load_inplace")
        assert ask("load_lora_adapter", lora_name="a", lora_path="two", load_inplace=True).status_code == 200
        assert answer("a") == expected["allowed/two"] and [each.id for each in client.models.list()][1:] == ["a"]
        assert ask("unload_lora_adapter", lora_name="a").status_code == 200
        with pytest.raises(openai.NotFoundError):
            answer("a")


@pytest.mark.slow
def test_a_pretraining_run_is_served(tmp_path):
    (tmp_path / "text.txt").write_text("the cat is going to sea. " * 80)
    flags = ["--d_model", 32, "--num_layers", 1, "--num_heads", 2, "--seq_len", 32, "--train_steps", 60]
    flags += ["--learning_rate", 0.01, "--train_path", tmp_path / "text.txt", "--output_dir", tmp_path / "run"]
    run_script("recipes/pretrain_gpt/train.py", *flags, "--sample_tokens", 0).ok()
    with ladle_serve(tmp_path / "run") as url:
        found = post(f"{url}/v1/completions", {"prompt": "the cat is going", "temperature": 0})
    assert found["choices"][0]["text"].startswith(" to sea.")


@pytest.mark.slow
def test_lm_evaluation_harness_scores_the_server_as_it_scores_transformers(url, model, tmp_path):
    pytest.importorskip("lm_eval")
    rows = [{"q": f"Is {n} the sea?", "choices": ["the cat", "going", f"{n}"], "gold": n % 3} for n in range(6)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    task = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "rows.json")}}
    task |= {"test_split": "train", "doc_to_text": "q"}
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "gold"}
    writing = {"doc_to_target": "q", "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 8, "do_sample": False}}
    tasks = [task | choosing | {"task": "choose"}, task | writing | {"task": "write"}]
    sides = {
        "hf": f"pretrained={model},dtype=float32,max_length=256",
        "local-completions": f"model={model},base_url={url}/v1/completions,tokenizer_backend=huggingface",
    }
    program = """
import copy, json, sys, lm_eval
tasks, sides = json.loads(sys.argv[1])
manager = lm_eval.tasks.TaskManager(include_defaults=False)
options = dict(device="cpu", batch_size=4, task_manager=manager)
runs = [lm_eval.simple_evaluate(*side, tasks=copy.deepcopy(tasks), **options)["samples"] for side in sides.items()]
print(json.dumps([{name: [row["filtered_resps"] for row in rows] for name, rows in run.items()} for run in runs]))
"""
    env = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-c", f"import lm_eval.tasks\n{program}", json.dumps([tasks, sides])]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    expected, found = json.loads(done.stdout.splitlines()[-1])
    assert found["write"] == expected["write"] and any(text for (text,) in found["write"])
    torch.testing.assert_close(torch.tensor(found["choose"]), torch.tensor(expected["choose"]))

"""`ladle serve`: what HTTP costs beside the generator alone, and whether memory stays flat under many clients.

`serve` reads gsm8k/train.jsonl from the folder that LADLE_BENCH_DATA names. `serve_hold` serves a tiny random model, so
that a leak of a few objects in each request would show. LADLE_BENCH_CPU_SHARE makes it pause to use less of a core.
"""

import asyncio
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import psutil
import torch

from benchmarks.harness import Bench
from benchmarks.sft import _LLAMA_3_2_1B, _SMOLLM2, _TOY_SIZES, gsm8k_file
from libs.data import load_tokenizer
from libs.finetuning import ModelSource, sampling_for
from libs.generation import Generator, Request
from libs.training import ComputeFlags

_CLIENTS, _NEW_TOKENS, _HOLD_SECONDS = 64, 96, 600


@contextmanager
def _serving(model: str, *flags: str) -> Iterator[tuple[Any, psutil.Process]]:
    """Gives an OpenAI client, and the server's process."""
    import openai

    command = [sys.executable, "-m", "ladle", "serve", "--checkpoint", model, "--port", "0", *flags]
    with tempfile.NamedTemporaryFile("r") as log, open(log.name, "a") as writer:
        server = subprocess.Popen(command, stderr=writer)
        try:
            text = ""
            while not (found := re.search(r"http://\S+/v1", text := text + log.read())):
                assert server.poll() is None, text
                time.sleep(0.05)
            direct = openai.DefaultAsyncHttpxClient(trust_env=False)
            client = openai.AsyncOpenAI(base_url=found[0], api_key="none", max_retries=0, http_client=direct)
            yield client, psutil.Process(server.pid)
            assert not (errors := log.read()), errors
        finally:
            server.terminate()
            server.wait()


@contextmanager
def _random_model(tiny: bool) -> Iterator[str]:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**_LLAMA_3_2_1B | (_TOY_SIZES if tiny else {}), eos_token_id=None)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        load_tokenizer("bytes").to_transformers().save_pretrained(folder)
        yield folder


def rate(bench: Bench) -> None:
    """The work of benchmarks/generate.py, with one client for each prompt. No two rows share a question."""
    if bench.toy or bench.device.type == "cuda":
        words = random.Random(0)
        texts = ("".join(words.choices("abcdefgh ", k=words.randint(32, 128))) for _ in range(4 * _CLIENTS))
        with _random_model(bench.toy) as folder:
            return _rate(bench, folder, [{"question": text, "answer": text[::-1]} for text in texts])
    lines = gsm8k_file().read_text(encoding="utf-8").splitlines()[: 4 * _CLIENTS]
    _rate(bench, _SMOLLM2, list(map(json.loads, lines)))


def _rate(bench: Bench, model: str, records: list[dict[str, str]]) -> None:
    source, compute, new_tokens = ModelSource.open(model), ComputeFlags(), 4 if bench.toy else _NEW_TOKENS
    generator = Generator(source.load(compute.kernels_on(bench.device), compute.dtype_on(bench.device)))
    roles = ("user", "question"), ("assistant", "answer")

    def chats(count: int, examples: int) -> list[list[dict[str, str]]]:
        worked = [records.pop() for _ in range(examples)]
        opening = [{"role": role, "content": record[key]} for record in worked for role, key in roles]
        return [[*opening, {"role": "user", "content": records.pop()["question"]}] for _ in range(count)]

    async def compare(client: Any, chats: list[Any], samples: int, limit: int) -> dict[str, float]:
        options: dict[str, Any] = {"temperature": float(samples > 1), "seed": 0}
        sampling, started = replace(sampling_for(source, source.template, limit), **options), time.perf_counter()
        prompts = [source.template.ids_of(source.template.render(chat, prompt=True)) for chat in chats]
        requests = [Request(ids, sampling, sample=sample) for ids in prompts for sample in range(samples)]
        alone = sum(len(done.tokens) for done in generator.run(requests)) / (time.perf_counter() - started)
        options, started = options | {"model": model, "n": samples, "max_tokens": limit}, time.perf_counter()
        done = await asyncio.gather(*(client.chat.completions.create(messages=chat, **options) for chat in chats))
        served = sum(each.usage.completion_tokens for each in done) / (time.perf_counter() - started)
        return {"generator": round(alone, 1), "served": round(served, 1), "ratio": round(served / alone, 2)}

    async def run(client: Any) -> None:
        on_gpu = bench.device.type == "cuda"  # A GPU compiles kernels for each shape. A CPU needs only to run the code.
        await compare(client, chats(_CLIENTS if on_gpu else 1, 0), 1, new_tokens if on_gpu else 2)
        for name, work, samples in (
            ("64 questions behind two worked examples", chats(_CLIENTS, 2), 1),
            ("8 such prompts, 8 samples each", chats(8, 2), 8),
            ("64 questions with no shared examples", chats(_CLIENTS, 0), 1),
            ("one question", chats(1, 0), 1),
        ):
            bench.save({"name": name, "tokens_per_s": await compare(client, work, samples, new_tokens), "target": 0.9})

    with _serving(model, "--device", bench.device.type) as (client, _):
        asyncio.run(run(client))


def hold(bench: Bench) -> None:
    """64 clients ask at once, again and again. They stream, sample, send bad requests and hang up."""
    import openai

    share, seconds = float(os.environ.get("LADLE_BENCH_CPU_SHARE", 1)), 2 if bench.toy else _HOLD_SECONDS
    draw = random.Random(0)

    async def ask(client: Any, kind: int) -> None:
        text = "".join(draw.choices("abcdefgh ", k=draw.randint(1, 100)))
        asked = {"model": "tiny", "messages": [{"role": "user", "content": text}], "max_tokens": 8}
        if kind == 0:
            await client.chat.completions.create(**asked, n=2, logprobs=True, stop="a")
        elif kind == 1:
            await client.completions.create(model="tiny", prompt=text, max_tokens=4, echo=True, logprobs=1)
        elif kind == 2:
            with suppress(openai.BadRequestError):
                await client.chat.completions.create(**asked, presence_penalty=1)
        else:
            asked |= {"max_tokens": 10_000} if kind == 3 else {}
            async with await client.chat.completions.create(**asked, stream=True) as stream:
                async for _ in stream:
                    if kind == 3:
                        break

    async def run(client: Any, server: psutil.Process) -> list[tuple[float, float]]:
        def cpu_seconds() -> float:
            return time.process_time() + sum(server.cpu_times()[:2])

        samples, started, before = [], time.monotonic(), cpu_seconds()
        while time.monotonic() - started < seconds:
            await asyncio.gather(*(ask(client, index % 8) for index in range(_CLIENTS)))
            samples.append((time.monotonic() - started, server.memory_info().rss / 2**20))
            await asyncio.sleep((cpu_seconds() - before) / share - samples[-1][0] if share < 1 else 0)
        return samples

    # The key-value cache is small enough to fill at once. So is the server's cache of bf16 kernels.
    with _random_model(tiny=True) as folder, _serving(folder, "--cache_gib", "0.002") as (client, server):
        samples = asyncio.run(run(client, server))
    by_minute = {int(at // 60): round(mib, 1) for at, mib in samples if at < seconds}
    facts = {"requests": _CLIENTS * len(samples), "cpu_share": share, "mib_after_each_minute": list(by_minute.values())}
    bench.save({"name": f"{_CLIENTS} clients for {seconds} s", **facts})


CPU_PARTS = {"serve": rate, "serve_hold": hold}
GPU_PARTS = {"serve": rate}

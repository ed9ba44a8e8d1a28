"""Generation against llama.cpp's server and transformers: SmolLM2 on a CPU, and Llama-3.2-1B's shape on a GPU.

The figure is new tokens per second, with the prefill. Every side has loaded its model, starts with an empty cache, gets
the same token ids and computes in the type that `--dtype auto` chooses.

`generate_llama_cpp` needs a native build of `llama-server`, and `convert_hf_to_gguf.py`, on the PATH. The other
parts run transformers' `generate`, on prompts sorted by length, and its continuous batching, which also shares
prefixes. They run in Ladle's process, so they get its allocator settings and its matmul library.

The CPU parts read gsm8k/train.jsonl from the folder that LADLE_BENCH_DATA names.
"""

import itertools
import json
import shlex
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from urllib.request import Request, urlopen

import numpy as np
import torch

from benchmarks.harness import Bench, synchronize
from benchmarks.sft import _LLAMA_3_2_1B, _SMOLLM2, _TOY_SIZES, gsm8k_file
from libs.finetuning import ModelSource
from libs.generation import Generator, Sampling, complete
from libs.kernels import Kernels
from libs.kernels.matmul import fastest_matmuls
from libs.models import CausalLM, Pretrained
from libs.parallel import Mesh, allocate, fill
from libs.training import ComputeFlags

_NEW_TOKENS = 96
_QUESTIONS = 64
_PAGE = 32
# For each work, the goal against llama.cpp, and the flags with which its server did best. The faster counts. Without
# flash attention it was slower.
_DRAFTS = "-np 1 --spec-type ngram-simple --spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}"
_LLAMA_CPP = [
    ("3x", ["-np 16", "-np 32"]),
    ("4x", ["-np 8", "-np 64"]),
    ("1.6x", ["-np 32", "-np 64"]),
    ("1.1x", [_DRAFTS.format(2, 3), _DRAFTS.format(3, 7)]),
    ("1.1x", [_DRAFTS.format(2, 3)]),
]


@dataclass(frozen=True)
class Work:
    name: str
    prompts: list[list[int]]
    sampling: Sampling
    target: str
    num_samples: int = 1
    rounds: int = 1
    """How often each side is timed."""
    in_turn: bool = False
    """Whether each prompt waits for the answer to the one before."""


def smollm2(rows: slice, bench: Bench, batching: bool = True) -> None:
    if bench.toy:
        return llama(bench, rows)
    from transformers import AutoModelForCausalLM

    base, mesh = Pretrained(_SMOLLM2), Mesh.from_env("cpu")
    peer = AutoModelForCausalLM.from_pretrained(base.folder, dtype=ComputeFlags().dtype_on(mesh.device))
    _compare(bench, "SmolLM2-135M-Instruct", peer, mesh, _gsm8k_works(base.tokenizer())[rows], batching)


def _gsm8k_works(tokenizer: Any) -> list[Work]:
    records = [json.loads(line) for line in gsm8k_file().read_text(encoding="utf-8").splitlines()[: 2 + _QUESTIONS]]
    roles = ("user", "question"), ("assistant", "answer")
    examples = [{"role": role, "content": record[key]} for record in records[:2] for role, key in roles]

    def prompts(opening: list[dict[str, str]]) -> list[list[int]]:
        chats = [[*opening, {"role": "user", "content": record["question"]}] for record in records[2:]]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    return _works(prompts(examples), prompts([]), Sampling(_NEW_TOKENS, stop_ids=(tokenizer.eos_token_id,)))


def llama(bench: Bench, rows: slice = slice(None)) -> None:
    """Random weights and random prompts, as long as GSM8K's. No sequence stops early."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    mesh = Mesh.from_env(bench.device.type)
    config = LlamaConfig(**_LLAMA_3_2_1B | (_TOY_SIZES if bench.toy else {}), eos_token_id=None)
    torch.manual_seed(0)
    with mesh.device:
        peer = AutoModelForCausalLM.from_config(config, dtype=torch.float32 if bench.toy else torch.bfloat16)
    random, shrink = np.random.default_rng(0), 16 if bench.toy else 1
    lengths = [256, *random.integers(32, 128, _QUESTIONS // shrink)]
    opening, *questions = (random.integers(config.vocab_size, size=n // shrink).tolist() for n in lengths)
    works = _works([opening + ids for ids in questions], questions, Sampling(_NEW_TOKENS // shrink))[rows]
    _compare(
        bench, "Llama-3.2-1B's shape", peer.eval(), mesh, works if bench.toy else [replace(w, rounds=3) for w in works]
    )


def _works(shared: list[list[int]], plain: list[list[int]], greedy: Sampling) -> list[Work]:
    return [
        Work(f"{len(shared)} questions behind two worked examples, greedy", shared, greedy, "3x"),
        Work("8 of those prompts, 8 samples each", shared[:8], replace(greedy, temperature=1.0), "4x", num_samples=8),
        Work(f"{len(plain)} questions with no shared examples, greedy", plain, greedy, "1.5x"),
        Work("one question, greedy", plain[:1], greedy, "1.2x", rounds=3),
    ]


def ladle(generator: Generator, work: Work) -> int:
    """Each side returns its number of new tokens, with stop tokens and without padding."""
    generator.clear()
    calls = [[ids] for ids in work.prompts] if work.in_turn else [work.prompts]
    done = (complete(generator, prompts, None, work.sampling, num_samples=work.num_samples) for prompts in calls)
    return sum(len(each.ids) for call in done for each in call)


def transformers_generate(peer: Any, batch_size: int, work: Work) -> int:
    ordered, total = sorted(work.prompts * work.num_samples, key=len), 0
    stops = torch.tensor(list(work.sampling.stop_ids), dtype=torch.int64, device=peer.device)
    for start in range(0, len(ordered), batch_size):
        rows = [torch.tensor(ids) for ids in ordered[start : start + batch_size]]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, "left").to(peer.device)
        with torch.inference_mode():
            new = peer.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), generation_config=_config(work))
        is_stop = torch.isin(new[:, ids.shape[1] :], stops).long()
        total += int((is_stop.cumsum(1) == is_stop).sum())  # No stop token comes before these.
    return total


def continuous_batching(peer: Any, requests: int, work: Work) -> int:
    from transformers import ContinuousBatchingConfig

    config = _config(work)
    config.num_return_sequences = work.num_samples
    pages = work.num_samples * sum((len(ids) + config.max_new_tokens) // _PAGE + 2 for ids in work.prompts)
    batching = ContinuousBatchingConfig(
        page_size=_PAGE, num_blocks=2 * pages, max_requests_per_batch=requests, max_batch_tokens=32 * requests
    )
    results = peer.generate_batch(work.prompts, config, batching)
    assert len(results) == len(work.prompts) * work.num_samples and not any(r.error for r in results.values())
    return sum(len(result.generated_tokens) for result in results.values())


def _config(work: Work) -> Any:
    from transformers import GenerationConfig

    sampling = work.sampling
    options = {"do_sample": True, "temperature": sampling.temperature, "top_k": 0} if sampling.temperature else {}
    stop_ids = list(sampling.stop_ids) or None
    return GenerationConfig(max_new_tokens=sampling.max_new_tokens, eos_token_id=stop_ids, pad_token_id=0, **options)


def _compare(bench: Bench, title: str, peer: Any, mesh: Mesh, works: list[Work], batching: bool = True) -> None:
    model = CausalLM(peer.config, Kernels("auto", mesh.device), dtype=peer.dtype)
    model.requires_grad_(False).cast_frozen()
    allocate(model, mesh.device)
    weights = peer.state_dict()
    fill(model, lambda name, slices: weights[name][slices])
    # On a CPU, continuous batching lets every query attend to the keys of all requests, so small batches are faster.
    batch_size, requests = (32, 16) if mesh.device.type == "cpu" else (64, 64)
    sides: dict[str, Callable[[Work], int]] = {
        "ladle": partial(ladle, Generator(model)),
        "generate": partial(transformers_generate, peer, batch_size),
    }
    if batching:
        sides["continuous_batching"] = partial(continuous_batching, peer, requests)
    for work in works:
        seconds: dict[str, list[float]] = {side: [] for side in sides}
        tokens = {}
        # A GPU compiles kernels for each shape. A CPU needs only to have run the code.
        brief = Work("", [work.prompts[0][-8:]], replace(work.sampling, max_new_tokens=2), "")
        for turn in [work if mesh.device.type == "cuda" else brief] + [work] * work.rounds:
            for side, function in sides.items():
                torch.manual_seed(0)
                started = time.perf_counter()
                with fastest_matmuls(mesh.device, peer):
                    tokens[side] = function(turn)
                synchronize(mesh.device)
                seconds[side].append(time.perf_counter() - started)
        rates = {side: tokens[side] / statistics.median(times[1:]) for side, times in seconds.items()}
        ours, *theirs = rates.values()
        details = {"dtype": str(peer.dtype), "prompt_tokens": sum(map(len, work.prompts)), "new_tokens": tokens}
        bench.save(
            {
                "name": f"{title}: {work.name}",
                "tokens_per_s": {side: round(rate, 1) for side, rate in rates.items()},
                "speedup": round(ours / max(theirs), 2),
                "target": work.target,
                "details": details | {"seconds": {side: times[1:] for side, times in seconds.items()}},
            }
        )


def against_llama_cpp(bench: Bench) -> None:
    if bench.toy:
        return llama(bench, slice(1))
    if not (shutil.which("llama-server") and (converter := shutil.which("convert_hf_to_gguf.py"))):
        sys.exit("Put llama.cpp's llama-server and convert_hf_to_gguf.py on the PATH.")
    source, mesh = ModelSource.open(_SMOLLM2), Mesh.from_env("cpu")
    generator = Generator(source.load(Kernels("auto", mesh.device), torch.bfloat16))
    works = _gsm8k_works(source.tokenizer)
    # How well drafts work depends on the text, so one question alone could mislead.
    works.append(replace(works[2], name="8 questions one after another", prompts=works[2].prompts[1:9], in_turn=True))
    with tempfile.TemporaryDirectory() as folder:
        options = ["--outtype", "bf16", "--outfile", gguf := f"{folder}/model.gguf"]
        subprocess.run([sys.executable, converter, source.base.folder, *options], check=True, capture_output=True)
        for work, (target, settings) in zip(works, _LLAMA_CPP, strict=True):
            sides = {"ladle": partial(_rate, partial(ladle, generator), work)}
            sides |= {flags: partial(_served_rate, _llama_server(gguf, flags), work) for flags in settings}
            rounds = [{side: round(rate(), 1) for side, rate in sides.items()} for _ in range(work.rounds)]
            ours, *theirs = (statistics.median(each[side] for each in rounds) for side in sides)
            bench.save(
                {
                    "name": f"SmolLM2-135M-Instruct: {work.name}",
                    "tokens_per_s": {"ladle": ours, "llama.cpp": max(theirs)},
                    "speedup": round(ours / max(theirs), 2),
                    "target": target,
                    "details": {"rounds": rounds},
                }
            )


def _llama_server(gguf: str, flags: str) -> list[str]:
    context = 512 * int(flags.split()[1])  # Each slot holds the longest prompt and its answer.
    return ["llama-server", "-m", gguf, *f"-t {torch.get_num_threads()} -c {context} -fa on -cram 0 {flags}".split()]


def _rate(side: Callable[[Work], int], work: Work) -> float:
    side(Work("", [list(range(100, 140))], replace(work.sampling, max_new_tokens=4), ""))  # The code has then run.
    started = time.perf_counter()
    return side(work) / (time.perf_counter() - started)


def _served_rate(command: list[str], work: Work) -> float:
    """Starts a new server, so that nothing is cached."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=quiet, stderr=quiet) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"{url}/health"):
                    return _rate(partial(_through_http, url), work)
                time.sleep(0.1)
        finally:
            server.terminate()
    sys.exit(f"This server did not start: {shlex.join(command)}")


def _through_http(url: str, work: Work) -> int:
    """A client for each prompt. llama.cpp would otherwise keep only the 40 most likely tokens."""
    body = {"max_tokens": work.sampling.max_new_tokens, "temperature": work.sampling.temperature, "top_k": 0}
    body |= {"top_p": 1, "min_p": 0, "n": work.num_samples}

    def ask(seed: int, ids: list[int]) -> int:
        data = json.dumps(body | {"prompt": ids, "seed": seed}).encode()
        with urlopen(Request(f"{url}/v1/completions", data, {"content-type": "application/json"})) as response:
            return json.load(response)["usage"]["completion_tokens"]

    with ThreadPoolExecutor(1 if work.in_turn else len(work.prompts)) as clients:
        return sum(clients.map(ask, itertools.count(), work.prompts))


CPU_PARTS = {
    "generate_llama_cpp": against_llama_cpp,
    "generate": partial(smollm2, slice(3)),
    # The third comparison alone, without continuous batching, which takes most of its time.
    "generate_plain": partial(smollm2, slice(2, 3), batching=False),
    "generate_one": partial(smollm2, slice(3, 4)),
}
GPU_PARTS = {"generate": llama}

"""Generation against transformers: SmolLM2 on a CPU, and Llama-3.2-1B's shape on a GPU.

The figure is new tokens per second, with the prefill and all set-up of a call included. Every side gets the same token
ids and computes in the type that `--dtype auto` chooses. The peers are `generate`, on prompts sorted by length, and
transformers' continuous batching, which also shares prefixes. They run in Ladle's process, taking turns with it, so
they get its allocator settings and its choice of matmul library.

The CPU part reads gsm8k/train.jsonl from the folder that LADLE_BENCH_DATA names.
"""

import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Bench, synchronize
from benchmarks.sft import _LLAMA_3_2_1B, _SMOLLM2, _TOY_SIZES, gsm8k_file
from libs.generation import Sampling, complete
from libs.kernels import Kernels
from libs.kernels.matmul import fastest_matmuls
from libs.models import CausalLM, Pretrained
from libs.parallel import Mesh, allocate, fill
from libs.training import ComputeFlags

_NEW_TOKENS = 96
_QUESTIONS = 64
_PAGE = 32


@dataclass(frozen=True)
class Work:
    name: str
    prompts: list[list[int]]
    sampling: Sampling
    target: str
    num_samples: int = 1
    rounds: int = 1
    """How often each side is timed."""


def smollm2(rows: slice, bench: Bench, batching: bool = True) -> None:
    if bench.toy:
        return llama(bench, rows)
    from transformers import AutoModelForCausalLM

    base, mesh = Pretrained(_SMOLLM2), Mesh.from_env("cpu")
    tokenizer, dtype = base.tokenizer(), ComputeFlags().dtype_on(mesh.device)
    records = [json.loads(line) for line in gsm8k_file().read_text(encoding="utf-8").splitlines()[: 2 + _QUESTIONS]]
    roles = ("user", "question"), ("assistant", "answer")
    examples = [{"role": role, "content": record[key]} for record in records[:2] for role, key in roles]

    def prompts(opening: list[dict[str, str]]) -> list[list[int]]:
        chats = [[*opening, {"role": "user", "content": record["question"]}] for record in records[2:]]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    peer = AutoModelForCausalLM.from_pretrained(base.folder, dtype=dtype)
    sampling = Sampling(_NEW_TOKENS, stop_ids=(tokenizer.eos_token_id,))
    _compare(
        bench, "SmolLM2-135M-Instruct", peer, mesh, _works(prompts(examples), prompts([]), sampling)[rows], batching
    )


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


def ladle(model: CausalLM, mesh: Mesh, work: Work) -> int:
    """Each side returns its number of new tokens, with stop tokens and without padding."""
    return sum(len(c.ids) for c in complete(model, work.prompts, mesh, work.sampling, num_samples=work.num_samples))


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
        "ladle": partial(ladle, model, mesh),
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


CPU_PARTS = {
    "generate": partial(smollm2, slice(3)),
    # The third comparison alone, without continuous batching, which takes most of its time.
    "generate_plain": partial(smollm2, slice(2, 3), batching=False),
    "generate_one": partial(smollm2, slice(3, 4)),
}
GPU_PARTS = {"generate": llama}

"""The host's work for one step of a large job: a rank reads and packs the whole step, and builds its own rows.

The text is random letters, one token each. Its lengths are log-normal, as those of real chats roughly are.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench
from libs.data import Batch, Batching, ChatData, ChatOptions, Group, GroupBatches, load_tokenizer, pack_groups
from libs.data.chat.examples import Examples

_ROW_TOKENS, _STEPS = 4096, 15


def packing(bench: Bench) -> None:
    size, ranks = (64, 4) if bench.toy else (4096, 256)
    batching = Batching(size, 1, _ROW_TOKENS, ranks=ranks)

    def measure(name: str, batch_of: Callable[[int], Batch]) -> None:
        seconds = []
        for step in range(1, _STEPS + 1):
            started = time.perf_counter()
            batch = batch_of(step)
            seconds.append(time.perf_counter() - started)
        counts = {"examples": batch.examples, "tokens": batch.input_tokens, "computed_tokens": batch.computed_tokens}
        bench.save({"name": name, "ranks": ranks, "median_s": statistics.median(seconds), **counts})

    measure("chats", _examples(size, answers=1).batches(batching).__getitem__)
    measure("chats, 8 to a prompt", _examples(size // 8, answers=8).batches(batching).__getitem__)
    pairs, samples = list(_groups(size, answers=2)), list(_groups(size // 8, answers=8))
    measure("GroupBatches, pairs", GroupBatches(pairs, batching).__getitem__)
    measure("pack_groups, pairs", lambda _: pack_groups(pairs, batching))
    measure("pack_groups, 8 samples to a prompt", lambda _: pack_groups(samples, batching))


def _examples(prompts: int, answers: int) -> Examples:
    """Prompts of about 250 tokens behind one system prompt of 40, and answers of about 200."""
    random = np.random.default_rng(0)

    def text(median: int) -> str:
        length = int(np.clip(random.lognormal(np.log(median), 0.7), 1, _ROW_TOKENS // 4))
        return random.integers(ord("a"), ord("z") + 1, length, np.uint8).tobytes().decode()

    texts = ("s" * 40 + text(200) for _ in range(prompts))
    records = [{"prompt": prompt, "completion": text(160)} for prompt in texts for _ in range(answers)]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "records.jsonl")).write_text("".join(json.dumps(record) + "\n" for record in records))
        return ChatData(ChatOptions(str(path), seq_len=_ROW_TOKENS), load_tokenizer("bytes").to_transformers()).train


def _groups(prompts: int, answers: int) -> Iterator[Group]:
    examples = _examples(prompts, answers)
    for first in range(0, len(examples), answers):
        yield Group([examples[first + answer][0] for answer in range(answers)], {"advantage": [1.0] * answers})


CPU_PARTS = {"packing": packing}

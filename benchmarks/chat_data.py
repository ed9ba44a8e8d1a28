"""How preparing chat data scales: python -m benchmarks.chat_data CHATS [MODEL]

The chats are the built-in task's, numbered so that no two are alike, and the cache starts empty.
"""

import json
import os
import resource
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from libs.data import Batching, ChatData, ChatOptions, builtin_task
from libs.data.workers import usable_cores
from libs.models import Pretrained

_STEPS = 20


def measure(chats: int, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> dict[str, float]:
    tokenizer = Pretrained(model, weights=False).tokenizer()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LADLE_CACHE"] = folder
        path = Path(folder, "chats.jsonl")
        with path.open("w") as file:
            for number, record in zip(range(chats), cycle(builtin_task())):
                print(json.dumps(record | {"prompt": f"{record['prompt']}  # {number}"}), file=file)

        times = [time.perf_counter()]
        for _ in ("cold", "cached"):
            data = ChatData(ChatOptions(str(path), val_set_size=100), tokenizer)
            times.append(time.perf_counter())
        batches = data.train.batches(Batching(global_batch_size=128, micro_batch_size=2, seq_len=2048, ranks=8))
        for step in range(1, _STEPS + 1):
            batches[step]
        times.append(time.perf_counter())

    main, workers = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return {
        "chats": chats,
        "mean_tokens": round(data.train.mean_length),
        "cores": usable_cores(),
        "prepare_s": round(times[1] - times[0], 1),
        "worker_cpu_s": round(workers.ru_utime + workers.ru_stime, 1),
        "cached_start_s": round(times[2] - times[1], 2),
        "pack_step_ms": round(1000 * (times[3] - times[2]) / _STEPS, 1),
        "largest_process_gib": round(max(main.ru_maxrss, workers.ru_maxrss) / 2**20, 2),
    }


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]), *sys.argv[2:])))

"""What reading from object storage costs a step, once the local cache is warm.

Then no request is made, so a local folder stands in for the server. The share is all the CPU time of reading a batch,
which training spends in a thread that runs ahead, over the run's fastest step.
Other load on the machine changes neither much.
"""

import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Bench
from benchmarks.recipes import run_recipe
from libs.data import Batching, TokenData, builtin_text, corpora_of, load_tokenizer, prepare_folder
from libs.training.run.metrics import read_metrics
from tests.mock_storage import mock_storage

# The first is pretrain_gpt's default step. The second is one GPU's rows in a step of GPT-2 on eight.
_BATCHES = {"16 x 128": Batching(16, 16, 128), "64 x 1024": Batching(512, 64, 1024, ranks=8)}


def storage(bench: Bench) -> None:
    steps, copies = (3, 1) if bench.toy else (60, 30)
    with tempfile.TemporaryDirectory() as name, mock_storage(folder := Path(name)) as server:
        os.environ["LADLE_CACHE"] = str(folder / "cache")
        (folder / "text.txt").write_text(builtin_text() * copies, "utf-8")
        prepare_folder(corpora_of(folder / "text.txt"), load_tokenizer("bytes"), folder / "bucket")
        flags = {"device": "cpu", "train_steps": steps, "eval_interval": 0, "sample_tokens": 0, "val_fraction": 0}
        with contextlib.suppress(SystemExit):
            run_recipe("pretrain_gpt", flags | {"train_path": folder / "bucket", "output_dir": folder / "run"})
        step_s = min(row["step_s"] for row in read_metrics(folder / "run" / "metrics.jsonl") if "step_s" in row)

        for label, batching in _BATCHES.items():
            result: dict[str, float] = {}
            for side, path in (("local_s", folder / "bucket"), ("cold_s", "s3://bucket"), ("warm_s", "s3://bucket")):
                batches, seconds = TokenData(path).batches(batching)[0], []
                server.reads.clear()
                for step in range(1, steps + 1):
                    started = time.process_time()
                    batches[step]
                    seconds.append(time.process_time() - started)
                result[side] = statistics.mean(seconds)
            del result["cold_s"]  # Without a network, that pass only fills the cache.
            share = {"step_s": step_s, "share": result["warm_s"] / step_s} if batching.ranks == 1 else {}
            bench.save({"name": f"reading {label} tokens", **result, "warm_requests": len(server.reads), **share})


CPU_PARTS = {"storage": storage}

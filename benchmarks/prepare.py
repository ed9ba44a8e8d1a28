"""Data preparation: tokenizing text against tiktoken's own batch encoding, and time and memory on large inputs."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, Report

_RECIPES = Path(__file__).resolve().parent.parent / "recipes"
_PREPARE, _TRAIN = (_RECIPES / "pretrain_gpt" / script for script in ("prepare.py", "train.py"))
_DOCUMENT_CHARS = 3000  # About the mean of FineWeb's.


def against_tiktoken(bench: Bench) -> None:
    """Ladle reads JSON Lines and writes a token file. tiktoken only encodes documents that are in memory."""
    with tempfile.TemporaryDirectory() as folder:
        size = 10**5 if bench.toy else 3 * 10**7
        path, name = _write_corpus(Path(folder), size), "bpe" if bench.toy else "r50k_base"
        sides = {"ladle": partial(_ladle, path, name), "tiktoken": partial(_tiktoken, path, name)}
        # Each side reports its token count, where training would report a loss.
        bench.compare("prepare", sides, steps=3, tolerance=0, megabytes=size / 1e6, tokenizer=name, target="0.8x")


def at_scale(bench: Bench) -> None:
    """The whole command's time and peak memory at two sizes, and those of a run's start on the result."""
    for size in (10**5, 10**6) if bench.toy else (10**8, 10**9):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, str(_PREPARE), "--train_path", str(_write_corpus(Path(folder), size))]
            command += ["--output_dir", f"{folder}/tokens", "--tokenizer", "bytes" if bench.toy else "r50k_base"]
            start = [sys.executable, str(_TRAIN), "--train_path", f"{folder}/tokens", "--dry_run"]
            bench.save({"name": f"prepare {size / 1e6:g} MB", **_watch(command), "cached_start": _watch(start)})


def chats_at_scale(bench: Bench) -> None:
    """Times inspect_data.py with an empty cache, and again with a full one, on numbered copies of built-in chats."""
    from libs.data import load_tokenizer
    from libs.data.builtin import builtin_task

    for count in (100, 1000) if bench.toy else (10**5, 10**6):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["LADLE_CACHE"], path = folder, Path(folder, "chats.jsonl")
            with path.open("w") as file:
                for number, record in zip(range(count), itertools.cycle(builtin_task())):
                    print(json.dumps(record | {"prompt": f"{record['prompt']}  # {number}"}), file=file)
            command = [sys.executable, str(_RECIPES / "sft_llama_fsdp" / "inspect_data.py"), "--data_path", str(path)]
            if bench.toy:
                load_tokenizer("bytes").to_transformers().save_pretrained(folder)
                Path(folder, "config.json").write_text('{"model_type": "llama"}')
                command += ["--base_model", folder]
            result = {"name": f"prepare {count:,} chats", "megabytes": path.stat().st_size / 1e6}
            bench.save(result | _watch(command) | {"cached_start": _watch(command)})


def sparse_file(bench: Bench) -> None:
    """A run's peak memory early and late, on a token file that is far larger than RAM."""
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "tokens.bin").open("wb") as file:
            file.truncate(10**6 if bench.toy else 10**11)
        flags = ["--config=shakespeare", f"--train_path={file.name}", "--val_fraction=0", f"--output_dir={folder}/run"]
        flags += [f"--train_steps={20 if bench.toy else 500}", "--lr_scheduler=constant", "--device=cpu"]
        _watch([sys.executable, str(_TRAIN), *flags])
        rows = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
        peaks = [row["peak_memory_gib"] for row in rows if "loss" in row]
    bench.save(
        {"name": "a sparse 100 GB token file", "steps": len(peaks), "gib_at_20": peaks[19], "gib_at_end": peaks[-1]}
    )


def _watch(command: list[str]) -> dict[str, float]:
    """Runs a command. Returns its time, and the peak memory of it and its workers, counting shared pages once."""
    import psutil

    started, before, peak = time.perf_counter(), os.times(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                usage = [one.memory_full_info() for one in (process, *process.children(recursive=True))]
                peak = max(peak, sum(getattr(one, "pss", one.rss) for one in usage))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.5)
    if process.returncode:
        raise RuntimeError(f"{command} failed.")
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return {"seconds": time.perf_counter() - started, "cpu_seconds": cpu, "peak_memory_gib": peak / 2**30}


def _write_corpus(folder: Path, size: int) -> Path:
    from libs.data import builtin_text

    text, path = builtin_text(), folder / "corpus.jsonl"
    documents = (text[start : start + _DOCUMENT_CHARS] for start in range(0, len(text), _DOCUMENT_CHARS))
    with path.open("wb") as file:
        for line in itertools.cycle((json.dumps({"text": document}) + "\n").encode() for document in documents):
            if file.tell() >= size:
                break
            file.write(line)
    return path


def _tokenizer(path: Path, name: str) -> Any:
    from libs.data import corpora_of, load_tokenizer, train_bpe

    return train_bpe(corpora_of(path), 300) if name == "bpe" else load_tokenizer(name)


def _ladle(path: Path, name: str, report: Report) -> None:
    from libs.data import corpora_of, prepare_folder

    tokenizer = _tokenizer(path, name)
    while True:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            tokens = prepare_folder(corpora_of(path), tokenizer, Path(folder))[0].tokens
        report(tokens)


def _tiktoken(path: Path, name: str, report: Report) -> None:
    from libs.data.files.workers import usable_cores

    encoding = _tokenizer(path, name).encoding
    documents = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    while True:
        encoded = encoding.encode_ordinary_batch(documents, num_threads=usable_cores())
        report(sum(map(len, encoded)) + len(documents))  # Ladle adds an end-of-text token to each document.


CPU_PARTS = {
    "prepare": against_tiktoken,
    "prepare_scale": at_scale,
    "chat_scale": chats_at_scale,
    "sparse_file": sparse_file,
}

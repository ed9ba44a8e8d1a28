"""Preparing text: against tiktoken's own batch encoding, and at ten times the data."""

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

_PREPARE = Path(__file__).resolve().parent.parent / "recipes" / "pretrain_gpt" / "prepare.py"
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
    """The whole command's time and peak memory at two sizes, and how long a run then takes to open the result."""
    from libs.data import TokenData

    for size in (10**5, 10**6) if bench.toy else (10**8, 10**9):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, str(_PREPARE), "--train_path", str(_write_corpus(Path(folder), size))]
            command += ["--output_dir", f"{folder}/tokens", "--tokenizer", "bytes" if bench.toy else "r50k_base"]
            figures = _watch(command)
            started = time.perf_counter()
            summary = TokenData(f"{folder}/tokens").summary()
            figures["open_seconds"] = time.perf_counter() - started
            bench.save({"name": f"prepare {size / 1e6:g} MB", **figures, "data": summary.replace(folder, "")})


def _watch(command: list[str]) -> dict[str, float]:
    """Its time, and the most memory that it and its workers held together, each shared page counted once."""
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
    from libs.data.workers import usable_cores

    encoding = _tokenizer(path, name).encoding
    documents = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    while True:
        encoded = encoding.encode_ordinary_batch(documents, num_threads=usable_cores())
        report(sum(map(len, encoded)) + len(documents))  # Ladle ends each document with one more.


CPU_PARTS = {"prepare": against_tiktoken, "prepare_scale": at_scale}

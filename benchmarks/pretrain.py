"""Pretraining against plain loops: a GPT-2 124M step on a CPU and on a GPU, and Tiny Shakespeare to loss 1.88.

Ladle's side is recipes/pretrain_gpt/train.py itself, with its data loading and logging. The Shakespeare part reads
tinyshakespeare/input.txt from the folder that LADLE_BENCH_DATA names.
"""

import json
import math
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import Bench, Report
from benchmarks.inputs import data_file
from benchmarks.recipes import report_each_loss, run_recipe
from libs.data import builtin_text
from libs.kernels import training_flops
from libs.kernels.matmul import fastest_matmuls
from libs.parallel import choose_device, initialize

_ROOT = Path(__file__).resolve().parent.parent
_RECIPE = _ROOT / "recipes" / "pretrain_gpt"
_LEARNING_RATE = 1e-4
_TARGET_LOSS = 1.88
# The vocabulary is padded to a multiple of 128 on both sides: the peer's matmuls need that to be fast.
_GPU_SIZES = {"rows": 512, "micro_rows": 64, "vocab_size": 50_304}
_TOY_SIZES = {
    "rows": 4,
    "micro_rows": 2,
    "vocab_size": 64,
    "seq_len": 8,
    "d_model": 16,
    "num_layers": 1,
    "num_heads": 2,
}


@dataclass(frozen=True)
class Work:
    tokens: Path
    device: str
    rows: int
    micro_rows: int
    vocab_size: int
    seq_len: int = 1024
    d_model: int = 768
    num_layers: int = 12
    num_heads: int = 12

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.device == "cuda" else torch.float32

    @property
    def flops(self) -> float:
        matrices = self.d_model * (12 * self.d_model * self.num_layers + self.vocab_size)
        per_token = training_flops(matrices, attention_width=self.num_layers * self.d_model, seq_len=self.seq_len)
        return per_token * self.rows * self.seq_len


def gpt2_on_cpu(bench: Bench) -> None:
    target = "1.25x, at most 0.6x the memory"
    _compare(bench, {"transformers": transformers_gpt2}, target, steps=3, rows=4, micro_rows=4, vocab_size=50_257)


def gpt2_on_gpu(bench: Bench) -> None:
    _compare(bench, {"compiled pytorch": compiled_gpt2}, "1.15x; 500,000 tokens/s on an H100", steps=6, **_GPU_SIZES)


def gpt2_profile(bench: Bench) -> None:
    with _work(bench, 3, _GPU_SIZES) as work:
        for name, side in {"ladle": ladle, "compiled pytorch": compiled_gpt2}.items():
            bench.profile(f"A step of GPT-2 124M: {name}", partial(side, work))


@contextmanager
def _work(bench: Bench, steps: int, sizes: dict[str, int]) -> Iterator[Work]:
    with tempfile.TemporaryDirectory() as scratch:
        work = Work(Path(scratch, "tokens.bin"), bench.device.type, **(_TOY_SIZES if bench.toy else sizes))
        ids = np.random.default_rng(0).zipf(1.2, (steps + 3) * work.rows * work.seq_len) % work.vocab_size
        ids.astype("<u2").tofile(work.tokens)
        yield work


def _compare(
    bench: Bench, peers: dict[str, Callable[[Work, Report], None]], target: str, steps: int, **sizes: int
) -> None:
    with _work(bench, steps, sizes) as work:
        bench.compare(
            f"GPT-2 124M, {work.rows} rows of {work.seq_len} tokens a step",
            {name: partial(side, work) for name, side in ({"ladle": ladle} | peers).items()},
            steps=steps,
            warmup=2 if work.device == "cuda" else 1,
            tolerance=1e-2 if work.device == "cuda" else 1e-4,
            flops=work.flops,
            dtype=work.dtype,
            tokens=work.rows * work.seq_len,
            target=target,
        )


def ladle(work: Work, report: Report) -> None:
    report_each_loss(report)
    flags = {
        name: getattr(work, name) for name in ("device", "vocab_size", "seq_len", "d_model", "num_layers", "num_heads")
    }
    flags |= {"config": "gpt2", "train_path": work.tokens, "output_dir": work.tokens.parent / "run", "shuffle": False}
    flags |= {"global_batch_size": work.rows, "micro_batch_size": work.micro_rows, "val_fraction": 0}
    flags |= {"learning_rate": _LEARNING_RATE, "lr_scheduler": "constant", "warmup_steps": 0, "weight_decay": 0}
    flags |= {"dtype": str(work.dtype).removeprefix("torch."), "compile": work.device == "cuda"}
    run_recipe("pretrain_gpt", flags)


class PlainGPT2(nn.Module):
    """GPT-2 as one would write it. Its parameters have the recipe's names, and so draw the same initial weights."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        width, self.heads = work.d_model, work.num_heads
        self.embedding, self.positions = nn.Embedding(work.vocab_size, width), nn.Embedding(work.seq_len, width)
        self.blocks: Any = nn.ModuleList(
            nn.ModuleDict(
                {
                    "attention_norm": nn.LayerNorm(width),
                    "attention": nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "out": nn.Linear(width, width)}),
                    "ffn_norm": nn.LayerNorm(width),
                    "ffn": nn.ModuleDict({"up": nn.Linear(width, 4 * width), "out": nn.Linear(4 * width, width)}),
                }
            )
            for _ in range(work.num_layers)
        )
        self.norm = nn.LayerNorm(width)
        initialize(self, 0, lambda name: 0.02 / (math.sqrt(2 * work.num_layers) if name.endswith("out.weight") else 1))

    def forward(self, input_ids: Tensor, targets: Tensor) -> Tensor:
        x = self.embedding(input_ids) + self.positions.weight
        for block in self.blocks:
            qkv = block.attention.qkv(block.attention_norm(x))
            q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in qkv.chunk(3, dim=-1))
            x = x + block.attention.out(
                F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
            )
            x = x + block.ffn.out(F.gelu(block.ffn.up(block.ffn_norm(x)), approximate="tanh"))
        return F.cross_entropy(F.linear(self.norm(x), self.embedding.weight).flatten(0, 1), targets.flatten())


def compiled_gpt2(work: Work, report: Report) -> None:
    model = PlainGPT2(work).to(work.device)
    _plain_loop(work, model, torch.compile(model, disable=work.device == "cpu"), report)


def transformers_gpt2(work: Work, report: Report) -> None:
    from transformers import GPT2LMHeadModel

    sys.path.insert(0, str(_RECIPE))
    export = runpy.run_path(str(_RECIPE / "export.py"))
    sizes = (
        work.vocab_size,
        work.seq_len,
        work.d_model,
        work.num_layers,
        work.num_heads,
        work.num_heads,
        4 * work.d_model,
    )
    # Its default activation is the same formula, in half a dozen operations where this is one.
    options = {"activation_function": "gelu_pytorch_tanh", "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    config, weights = export["as_gpt2"](export["GPTConfig"]("gpt2", *sizes), PlainGPT2(work).state_dict(), options)
    model = GPT2LMHeadModel(config)
    model.transformer.load_state_dict({name.removeprefix("transformer."): weight for name, weight in weights.items()})
    del weights
    with fastest_matmuls(model.device, model):  # The same library as Ladle's.
        _plain_loop(work, model, partial(_transformers_loss, model), report)


def _transformers_loss(model: Any, input_ids: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model(input_ids).logits.flatten(0, 1), targets.flatten())


def _plain_loop(work: Work, model: nn.Module, loss_of: Callable[[Tensor, Tensor], Tensor], report: Report) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, (0.9, 0.95), weight_decay=0, fused=True)
    ids = torch.from_numpy(np.fromfile(work.tokens, "<u2").astype(np.int64)).to(choose_device(work.device))
    for rows in ids.unfold(0, work.seq_len + 1, work.seq_len).split(work.rows):
        total = torch.zeros((), device=work.device)
        for micro_batch in rows.split(work.micro_rows):
            with torch.autocast(work.device, torch.bfloat16, enabled=work.dtype == torch.bfloat16):
                loss = loss_of(micro_batch[:, :-1].contiguous(), micro_batch[:, 1:].contiguous())
            loss = loss * work.micro_rows / work.rows
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        report(total)


def shakespeare(bench: Bench) -> None:
    """Whole commands, imports included. The two train different models, so each must reach the loss by itself."""
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "toy.txt")
        text.write_text(builtin_text()[:20_000])
        if not bench.toy:
            text = data_file("tinyshakespeare/input.txt", "data/tinyshakespeare/input.txt of karpathy/char-rnn")
        sides = {"ladle": ladle_shakespeare, "nanogpt": nanogpt_shakespeare}
        bench.compare(
            f"Tiny Shakespeare to loss {_TARGET_LOSS}, the whole command",
            {name: partial(side, text, bench.toy) for name, side in sides.items()},
            steps=1 if bench.toy else 2,
            warmup=0,
            tolerance=0.05,
            target="10x sooner",
        )


def ladle_shakespeare(text: Path, toy: bool, report: Report) -> None:
    flags = ["--config=shakespeare", f"--train_path={text}", "--device=cpu", *["--train_steps=1"] * toy]
    while True:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, _RECIPE / "train.py", *flags, f"--output_dir={folder}"], check=True)
            loss = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
        if loss > _TARGET_LOSS and not toy:
            raise RuntimeError(f"The loss is {loss}, over {_TARGET_LOSS}.")
        report(loss)


def nanogpt_shakespeare(text: Path, toy: bool, report: Report) -> None:
    command = [sys.executable, "-m", "benchmarks.pretrain", str(text), str(1 if toy else 2000)]
    while True:
        report(float(subprocess.check_output(command, cwd=_ROOT, text=True).split()[-1]))


def nanogpt_example(text: Path, steps: int) -> float:
    """The model and settings of nanoGPT's CPU example, on transformers' GPT-2. Returns the held-out loss."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(1337)
    characters, codes = np.unique(np.frombuffer(text.read_bytes(), np.uint8), return_inverse=True)
    train, held_out = torch.from_numpy(codes).tensor_split([int(0.9 * len(codes))])
    options: dict[str, Any] = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    options |= {"n_positions": 64, "n_embd": 128, "n_layer": 4, "n_head": 4, "activation_function": "gelu"}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(characters), use_cache=False, **options))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith("bias"))  # They start at zero, so frozen they are absent.
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.ndim == ndim], "weight_decay": 0.1 * (ndim - 1)} for ndim in (1, 2)]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    for step in range(steps):
        cosine = 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - 100) / 1900)) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / 101 if step < 100 else cosine
        rows = train[torch.randint(len(train) - 64, (12, 1)) + torch.arange(65)]
        _transformers_loss(model, rows[:, :-1], rows[:, 1:]).backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    windows = held_out.unfold(0, 65, 64)
    with torch.no_grad():
        sums = [_transformers_loss(model, rows[:, :-1], rows[:, 1:]).item() * len(rows) for rows in windows.split(32)]
    return sum(sums) / len(windows)


CPU_PARTS = {"gpt2": gpt2_on_cpu, "shakespeare": shakespeare}
GPU_PARTS = {"gpt2": gpt2_on_gpu, "gpt2_profile": gpt2_profile}

if __name__ == "__main__":
    print(nanogpt_example(Path(sys.argv[1]), int(sys.argv[2])))

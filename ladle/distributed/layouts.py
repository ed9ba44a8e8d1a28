"""What `ladle doctor --distributed` trains: a tiny run of each recipe, and the ways to spread it over ranks."""

import json
import random
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

STEPS, RESUME_AFTER = 4, 2

# In float32, the layouts differ only in the order of their sums. The large epsilon keeps AdamW from magnifying that
# where a gradient is nearly 0.
_SHARED = f"--train_steps {STEPS} --dtype float32 --learning_rate 1e-3 --adam_eps 1e-4 --lr_scheduler constant"
_RECIPES = {
    "pretrain_gpt": "--train_path {text} --val_fraction 0.1 --num_layers 2 --d_model 64 --optimizer adamw "
    "--sample_tokens 0",
    "picotron_tp": "--train_path {text} --val_fraction 0.1 --hidden_size 64 --intermediate_size 128 "
    "--num_attention_heads 2 --num_key_value_heads 2 --num_hidden_layers 4",
    "sft_llama_fsdp": "--data_path {chats} --val_set_size 8 --base_model {base} --preview_tokens 0",
    "esft_deepseek_moe": "--train_dataset {chats} --val_set_size 8 --toy_steps 1 --selection all",
}
_WORDS = "the a one every rank step token weight shard sum sends holds reads saves adds waits".split()  # noqa: SIM905


@dataclass(frozen=True)
class Run:
    """A training run, whatever the layout."""

    recipe: str
    flags: str = ""

    @property
    def name(self) -> str:
        return "-".join(["one-process", self.recipe, *self.flags.replace("--", "").split()])

    @property
    def base(self) -> "Run | None":
        """The run whose exported model this one fine-tunes, so that nothing needs downloading."""
        return _LLAMA if "{base}" in _RECIPES[self.recipe] else None

    def arguments(self, folder: Path, ranks: int) -> list[str]:
        paths = {"text": folder / "text.txt", "chats": folder / "chats.jsonl", "base": folder / _LLAMA.name}
        sizes = f"--seq_len 64 --global_batch_size {_batch_size(ranks)} --micro_batch_size 2"
        evaluation = f"--eval_interval {STEPS} --eval_iters 1"
        words = f"{_SHARED} {sizes} {evaluation} {_RECIPES[self.recipe]} {self.flags}".split()
        return [word.format(**paths) for word in words]


@dataclass(frozen=True)
class Layout:
    name: str
    run: Run
    flags: str = ""
    multiple: int = 1
    """The number of ranks must be a multiple of this."""
    two_nodes: bool = False
    """Ranks that are all on one node act as two nodes."""

    def obstacle(self, ranks: int) -> str | None:
        """Why this layout cannot run here, if it cannot."""
        if ranks % self.multiple:
            return f"needs a multiple of {self.multiple} ranks"
        if "--deepspeed_config" in self.flags and not find_spec("deepspeed"):
            return "needs deepspeed"
        return None


_GPT, _LLAMA, _SFT, _ESFT = Run("pretrain_gpt"), Run("picotron_tp"), Run("sft_llama_fsdp"), Run("esft_deepseek_moe")

LAYOUTS = (
    Layout("ddp", _GPT),
    Layout("full_shard", _SFT, "--fsdp full_shard"),
    Layout("shard_grad_op", _SFT, "--fsdp shard_grad_op"),
    Layout("hybrid_shard", _SFT, "--fsdp hybrid_shard", multiple=4, two_nodes=True),
    Layout("no_shard", _SFT, "--fsdp no_shard"),
    Layout("offload", _SFT, "--fsdp full_shard,offload"),
    Layout("lora", Run("sft_llama_fsdp", "--lora_rank 4"), "--fsdp full_shard"),
    Layout("zero1", _SFT, "--deepspeed_config zero1"),
    Layout("zero2", _SFT, "--deepspeed_config zero2"),
    Layout("zero3", _SFT, "--deepspeed_config zero3"),
    Layout("tensor", _LLAMA, "--tp_size 2", multiple=2),
    Layout("pipeline", _LLAMA, "--pp_size 2", multiple=2),
    Layout("interleaved", _LLAMA, "--pp_size 2 --pp_engine interleaved", multiple=2),
    Layout("context", _LLAMA, "--cp_size 2", multiple=2),
    Layout("expert", _ESFT, "--ep_size 2", multiple=2),
    Layout("tensor_fsdp", _LLAMA, "--tp_size 2 --fsdp", multiple=4),
    Layout("tensor_pipeline", _LLAMA, "--tp_size 2 --pp_size 2", multiple=4),
    Layout("all_axes", _LLAMA, "--tp_size 2 --pp_size 2 --cp_size 2 --fsdp", multiple=8),
)


def write_data(folder: Path, ranks: int) -> None:
    """Random sentences, as one text and as prompts with answers of different lengths."""
    generator = random.Random(0)

    def sentence() -> str:
        return " ".join(generator.choices(_WORDS, k=generator.randint(1, 3)))

    count = (STEPS + 2) * _batch_size(ranks)
    (folder / "text.txt").write_text("\n".join(sentence() for _ in range(20 * count)), encoding="utf-8")
    records = ({"prompt": f"{index} {sentence()}", "completion": sentence()} for index in range(count))
    (folder / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


def _batch_size(ranks: int) -> int:
    """Enough for each rank to accumulate over several micro-batches."""
    return 6 * ranks

"""Each recipe at a tiny size, and its uninterrupted twin."""

import json
import random
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.launch import read_metrics, start_script
from tests.tiny_models import save_tiny_model
from tests.tiny_moe import save_tiny_moe

COMMON = "--device cpu --dtype float32 --train_steps 6 --global_batch_size 4 --save_interval 1 --eval_interval 3"
# For each recipe: the flag that names its data, its other flags, and those that shard it over two ranks.
RECIPES = {
    "pretrain_gpt": (
        "--train_path",
        "--d_model 16 --num_layers 2 --seq_len 16 --dropout 0.1 --sample_tokens 0",
        "--ddp_sharding_level 3",
    ),
    "sft_llama_fsdp": ("--data_path", "--seq_len 96 --val_set_size 4 --preview_tokens 0", "--fsdp full_shard"),
    "sft_llama_fsdp-zero": (
        "--data_path",
        "--seq_len 96 --val_set_size 4 --preview_tokens 0 --deepspeed_config zero3",
        "",
    ),
    "dpo": ("--data_path", "--seq_len 96 --val_set_size 4", "--fsdp full_shard"),
    "grpo": (
        "--data_path",
        "--seq_len 96 --val_set_size 4 --max_new_tokens 4 --num_generations 2 --beta 0.1 --learning_rate 1e-3",
        "--fsdp full_shard",
    ),
    "esft_deepseek_moe": ("--train_dataset", "--seq_len 96 --val_set_size 4 --top_p 0.4", "--ep_size 2"),
    "picotron_tp": ("--train_path", "--seq_len 16 --micro_batch_size 2 --pretrained", "--tp_size 2"),
}


def write_data(path, seed, pairs=False):
    draw = random.Random(seed)
    numbers = [draw.randrange(10**6) for _ in range(20)]
    chats = [
        [{"role": "user", "content": f"Echo {n}"}, {"role": "assistant", "content": f"It is {n}."}] for n in numbers
    ]
    as_chats = path.suffix == ".jsonl"
    records = [{"messages": chat} if as_chats else chat[1]["content"] for chat in chats]
    if pairs:
        records = [{"prompt": chat[:1], "chosen": chat[1:], "rejected": "No."} for chat in chats]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@dataclass
class Recipe:
    name: str
    data: Path
    flags: list
    sharded: list
    home: Path
    twins: dict = field(default_factory=dict)

    @property
    def script(self):
        return f"recipes/{self.name.removesuffix('-zero')}/train.py"

    def command(self, folder, nproc=1):
        return [*self.flags, *(self.sharded if nproc > 1 else []), "--output_dir", folder]

    def start(self, folder, *flags, nproc=1, **options):
        return start_script(self.script, *self.command(folder, nproc), *flags, nproc=nproc, **options)

    def run(self, *args, **options):
        return self.start(*args, **options).wait()

    def twin(self, nproc=1):
        """The folder of a run that nothing disturbed, and the seconds that it took."""
        if nproc not in self.twins:
            folder, started = self.home / f"twin-{nproc}", time.monotonic()
            self.run(folder, nproc=nproc).ok()
            self.twins[nproc] = folder, time.monotonic() - started
        return self.twins[nproc]

    def assert_is_twin(self, folder, nproc=1):
        twin, _ = self.twin(nproc)
        assert (folder / "finished").exists()
        for key in ("step", "loss", "grad_norm", "lr", "eval_loss", "reward", "eval_reward"):
            assert read_metrics(folder, key) == read_metrics(twin, key), key
        assert {path.name for path in twin.iterdir()} == {path.name for path in folder.iterdir()} - {"wandb"}
        (weights,) = twin.glob("*.safetensors")
        torch.testing.assert_close(load_file(folder / weights.name), load_file(weights), rtol=0, atol=0)

    def other_data(self, folder):
        return RECIPES[self.name][0], write_data(folder / f"other{self.data.suffix}", 1, pairs=self.name == "dpo")


@pytest.fixture(scope="package", params=RECIPES)
def recipe(request, tmp_path_factory):
    name, home = request.param, tmp_path_factory.mktemp(request.param)
    data_flag, flags, sharded = RECIPES[name]
    data = write_data(home / ("data.txt" if data_flag == "--train_path" else "data.jsonl"), 0, pairs=name == "dpo")
    flags = [*COMMON.split(), *flags.split(), data_flag, data]
    if name == "grpo":
        (home / "reward.py").write_text("def first_id(completion_ids): return [ids[0] / 100 for ids in completion_ids]")
        flags += ["--reward", f"{home}/reward.py:first_id"]
    if name == "esft_deepseek_moe":
        flags += ["--base_model_path", save_tiny_moe(home / "base"), "--general_dataset", data]
    elif name != "pretrain_gpt":
        flags += ["--model_name" if name == "picotron_tp" else "--base_model", save_tiny_model(home / "base")]
    return Recipe(name, data, flags, sharded.split(), home)

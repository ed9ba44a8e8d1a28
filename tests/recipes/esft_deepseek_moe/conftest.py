import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.launch import run_script
from tests.tiny_moe import save_tiny_moe


@dataclass
class Workshop:
    """A tiny DeepSeek-V2, a task, general text, and the recipe's scripts."""

    base: Path
    data: Path
    general: Path
    conversations: list

    def script(self, name, *flags, **options):
        return run_script(f"recipes/esft_deepseek_moe/{name}.py", *flags, **options)

    def train(self, folder, *flags, **options):
        common = ["--base_model_path", self.base, "--train_dataset", self.data, "--general_dataset", self.general]
        common += ["--dtype", "float32", "--device", "cpu", "--seq_len", 96, "--global_batch_size", 5]
        common += ["--train_steps", 4, "--val_set_size", 4, "--learning_rate", 1e-2, "--weight_decay", 0.1]
        return self.script("train", *common, "--adam_eps", 1e-5, "--output_dir", folder, *flags, **options)


@pytest.fixture(scope="package")
def shop(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("esft"), random.Random(0)
    numbers = [str(draw.randrange(10 ** draw.randrange(1, 9))) for _ in range(17)]
    conversations = [
        [{"role": "user", "content": f"Echo {number}"}, {"role": "assistant", "content": f"It is {number}."}]
        for number in numbers
    ]
    (folder / "task.jsonl").write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in conversations))
    (folder / "general.jsonl").write_text("".join(json.dumps({"text": f"{n} is a number"}) + "\n" for n in numbers))
    return Workshop(save_tiny_moe(folder / "base"), folder / "task.jsonl", folder / "general.jsonl", conversations)


@pytest.fixture(scope="package")
def finished(shop, tmp_path_factory):
    """A run from scoring to adapter: its folder and its result."""
    folder = tmp_path_factory.mktemp("run")
    return folder, shop.train(folder, "--save_interval", 2, "--top_p", 0.4).ok()

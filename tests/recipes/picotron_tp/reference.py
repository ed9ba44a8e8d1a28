"""Two small Llamas that divide badly, and a plain transformers loop for the recipe to equal."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from libs.data.tokens.tokenizer import ByteTokenizer
from libs.training import parse_flags
from tests.launch import load_recipe, on_ranks, read_metrics
from tests.tiny_models import assert_near, load_reference, save_tiny_model

SCRIPT = "recipes/picotron_tp/train.py"
SEQ_LEN, BATCH, STEPS, RATE = 12, 6, 10, 3e-3
# An epoch ends in a step of two rows, which leaves some ranks and micro-batches empty. So does the dev set.
TRAIN_ROWS, DEV_ROWS = 4 * BATCH + 2, BATCH + 1

_SIZES = {"vocab_size": 257, "hidden_size": 24, "intermediate_size": 35, "num_attention_heads": 6}
_SIZES |= {"num_hidden_layers": 4, "bos_token_id": 256, "eos_token_id": 256}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 8}
MODELS = {
    # Two ranks cannot share three key-value heads evenly, and three ranks have only two to share.
    "tied": _SIZES | {"num_key_value_heads": 3},
    "untied": _SIZES
    | {"num_key_value_heads": 2, "tie_word_embeddings": False, "mlp_bias": True}
    | {"rope_parameters": _LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
}


@dataclass
class Trained:
    losses: list
    norms: list
    eval_loss: float
    model: torch.nn.Module


class Bench:
    """The models and the data on disk, and what training them must give."""

    def __init__(self, folder):
        self.folder = Path(folder)
        random = np.random.default_rng(0)
        for name, rows in ("train", TRAIN_ROWS), ("dev", DEV_ROWS):
            np.save(self.folder / f"{name}.npy", random.integers(257, size=rows * SEQ_LEN + 1).astype(np.uint16))
        for name, sizes in MODELS.items():
            save_tiny_model(self.folder / name, tokenizer=ByteTokenizer().to_transformers(), **sizes)
        self._trained = {}

    def flags(self, model, output_dir, more=""):
        """`more` is a string of flags, and wins."""
        flags = {"model_name": self.folder / model, "pretrained": True, "output_dir": output_dir}
        flags |= {"train_path": self.folder / "train.npy", "dev_path": self.folder / "dev.npy", "shuffle": False}
        flags |= {"seq_len": SEQ_LEN, "global_batch_size": BATCH, "micro_batch_size": 3, "train_steps": STEPS}
        flags |= {"learning_rate": RATE, "lr_scheduler": "constant", "warmup_steps": 0, "weight_decay": 0.1}
        flags |= {"device": "cpu", "dtype": "float32"}
        return [word for key, value in flags.items() for word in (f"--{key}", str(value))] + more.split()

    def rows(self, name):
        tokens = torch.from_numpy(np.load(self.folder / f"{name}.npy").astype(np.int64))
        return tokens.unfold(0, SEQ_LEN + 1, SEQ_LEN)

    def trained(self, name):
        if name not in self._trained:
            self._trained[name] = self._train(load_reference(self.folder / name))
        return self._trained[name]

    def _train(self, model):
        groups = [
            {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
            for ndim, decay in ((2, 0.1), (1, 0.0))
        ]
        optimizer, losses, norms = torch.optim.AdamW(groups, RATE, betas=(0.9, 0.95)), [], []
        for rows in (self.rows("train").split(BATCH) * 2)[:STEPS]:
            optimizer.zero_grad()
            loss = mean_loss(model, rows)
            loss.backward()
            losses.append(loss.item())
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            optimizer.step()
        return Trained(losses, norms, mean_loss(model, self.rows("dev")).item(), model)

    def check(self, name, run, label=""):
        """The run's ten losses and norms, its evaluation and its export are the reference's."""
        expected = self.trained(name)
        for key, values in (
            ("loss", expected.losses),
            ("grad_norm", expected.norms),
            ("eval_loss", [expected.eval_loss]),
        ):
            found = read_metrics(run, key)[-len(values) :]
            np.testing.assert_allclose(found, values, rtol=1e-5, err_msg=f"{key} of {name} {label}")
        inputs = self.rows("dev")
        assert_near(load_reference(run)(inputs).logits, expected.model(inputs).logits, 1e-4, f"{name} {label}")


def mean_loss(model, rows):
    return F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


def train_each(nproc, command_lines):
    """Run the recipe once for each list of flags, all in one launch."""
    on_ranks(nproc, _train_each, nproc, command_lines)


def _train_each(nproc, command_lines):
    recipe = load_recipe("picotron_tp", "train")
    for flags in command_lines:
        try:
            recipe.train(parse_flags(recipe.Settings, flags, nproc))
        except SystemExit as stop:  # --stop_after_steps
            assert not stop.code

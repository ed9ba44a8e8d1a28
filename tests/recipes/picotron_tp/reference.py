"""Two small Llamas and a Qwen3-MoE that divide badly, and a plain transformers loop for the recipe to equal."""

import importlib
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from libs.data.tokens.tokenizer import ByteTokenizer
from libs.training.flags.parsing import parse_flags
from tests.launch import ROOT, on_ranks, read_metrics
from tests.tiny_models import assert_near, load_reference, save_tiny_model

SCRIPT = "recipes/picotron_tp/train.py"
SEQ_LEN, BATCH, STEPS, RATE = 12, 6, 10, 3e-3
# An epoch ends in a step of two rows, which leaves some ranks and micro-batches empty. So does the dev set.
TRAIN_ROWS, DEV_ROWS = 4 * BATCH + 2, BATCH + 1
EXPERTS, TOP_K, EOT = 6, 2, 256

_SIZES = {"vocab_size": 257, "hidden_size": 24, "intermediate_size": 35, "num_attention_heads": 6}
_SIZES |= {"num_hidden_layers": 4, "bos_token_id": 256, "eos_token_id": 256}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 8}
MODELS = {
    # Two ranks cannot share three key-value heads evenly, and three ranks have only two to share.
    "tied": _SIZES | {"num_key_value_heads": 3},
    "untied": _SIZES
    | {"num_key_value_heads": 2, "tie_word_embeddings": False, "mlp_bias": True}
    | {"rope_parameters": _LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    # The second layer has a plain MLP.
    "moe": _SIZES
    | {"family": "qwen3_moe", "num_key_value_heads": 2, "head_dim": 8, "mlp_only_layers": [1], "norm_topk_prob": True}
    | {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "moe_intermediate_size": 8, "router_aux_loss_coef": 0.03},
}
BALANCE_WEIGHT = 0.03 * TOP_K / 3


@dataclass
class Trained:
    losses: list
    norms: list
    eval_loss: float
    model: torch.nn.Module
    others: dict
    """The other metrics of each step, by name."""
    layer_norms: dict
    """Of the first step."""


class Bench:
    """The models and the data on disk, and what training them must give."""

    def __init__(self, folder):
        self.folder = Path(folder)
        random = np.random.default_rng(0)
        for name, rows in ("train", TRAIN_ROWS), ("dev", DEV_ROWS):
            ids = random.integers(257, size=rows * SEQ_LEN + 1).astype(np.uint16)
            np.save(self.folder / f"{name}.npy", np.where(ids % 5 == 0, EOT, ids))  # Documents of about five tokens.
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

    def trained(self, name, more=""):
        """Of the flags in `more`, only these two change the result."""
        bias_rate = float((re.findall(r"--balance_bias_rate (\S+)", more) or [0])[0])
        key = name, "--mask_documents" in more, bias_rate
        if key not in self._trained:
            self._trained[key] = self._train(load_reference(self.folder / name), *key[1:])
        return self._trained[key]

    def _train(self, model, masks_documents, bias_rate):
        groups = [
            {"params": [p for p in model.parameters() if (p.ndim > 1) == bool(decay)], "weight_decay": decay}
            for decay in (0.1, 0.0)
        ]
        optimizer, losses, norms = torch.optim.AdamW(groups, RATE, betas=(0.9, 0.95)), [], []
        routing, others, layer_norms = Routing(model), defaultdict(list), None
        for rows in (self.rows("train").split(BATCH) * 2)[:STEPS]:
            optimizer.zero_grad()
            routing.clear()
            loss = total = mean_loss(model, rows, masks_documents)
            if routing.routers and not bias_rate:
                others["balance_loss"].append((penalty := routing.balance_loss()).item())
                total = loss + penalty
            total.backward()
            losses.append(loss.item())
            layer_norms = layer_norms or norms_by_layer(model)
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            optimizer.step()
            for name, value in routing.after_step(bias_rate).items():
                others[name].append(value)
        eval_loss = mean_loss(model, self.rows("dev"), masks_documents).item()
        return Trained(losses, norms, eval_loss, model, others, layer_norms)

    def check(self, name, run, more=""):
        """The run's ten losses and norms, its evaluation and its export are the reference's."""
        expected = self.trained(name, more)
        metrics = {"loss": expected.losses, "grad_norm": expected.norms, "eval_loss": [expected.eval_loss]}
        for key, values in (metrics | expected.others).items():
            found = read_metrics(run, key)[-len(values) :]
            np.testing.assert_allclose(found, values, rtol=1e-5, err_msg=f"{key} of {name} {more}")
        for key, value in expected.layer_norms.items():
            np.testing.assert_allclose(read_metrics(run, key)[0], value, rtol=1e-5, err_msg=f"{key} of {name} {more}")
        if "--balance_bias_rate" not in more:
            inputs = self.rows("dev")
            assert_near(load_reference(run)(inputs).logits, expected.model(inputs).logits, 1e-4, f"{name} {more}")


class Routing:
    """Watches the routers of transformers' model, and gives them DeepSeek-V3's bias."""

    def __init__(self, model):
        self.routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
        self.biases = {router: torch.zeros(EXPERTS) for router in self.routers}
        self.clear()
        for router in self.routers:
            router.register_forward_hook(self._route)

    def clear(self):
        self.probabilities, self.ids = defaultdict(list), defaultdict(list)

    def _route(self, router, _, output):
        logits, weights, ids = output
        if self.biases[router].any():
            ids = (logits.softmax(1) + self.biases[router]).topk(TOP_K).indices
            weights = F.normalize(logits.softmax(1).gather(1, ids), p=1)
        self.probabilities[router].append(logits.softmax(1))
        self.ids[router].append(ids)
        return logits, weights, ids

    def balance_loss(self):
        total = 0
        for router in self.routers:
            rows = [torch.cat(parts[router]).split(SEQ_LEN) for parts in (self.probabilities, self.ids)]
            for probabilities, ids in zip(*rows, strict=True):
                shares = ids.flatten().bincount(minlength=EXPERTS) / ids.numel()
                total = total + EXPERTS * shares @ probabilities.mean(0) / len(rows[0])
        return BALANCE_WEIGHT * total

    def after_step(self, bias_rate):
        loads = [torch.cat(self.ids[router]).flatten().bincount(minlength=EXPERTS).double() for router in self.routers]
        for router, load in zip(self.routers, loads, strict=True):
            self.biases[router] += bias_rate * (load.mean() - load).sign()
        ends = {"expert_load_max": max, "expert_load_min": min} if loads else {}
        return {name: np.mean([end(load) / load.mean() for load in loads]) for name, end in ends.items()}


def norms_by_layer(model):
    layers = {f"model.layers.{index}": layer for index, layer in enumerate(model.model.layers)}
    layers |= {"model.embed_tokens": model.model.embed_tokens, "model.norm": model.model.norm}
    layers |= {} if model.config.tie_word_embeddings else {"lm_head": model.lm_head}
    return {
        f"{kind}/{name}": torch.cat([part(p).flatten() for p in layer.parameters()]).norm().item()
        for name, layer in layers.items()
        for kind, part in (("grad_norm", lambda p: p.grad), ("weight_norm", lambda p: p))
    }


def mean_loss(model, rows, masks_documents=False):
    """With `masks_documents`, each document goes through the model alone."""
    inputs = [rows[:, :-1]]
    if masks_documents:
        cuts = [(row[1:] == EOT).nonzero().flatten() + 1 for row in inputs[0]]
        inputs = [part[None] for row, at in zip(inputs[0], cuts, strict=True) for part in row.tensor_split(at)]
    logits = torch.cat([model(part).logits.flatten(0, 1) for part in inputs])
    return F.cross_entropy(logits, rows[:, 1:].flatten())


def train_each(nproc, command_lines):
    """Run the recipe once for each list of flags, all in one launch."""
    on_ranks(nproc, _train_each, nproc, command_lines)


def _train_each(nproc, command_lines):
    sys.path.insert(0, str((ROOT / SCRIPT).parent))  # torch.compile imports the recipe's modules again, by name.
    recipe = importlib.import_module("train")
    for flags in command_lines:
        try:
            recipe.train(parse_flags(recipe.Settings, flags, nproc))
        except SystemExit as stop:  # --stop_after_steps
            assert not stop.code

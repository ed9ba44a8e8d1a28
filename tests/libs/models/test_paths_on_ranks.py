"""The stock path and the mixers under each engine, when the ranks hold different numbers of sequences."""

import copy
import importlib.util
import json
from functools import cache

import numpy as np
import pytest
import torch

from libs.data import Batch
from libs.data.forest import Branch, Forest
from libs.finetuning import FinetuneSettings, build_engine
from libs.kernels import Kernels
from libs.models import CausalLM
from libs.models.lora import Lora, add_lora, initial_value
from libs.parallel import Mesh, allocate, fill
from tests.launch import on_ranks
from tests.tiny_families import family_model
from tests.tiny_models import assert_near, random_branches, reference_loss, tiny_model

ZAMBA2 = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]}
ZAMBA2 |= {"n_mamba_heads": 2, "mamba_d_state": 8, "chunk_size": 16, "adapter_rank": 2}
MODELS = {
    "stock": lambda: tiny_model("bloom"),
    "mixers": lambda: family_model("qwen3_5", text_only=True),
    "convolutions": lambda: family_model("lfm2"),
    "blocks with tied weights": lambda: tiny_model("zamba2", **ZAMBA2),
    "shared keys": lambda: family_model("gemma4", text_only=True),
}
# Much longer than the others, so that one rank's mixers run on two batches of sequences.
LONG = Branch(np.arange(200) % 97 + 3, np.ones(200, dtype=bool))
BRANCHES = [*random_branches(count=7), LONG]
TRAINED = sum(int(branch.trained[1:].sum()) for branch in BRANCHES)
# Each rank's two micro-batches. The second rank has fewer sequences, and then none.
SHARES = [[BRANCHES[4:], BRANCHES[:3]], [BRANCHES[3:4], []]]
# An epsilon far above the gradients makes Adam's step proportional to the gradient.
FLAGS = {"learning_rate": 1.0, "adam_eps": 10.0, "weight_decay": 0.0, "grad_clip": 1e9, "dtype": "float32"}
LORA = Lora(rank=2, alpha=4)


def reader(reference, model):
    shapes, weights = {name: p.shape for name, p in model.named_parameters()}, reference.state_dict()

    def read(name, slices):
        if ".lora_" in name:  # B starts at zero, which would leave A without a gradient.
            return initial_value(name.replace("lora_B", "lora_A"), shapes[name], seed=0)[slices]
        return weights[name.replace(".base_layer", "")][slices]

    return read


_PROBED = {}


def build(name, lora):
    if name not in _PROBED:
        reference = MODELS[name]()
        _PROBED[name] = reference, CausalLM(reference.config, Kernels("torch"), seq_len=256)
    reference, model = copy.deepcopy(_PROBED[name])
    for key, buffer in model.named_buffers():
        buffer.copy_(reference.get_buffer(key))
    if lora:
        add_lora(model, LORA)
    return reference, model, reader(reference, model)


def one_step_of_each(cases):
    mesh, results = Mesh.from_env("cpu"), []
    batch = Batch([{"forest": Forest.of(part)} for part in SHARES[mesh.rank]], TRAINED, len(BRANCHES), 0)
    for name, lora, flags in cases:
        _, model, read = build(name, lora)
        engine = build_engine(model, read, FinetuneSettings(**(FLAGS | flags)), mesh)
        engine.accumulate(batch)
        loss = engine.update()["loss"]
        results.append((loss, {key: weight.clone() for key, weight in engine.weights()}))
    return results


@cache
def plain_step(name, lora):
    """The loss, and each trained weight before and after the step, from transformers and peft."""
    from peft import LoraConfig, inject_adapter_in_model

    reference, model, read = build(name, lora)
    if lora:
        config = LoraConfig(r=2, lora_alpha=4, target_modules=model.peft_config["default"].target_modules)
        reference = inject_adapter_in_model(config, MODELS[name]())
        allocate(reference, torch.device("cpu"))
        with torch.no_grad():
            fill(reference, read)
    loss = reference_loss(reference, BRANCHES) / TRAINED
    loss.backward()
    trained = {key: p for key, p in reference.named_parameters() if p.requires_grad}
    steps = {key: 0 * p if p.grad is None else -p.grad / (p.grad.abs() + 10.0) for key, p in trained.items()}
    return loss.detach(), {key: (p.detach(), steps[key]) for key, p in trained.items()}


def check(cases):
    _PROBED.clear()  # It would be pickled for the ranks.
    for case, (loss, weights) in zip(cases, on_ranks(2, one_step_of_each, cases)[0], strict=True):
        expected_loss, expected = plain_step(*case[:2])
        assert_near(torch.tensor(loss), expected_loss, name=str(case))
        steps = torch.cat([(weights[key] - before).flatten() for key, (before, _) in expected.items()])
        assert_near(steps, torch.cat([step.flatten() for _, step in expected.values()]), 1e-4, str(case))


def test_fsdp_gives_the_stock_path_the_plain_loops_step():
    check([("stock", False, {})])


@pytest.mark.slow
def test_ddp_and_fsdp_give_every_path_the_plain_loops_step():
    layouts = [{"fsdp": None}, {}, {"fsdp": "shard_grad_op"}, {"activation_checkpointing": True}]
    check([(name, lora, flags) for name in MODELS for lora in (False, True) for flags in layouts])


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
def test_zero_gives_every_path_the_plain_loops_step(tmp_path):
    layouts = []
    for stage in (1, 2, 3):
        zero = {"stage": stage} | ({"stage3_param_persistence_threshold": 0} if stage == 3 else {})
        (tmp_path / f"{stage}.json").write_text(json.dumps({"zero_optimization": zero}))
        layouts.append({"deepspeed_config": str(tmp_path / f"{stage}.json")})
    names = [name for name in MODELS if name != "blocks with tied weights"]  # Only FSDP2 treats those differently.
    check([(name, lora, flags) for name in names for lora in (False, True) for flags in layouts])

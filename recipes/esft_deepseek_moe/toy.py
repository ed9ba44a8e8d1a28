"""The default base model: DeepSeek-V2's architecture at 2 million parameters, briefly pretrained and then cached."""

import logging
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from libs.data import Branch, Forest, builtin_text, cache_entry, corpora_of, train_bpe
from libs.errors import UserError
from libs.finetuning import ModelSource
from libs.kernels import Kernels
from libs.models import ExpertAdapter, ExpertConfig, MoeLM, Pretrained, balance_loss, export_model
from libs.parallel import Mesh
from libs.training import TrainSettings, build_optimizer

logger = logging.getLogger(__name__)

DEFAULT_STEPS = 100
HELD_OUT_CHARS = 32_000
"""The toy never sees this many characters at the end of the built-in text, so they can measure forgetting."""

_WINDOW, _WINDOWS_IN_A_STEP = 192, 8
_LEARNING_RATE, _BALANCE_WEIGHT = 8e-3, 0.01
_ARCHITECTURE: dict[str, Any] = {
    "vocab_size": 2048,
    "hidden_size": 96,
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "intermediate_size": 192,
    "n_routed_experts": 16,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 4.0,
    "n_shared_experts": 1,
    "moe_intermediate_size": 96,
    "num_attention_heads": 2,
    "kv_lora_rank": 48,
    "q_lora_rank": None,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "max_position_embeddings": 8192,
}


def open_base(path: str | None, mesh: Mesh, toy_steps: int = DEFAULT_STEPS, weights: bool = True) -> ModelSource:
    """The model or the adapter at `path`, or the toy model if that is None."""
    with mesh.main_first():  # Rank 0 downloads or pretrains the model, and the others then find it in the cache.
        if path is None:
            logger.info("The base model is a toy, which shows the pipeline only. Give a real one as --base_model_path.")
            torch.set_num_threads(1)  # The toy is so small that threads would mostly wait for each other.
        try:
            return ModelSource.open(path or toy_folder(toy_steps), weights=weights)
        except UserError as error:
            if "--trust_remote_code" not in str(error):
                raise
    raise UserError(
        f"{path} needs its own Python code. This recipe takes only models that are built into transformers."
    )


def toy_folder(steps: int) -> Path:
    """The folder of the cached toy model. If several ranks call this at once, one pretrains and the others wait."""
    key = [_ARCHITECTURE, steps, _WINDOW, _WINDOWS_IN_A_STEP, _LEARNING_RATE, _BALANCE_WEIGHT, sys.version]
    return cache_entry("toy-moe", key, lambda folder: _pretrain(folder, steps))


def _pretrain(folder: Path, steps: int) -> None:
    from transformers import DeepseekV2Config, DeepseekV2ForCausalLM
    from transformers.utils.logging import disable_progress_bar

    if steps:  # A dry run asks for 0 steps, because it needs only the model's shapes.
        logger.info("Pretraining a toy base model for %d steps on Python's own documentation and source.", steps)
    tokenizer = train_bpe(corpora_of(None), _ARCHITECTURE["vocab_size"])
    tokens = np.array(tokenizer.encode(builtin_text()[:-HELD_OUT_CHARS]))
    config = DeepseekV2Config(**_ARCHITECTURE, bos_token_id=None, eos_token_id=tokenizer.eot_id)
    disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        DeepseekV2ForCausalLM(config).save_pretrained(folder / "untrained")

    # Pretraining is ESFT with everything selected.
    untrained = Pretrained(folder / "untrained")
    model = MoeLM(config, Kernels("torch"), seq_len=_WINDOW)
    everything = {layer: list(range(count)) for layer, count in model.expert_counts.items()}
    model.select(ExpertConfig(experts=everything, shared_experts=True, non_expert_modules=True))
    model.load(untrained, torch.device("cpu"))
    optimizer = build_optimizer(model, TrainSettings(optimizer="muon", learning_rate=_LEARNING_RATE))
    starts = np.random.default_rng(0).integers(len(tokens) - _WINDOW, size=(steps, _WINDOWS_IN_A_STEP))
    for step in range(steps):
        forest = Forest.of([Branch(tokens[at : at + _WINDOW], np.ones(_WINDOW, bool)) for at in starts[step]])
        with model.recording() as routes:
            loss = model(forest) / forest.target_counts.sum()
        optimizer.zero_grad()
        (loss + _BALANCE_WEIGHT * balance_loss(routes, forest) / _WINDOWS_IN_A_STEP).backward()
        for group in optimizer.param_groups:
            group["lr"] = _LEARNING_RATE * min(1, (step + 1) / 10, 2 * (1 - step / steps))
        optimizer.step()
        if (step + 1) % 20 == 0:
            logger.info("toy step %d/%d  loss %.3f", step + 1, steps, loss.item())

    trained = ExpertAdapter("toy", {n: p.detach() for n, p in model.named_parameters() if p.requires_grad}, folder)
    export_model(untrained, trained.merged(untrained), folder, tokenizer=tokenizer.to_transformers())
    shutil.rmtree(untrained.folder)
    (folder / "README.md").unlink()  # The model card would call the untrained model a base.

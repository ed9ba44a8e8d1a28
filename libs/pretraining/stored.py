"""Stored models: checking that a run's model is the one that a recipe builds, and running an exported model."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from libs.data import Branch, Forest
from libs.data.forest import branch_of_tokens
from libs.errors import UserError
from libs.kernels import DocumentMask, Kernels
from libs.models import CausalLM, Pretrained
from libs.models.weights import weight_reader
from libs.parallel import allocate, fill
from libs.pretraining.attention import ForestMask
from libs.training import migrate, read_run_file
from libs.training.checkpoints.checkpoint import CHECKPOINTS, Checkpoint
from libs.training.checkpoints.checksums import changed_files

logger = logging.getLogger(__name__)


def require_own_model(recipe: Path, run_dir: Path, checkpoint: Checkpoint | None = None) -> None:
    """Refuse a run that another recipe trained with other model code. Its weights would fit, and give other logits."""
    stamp = read_run_file(run_dir)[1] if (run_dir / "run.yaml").is_file() else {}
    code = checkpoint.run_state.get("code", {}) if checkpoint else {"model.py": stamp.get("model_code")}
    names = [name for name in ("model.py", "experts.py") if code.get(name)]
    known = {name: str(code[name]) for name in names if code[name] not in migrate.RELEASED_MODELS}
    if not (changed := " and ".join(changed_files(recipe, known))):
        return
    if stamp.get("recipe_folder", stamp.get("recipe")) not in (str(recipe), recipe.name):
        raise UserError(
            f"{run_dir} was trained with another {changed} than the one in {recipe}, so this script may compute "
            f"another model. Use the scripts of the recipe that trained it: {stamp.get('recipe_folder', 'its copy')}."
        )
    logger.warning("%s has changed since %s was trained, so the model may not be the same.", changed, run_dir)


def is_exported(path: str) -> bool:
    """Whether `path` is a transformers folder, other than a run that still has its checkpoints."""
    return (Path(path).expanduser() / "config.json").is_file() and not (Path(path).expanduser() / CHECKPOINTS).is_dir()


class Exported(nn.Module):
    """A transformers model of any family, which takes micro-batches as a pretraining recipe's model does."""

    def __init__(self, base: Pretrained, kernels: Kernels, dtype: torch.dtype, seq_len: int) -> None:
        super().__init__()
        self.model = CausalLM(
            base.config, kernels, dtype=dtype, seq_len=seq_len, trust_remote_code=base.trust_remote_code
        )
        read = weight_reader(self.model, base)
        self.model.requires_grad_(False).cast_frozen()
        allocate(self.model, kernels.device)
        fill(self.model, read)

    def forward(
        self,
        input_ids: Tensor,
        targets: Tensor,
        documents: DocumentMask | None = None,
        log_probs: bool = False,
        **_: Any,
    ) -> Tensor:
        if isinstance(documents, ForestMask):
            forest, places = _merged(documents.forest)
        else:
            starts = documents.segments[1:, 0] if documents else len(input_ids)
            parts = np.split(input_ids.flatten().cpu().numpy(), starts)
            forest = Forest.of([Branch(ids, np.zeros(0, bool)) for ids in parts], share_prefixes=False)
            places = torch.arange(len(forest))
        forest, places = forest.to(input_ids.device), places.to(input_ids.device)
        (scored,) = torch.where(targets.flatten() >= 0)
        values = torch.zeros(targets.numel(), device=targets.device)
        if len(scored):
            positions, ascending = places[scored].sort(stable=True)
            scored, owners = scored[ascending], branch_of_tokens(forest)[positions]
            order = owners.argsort(stable=True)  # A forest lists its trained tokens branch after branch.
            wanted: dict[str, Any] = {"target_positions": positions, "target_ids": targets.flatten()[scored]}
            forest = replace(
                forest,
                **wanted,
                target_counts=torch.ones_like(scored),
                trained_targets=order,
                trained_branches=owners[order],
            )
            values[scored[order]] = self.model(forest, "log_probs")
        return values.view_as(targets) if log_probs else -values.sum()


def _merged(forest: Forest) -> tuple[Forest, Tensor]:
    """`forest` with all common prefixes shared, and each of its tokens' place there.

    A question's last token comes once for each choice, because a recipe's model takes one target for a position.
    """
    paths, places = forest.branch_mask().nonzero()[:, 1], torch.empty_like(forest.input_ids)
    sequences = forest.input_ids[paths].split(forest.branch_lengths.tolist())
    merged = Forest.of([Branch(ids.numpy(), np.zeros(0, bool)) for ids in sequences])
    places[paths] = merged.branch_mask().nonzero()[:, 1]
    return merged, places

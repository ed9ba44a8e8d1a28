"""Applying --activation_checkpointing, --activation_offload and --compile to a model's blocks."""

import logging
from collections.abc import Iterable

from torch import nn

from libs.errors import UserError
from libs.models import CausalLM
from libs.models.tiling import tile_token_wise_modules
from libs.parallel import optimize_blocks
from libs.parallel.mesh import keep_freed_memory
from libs.training import ChatTrainSettings

logger = logging.getLogger(__name__)


def prepare_blocks(model: CausalLM, settings: ChatTrainSettings, units: Iterable[nn.Module] = ()) -> None:
    """Change `model` in place, as those flags ask. `units` are the modules that FSDP2 will gather one at a time."""
    if settings.activation_offload:
        _tile(model, units)
    optimize_blocks(
        model.blocks,
        activation_checkpointing=settings.activation_checkpointing,
        compile=settings.compile,
        activation_offload=settings.activation_offload,
    )


def _tile(model: CausalLM, units: Iterable[nn.Module]) -> None:
    tiled, on_gpu = tile_token_wise_modules(model), model.kernels.device.type == "cuda"
    inside = {part for module in tiled for part in module.modules() if part is not module}
    if inside.intersection(units):
        raise UserError(
            "--activation_offload does not work with a --fsdp_wrap class that is inside the MLP or the attention. "
            "Leave out --fsdp_wrap, so that whole blocks are gathered."
        )
    if not (tiled or on_gpu):
        raise UserError(
            "--activation_offload would have no effect. Without a GPU it only runs the MLP in tiles, and this "
            f"{model.config.model_type} model runs transformers' own forward, which cannot be tiled. Leave it out."
        )
    if not on_gpu:
        keep_freed_memory(largest_mib=8)  # A tile's tensors are reused. Those of a long row go back to the system.
    moved = "go to host memory" if on_gpu else "stay where they are, because there is no GPU to move them from"
    tiles = "MLPs and norms run in tiles" if tiled else "nothing runs in tiles on the stock path"
    logger.info("--activation_offload: %s, and the blocks' inputs %s.", tiles, moved)

"""Make a model ready to train as the flags ask: wrap its blocks, shard it, load its weights, give it an optimizer."""

import logging
from collections.abc import Iterable

from torch import nn

from libs.errors import UserError
from libs.finetuning.settings import FinetuneSettings
from libs.models import CausalLM
from libs.models.images.tower import tower_blocks
from libs.models.tiling import tile_token_wise_modules
from libs.models.weight_files import WeightReader
from libs.parallel import Mesh, data_parallel, fill, optimize_blocks
from libs.parallel.mesh import keep_freed_memory
from libs.training import ChatTrainSettings, Engine, TorchEngine, ZeroEngine, build_optimizer
from libs.training.zero.config import zero_config

logger = logging.getLogger(__name__)


def build_engine(model: CausalLM, read: WeightReader, settings: FinetuneSettings, mesh: Mesh) -> Engine:
    """The engine that trains `model` on one process, or with DDP, FSDP2 or DeepSpeed ZeRO.

    `model` and `read` come from `ModelSource.build`. The model is still on the meta device. It is sharded first, and
    then each rank reads only its own slices of the weights, so no rank needs memory for the whole model.
    """
    units = model.modules_of_class(settings.fsdp_wrap) if settings.fsdp_wrap else model.blocks
    prepare_blocks(model, settings, units)
    if settings.deepspeed_file:
        return ZeroEngine(model, read, zero_config(settings.deepspeed_file, settings, mesh), settings, mesh)

    parallel = data_parallel(model, units, mesh, settings.sharding, settings.compute_dtype, offload=settings.offload)
    if not settings.dry_run:
        fill(model, read)
        model.settle()
    return TorchEngine(parallel, build_optimizer(model, settings), settings, mesh)


def prepare_blocks(model: CausalLM, settings: ChatTrainSettings, units: Iterable[nn.Module] = ()) -> None:
    """Apply --activation_checkpointing, --activation_offload and --compile to `model`, in place.

    `units` are the modules that FSDP2 will gather one at a time.
    """
    if settings.activation_offload:
        _tile(model, units)
    if model.tower is not None:
        optimize_blocks(tower_blocks(model.tower), activation_checkpointing=settings.activation_checkpointing)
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

"""Shard a model as the flags ask, load its weights, and give it an optimizer."""

from libs.finetuning.blocks import prepare_blocks
from libs.finetuning.settings import FinetuneSettings
from libs.finetuning.source import WeightReader
from libs.models import CausalLM
from libs.parallel import Mesh, data_parallel, fill
from libs.training import Engine, TorchEngine, ZeroEngine, build_optimizer
from libs.training.zero.config import zero_config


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

"""Settings, the optimizer step, schedules, checkpoints and metrics: what every training loop would repeat."""

from libs.training.chat_flags import ChatFlags, ChatTrainSettings
from libs.training.checkpoint import Checkpoint, open_checkpoint
from libs.training.engine import Engine, Loss, TorchEngine, model_loss
from libs.training.flags import Flags, OriginalFlags, parse_flags
from libs.training.optimizers import Muon, WholeMatrices, build_optimizer
from libs.training.run import Run
from libs.training.schedule import Schedule
from libs.training.script import main
from libs.training.settings import ComputeType, ExportType, KernelChoice, TrainSettings, choose_dtype

__all__ = [
    "ChatFlags",
    "ChatTrainSettings",
    "Checkpoint",
    "ComputeType",
    "Engine",
    "ExportType",
    "Flags",
    "KernelChoice",
    "Loss",
    "Muon",
    "OriginalFlags",
    "Run",
    "Schedule",
    "TorchEngine",
    "TrainSettings",
    "WholeMatrices",
    "build_optimizer",
    "choose_dtype",
    "main",
    "model_loss",
    "open_checkpoint",
    "parse_flags",
]

"""Settings, the optimizer step, schedules, checkpoints and metrics: what every training loop would repeat."""

from libs.training.checkpoints.average import Average, AverageFlags
from libs.training.checkpoints.checkpoint import Checkpoint, open_checkpoint
from libs.training.checkpoints.final_model import verify_model
from libs.training.engine import Engine
from libs.training.evaluation import evaluated_batches, group_log_probs, mean_loss, with_progress
from libs.training.flags.chat import ChatFlags, ChatTrainSettings
from libs.training.flags.compute import ComputeFlags
from libs.training.flags.parsing import Flags, OriginalFlags
from libs.training.flags.script import main
from libs.training.flags.settings import ComputeType, ExportType, TrainSettings, choose_dtype
from libs.training.fp8 import use_fp8
from libs.training.held_out import held_out_batches, require_training_data
from libs.training.loss import Loss, model_loss, per_example, per_token
from libs.training.optimizers import WholeMatrices, build_optimizer
from libs.training.planning.dry_run import print_plan
from libs.training.run.file import read_run_file
from libs.training.run.folder import new_folder
from libs.training.run.kind import open_checkpoint_of
from libs.training.run.metrics import perplexity
from libs.training.run.run import Run
from libs.training.run.summary import count_parameters
from libs.training.schedule import Schedule
from libs.training.torch_engine import TorchEngine
from libs.training.zero.engine import ZeroEngine

__all__ = [
    "Average",
    "AverageFlags",
    "ChatFlags",
    "ChatTrainSettings",
    "Checkpoint",
    "ComputeFlags",
    "ComputeType",
    "Engine",
    "ExportType",
    "Flags",
    "Loss",
    "OriginalFlags",
    "Run",
    "Schedule",
    "TorchEngine",
    "TrainSettings",
    "WholeMatrices",
    "ZeroEngine",
    "build_optimizer",
    "choose_dtype",
    "count_parameters",
    "evaluated_batches",
    "group_log_probs",
    "held_out_batches",
    "main",
    "mean_loss",
    "model_loss",
    "new_folder",
    "open_checkpoint",
    "open_checkpoint_of",
    "per_example",
    "per_token",
    "perplexity",
    "print_plan",
    "read_run_file",
    "require_training_data",
    "use_fp8",
    "verify_model",
    "with_progress",
]

"""What the pretraining recipes share: the flags of their data, and the evaluation of a stored model."""

from libs.pretraining.evaluation import EvaluateTokensFlags, print_loss, validation_batches
from libs.pretraining.inspection import show_step
from libs.pretraining.settings import PretrainSettings

__all__ = ["EvaluateTokensFlags", "PretrainSettings", "print_loss", "show_step", "validation_batches"]

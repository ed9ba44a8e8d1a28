"""What the pretraining recipes share: the flags of their data, attention, and evaluating and sampling a model."""

from libs.pretraining.attention import Attend, for_export
from libs.pretraining.choices import Choices
from libs.pretraining.evaluation import EvaluateTokensFlags, evaluate_exported, evaluate_model
from libs.pretraining.inspection import show_step
from libs.pretraining.sampling import SampleFlags, print_sample, sample_text
from libs.pretraining.settings import PretrainSettings
from libs.pretraining.stored import is_exported, require_own_model

__all__ = [
    "Attend",
    "Choices",
    "EvaluateTokensFlags",
    "PretrainSettings",
    "SampleFlags",
    "evaluate_exported",
    "evaluate_model",
    "for_export",
    "is_exported",
    "print_sample",
    "require_own_model",
    "sample_text",
    "show_step",
]

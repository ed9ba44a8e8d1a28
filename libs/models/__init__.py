"""Loading, patching and exporting transformers models. transformers is imported at first use."""

from libs.models.causal_lm import CausalLM
from libs.models.export import export_model, export_trained
from libs.models.generate import generate
from libs.models.lora import Adapter, Lora, add_lora
from libs.models.pretrained import Pretrained
from libs.models.vocabulary import add_special_tokens, require_trained_tokens
from libs.models.weights import weight_reader

__all__ = [
    "Adapter",
    "CausalLM",
    "Lora",
    "Pretrained",
    "add_lora",
    "add_special_tokens",
    "export_model",
    "export_trained",
    "generate",
    "require_trained_tokens",
    "weight_reader",
]

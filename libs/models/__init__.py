"""Loading, patching and exporting transformers models. transformers itself is imported only when it is needed."""

from libs.models.causal_lm import CausalLM
from libs.models.esft.adapter import AdapterOrigin, ExpertAdapter, write_adapter_weights
from libs.models.esft.heat_map import draw_heat_map
from libs.models.esft.selection import ExpertConfig, ExpertScores
from libs.models.export.card import note_average, write_model_card
from libs.models.export.hub import HubRepository
from libs.models.export.model import export_model, export_new_model
from libs.models.export.trained import export_trained
from libs.models.lora import Adapter
from libs.models.moe.mixture import balance_loss
from libs.models.moe.model import MoeLM
from libs.models.moe.routing import score_experts
from libs.models.pretrained import Pretrained
from libs.models.vocabulary import require_same_tokenizer

__all__ = [
    "Adapter",
    "AdapterOrigin",
    "CausalLM",
    "ExpertAdapter",
    "ExpertConfig",
    "ExpertScores",
    "HubRepository",
    "MoeLM",
    "Pretrained",
    "balance_loss",
    "draw_heat_map",
    "export_model",
    "export_new_model",
    "export_trained",
    "note_average",
    "require_same_tokenizer",
    "score_experts",
    "write_adapter_weights",
    "write_model_card",
]

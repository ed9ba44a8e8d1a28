"""What every fine-tuning recipe needs: flags for the model, LoRA and sharding; loading; the engine; exporting."""

from libs.finetuning.engine import build_engine
from libs.finetuning.frozen import load_frozen
from libs.finetuning.settings import FinetuneSettings
from libs.finetuning.source import ModelSource

__all__ = ["FinetuneSettings", "ModelSource", "build_engine", "load_frozen"]

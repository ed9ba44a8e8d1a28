"""What every fine-tuning recipe needs: flags for the model, LoRA and sharding; loading; the engine; exporting."""

from libs.finetuning.balance import with_balance_loss
from libs.finetuning.dropout import disable_dropout
from libs.finetuning.engine import build_engine, prepare_blocks
from libs.finetuning.evaluation import preview, reload_split
from libs.finetuning.export import ExportFlags, run_export
from libs.finetuning.frozen import load_frozen
from libs.finetuning.inspection import flags_without_effect_on_data, show_data
from libs.finetuning.plan import plan_finetuning
from libs.finetuning.positions import max_positions, warn_if_too_long
from libs.finetuning.reference.pairs import with_reference
from libs.finetuning.reference.swap import InitialWeights
from libs.finetuning.reward_model import open_rewards
from libs.finetuning.rewarding import (
    EpisodeFlags,
    RewardFlags,
    completion_rows,
    episode_columns,
    held_out_prompts,
    held_out_reward,
    sampling_for,
)
from libs.finetuning.sampler import Server
from libs.finetuning.settings import FinetuneSettings
from libs.finetuning.setup import Finetuning
from libs.finetuning.source import ModelSource
from libs.finetuning.talk import TalkFlags, run_chat
from libs.finetuning.teacher import TeacherSettings

__all__ = [
    "EpisodeFlags",
    "ExportFlags",
    "FinetuneSettings",
    "Finetuning",
    "InitialWeights",
    "ModelSource",
    "RewardFlags",
    "Server",
    "TalkFlags",
    "TeacherSettings",
    "build_engine",
    "completion_rows",
    "disable_dropout",
    "episode_columns",
    "flags_without_effect_on_data",
    "held_out_prompts",
    "held_out_reward",
    "load_frozen",
    "max_positions",
    "open_rewards",
    "plan_finetuning",
    "prepare_blocks",
    "preview",
    "reload_split",
    "run_chat",
    "run_export",
    "sampling_for",
    "show_data",
    "warn_if_too_long",
    "with_balance_loss",
    "with_reference",
]

"""This recipe's flags, and the translation of the Picotron tutorial script's."""

import logging
import os
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from layout import Layout, data_parallel_size
from libs.parallel import PipelineEngine, launched_world_size
from libs.training import OriginalFlags, TrainSettings

logger = logging.getLogger(__name__)

SMALL_LLAMA = {
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}


class TutorialFlags(OriginalFlags):
    """The tutorial's other flags are Ladle's too, with the same meaning."""

    run_name: str | None = None
    """The W&B run is called RUN_NAME_DP(a)-PP(b)-TP(c)-Rank(r)."""
    use_wandb: bool = False
    """Log to the W&B project picotron_tutorial, unless --wandb_project names another."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project."""
    omp_num_threads: PositiveInt | None = None
    """The same as --cpu_threads."""
    tokenizers_parallelism: bool | None = None
    """Whether the tokenizers library may use several threads."""
    tp_size: PositiveInt = 1
    """Ranks that split each weight matrix."""
    pp_size: PositiveInt = 1
    """Ranks that split the layers."""
    cp_size: PositiveInt = 1
    """Ranks that split each sequence."""

    # The project and the sizes keep their names. They are here because the W&B run's name depends on them.
    renames = {name: name for name in ("wandb_project", "tp_size", "pp_size", "cp_size")}
    renames |= {"omp_num_threads": "cpu_threads"}

    def translate(self, world_size: int) -> dict[str, Any]:
        values = super().translate(world_size)
        if self.tokenizers_parallelism is not None:
            os.environ["TOKENIZERS_PARALLELISM"] = str(self.tokenizers_parallelism).lower()
        if self.use_wandb:
            values.setdefault("wandb_project", "picotron_tutorial")
        if self.run_name and "wandb_project" not in values:  # The script takes it, so it is not refused.
            logger.warning("--run_name has no effect without --use_wandb. The run's folder is --output_dir.")
        elif self.use_wandb or self.run_name:
            dp = max(1, world_size // (self.pp_size * self.cp_size * self.tp_size))
            rank = (self.pp_size - 1) * self.cp_size * self.tp_size  # The last stage's first rank logs.
            grid = f"DP({dp})-PP({self.pp_size})-TP({self.tp_size})-Rank({rank})"
            values["wandb_run_name"] = f"{self.run_name or 'default_run'}_{grid}"
        return values


class Settings(TrainSettings):
    model_name: str | None = None
    """A Llama on the Hub or in a folder. It gives the architecture and the tokenizer."""
    pretrained: bool = False
    """Start from --model_name's weights instead of random ones."""
    trust_remote_code: bool = False
    """Let a tokenizer that comes with Python code run it."""
    architecture: dict[str, Any] | None = SMALL_LLAMA
    """Without --model_name: the model, as keys of transformers' LlamaConfig."""
    num_hidden_layers: PositiveInt | None = None
    """Replaces the model's number of layers."""
    num_attention_heads: PositiveInt | None = None
    """Replaces the model's number of query heads, and so their size."""
    num_key_value_heads: PositiveInt | None = None
    """Replaces the model's number of key-value heads."""
    hidden_size: PositiveInt | None = None
    """Replaces the model's width, and so the size of its heads."""
    intermediate_size: PositiveInt | None = None
    """Replaces the width of the model's MLP."""
    vocab_size: PositiveInt | None = None
    """Replaces the model's vocabulary size. If neither says, it is the tokenizer's."""
    tie_word_embeddings: bool | None = None
    """Replaces the model's choice of whether the head shares the embedding's weight."""

    train_path: str | None = None
    """Text, records or token files: a file, folder or glob, or a mix (a:0.7,b:0.3). By default, built-in text."""
    tokenizer: str | None = None
    """By default --model_name's, else the token files' own, else bytes. Also bpe, r50k_base, a Hub name, a folder."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Without --dev_path, evaluate on this share of the training data, held out from its end."""
    text_column: str = "text"
    """The field of a record that holds its text."""
    skip_bad_records: bool = False
    """Count unreadable records and go on, instead of refusing the file."""

    tp_size: PositiveInt = 1
    """Ranks that split each weight matrix. It must divide the query heads; keep it within a node."""
    pp_size: PositiveInt = 1
    """Ranks that split the layers."""
    cp_size: PositiveInt = 1
    """Ranks that split each sequence."""
    dp_size: PositiveInt | None = None
    """Ranks that split the batch; by default, what the other sizes leave. --dry_run takes any."""
    fsdp: bool = False
    """Shard weights, gradients and optimizer state over the data- and context-parallel ranks, with FSDP2."""
    pp_engine: PipelineEngine = "1f1b"
    """The order of the micro-batches' passes. afab needs the most memory; interleaved idles least and sends most.
    With one stage, each is plain accumulation."""
    pp_chunks: Annotated[int, Field(ge=2)] = 2
    """Stages on each rank of an interleaved pipeline."""
    cpu_threads: PositiveInt | None = None
    """Threads for each rank's work on the CPU; by default OMP_NUM_THREADS."""

    learning_rate: PositiveFloat = 3e-4
    """The schedule's peak. For the small built-in model it defaults to 3e-3."""

    alternatives = (*TrainSettings.alternatives, (("model_name",), ("architecture",)))
    originals = {"tutorial": TutorialFlags}
    free_on_resume = TrainSettings.free_on_resume | {
        *("tp_size", "pp_size", "cp_size", "dp_size", "fsdp", "pp_engine", "pp_chunks", "cpu_threads"),
        *("train_path", "tokenizer", "text_column", "skip_bad_records", "trust_remote_code"),
    }

    @model_validator(mode="before")
    @classmethod
    def _small_model_learns_faster(cls, values: dict[str, Any]) -> dict[str, Any]:
        is_small = not any(values.get(name) for name in ("model_name", "architecture", "hidden_size"))
        return {"learning_rate": 3e-3} | values if is_small else values

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.pretrained and not self.model_name:
            raise ValueError("--pretrained needs --model_name, to say whose weights")
        return self

    def unused(self) -> dict[str, str]:
        rules = [
            (self.pp_engine != "interleaved", "pp_chunks", "it is for --pp_engine interleaved"),
            (self.pp_size == 1, "pp_chunks", "it is for --pp_engine interleaved, with a --pp_size over 1"),
            (self.dev_path is not None, "val_fraction", "--dev_path is the validation data"),
        ]
        return super().unused() | {name: why for applies, name, why in rules if applies}

    def layout(self) -> Layout:
        """The sizes, with dp worked out. A dry run outside a launcher has as many ranks as the sizes ask for."""
        pp, cp, tp = self.pp_size, self.cp_size, self.tp_size
        if self.dry_run and launched_world_size() == 1:
            dp = self.dp_size or 1
        else:
            dp = data_parallel_size(launched_world_size(), self.dp_size, pp, cp, tp)
        return Layout(dp, pp, cp, tp, self.fsdp, self.pp_engine, self.pp_chunks)

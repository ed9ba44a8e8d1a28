"""pretrain_gpt's settings, and the command lines of the two scripts that it replaces."""

import logging
import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from libs.errors import UserError
from libs.parallel import Sharding
from libs.training import ComputeType, OriginalFlags, TrainSettings, read_run_file
from model import GPTConfig
from originals import read_lightgpt

logger = logging.getLogger(__name__)

Probability = Annotated[float, Field(ge=0, lt=1)]

_LIGHTGPT_SIZES = ("d_model", "num_heads", "num_layers", "d_ff")


class CS336Flags(OriginalFlags):
    """Stanford CS336's train.py. Its other flags mean what Ladle's do; cs336.yaml has their defaults."""

    context_length: PositiveInt = 512
    batch_size: PositiveInt = 128
    gradient_accumulation_steps: PositiveInt = 1
    attn_pdrop: Probability | None = None
    residual_pdrop: Probability | None = None
    eval_iters: PositiveInt = 200
    """Batches of --batch_size rows in an evaluation."""
    lr_scheduler: Literal["cosine", "constant"] = "cosine"
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.01
    """For the cosine schedule; the constant one has no warm-up."""
    device: str = "auto"
    dtype: ComputeType = "auto"
    """The compute type on a GPU. A CPU computes in float32."""

    renames = {
        "context_length": "seq_len",
        "batch_size": "micro_batch_size",
        "gradient_accumulation_steps": "gradient_accumulation_steps",
        "attn_pdrop": "attention_dropout",
        "residual_pdrop": "dropout",
        "lr_scheduler": "lr_scheduler",
        "device": "device",
    }

    def translate(self, world_size: int) -> dict[str, Any]:
        on_cpu = self.device == "cpu" or (self.device == "auto" and not torch.cuda.is_available())
        if on_cpu and self.dtype not in ("auto", "float32"):
            logger.warning("Like the CS336 script, this preset computes in float32 on a CPU, not in %s.", self.dtype)
        if self.lr_scheduler == "constant" and "warmup_ratio" in self.model_fields_set:
            logger.warning("Like the CS336 script, this preset gives the constant schedule no warm-up.")
        values = super().translate(world_size) | {
            "dtype": "float32" if on_cpu else self.dtype,
            "warmup_ratio": self.warmup_ratio if self.lr_scheduler == "cosine" else None,
            "eval_iters": math.ceil(self.eval_iters / (self.gradient_accumulation_steps * world_size)),
        }
        return values | ({"attention_dropout": 0.0} if self.residual_pdrop and not self.attn_pdrop else {})


class LightGPTFlags(OriginalFlags):
    """LightGPT's pretrain.py. Its other flags mean what Ladle's do; lightgpt.yaml has their defaults."""

    dataset_subset: Literal["sample-10BT", "sample-100BT", "sample-350BT"] | None = "sample-10BT"
    """Of FineWeb; None is all of it."""
    token_encoding: Literal["r50k_base", "p50k_base", "cl100k_base", "o200k_base"] = "r50k_base"
    dataset_path: str = "./datasets"
    num_dataset_processes: PositiveInt = 8
    batch_size: PositiveInt = 1
    gradient_accumulation_steps: PositiveInt = 128
    """Over all ranks."""
    tokens_per_sample: PositiveInt = 1024
    samples_per_epoch: PositiveInt = 4096
    """Rows in what this script calls an epoch, and in an evaluation."""
    num_epochs: PositiveInt = 1686
    """The length of the run, in those epochs."""
    rms_decay: Annotated[float, Field(le=0)] = -0.8
    low_memory_optimizer: bool = False
    max_gradient_norm: NonNegativeFloat = 1.0
    embedding_dimensions: PositiveInt = 1024
    num_attention_heads: PositiveInt = 16
    num_hidden_layers: PositiveInt = 24
    feed_forward_ratio: Literal[1, 2, 4] = 4
    eval_interval: PositiveInt = 10
    """In epochs."""
    checkpoint_interval: PositiveInt = 20
    """In epochs."""
    checkpoint_path: str = "./checkpoints/checkpoint.pt"
    """A LightGPT checkpoint for --resume. It is never written: the run's folder is beside it, as NAME-run."""
    resume: bool = False
    """Continue the run's folder if it has a checkpoint, else --checkpoint_path."""
    output_dir: str | None = None
    run_dir_path: str | None = None

    renames = {
        "token_encoding": "tokenizer",
        "dataset_path": "fineweb_dir",
        "num_dataset_processes": "fineweb_workers",
        "batch_size": "micro_batch_size",
        "tokens_per_sample": "seq_len",
        "rms_decay": "adafactor_beta2_decay",
        "low_memory_optimizer": "adafactor_low_memory",
        "max_gradient_norm": "grad_clip",
        "embedding_dimensions": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "feed_forward_ratio": "d_ff_ratio",
        "output_dir": "output_dir",
        "run_dir_path": "tensorboard_dir",
    }

    def translate(self, world_size: int) -> dict[str, Any]:
        global_batch_size = self.batch_size * self.gradient_accumulation_steps
        epoch = max(1, self.samples_per_epoch // global_batch_size)
        file = Path(self.checkpoint_path)
        folder = Path(self.output_dir or file.with_name(f"{file.stem}-run"))
        values = super().translate(world_size) | {
            "output_dir": str(folder),
            "fineweb_subset": self.dataset_subset or "all",
            "fineweb_test_documents": 2 * self.samples_per_epoch,
            "global_batch_size": global_batch_size,
            "train_steps": self.num_epochs * epoch,
            "lightgpt_epoch_steps": epoch,
            "eval_interval": self.eval_interval * epoch,
            "eval_iters": epoch,
            "save_interval": self.checkpoint_interval * epoch,
        }
        return values | (self._resumed(file, folder) if self.resume else {})

    def _resumed(self, file: Path, folder: Path) -> dict[str, Any]:
        """What to continue from, and the sizes that the command leaves to it."""
        if any(folder.glob("checkpoints/step-*")):
            stored = read_run_file(folder)[0]
            values = {name: stored[name] for name in ("init_from", "tokenizer", "vocab_size", *_LIGHTGPT_SIZES)}
        elif file.is_file():
            saved = read_lightgpt(file)
            values = {name: getattr(saved.config, name) for name in _LIGHTGPT_SIZES} | {"init_from": str(file)}
            values |= {"tokenizer": saved.usable_encoding, "vocab_size": saved.config.vocab_size}
        else:
            raise UserError(f"--resume: there is no {file}, and no checkpoint in {folder}.")
        values["d_ff_ratio"] = values.pop("d_ff") // values["d_model"]
        given = {self.renames.get(name) for name in self.model_fields_set}
        return {name: value for name, value in values.items() if name not in given}


class Settings(TrainSettings):
    train_path: str | None = None
    """Token files, text or JSON Lines: a file, folder or glob, or a mix (a.bin:0.7,b.bin:0.3). By default, the
    text of Python's standard library."""
    text_column: str = "text"
    """Where a record holds its text."""
    skip_bad_records: bool = False
    """Count and skip a record without text, rather than refuse the file."""
    val_fraction: Probability = 0.0
    """Without --dev_path, the share of each source's end that is held out."""
    random_windows: bool = False
    """Start each row anywhere in the data, rather than visit consecutive windows once an epoch."""
    tokenizer: str | None = None
    """bytes, r50k_base, p50k_base, cl100k_base, o200k_base, a .tiktoken file, a transformers name or folder, or
    bpe (trained on the text, to --vocab_size). By default the token files' own, and bytes for text."""
    vocab_size: PositiveInt | None = None
    """By default the tokenizer's. A headerless token file needs only this."""
    trust_remote_code: bool = False
    """Let a transformers tokenizer run its own code."""
    fineweb_subset: Literal["sample-10BT", "sample-100BT", "sample-350BT", "all"] | None = None
    """Train on this part of FineWeb, in place of --train_path. It is downloaded and tokenized once."""
    fineweb_dir: str = "./datasets"
    """Where FineWeb's token files are kept."""
    fineweb_test_documents: PositiveInt = 8192
    """How many of its documents are held out."""
    fineweb_workers: PositiveInt = 8
    """How many workers tokenize it."""

    architecture: Literal["modern", "gpt2", "cs336", "lightgpt"] = "modern"
    """modern is Qwen3's: RoPE, RMSNorm, QK-norm and SwiGLU."""
    depth: PositiveInt | None = None
    """One dial for the model's size: this many layers, 64 times as wide."""
    num_layers: PositiveInt | None = None
    """12 by default."""
    d_model: PositiveInt | None = None
    """768 by default."""
    num_heads: PositiveInt | None = None
    """By default, heads are 64 wide, or 32 in a model narrower than 256."""
    num_kv_heads: PositiveInt | None = None
    """Key-value heads; by default --num_heads."""
    d_ff: PositiveInt | None = None
    """The feed-forward's width."""
    d_ff_ratio: PositiveFloat | None = None
    """The same, as a multiple of --d_model; by default 3 with SwiGLU, else 4."""
    tie_embeddings: bool = True
    """Use the token embedding as the head too."""
    rope_theta: PositiveFloat = 10_000.0
    """RoPE's base."""
    dropout: Probability = 0.0
    """On the embedding and on each block's two outputs."""
    attention_dropout: Probability | None = None
    """On attention's weights; by default --dropout."""

    embedding_lr_ratio: PositiveFloat = 1.0
    """The token embedding's rate, as a multiple of --learning_rate."""
    head_lr_ratio: PositiveFloat = 1.0
    """The same for the head, with --tie_embeddings false."""
    ddp_sharding_level: Literal[0, 2, 3] = 0
    """0 replicates (DDP); 2 shards gradients and optimizer state, and 3 the weights too (FSDP2)."""
    lightgpt_epoch_steps: PositiveInt | None = None
    """Steps in one of LightGPT's epochs, to place a LightGPT --init_from file in the run."""
    sample_tokens: NonNegativeInt = 300
    """The length of the sample that is printed at the end; 0 prints none."""

    originals = {"cs336": CS336Flags, "lightgpt": LightGPTFlags}
    alternatives = (
        *TrainSettings.alternatives,
        (("depth",), ("num_layers", "d_model")),
        (("d_ff",), ("d_ff_ratio",)),
        (("train_path",), ("fineweb_subset",)),
    )
    resolved_later = frozenset({"vocab_size"})
    free_on_resume = TrainSettings.free_on_resume | {
        *("train_path", "fineweb_dir", "fineweb_workers", "trust_remote_code", "ddp_sharding_level", "sample_tokens")
    }

    @model_validator(mode="after")
    def _resolve_sizes(self) -> Self:
        """Leaves every size explicit, as run.yaml should have it."""
        self.num_layers = self.num_layers or self.depth or 12
        width = self.d_model = self.d_model or 64 * (self.depth or 12)
        head_dim = 64 if width >= 256 and width % 64 == 0 else math.gcd(width, 32)
        heads = self.num_heads = self.num_heads or width // head_dim
        self.num_kv_heads = self.num_kv_heads or heads
        self.d_ff = self.d_ff or round(width * (self.d_ff_ratio or (3 if self.architecture == "modern" else 4)))
        self.depth = self.d_ff_ratio = None
        if self.tokenizer is None and self.vocab_size is None and (self.architecture == "gpt2" or self.fineweb_subset):
            self.tokenizer = "r50k_base"

        unit = 2 if self.architecture == "modern" else 1  # RoPE turns a head's values in pairs.
        if width % (heads * unit):
            fitting = [count for count in range(1, width + 1) if width % (count * unit) == 0]
            nearest = f"; {min(fitting, key=lambda count: abs(count - heads))} would" if fitting else ""
            even = " into heads of even size" if unit == 2 else ""
            raise ValueError(f"--num_heads {heads} does not divide --d_model {width}{even}{nearest}")
        if heads % self.num_kv_heads:
            fitting = [count for count in range(1, heads + 1) if heads % count == 0]
            raise ValueError(
                f"--num_kv_heads {self.num_kv_heads} does not divide --num_heads {heads}; use one of {fitting}"
            )
        if self.architecture != "modern" and (self.num_kv_heads != heads or not self.tie_embeddings):
            raise ValueError("fewer --num_kv_heads and --tie_embeddings false are for --architecture modern")
        return self

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if self.architecture != "modern":
            unused["rope_theta"] = f"--architecture {self.architecture} has no RoPE"
        if self.architecture != "lightgpt":
            unused["lightgpt_epoch_steps"] = "it is for --architecture lightgpt"
        if self.tie_embeddings:
            unused["head_lr_ratio"] = "the head is the embedding, whose rate --embedding_lr_ratio sets"
        if self.dev_path or self.fineweb_subset:
            unused["val_fraction"] = "there is other validation data"
        if not self.shuffle:
            unused["random_windows"] = "--shuffle false reads the data in file order"
        if not self.fineweb_subset:
            names = ("fineweb_dir", "fineweb_test_documents", "fineweb_workers")
            unused |= dict.fromkeys(names, "it is for --fineweb_subset")
        return unused

    @property
    def sharding(self) -> Sharding:
        levels: dict[int, Sharding] = {0: "replicate", 2: "shard_grad_op", 3: "full_shard"}
        return levels[self.ddp_sharding_level]

    @property
    def lr_ratios(self) -> dict[str, float]:
        ratios = {"embedding.weight": self.embedding_lr_ratio, "lm_head.weight": self.head_lr_ratio}
        return {name: ratio for name, ratio in ratios.items() if ratio != 1}

    def gpt_config(self, vocab_size: int) -> GPTConfig:
        return GPTConfig.of(self.model_dump(), vocab_size)

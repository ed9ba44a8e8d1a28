"""This recipe's settings. Each field is a flag of train.py, and the docstring under it is its --help text.

Shared flags, such as --learning_rate and --train_path, are inherited from `PretrainSettings`.
"""

import logging
import math
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from libs.parallel import Sharding
from libs.pretraining import PretrainSettings
from model import GPTConfig
from original_flags import CS336Flags, LightGPTFlags

logger = logging.getLogger(__name__)

Probability = Annotated[float, Field(ge=0, lt=1)]

_GPT2_VOCAB_SIZE = 50_257


class Settings(PretrainSettings):
    random_windows: bool = False
    """Start each training sequence at a random position in the data. By default the data is cut into consecutive
    windows of --seq_len tokens, and each window is visited once per epoch."""
    tokenizer: str | None = None
    """bytes, r50k_base, p50k_base, cl100k_base, o200k_base, a .tiktoken file, a Hugging Face name or folder, or bpe
    (which trains a tokenizer of --vocab_size tokens on your text). By default, token files use the tokenizer that wrote
    them, and text is read as bytes, or with r50k_base under --architecture gpt2."""
    vocab_size: PositiveInt | None = None
    """The number of rows in the embedding. The default is the tokenizer's size. For a token file with no header, give
    this flag; no tokenizer is needed."""
    fineweb_subset: Literal["sample-10BT", "sample-100BT", "sample-350BT", "all"] | None = None
    """Train on this subset of FineWeb instead of --train_path. It is downloaded and tokenized on the first run."""
    fineweb_dir: str = "./datasets"
    """The folder for FineWeb's token files."""
    fineweb_test_documents: PositiveInt = 8192
    """The number of FineWeb documents to hold out for validation."""
    fineweb_workers: PositiveInt = 8
    """The number of workers that tokenize FineWeb."""

    architecture: Literal["modern", "gpt2", "cs336", "lightgpt"] = "modern"
    """The kind of transformer. modern is Qwen3's architecture: RoPE, RMSNorm, QK-norm and SwiGLU. The recipe's README
    compares all four."""
    depth: PositiveInt | None = None
    """Size the model with one number: --depth N gives N layers and a --d_model of 64 × N."""
    num_layers: PositiveInt | None = None
    """The number of transformer blocks. The default is 12."""
    d_model: PositiveInt | None = None
    """The hidden size. The default is 768."""
    num_heads: PositiveInt | None = None
    """The number of attention heads. By default each head has 64 dimensions, or 32 if --d_model is under 256."""
    num_kv_heads: PositiveInt | None = None
    """The number of key-value heads, for grouped-query attention. The default is --num_heads."""
    d_ff: PositiveInt | None = None
    """The inner size of each feed-forward layer. By default --d_ff_ratio decides it."""
    d_ff_ratio: PositiveFloat | None = None
    """--d_ff as a multiple of --d_model. The default is 3 for --architecture modern, and 4 for the others."""
    tie_embeddings: bool = True
    """Share one weight matrix between the token embedding and the output head."""
    rope_theta: PositiveFloat = 10_000.0
    """The base of RoPE's frequencies."""
    dropout: Probability = 0.0
    """The dropout probability on the embedding, and on the outputs of each attention and feed-forward layer."""
    attention_dropout: Probability | None = None
    """The dropout probability on the attention weights. The default is --dropout."""

    scale_learning_rate: bool = False
    """Read --learning_rate as the rate for --depth 12 and 262,144 tokens a step, and scale it to this model and batch,
    so that a rate tuned on a small model suits a large one. The speedrun preset does this."""
    embedding_lr_ratio: PositiveFloat = 1.0
    """The token embedding's learning rate, as a multiple of --learning_rate."""
    head_lr_ratio: PositiveFloat = 1.0
    """The output head's learning rate, as a multiple of --learning_rate. It needs --tie_embeddings false."""
    ddp_sharding_level: Literal[0, 2, 3] = 0
    """How to spread the model over several GPUs. 0 keeps a full copy on each (DDP). 2 shards the gradients and the
    optimizer state, and 3 also shards the weights (both with FSDP2)."""
    lightgpt_epoch_steps: PositiveInt | None = None
    """The number of steps in one of LightGPT's epochs. A LightGPT checkpoint records an epoch, so --init_from needs
    this number to find the step to continue from. --config lightgpt sets it for you."""
    sample_tokens: NonNegativeInt = 300
    """The number of tokens to generate and print when training ends. 0 prints no sample."""

    originals = {"cs336": CS336Flags, "lightgpt": LightGPTFlags}
    alternatives = (
        *PretrainSettings.alternatives,
        (("depth",), ("num_layers", "d_model")),
        (("d_ff",), ("d_ff_ratio",)),
        (("train_path",), ("fineweb_subset",)),
    )
    largest = PretrainSettings.largest | {
        **{"depth": 2**11, "num_layers": 2**12, "d_model": 2**17, "num_heads": 2**13, "num_kv_heads": 2**13},
        **{"d_ff": 2**20, "d_ff_ratio": 2**10, "vocab_size": 2**24, "sample_tokens": 2**24, "fineweb_workers": 2**12},
    }
    resolved_later = frozenset({"vocab_size"})
    fixed_by_weights = frozenset({"num_heads"})
    run_kind = "gpt"
    free_on_resume = PretrainSettings.free_on_resume | {
        *("fineweb_dir", "fineweb_workers", "ddp_sharding_level", "sample_tokens")
    }

    @model_validator(mode="after")
    def _resolve_sizes(self) -> Self:
        """Fills in every size that was left out, so that run.yaml records the exact model."""
        self.num_layers = self.num_layers or self.depth or 12
        width = self.d_model = self.d_model or 64 * (self.depth or 12)
        head_dim = 64 if width >= 256 and width % 64 == 0 else math.gcd(width, 32)
        heads = self.num_heads = self.num_heads or width // head_dim
        self.num_kv_heads = self.num_kv_heads or heads
        self.d_ff = self.d_ff or round(width * (self.d_ff_ratio or (3 if self.architecture == "modern" else 4)))
        self.depth = self.d_ff_ratio = None
        if self.tokenizer is None and self.vocab_size is None and (self.architecture == "gpt2" or self.fineweb_subset):
            self.tokenizer = "r50k_base"

        unit = 2 if self.architecture == "modern" else 1  # RoPE rotates pairs, so a head's size must be even.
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
            unused["head_lr_ratio"] = "the head is tied to the embedding, so use --embedding_lr_ratio"
        if self.fineweb_subset:
            unused["val_fraction"] = "the validation data comes from --fineweb_subset"
        if not self.shuffle:
            unused["random_windows"] = "--shuffle false reads the data in file order"
        if not self.fineweb_subset:
            names = ("fineweb_dir", "fineweb_test_documents", "fineweb_workers")
            unused |= dict.fromkeys(names, "it is for --fineweb_subset")
        return unused

    def window_options(self) -> dict[str, bool]:
        return {"random_windows": self.random_windows}

    @property
    def text_tokenizer(self) -> str:
        """The tokenizer for text when --tokenizer is not given: GPT-2's for a GPT-2 with room for its ids, or bytes."""
        if self.architecture != "gpt2" or (self.vocab_size or 0) < _GPT2_VOCAB_SIZE:
            return "bytes"
        run = Path(self.output_dir or "").expanduser()
        has_trained = any(run.glob("checkpoints/step-*")) or (run / "finished").exists()
        if self.output_dir and has_trained and (run / "tokenizer").is_dir():
            return str(run)  # A run that is continued or evaluated keeps the tokenizer that it began with.
        return "r50k_base"

    @property
    def sharding(self) -> Sharding:
        levels: dict[int, Sharding] = {0: "replicate", 2: "shard_grad_op", 3: "full_shard"}
        return levels[self.ddp_sharding_level]

    @property
    def lr_ratios(self) -> dict[str, float]:
        ratios = {"embedding.weight": self.embedding_lr_ratio, "lm_head.weight": self.head_lr_ratio}
        return {name: ratio for name, ratio in ratios.items() if ratio != 1}

    def rate_scale(self, step_tokens: int) -> float:
        assert self.d_model and self.num_layers
        # Muon's update has a spectral norm of rate × √width, and the layers' updates add up as √layers. So a step
        # changes the output equally at any size if the rate falls with both. The best rate grows as √batch on a fixed
        # number of tokens, and hardly at all over a fixed number of steps. The fourth root lies between the two.
        size = (self.d_model / 768) * (self.num_layers / 12)
        return (step_tokens / 2**18) ** 0.25 / size**0.5 if self.scale_learning_rate else 1.0

    def with_scaled_rate(self) -> Self:
        """The settings for the optimizer. Call this on `run.settings`, which has the global batch size."""
        if not self.scale_learning_rate:
            return self
        rate = self.learning_rate * self.rate_scale(self.batch_size_on(1) * self.seq_len)
        logger.info("learning rate: %g, which this size and batch scale to %.3g", self.learning_rate, rate)
        return self.model_copy(update={"learning_rate": rate})

    def gpt_config(self, vocab_size: int) -> GPTConfig:
        return GPTConfig.of(self.model_dump(), vocab_size)

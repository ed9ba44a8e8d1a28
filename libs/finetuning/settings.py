"""The flags that every fine-tuning recipe has: which model to start from, LoRA, and how to shard it."""

from collections.abc import Sized
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self, cast

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from libs.data import Batching
from libs.models.lora import Adapter, Lora
from libs.parallel import Mesh, Sharding
from libs.training import ChatTrainSettings
from libs.training.flags.chat import ImageFlags

_STRATEGIES = ("full_shard", "shard_grad_op", "hybrid_shard", "no_shard")
_LORA_OPTIONS = ("lora_alpha", "lora_dropout", "lora_targets")


class FinetuneSettings(ImageFlags, ChatTrainSettings):
    """The base class for a fine-tuning recipe's settings. The recipe adds the flags of its own objective."""

    base_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The model to fine-tune: the folder of a transformers model, or its name on the Hugging Face Hub. A finished
    run's folder works too. If that run trained a LoRA adapter, this run trains the adapter further."""
    base_fingerprint: str | None = None
    """Refuse the base model unless its weights have this hash. A LoRA run records the hash by itself, because its
    checkpoints do not hold the frozen weights."""
    trust_remote_code: bool = False
    """Allow transformers to run the Python code that comes with the model."""
    data_path: str | None = None
    """The training data: files, folders or globs. a.jsonl:0.7,b.jsonl:0.3 mixes two files by weight."""
    smart_embedding: bool = False
    """Add the special tokens that the tokenizer lacks, and give an embedding row to every token that has none. A new
    row starts as the mean of the existing rows."""
    balance_loss_weight: NonNegativeFloat | Literal["auto"] = 0.0
    """For a mixture of experts: the weight of a loss that keeps the routers from sending most tokens to a few experts.
    auto takes the weight from the model's config, and 0 turns this loss off."""

    train_vision: bool = False
    """Also train the vision tower and its projector. With LoRA, their linear layers get adapters."""
    image_cache_gb: NonNegativeFloat = 20
    """The most disk space for the outputs of frozen vision towers, which all runs share. 0 keeps none."""

    lora_rank: NonNegativeInt = 0
    """Freeze the model and train LoRA adapters of this rank. With 0, all weights are trained."""
    lora_alpha: PositiveFloat | None = None
    """The output of each LoRA adapter is multiplied by alpha / rank. The default is twice the rank."""
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The dropout probability on the input of each LoRA adapter."""
    lora_targets: Annotated[list[str], Field(min_length=1)] = ["all-linear"]
    """The modules that get an adapter, such as q_proj,v_proj,lm_head. all-linear means every linear layer in the
    transformer blocks. For a mixture of experts, all-linear,experts also adapts every routed expert."""
    lora_adapter: str | None = None
    """An existing LoRA adapter to train further: its folder or its Hub name. The adapter sets the rank, alpha,
    dropout and targets."""
    quantize: Literal["nf4"] | None = None
    """QLoRA: keep the frozen linear layers and experts in 4 bits, with bitsandbytes. It needs LoRA. An adapter that
    was trained in NF4 stays in NF4 unless you give none. So does a base model that is stored in NF4, under LoRA."""

    fsdp: str | None = "full_shard"
    """How FSDP2 shards the model over the ranks: full_shard, shard_grad_op, hybrid_shard or no_shard. With none, DDP
    is used instead. Add the word offload ("full_shard offload") to keep the weights and the optimizer state in CPU
    memory. With LoRA on GPUs that can each hold the frozen weights, the default is none."""
    fsdp_wrap: list[str] | None = None
    """The names of the module classes that FSDP2 gathers one at a time. The default is the model's transformer
    block."""
    deepspeed_config: str | None = None
    """Train with DeepSpeed ZeRO instead of FSDP2. Give a DeepSpeed JSON file, or the name of one in the recipe's
    configs/ folder: zero1, zero2, zero3, zero2_offload or zero3_offload."""

    eval_micro_batch_size: PositiveInt | None = None
    """The number of rows of --seq_len tokens in one forward pass of evaluation. The default is --micro_batch_size."""

    _gives_quantize: bool = False

    builtin_task_steps: ClassVar[int | None] = None
    """The default length of a run without --data_path. None is one epoch."""
    resolved_later = ChatTrainSettings.resolved_later | {"quantize"}
    alternatives = (
        *ChatTrainSettings.alternatives,
        (("fsdp", "fsdp_wrap"), ("deepspeed_config",)),
        (("lora_rank", *_LORA_OPTIONS), ("lora_adapter",)),
    )
    largest = ChatTrainSettings.largest | {"lora_rank": 2**16}
    fixed_by_weights = frozenset({"lora_alpha"})
    free_on_resume = ChatTrainSettings.free_on_resume | {
        *("data_path", "trust_remote_code", "base_fingerprint", "fetch_images", "image_cache_gb"),
        *("fsdp", "fsdp_wrap", "deepspeed_config", "eval_micro_batch_size"),
    }

    @field_validator("fsdp")
    @classmethod
    def _read_fsdp(cls, text: str | None) -> str | None:
        """Accepts the Hugging Face Trainer's words. auto_wrap changes nothing: every block is always wrapped."""
        if text is None:
            return None
        words = set(text.lower().replace(",", " ").split())
        strategies = words - {"offload", "auto_wrap"} or {"full_shard"}
        if len(strategies) > 1 or not strategies <= set(_STRATEGIES):
            raise ValueError(f"give one of {', '.join(_STRATEGIES)}, with offload or not")
        return strategies.pop() + " offload" * ("offload" in words)

    @model_validator(mode="after")
    def _open_adapter_as_base(self) -> Self:
        """`--base_model` may name a LoRA run's folder, as it may a whole model's. That adapter is trained further."""
        if self.lora_adapter is None and Adapter.is_in(self.base_model):
            if self.lora_rank:
                raise ValueError(
                    f"--base_model {self.base_model} is an adapter. To train it further, give --lora_rank 0. To put a "
                    "new adapter on top, merge it first with `ladle export --merge`"
                )
            if not (base_name := Adapter(self.base_model).base_name):
                raise ValueError(
                    f"--base_model {self.base_model} is an adapter that does not name its base model. Give it as "
                    "--lora_adapter, and its base as --base_model"
                )
            self.lora_adapter, self.base_model = self.base_model, base_name
        self._gives_quantize = "quantize" in self.model_fields_set
        return self

    @property
    def gives_quantize(self) -> bool:
        """Whether --quantize was given, if only as none."""
        return self._gives_quantize

    def conflict(self) -> str | None:
        if self.quantize and not (self.lora_rank or self.lora_adapter):
            return "--quantize nf4 freezes the weights, so it needs adapters to train. Add --lora_rank 16"
        if self.quantize and self.deepspeed_config:
            return "--quantize nf4 does not work with --deepspeed_config. Use --fsdp full_shard"
        if self.train_vision and self.deepspeed_config:
            return "--train_vision does not work with --deepspeed_config. Use --fsdp full_shard"
        return super().conflict()

    def unused(self) -> dict[str, str]:
        evaluation = ["eval_micro_batch_size", "eval_iters", *["eval_interval"] * (self.eval_interval > 0)]
        rules = [
            (not self.lora_rank, _LORA_OPTIONS, "add --lora_rank"),
            (self.train_vision, ["image_cache_gb"], "a tower that trains has no cache"),
            (not self.fsdp, ["fsdp_wrap"], "it is for --fsdp"),
            (not self.has_dev_data, evaluation, "add --dev_path or --val_set_size"),
            (bool(self.lora_rank or self.lora_adapter), ["export_dtype"], "an adapter is always float32"),
        ]
        return super().unused() | {name: why for applies, names, why in rules if applies for name in names}

    @property
    def has_dev_data(self) -> bool:
        """Whether the run has validation data."""
        return bool(self.dev_path or self.val_set_size)

    @property
    def lora(self) -> Lora | None:
        """The new adapters that the --lora_* flags ask for, or None if --lora_rank is 0."""
        alpha = self.lora_alpha or 2 * self.lora_rank
        return Lora(self.lora_rank, alpha, self.lora_dropout, tuple(self.lora_targets)) if self.lora_rank else None

    @property
    def sharding(self) -> Sharding:
        """The strategy in --fsdp, as `libs.parallel.data_parallel` takes it."""
        return cast(Sharding, self.fsdp.split()[0]) if self.fsdp else "replicate"

    @property
    def offload(self) -> bool:
        """Whether --fsdp asks to keep the weights and the optimizer state in CPU memory."""
        return "offload" in (self.fsdp or "")

    @property
    def deepspeed_file(self) -> str | None:
        """The path of the JSON file that --deepspeed_config names."""
        shipped = {file.stem: str(file) for file in self.folder.glob("configs/*.json")}
        return shipped.get(self.deepspeed_config or "", self.deepspeed_config)

    def total_steps(self, batches: Sized) -> int:
        if self.builtin_task_steps and self.data_path is None and not (self.train_steps or self.num_epochs):
            return self.builtin_task_steps
        return super().total_steps(batches)

    def dev_batching(self, mesh: Mesh) -> Batching:
        """How to split the validation data into batches."""
        batching, rows = self.batching(mesh), self.eval_micro_batch_size
        if rows is not None:
            # --eval_iters counts global batches. So with that flag their size must stay fixed, or the number of ranks
            # and the micro-batch would decide which examples are evaluated.
            fills_every_rank = max(batching.global_batch_size, rows * batching.ranks)
            size = batching.global_batch_size if self.eval_iters else fills_every_rank
            batching = replace(batching, global_batch_size=size, micro_batch_size=rows)
        return replace(batching, shuffle=False)

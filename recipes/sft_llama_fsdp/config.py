"""This recipe's flags, and the NYT10 script's, which the nyt10 preset translates into them."""

import logging
from collections.abc import Sized
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from libs.data import Batching, read_json
from libs.errors import UserError
from libs.models import Adapter, Lora
from libs.parallel import Mesh, Sharding
from libs.training import ChatTrainSettings, OriginalFlags, open_checkpoint

logger = logging.getLogger(__name__)

STRATEGIES = ("full_shard", "shard_grad_op", "hybrid_shard", "no_shard")
_BUILTIN_TASK_STEPS = 20
_LORA_OPTIONS = ("lora_alpha", "lora_dropout", "lora_targets")


class Nyt10Flags(OriginalFlags):
    """The flags that differ from Ladle's, or that decide another's meaning. The rest are in nyt10.yaml."""

    base_model: str = "meta-llama/Llama-2-7b-hf"
    """A model's folder, or its name on the Hugging Face Hub."""
    data_path: str
    """A relation file in OpenNRE's format."""
    output_dir: str | None = None
    """The run's folder, and the model's."""
    do_train: bool = True
    """With false, only evaluate."""
    do_eval: bool | None = None
    """Hold out examples, and evaluate at every save. Either of the next two flags implies it."""
    val_set_size: NonNegativeInt = 1000
    """How many examples --do_eval holds out."""
    eval_batch_size: PositiveInt = 4
    """The micro-batch of evaluation."""
    gradient_checkpointing: bool = True
    """Recompute each block in backward."""
    save_steps: PositiveInt = 500
    """Steps between checkpoints."""
    lr_scheduler_type: Literal["cosine", "linear", "constant", "constant_with_warmup"] = "cosine"
    """As in the Hugging Face Trainer, constant has no warm-up."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.06
    """The share of the run over which the rate rises from 0."""
    fsdp: str | None = "shard_grad_op auto_wrap offload"
    """full_shard, shard_grad_op, hybrid_shard or no_shard, with offload or not."""
    fsdp_config: str | None = None
    """A Hugging Face Trainer FSDP JSON. Its wrap class and activation checkpointing are honoured."""
    deepspeed_config: str | None = None
    """A DeepSpeed JSON, instead of FSDP. Values may be "auto"."""
    resume_from_checkpoint: str | None = None
    """A checkpoint, or a final adapter."""

    renames = {
        **{name: name for name in ("base_model", "data_path", "output_dir", "warmup_ratio", "deepspeed_config")},
        "gradient_checkpointing": "activation_checkpointing",
        "save_steps": "save_interval",
    }

    def translate(self, world_size: int) -> dict[str, Any]:
        values = super().translate(world_size)
        values["lr_scheduler"] = self.lr_scheduler_type.removesuffix("_with_warmup")
        if self.lr_scheduler_type == "constant":
            if "warmup_ratio" in self.model_fields_set and self.warmup_ratio:
                logger.warning("--warmup_ratio has no effect. For a warm-up, use constant_with_warmup.")
            values["warmup_ratio"] = 0.0
        if "fsdp" in self.model_fields_set or not self.deepspeed_config:
            values["fsdp"] = self.fsdp
        return values | self._evaluation() | self._fsdp_options() | self._resumption()

    def _evaluation(self) -> dict[str, Any]:
        sizes = sorted(self.model_fields_set & {"val_set_size", "eval_batch_size"})
        if self.do_eval or (self.do_eval is None and sizes):
            values = {"val_set_size": self.val_set_size, "eval_micro_batch_size": self.eval_batch_size}
            return values | {"eval_interval": self.save_steps, "eval_only": not self.do_train}
        if not self.do_train:
            raise UserError("--do_train false leaves nothing to do. Add --do_eval true.")
        for name in sizes:
            logger.warning("--%s has no effect with --do_eval false.", name)
        return {}

    def _fsdp_options(self) -> dict[str, Any]:
        if not self.fsdp_config:
            return {}
        if self.deepspeed_config or not self.fsdp:
            raise UserError("--fsdp_config is for --fsdp, and this run does not use FSDP. Leave it out.")
        document = read_json(Path(self.fsdp_config))
        if not isinstance(document, dict):
            raise UserError(f"{self.fsdp_config}: should hold one JSON object of FSDP options.")
        values = {}
        for key, value in document.items():
            if key.removeprefix("fsdp_") == "transformer_layer_cls_to_wrap":
                values["fsdp_wrap"] = value.split(",") if isinstance(value, str) else value
            elif key.removeprefix("fsdp_") == "activation_checkpointing":
                values["activation_checkpointing"] = self.gradient_checkpointing or value
            else:
                logger.warning('%s: "%s" has no effect under FSDP2.', self.fsdp_config, key)
        return values

    def _resumption(self) -> dict[str, Any]:
        if not self.resume_from_checkpoint:
            return {}
        path = Path(self.resume_from_checkpoint).expanduser()
        if self.output_dir and self.do_train:
            run = Path(self.output_dir).expanduser().resolve()
            if (run / "run.yaml").exists() and run in (path.resolve(), path.resolve().parent.parent):
                if open_checkpoint(path).step != open_checkpoint(run).step:
                    raise UserError(f"{run} has gone on past {path}. To branch from it, use another --output_dir.")
                return {}  # A run continues from its own newest checkpoint without being told.
        if Adapter.is_in(path):
            return {"lora_adapter": str(path)}
        if (path / "config.json").exists() and not (path / "run.yaml").exists():
            logger.warning("%s is a Trainer checkpoint: its weights carry over, its optimizer and step do not.", path)
            return {"base_model": str(path)}
        return {"init_from": str(path)}


class Settings(ChatTrainSettings):
    base_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A transformers model's folder, or its name on the Hugging Face Hub."""
    base_fingerprint: str | None = None
    """Refuse a base model with any other. A LoRA run records it, since its checkpoints hold no frozen weights."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    data_path: str | None = None
    """Files, folders or globs; a.jsonl:0.7,b.jsonl:0.3 mixes by weight. Without it: 20 steps of a built-in task."""
    relation_prompt: str = "listed"
    """How a relation record is asked: listed (it names the relations), short, or a text file of your own."""
    max_per_relation: PositiveInt | None = None
    """Train on at most this many examples of each relation."""
    smart_embedding: bool = False
    """Add the special tokens that the tokenizer lacks. Their rows start at the mean of the old ones."""

    lora_rank: NonNegativeInt = 0
    """Train LoRA adapters of this rank; 0 trains everything."""
    lora_alpha: PositiveFloat | None = None
    """An adapter's output is scaled by alpha / rank; by default twice the rank."""
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout on each adapter's input."""
    lora_targets: Annotated[list[str], Field(min_length=1)] = ["all-linear"]
    """Module names, such as q_proj,v_proj,lm_head. all-linear is every linear layer in the blocks."""
    lora_adapter: str | None = None
    """A LoRA adapter's folder, to train on from. It sets the rank, alpha, dropout and targets."""

    fsdp: str | None = "full_shard"
    """full_shard, shard_grad_op, hybrid_shard or no_shard; none is DDP. Add offload ("full_shard offload") to keep
    the weights and the optimizer in CPU memory."""
    fsdp_wrap: list[str] | None = None
    """The classes whose modules FSDP2 gathers one at a time; by default the model's block."""
    deepspeed_config: str | None = None
    """Train with ZeRO instead: a DeepSpeed JSON, or zero1, zero2, zero3, zero2_offload or zero3_offload."""

    eval_micro_batch_size: PositiveInt | None = None
    """Rows in a forward pass of evaluation; by default --micro_batch_size."""
    eval_only: bool = False
    """Train and write nothing: print the held-out scores of the model that the run would start from."""
    preview_tokens: NonNegativeInt = 0
    """Log the held-out loss, and an answer of up to this many tokens, before and after training; 0 is off."""

    originals = {"nyt10": Nyt10Flags}
    alternatives = (
        *ChatTrainSettings.alternatives,
        (("fsdp", "fsdp_wrap"), ("deepspeed_config",)),
        (("lora_rank", *_LORA_OPTIONS), ("lora_adapter",)),
    )
    not_stored = ChatTrainSettings.not_stored | {"eval_only"}
    free_on_resume = ChatTrainSettings.free_on_resume | {
        *("data_path", "relation_prompt", "trust_remote_code", "fsdp", "fsdp_wrap", "deepspeed_config"),
        *("eval_micro_batch_size", "eval_only", "preview_tokens", "base_fingerprint"),
    }

    @field_validator("fsdp")
    @classmethod
    def _read_fsdp(cls, text: str | None) -> str | None:
        """The Hugging Face Trainer's words. Its auto_wrap asks for what is always done: a unit for each block."""
        if text is None:
            return None
        words = set(text.lower().replace(",", " ").split())
        strategies = words - {"offload", "auto_wrap"} or {"full_shard"}
        if len(strategies) > 1 or not strategies <= set(STRATEGIES):
            raise ValueError(f"give one of {', '.join(STRATEGIES)}, with offload or not")
        return strategies.pop() + " offload" * ("offload" in words)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.data_path is None and self.asks_about_relations:
            raise ValueError("--data_path is needed: a relation file in OpenNRE's format")
        if self.eval_only and not self.has_dev_data:
            raise ValueError("--eval_only needs --dev_path or --val_set_size")
        return self

    def unused(self) -> dict[str, str]:
        evaluation = ["eval_micro_batch_size", "eval_iters", *["eval_interval"] * (self.eval_interval > 0)]
        rules = [
            (not self.lora_rank, _LORA_OPTIONS, "add --lora_rank"),
            (not self.fsdp, ["fsdp_wrap"], "it is for --fsdp"),
            (not self.has_dev_data, evaluation, "add --dev_path or --val_set_size"),
            (bool(self.lora_rank or self.lora_adapter), ["export_dtype"], "an adapter is always float32"),
        ]
        return super().unused() | {name: why for applies, names, why in rules if applies for name in names}

    @property
    def has_dev_data(self) -> bool:
        return bool(self.dev_path or self.val_set_size)

    @property
    def asks_about_relations(self) -> bool:
        return self.relation_prompt != "listed" or self.max_per_relation is not None

    @property
    def lora(self) -> Lora | None:
        alpha = self.lora_alpha or 2 * self.lora_rank
        return Lora(self.lora_rank, alpha, self.lora_dropout, tuple(self.lora_targets)) if self.lora_rank else None

    @property
    def sharding(self) -> Sharding:
        return cast(Sharding, self.fsdp.split()[0]) if self.fsdp else "replicate"

    @property
    def offload(self) -> bool:
        return "offload" in (self.fsdp or "")

    @property
    def deepspeed_file(self) -> str | None:
        shipped = {file.stem: str(file) for file in self.folder.glob("configs/*.json")}
        return shipped.get(self.deepspeed_config or "", self.deepspeed_config)

    def dev_batching(self, mesh: Mesh) -> Batching:
        batching, rows = self.batching(mesh), self.eval_micro_batch_size
        if rows is not None:
            size = max(batching.global_batch_size, rows * batching.ranks)
            batching = replace(batching, global_batch_size=size, micro_batch_size=rows)
        return replace(batching, shuffle=False)

    def total_steps(self, batches: Sized) -> int:
        if self.data_path is None and not (self.train_steps or self.num_epochs):
            return _BUILTIN_TASK_STEPS
        return super().total_steps(batches)

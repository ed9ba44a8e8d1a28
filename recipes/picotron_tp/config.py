"""This recipe's settings. Each field is a flag of train.py, and the docstring under it is its --help text.

Shared flags, such as --seq_len and --train_path, are inherited from `PretrainSettings`.
"""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from layout import Layout, data_parallel_size
from libs.parallel import PipelineEngine, launched_world_size
from libs.pretraining import PretrainSettings
from original_flags import TutorialFlags

SMALL_LLAMA = {
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}


class Settings(PretrainSettings):
    model_name: str | None = None
    """The name of a Llama, Qwen3 or Qwen3-MoE model on the Hugging Face Hub, or its folder. Its config and tokenizer
    are used. Its weights are used only with --pretrained."""
    pretrained: bool = False
    """Start from the weights of --model_name instead of random weights."""
    architecture: dict[str, Any] | None = SMALL_LLAMA
    """Describe the model yourself instead of giving --model_name, with the keys of transformers' LlamaConfig. With the
    key model_type set to qwen3 or qwen3_moe, they are those of Qwen3Config or Qwen3MoeConfig."""
    num_hidden_layers: PositiveInt | None = None
    """Override the model's number of layers."""
    num_attention_heads: PositiveInt | None = None
    """Override the model's number of query heads. The size of each head changes to match."""
    num_key_value_heads: PositiveInt | None = None
    """Override the model's number of key-value heads."""
    hidden_size: PositiveInt | None = None
    """Override the model's hidden size. The size of each attention head changes to match."""
    intermediate_size: PositiveInt | None = None
    """Override the inner size of the model's MLP."""
    vocab_size: PositiveInt | None = None
    """Override the model's vocabulary size. If neither this flag nor the model gives one, the tokenizer's is used."""
    tie_word_embeddings: bool | None = None
    """Override whether the output head shares its weight with the token embedding."""
    num_experts: PositiveInt | None = None
    """Override the number of experts in each layer of a mixture of experts."""
    num_experts_per_tok: PositiveInt | None = None
    """Override the number of experts that each token visits."""
    moe_intermediate_size: PositiveInt | None = None
    """Override the inner size of each expert."""
    balance_loss_weight: NonNegativeFloat | Literal["auto"] = "auto"
    """For a mixture of experts: the weight of each layer's balance loss. auto takes it from the config's
    router_aux_loss_coef, or is 0 if --balance_bias_rate is given."""
    balance_bias_rate: NonNegativeFloat = 0.0
    """For a mixture of experts: balance the load as DeepSeek-V3 does, by moving each expert's routing bias this far
    after every step. DeepSeek used 0.001. transformers' Qwen3-MoE has no such bias, so the model is not exported."""

    tokenizer: str | None = None
    """bytes, bpe (trained on your text), r50k_base, or a Hugging Face name or folder. The default is the tokenizer of
    --model_name. Without that flag, token files use the tokenizer that wrote them, and text is read as bytes."""

    tp_size: PositiveInt = 1
    """Tensor parallelism: the number of ranks that split each weight matrix. It must divide the number of attention
    heads. Keep these ranks on one machine."""
    pp_size: PositiveInt = 1
    """Pipeline parallelism: the number of ranks that split the layers."""
    cp_size: PositiveInt = 1
    """Context parallelism: the number of ranks that split each sequence."""
    dp_size: PositiveInt | None = None
    """Data parallelism: the number of ranks that split the batch. The default is the number of processes divided by the
    other three sizes. With --dry_run, give any size to plan a larger job."""
    ep_size: PositiveInt = 1
    """Expert parallelism: the number of data-parallel ranks that split each layer's experts. It must divide both the
    number of those ranks and the number of experts."""
    fsdp: bool = False
    """Shard the weights, gradients and optimizer state over the data- and context-parallel ranks, with FSDP2."""
    fsdp_size: Annotated[int, Field(ge=2)] | None = None
    """Hybrid sharding: with --fsdp, shard over only this many neighbouring ranks, such as one machine's, and keep a
    copy in each such group. It must divide --dp_size × --cp_size. It does not apply to the experts of --ep_size."""
    pp_engine: PipelineEngine = "1f1b"
    """The pipeline schedule. afab runs all forward passes and then all backward passes, and needs the most memory. 1f1b
    alternates them. interleaved gives each rank several stages: it idles least and communicates most. With --pp_size 1,
    all three are plain gradient accumulation."""
    pp_chunks: Annotated[int, Field(ge=2)] = 2
    """The number of pipeline stages on each rank, with --pp_engine interleaved."""
    cpu_threads: PositiveInt | None = None
    """The number of CPU threads for each rank. The default is OMP_NUM_THREADS."""

    learning_rate: PositiveFloat = 3e-4
    """The peak learning rate of the schedule. For the small built-in model, the default is 3e-3."""

    alternatives = (*PretrainSettings.alternatives, (("model_name",), ("architecture",)))
    originals = {"tutorial": TutorialFlags}
    largest = PretrainSettings.largest | {
        **{"num_hidden_layers": 2**12, "hidden_size": 2**17, "intermediate_size": 2**20, "vocab_size": 2**24},
        **{"num_attention_heads": 2**13, "num_key_value_heads": 2**13, "cpu_threads": 2**12},
        **dict.fromkeys(("tp_size", "pp_size", "cp_size", "dp_size", "ep_size", "fsdp_size", "pp_chunks"), 2**20),
        **{"num_experts": 2**16, "num_experts_per_tok": 2**16, "moe_intermediate_size": 2**20},
    }
    fixed_by_weights = frozenset({"num_attention_heads"})
    run_kind = "picotron"
    free_on_resume = PretrainSettings.free_on_resume | {
        *("tp_size", "pp_size", "cp_size", "dp_size", "ep_size", "fsdp", "pp_engine", "pp_chunks", "cpu_threads"),
        *("fsdp_size", "tokenizer", "text_column", "skip_bad_records"),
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
        for name, limit in self.largest.items():
            size = (self.architecture or {}).get(name)
            if isinstance(size, int | float) and size > limit:
                raise ValueError(
                    f"--architecture: {name} {size:,} is too large. The most that Ladle accepts is {limit:,}"
                )
        return self

    def unused(self) -> dict[str, str]:
        rules = [
            (not self.fsdp, "fsdp_size", "add --fsdp"),
            (self.pp_engine != "interleaved", "pp_chunks", "it is for --pp_engine interleaved"),
            (self.pp_size == 1, "pp_chunks", "it is for --pp_engine interleaved, with a --pp_size over 1"),
        ]
        return super().unused() | {name: why for applies, name, why in rules if applies}

    def layout(self) -> Layout:
        """The parallel sizes, including dp. A dry run on one process plans for as many ranks as they need."""
        pp, cp, tp = self.pp_size, self.cp_size, self.tp_size
        if self.dry_run and not self.plan_ranks and launched_world_size() == 1:
            dp = self.dp_size or math.lcm(self.ep_size, math.lcm(self.fsdp_size or 1, cp) // cp)
        else:
            dp = data_parallel_size(self.plan_ranks or launched_world_size(), self.dp_size, pp, cp, tp)
        return Layout(dp, pp, cp, tp, self.fsdp, self.pp_engine, self.pp_chunks, self.ep_size, self.fsdp_size)

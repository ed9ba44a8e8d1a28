"""Fine-tuning at Llama-3.2-1B's shape on a GPU, whole and with LoRA, against TRL with Liger Kernel and packing.

A step is TRL's default one: 8 rows of 1,024 tokens. Ladle runs the same examples in one pass, as `--micro_batch_size
auto` does where they fit. TRL checkpoints activations by default, and is also run without, which is its best case.
It always gets variable-length flash attention, on one flat row. benchmarks/simulated_gpu.py counts these same sides.
"""

import tempfile
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Bench, Report, Side
from benchmarks.sft import _LLAMA_3_2_1B, _TOY_SIZES, Work, _random_weight
from libs.data import Branch, load_tokenizer
from libs.finetuning import FinetuneSettings, build_engine
from libs.kernels import Kernels
from libs.models import CausalLM
from libs.models.lora import Lora, add_lora, initial_value
from libs.models.nf4.imports import import_bitsandbytes
from libs.parallel import Mesh
from libs.training import Engine

LORA = Lora(rank=16, alpha=32)
_LEARNING_RATE = 1e-5
_ROWS = 8


@dataclass(frozen=True)
class Job(Work):
    lora: Lora | None = None

    @classmethod
    def of(cls, lora: Lora | None, length: int = 512, shared: int = 30, steps: int = 8, toy: bool = False) -> "Job":
        """Examples of `length` tokens that start alike, as chats do. Half of what they do not share is trained."""
        from transformers import LlamaConfig

        config = LlamaConfig(**_LLAMA_3_2_1B | (_TOY_SIZES if toy else {}))
        examples, trained = _ROWS * 1024 // length, (length - shared) // 2 if shared > length // 2 else length // 2
        length, shared, trained = (size // 64 if toy else size for size in (length, shared, trained))
        ids = np.random.default_rng(0).integers(config.vocab_size, size=(steps, examples, length))
        ids[..., :shared] = ids[0, 0, :shared]
        branches = [[Branch(each, np.arange(length) >= length - trained) for each in step] for step in ids]
        return cls(config, None, branches, torch.device("cpu" if toy else "cuda"), examples * length, examples, lora)


def engine_for(job: Job) -> Engine:
    mesh = Mesh.from_env(job.device.type)
    model = CausalLM(job.config, Kernels("auto", mesh.device), dtype=job.dtype)
    if job.lora:
        add_lora(model, job.lora)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    flags = {"dtype": str(job.dtype).removeprefix("torch."), "learning_rate": _LEARNING_RATE, "weight_decay": 0}
    settings = FinetuneSettings.model_validate(flags)
    return build_engine(model, lambda name, _: _weight(name, shapes[name], mesh.device), settings, mesh)


def ladle(job: Job, report: Report) -> None:
    engine = engine_for(job)
    for branches in job.steps:
        engine.accumulate(job.batch(branches))
        report(engine.update()["loss"])


def trl(job: Job, report: Report, checkpointing: bool) -> None:
    import_bitsandbytes()
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from transformers import AttentionInterface, AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Reporter(TrainerCallback):
        def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
            if "loss" in logs:
                report(logs["loss"])

    on_gpu = job.device.type == "cuda"
    AttentionInterface.register("varlen", _varlen_attention)
    with job.device:  # Frozen weights are in the compute type, as Ladle's are. TRL's default would be fp32.
        options: dict[str, Any] = {
            "dtype": job.dtype if job.lora else torch.float32,
            "attn_implementation": "varlen" if on_gpu else None,
        }
        model = named = AutoModelForCausalLM.from_config(job.config, **options)
    if lora := job.lora:
        sizes = {"r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout}
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **sizes))
    for name, parameter in named.named_parameters():
        parameter.detach().copy_(_weight(name, parameter.shape, job.device))
    examples = (branch for step in job.steps for branch in step)
    rows = [{"input_ids": x.ids.tolist(), "labels": np.where(x.trained, x.ids, -100).tolist()} for x in examples]
    with tempfile.TemporaryDirectory() as folder:
        arguments = SFTConfig(
            folder,
            **{"packing": True, "padding_free": True, "max_length": job.row_tokens // _ROWS},
            **{"per_device_train_batch_size": _ROWS, "gradient_checkpointing": checkpointing},
            **{"use_liger_kernel": on_gpu, "bf16": on_gpu, "use_cpu": not on_gpu},
            **{"learning_rate": _LEARNING_RATE, "lr_scheduler_type": "constant", "adam_beta2": 0.95},
            **{"train_sampling_strategy": "sequential", "num_train_epochs": 1, "logging_nan_inf_filter": False},
            **{"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
        )
        options = {"processing_class": load_tokenizer("bytes").to_transformers(), "callbacks": [Reporter()]}
        SFTTrainer(model, arguments, train_dataset=Dataset.from_list(rows), **options).train()


def peers(job: Job) -> dict[str, Side]:
    return {name: partial(trl, job, checkpointing=on) for name, on in (("trl", True), ("trl, no checkpointing", False))}


def _weight(name: str, shape: torch.Size, device: torch.device) -> Tensor:
    if ".lora_" in name:
        return initial_value(name, shape, 0)
    return _random_weight(name.replace(".base_layer", ""), shape, device)


def _varlen_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **row: Any) -> tuple[Tensor, None]:
    """The kernel that Ladle uses, so that TRL needs no flash-attn package. Inputs: [1, heads, tokens, d]."""
    from libs.kernels.attention.varlen import varlen_attention

    q, k, v = (x.squeeze(0).transpose(0, 1).to(v.dtype) for x in (q, k, v))
    bounds = (row[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    return varlen_attention(q, k, v, *bounds, scale=row["scaling"], window=None).unsqueeze(0), None


def compare(lora: Lora | None, length: int, shared: int, target: str, bench: Bench) -> None:
    job = Job.of(lora, length, shared, toy=bench.toy)
    name = f"{'LoRA' if lora else 'Whole'} at Llama-3.2-1B's shape, on examples of {length} tokens that share {shared}"
    # One peer at a time, because three models that train whole do not fit in 80 GB.
    for peer, side in peers(job).items():
        sides: dict[str, Side] = {"ladle": partial(ladle, job), peer: side}
        options: Any = {"warmup": 2, "tolerance": 1e-3 if bench.toy else 1e-2, "dtype": job.dtype, "target": target}
        bench.compare(name, sides, steps=len(job.steps) - 2, tokens=job.row_tokens, **options)


GPU_PARTS = {
    "sft": partial(compare, None, 512, 30, "1.3x"),
    "lora": partial(compare, LORA, 512, 30, "1.6x"),
    "sft_shared_prefix": partial(compare, None, 1024, 768, "3x"),
}

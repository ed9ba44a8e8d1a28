"""The flags that every `train.py` takes, with the same meaning."""

from collections.abc import Sized
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from libs.data import Batching
from libs.parallel import Mesh
from libs.training.flags.parsing import Alternatives, Flags

ComputeType = Literal["auto", "float32", "bfloat16", "float16"]
ExportType = Literal["float32", "bfloat16", "float16"]
KernelChoice = Literal["auto", "triton", "torch"]
_Ratio = Annotated[float, Field(ge=0, le=1)]
_Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainSettings(Flags):
    """A recipe subclasses this, adds its own flags, and extends the class-level tables."""

    output_dir: str | None = None
    """The run's folder; by default a new one under runs/. The same command on the same folder continues."""
    init_from: str | None = None
    """A run folder or one of its checkpoints, for a new run to start at. This is how a run is extended."""
    init_mode: Literal["full", "weights"] = "full"
    """What --init_from takes: also the optimizer's state, the step and the data position; or the weights alone."""
    dev_path: str | None = None
    """Validation data."""
    seq_len: PositiveInt = 1024
    """Tokens in a row."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the order of the data and dropout."""
    shuffle: bool = True
    """With false, data comes in file order."""

    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """auto (CUDA if there is one, else the CPU), cpu, cuda, cuda:N or mps."""
    dtype: ComputeType = "auto"
    """The compute type; auto is the fastest that the device has. Trained weights and optimizer state stay fp32."""
    export_dtype: ExportType | None = None
    """The final model's type; by default the base model's, else float32."""
    kernels: KernelChoice = "auto"
    """Triton kernels or PyTorch; auto takes Triton on a GPU, once each kernel has passed its self-check."""
    compile: bool = False
    """Run the model's blocks through torch.compile."""
    activation_checkpointing: bool = False
    """Recompute each block in backward, to save memory."""

    train_steps: PositiveInt | None = None
    """The length of the run, and so of the schedule, in optimizer steps."""
    num_epochs: PositiveFloat | None = None
    """The length of the run in passes over the data; 1 if --train_steps is not given either."""
    stop_after_steps: PositiveInt | None = None
    """Save and exit after this step. The schedule is unchanged."""
    stop_after_minutes: PositiveFloat | None = None
    """Save and exit after this long. The schedule is unchanged."""
    global_batch_size: PositiveInt | None = None
    """Sequences or examples in an optimizer step, over all ranks. It alone defines the maths."""
    micro_batch_size: PositiveInt = 1
    """Rows of --seq_len tokens in a forward pass. It changes memory and speed only."""
    gradient_accumulation_steps: PositiveInt | None = None
    """Another way to give the global batch: this × --micro_batch_size × data-parallel ranks."""

    optimizer: Literal["adamw", "adafactor", "muon"] = "adamw"
    """muon leaves embeddings, the head and vectors to AdamW."""
    learning_rate: PositiveFloat = 3e-4
    """The schedule's peak."""
    lr_scheduler: Literal["constant", "cosine", "linear", "wsd"] = "cosine"
    """What follows the warm-up. wsd holds the peak, then falls linearly over --decay_steps."""
    warmup_ratio: _Ratio | None = None
    """The share of the run over which the rate rises from 0."""
    warmup_steps: NonNegativeInt | None = None
    """The same, in steps."""
    decay_steps: PositiveInt | None = None
    """The length of wsd's decay; by default a fifth of the run. The checkpoint before it is kept."""
    decay_ratio: Annotated[float, Field(gt=0, le=1)] | None = None
    """The same, as a share of the run."""
    min_lr_ratio: _Ratio = 0.0
    """Where the schedule ends, as a share of the peak."""
    weight_decay: NonNegativeFloat = 0.0
    """On matrices only, never on norms and biases."""
    grad_clip: NonNegativeFloat = 1.0
    """The largest norm of the whole model's gradient; 0 is off."""
    adam_beta1: _Beta = 0.9
    """AdamW's decay of the mean gradient."""
    adam_beta2: _Beta = 0.95
    """AdamW's decay of the mean squared gradient."""
    adam_eps: PositiveFloat = 1e-8
    """Added to AdamW's denominator."""
    muon_momentum: _Beta = 0.95
    """Muon's Nesterov momentum."""
    adafactor_beta2_decay: Annotated[float, Field(le=0)] = -0.8
    """The exponent of Adafactor's decay of the mean squared gradient."""
    adafactor_low_memory: bool = False
    """Step Adafactor one parameter at a time."""

    eval_interval: NonNegativeInt = 0
    """Steps between evaluations. One also follows the last step; with 0, only that one."""
    eval_iters: PositiveInt | None = None
    """The most global batches in an evaluation; by default all of the validation data."""
    save_interval: NonNegativeInt = 500
    """Steps between checkpoints. One also follows the last step; with 0, only that one."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints stay. So does the one with the best evaluation loss."""
    log_interval: PositiveInt | None = None
    """Steps between progress lines, off a terminal; by default one every ten seconds."""
    tensorboard: bool = False
    """Also log to TensorBoard."""
    tensorboard_dir: str | None = None
    """TensorBoard's folder; by default tensorboard/ in the run's."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project."""
    wandb_run_name: str | None = None
    """By default the name of the run's folder."""
    wandb_watch: Literal["false", "gradients", "all"] = "false"
    """Log histograms of the gradients, or of the weights too, at the first and every hundredth step."""
    wandb_log_model: bool = False
    """Upload the final model as an artifact."""
    profile: bool = False
    """Profile up to three steps. A trace and the ten costliest operations go to profile/ in the run's folder."""
    dry_run: bool = False
    """Check the settings and the data, print parameters, tokens and memory per rank, and train nothing."""

    has_presets = True
    alternatives: ClassVar[Alternatives] = (
        (("train_steps",), ("num_epochs",)),
        (("global_batch_size",), ("gradient_accumulation_steps",)),
        (("warmup_ratio",), ("warmup_steps",)),
        (("decay_ratio",), ("decay_steps",)),
    )
    not_stored: ClassVar[frozenset[str]] = frozenset({"stop_after_steps", "stop_after_minutes", "dry_run", "profile"})
    """Flags that belong to one command rather than to the run, and stay out of run.yaml."""
    resolved_later: ClassVar[frozenset[str]] = frozenset()
    """Flags that the recipe gives to `Run.resolve`. A command that leaves one out continues with the run's value."""
    free_on_resume: ClassVar[frozenset[str]] = not_stored | {
        *("output_dir", "dev_path", "device", "kernels", "compile", "activation_checkpointing", "export_dtype"),
        *("micro_batch_size", "adafactor_low_memory", "eval_interval", "eval_iters", "save_interval"),
        *("keep_checkpoints", "log_interval", "tensorboard", "tensorboard_dir", "wandb_project", "wandb_run_name"),
        *("wandb_watch", "wandb_log_model"),
    }
    """Flags that leave the maths alone, and so may change when a run continues."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.train_steps and self.lr_scheduler == "wsd" and (self.decay_steps or 0) > self.train_steps:
            raise ValueError(f"--decay_steps {self.decay_steps} is more than --train_steps {self.train_steps}")
        return self

    def unused(self) -> dict[str, str]:
        rules = [
            (self.lr_scheduler != "wsd", ["decay_steps", "decay_ratio"], "it is for --lr_scheduler wsd"),
            (self.lr_scheduler == "constant", ["min_lr_ratio"], "--lr_scheduler constant never decays"),
            (self.optimizer == "adafactor", ["adam_beta1", "adam_beta2", "adam_eps"], "the optimizer is adafactor"),
            (self.optimizer != "muon", ["muon_momentum"], "it is for --optimizer muon"),
            (
                self.optimizer != "adafactor",
                ["adafactor_beta2_decay", "adafactor_low_memory"],
                "it is for --optimizer adafactor",
            ),
            (not self.init_from, ["init_mode"], "it is for --init_from"),
            (not self.tensorboard, ["tensorboard_dir"], "add --tensorboard"),
            (not self.wandb_project, ["wandb_run_name", "wandb_watch", "wandb_log_model"], "add --wandb_project"),
        ]
        return super().unused() | {name: why for applies, names, why in rules if applies for name in names}

    @property
    def compute_dtype(self) -> torch.dtype:
        """`dtype` for torch. `Run` resolves "auto", which needs the device."""
        return getattr(torch, self.dtype)

    def batch_size_on(self, ranks: int) -> int:
        """The global batch that these settings give on so many data-parallel ranks."""
        return self.global_batch_size or self.micro_batch_size * (self.gradient_accumulation_steps or 1) * ranks

    def batching(self, mesh: Mesh) -> Batching:
        size = self.batch_size_on(mesh.dp.size)
        return Batching(size, self.micro_batch_size, self.seq_len, self.seed, self.shuffle, mesh.dp.rank, mesh.dp.size)

    def total_steps(self, batches: Sized) -> int:
        return self.train_steps or max(1, round((self.num_epochs or 1) * len(batches)))


def choose_dtype(name: ComputeType, device: torch.device) -> torch.dtype:
    """The compute type that `--dtype` means on `device`."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Without these instructions a CPU emulates bf16, dozens of times slower than it computes fp32.
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32

"""The flags that every `train.py` takes. They mean the same in every recipe."""

import os
import re
from collections.abc import Sized
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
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
from libs.errors import UserError
from libs.parallel import Mesh
from libs.training import migrate
from libs.training.checkpoints.checkpoint import run_folder
from libs.training.flags.parsing import Alternatives, Flags
from libs.training.planning.machines import find_gpu
from libs.training.planning.workload import Workload
from libs.training.run.file import RUN_FILE, read_run_file

ComputeType = Literal["auto", "float32", "bfloat16", "float16"]
ExportType = Literal["float32", "bfloat16", "float16"]
KernelChoice = Literal["auto", "triton", "torch"]
_Ratio = Annotated[float, Field(ge=0, le=1)]
_Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainSettings(Flags):
    """The shared training flags. A recipe subclasses this, adds its own flags, and extends the tables below."""

    output_dir: str | None = None
    """The run's folder. By default, a new folder under runs/. Running the same command on the same folder again
    continues the run from its newest checkpoint."""
    init_from: str | None = None
    """Start a new run from another run's folder, or from one of its checkpoints. Use this to train for longer."""
    init_mode: Literal["full", "weights"] = "full"
    """What --init_from loads. full loads the weights, the optimizer state, the step number and the position in the
    data. weights loads only the weights, and starts at step 1."""
    dev_path: str | None = None
    """The validation data. With several files (a,b), each file's loss is also logged, as eval_loss/NAME. GRPO logs
    one eval_reward for all of them."""
    seq_len: PositiveInt = 1024
    """The sequence length: the most tokens in one row of a micro-batch."""
    seed: NonNegativeInt = 0
    """The random seed for the initial weights, the order of the data, and dropout."""
    shuffle: bool = True
    """Shuffle the training data. With false, it is read in the order of the files."""

    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """auto, cpu, cuda, cuda:N or mps. auto uses a CUDA GPU if there is one, and otherwise the CPU."""
    dtype: ComputeType = "auto"
    """The precision of the forward and backward passes. auto picks the fastest that the device supports. Trained
    weights are always kept in float32."""
    export_dtype: ExportType | None = None
    """The precision of the exported model. By default it is the base model's, or float32 if there is no base model."""
    kernels: KernelChoice = "auto"
    """Whether fused operations run as Triton kernels or in PyTorch. On a GPU, auto uses each Triton kernel that
    agrees with PyTorch in a quick check. Elsewhere it uses PyTorch."""
    compile: bool = False
    """Compile the model's transformer blocks with torch.compile."""
    activation_checkpointing: bool = False
    """Save memory by recomputing each block's activations in the backward pass (gradient checkpointing)."""

    train_steps: PositiveInt | None = None
    """The length of the run, and of the learning-rate schedule, in optimizer steps."""
    num_epochs: PositiveFloat | None = None
    """The length of the run in passes over the data. Without this flag or --train_steps, a run lasts one epoch."""
    stop_after_steps: PositiveInt | None = None
    """Save a checkpoint and exit after this step. The schedule does not change, so the run can be continued."""
    stop_after_minutes: PositiveFloat | None = None
    """Save a checkpoint and exit after this many minutes. The schedule does not change, so the run can be continued."""
    timeout_minutes: PositiveFloat = 30
    """With several ranks: end the job, and print every rank's stack, once a rank has kept the others waiting for this
    long. Downloading, tokenizing, compiling, saving and exporting do not count. It also limits a call of a reward."""
    global_batch_size: PositiveInt | None = None
    """The number of sequences or examples in one optimizer step, over all ranks. Only this batch setting affects the
    result. The micro-batch size and the number of GPUs change only speed and memory."""
    micro_batch_size: PositiveInt = 1
    """The number of rows of --seq_len tokens in one forward pass on one rank. Lower it to save memory. For a given
    --global_batch_size, it does not affect the result. auto takes the largest that is estimated to fit the device.
    On a GPU the default is auto, with memory to spare."""
    gradient_accumulation_steps: PositiveInt | None = None
    """An alternative to --global_batch_size, which is then this number × --micro_batch_size × the number of
    data-parallel ranks."""

    optimizer: Literal["adamw", "adamw_8bit", "adafactor", "muon"] = "adamw"
    """The optimizer. muon trains the matrices inside the blocks with Muon, and the embeddings, the output head, norms
    and biases with AdamW. adamw_8bit keeps AdamW's state in 8 bits, which takes 2 bytes a weight instead of 8."""
    learning_rate: PositiveFloat = 3e-4
    """The peak learning rate, which the schedule reaches at the end of the warm-up."""
    lr_scheduler: Literal["constant", "cosine", "linear", "wsd"] = "cosine"
    """How the learning rate changes after the warm-up. wsd (warm-up, stable, decay) holds the peak rate, and then
    lowers it linearly over the last --decay_steps."""
    warmup_ratio: _Ratio | None = None
    """The length of the warm-up as a fraction of the run. The learning rate rises linearly from 0 during it."""
    warmup_steps: NonNegativeInt | None = None
    """The length of the warm-up in steps. An alternative to --warmup_ratio."""
    decay_steps: PositiveInt | None = None
    """The length of the wsd schedule's decay in steps. By default, a fifth of the run. The last checkpoint before the
    decay is kept, so that a longer run can start from it."""
    decay_ratio: Annotated[float, Field(gt=0, le=1)] | None = None
    """The length of the wsd schedule's decay as a fraction of the run. An alternative to --decay_steps."""
    min_lr_ratio: _Ratio = 0.0
    """The learning rate at the end of the schedule, as a fraction of --learning_rate."""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay. It applies to matrices only, never to norms and biases."""
    grad_clip: NonNegativeFloat = 1.0
    """Clip the gradient of the whole model to this norm. 0 turns clipping off."""
    adam_beta1: _Beta = 0.9
    """AdamW's beta1: the decay rate of the moving average of the gradient."""
    adam_beta2: _Beta = 0.95
    """AdamW's beta2: the decay rate of the moving average of the squared gradient."""
    adam_eps: PositiveFloat = 1e-8
    """AdamW's epsilon, which is added to the denominator of the update."""
    muon_momentum: _Beta = 0.95
    """Muon's Nesterov momentum."""
    muon_experts: bool = True
    """Whether Muon also trains a mixture's stacked experts, each as a matrix of its own. With false, AdamW does."""
    adafactor_beta2_decay: Annotated[float, Field(le=0)] = -0.8
    """Adafactor's beta2_decay: at step t, its moving average of the squared gradient has beta2 = 1 - t ** this."""
    adafactor_low_memory: bool = False
    """Save memory by having Adafactor update one parameter at a time."""

    eval_interval: NonNegativeInt = 0
    """Evaluate on the validation data every this many steps, and after the last step. With 0, there are no
    evaluations between the first step and the last."""
    eval_iters: PositiveInt | None = None
    """Evaluate on at most this many global batches. By default, on all of the validation data."""
    patience: PositiveInt | None = None
    """Stop early after this many evaluations in a row without a new lowest validation loss (in GRPO, a new highest
    eval_reward), and export the best step instead of the last. It needs validation data and --eval_interval."""
    save_interval: NonNegativeInt = 500
    """Save a checkpoint every this many steps, and after the last step. 0 saves only after the last step."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints to keep. The checkpoint with the lowest validation loss (in GRPO, the
    highest eval_reward) is kept as well."""
    keep_every: PositiveInt | None = None
    """Also save a checkpoint every this many steps, and never delete those."""
    skip_steps: Annotated[str | None, Field(coerce_numbers_to_str=True)] = None
    """Steps whose data is left out, such as 310-312,480. They make no update. If the run in --output_dir has trained on
    one of them, it goes back to its last checkpoint before that step. The run remembers them."""
    log_interval: PositiveInt | None = None
    """When the output is not a terminal, print a progress line every this many steps. By default, every ten seconds.
    GRPO also shows a best and a worst answer this often, by default every ten steps."""
    tensorboard: bool = False
    """Also log the metrics to TensorBoard."""
    tensorboard_dir: str | None = None
    """The folder for TensorBoard's logs. By default, tensorboard/ in the run's folder."""
    wandb_project: str | None = None
    """Also log the metrics to this Weights & Biases project."""
    wandb_run_name: str | None = None
    """The run's name in Weights & Biases. By default, the name of the run's folder."""
    wandb_watch: Literal["false", "gradients", "all"] = "false"
    """Log histograms to Weights & Biases at step 1 and every 100 steps: of the gradients, or with all, of the
    gradients and the weights."""
    wandb_log_model: bool = False
    """Upload the final model to Weights & Biases as an artifact."""
    wandb_log_samples: bool = False
    """Send the best and worst answers that GRPO's log shows, and their prompts, to Weights & Biases too."""
    profile: bool = False
    """Profile up to three steps. The trace, and a table of the ten slowest operations, go to profile/ in the run's
    folder."""
    dry_run: bool = False
    """Check the settings and the data, print the job's memory, communication and time and whether it fits, and exit
    without training."""
    plan_ranks: PositiveInt | None = None
    """With --dry_run, plan for this many GPUs. The dry run itself needs only one process."""
    plan_gpu: str | None = None
    """With --dry_run, plan for this GPU instead of this machine's device. Give a name such as H100, A100-40GB or
    RTX4090, or only a size such as 24GB."""

    _auto_micro_batch: bool = False

    has_presets = True
    alternatives: ClassVar[Alternatives] = (
        (("train_steps",), ("num_epochs",)),
        (("global_batch_size",), ("gradient_accumulation_steps",)),
        (("warmup_ratio",), ("warmup_steps",)),
        (("decay_ratio",), ("decay_steps",)),
    )
    not_stored: ClassVar[frozenset[str]] = frozenset(
        {"stop_after_steps", "stop_after_minutes", "dry_run", "plan_ranks", "plan_gpu", "profile"}
    )
    """Flags that apply to one command and not to the whole run. They are left out of run.yaml."""
    resolved_later: ClassVar[frozenset[str]] = frozenset()
    """Flags whose values the recipe passes to `Run.resolve`. If a resuming command omits one, its old value holds."""
    free_on_resume: ClassVar[frozenset[str]] = not_stored | {
        *("output_dir", "dev_path", "device", "kernels", "compile", "activation_checkpointing", "export_dtype"),
        *("micro_batch_size", "adafactor_low_memory", "eval_interval", "eval_iters", "save_interval"),
        *("keep_checkpoints", "log_interval", "tensorboard", "tensorboard_dir", "wandb_project", "wandb_run_name"),
        *("wandb_watch", "wandb_log_model", "wandb_log_samples"),
        *("patience", "timeout_minutes", "keep_every", "skip_steps"),
    }
    """Flags that do not affect the result of a training step, and so may change when a run is resumed."""
    fixed_by_weights: ClassVar[frozenset[str]] = frozenset()
    """Flags that change what the weights compute, but not their shapes. --init_from refuses another value of these."""
    run_kind: ClassVar[str | None] = None
    """What trained the model: sft, dpo, grpo, distill, reward, esft, gpt or picotron. Runs and checkpoints store it."""
    largest: ClassVar[dict[str, int]] = {
        **dict.fromkeys(("seq_len", "global_batch_size", "micro_batch_size", "gradient_accumulation_steps"), 2**24),
        **dict.fromkeys(("train_steps", "num_epochs"), 10**10),
        "plan_ranks": 2**20,
    }
    """The largest value of each size flag. Anything above is a typing error that would hang or exhaust the machine."""

    @field_validator("init_from", "tensorboard_dir")
    @classmethod
    def _expand_home(cls, path: str | None) -> str | None:
        return path and os.path.expanduser(path)  # A shell leaves the ~ alone in --flag=~/x, and so does YAML.

    @field_validator("plan_gpu")
    @classmethod
    def _require_known_gpu(cls, name: str | None) -> str | None:
        if name is not None:
            find_gpu(name)
        return name

    @model_validator(mode="before")
    @classmethod
    def _keep_earlier_values(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        output_dir, init_from = (values.get(name) for name in ("output_dir", "init_from"))
        folders = [Path(output_dir)] if isinstance(output_dir, str) else []
        if isinstance(init_from, str):  # RUN, RUN/checkpoints or RUN/checkpoints/step-N.
            folders += [run_folder(Path(os.path.expanduser(init_from))), Path(init_from, "..", "..")]
        for folder in folders:
            with suppress(UserError, OSError, RuntimeError):  # `Run` explains what is wrong with such a folder.
                if (folder.expanduser() / RUN_FILE).is_file():
                    stored = read_run_file(folder.expanduser())[0]
                    kept = migrate.FORMER_DEFAULTS.keys() & stored.keys() & cls.model_fields.keys()
                    if not (output_dir and folder == Path(output_dir)):
                        kept -= migrate.NOT_PASSED_ON
                    return {name: stored[name] for name in kept} | values
        return values

    @model_validator(mode="wrap")
    @classmethod
    def _read_auto_micro_batch(cls, values: Any, validate: Any) -> Self:
        """The field stays a number, which is 1 until `Run.plan` has chosen it."""
        if not isinstance(values, dict) or str(values.get("micro_batch_size")).lower() != "auto":
            return validate(values)
        settings = validate(values | {"micro_batch_size": 1})
        if not settings.global_batch_size:
            raise ValueError("--micro_batch_size auto needs --global_batch_size, or the device would decide the result")
        settings._auto_micro_batch = True
        return settings

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for name, limit in self.largest.items():
            if (getattr(self, name, None) or 0) > limit:
                raise ValueError(
                    f"--{name} {getattr(self, name):,} is too large. The most that Ladle accepts is {limit:,}"
                )
        if self.gradient_accumulation_steps and self.batch_size_on(1) > self.largest["global_batch_size"]:
            raise ValueError(
                f"--micro_batch_size × --gradient_accumulation_steps is {self.batch_size_on(1):,}, which is too large. "
                f"The largest batch that Ladle accepts is {self.largest['global_batch_size']:,}"
            )
        if self.patience and not self.eval_interval:
            raise ValueError("--patience counts evaluations, so it needs --eval_interval N to evaluate every N steps")
        if self.train_steps and self.lr_scheduler == "wsd" and (self.decay_steps or 0) > self.train_steps:
            raise ValueError(f"--decay_steps {self.decay_steps} is more than --train_steps {self.train_steps}")
        if self.stop_after_steps in self.skipped_steps:
            raise ValueError(f"--stop_after_steps {self.stop_after_steps} is one of --skip_steps. Stop after another")
        if conflict := self.conflict():
            raise ValueError(conflict)
        return self

    @property
    def skipped_steps(self) -> frozenset[int]:
        return parse_steps(self.skip_steps)

    def conflict(self) -> str | None:
        """Why two of the flags cannot go together. The planner asks too, about the settings that it tries."""
        if self.optimizer != "adamw_8bit":
            return None
        work = self.workload()
        if work.deepspeed_file:
            return "--optimizer adamw_8bit does not work with --deepspeed_config. Use --fsdp full_shard, or adamw"
        if work.tp_size > 1:
            return "--optimizer adamw_8bit does not work with --tp_size, which would cut its blocks apart. Use adamw"
        if work.fsdp and (work.ep_size or 1) > 1:
            return "--optimizer adamw_8bit does not work with --ep_size and --fsdp together. Use adamw"
        return None

    def workload(self) -> Workload:
        """The job as plain values, which are the same for every recipe."""
        values = {field.name: getattr(self, field.name, None) for field in fields(Workload)}
        return Workload(**{name: value for name, value in values.items() if value is not None})

    def unused(self) -> dict[str, str]:
        is_adafactor = self.optimizer == "adafactor"
        rules = [
            (self.lr_scheduler != "wsd", ["decay_steps", "decay_ratio"], "it is for --lr_scheduler wsd"),
            (self.lr_scheduler == "constant", ["min_lr_ratio"], "--lr_scheduler constant never decays"),
            (is_adafactor, ["adam_beta1", "adam_beta2", "adam_eps"], "the optimizer is adafactor"),
            (self.optimizer != "muon", ["muon_momentum", "muon_experts"], "it is for --optimizer muon"),
            (not is_adafactor, ["adafactor_beta2_decay", "adafactor_low_memory"], "it is for --optimizer adafactor"),
            (not self.init_from, ["init_mode"], "it is for --init_from"),
            (not self.dry_run, ["plan_ranks", "plan_gpu"], "it is for --dry_run"),
            (not self.tensorboard, ["tensorboard_dir"], "add --tensorboard"),
            (not self.wandb_project, ["wandb_run_name", "wandb_watch", "wandb_log_model"], "add --wandb_project"),
            (not self.wandb_project, ["wandb_log_samples"], "add --wandb_project"),
        ]
        return super().unused() | {name: why for applies, names, why in rules if applies for name in names}

    @property
    def compute_dtype(self) -> torch.dtype:
        """`dtype` as a `torch.dtype`. Read it from `run.settings`, where "auto" has been replaced by a real type."""
        return getattr(torch, self.dtype)

    @property
    def wants_auto_micro_batch(self) -> bool:
        """Whether --micro_batch_size is auto, and has not been chosen yet."""
        return self._auto_micro_batch

    def with_micro_batch(self, rows: int) -> Self:
        settings = self.model_copy(update={"micro_batch_size": rows})
        settings._auto_micro_batch = False
        return settings

    def batch_size_on(self, ranks: int) -> int:
        """The global batch size that these settings give on `ranks` data-parallel ranks."""
        return self.global_batch_size or self.micro_batch_size * (self.gradient_accumulation_steps or 1) * ranks

    def batching(self, mesh: Mesh) -> Batching:
        size = self.batch_size_on(mesh.dp.size)
        return Batching(size, self.micro_batch_size, self.seq_len, self.seed, self.shuffle, mesh.dp.rank, mesh.dp.size)

    def rate_scale(self, step_tokens: int) -> float:
        """What the recipe multiplies --learning_rate by, if a step has this many tokens."""
        return 1.0

    def total_steps(self, batches: Sized) -> int:
        return self.train_steps or max(1, round((self.num_epochs or 1) * len(batches)))


def parse_steps(text: str | None) -> frozenset[int]:
    """The steps in a value of --skip_steps."""
    steps: set[int] = set()
    for part in text.split(",") if text else ():
        match = re.fullmatch(r"\s*([0-9]{1,12})(?:-([0-9]{1,12}))?\s*", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 0 < first <= last < first + 10**6 - len(steps):
            raise ValueError(
                f"--skip_steps {text}: write steps or ranges, such as 310-312,480, of up to a million steps"
            )
        steps.update(range(first, last + 1))
    return frozenset(steps)


def choose_dtype(name: ComputeType, device: torch.device) -> torch.dtype:
    """The compute type that `--dtype` means on `device`."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Without these instructions a CPU emulates bf16, which is dozens of times slower than its fp32.
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32

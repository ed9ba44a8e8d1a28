"""DeepSpeed's ZeRO 1, 2 and 3 behind the engine interface.

| stage | sharded over the ranks |
|---|---|
| 1 | fp32 master weights and Adam's moments |
| 2 | also gradients |
| 3 | also the weights that forward and backward use, frozen ones included |
"""

import copy
import errno
import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from libs.data import Batch
from libs.errors import UserError
from libs.kernels.matmul import fastest_matmuls
from libs.parallel import Mesh, allocate
from libs.parallel.host import use_share_of_cores
from libs.parallel.model import LossFunction
from libs.parallel.rounding import Shard
from libs.parallel.shards import move_buffers
from libs.training.checkpoints.buffers import save_buffers
from libs.training.checkpoints.checkpoint import Checkpoint
from libs.training.checkpoints.zero_state import MOMENTS, TAG, Piece, ZeroCheckpoint, write_index
from libs.training.engine import Engine, NotFiniteError
from libs.training.flags.settings import TrainSettings
from libs.training.loss import model_loss
from libs.training.optimizers import build_optimizer

Read = Callable[[str, tuple[slice, ...]], Tensor]

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class ZeroEngine(Engine):
    """Trains `model`, whose parameters are on the meta device, with AdamW. `config` comes from `zero_config`.

    `read(name, slices)` gives the first weights. At stage 3 they are read and sharded one tensor at a time, so
    no rank ever holds the model.
    """

    checkpoint_format = "deepspeed"

    def __init__(
        self, model: nn.Module, read: Read, config: dict[str, Any], settings: TrainSettings, mesh: Mesh
    ) -> None:
        super().__init__(model, settings, mesh)
        self._stage = config["zero_optimization"]["stage"]
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self._trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._adamw = build_optimizer(model, settings)  # Now, because ZeRO will flatten the parameters.
        config = _with_bucket_sizes(config, self._shapes)
        with redirect_stdout(sys.stderr):
            deepspeed = _start_deepspeed(config, mesh)
            rounded = self._load_weights(deepspeed, read, config)
            self._engine = deepspeed.initialize(model=model, optimizer=self._adamw, config=config)[0]
        self._zero = self._engine.optimizer
        self._zero.loss_scaler.raise_error_at_min_scale = False  # `update` reports it, with the step.
        self._masters, self._pieces = self._find_pieces()
        # DeepSpeed copies its fp32 master weights from the 16-bit ones, which have been rounded. Read them again.
        for name in rounded & self._pieces.keys():
            piece = self._pieces[name]
            self._master(piece).copy_(piece.of_whole(self._whole(read, name)))
        self._adam_steps = 0
        self._reached: list[int] = []
        """The index of each parameter that backward has reached in this step, in the order that it did."""
        index_of = {id(parameter): index for index, parameter in enumerate(self._trained.values())}
        for parameter in self._trained.values():
            parameter.register_post_accumulate_grad_hook(lambda reached: self._reached.append(index_of[id(reached)]))
        self._gradients: dict[int, Tensor] = {}
        if settings.wandb_watch != "false":
            self._adamw.register_step_pre_hook(self._keep_gradients)
        if "offload_optimizer" in config["zero_optimization"]:
            use_share_of_cores()
        self._engine.train()

    def accumulate(self, batch: Batch, loss_fn: LossFunction = model_loss) -> None:
        self._gradients = {}
        objective = self._objective(batch, self.mesh.world_size)  # ZeRO averages over the ranks.
        for index, micro_batch in enumerate(batch.to(self.mesh.device).micro_batches, start=1):
            self._engine.set_gradient_accumulation_boundary(index == len(batch.micro_batches))
            with torch.enable_grad(), fastest_matmuls(self.mesh.device, self.module):
                self._engine.backward(objective(self._in_compute_type(loss_fn)(self._engine, micro_batch)))

    def _update(self, lr_factor: float) -> dict[str, float]:
        sums, _ = self._read_step()
        self._require_same_parameters()
        scaler, rate = self._zero.loss_scaler, self.settings.learning_rate * lr_factor
        scale = scaler.cur_scale
        may_skip = scaler.dynamic and scale > scaler.min_scale
        if not (math.isfinite(sums["loss"]) or may_skip):
            raise NotFiniteError(f"the loss is {sums['loss']:.4g}")
        for group in self._adamw.param_groups:
            group["lr"] = rate
        self._engine.step()  # It clips, and leaves the weights alone if the gradient is not finite.
        if self._zero.overflow and not may_skip:
            raise NotFiniteError(f"the loss is {sums['loss']:.4g} and the gradient norm is not finite")
        self._adam_steps += not self._zero.overflow
        norm = math.inf if self._zero.overflow else float(self._engine.get_global_grad_norm())
        metrics = {"loss": sums["loss"], "lr": rate, "grad_norm": norm} | sums
        return metrics | {"loss_scale": scale} if self.settings.dtype == "float16" else metrics

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name in self._trained:
            weight = torch.zeros(self._shapes[name], device=self.mesh.device)
            if piece := self._pieces.get(name):
                piece.of_whole(weight).copy_(self._master(piece))
            if self.mesh.world_size > 1:
                dist.all_reduce(weight)
            yield name, weight

    def save(self, folder: Path) -> Callable[[], object]:
        files: dict[str, Any] = {}
        frozen = {name for name, p in self.module.named_parameters(remove_duplicate=False) if not p.requires_grad}

        def keep(state_dict: dict[str, Any], path: str) -> None:
            if "module" in state_dict:  # DeepSpeed would keep the second name of a frozen, tied weight.
                state_dict["module"] = {k: v for k, v in state_dict["module"].items() if k not in frozen}
            files[path] = tree_map(_host_copy, state_dict, is_leaf=lambda value: isinstance(value, torch.Size))

        # DeepSpeed decides what goes into which file. Writing them is left to the saving thread.
        self._engine.checkpoint_engine.save = keep
        self._engine.save_checkpoint(str(folder), TAG, exclude_frozen_parameters=True)
        del self._engine.checkpoint_engine.save
        pieces = self.mesh.gather(self._pieces)
        write_buffers = save_buffers(self.module, self.mesh, folder)

        def write() -> None:
            while files:
                _save(*files.popitem())
            write_buffers()
            if self.mesh.is_main:
                write_index(folder, {name: self._shapes[name] for name in self._trained}, pieces)

        return write

    def _load_state(self, checkpoint: Checkpoint, weights_only: bool) -> None:
        stored = checkpoint.masters()
        checkpoint.require_shapes(stored.shapes, {name: self._shapes[name] for name in self._trained})
        for name, piece in self._pieces.items():
            if isinstance(stored, ZeroCheckpoint):
                stored.read_into(self._master(piece), name, piece.start)
            else:
                self._master(piece).copy_(piece.of_whole(stored[name]))
        self._copy_masters_to_model()
        if weights_only or not isinstance(stored, ZeroCheckpoint):
            return
        self._adam_steps = checkpoint.engine_state["adam_steps"]
        if self._zero.loss_scaler.dynamic:
            vars(self._zero.loss_scaler).update(checkpoint.engine_state.get("loss_scaler", {}))
        if not self._adam_steps:  # float16 skipped every step so far, so there are no moments yet.
            return
        for master in self._masters:
            step = torch.tensor(float(self._adam_steps), device=master.device)
            self._adamw.state[master] = {"step": step} | {moment: torch.zeros_like(master) for moment in MOMENTS}
        for name, piece in self._pieces.items():
            for moment in MOMENTS:
                target = piece.of(self._adamw.state[self._masters[piece.flat]][moment])
                stored.read_into(target, name, piece.start, moment)

    def scalar_state(self) -> dict[str, Any]:
        scaler = self._zero.loss_scaler
        scaling = {"loss_scaler": {key: getattr(scaler, key) for key in _SCALER_STATE}} if scaler.dynamic else {}
        return super().scalar_state() | {"adam_steps": self._adam_steps} | scaling

    def local_gradients(self) -> dict[str, Tensor]:
        held = self._pieces.items()
        return {name: piece.of(self._gradients[piece.flat]) for name, piece in held if piece.flat in self._gradients}

    def _forward_only(self, batch: Batch, loss_fn: LossFunction, objective: Callable[[Any], Tensor]) -> None:
        for micro_batch in batch.micro_batches:
            objective(loss_fn(self._engine, micro_batch))

    def _require_same_parameters(self) -> None:
        """ZeRO adds up the ranks' gradients in the order that they appear, without checking whose they are."""
        reached, self._reached = self._reached, []
        if self.mesh.world_size == 1:
            return
        digest = hash(tuple(sorted(set(reached)) if self._stage == 1 else reached)) % 2**62
        highest_and_lowest = torch.tensor([digest, -digest], device="cpu")
        dist.all_reduce(highest_and_lowest, dist.ReduceOp.MAX, group=self.mesh.host_group)
        if highest_and_lowest.sum() != 0:
            raise UserError(
                "The ranks used different parameters in this step, as when an expert gets no token on one rank. "
                "DeepSpeed would mix up their gradients, so nothing was updated. Use FSDP2 (--fsdp), which allows it."
            )

    def _master(self, piece: Piece) -> Tensor:
        return piece.of(self._masters[piece.flat])

    def _whole(self, read: Read, name: str) -> Tensor:
        return read(name, tuple(slice(0, size) for size in self._shapes[name])).expand(self._shapes[name])

    def _load_weights(self, deepspeed: Any, read: Read, config: dict[str, Any]) -> set[str]:
        """Rank 0 reads the weights and DeepSpeed sends them on. Returns the trained ones that the cast rounded."""
        rounded: set[str] = set()
        first: Any = None
        for name, parameter in self.module.named_parameters():
            parameter.data = parameter.data.to(self.settings.compute_dtype)
            holder = nn.ParameterList([parameter])
            allocate(holder, self.mesh.device)
            if self.mesh.is_main and not self.settings.dry_run:
                value = self._whole(read, name).to(self.mesh.device)
                parameter.detach().copy_(value)
                if parameter.requires_grad and value.dtype != parameter.dtype and (parameter != value).any():
                    rounded.add(name)
            if first is not None:
                first.convert_to_zero_parameters(param_list=[parameter])
            elif self._stage == 3:
                deepspeed.zero.Init(module=holder, config_dict_or_path=config)
                first = parameter
        move_buffers(self.module, self.mesh.device)
        return self.mesh.broadcast(rounded)

    def _find_pieces(self) -> tuple[list[Tensor], dict[str, Piece]]:
        """This rank's flat fp32 master tensors, and where each parameter is in them (and so in Adam's moments)."""
        zero, rank, pieces = self._zero, self.mesh.rank, {}
        if self._stage == 3:  # Each parameter is cut into equal parts, the last of them padded.
            for name, parameter in self._trained.items():
                flat, offset, size = zero.grad_position[zero.get_param_id(parameter)]
                pieces[name] = Piece(flat, offset, rank * size, min(size, self._shapes[name].numel() - rank * size))
            masters = zero.fp32_partitioned_groups_flat
        else:  # A group's parameters are views of one flat tensor, and that is cut into equal parts.
            masters = zero.single_partition_of_fp32_groups
            flat_of = {parameter: flat for flat, group in enumerate(zero.bit16_groups) for parameter in group}
            for name, parameter in self._trained.items():
                size = len(masters[flat_of[parameter]])
                offset = int(parameter.storage_offset()) - rank * size
                first, last = max(offset, 0), min(offset + parameter.numel(), size)
                pieces[name] = Piece(flat_of[parameter], first, first - offset, last - first)
        return masters, {name: piece for name, piece in pieces.items() if piece.size > 0}

    @contextmanager
    def _shards(self) -> Iterator[list[Shard]]:
        shards = []
        for name, piece in self._pieces.items():
            shape = self._shapes[name]
            shards.append(Shard(name, self._master(piece), shape, (slice(None),) * len(shape), piece.start))
        yield shards
        self._copy_masters_to_model()

    def _copy_masters_to_model(self) -> None:
        if self._stage < 3:
            self._zero.update_lp_params()
            return
        self._zero.checkpoint_event_prologue()  # Lets go of gathered copies, which would be stale.
        for name, piece in self._pieces.items():
            shard = self._trained[name].ds_tensor  # type: ignore[attr-defined]
            shard.detach()[: piece.size] = self._master(piece)
        self._zero.checkpoint_event_epilogue()

    def _keep_gradients(self, optimizer: Any, *_: Any) -> None:
        """ZeRO frees each gradient as soon as it has stepped on it."""
        stepped = {id(master) for group in optimizer.param_groups for master in group["params"]}
        for flat, master in enumerate(self._masters):
            if id(master) in stepped and master.grad is not None:
                self._gradients[flat] = master.grad


def _with_bucket_sizes(config: dict[str, Any], shapes: dict[str, torch.Size]) -> dict[str, Any]:
    """Sizes that were left out or "auto" follow the model's width, by the Hugging Face Trainer's rule."""
    width = min(max(shapes.values(), key=torch.Size.numel))  # The embedding is [vocabulary, width].
    zero = config["zero_optimization"]
    sizes = {"reduce_bucket_size": width**2}
    if zero["stage"] == 3:
        sizes |= {"stage3_prefetch_bucket_size": int(0.9 * width**2), "stage3_param_persistence_threshold": 10 * width}
    missing = {key: size for key, size in sizes.items() if key.removeprefix("stage3_") not in zero}
    return config | {"zero_optimization": missing | zero}


def _start_deepspeed(config: dict[str, Any], mesh: Mesh) -> Any:
    """The `deepspeed` module, joined to the mesh's ranks, once it has accepted `config`."""
    os.environ["DS_ACCELERATOR"] = mesh.device.type
    os.environ.setdefault("LOCAL_RANK", str(mesh.device.index or 0))
    try:
        import deepspeed
    except ImportError:
        raise UserError("--deepspeed_config needs deepspeed. Install it with: pip install deepspeed") from None
    if deepspeed.get_accelerator().device_name() != mesh.device.type:  # Another library imported it first.
        raise UserError(f"DeepSpeed has chosen another device than --device. Set DS_ACCELERATOR={mesh.device.type}.")
    logger = logging.getLogger("DeepSpeed")
    logger.handlers = [logging.StreamHandler(sys.stderr)]  # Standard output is for results.
    if not mesh.is_main:
        logger.setLevel(logging.ERROR)
    # torch's notes to DeepSpeed's authors, which would otherwise be printed at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # On a CPU it would first spend a minute compiling a shared-memory all-reduce. gloo does without a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    mesh.device_mesh("dp_cp")  # One process has no group until something asks for one.
    deepspeed.init_distributed(auto_mpi_discovery=False)
    if config["fp16"]["enabled"] and not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError("DeepSpeed cannot compute in --dtype float16 on this device. Use bfloat16 or float32.")
    try:
        deepspeed.DeepSpeedConfig(config)
    except (ValueError, AssertionError, TypeError) as error:
        details: list[Any] = getattr(error, "errors", list)()  # pydantic's, one for each key.
        cause = "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in details) or error
        raise UserError(f"DeepSpeed refuses the file given as --deepspeed_config: {cause}.") from None
    return deepspeed


def _host_copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.copy(value)


def _save(path: str, state: dict[str, Any]) -> None:
    try:
        with open(path, "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())  # Rank 0, which commits, may be on another machine.
    except RuntimeError as error:  # torch's zip writer hides the failed write behind an error of its own.
        hidden = error.__context__
        raise (hidden if isinstance(hidden, OSError) else OSError(errno.EIO, str(error), path)) from None

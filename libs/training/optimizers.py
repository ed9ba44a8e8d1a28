"""AdamW, Adafactor and Muon, each giving the same update on shards as on one process."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from libs.parallel import local, local_slices, whole
from libs.parallel.shards import is_dtensor
from libs.training.adamw_8bit import AdamW8bit
from libs.training.flags.settings import TrainSettings

# The Newton-Schulz coefficients of torch's Muon. Five rounds take every singular value to between about 0.7 and 1.2.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ROUNDS = 5
# Matrices of one shape are orthogonalised together, up to this many elements at a time.
_MUON_BATCH_ELEMENTS = 2**26


def build_optimizer(
    model: nn.Module, settings: TrainSettings, lr_ratios: Mapping[str, float] | None = None
) -> Optimizer:
    """The optimizer that the settings name, over the parameters that train. Build it after sharding.

    A parameter that `lr_ratios` names trains at that multiple of the learning rate.
    """
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    rate, decay = settings.learning_rate, settings.weight_decay
    lr_ratios = lr_ratios or {}
    if unknown := lr_ratios.keys() - trained.keys():
        raise ValueError(f"lr_ratios names {min(unknown)}, which is not a parameter that trains.")
    ratios = {id(trained[name]): ratio for name, ratio in lr_ratios.items()}

    def groups(parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
        # The first group's rate is the one that is logged.
        members: dict[tuple[float, bool], list[Tensor]] = {(1, True): [], (1, False): []}
        for parameter in parameters:
            members.setdefault((ratios.get(id(parameter), 1), parameter.ndim >= 2), []).append(parameter)
        return [
            {"params": group, "lr": rate * ratio, "weight_decay": decay if matrices else 0.0}
            for (ratio, matrices), group in members.items()
        ]

    def adamw(parameters: Iterable[Tensor]) -> Optimizer:
        betas = (settings.adam_beta1, settings.adam_beta2)
        return torch.optim.AdamW(groups(parameters), rate, betas, settings.adam_eps, fused=True)

    if settings.optimizer == "adamw":
        return adamw(trained.values())
    if settings.optimizer == "adamw_8bit":
        betas = (settings.adam_beta1, settings.adam_beta2)
        return AdamW8bit(groups(trained.values()), rate, betas, settings.adam_eps, compile=settings.compile)
    if settings.optimizer == "adafactor":
        options = {"beta2_decay": settings.adafactor_beta2_decay, "foreach": not settings.adafactor_low_memory}
        return WholeMatrices(torch.optim.Adafactor(groups(trained.values()), rate, **options))  # type: ignore[arg-type]

    # Muon is for matrices that map hidden states to hidden states. Embeddings and the head are left to AdamW.
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    hidden = {
        name: parameter
        for name, parameter in trained.items()
        if parameter.ndim == 2 and id(parameter) not in tables and "lm_head" not in name and "embed" not in name
    }
    dtype = torch.bfloat16 if settings.dtype == "bfloat16" else torch.float32
    muon = Muon(groups(hidden.values()), rate, settings.muon_momentum, decay, dtype)
    return _Joint(muon, adamw(parameter for name, parameter in trained.items() if name not in hidden))


class Muon(Optimizer):
    """Nesterov momentum, orthogonalised, then scaled to the size of an AdamW update so that one rate serves both.

    This is `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, except that it is correct on shards, batches
    matrices of equal shape, and orthogonalises in `dtype`: torch's always rounds to bf16, which magnifies
    the differences between layouts and which many CPUs only emulate.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for shape, parameters in by_shape.items():
                count = max(1, _MUON_BATCH_ELEMENTS // shape.numel())
                for start in range(0, len(parameters), count):
                    self._step_batch(parameters[start : start + count], group)

    def _step_batch(self, parameters: list[Any], group: dict[str, Any]) -> None:
        directions = []
        for parameter in parameters:
            state = self.state[parameter]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            state["momentum_buffer"].lerp_(parameter.grad, 1 - group["momentum"])
            directions.append(whole(parameter.grad.lerp(state["momentum_buffer"], group["momentum"]).to(self._dtype)))
        updates = _orthogonalize(torch.stack(directions))
        step_size = group["lr"] * 0.2 * max(updates.shape[1:]) ** 0.5
        for parameter, update in zip(parameters, updates, strict=True):
            shard = local(parameter).mul_(1 - group["lr"] * group["weight_decay"])
            shard.sub_(update[local_slices(parameter)].to(shard.device), alpha=step_size)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """matrices: [count, rows, columns], each taken to nearly U Vᵀ of its singular value decomposition."""
    a, b, c = _NEWTON_SCHULZ
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class _Joint(Optimizer):
    """Several optimizers over different parameters, presented as one, with all their groups and their state."""

    def __init__(self, *parts: Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self._parts = parts
        for part in parts:
            self.state.update(part.state)
            part.state = self.state

    def step(self) -> None:  # type: ignore[override]
        for part in self._parts:
            part.step()


class WholeMatrices(_Joint):
    """Wraps an optimizer that needs whole matrices, such as Adafactor, so that it gives the same update on shards.

    Each sharded parameter in turn is gathered with its gradient and its optimizer state, updated on every rank, and
    sharded again. So only one parameter is whole at a time.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if plain := [parameter for parameter in group["params"] if not is_dtensor(parameter)]:
                self._step_only(group, plain, self.state)
            for parameter in group["params"]:
                if is_dtensor(parameter) and parameter.grad is not None:
                    self._step_gathered(group, parameter)

    def _step_gathered(self, group: dict[str, Any], parameter: Any) -> None:
        gathered = nn.Parameter(whole(parameter))
        gathered.grad = whole(parameter.grad)
        kept, mine = self.state[parameter], local_slices(parameter)
        state = {key: whole(value) if is_dtensor(value) else value for key, value in kept.items()}
        self._step_only(group, [gathered], defaultdict(dict, {gathered: state}))
        local(parameter).copy_(gathered[mine])
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                if key not in kept or not is_dtensor(kept[key]):
                    kept[key] = torch.empty_like(parameter, dtype=value.dtype)
                local(kept[key]).copy_(value[mine])
            else:
                kept[key] = value

    def _step_only(self, group: dict[str, Any], parameters: list[Any], state: Any) -> None:
        (optimizer,) = self._parts
        optimizer.param_groups, optimizer.state = [group | {"params": parameters}], state
        optimizer.step()

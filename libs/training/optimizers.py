"""AdamW, Adafactor and Muon, each giving the same update on shards as on one process."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from libs.parallel import Mesh, local, whole
from libs.parallel.shards import is_dtensor, local_slices
from libs.training.adafactor import Adafactor
from libs.training.adamw_8bit import AdamW8bit
from libs.training.flags.settings import TrainSettings
from libs.training.muon import Muon


def build_optimizer(
    model: nn.Module, settings: TrainSettings, lr_ratios: Mapping[str, float] | None = None
) -> Optimizer:
    """The optimizer that the settings name, over the parameters that train. Build it after sharding.

    A parameter that `lr_ratios` names trains at that multiple of the learning rate.
    """
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    rate, decay, betas = settings.learning_rate, settings.weight_decay, (settings.adam_beta1, settings.adam_beta2)
    lr_ratios = lr_ratios or {}
    if unknown := lr_ratios.keys() - trained.keys():
        raise ValueError(f"lr_ratios names {min(unknown)}, which is not a parameter that trains.")
    ratios = {id(trained[name]): ratio for name, ratio in lr_ratios.items()}

    def groups(parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
        # The first group's rate is the one that is logged.
        members: dict[tuple[float, bool, int], list[Tensor]] = {(1, True, 0): [], (1, False, 0): []}
        meshes: dict[Any, int] = {}  # A fused update needs its tensors on one mesh, and experts have their own.
        for parameter in parameters:
            mesh = meshes.setdefault(getattr(parameter, "device_mesh", None), len(meshes))
            members.setdefault((ratios.get(id(parameter), 1), parameter.ndim >= 2, mesh), []).append(parameter)
        return [
            {"params": group, "lr": rate * ratio, "weight_decay": decay if matrices else 0.0}
            for (ratio, matrices, _), group in members.items()
        ]

    def adamw(parameters: Iterable[Tensor]) -> Optimizer:
        return torch.optim.AdamW(groups(parameters), rate, betas, settings.adam_eps, fused=True)

    if settings.optimizer == "adamw":
        return adamw(trained.values())
    if settings.optimizer == "adamw_8bit":
        return AdamW8bit(groups(trained.values()), rate, betas, settings.adam_eps, compile=settings.compile)
    if settings.optimizer == "adafactor":
        options = {"beta2_decay": settings.adafactor_beta2_decay, "foreach": not settings.adafactor_low_memory}
        return WholeMatrices(Adafactor(groups(trained.values()), rate, **options))  # type: ignore[arg-type]

    # Muon is for matrices that map hidden states to hidden states. Embeddings and the head are left to AdamW.
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    hidden = {
        name: parameter
        for name, parameter in trained.items()
        if (parameter.ndim == 2 and id(parameter) not in tables and "lm_head" not in name and "embed" not in name)
        or (parameter.ndim == 3 and ".experts." in name and settings.muon_experts)
    }
    dtype = torch.bfloat16 if settings.dtype == "bfloat16" else torch.float32
    muon = Muon(groups(hidden.values()), rate, settings.muon_momentum, decay, dtype)
    return _Joint(muon, adamw(parameter for name, parameter in trained.items() if name not in hidden))


def share_work(optimizer: Optimizer, named: Mapping[str, Tensor], mesh: Mesh) -> None:
    """If `optimizer` is or has a Muon, divide its matrices among the ranks. Every rank must call this."""
    for part in optimizer.parts if type(optimizer) is _Joint else [optimizer]:
        if isinstance(part, Muon) and mesh.world_size > 1:
            part.share_work(named, mesh)


class _Joint(Optimizer):
    """Several optimizers over different parameters, presented as one, with all their groups and their state."""

    def __init__(self, *parts: Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts
        for part in parts:
            self.state.update(part.state)
            part.state = self.state

    def step(self) -> None:  # type: ignore[override]
        for part in self.parts:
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
        (optimizer,) = self.parts
        optimizer.param_groups, optimizer.state = [group | {"params": parameters}], state
        optimizer.step()

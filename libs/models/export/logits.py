"""Checking by running that transformers' class computes the same logits as the model that was trained.

Keys and shapes do not show a changed activation or attention mask. So both models run on the same random tokens, on
the CPU and in fp32. Each block's weights are read just before the block runs and dropped afterwards, so that the
check also works for a model that is larger than memory, or is sharded over many ranks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from libs.errors import UserError, first_line
from libs.kernels import Kernels
from libs.models.structure import children_of

Read = Callable[[str], Tensor | None]
"""Gives the value of a parameter or buffer by its name in the model, or None if there is no stored value."""

_MIN_TOKENS, _MAX_TOKENS = 32, 2048
_WORK = 2**38  # Parameters times tokens: a few seconds on a CPU.
_ROUNDING = 1e-6  # A few times the precision of fp32.
# The hooks of sharding engines and trackers. Hooks from the user's own code are part of the model, and stay.
_ENGINE_HOOKS = ("torch.", "deepspeed.", "wandb.", "libs.parallel.", "libs.training.")


@dataclass(frozen=True)
class Runnable:
    model: nn.Module
    read: Read
    logits: Callable[[Tensor], Tensor]
    """input_ids: [tokens] -> [tokens, vocabulary]"""


def transformers_runnable(model: Any, read: Read) -> Runnable:
    return Runnable(model, read, lambda input_ids: model(input_ids[None], use_cache=False).logits[0])


def check_logits(trained: Runnable, reference: Runnable, seq_len: int) -> None:
    """Raises a UserError unless the two models give the same logits, up to rounding, on at most `seq_len` tokens."""
    config: Any = reference.model.config.get_text_config()  # type: ignore[operator, union-attr]
    class_name = type(reference.model).__name__
    affordable = _WORK // sum(parameter.numel() for parameter in reference.model.parameters())
    length = min(seq_len, _MAX_TOKENS, max(_MIN_TOKENS, affordable))
    input_ids = torch.randint(config.vocab_size, (length,), generator=torch.Generator().manual_seed(0))
    if (whole := reference.model.config) is not config:  # It does not read a placeholder, such as an image's, as text.
        placeholders = [value for name, value in vars(whole).items() if name.endswith(("_token_id", "_token_index"))]
        input_ids[torch.tensor([token in placeholders for token in input_ids.tolist()])] = 0

    expected = _run(reference, input_ids)
    if not expected.isfinite().all():
        raise UserError("its logits are not finite. If its weights overflow float16, choose another --export_dtype.")
    actual = _run(trained, input_ids)
    if actual.shape != expected.shape:
        raise UserError(
            f"the model's logits have shape {list(actual.shape)}, and {class_name}'s {list(expected.shape)}."
        )
    gap = _gap(actual, expected)
    del actual
    # Some models magnify rounding errors. To measure by how much, disturb the weights slightly and run again.
    if not (gap <= 10 * _ROUNDING or gap <= 10 * _gap(_run(reference, input_ids, noise=_ROUNDING), expected)):
        raise UserError(
            f"with the same weights, the logits of transformers' {class_name} differ from the model's by {gap:.1e} "
            "(relative), which is more than rounding explains."
        )


def _gap(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def _run(runnable: Runnable, input_ids: Tensor, noise: float = 0.0) -> Tensor:
    generator = torch.Generator().manual_seed(0)

    def read(name: str) -> Tensor | None:
        value = runnable.read(name)
        if value is None or not value.is_floating_point():
            return value
        value = value.detach().to("cpu", torch.float32)
        return value * torch.empty_like(value).normal_(1, noise, generator=generator) if noise else value

    plain = torch.autocast("cpu", enabled=False)
    try:
        with torch.no_grad(), plain, torch.compiler.set_stance("force_eager"), _on_cpu(runnable.model, read):
            return runnable.logits(input_ids).float()
    except UserError:
        raise
    except Exception as error:  # Changed code can fail in any way.
        name = type(runnable.model).__name__
        raise UserError(f"{name} cannot be run on the CPU to check its logits ({first_line(error)}).") from error


@contextmanager
def _on_cpu(model: nn.Module, read: Read) -> Iterator[None]:
    """Turns `model` into an unsharded fp32 model on the CPU with the weights from `read`, and restores it afterwards.

    A copy would not do: sharded modules cannot be copied, and compiled or patched methods refer to the original.
    """
    modules = dict(model.named_modules())
    saved = {name: dict(vars(module)) for name, module in modules.items()}
    blocks = {name: model.get_submodule(name) for stack in _stacks(modules) for name in children_of(stack, model)}

    def load(names: list[str]) -> None:
        for name in names:
            for key, parameter in saved[name]["_parameters"].items():
                if parameter is not None:
                    modules[name]._parameters[key] = _required(read, name, key)  # type: ignore[assignment]

    def drop(names: list[str]) -> None:
        for name in names:
            keys = saved[name]["_parameters"].items()
            vars(modules[name])["_parameters"] = {key: None if p is None else torch.empty(0) for key, p in keys}

    try:
        for name, module in modules.items():
            vars(module).update(_cpu_attributes(name, saved[name], read))
        drop(list(modules))
        outside = set(modules)
        for block_name, block in blocks.items():
            names = [name for name in modules if f"{name}.".startswith(f"{block_name}.")]
            block.register_forward_pre_hook(lambda *_, names=names: load(names), prepend=True)  # type: ignore[misc]
            block.register_forward_hook(lambda *_, names=names: drop(names))  # type: ignore[misc]
            outside -= set(names)
        load(sorted(outside))
        yield
    finally:
        for name, module in modules.items():
            vars(module).clear()
            vars(module).update(saved[name])


def _stacks(modules: dict[str, nn.Module]) -> list[str]:
    """The names of the lists of blocks: the largest list, and that of each tower in a multimodal model."""
    lists = [name for name, module in modules.items() if isinstance(module, nn.ModuleList | nn.ModuleDict)]
    lists.sort(key=lambda name: len(list(modules[name].parameters())), reverse=True)
    towers = [f"{name}." for name, module in modules.items() if name and hasattr(module, "base_model_prefix")]
    found = {next((name for name in lists if name.startswith(prefix)), "") for prefix in ("", *towers)} - {""}
    return sorted(name for name in found if not any(name.startswith(f"{outer}.") for outer in found))


def _cpu_attributes(module_name: str, attributes: dict[str, Any], read: Read) -> dict[str, Any]:
    """The attributes of a module that must change for it to run on the CPU, in fp32 and in evaluation mode."""
    changes: dict[str, Any] = {"training": False, "_buffers": {}}
    for key, value in attributes.items():
        if isinstance(value, Kernels):
            changes[key] = Kernels("torch")
        elif isinstance(value, torch.dtype) and value.is_floating_point:
            changes[key] = torch.float32
    for key in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = attributes[key]
        changes[key] = type(hooks)((handle, hook) for handle, hook in hooks.items() if not _is_engine_hook(hook))
    for key, buffer in attributes["_buffers"].items():
        if buffer is None:
            changes["_buffers"][key] = None
        elif key in attributes["_non_persistent_buffers_set"]:
            changes["_buffers"][key] = buffer.to("cpu", copy=True)
        else:
            changes["_buffers"][key] = _required(read, module_name, key).clone()
    return changes


def _is_engine_hook(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_ENGINE_HOOKS)


def _required(read: Read, module_name: str, key: str) -> Tensor:
    name = f"{module_name}.{key}" if module_name else key
    if (value := read(name)) is None:
        raise UserError(f"the model has {name}, which transformers' class has no place for.")
    return value

"""A user's DeepSpeed JSON, checked against the flags.

The flags define the maths, so that run.yaml describes a run whichever engine ran it. Where the JSON speaks of the
same thing it must agree, or say "auto". What is left to it is how memory and traffic are arranged.
"""

import difflib
import functools
import logging
import math
from pathlib import Path
from typing import Any, NoReturn

from libs.data import read_json
from libs.errors import UserError
from libs.parallel import Mesh
from libs.training.flags.settings import TrainSettings

logger = logging.getLogger(__name__)
_warn_once = functools.cache(logger.warning)  # The planner reads the file again for each setting that it tries.

_SCHEDULERS = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
_SECTIONS = ("zero_optimization", "optimizer", "scheduler", "fp16", "bf16", "data_types")
_PASSED_ON = (
    *("zero_optimization", "fp16", "bf16", "data_types", "communication_data_type", "prescale_gradients"),
    *("gradient_predivide_factor", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "steps_per_print"),
    *("wall_clock_breakdown", "memory_breakdown", "dump_state", "timers", "flops_profiler", "comms_logger"),
)
_FROM_FLAGS = (
    *("optimizer", "scheduler", "gradient_clipping"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
)
_DONE_BY_LADLE = {
    "activation_checkpointing": "--activation_checkpointing",
    "tensorboard": "--tensorboard",
    "wandb": "--wandb_project",
    "compile": "--compile",
}
# These round gradients or weights, delay updates, or keep optimizer state where a checkpoint would miss it.
_UNSUPPORTED_ZERO = (
    *("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients"),
    *("zenflow", "reflow", "elastic_checkpoint"),
)


def zero_config(path: str | Path, settings: TrainSettings, mesh: Mesh) -> dict[str, Any]:
    """What to give `ZeroEngine`: the file, completed from the flags. It is quick, so call it before any work."""
    path = Path(path).expanduser()
    file = _Checker(path)
    config = _normalized(read_json(path))
    if not isinstance(config, dict):
        file.refuse('must be an object, such as {"zero_optimization": {"stage": 2}}')
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    if settings.optimizer != "adamw":
        raise UserError(f"--optimizer {settings.optimizer} needs whole matrices, and ZeRO cuts them up. Use adamw.")
    if mesh.device.type == "mps":
        raise UserError("DeepSpeed does not run on --device mps. Leave --deepspeed_config out.")
    _check_keys(config, file)
    _check_batch(config, settings, mesh, file)
    _check_optimizer(config, settings, file)
    _check_scheduler(config, settings, file)
    file.agree("gradient_clipping", config.get("gradient_clipping"), "grad_clip", settings.grad_clip)

    result = {key: value for key, value in config.items() if key in _PASSED_ON}
    result["zero_optimization"] = zero = _zero_section(config.get("zero_optimization", {}), mesh, file)
    if zero["stage"] == 3 and settings.workload().activation_offload:
        # ZeRO-3 would gather the MLP's weights for each tile, and the ranks have different numbers of tiles.
        raise UserError("--activation_offload does not work with ZeRO stage 3. Use stage 2, or --fsdp full_shard.")
    for section, dtype in (("fp16", "float16"), ("bf16", "bfloat16")):
        enabled = result.setdefault(section, {}).setdefault("enabled", settings.dtype == dtype)
        if enabled != (settings.dtype == dtype):
            file.conflict(f"{section}.enabled", enabled, f"--dtype is {settings.dtype}")
    result["fp16"] = {"initial_scale_power": 16, "loss_scale_window": 2000, "hysteresis": 1} | result["fp16"]
    result["bf16"]["check_grad_overflow"] = True  # Or ZeRO-1 and 2 would step on a NaN.

    result.setdefault("communication_data_type", "fp32")
    accumulation = result.setdefault("data_types", {})
    if accumulation.get("buffer_dtype", "fp32") not in ("fp32", "float32"):
        file.refuse("data_types.buffer_dtype would round RoPE's frequencies, and so move every position. Remove it")
    if zero["stage"] > 1:
        accumulation.setdefault("grad_accum_dtype", "fp32")
    elif settings.dtype == "bfloat16" and accumulation.get("grad_accum_dtype") in ("fp32", "float32"):
        file.refuse("at stage 1, DeepSpeed adds bf16 gradients in fp32 only with no check for NaN. Use stage 2")
    return result | {
        "gradient_clipping": settings.grad_clip,
        # A step has as many passes as its packing needs, so the engine is told where each step ends.
        "train_micro_batch_size_per_gpu": settings.micro_batch_size,
        "gradient_accumulation_steps": 1,
        # torch's fused AdamW runs on the CPU too, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
    }


class _Checker:
    def __init__(self, path: Path) -> None:
        self.path = path

    def refuse(self, cause: str) -> NoReturn:
        raise UserError(f"{self.path}: {cause}.")

    def conflict(self, key: str, value: object, flag: str) -> NoReturn:
        shown = str(value).lower() if isinstance(value, bool) else value
        self.refuse(f'{key} is {shown}, but {flag}. Make them agree, or write "auto" there')

    def agree(self, key: str, value: Any, flag: str, wanted: float | None) -> None:
        if value is not None and (wanted is None or not math.isclose(self.number(key, value), wanted)):
            self.conflict(key, value, f"--{flag} is {'not given' if wanted is None else wanted}")

    def number(self, key: str, value: Any) -> float:
        try:
            return float(value)
        except (TypeError, ValueError):
            self.refuse(f'{key} must be a number or "auto", not {value!r}')

    def params(self, name: str, section: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(section.get("params", {}), dict):
            self.refuse(f"{name}.params must be an object")
        return dict(section.get("params", {}))


def _normalized(value: Any) -> Any:
    """Keys in lower case, and without comments, nulls and "auto": a key that says "auto" is one left out."""
    if isinstance(value, dict):
        pairs = ((key.strip().lower(), _normalized(child)) for key, child in value.items())
        return {key: child for key, child in pairs if child is not None and not key.startswith(("_", "//", "comment"))}
    if isinstance(value, list):
        return [_normalized(child) for child in value]
    if isinstance(value, str):
        return {"auto": None, "true": True, "false": False}.get(value.strip().lower(), value.strip())
    return value


def _check_keys(config: dict[str, Any], file: _Checker) -> None:
    for key, value in config.items():
        if key in _SECTIONS and not isinstance(value, dict):
            file.refuse(f"{key} must be an object, not {value!r}")
        switched_off = isinstance(value, dict) and value.get("enabled", key != "amp") is False
        if key in (*_PASSED_ON, *_FROM_FLAGS) or switched_off:
            continue
        if key in _DONE_BY_LADLE:
            _warn_once(f"{file.path}: {key} has no effect. Use {_DONE_BY_LADLE[key]}.")
        else:
            nearest = difflib.get_close_matches(key, [*_PASSED_ON, *_FROM_FLAGS], n=1, cutoff=0.75)
            file.refuse(f'"{key}" is not supported. {f"Write {nearest[0]}" if nearest else "Remove it"}')


def _check_batch(config: dict[str, Any], settings: TrainSettings, mesh: Mesh, file: _Checker) -> None:
    size, micro, ranks = settings.batch_size_on(mesh.dp.size), settings.micro_batch_size, mesh.dp.size
    file.agree("train_batch_size", config.get("train_batch_size"), "global_batch_size", size)
    key = "train_micro_batch_size_per_gpu"
    file.agree(key, config.get(key), "micro_batch_size", micro)
    key = "gradient_accumulation_steps"
    if key in config and file.number(key, config[key]) * micro * ranks != size:
        flags = f"--global_batch_size {size} over --micro_batch_size {micro} and {ranks} rank(s)"
        file.conflict(key, config[key], f"{flags} makes {size / (micro * ranks):g}")


def _check_optimizer(config: dict[str, Any], settings: TrainSettings, file: _Checker) -> None:
    section = config.get("optimizer", {})
    params, kind = file.params("optimizer", section), str(section.get("type", "AdamW"))
    # DeepSpeed's "Adam" is AdamW unless it is told otherwise.
    if kind.lower() not in ("adamw", "adam", "fusedadam") or params.pop("adam_w_mode", True) is False:
        file.refuse(f'optimizer.type is {kind}, and ZeRO takes AdamW only. Write "AdamW", or remove the section')
    params.pop("torch_adam", None)
    betas = params.pop("betas", [None, None])
    if not isinstance(betas, list) or len(betas) != 2:
        file.refuse(f'optimizer.params.betas must be two numbers or "auto", not {betas!r}')
    file.agree("optimizer.params.betas[0]", betas[0], "adam_beta1", settings.adam_beta1)
    file.agree("optimizer.params.betas[1]", betas[1], "adam_beta2", settings.adam_beta2)
    file.agree("optimizer.params.lr", params.pop("lr", None), "learning_rate", settings.learning_rate)
    file.agree("optimizer.params.eps", params.pop("eps", None), "adam_eps", settings.adam_eps)
    file.agree("optimizer.params.weight_decay", params.pop("weight_decay", None), "weight_decay", settings.weight_decay)
    for key, value in params.items():
        if (key, value) not in (("bias_correction", True), ("amsgrad", False)):
            file.refuse(f"optimizer.params.{key} is not supported. Remove it")


def _check_scheduler(config: dict[str, Any], settings: TrainSettings, file: _Checker) -> None:
    section = config.get("scheduler", {})
    params = file.params("scheduler", section)
    if "type" in section and _SCHEDULERS.get(str(section["type"]).lower()) != settings.lr_scheduler:
        same = _SCHEDULERS.get(str(section["type"]).lower())
        remedy = f"Pass --lr_scheduler {same}, or remove" if same else "Remove"
        file.refuse(
            f"scheduler.type is {section['type']}, but --lr_scheduler is {settings.lr_scheduler}. {remedy} the section"
        )
    for key, flag, wanted in (
        ("warmup_max_lr", "learning_rate", settings.learning_rate),
        ("warmup_num_steps", "warmup_steps", settings.warmup_steps or (None if settings.warmup_ratio else 0)),
        ("total_num_steps", "train_steps", settings.train_steps),
        ("cos_min_ratio", "min_lr_ratio", settings.min_lr_ratio),
    ):
        file.agree(f"scheduler.params.{key}", params.pop(key, None), flag, wanted)
    usual = (("warmup_min_lr", 0), ("warmup_min_ratio", 0), ("warmup_type", "linear"), ("last_batch_iteration", -1))
    for key, value in params.items():
        if (key, value) not in usual:
            file.refuse(f"scheduler.params.{key} {value} is not supported: warm-up is linear, from 0. Remove it")


def _zero_section(zero: dict[str, Any], mesh: Mesh, file: _Checker) -> dict[str, Any]:
    if str(zero.get("stage")) not in ("1", "2", "3", "1.0", "2.0", "3.0"):
        stage = zero.get("stage", "missing")
        file.refuse(f"zero_optimization.stage is {stage}. Write 1, 2 or 3; or, to shard nothing, use no such file")
    zero["stage"] = int(float(zero["stage"]))
    for key in _UNSUPPORTED_ZERO:
        if zero.get(key):
            file.refuse(f"zero_optimization.{key} is not supported. Remove it")
    if zero.get("compute_grad_norm") is False:
        file.refuse("zero_optimization.compute_grad_norm must stay on: the norm is logged, and shows a NaN")
    for old, key in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
        if zero.pop(old, False):
            zero.setdefault(key, {"device": "cpu"})
        offload = zero.pop(key, {})
        device = str(offload.get("device", "none") if isinstance(offload, dict) else offload).lower()
        if not isinstance(offload, dict) or device not in ("none", "cpu"):
            file.refuse(f'zero_optimization.{key} to {device} is not supported. Write {{"device": "cpu"}}')
        if device == "none":
            continue
        if key == "offload_param" and zero["stage"] < 3:
            _warn_once(f"{file.path}: zero_optimization.offload_param has no effect below stage 3.")
            continue
        if offload.get("ratio", 1) != 1 or offload.get("super_offload"):
            file.refuse(f"zero_optimization.{key} moves all or nothing here. Remove ratio and super_offload")
        pinned = mesh.device.type == "cuda" and offload.get("pin_memory", True)
        zero[key] = offload | {"device": "cpu", "pin_memory": pinned}
    return zero

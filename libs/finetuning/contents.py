"""What a path holds: a whole model, a LoRA or ESFT adapter, a run, or one of a run's checkpoints."""

from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from libs.errors import UserError
from libs.finetuning.settings import FinetuneSettings
from libs.models import ExpertAdapter
from libs.models.lora import Adapter
from libs.training import Checkpoint, TrainSettings, read_run_file, verify_model
from libs.training.run.file import RUN_FILE
from libs.training.run.kind import FINETUNING_KINDS, open_checkpoint_of, require_kind


class Contents(NamedTuple):
    """The fields are those of `ModelSource` that have the same names."""

    settings: FinetuneSettings
    checkpoint: Checkpoint | None
    experts: ExpertAdapter | None
    run_dir: Path | None
    run_settings: dict[str, Any]
    kind: str | None


def read_contents(path: str, base_model: str | None, trust_remote_code: bool) -> Contents:
    folder = Path(path).expanduser()
    adapter = Adapter.find(path)  # First, because to transformers an adapter beside a config.json is an adapter.
    is_model = adapter is None and ((folder / "config.json").exists() or not folder.exists())
    if is_model and base_model:
        raise UserError(f"--base_model would have no effect: {path} is a whole model.")
    experts, checkpoint = (None, None) if adapter or is_model else open_trained(folder)
    run_dir = checkpoint.run_dir if checkpoint else folder
    if checkpoint:
        stored, kind = checkpoint.settings, checkpoint.kind
    else:
        stored, stamp = read_run_file(folder) if (folder / RUN_FILE).exists() else ({}, {})
        kind = stamp.get("kind")

    # The stored value of trust_remote_code is never used: a file must not be able to allow its own code to run.
    given: dict[str, Any] = {"trust_remote_code": trust_remote_code, "fetch_images": False}
    if checkpoint and not experts:
        given |= {"base_model": base_model or stored["base_model"], "quantize": stored.get("quantize")}
    else:
        on_top = adapter or experts
        given["base_model"] = (base_model or base_name_of(on_top)) if on_top else path
        # The folder already holds the result of the flags below, so the files that they named are not needed.
        given |= {"lora_adapter": adapter and str(adapter.folder), "quantize": adapter and adapter.quantize}
        given |= {"lora_rank": 0, "chat_template": None, "smart_embedding": False}
        given |= {"processor_kwargs": {}, "train_vision": False}
        given |= {} if adapter else {"base_fingerprint": None}
    given |= {"data_path": stored.get("train_dataset")} if kind == "esft" else {}
    settings, local = _settings_of(stored, given, path), run_dir if run_dir.exists() else None
    option = " A command that takes --checkpoint also takes its new place as --base_model."
    for name, advice in ((settings.base_model, option), (settings.lora_adapter, "")):
        if name and name not in (path, base_model) and Path(name).is_absolute() and not Path(name).exists():
            raise UserError(f"{path} was trained on top of {name}, which is no longer there. Put that back.{advice}")
    return Contents(settings, None if experts else checkpoint, experts, local, stored, kind)


def open_adapter(name: str) -> Adapter:
    verify_model(name)
    if adapter := Adapter.find(name):
        return adapter
    raise UserError(f"--lora_adapter {name} is not a LoRA adapter: it has no adapter_config.json.")


def open_trained(folder: Path) -> tuple[ExpertAdapter | None, Checkpoint | None]:
    """What a folder holds that is neither a whole model nor a LoRA adapter. An ESFT checkpoint is both."""
    require_kind(folder, *FINETUNING_KINDS)
    verify_model(folder)
    if experts := ExpertAdapter.find(folder):
        return experts, None
    checkpoint = open_checkpoint_of(folder, *FINETUNING_KINDS)
    if checkpoint.kind != "esft":
        return None, checkpoint
    return ExpertAdapter(checkpoint.path, checkpoint.weights(), checkpoint.run_dir, checkpoint.step), checkpoint


def base_name_of(adapter: Adapter | ExpertAdapter) -> str:
    if not adapter.base_name:
        raise UserError(
            f"{adapter.folder} has no config.json, so it is taken for an adapter, and it does not name its base model. "
            "Give that model as --base_model (in ESFT's own scripts, --base_model_path)."
        )
    return adapter.base_name


def _settings_of(stored: dict[str, Any], given: dict[str, Any], path: str) -> FinetuneSettings:
    """The stored settings that describe the model and its data.

    The rest are left out. A changed copy of a recipe may have flags of its own, or other values for `--optimizer`.
    """
    only_for_training = TrainSettings.model_fields.keys() - {"seq_len", "seed", "dev_path"} | {"activation_offload"}
    only_for_training |= {"fsdp", "fsdp_wrap", "deepspeed_config", "balance_loss_weight"}
    wanted = FinetuneSettings.model_fields.keys() - only_for_training
    try:
        return FinetuneSettings(**{name: stored[name] for name in wanted & stored.keys()} | given)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise UserError(
            f"{path} was trained with a value of {'.'.join(map(str, fault['loc'][:1]))} that Ladle does not know "
            f"({fault['msg']}). Use the scripts of the recipe that trained it."
        ) from error

"""Saving a run's final model, and opening a stored model: a run, a checkpoint, or a CS336 or LightGPT file."""

import json
import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from libs.data import Tokenizer, load_tokenizer, read_json, saved_tokenizer
from libs.errors import UserError, check_format_version
from libs.kernels import Kernels
from libs.parallel import Mesh, allocate, round_unbiased
from libs.pretraining import require_own_model
from libs.training import open_checkpoint_of, verify_model
from model import GPT, GPTConfig
from originals import CS336_CONFIG, CS336_WEIGHTS, load_weights, read_cs336, read_lightgpt, write_cs336

logger = logging.getLogger(__name__)

_WEIGHTS, _CONFIG = "model.safetensors", "gpt.json"
_FORMAT_VERSION = 1
_RECIPE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class StoredModel:
    path: Path
    config: GPTConfig
    weights: dict[str, Tensor]
    """The parameters, and any persistent buffers that you have added to the model."""
    folder: Path | None = None
    """The run's folder, which holds its tokenizer."""
    encoding: str | None = None
    """The tokenizer that a LightGPT file names."""
    step: int | None = None
    """The step of a checkpoint."""

    def build(self, kernels: Kernels, dtype: torch.dtype) -> GPT:
        """The model in evaluation mode, on the device of `kernels`."""
        model = GPT(self.config, kernels, dtype)
        allocate(model, kernels.device)
        buffers = model.state_dict().keys() & dict(model.named_buffers()).keys()
        load_weights(model, {name: value for name, value in self.weights.items() if name not in buffers}, self.path)
        for name in sorted(buffers):
            if name in self.weights:
                model.get_buffer(name).copy_(self.weights[name])
            else:
                logger.warning("%s does not hold the buffer %s, so it has its initial value.", self.path, name)
        return model.eval()

    def tokenizer(self, name: str | None = None, trust_remote_code: bool = False) -> Tokenizer | None:
        """The tokenizer `name` if that is given, and otherwise the model's own, if it has one."""
        found = saved_tokenizer(self.folder, trust_remote_code) if self.folder and not name else None
        if name or self.encoding:
            found = load_tokenizer(name or str(self.encoding), trust_remote_code=trust_remote_code)
        if found and found.vocab_size > self.config.vocab_size:
            raise UserError(f"{found.name} has {found.vocab_size} ids, and the model only {self.config.vocab_size}.")
        return found


def save_model(
    config: GPTConfig, weights: Iterable[tuple[str, Tensor]], folder: Path, mesh: Mesh, dtype: str | None
) -> None:
    """Write the parameters and buffers in `weights`. Every rank must call this, because reading them gathers them."""
    kind = getattr(torch, dtype or "float32")
    kept = {name: round_unbiased(name, tensor.cpu(), kind) for name, tensor in weights if mesh.is_main}
    if not mesh.is_main:
        return
    if config.architecture == "cs336":
        write_cs336(config, kept, folder)
    else:
        save_file({name: tensor.contiguous() for name, tensor in kept.items()}, folder / _WEIGHTS)
        (folder / _CONFIG).write_text(json.dumps({"format_version": _FORMAT_VERSION} | asdict(config), indent=2))


def open_model(location: str | Path) -> StoredModel:
    """Open a checkpoint, a CS336 or LightGPT file, or a run: its final model, or else its newest checkpoint."""
    path = Path(location).expanduser()
    folder = path.parent if path.is_file() else path
    verify_model(folder)
    if (folder / _CONFIG).exists() and (path.is_dir() or path.name in (_WEIGHTS, _CONFIG)):
        require_own_model(_RECIPE, folder)
        return _open_own(folder)
    if (folder / CS336_CONFIG).exists():
        require_own_model(_RECIPE, folder)
        file = path if path.is_file() and path.name != CS336_CONFIG else folder / CS336_WEIGHTS
        return StoredModel(file, *read_cs336(file), folder)
    if path.is_file() or (path / "checkpoint.pt").is_file():
        saved = read_lightgpt(path if path.is_file() else path / "checkpoint.pt")
        return StoredModel(path, saved.config, saved.weights, encoding=saved.usable_encoding)

    checkpoint = open_checkpoint_of(path, "gpt")
    require_own_model(_RECIPE, checkpoint.run_dir, checkpoint)
    weights = {**checkpoint.weights(), **checkpoint.buffers()}
    config = GPTConfig.of(checkpoint.settings, vocab_size=len(weights["embedding.weight"]))
    return StoredModel(checkpoint.path, config, weights, checkpoint.run_dir, step=checkpoint.step)


def _open_own(folder: Path) -> StoredModel:
    try:
        values = read_json(folder / _CONFIG)
        check_format_version(values.pop("format_version"), _FORMAT_VERSION, folder / _CONFIG)
        return StoredModel(folder, GPTConfig(**values), load_file(folder / _WEIGHTS), folder)
    except (KeyError, TypeError, SafetensorError, FileNotFoundError) as error:
        raise UserError(f"The model in {folder} is damaged ({error}). Use one of its checkpoints/step-N.") from None

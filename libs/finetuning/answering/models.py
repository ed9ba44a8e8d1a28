"""Opening whatever `--checkpoint` names, so that its tokenizer and config can be used before any weights load."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from libs.data import ChatOptions, ChatTemplate
from libs.data.files.sources import fingerprint_files
from libs.finetuning.other_runs import is_expert_adapter, open_expert_adapter
from libs.finetuning.positions import max_positions
from libs.finetuning.settings import FinetuneSettings
from libs.finetuning.source import ModelSource
from libs.kernels import Kernels
from libs.models import CausalLM, MoeLM
from libs.training import ComputeFlags, read_run_file
from libs.training.checkpoints.checkpoint import MANIFEST

_WEIGHT_FILES = ("*.safetensors", "*.bin", MANIFEST)  # A checkpoint's manifest has the checksums of its files.


class ExpertSource:
    """An ESFT adapter, run or checkpoint, with the attributes of a `ModelSource` that using a model needs."""

    def __init__(self, path: str, base_model: str | None) -> None:
        self.adapter, self.base, _ = open_expert_adapter(path, base_model)
        self.run_dir = self.adapter.folder
        self.run_settings: dict[str, Any] = {}
        values: dict[str, Any] = {}
        if (self.run_dir / "run.yaml").exists():
            self.run_settings = stored = read_run_file(self.run_dir)[0]
            names = {field.name for field in fields(ChatOptions)} & FinetuneSettings.model_fields.keys() & stored.keys()
            values = {"data_version": 1} | {name: stored[name] for name in names - {"chat_template"}}
            values["data_path"] = stored.get("train_dataset")
        self.settings = FinetuneSettings(**values)
        self.tokenizer = self.base.tokenizer()
        if self.adapter.origin and self.adapter.origin.chat_template:
            self.tokenizer.chat_template = self.adapter.origin.chat_template
        self.template = ChatTemplate(self.tokenizer, None, self.settings.chat_options(None).chat_template_kwargs)
        stop_ids = {*self.base.stop_token_ids, *self.template.stop_token_ids, self.tokenizer.eos_token_id}
        self.stop_token_ids = {token for token in stop_ids if token is not None}

    def load(self, kernels: Kernels, dtype: torch.dtype, seq_len: int) -> CausalLM:
        model = MoeLM(self.base.config, kernels, dtype=dtype, seq_len=seq_len)
        self.adapter.apply(model, self.base)
        model.load(self.base, kernels.device, self.adapter.weights)
        return model.eval()


Source = ModelSource | ExpertSource


def open_source(path: str, base_model: str | None, trust_remote_code: bool) -> Source:
    if is_expert_adapter(path):
        return ExpertSource(path, base_model)
    return ModelSource.open(path, base_model, trust_remote_code)


def load_model(source: Source, flags: ComputeFlags, device: torch.device) -> CausalLM:
    seq_len = min(source.settings.seq_len, max_positions(source.base) or source.settings.seq_len)
    return source.load(flags.kernels_on(device), flags.dtype_on(device), seq_len)


def weights_fingerprint(source: Source) -> str:
    """A hash of samples of the weight files. It changes if a run has trained on, and not if a folder has moved."""
    folders = [source.base.folder]
    if isinstance(source, ExpertSource):
        folders += [Path(source.adapter.name), *sorted(source.run_dir.glob("last_checkpoint_ep*"))]
    elif source.checkpoint:
        folders.append(source.checkpoint.path)
    elif source.adapter:
        folders.append(source.adapter.folder)
    return fingerprint_files(file for folder in folders for name in _WEIGHT_FILES for file in sorted(folder.glob(name)))

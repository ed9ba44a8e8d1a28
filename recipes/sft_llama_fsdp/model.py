"""Where a model comes from: a run's settings, a finished model, a LoRA adapter or a checkpoint."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import Settings
from libs.data import ChatData, ChatTemplate, read_template
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import Adapter, CausalLM, Pretrained, add_lora, add_special_tokens, export_trained, weight_reader
from libs.parallel import Mesh, allocate, fill
from libs.training import Checkpoint, Run, open_checkpoint, read_run_file
from relations import RelationTask

logger = logging.getLogger(__name__)

Read = Callable[[str, tuple[slice, ...]], Tensor]


class Source:
    """The base model and tokenizer of `settings`, and whatever has been trained on top of them."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint | None = None, *, weights: bool = True) -> None:
        self.settings, self.checkpoint = settings, checkpoint
        self.adapter = Adapter(settings.lora_adapter) if settings.lora_adapter else None
        self.lora = self.adapter.lora if self.adapter else settings.lora
        self.base = Pretrained(settings.base_model, settings.trust_remote_code, weights)
        if weights and (self.lora or settings.base_fingerprint):
            fingerprint = self.base.fingerprint()
            if settings.base_fingerprint not in (None, fingerprint):
                raise UserError(
                    f"{self.base.name} does not have the weights that this run was trained on: its fingerprint is "
                    f"{fingerprint}, and the run's base_fingerprint is {settings.base_fingerprint}. Restore them."
                )
            self.settings = settings.model_copy(update={"base_fingerprint": fingerprint})
        self.tokenizer = self.base.tokenizer()
        known = len(self.tokenizer)
        if self.adapter:
            self.tokenizer = self.adapter.tokenizer(settings.trust_remote_code) or self.tokenizer
            if self.adapter.base_name not in (self.base.name, str(self.base.folder.resolve())):
                logger.warning("The adapter was trained on %s, not on %s.", self.adapter.base_name, self.base.name)
        options = settings.chat_options(None)
        if settings.smart_embedding:
            if options.chat_template:
                self.tokenizer.chat_template = read_template(options.chat_template)
            add_special_tokens(self.tokenizer)
            known = min(known, self.base.config.vocab_size)  # A token with no row gets one too.
        self.template = ChatTemplate(self.tokenizer, options.chat_template, options.chat_template_kwargs)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.new_tokens = range(known, len(self.tokenizer))
        if self.new_tokens:
            self.base.config.vocab_size = max(self.base.config.vocab_size, len(self.tokenizer))
        self.run_dir = checkpoint.run_dir if checkpoint else None
        """The folder that training wrote, if there was one."""

    @classmethod
    def of_run(cls, run: Run[Settings]) -> "Source":
        """Holds the run to the base model that it began with, and records which that is."""
        settings, earlier = run.settings, {}
        if not run.fresh:
            earlier = read_run_file(run.folder)[0]
        elif settings.init_from:
            earlier = open_checkpoint(settings.init_from).settings
        fingerprint = settings.base_fingerprint or earlier.get("base_fingerprint")
        with run.mesh.main_first():  # One rank downloads.
            source = cls(settings.model_copy(update={"base_fingerprint": fingerprint}))
        run.resolve(base_fingerprint=source.settings.base_fingerprint)
        return source

    @classmethod
    def open(cls, path: str, base_model: str | None = None, trust_remote_code: bool = False) -> "Source":
        """A model's folder or Hub name, an adapter, a checkpoint, or an unfinished run at its newest checkpoint."""
        folder = Path(path).expanduser()
        # Never the stored value: a file must not be able to give itself leave to run code.
        given: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        is_model = (folder / "config.json").exists() or not folder.exists()
        if not is_model and not Adapter.is_in(folder):
            checkpoint = open_checkpoint(folder)
            given |= {"base_model": base_model} if base_model else {}
            return cls(Settings(**_ours(checkpoint.settings, path) | given), checkpoint)

        if is_model and base_model:
            raise UserError(f"--base_model would have no effect: {path} is a whole model.")
        given["base_model"] = path if is_model else base_model or Adapter(folder).base_name
        # The folder has the result of these flags, and no longer needs the files that they name.
        given |= {"lora_adapter": None if is_model else str(folder), "lora_rank": 0}
        given |= {"chat_template": None, "smart_embedding": False} | ({"base_fingerprint": None} if is_model else {})
        stored = read_run_file(folder)[0] if (folder / "run.yaml").exists() else {}
        known = {name: value for name, value in stored.items() if name in Settings.model_fields}
        source = cls(Settings(**known | given))
        source.run_dir = folder if folder.exists() else None
        return source

    def build(self, kernels: Kernels, dtype: torch.dtype, seq_len: int) -> tuple[CausalLM, Read]:
        """The model on the meta device, and the function that reads any slice of its weights."""
        trust = self.settings.trust_remote_code
        model = CausalLM(self.base.config, kernels, dtype=dtype, seq_len=seq_len, trust_remote_code=trust)
        if self.lora:
            add_lora(model, self.lora)
        trained: Mapping[str, Tensor] = self.adapter.weights(model) if self.adapter else {}
        if self.checkpoint:
            trained = self.checkpoint.weights()
            names = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
            if differing := names.symmetric_difference(trained):
                raise UserError(f"{self.checkpoint.path} was not trained from {self.base.name}: see {min(differing)}.")
        return model, weight_reader(model, self.base, self.settings.seed, new_tokens=self.new_tokens, trained=trained)

    def load(self, kernels: Kernels, dtype: torch.dtype, seq_len: int) -> CausalLM:
        """The whole model on this process's device, frozen."""
        model, read = self.build(kernels, dtype, seq_len)
        model.requires_grad_(False).cast_frozen()
        allocate(model, kernels.device)
        fill(model, read)
        return model.eval()

    def load_data(self) -> tuple[ChatData, RelationTask | None]:
        """The data that the settings name, and the relation task if it has relation files."""
        settings = self.settings
        task = RelationTask.of(settings.data_path, settings.relation_prompt)
        if task is None and settings.asks_about_relations:
            raise UserError(
                f"{settings.data_path} is no relation file, which --relation_prompt and --max_per_relation are for. "
                'Its records need "relation", "h" and "t".'
            )
        options = settings.chat_options(settings.data_path, max_per_label=settings.max_per_relation)
        return ChatData(options, self.tokenizer, convert=task), task

    def relation_task(self) -> RelationTask | None:
        """The prompt and the relations that this model was trained with."""
        task = RelationTask.load(self.run_dir) if self.run_dir else None
        if task is None and self.checkpoint:  # An unfinished run has not saved it yet.
            with suppress(UserError):  # Its data need not be where it was, or on this machine at all.
                task = RelationTask.of(self.settings.data_path, self.settings.relation_prompt)
        return task

    def export(
        self,
        model: CausalLM,
        weights: Iterable[tuple[str, Tensor]],
        folder: Path,
        mesh: Mesh | None = None,
        *,
        stop_token_id: int | None,
        dtype: str | None = None,
        merge: bool = False,
    ) -> None:
        options = {"tokenizer": self.tokenizer, "stop_token_id": stop_token_id, "new_tokens": self.new_tokens}
        export_dtype = getattr(torch, dtype) if dtype else None
        export_trained(model, self.base, weights, folder, mesh, dtype=export_dtype, merge=merge, **options)


def _ours(stored: dict[str, Any], path: str) -> dict[str, Any]:
    if "base_model" not in stored:
        raise UserError(f"{path} is a run of another recipe. Use that recipe's scripts.")
    if unknown := sorted(stored.keys() - Settings.model_fields.keys()):
        raise UserError(f"{path} has the setting {unknown[0]}, which this recipe lacks. Use the copy that trained it.")
    return stored

"""Where a model's weights and tokenizer come from: a base model, plus a LoRA adapter or a checkpoint."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import pydantic
import torch
from torch import Tensor

from libs.data import ChatData, ChatTemplate
from libs.data.chat.template import read_template
from libs.errors import UserError
from libs.finetuning.other_runs import has_experts, refuse_other_recipe
from libs.finetuning.positions import warn_if_too_long
from libs.finetuning.settings import FinetuneSettings
from libs.kernels import Kernels
from libs.models import (
    Adapter,
    CausalLM,
    Lora,
    MoeLM,
    Pretrained,
    add_lora,
    add_special_tokens,
    export_trained,
    require_trained_tokens,
    weight_reader,
)
from libs.models.nf4.imports import require_bitsandbytes
from libs.models.nf4.model import quantizable, quantize_frozen
from libs.parallel import Mesh, allocate, fill
from libs.training import Checkpoint, Run, TrainSettings, open_checkpoint, read_run_file, verify_model, zero_config
from libs.training.checkpoints.buffers import persistent_buffers

logger = logging.getLogger(__name__)

WeightReader = Callable[[str, tuple[slice, ...]], Tensor]
"""`read(name, slices)` returns that slice of the parameter `name`."""


class ModelSource:
    """A base model, its tokenizer, and whatever has been trained on top of them. Creating one loads no weights.

    A training script calls `of_run`, then `build` and `build_engine`, and `export` at the end. A script that uses a
    trained model calls `open` and then `load`. With `weights=False`, only the config and the tokenizer are downloaded.
    """

    def __init__(
        self, settings: FinetuneSettings, checkpoint: Checkpoint | None = None, *, weights: bool = True
    ) -> None:
        self.settings, self.checkpoint = settings, checkpoint
        self.run_dir = checkpoint.run_dir if checkpoint else None
        """The folder that `open` found the trained model in, if it is a local one."""
        self.run_settings: dict[str, Any] = checkpoint.settings if checkpoint else {}
        """Every setting that the opened run stored, including its recipe's own. Empty if there was no run."""
        self._run: Run[Any] | None = None
        self.adapter = _open_adapter(settings.lora_adapter) if settings.lora_adapter else None
        self.lora = self.adapter.lora if self.adapter else settings.lora
        if weights and settings.quantize:
            require_bitsandbytes()
        if weights:
            verify_model(settings.base_model)
        # A folder can hold both an adapter and the model that the adapter belongs on.
        one_folder = self.adapter and self.adapter.folder.resolve() == Path(settings.base_model).expanduser().resolve()
        self.base = Pretrained(
            settings.base_model, settings.trust_remote_code, weights, ignore_adapter=bool(one_folder)
        )
        self._in_nf4 = keeps_nf4(settings, self.base)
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
            self.tokenizer = self.adapter.tokenizer(settings.trust_remote_code, self.base) or self.tokenizer
            if self.adapter.embedding_rows > self.base.config.vocab_size:  # It was trained with --smart_embedding.
                known = min(known, self.base.config.vocab_size)
            if self.adapter.base_name not in (self.base.name, str(self.base.folder.resolve())):
                logger.warning("The adapter was trained on %s, not on %s.", self.adapter.base_name, self.base.name)
            if self.adapter.quantize and not self._in_nf4:
                logger.warning("The adapter was trained on NF4 weights. To use it on those, add --quantize nf4.")
        options = settings.chat_options(None)
        if settings.smart_embedding:
            if options.chat_template:
                self.tokenizer.chat_template = read_template(options.chat_template)
            add_special_tokens(self.tokenizer)
            known = min(known, self.base.config.vocab_size)  # Tokens that had no embedding row count as new too.
        self.template = ChatTemplate(self.tokenizer, options.chat_template, options.chat_template_kwargs)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.new_tokens = range(known, len(self.tokenizer))
        """The ids of the tokens that the base model does not have."""
        if self.new_tokens:
            self.base.config.vocab_size = max(self.base.config.vocab_size, len(self.tokenizer))

    @classmethod
    def of_run(cls, run: Run[Any]) -> Self:
        """The model that `run` trains. Every rank must call this.

        A LoRA run records the fingerprint of its base model in `run.settings`. When the run resumes, or another run
        starts from it, a base model whose weights have changed is refused.
        """
        settings, earlier = run.settings, {}
        if settings.deepspeed_file:
            _check_deepspeed_file(settings.deepspeed_file, settings, run.mesh)
        if not run.fresh:
            earlier = read_run_file(run.folder)[0]
        elif settings.init_from:
            earlier = open_checkpoint(settings.init_from).settings
        fingerprint = settings.base_fingerprint or earlier.get("base_fingerprint")
        with run.mesh.main_first():  # Rank 0 downloads the model, and the other ranks then find it in the cache.
            source = cls(settings.model_copy(update={"base_fingerprint": fingerprint}))
        run.resolve(base_fingerprint=source.settings.base_fingerprint)
        source._run = run
        return source

    @classmethod
    def open(cls, path: str, base_model: str | None = None, trust_remote_code: bool = False) -> Self:
        """Open a model's folder or Hub name, a LoRA adapter, a checkpoint, or a run of any fine-tuning recipe.

        An unfinished run is opened at its newest checkpoint. Give `base_model` if the base model has moved.
        """
        refuse_other_recipe(path)
        folder = Path(path).expanduser()
        # The stored value of trust_remote_code is never used: a file must not be able to allow its own code to run.
        given: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        adapter = Adapter.find(path)  # First, because to transformers an adapter beside a config.json is an adapter.
        is_model = adapter is None and ((folder / "config.json").exists() or not folder.exists())
        if not (adapter or is_model):
            checkpoint = open_checkpoint(folder)
            if "lora_rank" not in checkpoint.settings:
                raise UserError(f"{path} is a run of another recipe. Use that recipe's scripts.")
            given |= {"base_model": base_model} if base_model else {}
            return cls(_settings_of(checkpoint.settings, given, path), checkpoint)

        if is_model and base_model:
            raise UserError(f"--base_model would have no effect: {path} is a whole model.")
        given["base_model"] = (base_model or adapter.base_name) if adapter else path
        # The folder already holds the result of the flags below, so the files that they named are not needed.
        given |= {"lora_adapter": str(adapter.folder) if adapter else None, "lora_rank": 0}
        given |= {"quantize": adapter.quantize if adapter else None}
        given |= {"chat_template": None, "smart_embedding": False} | ({"base_fingerprint": None} if is_model else {})
        stored = read_run_file(folder)[0] if (folder / "run.yaml").exists() else {}
        source = cls(_settings_of(stored, given, path))
        source._in_nf4 |= source.base.is_nf4
        source.run_dir, source.run_settings = folder if folder.exists() else None, stored
        return source

    @property
    def stop_token_ids(self) -> set[int]:
        """The ids that end an answer: all that the model lists, the chat template's, and the tokenizer's end token."""
        ids = {*self.base.stop_token_ids, *self.template.stop_token_ids, self.tokenizer.eos_token_id}
        ids.update(self.adapter.stop_token_ids if self.adapter else ())
        return {token for token in ids if token is not None}

    def build(self, kernels: Kernels, dtype: torch.dtype, seq_len: int) -> tuple[CausalLM, WeightReader]:
        """The model on the meta device (shapes without memory), and a function that reads any slice of its weights."""
        model = meta_model(self.base, self.lora, kernels, dtype, seq_len, self._in_nf4)
        trained: Mapping[str, Tensor] = self.adapter.weights(model, self.base) if self.adapter else {}
        if self.checkpoint:
            trained = self.checkpoint.weights()
            names = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
            # A changed recipe may have frozen some weights, which then come from the base model that it used.
            if not self.lora and self.checkpoint.settings.get("base_model") == self.settings.base_model:
                names &= trained.keys()
            if differing := names.symmetric_difference(trained):
                raise UserError(
                    f"{self.checkpoint.path} was not trained from {self.base.name}: only one of them has the weight "
                    f"{min(differing)}. Check --base_model. If the recipe changed the model, use that recipe's code."
                )
        read = weight_reader(model, self.base, self.settings.seed, new_tokens=self.new_tokens, trained=trained)
        buffers = persistent_buffers(model)
        for name, value in self.checkpoint.buffers().items() if self.checkpoint else ():
            if name in buffers:
                buffers[name].copy_(value)
        return model, self._quantize(model, read) if self._in_nf4 else read

    def _quantize(self, model: CausalLM, read: WeightReader) -> WeightReader:
        require_bitsandbytes()
        names = quantizable(model)
        if self.base.is_nf4 and self.base.shapes:  # Its authors may have left the most sensitive layers unquantized.
            names = [name for name in names if self.base.is_four_bit(name.replace(".base_layer", ""))]
        packed, total = (
            sum(model.get_parameter(name).numel() for name in names),
            sum(map(Tensor.numel, model.parameters())),
        )
        logger.info("%s of the model's %s weights are kept in NF4.", f"{packed:,}", f"{total:,}")
        return quantize_frozen(model, read, names)

    def load(self, kernels: Kernels, dtype: torch.dtype, seq_len: int) -> CausalLM:
        """The whole model on `kernels.device`, frozen and in evaluation mode."""
        if has_experts(self.base.config) and not (self.lora or self.checkpoint or self._in_nf4):
            try:  # This may be a merged ESFT run, so run it as that recipe does.
                mixture = MoeLM(self.base.config, kernels, dtype=dtype, seq_len=seq_len)
            except UserError:
                pass  # ESFT does not take this model.
            else:
                warn_if_too_long(self.base, seq_len)
                mixture.load(self.base, kernels.device)
                return mixture.eval()
        model, read = self.build(kernels, dtype, seq_len)
        model.requires_grad_(False).cast_frozen()
        allocate(model, kernels.device)
        fill(model, read)
        return model.eval()

    def check_tokens(self, model: CausalLM, data: ChatData) -> None:
        """Raise a `UserError` if `data` uses tokens that `model` cannot learn.

        A token may have no row in the embedding. Or LoRA may leave frozen the rows of chat template markers that a base
        model has never seen.
        """
        token_ids, stop = data.template_token_ids, next(iter(data.stop_token_ids), None)
        require_trained_tokens(model, self.base, self.tokenizer, token_ids, stop, self.new_tokens)
        data.require_vocabulary(model.config.vocab_size, "Pass --smart_embedding to give it a row.")

    def export(
        self,
        model: CausalLM,
        weights: Iterable[tuple[str, Tensor]],
        folder: Path,
        mesh: Mesh | None = None,
        *,
        stop_token_ids: Sequence[int],
        dtype: str | None = None,
        merge: bool = False,
    ) -> None:
        """Write the trained `weights` to `folder`, as a transformers model or a peft adapter. Every rank must call it.

        `stop_token_ids` are the tokens that training taught the model to end with, as `ChatData.stop_token_ids` gives
        them. `merge` folds an adapter into the base model.
        """
        options = {"tokenizer": self.tokenizer, "stop_token_id": stop_token_ids, "new_tokens": self.new_tokens}
        export_dtype = getattr(torch, dtype) if dtype else None
        if self.run_settings:  # For the model card. During training, the export finds the run by itself.
            options |= {"run_dir": self.run_dir, "step": self.checkpoint.step if self.checkpoint else None}
        if not self.lora:
            weights = chain(weights, self._changed_buffers(model))
        export_trained(model, self.base, weights, folder, mesh, dtype=export_dtype, merge=merge, **options)

    def _changed_buffers(self, model: CausalLM) -> Iterator[tuple[str, Tensor]]:
        """The buffers that the base model stores and that training has changed, such as running statistics."""
        for name, buffer in persistent_buffers(model).items():
            stored = self.base.stored_as(name)
            if stored and not torch.equal(buffer.cpu(), self.base.read(stored[0]).to(buffer.dtype)):
                yield name, buffer


def keeps_nf4(settings: FinetuneSettings, base: Pretrained) -> bool:
    """Whether a run's frozen weights are in NF4: because of --quantize, or because they are stored that way."""
    has_adapters = bool(settings.lora_rank or settings.lora_adapter)
    return bool(settings.quantize) or (base.is_nf4 and has_adapters and not settings.deepspeed_config)


def meta_model(
    base: Pretrained, lora: Lora | None, kernels: Kernels, dtype: torch.dtype, seq_len: int, packed: bool = False
) -> CausalLM:
    """The model on the meta device, with its adapters. This needs only the config."""
    warn_if_too_long(base, seq_len)
    for line in base.describe(packed):
        logger.info("%s", line)
    trust = base.trust_remote_code
    model = CausalLM(base.config, kernels, dtype=dtype, seq_len=seq_len, trust_remote_code=trust)
    if lora:  # An adapter for a multimodal model may name its targets in the whole model.
        add_lora(model, replace(lora, targets=tuple(map(base.text_name, lora.targets))))
    return model


def _open_adapter(name: str) -> Adapter:
    verify_model(name)
    if adapter := Adapter.find(name):
        return adapter
    raise UserError(f"--lora_adapter {name} is not a LoRA adapter: it has no adapter_config.json.")


def _check_deepspeed_file(file: str, settings: FinetuneSettings, mesh: Mesh) -> None:
    """Refuse a bad file before the download and the tokenizing. `build_engine` reads it again and logs the warnings."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        zero_config(file, settings, mesh)
    finally:
        logging.disable(disabled)


def _settings_of(stored: dict[str, Any], given: dict[str, Any], path: str) -> FinetuneSettings:
    """The stored settings that describe the model and its data.

    The rest are left out. A changed copy of a recipe may have flags of its own, or other values for `--optimizer`.
    """
    only_for_training = TrainSettings.model_fields.keys() - {"seq_len", "seed", "dev_path"} | {"activation_offload"}
    wanted = FinetuneSettings.model_fields.keys() - only_for_training - {"fsdp", "fsdp_wrap", "deepspeed_config"}
    try:
        return FinetuneSettings(**{name: stored[name] for name in wanted & stored.keys()} | given)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise UserError(
            f"{path} was trained with a value of {'.'.join(map(str, fault['loc'][:1]))} that Ladle does not know "
            f"({fault['msg']}). Use the scripts of the recipe that trained it."
        ) from error

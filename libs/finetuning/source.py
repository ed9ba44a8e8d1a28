"""The one way to open a model: a base model, plus a LoRA adapter, an ESFT adapter or a checkpoint."""

import logging
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from libs.data import ChatData, ChatTemplate
from libs.data.chat.template import read_template
from libs.data.files.sources import fingerprint_files
from libs.data.images.processor import PROCESSOR_FILES, Images
from libs.errors import UserError
from libs.finetuning.contents import base_name_of, open_adapter, open_trained, read_contents
from libs.finetuning.positions import max_positions, warn_if_too_long
from libs.finetuning.settings import FinetuneSettings
from libs.kernels import Kernels
from libs.models import CausalLM, ExpertAdapter, MoeLM, Pretrained, export_trained
from libs.models.classifier import classifier_skeleton, is_classifier
from libs.models.export.base_files import write_processor
from libs.models.images.tower import build_tower
from libs.models.images.vision import Vision
from libs.models.lora import add_lora
from libs.models.moe.experts import ONE_RANK
from libs.models.nf4.imports import require_bitsandbytes
from libs.models.nf4.model import quantize_frozen
from libs.models.pretrained import stop_token_ids
from libs.models.probe.images import probe_images
from libs.models.vocabulary import add_special_tokens, require_trained_tokens
from libs.models.weight_files import WeightReader
from libs.models.weights import weight_reader
from libs.parallel import Mesh, allocate, fill
from libs.parallel.mesh import Axis
from libs.training import Checkpoint, Run, open_checkpoint, read_run_file, verify_model
from libs.training.checkpoints.buffers import persistent_buffers
from libs.training.checkpoints.checkpoint import MANIFEST
from libs.training.flags.chat import ImageFlags
from libs.training.run.file import RUN_FILE
from libs.training.zero.config import zero_config

logger = logging.getLogger(__name__)

_WEIGHT_FILES = ("*.safetensors", "*.bin", MANIFEST)  # A checkpoint's manifest has the checksums of its files.


class ModelSource:
    """A base model, its tokenizer, and whatever has been trained on top of them. Creating one loads no weights.

    A script that uses a trained model calls `open` and then `load`. For training, `Finetuning` calls `of_run`, `build`
    and `export`. With `weights=False`, only the config and the tokenizer are downloaded.
    """

    def __init__(
        self,
        settings: FinetuneSettings,
        checkpoint: Checkpoint | None = None,
        *,
        weights: bool = True,
        experts: ExpertAdapter | None = None,
        nf4: bool | None = None,
        classifier: bool | None = False,
    ) -> None:
        """`checkpoint` and `experts` go on top of `settings.base_model`. `nf4` takes the place of --quantize.

        With `classifier=None`, the files say whether this is a reward model.
        """
        self.settings, self.checkpoint, self.experts = settings, checkpoint, experts
        self.run_dir: Path | None = None
        """The folder that `open` found the trained model in, if it is a local one."""
        self.run_settings: dict[str, Any] = {}
        """Every setting that the opened run stored, including its recipe's own. Empty if there was no run."""
        self.kind: str | None = None
        """The opened run's `run_kind`."""
        self.record_input: Callable[[str, str], None] | None = None
        """In training, `Run.require_same`: it records the fingerprint of another model that the run depends on."""
        self.reads_chats = True
        """False for a model that has no chat template of its own, or a reward model that is trained on plain text."""
        self._on_top: Mapping[str, Tensor] = {}
        self.adapter = open_adapter(settings.lora_adapter) if settings.lora_adapter else None
        self.lora = self.adapter.lora if self.adapter else settings.lora
        nf4 = bool(settings.quantize or self._was_trained_in_nf4()) if nf4 is None else nf4
        if nf4 and settings.deepspeed_config:
            raise UserError(
                "The adapter was trained on NF4 weights, which do not work with --deepspeed_config. Use --fsdp "
                "full_shard or, in a new run on the unquantized weights, add --quantize none."
            )
        if weights and nf4:
            require_bitsandbytes()
        self.base = self._open_base(weights)
        if classifier is None:
            classifier = self.adapter.has_score if self.adapter else is_classifier(self.base.whole_config.architectures)
        self.classifier = classifier or settings.run_kind == "reward"
        """Whether this is a reward model, which scores sequences and predicts no tokens."""
        self.nf4 = nf4 or bool(self.base.is_nf4 and self.lora and not settings.deepspeed_config)
        """Whether the frozen weights are kept in NF4."""
        if weights and (self.lora or settings.base_fingerprint):
            fingerprint = self.base.fingerprint()
            if settings.base_fingerprint not in (None, fingerprint):
                raise UserError(
                    f"{self.base.name} does not have the weights that this run was trained on: its fingerprint is "
                    f"{fingerprint}, and the run's base_fingerprint is {settings.base_fingerprint}. Restore them."
                )
            self.settings = settings.model_copy(update={"base_fingerprint": fingerprint})
        self.new_tokens = range(0)
        """The ids of the tokens that the base model does not have."""
        self.images = self._open_images()
        """None if the model sees no images."""
        if weights or self.adapter or self.base.has_tokenizer:  # A dry run can do without a tokenizer.
            self._prepare_tokenizer()

    @classmethod
    def of_run(cls, run: Run[Any]) -> Self:
        """The model that `run` trains. Every rank must call this.

        A LoRA run records the fingerprint of its base model in `run.settings`. When the run resumes, or another run
        starts from it, a base model whose weights have changed is refused.
        """
        settings, earlier = run.settings, {}
        if settings.deepspeed_file:  # Refuse a bad file before the download and the tokenizing.
            zero_config(settings.deepspeed_file, settings, run.mesh)
        if not run.fresh:
            earlier = read_run_file(run.folder)[0]
        elif settings.init_from:
            earlier = open_checkpoint(settings.init_from).settings
        fingerprint = settings.base_fingerprint or earlier.get("base_fingerprint")
        nf4 = None if run.fresh else bool(settings.quantize)  # A run that continues has recorded its choice.
        with run.mesh.main_first():  # Rank 0 downloads the model, and the other ranks then find it in the cache.
            source = cls(settings.model_copy(update={"base_fingerprint": fingerprint}), nf4=nf4)
        run.resolve(base_fingerprint=source.settings.base_fingerprint, quantize="nf4" if source.nf4 else None)
        source.record_input = run.require_same
        return source

    @classmethod
    def open(
        cls,
        path: str | Path,
        base_model: str | None = None,
        trust_remote_code: bool = False,
        *,
        weights: bool = True,
        any_head: bool = False,
    ) -> Self:
        """Open a model's folder or Hub name, a LoRA or ESFT adapter, a run, or one of a run's checkpoints.

        An unfinished run is opened at its newest checkpoint. Give `base_model` if the base model has moved. If only
        the code of the recipe that trained the model can build it, this raises `OtherRecipeError`. A reward model is
        refused, unless `any_head` is set.
        """
        found = read_contents(str(path), base_model, trust_remote_code)
        classifier = found.kind == "reward" if found.checkpoint else None
        source = cls(found.settings, found.checkpoint, weights=weights, experts=found.experts, classifier=classifier)
        if found.checkpoint:
            source.reads_chats = not found.run_settings.get("plain_text")
        if source.classifier and not any_head:
            raise UserError(
                f"{path} is a reward model, which scores answers and cannot write them. Give it as --reward."
            )
        source.nf4 |= source.base.is_nf4 and not (source.lora or found.checkpoint or found.experts)
        source.run_dir, source.run_settings, source.kind = found.run_dir, found.run_settings, found.kind
        return source

    def _was_trained_in_nf4(self) -> bool:
        """An adapter that was trained on NF4 weights is another model on 16-bit ones, so it stays on NF4."""
        settings = self.settings
        if settings.gives_quantize or not self.lora:
            return False
        earlier = open_checkpoint(settings.init_from).settings if settings.init_from else {}
        return bool(earlier.get("quantize", self.adapter and self.adapter.quantize))

    def _open_base(self, weights: bool) -> Pretrained:
        name, folder = self.settings.base_model, Path(self.settings.base_model).expanduser()
        trained = (ExpertAdapter.CONFIG_FILE, RUN_FILE, MANIFEST)
        if any((folder / file).exists() for file in trained) and not (folder / "config.json").exists():
            experts = open_trained(folder)[0]
            if not experts or self.lora or self.experts:
                raise UserError(
                    f"{name} is not a whole model. Write it as one with `ladle export`, which merges an ESFT adapter. "
                    "To go on training a checkpoint, give it as --init_from."
                )
            self.experts, name = experts, base_name_of(experts)
        if weights:
            verify_model(name)
        # A folder can hold both an adapter and the model that the adapter belongs on.
        one_folder = self.adapter is not None and self.adapter.folder.resolve() == folder.resolve()
        return Pretrained(name, self.settings.trust_remote_code, weights, ignore_adapter=one_folder)

    def _open_images(self) -> Images | None:
        settings, base = self.settings, self.base
        folders = [self.adapter.folder, base.folder] if self.adapter else [base.folder]
        folder = next((each for each in folders if any(each.glob(PROCESSOR_FILES))), None)
        if folder and base.image_token_id is not None and not self.classifier:
            trust, kwargs = settings.trust_remote_code, dict(settings.processor_kwargs)  # type: ignore[arg-type]
            return Images(folder, base.image_token_id, kwargs, trust, settings.fetch_images)
        if settings.train_vision or settings.processor_kwargs:
            raise UserError(
                f"--train_vision and --processor_kwargs are for a model that sees images. {base.name} does not."
            )
        return None

    def read_images_with(self, flags: ImageFlags) -> None:
        """Take a command's own flags for images. Those that were read before are forgotten."""
        if images := self.images:
            kwargs = images.kwargs | flags.processor_kwargs  # type: ignore[operator]
            self.images = Images(
                images.folder, images.token_id, kwargs, self.base.trust_remote_code, flags.fetch_images
            )
            self.tokenizer.images = self.template.images = self.images
        elif flags.processor_kwargs:
            raise UserError(f"--processor_kwargs would have no effect: {self.base.name} sees no images.")

    @cached_property
    def tokenizer(self) -> Any:
        return self.experts.tokenizer(self.base) if self.experts else self.base.tokenizer()

    def _prepare_tokenizer(self) -> None:
        """Set `tokenizer`, `template` and `new_tokens`, and give the new tokens rows in the embedding."""
        settings, adapter, config = self.settings, self.adapter, self.base.config
        known, rows = len(self.tokenizer), adapter.embedding_rows if adapter else 0
        if adapter:
            self.tokenizer = adapter.tokenizer(settings.trust_remote_code, self.base) or self.tokenizer
            if rows > config.vocab_size:  # It was trained with a larger vocabulary.
                known = min(known, config.vocab_size)
            elif not rows:  # peft leaves the base's spare rows as they are, even if the tokenizer now uses them.
                known = max(known, min(len(self.tokenizer), config.vocab_size))
            if adapter.base_name not in (None, self.base.name, str(self.base.folder.resolve())):
                logger.warning("The adapter was trained on %s, not on %s.", adapter.base_name, self.base.name)
        options = settings.chat_options(None)
        if settings.smart_embedding:
            if options.chat_template:
                self.tokenizer.chat_template = read_template(options.chat_template)
            add_special_tokens(self.tokenizer)
            known = min(known, config.vocab_size)  # Tokens that had no embedding row count as new too.
        self.reads_chats = bool(self.tokenizer.chat_template)
        if self.images:
            self.tokenizer.images = self.images
        self.template = ChatTemplate(self.tokenizer, options.chat_template, options.chat_template_kwargs)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.new_tokens = range(known, max(len(self.tokenizer), rows if rows > config.vocab_size else 0))
        if self.new_tokens:
            config.vocab_size = max(config.vocab_size, self.new_tokens.stop)

    @property
    def stop_token_ids(self) -> set[int]:
        """The ids that end an answer: all that the model lists, the chat template's, and the tokenizer's end token."""
        ids = {*self.base.stop_token_ids, *self.template.stop_token_ids, self.tokenizer.eos_token_id}
        ids.update(stop_token_ids(self.adapter.folder) if self.adapter else ())
        return {token for token in ids if token is not None}

    @property
    def pad_token_id(self) -> int | None:
        """The token that a classifier skips at the end of a sequence."""
        is_whole = not (self.adapter or self.checkpoint)
        return self.base.config.pad_token_id if is_whole else self.tokenizer.pad_token_id

    def fingerprint(self) -> str:
        """A hash of samples of the weight files. It changes if a run has trained on, and not if a folder has moved."""
        return fingerprint_files(self.weight_files())

    def weight_files(self) -> list[Path]:
        folders = [self.base.folder]
        if self.experts:
            folders += [Path(self.experts.name), *sorted(self.experts.folder.glob("last_checkpoint_ep*"))]
        if self.checkpoint:
            folders.append(self.checkpoint.path)
        elif self.adapter:
            folders.append(self.adapter.folder)
        return [file for each in folders for name in _WEIGHT_FILES for file in sorted(each.glob(name))]

    def skeleton(self, kernels: Kernels, dtype: torch.dtype, seq_len: int) -> CausalLM:
        """The model on the meta device (shapes without memory), with its LoRA adapters. This needs only the config."""
        self._announce(seq_len, self.nf4)
        base, trust = self.base, self.base.trust_remote_code
        if self.classifier and base.is_multimodal:  # The export needs the class with all the towers.
            classifier_skeleton(base.whole_config, trust)
        options: Any = {"dtype": dtype, "seq_len": seq_len, "trust_remote_code": trust, "classifier": self.classifier}
        model = CausalLM(base.config, kernels, **options)
        if images := self.images:
            probe = cache(partial(probe_images, base.whole_config, base.config, model.findings, images, trust))
            if images.known and model.path != "stock" and probe().obstacle:
                model = CausalLM(base.config, kernels, **options, obstacle=probe().obstacle)
            model.vision = Vision(base, images, probe, kernels.device, dtype, 1e9 * self.settings.image_cache_gb)
        if self.settings.train_vision or (self.adapter and self.adapter.adapts_tower(base)):
            model.add_tower(build_tower(base.whole_config, trust))
        if self.lora:  # An adapter for a multimodal model may name its targets in the whole model.
            add_lora(model, replace(self.lora, targets=tuple(map(base.text_name, self.lora.targets))))
        return model

    def build(self, kernels: Kernels, dtype: torch.dtype, seq_len: int) -> tuple[CausalLM, WeightReader]:
        """`skeleton`, and a function that reads any slice of its weights."""
        model = self.skeleton(kernels, dtype, seq_len)
        if self.adapter:
            self._on_top = self.adapter.weights(model, self.base)
        elif self.experts:
            self._on_top = self.experts.parameters(self.base)
        saved: Any = {}
        if self.checkpoint:
            saved = self.checkpoint.weights(dtype)
            names = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
            # A changed recipe may have frozen some weights, which then come from the base model that it used.
            if not self.lora and self.checkpoint.settings.get("base_model") == self.settings.base_model:
                names &= saved.keys()
            if differing := names.symmetric_difference(saved):
                raise UserError(
                    f"{self.checkpoint.path} was not trained from {self.base.name}: only one of them has the weight "
                    f"{min(differing)}. Check --base_model. If the recipe changed the model, use that recipe's code."
                )
        trained = ChainMap(saved, self._on_top)  # type: ignore[arg-type]
        read = weight_reader(model, self.base, self.settings.seed, new_tokens=self.new_tokens, trained=trained)
        buffers = persistent_buffers(model)
        for name, value in self.checkpoint.buffers().items() if self.checkpoint else ():
            if name in buffers:
                buffers[name].copy_(value)
        return model, quantize_frozen(model, read, self.base) if self.nf4 else read

    def build_experts(self, kernels: Kernels, dtype: torch.dtype, seq_len: int, ep: Axis = ONE_RANK) -> MoeLM:
        """The model on the meta device, in the form in which chosen experts train. An ESFT adapter's are selected."""
        if self.lora or self.checkpoint:
            raise UserError(f"ESFT needs a whole model. Write {self.run_dir or 'it'} as one with `ladle export`.")
        self._announce(seq_len, packed=False)
        model = MoeLM(self.base.config, kernels, ep=ep, dtype=dtype, seq_len=seq_len)
        if self.experts:
            self.experts.apply(model, self.base)
        return model

    def load_experts(self, model: MoeLM) -> None:
        """Read the weights of `build_experts`' model that are still on the meta device."""
        model.load(self.base, model.kernels.device, self.experts.weights if self.experts else None)

    def load(
        self, kernels: Kernels, dtype: torch.dtype, seq_len: int | None = None, *, ep: Axis | None = None
    ) -> CausalLM:
        """The whole model on `kernels.device`, frozen and in evaluation mode. `ep` spreads its experts over ranks.

        `seq_len` is by default that of the training, or the model's number of positions if that is less.
        """
        seq_len = seq_len or min(self.settings.seq_len, max_positions(self.base) or self.settings.seq_len)
        if ep or (self.experts and not self.checkpoint):
            self.load_experts(mixture := self.build_experts(kernels, dtype, seq_len, ep or ONE_RANK))
            return mixture.requires_grad_(False).eval()
        model, read = self.build(kernels, dtype, seq_len)
        model.requires_grad_(False).cast_frozen()
        allocate(model, kernels.device)
        fill(model, read)
        return model.eval()

    def _announce(self, seq_len: int, packed: bool) -> None:
        warn_if_too_long(self.base, seq_len)
        for line in self.base.describe(packed):
            logger.info("%s", line)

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
        if self.classifier and not self.reads_chats:
            self.tokenizer.chat_template = None  # So whoever uses it gives it plain text too.
        options = {"tokenizer": self.tokenizer, "stop_token_id": stop_token_ids, "new_tokens": self.new_tokens}
        options |= {"dtype": getattr(torch, dtype) if dtype else None, "merge": merge}
        if self.run_settings:  # For the model card. During training, the export finds the run by itself.
            options |= {"run_dir": self.run_dir, "step": self.checkpoint.step if self.checkpoint else None}
        export_trained(model, self.base, self._with_the_rest(model, weights), folder, mesh, **options)
        if self.images and (mesh is None or mesh.is_main):
            write_processor(self.images, folder)

    def _with_the_rest(self, model: CausalLM, trained: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """`trained`, and everything else in which the model differs from its base."""
        frozen = dict.fromkeys(self._on_top)  # An adapter's embedding tables, for example.
        for name, tensor in trained:
            frozen.pop(name, None)
            yield name, tensor
        yield from ((name, self._on_top[name].clone()) for name in frozen)
        for name, buffer in () if self.lora else persistent_buffers(model).items():  # Running statistics, say.
            stored = self.base.stored_as(name)
            if stored and not torch.equal(buffer.cpu(), self.base.read(stored[0]).to(buffer.dtype)):
                yield name, buffer

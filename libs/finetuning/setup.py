"""The steps before and after the training loop that every fine-tuning recipe takes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from libs.data import ChatData
from libs.errors import UserError
from libs.finetuning.dropout import disable_dropout
from libs.finetuning.engine import build_engine, prepare_blocks
from libs.finetuning.source import ModelSource
from libs.kernels import Kernels
from libs.models import CausalLM, MoeLM
from libs.models.export.allowed import HEADS_FILE
from libs.parallel import ExpertParallel, derive_seed
from libs.training import Engine, Run, TorchEngine, build_optimizer

logger = logging.getLogger(__name__)


class Finetuning:
    """The model that `run` trains. Make the same calls on every rank.

        job = Finetuning(run)
        data = job.check(ChatData(run.settings.chat_options(path), job.source.tokenizer))
        batches = data.train.batches(run.batching)
        engine = job.build_engine()
        ...  # run.start, and the loop.
        with run.finish() as folder:
            job.export(engine, folder, data.stop_token_ids)

    The model has no weights until `build_engine` has sharded it, and each rank then reads only its own slices.
    `source` is by default the model that the run's flags name. With `choose_experts`, the model is a `MoeLM`, and that
    function must call its `select`.
    """

    model: CausalLM

    def __init__(
        self,
        run: Run[Any],
        source: ModelSource | None = None,
        *,
        dropout: bool = True,
        choose_experts: Callable[[MoeLM], None] | None = None,
    ) -> None:
        self._run, self.source = run, source or ModelSource.of_run(run)
        self._heads: dict[str, nn.Module] = {}
        kernels = Kernels(run.settings.kernels, run.mesh.device)
        logger.info("kernels: %s", kernels.describe())
        self._options = options = (kernels, run.dtype, run.settings.seq_len)
        self._dropout, self._unplanned = dropout, run.settings
        if choose_experts:
            self.model = self.source.build_experts(*options, run.mesh.ep)
            choose_experts(self.model)
        else:
            self.model, self._read = self.source.build(*options)
        self._prepare()
        run.plan(self.model)  # This chooses --micro_batch_size auto, which depends on what trains.

    def _prepare(self) -> None:
        if not self._dropout:
            disable_dropout(self.model)
        logger.info("model: %s", self.model.describe())

    def add_head(self, name: str, build: Callable[[int], nn.Module]) -> None:
        """Before `build_engine`: give the model a module of your own, such as `lambda width: nn.Linear(width, 1)`.

        A loss function calls it as `model.NAME(model(forest, output="hidden"))`. It starts with the values that `build`
        gives it under the run's seed, and it is trained, sharded and saved with the model. `export` writes it to
        heads.safetensors.
        """
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self._run.settings.seed, name))
            self._heads[name] = build(self.model.config.hidden_size)
        self._attach(name, self._heads[name])

    def _attach(self, name: str, head: nn.Module) -> None:
        start, read = {key: value.detach().clone() for key, value in head.named_parameters(name)}, self._read
        self._read = lambda key, slices: start[key][slices] if key in start else read(key, slices)
        self.model.add_module(name, head)

    def check(self, data: ChatData) -> ChatData:
        """Log what `data` holds, and refuse it if it has tokens that the model cannot learn."""
        logger.info("%s", data.summary())
        self.source.check_tokens(self.model, data)
        self.source.reads_chats = data.has_conversations
        if data.images:
            self._expect_images()
        elif self.source.settings.train_vision:
            raise UserError("--train_vision would have no effect: the data has no images.")
        return data

    def _expect_images(self) -> None:
        """Only the data shows that there are images. They take memory, and may need the stock path."""
        if self.model.vision is None:
            raise UserError(
                "This recipe does not train on images. To train on the text, pass --ignore_keys image,images."
            )
        if self.model.path != "stock" and self.model.vision.probe().obstacle:
            rebuilt, self._read = self.source.build(*self._options)
            self.model.__dict__ = vars(rebuilt)  # The recipe holds the model already.
            self._prepare()
            for name, head in self._heads.items():
                self._attach(name, head)
        self._run.settings = self._unplanned
        self._run.plan(self.model)

    def build_engine(self) -> Engine:
        """Shard the model as the flags ask, load its weights, and give it an optimizer."""
        model, settings, mesh = self.model, self._run.settings, self._run.mesh
        if not isinstance(model, MoeLM):
            return build_engine(model, self._read, settings, mesh)
        self.source.load_experts(model)
        prepare_blocks(model, settings)
        parallel = ExpertParallel(model, mesh, model.expert_names)
        return TorchEngine(parallel, build_optimizer(model, settings), settings, mesh)

    def export(self, engine: Engine, folder: Path, stop_token_ids: Sequence[int]) -> None:
        """Write the trained model, or its adapter. The shards are gathered one tensor at a time."""
        dtype, mesh = self._run.settings.export_dtype, self._run.mesh
        buffers = engine.buffers() if self._heads else ()
        heads = {key: value.cpu() for key, value in buffers if key.partition(".")[0] in self._heads}

        def without_heads() -> Iterator[tuple[str, Tensor]]:
            for key, value in engine.weights():
                if key.partition(".")[0] in self._heads:
                    heads[key] = value.cpu().contiguous()
                else:
                    yield key, value

        for name in self._heads:  # transformers' class has no place for them.
            delattr(self.model, name)
        self.source.export(self.model, without_heads(), folder, mesh, stop_token_ids=stop_token_ids, dtype=dtype)
        for name, head in self._heads.items():
            self.model.add_module(name, head)
        if heads and mesh.is_main:
            save_file(heads, folder / HEADS_FILE)

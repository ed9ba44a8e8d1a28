"""A second model that is not trained: a teacher for distillation, or the reference model of DPO."""

import copy
import logging
import shlex
from collections.abc import Iterable

import xxhash
from torch import Tensor

from libs.errors import UserError
from libs.finetuning.reference.origin import starting_checkpoint
from libs.finetuning.settings import FinetuneSettings
from libs.finetuning.source import ModelSource
from libs.kernels import Kernels
from libs.models import CausalLM
from libs.models.tiling import tile_token_wise_modules
from libs.models.weight_files import WeightReader
from libs.parallel import Mesh, allocate, data_parallel, fill

logger = logging.getLogger(__name__)


def load_frozen(
    source: ModelSource, mesh: Mesh, name: str | None = None, *, shard: bool = False, nf4: bool | None = None
) -> CausalLM:
    """A frozen model in evaluation mode, which takes the same micro-batches as the model that `source` trains.

        teacher = load_frozen(source, mesh, "HuggingFaceTB/SmolLM2-360M-Instruct")
        reference = load_frozen(source, mesh)

    `name` is anything that `ModelSource.open` takes: a model's folder or Hub name, an adapter, a run or a checkpoint.
    Without `name`, you get the weights that the run had before its first step, also after the run has resumed.
    The model uses the run's --dtype, --kernels, --seq_len and, unless you give `nf4`, --quantize. A run refuses to
    continue if the weights under that name have changed.

    Every rank must call this. By default each rank holds the whole model, which works beside every engine. With
    `shard=True`, FSDP2 spreads the weights over the ranks. All ranks must then call the model equally often, which
    they do if you call it once in the loss function.
    """
    settings = source.settings
    kernels = Kernels(settings.kernels, mesh.device)
    frozen, what = frozen_source(source, mesh, name, nf4), f"the frozen model {name or settings.base_model}"
    model, read = frozen.build(kernels, settings.compute_dtype, settings.seq_len)
    if source.record_input and not settings.dry_run:
        # The base's own fingerprint stands for the other weights, whose NF4 codes may depend on the device.
        trainable = [(key, weight) for key, weight in model.named_parameters() if weight.requires_grad]
        source.record_input(what, hash_weights(trainable, read, frozen.base.fingerprint()))
    logger.info("Loading %s.", what)
    load_weights(model, read, settings, mesh, shard=shard)
    return model


def hash_weights(parameters: Iterable[tuple[str, Tensor]], read: WeightReader, prefix: str) -> str:
    """A hash of `prefix` and the last row of each weight. Any training changes it."""
    digest = xxhash.xxh3_64(prefix.encode())
    for name, parameter in parameters:
        last_row = (
            *(slice(size - 1, size) for size in parameter.shape[:-1]),
            *(slice(0, n) for n in parameter.shape[-1:]),
        )
        digest.update(read(name, last_row).float().numpy().tobytes())
    return digest.hexdigest()


def frozen_source(source: ModelSource, mesh: Mesh, name: str | None, nf4: bool | None = None) -> ModelSource:
    """Where the weights of the model called `name` come from or, without a name, those that the run began with."""
    if name is None:
        frozen = copy.copy(source)
        frozen.checkpoint = starting_checkpoint(source.settings) or source.checkpoint
        frozen.nf4 = source.nf4 if nf4 is None else nf4
        return frozen
    with mesh.main_first():  # Rank 0 downloads the model, and the other ranks then find it in the cache.
        trust = source.settings.trust_remote_code
        require_same_token_ids(source, ModelSource.open(name, trust_remote_code=trust, weights=False), name)
        frozen = ModelSource.open(name, trust_remote_code=trust)
    if frozen.images and source.images:
        frozen.read_images_with(source.settings)
        frozen.images.known = source.images.known
    frozen.nf4 |= source.nf4 if nf4 is None else nf4
    return frozen


def load_weights(model: CausalLM, read: WeightReader, settings: FinetuneSettings, mesh: Mesh, shard: bool) -> None:
    """Freeze `model`, which is on the meta device, give it its weights, and put it in evaluation mode."""
    model.requires_grad_(False).cast_frozen()
    if settings.activation_offload:
        tile_token_wise_modules(model)
    if shard and (mesh.dp_cp.size > 1 or settings.offload):
        data_parallel(model, model.blocks, mesh, "full_shard", settings.compute_dtype, offload=settings.offload)
    else:
        allocate(model, mesh.device)
    if not settings.dry_run:
        fill(model, read)
    model.eval()


def require_same_token_ids(trained: ModelSource, frozen: ModelSource, name: str) -> None:
    """The frozen model gets token ids from the trained model's tokenizer, so each id must mean the same to both."""
    theirs = {index: token for token, index in frozen.tokenizer.get_vocab().items()}
    unknown = []
    for token, index in sorted(trained.tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if index >= trained.base.config.vocab_size:  # Training refuses data that has this token.
            continue
        if theirs.get(index, token) != token or index >= frozen.base.config.vocab_size:
            there = f"is {theirs[index]!r}" if theirs.get(index, token) != token else "has no embedding row"
            raise UserError(
                f"{name} does not share the vocabulary of {trained.base.name}: token {index} is {token!r} in the model "
                f"being trained, and {there} in {name}. Use a model with the same tokenizer. A teacher with "
                f"another can still teach through its answers: run `ladle generate --checkpoint {shlex.quote(name)} "
                "--data_path PROMPTS --output_path answers.jsonl`, and then `ladle run sft_llama_fsdp --data_path "
                "answers.jsonl`."
            )
        if index not in theirs:
            unknown.append(token)
    if unknown:
        logger.warning("The tokenizer of %s lacks %d token(s), such as %r.", name, len(unknown), unknown[0])

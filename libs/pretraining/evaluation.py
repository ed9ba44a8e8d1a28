"""A pretraining recipe's evaluate.py, apart from opening and building the model."""

import json
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from torch import nn

from libs.data import Batching, TokenData, Tokenizer, TransformersTokenizer, load_tokenizer
from libs.data.tokens.validation import HeldOut
from libs.errors import UserError
from libs.kernels import Kernels
from libs.kernels.matmul import fastest_matmuls
from libs.models import Pretrained
from libs.parallel import Mesh
from libs.pretraining.choices import Choices
from libs.pretraining.stored import Exported
from libs.training import ComputeFlags, ComputeType, held_out_batches, mean_loss, perplexity

logger = logging.getLogger(__name__)

_TOKENS_PER_PASS = 4096


class EvaluateTokensFlags(ComputeFlags):
    checkpoint: str
    """A run's folder, one of its checkpoints/step-N, or the folder of an exported or any other transformers model."""
    dev_path: str | None = None
    """The data: token files, text, or records such as JSON Lines. The default is the run's validation data."""
    choice_path: str | None = None
    """Multiple-choice files (a,b) in the layout of HellaSwag, ARC or MMLU, for accuracy/NAME and accuracy_norm/NAME.
    The loss is then computed only if --dev_path is given too."""
    seq_len: PositiveInt | None = None
    """The number of tokens in a window. The default is the length that the model was trained on. For an exported
    model, it is the number of positions in its config, up to 4,096."""
    micro_batch_size: PositiveInt | None = None
    """The number of windows in one forward pass. The default makes about 4,096 tokens."""
    text_column: str | None = None
    """The key or column of each record that holds its text. The default is the run's value."""
    skip_bad_records: bool = False
    """Skip and count the records that have no text, instead of refusing the file."""
    dtype: ComputeType = "float32"
    trust_remote_code: bool = False
    """Allow transformers to run the Python code that comes with a tokenizer or a model."""

    def unused(self) -> dict[str, str]:
        names = () if self.dev_path else ("tokenizer", "text_column", "skip_bad_records")
        unused = dict.fromkeys(names, "without --dev_path, the run's data is read as it was in training")
        if self.choice_path and not self.dev_path:
            unused = dict.fromkeys(("text_column", "skip_bad_records", "micro_batch_size"), "it is for --dev_path")
        return unused


def evaluate_model(
    flags: EvaluateTokensFlags,
    mesh: Mesh,
    build: Callable[[Kernels, torch.dtype], nn.Module],
    run_dir: Path | None,
    trained: dict[str, Any],
    *,
    seq_len: int,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    training_data: Callable[[], TokenData] | None = None,
) -> None:
    """Print the scores that `flags` ask for, as one line of JSON. Every rank must call this. `build` makes the model.

    `trained` are the run's stored settings, and are empty for a model that is no run's. `training_data` is called only
    if the run held out a part of it: otherwise that data is not needed, and may be on another machine.
    """
    choices, dtype, batches = Choices(flags.choice_path), flags.dtype_on(mesh.device), None
    if choices.files:
        choices.prepare(tokenizer, seq_len, mesh)
    if flags.dev_path or not choices.files:
        rows = flags.micro_batch_size or max(1, _TOKENS_PER_PASS // seq_len)
        batching = Batching(rows * mesh.dp.size, rows, seq_len, rank=mesh.dp.rank, ranks=mesh.dp.size)
        with mesh.main_first():
            if flags.dev_path or trained.get("dev_path"):
                _, batches = _read_dev_path(flags, trained, tokenizer, vocab_size).batches(batching)
            elif run_dir and trained and training_data:
                batches = held_out_batches(run_dir, training_data(), batching)
            else:
                raise UserError(f"--dev_path is needed: {flags.checkpoint} is not a run, so it has no held-out data.")

    model = build(flags.kernels_on(mesh.device), dtype).eval()
    scores = {} if batches is None else _losses(model, batches, mesh, dtype)
    if choices.files:
        autocast = torch.autocast(mesh.device.type, dtype, enabled=dtype != torch.float32)
        with torch.no_grad(), autocast, fastest_matmuls(mesh.device):
            found = choices.log_probs(lambda batch, f: [f(model, x) for x in batch.to(mesh.device).micro_batches])
        scores |= choices.accuracies(found)
    if mesh.is_main:
        print(json.dumps(scores))


def evaluate_exported(flags: EvaluateTokensFlags, mesh: Mesh, tokenizer_name: str | None = None) -> None:
    """`evaluate_model` for a transformers folder."""
    base = Pretrained(flags.checkpoint, flags.trust_remote_code)
    vocab_size = base.config.vocab_size
    positions = getattr(base.config, "max_position_embeddings", None) or _TOKENS_PER_PASS
    seq_len = flags.seq_len or min(positions, _TOKENS_PER_PASS)
    if seq_len > positions and not getattr(base.config, "rope_parameters", None):
        raise UserError(f"--seq_len {seq_len} is more than the {positions} positions that this model has.")
    logger.info("%s: a transformers model, evaluated with --seq_len %d", flags.checkpoint, seq_len)
    tokenizer = load_tokenizer(tokenizer_name, trust_remote_code=flags.trust_remote_code) if tokenizer_name else None
    tokenizer = tokenizer or (TransformersTokenizer(base.tokenizer(), base.name) if base.has_tokenizer else None)
    if tokenizer and tokenizer_name and tokenizer.vocab_size > vocab_size:
        raise UserError(f"{tokenizer.name} has more ids than the model's {vocab_size}.")
    build = partial(Exported, base, seq_len=seq_len)
    evaluate_model(flags, mesh, build, None, {}, seq_len=seq_len, tokenizer=tokenizer, vocab_size=vocab_size)


def _read_dev_path(
    flags: EvaluateTokensFlags, trained: dict[str, Any], tokenizer: Tokenizer | None, vocab_size: int
) -> TokenData:
    """--dev_path, or else the run's own, which is read as it was in training."""
    data = TokenData(
        None,
        flags.dev_path or trained["dev_path"],
        evaluation_only=True,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        text_column=(flags.dev_path and flags.text_column) or trained.get("text_column", "text"),
        skip_bad_records=flags.skip_bad_records if flags.dev_path else trained["skip_bad_records"],
        mask_documents=trained.get("mask_documents", False),  # A model is scored with the mask that it learnt with.
    )
    if data.tokenizer and not tokenizer:
        logger.warning(
            "The model does not say which tokenizer it had, so the text is read with %s.", data.tokenizer.name
        )
    return data


def _losses(model: nn.Module, batches: HeldOut, mesh: Mesh, dtype: torch.dtype) -> dict[str, float]:
    """The loss, the perplexity, the tokens, each source's loss and the bits per byte."""
    parts = {f"loss/{name}": part for name, part in batches.parts.items()} or {"loss": batches}
    found = {name: mean_loss(model, part, mesh, dtype) for name, part in parts.items()}
    terms = batches.summarise({name: loss for name, (loss, _) in found.items()})
    loss, tokens = terms["loss"], sum(tokens for _, tokens in found.values())
    return {"loss": loss, "perplexity": perplexity(loss), "tokens": tokens} | terms

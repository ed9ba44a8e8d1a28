"""Checking that a model's embedding fits the tokenizer, and adding the special tokens that a base model lacks."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from libs.data import Tokenizer, saved_tokenizer
from libs.errors import UserError
from libs.models.causal_lm import CausalLM
from libs.models.pretrained import Pretrained

_DEFAULTS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "[PAD]"}


def add_special_tokens(tokenizer: Any) -> range:
    """Add any missing start, end, unknown or padding token, and the chat template's `<|markers|>`.

    Returns the new ids. The model's `vocab_size` must then cover them.
    """
    known = len(tokenizer)
    tokenizer.add_special_tokens({key: text for key, text in _DEFAULTS.items() if not getattr(tokenizer, key)})
    markers = set(re.findall(r"<\|\w+\|>", str(tokenizer.chat_template))) - tokenizer.get_vocab().keys()
    tokenizer.add_tokens(sorted(markers), special_tokens=True)
    return range(known, len(tokenizer))


def require_same_tokenizer(run_dir: Path, tokenizer: Tokenizer | None, trust_remote_code: bool = False) -> None:
    """Refuse to start from the weights of the pretraining run in `run_dir` if that run used another tokenizer.

    Two vocabularies of the same size fit the same embedding, so no shape would show that its rows mean other tokens.
    """
    earlier = saved_tokenizer(run_dir, trust_remote_code) if tokenizer else None
    if earlier and tokenizer and earlier.signature != tokenizer.signature:
        raise UserError(f"--init_from: {run_dir} was trained with another tokenizer. Give --tokenizer {run_dir}.")


def require_trained_tokens(
    model: CausalLM,
    base: Pretrained,
    tokenizer: Any,
    token_ids: Collection[int],
    stop_token_id: int | None,
    new_tokens: range = range(0),
) -> None:
    """Refuse a frozen embedding that was never trained on `token_ids`, or a frozen head on the stop token.

    Such a model cannot tell those tokens apart, so it would never learn to end its turn.
    """
    if rowless := [token for token in token_ids if token >= model.config.vocab_size]:
        raise UserError(
            f"The chat template uses {', '.join(tokenizer.convert_ids_to_tokens(rowless))}, which {base.name} has in "
            "its tokenizer but not in its embedding. Add --smart_embedding, or use another --chat_template."
        )
    # The head matters only for the stop token. A token that is never predicted has an untrained row in any head.
    written = [token for token in token_ids if token == stop_token_id]
    for name, needed in zip(model.table_names, (token_ids, written), strict=False):  # A classifier has one table.
        if any(parameter.requires_grad for parameter in model.get_submodule(name).parameters()):
            continue
        stored = base.stored_as(f"{name}.weight")[0]
        known = [token for token in needed if token not in new_tokens]
        spare = [token for token in tokenizer.added_tokens_decoder if token not in new_tokens]
        # SmolVLM has learnt to write its stop token, although that token's embedding has hardly moved.
        unwritten = _untrained(base, base.stored_as(f"{model.table_names[-1]}.weight")[0], known, spare, known)
        if untrained := [*_untrained(base, stored, known, spare, unwritten), *(set(needed) & set(new_tokens))]:
            tables = ",".join(name.rpartition(".")[2] for name in model.table_names)
            raise UserError(
                f"The chat template uses {', '.join(tokenizer.convert_ids_to_tokens(untrained))}, which "
                f"{base.name} was never trained on, and LoRA leaves their embeddings frozen. Train "
                f"those too with --lora_targets all-linear,{tables}, or start from an instruction-tuned model."
            )


def _untrained(base: Pretrained, name: str, tokens: list[int], spare: list[int], suspects: list[int]) -> list[int]:
    """The `tokens` whose rows in the matrix `name` were never trained.

    Such a row has either decayed to nearly zero or, for one of the `suspects`, is nearly equal to the row of another
    unused token in `spare`.
    """
    rows_stored = base.shapes[name][0]
    ids = [token for token in dict.fromkeys([*tokens, *spare[:256], rows_stored - 1]) if token < rows_stored]
    rows = torch.cat([base.read(name, (slice(token, token + 1),)) for token in ids]).float()
    typical = base.read(name, (slice(0, min(4096, rows_stored)),)).float().norm(dim=1).median()
    similarity = (F.normalize(rows) @ F.normalize(rows).T).fill_diagonal_(0).amax(1)
    is_copy = (similarity > 0.999) & torch.tensor([token in suspects for token in ids])
    untrained = (rows.norm(dim=1) < 0.01 * typical) | is_copy
    return [token for token, verdict in zip(ids, untrained.tolist(), strict=True) if verdict and token in tokens]

"""Turns the value of --tokenizer into a Tokenizer. It may be a name, a file, a folder, or "bpe" to train one."""

import difflib
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from libs.data.files.cache import cache_entry
from libs.data.tokens.documents import Corpus
from libs.data.tokens.tokenizer import (
    END_OF_TEXT,
    ByteTokenizer,
    TiktokenTokenizer,
    Tokenizer,
    TransformersTokenizer,
    byte_characters,
    byte_level_splitter,
    format_ranks,
    read_ranks,
    saved_tokenizer,
)
from libs.errors import UserError

logger = logging.getLogger(__name__)

ENCODINGS = ("r50k_base", "p50k_base", "cl100k_base", "o200k_base")

_BPE_TRAINING_CHARS = 200_000_000
# Splits text into contractions, words with the character before them, up to two digits, punctuation, and white space.
_BPE_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s"
)


def load_tokenizer(name: str, *, trust_remote_code: bool = False) -> Tokenizer:
    """The tokenizer that `name` stands for.

    `name` is "bytes", one of tiktoken's encodings, a .tiktoken file, a folder in which Ladle saved a tokenizer, or a
    transformers tokenizer on the Hub or in a folder. For "bpe", call `train_bpe`, which takes the text to learn from.
    """
    if name == "bytes":
        return ByteTokenizer()
    if name == "bpe":
        raise UserError(
            "--tokenizer bpe trains a new tokenizer. To reuse one that a run trained, name that run's folder."
        )
    if name in ENCODINGS:
        entry = _cached_ranks(["encoding", name], lambda: _download(name))
        return TiktokenTokenizer(name, entry, *_encoding(name)[:2])
    path = Path(os.path.expanduser(name))
    if path.is_file() and path.name != "tokenizer.json":
        return _from_ranks_file(path)
    if path.exists():
        folder = path if path.is_dir() else path.parent
        saved = saved_tokenizer(folder, trust_remote_code)
        return saved or TransformersTokenizer.load(str(folder), trust_remote_code)
    if name.endswith(".tiktoken") or name.startswith((".", "/", "~")):
        raise UserError(f"--tokenizer {name}: no such file or folder.")
    nearest = difflib.get_close_matches(name.lower(), ["bytes", "bpe", *ENCODINGS], n=1)
    if nearest and "/" not in name and not name.endswith("-base"):  # t5-base is on the Hub.
        raise UserError(f"--tokenizer {name}: is not known. Did you mean {nearest[0]}?")
    return TransformersTokenizer.load(name, trust_remote_code)


def train_bpe(corpora: Sequence[Corpus], vocab_size: int | None) -> Tokenizer:
    """Trains a byte-level BPE on the start of each corpus, and caches it. A short text may give fewer ids."""
    if vocab_size is None or vocab_size <= ByteTokenizer.vocab_size:
        raise UserError("--tokenizer bpe needs a --vocab_size over 257 (the bytes and the end of text), say 8192.")

    def texts() -> Iterator[str]:
        for corpus in corpora:
            left = _BPE_TRAINING_CHARS // len(corpora)
            for piece in corpus.pieces():
                yield piece.text
                left -= len(piece.text)
                if left <= 0:
                    break

    key = ["bpe", vocab_size, _BPE_PATTERN, _BPE_TRAINING_CHARS, [corpus.key() for corpus in corpora]]
    ranks = _cached_ranks(key, lambda: _learn_ranks(texts(), vocab_size - 1))
    # Trained by `tokenizers` and run by tiktoken, which cannot train but encodes several times faster.
    return TiktokenTokenizer("bpe", ranks, _BPE_PATTERN, {END_OF_TEXT: len(ranks)})


def _learn_ranks(texts: Iterable[str], size: int) -> dict[bytes, int]:
    import tokenizers
    from tokenizers import models, trainers

    logger.info("Training a BPE tokenizer of %s ids.", f"{size + 1:,}")
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = byte_level_splitter(_BPE_PATTERN)
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=byte_characters(), show_progress=False)
    learner.train_from_iterator(texts, trainer)
    return _ranks_of(learner.get_vocab())


def _ranks_of(vocabulary: dict[str, int]) -> dict[bytes, int]:
    byte_of = {char: byte for byte, char in enumerate(byte_characters())}
    return {bytes(byte_of[char] for char in token): rank for token, rank in vocabulary.items()}


def _cached_ranks(key: list[object], make: Callable[[], dict[bytes, int]]) -> dict[bytes, int]:
    def build(folder: Path) -> None:
        (folder / "ranks.tiktoken").write_text(format_ranks(make()), "ascii")

    return read_ranks(cache_entry("tokenizers", key, build) / "ranks.tiktoken")


class _Encoding(NamedTuple):
    pattern: str
    special: dict[str, int]
    url: str
    sha256: str


def _encoding(name: str) -> _Encoding:
    """An encoding's definition from tiktoken. The download is mocked out, since tiktoken has no way to skip it."""
    from unittest import mock

    from tiktoken_ext import openai_public

    with mock.patch.object(openai_public, "load_tiktoken_bpe") as load:
        definition = getattr(openai_public, name)()
    url, sha256 = load.call_args.args[0], load.call_args.kwargs["expected_hash"]
    return _Encoding(definition["pat_str"], definition["special_tokens"], url, sha256)


def _sha256(ranks: dict[bytes, int]) -> str:
    return hashlib.sha256(format_ranks(ranks).encode()).hexdigest()


def _download(name: str) -> dict[bytes, int]:
    from tiktoken.load import load_tiktoken_bpe

    encoding = _encoding(name)
    if name == "r50k_base" and (ranks := _gpt2_ranks(local_files_only=True)):
        return ranks
    try:
        return load_tiktoken_bpe(encoding.url, encoding.sha256)
    except (OSError, ValueError) as error:
        if name == "r50k_base" and (ranks := _gpt2_ranks(local_files_only=False)):
            return ranks
        raise UserError(
            f"--tokenizer {name}: cannot download its vocabulary ({type(error).__name__}). Fetch {encoding.url} "
            "on a machine that can, and pass that file as --tokenizer."
        ) from None


def _gpt2_ranks(local_files_only: bool) -> dict[bytes, int] | None:
    """r50k_base is GPT-2's vocabulary, and firewalls that block tiktoken's host often let the Hub through."""
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download("openai-community/gpt2", "tokenizer.json", local_files_only=local_files_only)
    except Exception:  # The Hub client's HTTP library raises many types. The caller reports the failure.
        return None
    vocabulary = json.loads(Path(path).read_bytes())["model"]["vocab"]
    ranks = _ranks_of({token: rank for token, rank in vocabulary.items() if token != END_OF_TEXT})
    return ranks if _sha256(ranks) == _encoding("r50k_base").sha256 else None


def _from_ranks_file(path: Path) -> Tokenizer:
    ranks = read_ranks(path)
    sha256 = _sha256(ranks)
    for name in ENCODINGS:
        encoding = _encoding(name)
        if encoding.sha256 == sha256:
            return TiktokenTokenizer(name, ranks, encoding.pattern, encoding.special)
        if path.stem == name:
            raise UserError(f"{path}: is not {name}'s whole vocabulary. Copy it again, or rename it.")
    logger.warning("%s is not one of tiktoken's encodings, so text is split into words by cl100k_base's rule.", path)
    special = {END_OF_TEXT: max(ranks.values()) + 1}
    return TiktokenTokenizer(path.name, ranks, _encoding("cl100k_base").pattern, special)

"""One interface for pretraining's tokenizers: bytes, tiktoken's encodings, a trained BPE, and transformers'."""

import base64
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from libs.data.files.text_files import read_text
from libs.data.tokens.checksums import digest_of_json
from libs.data.tokens.saved import MANIFEST, SAVED_FOLDER, find_manifest, left_by_this_run, read_manifest, write_saved
from libs.errors import UserError, first_line

END_OF_TEXT = "<|endoftext|>"

_RANKS = "ranks.tiktoken"
_PROBE = "The 12345 quick brown foxes weren't there.\n\n    def été(x):  return x ** 2  # 你好, мир 🙂"


class Tokenizer(ABC):
    """Converts text to ids and back. A special token's name in the text, such as <|endoftext|>, is ordinary text."""

    name: str
    vocab_size: int
    """One more than the highest id."""
    eot_id: int
    """The end-of-text token, which follows each document."""
    unassigned_ids: tuple[int, ...] = ()
    """Ids below `vocab_size` that have no token. They must never be sampled."""

    @abstractmethod
    def encode_array(self, text: str) -> NDArray[np.integer]: ...

    def encode(self, text: str) -> list[int]:
        return self.encode_array(text).tolist()

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Ids that have no token are left out."""

    @abstractmethod
    def to_transformers(self) -> Any:
        """A transformers tokenizer that gives the same ids."""

    @cached_property
    def signature(self) -> str:
        """A digest that is equal for tokenizers that give the same ids, such as r50k_base and transformers' gpt2."""
        return digest_of_json([self.vocab_size, self.eot_id, self.encode(_PROBE)])

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the whole vocabulary, for cache keys. Unlike `signature`, it changes if any token does."""
        return digest_of_json([self.signature, self._definition()])

    def save(self, folder: str | Path) -> None:
        """Writes `folder/tokenizer/`, from which `saved_tokenizer` loads this tokenizer with no network.

        If the same tokenizer is already saved there, nothing is written. Anything else that is there raises a
        UserError, except for a tokenizer that the run in `folder` saved itself before it had a checkpoint.
        """
        folder = Path(folder)
        if left_by_this_run(folder) or not is_saved_in(self, folder):
            write_saved(folder, lambda draft: {"name": self.name, "fingerprint": self.fingerprint, **self._save(draft)})

    @abstractmethod
    def _definition(self) -> object:
        """Everything that determines the ids, as a JSON value."""

    @abstractmethod
    def _save(self, folder: Path) -> dict[str, Any]:
        """Writes the vocabulary's files, and returns the manifest fields that are needed to load them."""


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes as ids 0 to 255, and the end of text as 256."""

    name, vocab_size, eot_id = "bytes", 257, 256

    def encode_array(self, text: str) -> NDArray[np.integer]:
        return np.frombuffer(text.encode(errors="replace"), np.uint8)

    def decode(self, ids: Iterable[int]) -> str:
        pieces = (END_OF_TEXT.encode() if i == self.eot_id else bytes([i]) for i in ids if 0 <= i <= self.eot_id)
        return b"".join(pieces).decode(errors="replace")

    def to_transformers(self) -> Any:
        return _as_transformers({bytes([i]): i for i in range(256)}, None, {END_OF_TEXT: self.eot_id})

    def _definition(self) -> object:
        return self.name

    def _save(self, folder: Path) -> dict[str, Any]:
        return {"kind": "bytes"}


class TiktokenTokenizer(Tokenizer):
    """A byte-level BPE in tiktoken's form. `ranks` maps each token's bytes to its id, which is also its merge order."""

    def __init__(self, name: str, ranks: dict[bytes, int], pattern: str, special: dict[str, int]) -> None:
        import tiktoken

        self.name, self._ranks, self._pattern, self._special = name, ranks, pattern, special
        self.encoding = tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
        self.vocab_size, self.eot_id = self.encoding.n_vocab, special[END_OF_TEXT]
        self.unassigned_ids = tuple(sorted(set(range(self.vocab_size)) - {*ranks.values(), *special.values()}))

    def encode_array(self, text: str) -> NDArray[np.integer]:
        try:
            return self.encoding.encode_to_numpy(text, disallowed_special=())
        except UnicodeEncodeError:  # A prompt from a terminal that is not in UTF-8.
            return np.array(self.encoding.encode_ordinary(text), np.uint32)

    def decode(self, ids: Iterable[int]) -> str:
        known = [int(i) for i in ids if 0 <= i < self.vocab_size and i not in self.unassigned_ids]
        return self.encoding.decode(known)

    def to_transformers(self) -> Any:
        return _as_transformers(self._ranks, self._pattern, self._special)

    def _definition(self) -> object:
        return [format_ranks(self._ranks), self._pattern, self._special]

    def _save(self, folder: Path) -> dict[str, Any]:
        (folder / _RANKS).write_text(format_ranks(self._ranks), "ascii")
        return {"kind": "tiktoken", "pattern": self._pattern, "special_tokens": self._special}


class TransformersTokenizer(Tokenizer):
    """Wraps any transformers tokenizer. No start token is added: only the end token separates documents."""

    def __init__(self, tokenizer: Any, name: str | None = None) -> None:
        self.name, self._tokenizer = name or tokenizer.name_or_path, tokenizer
        eot_id = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if eot_id is None:
            raise UserError(
                f"The tokenizer {self.name} has no end-of-text token to put between documents. "
                "Set eos_token in its tokenizer_config.json."
            )
        assigned = set(tokenizer.get_vocab().values())
        self.vocab_size, self.eot_id = max(assigned) + 1, eot_id
        self.unassigned_ids = tuple(sorted(set(range(self.vocab_size)) - assigned))

    @classmethod
    def load(cls, source: str, trust_remote_code: bool, name: str | None = None) -> "TransformersTokenizer":
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
        except Exception as error:  # The Hub client, the JSON parser and the Rust core raise different types.
            raise UserError(
                f"--tokenizer {source}: transformers cannot load it ({first_line(error)}). Check the name and the "
                "network, or give a folder that holds the tokenizer's files."
            ) from None
        return cls(tokenizer, name or source)

    def encode_array(self, text: str) -> NDArray[np.integer]:
        options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
        return np.array(self._tokenizer(text, verbose=False, **options)["input_ids"], np.uint32)

    def decode(self, ids: Iterable[int]) -> str:
        known = [int(i) for i in ids if 0 <= i < self.vocab_size and i not in self.unassigned_ids]
        return self._tokenizer.decode(known, clean_up_tokenization_spaces=False)

    def to_transformers(self) -> Any:
        return self._tokenizer

    def _definition(self) -> object:
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return self._tokenizer.get_vocab()
        parts = json.loads(self._tokenizer.backend_tokenizer.to_str())
        return [parts[key] for key in ("model", "normalizer", "pre_tokenizer", "added_tokens")]

    def _save(self, folder: Path) -> dict[str, Any]:
        self._tokenizer.save_pretrained(folder)
        return {"kind": "transformers"}


def saved_tokenizer(folder: str | Path, trust_remote_code: bool = False) -> Tokenizer | None:
    """Loads what `Tokenizer.save(folder)` wrote, after verifying its checksums. None if nothing was saved there."""
    path = find_manifest(folder)
    if path is None:
        return None
    manifest = read_manifest(path)
    try:
        if manifest["kind"] == "bytes":
            return ByteTokenizer()
        if manifest["kind"] == "transformers":
            return TransformersTokenizer.load(str(path.parent), trust_remote_code, manifest["name"])
        ranks = read_ranks(path.with_name(_RANKS))
        return TiktokenTokenizer(manifest["name"], ranks, manifest["pattern"], manifest["special_tokens"])
    except (KeyError, TypeError) as error:
        raise UserError(f"{path}: is damaged ({error!r}). Copy it again, or pass --tokenizer.") from None


def is_saved_in(tokenizer: Tokenizer, folder: Path) -> bool:
    """True if `folder/tokenizer/` holds `tokenizer`, and False if it is absent or empty. Otherwise a UserError."""
    target = folder / SAVED_FOLDER
    if not os.path.lexists(target) or (target.is_dir() and not target.is_symlink() and not any(target.iterdir())):
        return False
    what = "files that Ladle did not write"
    if (target / MANIFEST).is_file():
        manifest = read_manifest(target / MANIFEST)
        if manifest.get("fingerprint") == tokenizer.fingerprint:
            return True
        saved = saved_tokenizer(folder)
        if saved and (saved.fingerprint == tokenizer.fingerprint or _same_vocabulary(saved, tokenizer)):
            return True
        what = f"another tokenizer ({manifest['name']}) than this one ({tokenizer.name})"
    raise UserError(
        f"{target}: already holds {what}, and saving the tokenizer would overwrite that. "
        "Move it away, or choose another --output_dir."
    )


def _same_vocabulary(one: Tokenizer, other: Tokenizer) -> bool:
    """Whether two tokenizers of different kinds, such as r50k_base and transformers' gpt2, are interchangeable."""
    return one.signature == other.signature and one.to_transformers().get_vocab() == other.to_transformers().get_vocab()


def read_ranks(path: Path) -> dict[bytes, int]:
    """Reads a .tiktoken file. Each line has a token's bytes in base64, and its id."""
    ranks = {}
    for line, text in enumerate(read_text(path).split("\n"), start=1):
        if text.strip():
            try:
                token, rank = text.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise UserError(f"{path}:{line}: expected a token in base64 and its id, not {text[:40]!r}.") from None
    if len(set(ranks.values())) < len(ranks) or any(bytes([i]) not in ranks for i in range(256)):
        raise UserError(f"{path}: is not a whole vocabulary: it repeats an id or lacks one of the 256 bytes.")
    return ranks


def format_ranks(ranks: dict[bytes, int]) -> str:
    ordered = sorted(ranks.items(), key=lambda entry: entry[1])
    return "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ordered)


def byte_characters() -> list[str]:
    """The character that represents each byte in a byte-level tokenizer.json. A visible character represents itself."""
    stand_ins = map(chr, range(256, 512))
    return [char if char.isprintable() and char != " " else next(stand_ins) for char in map(chr, range(256))]


def byte_level_splitter(pattern: str | None) -> Any:
    """A pre-tokenizer that splits text into the matches of `pattern`, and spells those in `byte_characters`."""
    from tokenizers import Regex, pre_tokenizers

    words = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    return pre_tokenizers.Sequence([*words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _as_transformers(ranks: dict[bytes, int], pattern: str | None, special: dict[str, int]) -> Any:
    """Converts tiktoken's ranks to a transformers tokenizer.

    transformers' `TikTokenConverter` derives the vocabulary and the merges. Its finished tokenizer is not used, because
    it numbers the special tokens straight after the vocabulary, and cl100k_base and o200k_base leave a gap there.
    """
    import tokenizers
    from tokenizers import decoders, models
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter = TikTokenConverter()
    converter.load_tiktoken_bpe = lambda _: ranks  # It expects a file, and the ranks are already in memory.
    vocabulary, merges = converter.extract_vocab_merges_from_model("")
    vocabulary |= special
    gaps = set(range(max(vocabulary.values()))) - set(vocabulary.values())
    vocabulary |= {f"<|unassigned {i}|>": i for i in gaps}  # Without these, later ids would shift down.
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pattern is not None))
    # tiktoken's patterns need two changes: here {1,3}+ would repeat the group, and $ match at every line's end.
    backend.pre_tokenizer = byte_level_splitter(pattern and pattern.replace("{1,3}+", "{1,3}").replace("$", r"\z"))
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=END_OF_TEXT,
        bos_token=END_OF_TEXT,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )

"""Bytes, tiktoken's encodings, a BPE trained here and transformers' tokenizers, behind one interface."""

import base64
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from libs.data.files.text_files import read_json, read_text
from libs.errors import UserError, check_format_version

END_OF_TEXT = "<|endoftext|>"
SAVED_FOLDER = "tokenizer"

_FORMAT_VERSION = 1
_MANIFEST = "ladle_tokenizer.json"
_RANKS = "ranks.tiktoken"
_PROBE = "The 12345 quick brown foxes weren't there.\n\n    def été(x):  return x ** 2  # 你好, мир 🙂"


class Tokenizer(ABC):
    """Text to ids and back. Text that spells a special token is encoded as the ordinary text that it is."""

    name: str
    vocab_size: int
    """One more than the highest id."""
    eot_id: int
    """The end-of-text token, which follows each document."""
    unassigned_ids: tuple[int, ...] = ()
    """Ids below `vocab_size` that stand for nothing, and so must never be sampled."""

    @abstractmethod
    def encode_array(self, text: str) -> NDArray[np.integer]: ...

    def encode(self, text: str) -> list[int]:
        return self.encode_array(text).tolist()

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Ids that stand for nothing are left out."""

    @abstractmethod
    def to_transformers(self) -> Any:
        """A transformers tokenizer that gives the same ids."""

    @cached_property
    def signature(self) -> str:
        """Equal for tokenizers that give the same ids, such as r50k_base and transformers' gpt2."""
        return _digest([self.vocab_size, self.eot_id, self.encode(_PROBE)])

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any entry of the vocabulary: for a cache's key."""
        return _digest([self.signature, self._definition()])

    def save(self, folder: str | Path) -> None:
        """Writes `folder/tokenizer/`, from which `saved_tokenizer` loads it with no network."""
        target = Path(folder, SAVED_FOLDER)
        target.mkdir(parents=True, exist_ok=True)
        manifest = {"version": _FORMAT_VERSION, "name": self.name, **self._save(target)}
        (target / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")

    @abstractmethod
    def _definition(self) -> object:
        """All that decides the ids, as a JSON value."""

    @abstractmethod
    def _save(self, folder: Path) -> dict[str, Any]:
        """Writes the vocabulary, and returns what the manifest must say to load it."""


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
    """A byte-level BPE given as ranks: each token's bytes, with an id that is also its merge priority."""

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
    """Any transformers tokenizer. It adds no start token: documents are told apart by the end token alone."""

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
        except Exception as error:  # The Hub client, the JSON parser and the Rust core each have their own.
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"--tokenizer {source}: transformers cannot load it ({cause}). Check the name and the network, "
                "or give a folder that holds the tokenizer's files."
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
    """What `Tokenizer.save(folder)` wrote; None if nothing was saved there."""
    paths = [Path(folder, SAVED_FOLDER, _MANIFEST), Path(folder, _MANIFEST)]
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        return None
    manifest = read_json(path)
    try:
        check_format_version(manifest["version"], _FORMAT_VERSION, path)
        if manifest["kind"] == "bytes":
            return ByteTokenizer()
        if manifest["kind"] == "transformers":
            return TransformersTokenizer.load(str(path.parent), trust_remote_code, manifest["name"])
        ranks = read_ranks(path.with_name(_RANKS))
        return TiktokenTokenizer(manifest["name"], ranks, manifest["pattern"], manifest["special_tokens"])
    except (KeyError, TypeError) as error:
        raise UserError(f"{path}: is damaged ({error!r}). Copy it again, or pass --tokenizer.") from None


def read_ranks(path: Path) -> dict[bytes, int]:
    """A .tiktoken file: on each line, a token's bytes in base64 and its id."""
    ranks = {}
    for line, text in enumerate(read_text(path).split("\n"), start=1):
        if text.strip():
            try:
                token, rank = text.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise UserError(f"{path}:{line}: expected a token in base64 and its id, not {text[:40]!r}.") from None
    if len(set(ranks.values())) < len(ranks) or any(bytes([i]) not in ranks for i in range(256)):
        raise UserError(f"{path}: is no whole vocabulary: it repeats an id or lacks one of the 256 bytes.")
    return ranks


def format_ranks(ranks: dict[bytes, int]) -> str:
    ordered = sorted(ranks.items(), key=lambda entry: entry[1])
    return "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ordered)


def byte_characters() -> list[str]:
    """The character that stands for each byte in a byte-level tokenizer.json: itself, if it can be seen."""
    stand_ins = map(chr, range(256, 512))
    return [char if char.isprintable() and char != " " else next(stand_ins) for char in map(chr, range(256))]


def _as_transformers(ranks: dict[bytes, int], pattern: str | None, special: dict[str, int]) -> Any:
    import tokenizers
    from tokenizers import decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    characters = byte_characters()
    spelt = {token: "".join(characters[byte] for byte in token) for token in ranks}
    vocabulary = {spelt[token]: rank for token, rank in ranks.items()} | special
    gaps = set(range(max(vocabulary.values()))) - set(vocabulary.values())
    vocabulary |= {f"<|unassigned {i}|>": i for i in gaps}  # Without these, later ids would shift down.
    # tiktoken joins any two neighbours that together are a token, so every way to cut a token is a merge.
    merges = [
        (spelt[token[:cut]], spelt[token[cut:]])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pattern is not None))
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    if pattern:
        # To this library's regex engine, {1,3}+ repeats the group, and $ matches at every line's end.
        pattern = pattern.replace("{1,3}+", "{1,3}").replace("$", r"\z")
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=END_OF_TEXT,
        bos_token=END_OF_TEXT,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]

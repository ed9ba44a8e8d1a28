"""A transformers model on disk: its config, its tokenizer, and any slice of any of its tensors.

Nothing here builds a model or reads a whole file, so a rank pays only for the slices that it asks for.
"""

import hashlib
import json
import logging
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from libs.errors import UserError

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_HEAD = "lm_head.weight"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")


class Pretrained:
    """The model that `name` stands for: a folder, or a repository on the Hugging Face Hub.

    With `weights=False` only the config and the tokenizer are fetched.
    """

    def __init__(self, name: str | Path, trust_remote_code: bool = False, weights: bool = True) -> None:
        self.name = str(name)
        self.trust_remote_code = trust_remote_code
        self.folder = _resolve(self.name, weights)
        self.config = _load("AutoConfig", "config.json", self.folder, self.name, trust_remote_code)
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Each tensor's shape, by its name on disk."""
        self._files: dict[str, Path] = {}
        if weights:
            self._index_weights()

    @property
    def dtype(self) -> torch.dtype:
        """The type that the matrices are stored in."""
        for name, shape in self.shapes.items():
            if len(shape) == 2 and (dtype := self.dtype_of(name)).is_floating_point:
                return dtype
        return self.config.dtype or torch.float32

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.folder)

    def fingerprint(self) -> str:
        """Of each matrix's first row. A copy in a wider type, or in other files, has the same."""
        digest = hashlib.sha256()
        for name in sorted(name for name, shape in self.shapes.items() if len(shape) == 2):
            digest.update(self.read(name, (slice(0, 1),)).bfloat16().float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def dtype_of(self, name: str) -> torch.dtype:
        return self.read(name, (slice(0, 1),) if self.shapes[name] else ()).dtype

    def tokenizer(self) -> Any:
        """A new tokenizer, which the caller may change."""
        return load_tokenizer(self.folder, self.name, self.trust_remote_code)

    def read(self, name: str, slices: tuple[slice, ...] = ()) -> Tensor:
        """`slices` of the tensor that is called `name` on disk, in its stored type."""
        # Opened anew each time: the pages of a file that stayed mapped would count as this process's memory.
        with safe_open(self._files[name], "pt") as file:
            return file.get_slice(name)[slices] if slices else file.get_tensor(name)

    def stored_as(self, name: str, tied: bool | None = None) -> list[str]:
        """The names on disk of the parameter `name`: two if a tied weight is stored twice, none if absent."""
        if tied is None:
            tied = bool(getattr(self.config, "tie_word_embeddings", False))
        if tied and name.endswith((_HEAD, *_EMBEDDINGS)):
            return [stored for stored in self.shapes if stored.endswith((_HEAD, *_EMBEDDINGS))]
        # A model that was saved without its head, such as GPT-2, lacks the first part of each name.
        return [stored for stored in (name, name.partition(".")[2]) if stored in self.shapes][:1]

    def _index_weights(self) -> None:
        if getattr(self.config, "quantization_config", None):
            raise UserError(f"{self.name} is quantized, so it cannot be trained. Use its unquantized version.")
        files = _weight_files(self.folder)
        if not files:
            raise UserError(
                f"{self.name} has no {WEIGHTS_FILE}. If its weights are in another format, convert them: "
                "load it with transformers and call save_pretrained()."
            )
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (it is not a dict)
                        self.shapes[name] = tuple(file.get_slice(name).get_shape())
                        self._files[name] = path
            except (OSError, SafetensorError) as error:
                raise UserError(f"{path} is missing or damaged ({error}). Fetch or copy it again.") from None
        copies = [self.read(name, (slice(0, 64),)) for name in self.stored_as(_HEAD)]
        if len(copies) == 2 and not torch.equal(*copies):
            logger.warning("%s: the config ties the head to the embedding, but they differ. Untied.", self.name)
            self.config.tie_word_embeddings = False


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in _TOKENIZER_FILES)


def load_tokenizer(folder: Path, name: str, trust_remote_code: bool) -> Any:
    if not has_tokenizer(folder):
        raise UserError(f"{name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
    return _load("AutoTokenizer", "tokenizer", folder, name, trust_remote_code)


def _load(auto_class: str, what: str, folder: Path, name: str, trust_remote_code: bool) -> Any:
    import transformers

    try:
        return getattr(transformers, auto_class).from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # Its parsers raise many types, and each means that a file is unusable.
        if not trust_remote_code and "trust_remote_code" in str(error):
            raise UserError(
                f"{name} needs its own Python code to load. Read that code, and if you trust it, "
                "pass --trust_remote_code."
            ) from None
        raise UserError(f"{name}: its {what} cannot be loaded: {first_line(error)}") from None


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    if not (folder / INDEX_FILE).exists():
        return []
    try:
        names = json.loads((folder / INDEX_FILE).read_text(encoding="utf-8"))["weight_map"].values()
    except (ValueError, KeyError):
        raise UserError(f"{folder / INDEX_FILE} is damaged. Fetch or copy it again.") from None
    return [folder / name for name in sorted(set(names))]


def _resolve(name: str, weights: bool) -> Path:
    folder = Path(name).expanduser()
    if not folder.exists():
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise UserError(f"The model folder {name} does not exist.")
        folder = _fetch(name, weights)
    if (folder / "config.json").is_file():
        return folder
    if (folder / "adapter_config.json").exists():
        raise UserError(f"{name} is an adapter, not a whole model. Merge it into its base model first.")
    raise UserError(f"{name} is not a transformers model: that is a folder with a config.json.")


def _fetch(name: str, weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download

    # Fetching a model's code runs none of it, and an export must carry it along.
    wanted = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt", "*.py"]
    wanted += ["model*.safetensors"] * weights
    patterns: dict[str, Any] = {
        "allow_patterns": wanted,
        "ignore_patterns": ["*/*.json", "*/*.txt", "*/*.model"],
    }
    # The cache comes first. A run then starts without the network, and resumes on the revision it began with.
    try:
        folder = Path(snapshot_download(name, local_files_only=True, **patterns))
        if _is_complete(folder, weights):
            return folder
    except (OSError, ValueError):
        pass
    try:
        return Path(snapshot_download(name, **patterns))
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{name} is neither a folder nor a model on the Hugging Face Hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from None
    except Exception as error:  # The HTTP library's errors have no base in common with the Hub's.
        raise UserError(
            f"{name} is not a folder, is not in the Hugging Face cache, and could not be downloaded "
            f"({type(error).__name__}). Run `hf download {name}` where there is a network, or give a folder."
        ) from None


def _is_complete(folder: Path, weights: bool) -> bool:
    """Whether an earlier download got everything, or was interrupted, or left out the weights."""
    needed = [
        folder / "config.json",
        *((_weight_files(folder) or [folder / WEIGHTS_FILE]) if weights else []),
    ]
    return all(map(Path.exists, needed)) and has_tokenizer(folder)

"""A transformers model on disk: its config, its tokenizer, and any slice of any of its tensors.

Nothing here builds a model or reads a whole file, so each rank reads only the slices that it asks for.
"""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from libs.data import read_json
from libs.errors import UserError
from libs.models.download import ADAPTER_CONFIG, find_folder, has_tokenizer
from libs.models.weight_files import MODEL_FILES, WeightFiles, model_files

logger = logging.getLogger(__name__)

GENERATION_CONFIG = "generation_config.json"

_HEAD = "lm_head.weight"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight")


class Pretrained:
    """The model in the folder `name`, or in the repository `name` on the Hugging Face Hub.

    With `weights=False` the weights are neither downloaded nor opened. A folder with an adapter_config.json is an
    adapter, and is refused. If that folder also holds a whole model, `ignore_adapter=True` opens the model.
    """

    def __init__(
        self, name: str | Path, trust_remote_code: bool = False, weights: bool = True, *, ignore_adapter: bool = False
    ) -> None:
        self.name = str(name)
        self.trust_remote_code = trust_remote_code
        self.folder = find_folder(self.name, weights)
        if (self.folder / ADAPTER_CONFIG).exists() and not ignore_adapter:
            raise UserError(
                f"{name} is an adapter, not a whole model: it has an {ADAPTER_CONFIG}. Merge it into its base model "
                "first, with `ladle export --merge`."
            )
        if not (self.folder / "config.json").is_file():
            raise UserError(f"{name} is not a transformers model. A model is a folder with a config.json.")
        self.config = _load("AutoConfig", "config.json", self.folder, self.name, trust_remote_code)
        self._weights = self._open_weights() if weights else WeightFiles([])
        self.shapes: dict[str, tuple[int, ...]] = self._weights.shapes
        """Each tensor's shape, by its name on disk."""
        copies = [self.read(stored, (slice(0, 64),)) for stored in self.stored_as(_HEAD)]
        if len(copies) == 2 and not torch.equal(*copies):
            logger.warning("%s: the config ties the head to the embedding, but they differ. They stay untied.", name)
            self.config.tie_word_embeddings = False

    @property
    def dtype(self) -> torch.dtype:
        """The type that the weight matrices are stored in."""
        for name, shape in self.shapes.items():
            if len(shape) == 2 and (dtype := self.dtype_of(name)).is_floating_point:
                return dtype
        return self.config.dtype or torch.float32

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.folder)

    @property
    def stop_token_ids(self) -> list[int]:
        """Every id that ends generation: the `eos_token_id` of generation_config.json, or else of config.json."""
        return stop_token_ids(self.folder) or as_ids(getattr(self.config.get_text_config(), "eos_token_id", None))

    def fingerprint(self) -> str:
        """A hash of each matrix's first row. Converting the model to a wider type, or resharding it, keeps the hash."""
        digest = hashlib.sha256()
        for name in sorted(name for name, shape in self.shapes.items() if len(shape) == 2):
            digest.update(self.read(name, (slice(0, 1),)).bfloat16().float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def dtype_of(self, name: str) -> torch.dtype:
        return self.read(name, (slice(0, 1),) if self.shapes[name] else ()).dtype

    def tokenizer(self) -> Any:
        """A newly loaded tokenizer, which the caller may change."""
        return load_tokenizer(self.folder, self.name, self.trust_remote_code)

    def read(self, name: str, slices: tuple[slice, ...] = ()) -> Tensor:
        """`slices` of the tensor that is called `name` on disk, in its stored type."""
        return self._weights.read(name, slices)

    def stored_as(self, name: str, tied: bool | None = None) -> list[str]:
        """The names on disk of the parameter `name`: two if a tied weight is stored twice, and none if it is absent."""
        if tied is None:
            tied = bool(getattr(self.config, "tie_word_embeddings", False))
        if tied and name.endswith((_HEAD, *_EMBEDDINGS)):
            return [stored for stored in self.shapes if stored.endswith((_HEAD, *_EMBEDDINGS))]
        # A model that was saved without its head, such as GPT-2, lacks the first part of each name.
        return [stored for stored in (name, name.partition(".")[2]) if stored in self.shapes][:1]

    def _open_weights(self) -> WeightFiles:
        if getattr(self.config, "quantization_config", None):
            raise UserError(f"{self.name} is quantized, so it cannot be trained. Use its unquantized version.")
        if not (files := model_files(self.folder)):
            raise UserError(
                f"{self.name} has no {' and no '.join(MODEL_FILES)}. If its weights are in another format, convert "
                "them: load the model with transformers and call save_pretrained()."
            )
        return WeightFiles(files)


def stop_token_ids(folder: Path) -> list[int]:
    """The ids that end generation according to the folder's generation_config.json, if it has one."""
    file = folder / GENERATION_CONFIG
    generation = read_json(file) if file.is_file() else {}
    return as_ids(generation.get("eos_token_id")) if isinstance(generation, dict) else []


def as_ids(value: int | Sequence[int] | None) -> list[int]:
    """An `eos_token_id` as a list. Configs give one id, several, or none."""
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def load_tokenizer(folder: Path, name: str, trust_remote_code: bool) -> Any:
    if not has_tokenizer(folder):
        raise UserError(f"{name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
    return _load("AutoTokenizer", "tokenizer", folder, name, trust_remote_code)


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _load(auto_class: str, what: str, folder: Path, name: str, trust_remote_code: bool) -> Any:
    import transformers

    try:
        return getattr(transformers, auto_class).from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers' parsers raise many types, and each means that a file is unusable.
        if not trust_remote_code and "trust_remote_code" in str(error):
            raise UserError(
                f"{name} needs its own Python code to load. Read that code, and if you trust it, "
                "pass --trust_remote_code."
            ) from None
        raise UserError(f"{name}: its {what} cannot be loaded: {first_line(error)}") from None

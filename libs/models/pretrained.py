"""A transformers model on disk: its config, its tokenizer, and any slice of any of its tensors.

Nothing here allocates a model or reads a whole file, so each rank reads only the slices that it asks for.
"""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from libs.errors import UserError, first_line
from libs.models.download import ADAPTER_CONFIG, find_folder, has_tokenizer, read_model_json
from libs.models.stored.bnb import FourBitFiles
from libs.models.stored.layout import Conversion, Layout
from libs.models.stored.multimodal import TextNames, build_whole, text_config_of
from libs.models.stored.quantized import FORMATS, DequantizedFiles, require_known_format, take_quantization
from libs.models.weight_files import MODEL_FILES, NamedTensors, WeightFiles, model_files

logger = logging.getLogger(__name__)

GENERATION_CONFIG = "generation_config.json"


class Pretrained:
    """The model in the folder `name`, or in the repository `name` on the Hugging Face Hub.

    With `weights=False` the weights are neither downloaded nor opened. A folder with an adapter_config.json is an
    adapter, and is refused. If that folder also holds a whole model, `ignore_adapter=True` opens the model.

    A tensor has a name on disk, which `shapes` and `read` use. `stored_as`, `read_parameter` and `to_stored` take its
    name in the model of `config`. FP8, MXFP4 and 4-bit weights appear dequantized everywhere.
    """

    def __init__(
        self, name: str | Path, trust_remote_code: bool = False, weights: bool = True, *, ignore_adapter: bool = False
    ) -> None:
        self.name = str(name)
        self.trust_remote_code = trust_remote_code
        if weights and not Path(name).expanduser().exists():  # Refuse an unknown format before the long download.
            remote = Pretrained(name, trust_remote_code, weights=False, ignore_adapter=ignore_adapter)
            require_known_format(self.name, remote.quantization)
        self.folder = find_folder(self.name, weights)
        if (self.folder / ADAPTER_CONFIG).exists() and not ignore_adapter:
            raise UserError(
                f"{name} is an adapter, not a whole model: it has an {ADAPTER_CONFIG}. Merge it into its base model "
                "first, with `ladle export --merge`."
            )
        if not (self.folder / "config.json").is_file():
            raise UserError(f"{name} is not a transformers model. A model is a folder with a config.json.")
        self.whole_config = _load("AutoConfig", "config.json", self.folder, self.name, trust_remote_code)
        self.quantization: dict[str, Any] | None = take_quantization(self.whole_config)
        """The `quantization_config` in config.json, or None."""
        self.config = text_config_of(self.whole_config)
        """The config of the language model. For a multimodal checkpoint, this is a part of `whole_config`."""
        self.names = self._find_language_model() if self.is_multimodal else TextNames()
        self._weights = self._open_weights() if weights else WeightFiles([])
        self._four_bit = self._weights.states if isinstance(self._weights, FourBitFiles) else {}
        self.shapes: dict[str, tuple[int, ...]] = self._weights.shapes
        """Each tensor's shape, by its name on disk."""
        if weights and self._is_tied and self._layout.tables:
            copies = [self.read(stored, (slice(0, 64),)) for stored in self.stored_as(self._layout.tables[0])]
            if len(copies) == 2 and not torch.equal(*copies):
                logger.warning(
                    "%s: the config ties the head to the embedding, but they differ. They stay untied.", name
                )
                self.config.tie_word_embeddings = self.whole_config.tie_word_embeddings = False

    @property
    def dtype(self) -> torch.dtype:
        """The type that the weight matrices are stored in."""
        for name, shape in self.shapes.items():
            if len(shape) == 2 and (dtype := self.dtype_of(name)).is_floating_point:
                return dtype
        return self.whole_config.dtype or torch.float32

    @property
    def location(self) -> str:
        """What an adapter records of its base: the absolute path, or the name on the Hub."""
        return str(self.folder.resolve()) if Path(self.name).expanduser().exists() else self.name

    @property
    def is_multimodal(self) -> bool:
        return self.config is not self.whole_config

    @property
    def image_token_id(self) -> int | None:
        """The id that stands for an image's tokens. None if the model has no vision tower."""
        has_tower = self.is_multimodal and getattr(self.whole_config, "vision_config", None)
        return getattr(self.whole_config, "image_token_id", None) if has_tower else None

    @property
    def is_nf4(self) -> bool:
        """Whether the files are in bitsandbytes' NF4 format."""
        return (self.quantization or {}).get("bnb_4bit_quant_type") == "nf4"

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.folder)

    @property
    def stop_token_ids(self) -> list[int]:
        """Every id that ends generation: the `eos_token_id` of generation_config.json, or else of config.json."""
        configs = (self.whole_config, self.config.get_text_config())
        listed = (as_ids(getattr(config, "eos_token_id", None)) for config in configs)
        return stop_token_ids(self.folder) or next(filter(None, listed), [])

    def fingerprint(self) -> str:
        """A hash of each matrix's first row. Converting the model to a wider type, or resharding it, keeps the hash."""
        digest = hashlib.sha256()
        for name in sorted(name for name, shape in self.shapes.items() if len(shape) == 2):
            digest.update(self.read(name, (slice(0, 1),)).bfloat16().float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def dtype_of(self, name: str) -> torch.dtype:
        if name in self._four_bit:  # It is read in fp32, whatever it was quantized from.
            return self._four_bit[name]["dtype"]
        return self.read(name, (slice(0, 1),) if self.shapes[name] else ()).dtype

    def tokenizer(self) -> Any:
        """A newly loaded tokenizer, which the caller may change."""
        return load_tokenizer(self.folder, self.name, self.trust_remote_code)

    def read(self, name: str, slices: tuple[slice, ...] = ()) -> Tensor:
        """`slices` of the tensor that is called `name` on disk, in its stored type."""
        return self._weights.read(name, slices)

    def stored_as(self, name: str, tied: bool | None = None) -> list[str]:
        """The names on disk of the parameter `name`: two if a tied weight is stored twice, and none if it is absent."""
        return self._layout.stored_as(self.names.whole(name), self._is_tied if tied is None else tied)

    def stored_head(self) -> list[str]:
        """The names on disk of the tensors that only the head that predicts tokens uses."""
        head = "".join(self._layout.tables[1:]).removesuffix("weight")
        return [name for name in self.shapes if head and self._layout.renamed(name).startswith(head)]

    def is_four_bit(self, name: str) -> bool:
        """Whether the parameter `name` is stored in bitsandbytes' 4-bit format."""
        conversion = self._conversion_of(name)
        stored = chain(*conversion.sources.values()) if conversion else self.stored_as(name)
        return any(each in self._four_bit for each in stored)

    def parameter_shape(self, name: str) -> tuple[int, ...] | None:
        """The shape that `read_parameter(name)` has, or None if the files do not hold that parameter or buffer."""
        if not (conversion := self._conversion_of(name)):
            return next((self.shapes[stored] for stored in self.stored_as(name)), None)
        try:
            shaped = conversion.read(
                self.names.whole(name), (), lambda key: torch.empty(self.shapes[key], device="meta")
            )
        except (RuntimeError, ValueError, KeyError):  # A part is missing, or the parts do not fit together.
            return None
        return tuple(shaped.shape)

    def require_parameter(self, name: str, shape: Sequence[int] | None) -> None:
        """Raise a `UserError` unless the files hold the parameter `name`, with `shape` if that is given."""
        if (found := self.parameter_shape(name)) is None:
            raise UserError(f"{self.name} has no tensor for {name}, which its config.json calls for.")
        if shape is not None and found != tuple(shape):
            raise UserError(f"{self.name}: {name} has shape {found}, but its config.json calls for {tuple(shape)}.")

    def read_parameter(self, name: str, slices: tuple[slice, ...] = ()) -> Tensor:
        """`slices` of a parameter or buffer as transformers would load it, for example with its experts stacked."""
        if conversion := self._conversion_of(name):
            return conversion.read(self.names.whole(name), slices, self.read)
        return self.read(self.stored_as(name)[0], slices)

    def find_parameter(self, name: str) -> Tensor | None:
        """`read_parameter(name)`, or None if the files do not hold it."""
        return None if self.parameter_shape(name) is None else self.read_parameter(name)

    def to_stored(self, tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        """The reverse of `read_parameter`: splits or joins parameters as the files do. Others pass unchanged."""
        waiting: dict[Conversion, dict[str, Tensor]] = {}
        for name, tensor in tensors:
            if not (conversion := self._conversion_of(name)):
                yield name, tensor
                continue
            waiting.setdefault(conversion, {})[self.names.whole(name)] = tensor.detach()
            if len(waiting[conversion]) == len(conversion.targets):
                yield from conversion.revert(waiting.pop(conversion)).items()
        for conversion, given in waiting.items():  # One tensor on disk holds several parameters, and only some changed.
            like = next(iter(given.values()))
            unchanged = {name: self.read_parameter(name).to(like) for name in conversion.targets if name not in given}
            yield from conversion.revert(given | unchanged).items()

    def text_name(self, name: str) -> str:
        """The name in the model of `config` for a name in the whole model, in the form of any transformers version."""
        return self.names.text(self._layout.renamed(name)) if self.is_multimodal else name

    def describe(self, packed: bool = False) -> list[str]:
        """Lines for the log that say how the loaded model differs from the files. `packed` is for a 4-bit model."""
        lines = []
        if self.is_multimodal:
            lines.append(f"{self.name} is multimodal. Its other towers load only if needed, and an export keeps them.")
        if self.quantization and not (packed and self.is_nf4):
            kind, dtype = FORMATS.get(self.quantization.get("quant_method", "")), self._dequantized_dtype
            lines += [f"{self.name} has {kind} weights, which are dequantized to {dtype} as they load."] * bool(kind)
        return lines

    @property
    def _is_tied(self) -> bool:
        return bool(getattr(self.config, "tie_word_embeddings", False))

    @property
    def _dequantized_dtype(self) -> torch.dtype:
        dtype = self.whole_config.dtype
        return dtype if dtype in (torch.float16, torch.float32) else torch.bfloat16

    @cached_property
    def _layout(self) -> Layout:
        try:
            return Layout(build_whole(self.whole_config, self.trust_remote_code), self.shapes)
        except Exception:  # Not a language model that transformers can build. Whoever tries to run it will say why.
            return Layout(None, self.shapes)

    def _conversion_of(self, name: str) -> Conversion | None:
        return self._layout.conversions.get(self.names.whole(name))

    def _find_language_model(self) -> TextNames:
        try:
            text, whole = (build_whole(config, self.trust_remote_code) for config in (self.config, self.whole_config))
            # The two configs may disagree about tying. What counts is what the whole model does.
            self.config.tie_word_embeddings = (
                whole.get_output_embeddings().weight is whole.get_input_embeddings().weight
            )
            return TextNames(text, whole)
        except Exception as error:  # Each model class has its own ways to fail.
            raise UserError(f"{self.name}: its language model cannot be built: {first_line(error)}") from None

    def _open_weights(self) -> WeightFiles | DequantizedFiles | FourBitFiles:
        require_known_format(self.name, self.quantization)
        if not (paths := model_files(self.folder)):
            raise UserError(
                f"{self.name} has no {' and no '.join(MODEL_FILES)}. If its weights are in another format, convert "
                "them: load the model with transformers and call save_pretrained()."
            )
        files = WeightFiles(paths)
        if not self.quantization:
            return files
        if self.quantization["quant_method"] == "bitsandbytes":
            kinds = {type(module).__name__ for module in build_whole(self.config, self.trust_remote_code).modules()}
            return FourBitFiles(files, self.name, transposed="Conv1D" in kinds)
        return DequantizedFiles(files, self.quantization, self._dequantized_dtype, self.name)


def stop_token_ids(folder: Path) -> list[int]:
    """The ids that end generation according to the folder's generation_config.json, if it has one."""
    return as_ids(read_model_json(folder / GENERATION_CONFIG).get("eos_token_id"))


def as_ids(value: int | Sequence[int] | None) -> list[int]:
    """An `eos_token_id` as a list. Configs give one id, several, or none."""
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def load_tokenizer(folder: Path, name: str, trust_remote_code: bool, config: Any = None) -> Any:
    """transformers chooses some tokenizers' classes by the model's config. Give `config` if `folder` has none."""
    if not has_tokenizer(folder):
        raise UserError(f"{name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
    return _load("AutoTokenizer", "tokenizer", folder, name, trust_remote_code, config=config)


def _load(auto_class: str, what: str, folder: Path, name: str, trust_remote_code: bool, **options: Any) -> Any:
    import transformers

    try:
        return getattr(transformers, auto_class).from_pretrained(folder, trust_remote_code=trust_remote_code, **options)
    except Exception as error:  # transformers' parsers raise many types, and each means that a file is unusable.
        if not trust_remote_code and "trust_remote_code" in str(error):
            raise UserError(
                f"{name} needs its own Python code to load. Read that code, and if you trust it, "
                "pass --trust_remote_code."
            ) from None
        raise UserError(f"{name}: its {what} cannot be loaded: {first_line(error)}") from None

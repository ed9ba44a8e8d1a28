"""Finding the folder of a model or an adapter, and downloading it from the Hugging Face Hub if necessary."""

import glob
import json
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from libs.data.files.text_files import describe_json_error, read_text
from libs.errors import UserError
from libs.models.weight_files import model_files

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
TEMPLATES_FOLDER = "additional_chat_templates"

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")
# Only the first of these formats that a repository has is downloaded.
_MODEL_FORMATS = ("model*.safetensors*", "pytorch_model*.bin*")
# Weights in any framework's format, and the indexes of such files.
_WEIGHT_ENDINGS = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".h5", ".msgpack", ".npz", ".ot", ".pb"),
    *(".onnx", ".onnx_data", ".gguf", ".ggml", ".llamafile", ".tflite", ".mlmodel", ".nemo", ".index.json"),
)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in _TOKENIZER_FILES)


def read_model_json(file: Path) -> dict[str, Any]:
    """One of a model's JSON files as transformers reads it, or {} if the model lacks that file.

    `read_json` would not do: it strips the keys, and in a vocabulary ";" and ";\\r" are two tokens.
    """
    try:
        content = json.loads(read_text(file)) if file.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file}: {describe_json_error(error)}. Download or copy it again.") from None
    return content if isinstance(content, dict) else {}


def find_folder(name: str, weights: bool) -> Path:
    """The local folder `name`, or the downloaded copy of the repository `name`, with its weights if asked for."""
    folder = Path(name).expanduser()
    if folder.exists():
        return folder
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"The model folder {name} does not exist.")
    # The cache comes first, so that a run starts without the network and resumes on the revision it began with.
    return _cached(name, weights) or _download(name, weights)


def _cached(name: str, weights: bool) -> Path | None:
    """The cached copy, unless its download was interrupted or left out files that are needed now."""
    from huggingface_hub import snapshot_download

    wanted = ["config.json", "tokenizer*", "*.jinja", "*.py", "generation_config.json"]
    try:
        folder = Path(snapshot_download(name, local_files_only=True, allow_patterns=wanted, ignore_patterns="*/*"))
    except (OSError, ValueError):
        return None
    if (folder / ADAPTER_CONFIG).exists():
        return folder if any((folder / file).exists() for file in ADAPTER_FILES) else None
    files = model_files(folder)
    has_weights = bool(files) and all(map(Path.exists, files))
    is_complete = (folder / "config.json").exists() and has_tokenizer(folder) and (has_weights or not weights)
    return folder if is_complete else None


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import errors, list_repo_files, snapshot_download

    try:
        wanted = _wanted(list_repo_files(name), weights)
        return Path(snapshot_download(name, allow_patterns=[glob.escape(file) for file in wanted]))
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{name} is neither a folder nor a model on the Hugging Face Hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from None
    except Exception as error:  # The HTTP library's errors share no base class with the Hub's.
        raise UserError(
            f"{name} is not a folder, is not in the Hugging Face cache, and could not be downloaded "
            f"({type(error).__name__}). Run `hf download {name}` where there is a network, or give a folder."
        ) from None


def _wanted(files: list[str], weights: bool) -> list[str]:
    """The weights in one format, and the other top-level files (licence, code), which an export must carry along.

    Downloading a model's code does not run it. Subfolders hold logs, images and the weights in other formats.
    """
    files = [file for file in files if "/" not in file.removeprefix(f"{TEMPLATES_FOLDER}/")]
    formats = ([file for file in files if fnmatch(file, pattern)] for pattern in _MODEL_FORMATS)
    model = next(filter(None, formats), []) if weights else []
    adapter = [file for file in ADAPTER_FILES if file in files][:1]
    return [*(file for file in files if not file.lower().endswith(_WEIGHT_ENDINGS)), *model, *adapter]

"""The allow lists of files: which of a base's files an export takes, and which of an export's leave the machine.

A model's folder may hold anything: an earlier run's prompts and answers, the user's notes, a key. So a file is chosen
only if its name is known to belong to a model, or if the model's own configs and code name it.
"""

import json
import logging
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from libs.models.download import ADAPTER_CONFIG, ADAPTER_FILES, TEMPLATES_FOLDER, read_model_json

logger = logging.getLogger(__name__)

CARD_FILE, MODELFILE, HEADS_FILE = "README.md", "Modelfile", "heads.safetensors"
TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("vocab.txt", "merges.txt", "tokenizer.model", "tokenizer.model.v[0-9]*", "spiece.model", "tekken.json"),
    *("sentencepiece.bpe.model", "*.tiktoken", "chat_template.json", "chat_template.jinja"),
    f"{TEMPLATES_FOLDER}/*.jinja",
)
WEIGHT_FILES = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", *ADAPTER_FILES),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *("adapter.safetensors", "adapter-*-of-*.safetensors", "model.pt", HEADS_FILE),
)
_CONFIGS = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
# These describe one training's weights, so they are uploaded with those weights but never inherited from a base.
_OWN_CONFIGS = (
    ADAPTER_CONFIG,
    "adapter_origin.json",
    "expert_cfg.json",
    "relations.json",
    "gpt.json",
    "model_config.json",
)
_LICENCE = re.compile(
    r"(?i)(model_)?(licen[cs]e|copying|notice|use_policy)([-_](model|code|weights))?(\.(txt|md|pdf))?"
)
_CLASS_IN_CONFIG = re.compile(r'"([\w.]+)\.\w+"')  # "modeling_x.XForCausalLM", in a config's auto_map.
_IMPORT = re.compile(r"^\s*from\s+\.([\w.]+)\s+import", re.MULTILINE)
_VOCABULARY = re.compile(r"""["'](?:vocab|merges)_file["']:\s*["']([\w.-]+)["']""")  # transformers' VOCAB_FILES_NAMES.

_BASE_KEYS = ("base_model_name_or_path", "base_model")
_LOCATION_KEY = re.compile(r".*_(path|file|dir)")
_TEXT_KEY = re.compile(r"content|.*(tokens?|template)")  # A token may look like a path: /no_think.
_PATH = re.compile(r"(~|\.\.?)?/\S|[A-Za-z]:\\")


def definition_files(folder: Path) -> set[Path]:
    """What defines the model in `folder`, beside its weights: configs, tokenizer, processor, code and licence."""
    files = _matching(folder, [*_CONFIGS, *TOKENIZER_FILES])
    files |= {file for file in _matching(folder, ["*"]) if _LICENCE.fullmatch(file.name)}
    auto_maps = json.dumps([read_model_json(file).get("auto_map") for file in _matching(folder, _CONFIGS)])
    modules = [(folder, name) for name in _CLASS_IN_CONFIG.findall(auto_maps)]
    while modules:
        package, name = modules.pop()
        file = package.joinpath(*name.split(".")).with_suffix(".py")
        if file.is_file() and file not in files:
            code = file.read_text(encoding="utf-8", errors="replace")
            files |= {file, *_matching(folder, _VOCABULARY.findall(code))}
            modules += [(file.parent, imported) for imported in _IMPORT.findall(code)]
    return files


@contextmanager
def ready_to_send(folder: Path, among: Collection[Path] | None = None) -> Iterator[Path]:
    """Gives a temporary folder with the model in `folder` and nothing else, and with no local path in its configs.

    `among` narrows the choice to those files. `folder` is not changed, so a local adapter still finds its local base.
    """
    allowed = definition_files(folder) | _matching(folder, [*WEIGHT_FILES, *_OWN_CONFIGS, CARD_FILE])
    # A Modelfile that the user wrote may name a local path.
    allowed |= {file for file in _matching(folder, [MODELFILE]) if file.read_bytes().startswith(b"FROM .\n")}
    chosen = allowed if among is None else allowed & set(among)
    log_left_out(f"Not uploaded from {folder}", folder.iterdir() if among is None else among, chosen)
    with tempfile.TemporaryDirectory() as scratch:
        for file in chosen:
            target = Path(scratch, file.relative_to(folder))
            target.parent.mkdir(parents=True, exist_ok=True)
            config = read_model_json(file) if file.name in (*_CONFIGS, *_OWN_CONFIGS) else {}
            if (public := _without_paths(config)) == config:
                target.symlink_to(file.resolve())
                continue
            target.write_text(json.dumps(public, indent=2) + "\n", encoding="utf-8")
            if any(public.get(key) != config.get(key) for key in _BASE_KEYS):
                logger.warning(
                    "The adapter's base model is a local folder, so the upload does not name it. Whoever loads the "
                    "adapter must give the base. To upload a model that loads by itself, export with --merge."
                )
        yield Path(scratch)


def log_left_out(heading: str, paths: Iterable[Path], taken: Collection[Path]) -> None:
    folders = {folder for file in taken for folder in file.parents}
    if names := [ascii(path.name + "/" * path.is_dir()) for path in sorted(paths) if path not in {*taken, *folders}]:
        logger.info("%s, since they are no part of the model: %s.", heading, ", ".join(names))


def is_public_name(name: object) -> bool:
    """Whether `name` is a plain word or a repository on the Hub, and not a file or a folder of this machine."""
    return (
        isinstance(name, str)
        and bool(re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", name))
        and not Path(name).exists()
    )


def _matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}


def _without_paths(value: Any, key: str = "") -> Any:
    """A config with None in place of each local path. A key such as "_name_or_path" is left out with its path."""
    if isinstance(value, dict):
        kept = {name: item for name, item in value.items() if name in _BASE_KEYS or not _is_location(name, item)}
        return {name: _without_paths(item, name) for name, item in kept.items()}
    if isinstance(value, list):
        return [_without_paths(item, key) for item in value]
    if key in _BASE_KEYS:
        return value if is_public_name(value) else None
    return None if isinstance(value, str) and _PATH.match(value) and not _TEXT_KEY.fullmatch(key) else value


def _is_location(key: str, value: Any) -> bool:
    """A relative path looks like a name on the Hub, so the key decides. Loaders work these values out again."""
    return isinstance(value, str) and bool(_LOCATION_KEY.fullmatch(key)) and ("/" in value or "name_or_path" in key)

"""The tokenizer files of an export.

`save_pretrained` writes files that older programs cannot read: transformers 4 fails on them, and Ollama finds no
chat template. So the export keeps the base's files, and makes each change in the file where the base has that setting.
"""

import logging
import shutil
from pathlib import Path
from typing import Any

from libs.errors import UserError
from libs.models.download import TEMPLATES_FOLDER
from libs.models.export.allowed import TOKENIZER_FILES
from libs.models.export.base_files import editing_json
from libs.models.pretrained import Pretrained, load_tokenizer

logger = logging.getLogger(__name__)

_CONFIG, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_SAMPLE = (
    "The 12345 quick foxes weren't there.\n\n    def été(x):  return x ** 2  # 你好, мир, नमस्ते 🙂\n<a>\n\n</a>\n\n"
)


def write_tokenizer(base: Pretrained, tokenizer: Any, folder: Path) -> None:
    """Make `folder`, which has copies of the base's files, load as `tokenizer`. Load it once to check that it does."""

    def difference() -> str | None:
        return _difference(load_tokenizer(folder, "The export", base.trust_remote_code), tokenizer)

    if base.has_tokenizer:
        original = base.tokenizer()
        if original.get_vocab().items() <= tokenizer.get_vocab().items():
            _edit_added_tokens(original, tokenizer, folder)
            _edit_special_tokens(original, tokenizer, folder)
            if tokenizer.chat_template != original.chat_template:
                _edit_template(tokenizer.chat_template, folder)
            if not difference():
                return
        logger.info(
            "The tokenizer files of %s do not give the tokenizer that training used, so new ones are written.",
            base.name,
        )
    _save_anew(tokenizer, folder)
    if found := difference():
        raise UserError(f"transformers loads its tokenizer with {found} than training used.")


def _edit_added_tokens(original: Any, tokenizer: Any, folder: Path) -> None:
    if tokenizer.added_tokens_decoder.keys() <= original.added_tokens_decoder.keys():
        return
    added = {
        token_id: {field: getattr(token, field) for field in _TOKEN_FIELDS}
        for token_id, token in tokenizer.added_tokens_decoder.items()
    }
    with editing_json(folder / "tokenizer.json") as definition:
        if definition:
            listed = {token["id"]: token for token in definition.get("added_tokens", [])}
            tokens = {token_id: {"id": token_id} | token for token_id, token in added.items()} | listed
            definition["added_tokens"] = [tokens[token_id] for token_id in sorted(tokens)]
    with editing_json(folder / _CONFIG) as config:
        if "added_tokens_decoder" in config or not definition:
            entries = {str(token_id): token for token_id, token in added.items()}
            config["added_tokens_decoder"] = entries | config.get("added_tokens_decoder", {})
    if (folder / "added_tokens.json").exists():
        with editing_json(folder / "added_tokens.json") as ids:
            ids |= {token["content"]: token_id for token_id, token in added.items() if token_id >= len(original)}


def _edit_special_tokens(original: Any, tokenizer: Any, folder: Path) -> None:
    before = original.special_tokens_map
    changed = {role: token for role, token in tokenizer.special_tokens_map.items() if token != before.get(role)}
    if "pad_token" not in before and tokenizer.pad_token == tokenizer.eos_token:
        changed.pop("pad_token", None)  # Scripts set this so that they can pad. Training did not teach it.
    with editing_json(folder / _CONFIG) as config:
        config |= changed
    if (folder / "special_tokens_map.json").exists():
        with editing_json(folder / "special_tokens_map.json") as roles:
            roles |= changed


def _edit_template(template: str | dict[str, str] | None, folder: Path) -> None:
    """Write the template wherever the base has one. If the base has none, tokenizer_config.json is read by all."""
    named = template if isinstance(template, dict) else {"default": template} if template else {}
    in_own_file = (folder / _TEMPLATE).exists() or (folder / TEMPLATES_FOLDER).exists()
    _remove_templates(folder)
    for name, text in named.items() if in_own_file else ():
        file = folder / (_TEMPLATE if name == "default" else f"{TEMPLATES_FOLDER}/{name}.jinja")
        file.parent.mkdir(exist_ok=True)
        file.write_text(text, encoding="utf-8")
    listed = [{"name": name, "template": text} for name, text in named.items()]
    for name in (_CONFIG, "chat_template.json"):
        with editing_json(folder / name) as config:
            if "chat_template" in config or (name == _CONFIG and not in_own_file):
                config["chat_template"] = listed if isinstance(template, dict) else template


def _save_anew(tokenizer: Any, folder: Path) -> None:
    """`save_pretrained`, followed by the changes that let transformers 4 and Ollama read the result."""
    for file in [file for pattern in TOKENIZER_FILES for file in folder.glob(pattern)]:
        file.unlink()
    _remove_templates(folder)
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    with editing_json(folder / _CONFIG) as config:
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 expects a dictionary there.
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        for key in ("backend", "is_local", "local_files_only"):
            config.pop(key, None)


def _remove_templates(folder: Path) -> None:
    (folder / _TEMPLATE).unlink(missing_ok=True)
    shutil.rmtree(folder / TEMPLATES_FOLDER, ignore_errors=True)


def _difference(loaded: Any, tokenizer: Any) -> str | None:
    text = _SAMPLE + " a ".join(map(str, tokenizer.added_tokens_decoder.values()))
    properties = {
        "another vocabulary": lambda one: one.get_vocab(),
        "another chat template": lambda one: one.chat_template or None,
        "another end-of-text token": lambda one: one.eos_token_id if tokenizer.eos_token else None,
        "other ids for the same text": lambda one: one.encode(text, verbose=False),
    }
    return next((name for name, value_of in properties.items() if value_of(loaded) != value_of(tokenizer)), None)

"""Copying the base model's files into an export, and editing a copied JSON file without reformatting it."""

import json
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from libs.data import read_text
from libs.data.images.processor import PROCESSOR_FILES, Images, own_settings
from libs.errors import UserError
from libs.models.download import read_model_json
from libs.models.export.allowed import CARD_FILE, definition_files, log_left_out
from libs.models.pretrained import Pretrained
from libs.models.weight_files import model_files


def copy_base_files(base: Pretrained, folder: Path, skip: Collection[str] = ()) -> None:
    """Copy the files that define the base into `folder`, except its weights and `skip`. The log names the others."""
    replaced = {
        *model_files(base.folder),
        *(base.folder / name for name in ("model.safetensors.index.json", CARD_FILE, *skip)),
    }
    files = definition_files(base.folder) - replaced
    for file in files:
        target = folder / file.relative_to(base.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)  # The Hugging Face cache has links, maybe read-only. Only the content is copied.
    others = [path for path in base.folder.iterdir() if not folder.resolve().is_relative_to(path.resolve())]
    log_left_out(f"Not copied from {base.name}", others, files | replaced)


@contextmanager
def editing_json(path: Path) -> Iterator[dict[str, Any]]:
    """Gives the file's content to change, or {} if there is no file. The file is rewritten only if it changed."""
    before, content = read_model_json(path), read_model_json(path)
    yield content
    if content != before:
        text = read_text(path) if path.exists() else "{\n  }\n"
        indent = re.match(r"\s*\{\r?\n([ \t]*)", text)
        changed = json.dumps(content, indent=indent[1] if indent else None, ensure_ascii=text.isascii())
        path.write_text(changed + "\n" * text.endswith("\n"), encoding="utf-8")


def write_processor(images: Images, folder: Path) -> None:
    """Copy the processor's files, and write each of --processor_kwargs where transformers will read it."""
    for file in images.folder.glob(PROCESSOR_FILES):
        shutil.copyfile(file, folder / file.name)
    if not images.kwargs:
        return
    trained = images.processor
    own = {key: value for key, value in images.kwargs.items() if key in own_settings(trained)}
    of_images = {
        key: value for key, value in images.kwargs.items() if key not in own or key in vars(trained.image_processor)
    }
    with editing_json(folder / "processor_config.json") as config:
        config |= own
        config.get("image_processor", {}).update(of_images)
    with editing_json(folder / "preprocessor_config.json") as config:
        config |= of_images if config else {}
    if images.load_processor(folder, {}).image_processor.to_dict() != trained.image_processor.to_dict():
        raise UserError("The export's processor would not prepare images as --processor_kwargs did in training.")

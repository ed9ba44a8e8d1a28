"""The processor files of an export, which prepare an image as training did."""

import shutil
from pathlib import Path

from libs.data.images.processor import PROCESSOR_FILES, Images, own_settings
from libs.errors import UserError
from libs.models.export.base_files import editing_json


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

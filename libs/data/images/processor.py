"""A model's image processor, and the images that have been shown to it.

An image is known by its *key*, a negative number made from its file's content. In a message's text it is a *mark*.
In a token sequence, each of its placeholder tokens has the key as its id:

    "What is <mark>?"  ->  [1780, 314, 49189, key, key, key, key, 49189, 47]

So whatever compares ids (the forest, the generator's cache, DPO's stored references) shares the tokens of equal
images and never those of different ones, without knowing about images.
"""

import inspect
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from libs.data.chat.conversation import RecordError
from libs.data.files.text_files import read_json
from libs.data.files.workers import usable_cores
from libs.data.images import files
from libs.errors import UserError, first_line

PROCESSOR_FILES = "*processor_config.json"

_AHEAD = 16
"""The most images that wait in memory, decoded, for the tower."""
_MOST_HELD_BYTES = 2**30
"""Of the images that have no file, such as a server's."""


class Known(NamedTuple):
    source: Path | bytes
    tokens: int
    """How many tokens have its key."""


class Images:
    """For the model in `folder`, whose placeholder is `token_id`. The processor loads when the first image comes.

    `kwargs` go to `AutoProcessor`. `fetch` allows downloading an image that a record names by its URL.
    """

    def __init__(
        self, folder: Path, token_id: int, kwargs: Mapping[str, Any], trust_remote_code: bool, fetch: bool
    ) -> None:
        self.folder, self.token_id, self.kwargs, self.fetch = folder, token_id, dict(kwargs), fetch
        self._trust_remote_code = trust_remote_code
        self.known: dict[int, Known] = {}
        self.is_encoded: Callable[[int], bool] = lambda key: False
        """Set by a model that keeps its tower's outputs. Such an image is not read ahead."""
        self._sizes: dict[int, tuple[int, int]] = {}
        self._expansion = cache(self._expand)
        self._held: OrderedDict[int, int] = OrderedDict()
        self._waiting: dict[int, None] = {}
        self._ahead: dict[int, Future[dict[str, Any]]] = {}
        self._workers = ThreadPoolExecutor(min(usable_cores(), 8), "images")  # No thread starts until it has work.
        self._lock = threading.Lock()
        self._download = lru_cache(4)(files.download)  # An image's questions usually follow one another.

    def __deepcopy__(self, memo: Any) -> "Images":
        return self  # A copy of the tokenizer sees the same images.

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.folder, self.token_id, self.kwargs, self._trust_remote_code, self.fetch
        return Images, arguments, {"known": self.known}  # So that the tokenizer can still be pickled.

    @cached_property
    def processor(self) -> Any:
        return self.load_processor(self.folder, self.kwargs)

    @cached_property
    def settings(self) -> list[Any]:
        """What decides the processor's output, without loading it."""
        return [self.token_id, self.kwargs, *map(read_json, sorted(self.folder.glob(PROCESSOR_FILES)))]

    def load_processor(self, folder: Path, kwargs: Mapping[str, Any]) -> Any:
        from unittest.mock import patch

        from transformers import AutoProcessor, ProcessorMixin

        try:  # A processor insists on a part for video, which is refused here anyway, and which needs torchvision.
            with patch.object(ProcessorMixin, "check_argument_for_proper_class"):
                options = {"trust_remote_code": self._trust_remote_code, "video_processor": False}
                processor = AutoProcessor.from_pretrained(folder, **options, **kwargs)
            settings = {*processor.image_processor.valid_kwargs.__annotations__, *own_settings(processor)}
        except Exception as error:  # transformers' parsers raise many types.
            raise UserError(f"{folder}: its image processor cannot be loaded: {first_line(error)}") from None
        if unknown := kwargs.keys() - settings:
            raise UserError(f'--processor_kwargs: "{min(unknown)}" is not one of {", ".join(sorted(settings))}.')
        return processor

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return str(self.processor.image_token)

    def add(self, value: Any, folder: Path | None = None, stamps: files.Stamps | None = None) -> int:
        """Check the image that a record gives as `value`, and return its key. `folder` is that of the record's file.

        With `stamps`, the image is for a cache entry: it is given a file if it has none, which is noted there.
        """
        source = files.locate(value, folder, self._download if self.fetch else None)
        name = files.name_of(source)
        if stamps is not None:
            source = files.keep(files.read(source)) if isinstance(source, bytes) else source
            stamps[str(source)] = files.stamp(source)
        key = files.key_of(data := files.read(source))
        if key not in self._sizes:
            self._sizes[key] = files.decode(data, name).size
        self.known[key] = Known(source, self._expansion(self._sizes[key])[1])
        self._held.pop(key, None)
        if isinstance(source, bytes):
            self._held[key] = len(source)
            while sum(self._held.values()) > _MOST_HELD_BYTES:
                self.known.pop(oldest := self._held.popitem(last=False)[0], None)
                del self._sizes[oldest]
        return key

    def text(self, key: int) -> str:
        """What the processor puts in place of this image's placeholder."""
        if key not in self.known:
            raise RecordError("it has the mark of an image, but not the image")
        if key not in self._sizes:
            self._sizes[key] = self._picture(key).size
        return self._expansion(self._sizes[key])[0]

    def keyed(self, ids: Sequence[int] | np.ndarray, keys: Sequence[int]) -> np.ndarray:
        """`ids` with `keys` in place of the placeholders. The ids may end before some of the images."""
        ids = np.array(ids, np.int64)
        places = np.flatnonzero(ids == self.token_id)
        counts = [self.known[key].tokens for key in keys]
        if len(places) not in (0, *np.cumsum(counts)):
            raise RecordError("its text spells the model's image token, so the images' tokens cannot be told from it")
        ids[places] = np.repeat(keys, counts)[: len(places)]
        return ids

    def spans(self, ids: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Each image in a sequence or a packed row: its key, and where its tokens are."""
        places, spans = np.flatnonzero(ids < 0), []
        while len(places):
            if (key := int(ids[places[0]])) not in self.known:
                raise UserError(f"The token id {key} is neither a token nor an image that this model has been given.")
            own, places = np.split(places, [self.known[key].tokens])
            if len(own) < self.known[key].tokens or (ids[own] != key).any():
                raise UserError("A sequence has only a part of an image's tokens. Cut it before or after the image.")
            spans.append((key, own))
        return spans

    def inputs(self, keys: Sequence[int], text: str | None = None) -> dict[str, Any]:
        """The processor's tensors for one text with these images. The default text has a word around each."""
        text = text or self.placeholder.join(["a"] * (len(keys) + 1))
        return self._process(list(map(self._picture, keys)), text, return_tensors="pt")

    def read_ahead(self, keys: Iterable[int]) -> None:
        """Start on `inputs([key])` for each of `keys`, in threads, a few at a time. `take` must follow for each."""
        keys = [key for key in keys if not self.is_encoded(key)]
        with self._lock:
            self._waiting.update(dict.fromkeys(keys))
            while self._waiting and len(self._ahead) < _AHEAD:
                del self._waiting[key := next(iter(self._waiting))]
                self._ahead[key] = self._ahead.get(key) or self._workers.submit(self.inputs, [key])

    def take(self, key: int) -> Callable[[], dict[str, Any]]:
        """A function that gives `inputs([key])`, from the workers if they have it."""
        with self._lock:
            self._waiting.pop(key, None)
            future = self._ahead.pop(key, None)
        self.read_ahead(())
        return future.result if future else lambda: self.inputs([key])

    def _picture(self, key: int) -> Any:
        source = self.known[key].source
        try:
            if files.key_of(data := files.read(source)) != key:
                raise RecordError(f"{files.name_of(source)} has changed")
            return files.decode(data, files.name_of(source))
        except RecordError as error:
            raise UserError(f"Since the data was read, {error}.") from None

    def _expand(self, size: tuple[int, int]) -> tuple[str, int]:
        """An image's text and its number of placeholders. Its size decides them, so a blank image is enough."""
        from PIL import Image

        made = self._process([Image.new("RGB", size)], self.placeholder, return_text_replacement_offsets=True)
        text, ids = made["text_replacement_offsets"][0][0]["replacement"], list(made["input_ids"][0])
        if self.processor.tokenizer.encode(text, add_special_tokens=False) != ids or self.token_id not in ids:
            raise UserError(f"{self.folder}: its processor does more than to expand an image's placeholder.")
        return sys.intern(text), ids.count(self.token_id)

    def _process(self, pictures: list[Any], text: str, **options: Any) -> dict[str, Any]:
        processor = self.processor
        options |= {"add_special_tokens": False, "input_data_format": "channels_last"}  # An image may be 3 pixels high.
        try:
            return dict(processor(images=[pictures], text=[text], **options))
        except Exception as error:  # Qwen's refuses very thin images, for example.
            sizes = ", ".join("×".join(map(str, picture.size)) for picture in pictures)
            raise RecordError(f"the processor fails on an image of {sizes} pixels: {first_line(error)}") from None


def own_settings(processor: Any) -> set[str]:
    """The settings of the processor itself, and not of one of its parts."""
    not_settings = {*processor.get_attributes(), "kwargs", "chat_template"}
    return inspect.signature(type(processor)).parameters.keys() - not_settings


def images_of(tokenizer: Any) -> Images | None:
    """A model that sees images leaves them on its tokenizer, which goes wherever records and chats are read."""
    return vars(tokenizer).get("images")


def text_ids(ids: Iterable[int]) -> list[int]:
    """Without the tokens of images, which a tokenizer cannot decode."""
    return [int(each) for each in ids if each >= 0]

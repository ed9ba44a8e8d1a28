"""How a language model sees: from the keys of images in its ids to what transformers would have given it.

A frozen tower is no part of the model. It is not sharded, checkpointed or exported, a rank with no image never waits
for it, and it is not even loaded while every image is in its cache. A tower that trains is the model's `tower`.
"""

import json
import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from libs.data.forest import Forest
from libs.data.images.processor import Images
from libs.errors import UserError
from libs.kernels.attention.visibility import Visibility
from libs.kernels.matmul import fastest_matmuls, uses_onednn
from libs.models.images.cache import TowerCache
from libs.models.images.placing import Placed, TwoWay
from libs.models.images.tower import Encoded, build_tower, encode
from libs.models.pretrained import Pretrained
from libs.parallel import allocate

logger = logging.getLogger(__name__)


class Verdict(NamedTuple):
    """What the probe found out about images."""

    two_way: TwoWay = "never"
    obstacle: str | None = None
    """Why they need the stock path. None if they do not."""


class _WideAttention(TorchFunctionMode):
    """Where oneDNN multiplies fp32 matrices, a CPU's attention is twice as fast in fp32 as in 16 bits."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention or not uses_onednn(args[0]):
            return func(*args, **kwargs or {})
        wide, options = tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, (args, kwargs))
        return func(*wide, **options or {}).to(args[0].dtype)


class Sight:
    """What a packed row needs beside the tower's outputs."""

    def __init__(self, images: Images) -> None:
        self.images = images
        self.shifted: dict[int, int] = {}
        """With multi-axis RoPE: what each image that has been encoded adds to the positions after it."""

    def shifts(self, ids: np.ndarray, subtree_end: np.ndarray | None = None) -> np.ndarray:
        """[tokens] What the images before each token add to its position, in a sequence or else in a forest."""
        changes = np.zeros(len(ids) + 1, np.int64)
        for key, own in self.images.spans(ids) if self.shifted else ():
            changes[own[-1] + 1] += self.shifted[key]
            changes[len(ids) if subtree_end is None else subtree_end[own[-1]]] -= self.shifted[key]
        return changes[:-1].cumsum()

    def in_forest(self, forest: Forest, encoded: dict[int, Encoded], two_way: TwoWay) -> Placed:
        ids = np.asarray(forest.ids_with_images)
        positions, ends, _ = Visibility.of(forest.segments)
        positions, spans = positions + self.shifts(ids, ends), self.images.spans(ids)
        return Placed(ids, positions, spans, encoded, two_way, lambda at: np.flatnonzero(ends[: at + 1] > at))

    def note(self, key: int, encoded: Encoded) -> Encoded:
        if "shift" in encoded and key not in self.shifted:
            self.shifted[key] = int(encoded["shift"][-1])
        return encoded


class Vision(Sight):
    """`probe` is not called until there is an image."""

    def __init__(
        self,
        base: Pretrained,
        images: Images,
        probe: Callable[[], Verdict],
        device: torch.device,
        dtype: torch.dtype,
        cache_bytes: float,
    ) -> None:
        super().__init__(images)
        self._base, self.probe, self._device, self._dtype, self._cache_bytes = base, probe, device, dtype, cache_bytes

    def require_packed(self) -> TwoWay:
        if obstacle := self.probe().obstacle:
            raise UserError(
                f"{self._base.name} sees images only on the stock path, because {obstacle}. Training, `ladle generate` "
                "and `ladle chat` take that path, but a model that was loaded before its first image cannot."
            )
        return self.probe().two_way

    def encode(self, ids: np.ndarray, tower: Any = None) -> dict[int, Encoded]:
        """Each different image in `ids`, once, from the model's own `tower` or else from the frozen one."""
        found = {}
        for key in dict.fromkeys(key for key, _ in self.images.spans(ids)):
            run = partial(self._run, tower, key, self.images.take(key))
            keeps = tower is None and self._cache_bytes and isinstance(self.images.known[key].source, Path)
            encoded = self.note(key, self._cache.get(key, run) if keeps else run())
            if self._device.type == "cuda" and encoded["ids"].is_cpu:  # So that the copy does not wait for the GPU.
                encoded = {name: x.pin_memory() for name, x in encoded.items()}
            found[key] = {name: x.to(self._device, non_blocking=True) for name, x in encoded.items()}
        return found

    def place(
        self, ids: np.ndarray, positions: np.ndarray, encoded: dict[int, Encoded], keys_of: Callable[[int], np.ndarray]
    ) -> Placed:
        """For tokens that are not a `Forest`."""
        return Placed(ids, positions, self.images.spans(ids), encoded, self.require_packed(), keys_of)

    def _run(self, tower: Any, key: int, inputs: Callable[[], dict[str, Tensor]]) -> Encoded:
        run = partial(encode, inputs=inputs(), token_id=self.images.token_id, device=self._device, dtype=self._dtype)
        if tower is not None:
            encoded = run(tower)
        else:  # Its weights have the compute type, and what is cached must not depend on the caller's modes.
            plain, fast = torch.autocast(self._device.type, enabled=False), fastest_matmuls(self._device, self.frozen)
            wide = _WideAttention() if self._device.type == "cpu" else nullcontext()
            with torch.inference_mode(False), torch.no_grad(), plain, fast, wide:
                encoded = run(self.frozen)
        if len(encoded["ids"]) != self.images.known[key].tokens:
            raise UserError(f"The processor of {self._base.name} gives images of one size different numbers of tokens.")
        return encoded

    @cached_property
    def skeleton(self) -> Any:
        """The frozen tower, on the meta device until an image needs it."""
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):  # A generator may be the first to ask.
            return build_tower(self._base.whole_config, self._base.trust_remote_code).requires_grad_(False).eval()

    @cached_property
    def frozen(self) -> Any:
        with torch.inference_mode(False):
            for parameter in self.skeleton.parameters():
                parameter.data = parameter.data.to(self._dtype)
            allocate(self.skeleton, self._device)
            for name, tensor in self.skeleton.state_dict().items():
                self._base.require_parameter(name, tensor.shape)
                tensor.copy_(self._base.read_parameter(name))
        return self.skeleton

    @cached_property
    def _cache(self) -> TowerCache:
        config = {key: value for key, value in self._base.whole_config.to_dict().items() if key != "text_config"}
        processor = self.images.processor  # Its settings are the same from a flag as from an export's files.
        facts = [config | {"_name_or_path": ""}, processor.to_dict(), type(processor.image_processor)]
        facts += [self._dtype, self._device.type, version("transformers"), version("pillow")]
        digest = xxhash.xxh3_128(json.dumps(facts, default=str, sort_keys=True).encode())
        for name in self.skeleton.state_dict():
            self._base.require_parameter(name, None)
            digest.update(self._base.read_parameter(name).flatten().view(torch.uint8).numpy().data)
        cache = TowerCache(digest.hexdigest(), self._cache_bytes)
        self.images.is_encoded = lambda key: cache.path(key).exists()
        return cache

"""The *tower* is transformers' whole multimodal model, with its language model hollowed out.

It runs its own code on one image: the vision encoder, the projector, the merging, the positions. What it then hands
to the language model is recorded. That is all that Ladle needs to know of a family, and the probe checks it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from libs.data.images.processor import Images
from libs.models.probe.skeleton import build_skeleton
from libs.models.stored.multimodal import auto_class_of, parts_beside
from libs.models.structure import body_and_head, body_of

Encoded = dict[str, Tensor]
"""What the language model is given for one image. Each entry has a row for each of the image's tokens:

    embeddings  [tokens, d_model]
    ids         [tokens] The ids that are looked up in their place, for a model with further tables
    offsets     [tokens, axes] With multi-axis RoPE: each position, less the token's index in the sequence
    shift       [tokens] With those: what the image adds to all later positions. It is in the last row
    NAME        [tokens] True, for the language model's argument NAME, which marks the tokens of images
    NAME.0 ...  [tokens, ...] The members of the list NAME, such as features to add after the first blocks
"""


class _Reached(Exception):
    """Carries the language model's arguments out of the forward pass."""


def build_tower(config: Any, trust_remote_code: bool) -> Any:
    """On the meta device. It has only the parameters that images need, under their names in the whole model."""
    tower = build_skeleton(config, trust_remote_code, None, auto_class_of(config))
    tower.slots = body, head = body_and_head(tower)
    hollow = tower.get_submodule(body)
    for name, module in list(hollow.named_children()):
        setattr(hollow, name, _Zeros(module.embedding_dim) if isinstance(module, nn.Embedding) else None)
    hollow.forward = _stop
    for name in [head, *(name for name in parts_beside(tower, body) if "audio" in name)]:
        tower.set_submodule(name, nn.Identity())
    return tower


class _Zeros(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, ids: Tensor) -> Tensor:
        return torch.zeros(*ids.shape, self.width, device=ids.device)


def _stop(**arguments: Any) -> None:
    raise _Reached(arguments)


def tower_blocks(tower: nn.Module) -> list[nn.Module]:
    """The members of the longest list of modules."""
    return max((list(each) for each in tower.modules() if isinstance(each, nn.ModuleList)), key=len)


def encode(tower: Any, inputs: dict[str, Tensor], token_id: int, device: torch.device, dtype: torch.dtype) -> Encoded:
    """`inputs` are the processor's, for a text with one image and a word after it."""
    mask, looked_up = inputs["input_ids"][0] == token_id, []
    index, embedding = mask.nonzero()[:, 0].to(device), tower.get_submodule(tower.slots[0]).get_input_embeddings()
    try:
        with embedding.register_forward_pre_hook(lambda _, args: looked_up.append(args[0])):
            tower(**_on(inputs, device, dtype), use_cache=False)
        raise NotImplementedError("it does not call its language model")
    except _Reached as reached:
        (given,) = reached.args
    encoded = {"embeddings": given.pop("inputs_embeds")[0, index].to(dtype), "ids": looked_up[0][0, index]}
    if (positions := given.pop("position_ids", None)) is not None and positions.ndim == 3:
        offsets = positions[-3:, 0].T - torch.arange(len(mask), device=device)[:, None]  # A fourth axis is the index.
        encoded |= {"offsets": offsets[index], "shift": (index == index[-1]) * offsets[-1, -1]}
    for name, value in given.items():
        if isinstance(value, list | tuple) and all(isinstance(x, Tensor) and len(x) == len(index) for x in value):
            encoded |= {f"{name}.{at}": x.to(dtype) for at, x in enumerate(value)}
        elif isinstance(value, Tensor) and value.dtype == torch.bool and torch.equal(value.cpu(), mask[None]):
            encoded[name] = value[0, index]
    return encoded


def stock_inputs(images: Images, ids: np.ndarray, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """What the processor would give for the sequence `ids`, which has images."""
    inputs, is_image = images.inputs([key for key, _ in images.spans(ids)]), torch.from_numpy(ids < 0)
    sample = inputs.pop("input_ids")
    for name, value in inputs.items():
        if value.shape == sample.shape:  # It has one value for the tokens of images, and one for text.
            inputs[name] = torch.where(is_image, value[sample == images.token_id][0], value[0, -1])[None]
    inputs["input_ids"] = torch.from_numpy(ids).masked_fill(is_image, images.token_id)[None]
    return _on(inputs, device, dtype)


def _on(inputs: dict[str, Tensor], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: x.to(device, dtype if x.is_floating_point() else x.dtype) for name, x in inputs.items()}


@contextmanager
def made_whole(tower: Any, language_model: Any) -> Iterator[Any]:
    """transformers' own multimodal model: `tower`, for a moment with the body and the head of `language_model`."""
    hollow = [tower.get_submodule(name) for name in tower.slots]
    real = [body_of(language_model), language_model.get_output_embeddings()]
    tower.config.get_text_config()._attn_implementation = language_model.config._attn_implementation  # For its masks.
    try:
        for name, module in zip(tower.slots, real, strict=True):
            tower.set_submodule(name, module)
        yield tower
    finally:
        for name, module in zip(tower.slots, hollow, strict=True):
            tower.set_submodule(name, module)

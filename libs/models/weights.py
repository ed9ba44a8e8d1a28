"""The initial value of each parameter: from the base model, from a checkpoint, or newly initialized."""

from collections.abc import Mapping

import torch
from torch import Tensor

from libs.errors import UserError
from libs.models.causal_lm import CausalLM
from libs.models.classifier import SCORE_WEIGHT
from libs.models.lora import initial_value
from libs.models.pretrained import Pretrained
from libs.models.weight_files import WeightReader
from libs.parallel.shards import seeded_normal

_ROWS_AT_A_TIME = 4096


def weight_reader(
    model: CausalLM,
    base: Pretrained,
    seed: int = 0,
    *,
    new_tokens: range = range(0),
    trained: Mapping[str, Tensor] | None = None,
) -> WeightReader:
    """Returns `read(name, slices)` for `libs.parallel.fill`, which reads part of a parameter of `model` from `base`.

    LoRA weights are initialized as peft does it, and the embeddings of `new_tokens` to the mean of the other rows.
    A classifier's head is drawn as transformers draws it, if `base` has none.
    A tensor that is in `trained` is read from there instead. Call this before sharding. It also loads the buffers.
    """
    trained = trained or {}
    shapes = {name: parameter.shape for name, parameter in model.named_parameters(remove_duplicate=False)}
    grown = tuple(f"{name}." for name in model.table_names) if new_tokens else ()
    sources = {}
    for name, shape in shapes.items():
        if name in trained or ".lora_" in name or (name == SCORE_WEIGHT and name not in base.shapes):
            continue
        sources[name] = name.replace(".base_layer", "")
        base.require_parameter(sources[name], None if name.startswith(grown) else shape)
    for name, buffer in model.named_buffers():
        if (value := trained[name] if name in trained else base.find_parameter(name)) is not None:
            buffer.copy_(value)

    def read(name: str, slices: tuple[slice, ...]) -> Tensor:
        if name in trained:
            if (value := trained[name]).shape != shapes[name]:
                raise UserError(f"The trained {name} has shape {tuple(value.shape)}, so it is not from {base.name}.")
            return value[slices]
        if name == SCORE_WEIGHT and name not in sources:
            std = getattr(model.config, "initializer_range", 0.02)
            return std * seeded_normal(seed, name, shapes[name], (slice(0, 1),))[slices]
        if name not in sources:
            return initial_value(name, shapes[name], seed)[slices]
        if name.startswith(grown):
            rows = range(shapes[name][0])[slices[0] if slices else slice(None)]
            return read_grown(base, base.stored_as(sources[name])[0], rows, new_tokens)[(slice(None), *slices[1:])]
        return base.read_parameter(sources[name], slices)

    return read


def read_grown(base: Pretrained, name: str, rows: range, new_tokens: range) -> Tensor:
    """`rows` of the embedding or head `name`, after the vocabulary has grown by `new_tokens`."""
    stored_rows, *rest = base.shapes[name]
    result = torch.zeros(len(rows), *rest)
    if (stop := min(rows.stop, stored_rows)) > rows.start:
        result[: stop - rows.start] = base.read(name, (slice(rows.start, stop),))
    if fresh := [token - rows.start for token in new_tokens if token in rows]:
        known = min(new_tokens.start, stored_rows)
        chunks = (slice(start, min(start + _ROWS_AT_A_TIME, known)) for start in range(0, known, _ROWS_AT_A_TIME))
        result[fresh] = torch.stack([base.read(name, (chunk,)).float().sum(0) for chunk in chunks]).sum(0) / known
    return result

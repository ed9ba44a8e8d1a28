"""Which of Ladle's faster modules (the stand-ins in layers.py) give the same output as which of the twin's."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from libs.kernels import Kernels
from libs.models.layers import ATTENTION_NAME, STAND_INS, Row
from libs.models.probe.comparing import TOKENS, agree, forest_of, watching
from libs.models.probe.twin import CHUNK, VOCABULARY, WINDOW
from libs.models.structure import body_of


def match_modules(twin: Any, seq_len: int, kernels: Kernels) -> dict[str, type[nn.Module]]:
    """Records each module's inputs and output in one pass, and replays them through every stand-in."""
    twin = copy.deepcopy(twin)
    calls: dict[str, tuple[tuple[Any, ...], dict[str, Any], Any]] = {}

    # Make any feature that a stand-in lacks show in the output: large activations reveal a clamp, training mode
    # reveals dropout, and late positions reveal a scale that grows with the position.
    for parameter in twin.parameters():
        parameter.mul_(4 if parameter.ndim > 1 else 1)
    input_ids = torch.randint(VOCABULARY, (min(TOKENS, seq_len),))
    position_ids = torch.arange(seq_len - len(input_ids), seq_len)
    # A child returns before its parent, so it is replaced first.
    with watching(twin, dict(twin.named_modules()), lambda name, _, *call: calls.update({name: call})):
        twin.train()(input_ids[None], position_ids=position_ids[None], use_cache=False)

    twin.config._attn_implementation = ATTENTION_NAME
    row = Row(body_of(twin), forest_of([input_ids]), kernels)
    row.position_ids = position_ids
    matches = {}
    for name, (args, kwargs, output) in calls.items():
        original = twin.get_submodule(name)
        for stand_in in STAND_INS:
            try:
                candidate = stand_in(original, kernels)
                actual = candidate(*args, **kwargs, **({"row": row} if kwargs else {}))
                if set(candidate.state_dict()) != set(original.state_dict()) or not agree(actual, output):
                    continue
            except Exception:  # This stand-in is for another kind of module.
                continue
            matches[name] = stand_in
            twin.set_submodule(name, candidate)
            break
    return matches


def masked_attention(twin: Any, names: list[str]) -> dict[str, str]:
    """Which of the modules `names` are limited by their mask to a "window" or to a "chunk" of the sequence.

    transformers gives Ladle's attention no mask, and some models state these limits nowhere else.
    """
    limits = {}

    def read_mask(name: str, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        mask = kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == (1, 1, TOKENS, TOKENS):
            visible = int((mask[0, 0, -1] == mask[0, 0, -1, -1]).sum())
            if limit := {WINDOW: "window", TOKENS % CHUNK: "chunk"}.get(visible):
                limits[name] = limit

    with watching(twin, names, read_mask):
        twin(torch.randint(VOCABULARY, (1, TOKENS)), use_cache=False)
    return limits

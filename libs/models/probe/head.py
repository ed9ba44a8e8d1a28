"""What a model does to its head's output: many multiply the logits by a constant, and some cap them with tanh.

The constant may depend on the model's width, so this runs the real skeleton and not the twin. Its decoder and its head
are replaced by stubs for the purpose, so it needs no weights.
"""

import copy
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from libs.models.probe.comparing import agree
from libs.models.probe.twin import VOCABULARY
from libs.models.structure import body_of

_TOKENS = 4


def logit_transform(skeleton: Any, twin: Any) -> tuple[float, float | None]:
    """`scale` and `cap`, where the logits are cap * tanh(scale * head(hidden) / cap), or scale * head(hidden)."""
    head, body = skeleton.get_output_embeddings(), body_of(skeleton)
    refusal = NotImplementedError("its logits are more than a linear layer's output, scaled or capped")
    if not isinstance(head, nn.Linear) or body is skeleton:
        raise refusal
    input_ids = torch.randint(VOCABULARY, (1, _TOKENS))
    outputs = copy.copy(body_of(twin)(input_ids=input_ids, use_cache=False))
    stub = nn.Linear(head.in_features, VOCABULARY, bias=head.bias is not None)

    def run(size: float) -> tuple[Tensor, Tensor]:
        """The head's output and the model's logits, when both the hidden states and the bias are of this size."""
        hidden = size * torch.randn(1, _TOKENS, head.in_features)
        if stub.bias is not None:
            stub.bias.normal_(0, size)
        outputs[next(iter(outputs))] = hidden
        with mock.patch.object(body, "forward", return_value=outputs), mock.patch.object(head, "forward", stub.forward):
            return stub(hidden).double(), skeleton(input_ids, use_cache=False).logits.double()

    try:
        (small, small_logits), (large, large_logits), (plain, logits) = run(1e-4), run(1e8), run(30)
    except Exception:  # It needs weights other than the head's.
        raise refusal from None
    if small.shape != small_logits.shape:
        raise refusal
    scale = float(f"{(small * small_logits).sum() / small.square().sum():.7g}")
    cap = None if agree(large * scale, large_logits, 1e-5) else float(f"{large_logits.max():.7g}")
    if not agree(plain * scale if cap is None else cap * (plain * scale / cap).tanh(), logits, 1e-5):
        raise refusal
    return scale, cap

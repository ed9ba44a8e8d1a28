"""A reward model is transformers' sequence classifier: a decoder whose head, `score`, gives one number."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from libs.errors import UserError
from libs.models.probe.skeleton import build_skeleton

SCORE, SCORE_WEIGHT = "score", "score.weight"
ONE_LABEL = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
"""What `num_labels=1` is in a config.json."""


class Score(nn.Linear):
    """The head. Its output is in fp32: in 16 bits, the scores of two similar answers would often be equal."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return F.linear(input.float(), self.weight.to(input.dtype).float())


def is_classifier(architectures: Sequence[str] | None) -> bool:
    """`architectures` is the key of a config."""
    return any(name.endswith("ForSequenceClassification") for name in architectures or ())


def classifier_skeleton(config: Any, trust_remote_code: bool, attention: str = "eager") -> Any:
    """`build_skeleton` for the classifier with one label. `config` may be a language model's."""
    from transformers import AutoModelForSequenceClassification

    (config := copy.deepcopy(config)).num_labels = 1
    try:
        model = build_skeleton(config, trust_remote_code, attention, AutoModelForSequenceClassification)
        head = model.get_submodule(SCORE)
    except (ValueError, AttributeError):
        head = None
    if type(head) is not nn.Linear or head.bias is not None:
        raise UserError(
            f"transformers has no sequence classifier with a `score` head for a {config.model_type} model, so it "
            "cannot be a reward model. Use a model of another family, such as Llama, Qwen, Mistral or Gemma."
        )
    head.__class__ = Score
    return model

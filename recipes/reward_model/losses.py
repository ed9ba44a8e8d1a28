"""The reward model's losses. The data chooses one: pairs, labels or scores."""

import torch.nn.functional as F
from torch import nn

from libs.data import MicroBatch
from libs.training import Loss, per_example


def reward_loss(model: nn.Module, micro_batch: MicroBatch, form: str, center_weight: float) -> Loss:
    # A pair's prompt is in the forest once, and both answers attend to it. Each is scored at its last token.
    scores, targets = model(micro_batch["forest"], output="scores"), micro_batch["target"]  # [answers]
    match form:
        case "pair":  # Bradley-Terry: the chosen answer wins with probability sigmoid(the difference of the scores).
            chosen, rejected, margins = scores[::2], scores[1::2], targets[::2]
            losses = -F.logsigmoid(chosen - rejected - margins) + center_weight * (chosen + rejected) ** 2
            metrics = {"accuracy": chosen > rejected, "margin": chosen - rejected}
        case "label":  # The score is the log-odds that the answer is good.
            losses = F.binary_cross_entropy_with_logits(scores, targets, reduction="none")
            metrics = {"accuracy": (scores > 0) == (targets > 0)}
        case "score":
            losses = (scores - targets) ** 2
            metrics = {"absolute_error": (scores - targets).abs()}

    # The engine divides each sum by the whole step's number of records, so no micro-batch size can change the result.
    return Loss(per_example(losses), metrics={name: per_example(each) for name, each in metrics.items()})

"""A few preference pairs, and each loss written out for one sequence at a time."""

import copy
import math
import random

import torch

from tests.recipes.sft_llama_fsdp.cases import COMMON, encode, train_reference
from tests.tiny_models import reference_loss

BETA = 0.3
DPO = {name: value for name, value in COMMON.items() if name != "preview_tokens"} | {"recipe": "dpo", "beta": BETA}


def pairs(count=13):
    """Unequal in length. Two pairs share a prompt, and one has answers of several turns. The last step has one pair."""
    draw = random.Random(0)

    def turn(role):
        words = draw.choices(["the", "cat", "is", "of", "going", "to", "sea"], k=draw.randint(2, 6))
        return {"role": role, "content": " ".join(words)}

    records = [
        {"prompt": [turn("user")], "chosen": [turn("assistant")], "rejected": [turn("assistant")]} for _ in range(count)
    ]
    records[1]["prompt"] = records[0]["prompt"]
    records[2]["prompt"] += [turn("assistant"), turn("user")]
    records[3]["chosen"] += [turn("user"), turn("assistant")]
    return records


def encode_side(record, side):
    prompt = [message | {"weight": 0} for message in record["prompt"]]
    return encode({"messages": prompt + record[side]})


def pair_loss(model, reference, record, loss="sigmoid", sft_weight=None, beta=BETA):
    sides = [encode_side(record, side) for side in ("chosen", "rejected")]
    chosen, rejected = (-reference_loss(model, [side]) for side in sides)
    with torch.no_grad():
        old_chosen, old_rejected = (-reference_loss(reference, [side]) for side in sides)
    m, n = (sum(trained) for _, trained in sides)
    margin = beta * ((chosen - old_chosen) - (rejected - old_rejected))
    odds = [math.e ** (value / size) / (1 - math.e ** (value / size)) for value, size in ((chosen, m), (rejected, n))]
    value = {
        "sigmoid": -torch.log(torch.sigmoid(margin)),
        "hinge": torch.clamp(1 - margin, min=0),
        "ipo": ((chosen - old_chosen) / m - (rejected - old_rejected) / n - 1 / (2 * beta)) ** 2,
        "simpo": -torch.log(torch.sigmoid(beta * chosen / m - beta * rejected / n - 0.5)),
        "orpo": -beta * torch.log(torch.sigmoid(torch.log(odds[0] / odds[1]))),
    }[loss]
    return value - (float(loss == "orpo") if sft_weight is None else sft_weight) * chosen / m


def train_by_formula(model, records, reference=None, **options):
    reference = reference or copy.deepcopy(model)

    def loss_of(model, step):
        return sum(pair_loss(model, reference, record, **options) for record in step) / len(step)

    return train_reference(model, records, loss_of=loss_of)

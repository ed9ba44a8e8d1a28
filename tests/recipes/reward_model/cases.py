"""Records of each form, and each loss written out on transformers' own classifier, one sequence at a time."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.recipes.dpo.cases import pairs
from tests.recipes.sft_llama_fsdp.cases import COMMON, train_reference
from tests.tiny_models import tiny_config, tiny_model
from tests.tiny_tokenizer import tiny_tokenizer

REWARD = {name: value for name, value in COMMON.items() if name != "preview_tokens"} | {"recipe": "reward_model"}


def records_of(form):
    if form == "pair":
        return [record | {"margin": index % 3 / 2} for index, record in enumerate(pairs())]
    singles = [{"messages": record["prompt"] + record["chosen"]} for record in pairs()]
    return [each | {form: index % 3 > 0 if form == "label" else index / 4 - 1} for index, each in enumerate(singles)]


def save_classifier(folder, family="llama", tokenizer=None, **changes):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_config(tiny_config(family, num_labels=1, **changes))
    model.base_model.load_state_dict(tiny_model(family, **changes).base_model.state_dict())
    model.save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return folder


def load_classifier(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, **options)
    assert not any(report.values()), report
    return model


def score_of(model, messages):
    return model(torch.tensor([tiny_tokenizer().apply_chat_template(messages, return_dict=False)])).logits[0, 0]


def padded_scores(model, folder, chats):
    """As a user of transformers would score a batch."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        return model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0]


def record_loss(model, record, center_weight=0.0):
    if "chosen" in record:
        chosen, rejected = (score_of(model, record["prompt"] + record[side]) for side in ("chosen", "rejected"))
        return -torch.sigmoid(chosen - rejected - record["margin"]).log() + center_weight * (chosen + rejected) ** 2
    score = score_of(model, record["messages"])
    if "label" in record:
        return -(score.sigmoid() if record["label"] else 1 - score.sigmoid()).log()
    return (score - record["score"]) ** 2


def train_by_formula(model, records, **options):
    def loss_of(model, step):
        return sum(record_loss(model, record, **options) for record in step) / len(step)

    return train_reference(model, records, loss_of=loss_of)


def near(values):
    return pytest.approx(list(map(float, values)), rel=1e-4, abs=2e-5)

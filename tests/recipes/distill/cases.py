"""A recorded run, and its losses written out for one sequence at a time with transformers' own models."""

from unittest import mock

import torch
from torch.distributions import Categorical, kl_divergence

from libs.data.forest import tokens_of_branch
from libs.training import TorchEngine
from tests.recipes.sft_llama_fsdp.cases import BATCH, COMMON, call, history_of, train_reference
from tests.tiny_models import assert_near
from tests.tiny_tokenizer import VOCAB_SIZE

NEW_TOKENS, TEMPERATURE, STOP_IDS = 6, 0.8, [2, *range(100, 130)]
DISTILL = {name: value for name, value in COMMON.items() if name != "preview_tokens"} | {
    **{"recipe": "distill", "max_new_tokens": NEW_TOKENS, "temperature": TEMPERATURE, "num_epochs": 1},
}


def sequences_of(forest):
    """Each branch's ids, and the positions of its trained tokens."""
    for branch in range(len(forest.branch_ends)):
        predictors = forest.target_positions[forest.trained_targets[forest.trained_branches == branch]]
        yield (
            forest.input_ids[tokens_of_branch(forest, branch)].tolist(),
            (forest.position_ids[predictors] + 1).tolist(),
        )


def recorded_run(**flags):
    """Trains in this process, and returns the sequences of each step."""
    steps, accumulate = [], TorchEngine.accumulate

    def recording(engine, batch, loss_fn):
        steps.append([each for micro_batch in batch.micro_batches for each in sequences_of(micro_batch["forest"])])
        accumulate(engine, batch, loss_fn)

    with mock.patch.object(TorchEngine, "accumulate", recording):
        call("train", **flags)
    return steps


def step_loss(student, teacher, sequences, loss="reverse_kl", beta=0.5):
    def distribution(model, ids, trained):
        logits = model(torch.tensor([ids]), use_cache=False).logits[0, [at - 1 for at in trained], :VOCAB_SIZE]
        return Categorical(logits=logits.double() / TEMPERATURE)

    losses = []
    for sequence in sequences:
        with torch.no_grad():
            q = distribution(teacher, *sequence)
        p = distribution(student, *sequence)
        m = Categorical((1 - beta) * p.probs + beta * q.probs)
        jsd = beta * kl_divergence(q, m) + (1 - beta) * kl_divergence(p, m)
        losses.append({"reverse_kl": kl_divergence(p, q), "forward_kl": kl_divergence(q, p), "jsd": jsd}[loss])
    return torch.cat(losses).mean()


def assert_follows(folder, student, steps, loss_of):
    """The run's losses and gradient norms are those of plain AdamW on `loss_of(student, a step's sequences)`."""
    records = [step for step in steps for _ in range(BATCH)]
    expected = train_reference(student, records, loss_of=lambda model, same: loss_of(model, same[0]))
    assert_same_history(history_of(folder), expected)


def assert_same_history(found, expected):
    for key, values in expected.items():
        assert_near(torch.tensor(found[key]), torch.tensor(values), name=key)

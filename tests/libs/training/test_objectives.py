"""Objectives other than cross-entropy, against the formulas written out for one sequence at a time."""

import importlib.util
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from libs.data import Batch, Batching, Branch, Group, GroupBatches, pack_groups
from libs.kernels import Kernels
from libs.models import CausalLM, Pretrained
from libs.models.lora import Lora
from libs.models.weights import weight_reader
from libs.parallel import Mesh, data_parallel, fill
from libs.training import (
    Loss,
    TorchEngine,
    TrainSettings,
    ZeroEngine,
    build_optimizer,
    group_log_probs,
    per_example,
    per_token,
)
from libs.training.zero.config import zero_config
from tests.launch import on_ranks
from tests.tiny_models import assert_near, load_patched, load_reference, random_branches, save_tiny_model
from tests.tiny_tokenizer import VOCAB_SIZE

# An epsilon above the gradients' rounding error keeps Adam from magnifying it.
SETTINGS = TrainSettings(learning_rate=1e-2, adam_eps=1e-3, dtype="float32", grad_clip=0)
STEPS = [slice(0, 5), slice(5, 6)]  # In the second step, all ranks but one have only padding.


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("base"))


def make_pairs():
    random, pairs = np.random.default_rng(0), []
    for _ in range(6):
        prompt = random.integers(VOCAB_SIZE, size=random.integers(3, 20))
        answers = [np.append(5, random.integers(VOCAB_SIZE, size=random.integers(12))) for _ in range(2)]
        sequences = [np.append(prompt, answer) for answer in answers]
        pairs.append(Group([Branch(ids, np.arange(len(ids)) >= len(prompt)) for ids in sequences]))
    return pairs


def plain_log_probs(model, branch, temperature=1.0):
    ids, trained = torch.as_tensor(branch.ids), torch.as_tensor(branch.trained)
    logits = model(ids[None], use_cache=False).logits[0, :-1] / temperature
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0][trained[1:]]


def dpo(model, micro_batch):
    forest = micro_batch["forest"]
    log_ratios = model(forest, output="log_probs") - micro_batch["reference"]
    chosen, rejected = forest.sum_per_branch(log_ratios).view(-1, 2).unbind(1)
    return Loss(
        per_example(-F.logsigmoid(chosen - rejected)),
        penalties={"drift": per_token(0.1 * log_ratios.square())},
        metrics={"margin": per_example(chosen - rejected), "pairs": per_example(torch.ones_like(chosen, dtype=bool))},
    )


def likelihood(model, micro_batch):
    return per_token(-0.5 * model(micro_batch["forest"], output="log_probs"))


def plain_run(base):
    model, pairs, rows = load_reference(base), make_pairs(), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, (0.9, 0.95), 1e-3, weight_decay=0)
    reference = [[plain_log_probs(model, branch).detach() for branch in pair.branches] for pair in pairs]

    def terms(step):
        log_probs = [[plain_log_probs(model, branch) for branch in pair.branches] for pair in pairs[step]]
        ratios = [[a - b for a, b in zip(*both, strict=True)] for both in zip(log_probs, reference[step], strict=True)]
        margins = torch.stack([chosen.sum() - rejected.sum() for chosen, rejected in ratios])
        drift = 0.1 * torch.cat([ratio for pair in ratios for ratio in pair]).square().mean()
        found = {"loss": -F.logsigmoid(margins).mean(), "drift": drift, "margin": margins.mean()}
        return found | {"pairs": torch.tensor(1.0)}, -0.5 * torch.cat([x for pair in log_probs for x in pair]).mean()

    for step in STEPS:
        found, second_loss = terms(step)
        found["loss"] = found["loss"] + second_loss
        optimizer.zero_grad()
        (found["loss"] + found["drift"]).backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        optimizer.step()
        rows.append({name: value.item() for name, value in (found | {"grad_norm": norm}).items()} | {"lr": 1e-2})
    rows.append({name: value.item() for name, value in terms(slice(None))[0].items()})
    return rows, dict(model.named_parameters())


def ladle_run(base, layout, rows_per_pass=1):
    mesh, pretrained = Mesh.from_env("cpu"), Pretrained(base)
    model = CausalLM(pretrained.config, Kernels("torch"), seq_len=64)
    read = weight_reader(model, pretrained)
    if isinstance(layout, int):
        (file := base / f"zero-{mesh.rank}.json").write_text(json.dumps({"zero_optimization": {"stage": layout}}))
        engine = ZeroEngine(model, read, zero_config(file, SETTINGS, mesh), SETTINGS, mesh)
    else:
        parallel = data_parallel(model, model.blocks, mesh, layout)
        fill(model, read)
        engine = TorchEngine(parallel, build_optimizer(model, SETTINGS), SETTINGS, mesh)

    batching, pairs, rows = Batching(4, rows_per_pass, 32, rank=mesh.rank, ranks=mesh.world_size), make_pairs(), []
    reference = group_log_probs(engine, pairs, batching)
    pairs = [replace(pair, values={"reference": values}) for pair, values in zip(pairs, reference, strict=True)]
    for step in STEPS:
        engine.accumulate(pack_groups(pairs[step], batching), dpo)
        engine.accumulate(pack_groups(pairs[step], batching), likelihood)
        rows.append(engine.update())
    rows.append(engine.evaluate_terms(GroupBatches(pairs, batching), dpo))
    return rows, dict(engine.weights())


def assert_same(found, expected, label):
    for row, wanted in zip(found[0], expected[0], strict=True):
        assert row == pytest.approx(wanted, rel=1e-5, abs=1e-5), label
    for name, weight in expected[1].items():
        assert_near(found[1][name], weight, name=f"{label}: {name}")


@pytest.mark.parametrize("rows_per_pass", [1, 8])
def test_dpo_plus_a_second_objective_equals_the_formulas_for_any_micro_batch(base, rows_per_pass):
    assert_same(ladle_run(base, "replicate", rows_per_pass), plain_run(base), rows_per_pass)


ZERO = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")]


@pytest.mark.parametrize("layouts", [("replicate", "full_shard"), pytest.param((1, 2, 3), marks=ZERO)], ids=str)
def test_dpo_plus_a_second_objective_equals_the_formulas_on_two_ranks(base, layouts):
    expected = plain_run(base)
    for results in on_ranks(2, lambda: [ladle_run(base, layout) for layout in layouts]):
        for layout, found in zip(layouts, results, strict=True):
            assert_same(found, expected, layout)


@pytest.mark.parametrize("lora", [None, Lora(2, 4, targets=("lm_head",))], ids=["fused", "adapted_head"])
def test_log_probs_are_those_of_each_sequence_alone_at_any_temperature(base, lora):
    branches = random_branches()
    (micro_batch,) = pack_groups([Group(branches)], Batching(1, 1, 8)).micro_batches
    found = load_patched(base, lora)(micro_batch["forest"], output="log_probs", temperature=0.7)
    reference = load_reference(base)
    assert_near(found, torch.cat([plain_log_probs(reference, branch, 0.7) for branch in branches]))


def tiny_engine():
    mesh, model = Mesh.from_env("cpu"), torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    return TorchEngine(data_parallel(model, [], mesh), torch.optim.SGD(model.parameters(), 0.25), SETTINGS, mesh)


def test_an_objective_that_is_all_penalties_is_not_logged_as_a_loss_of_zero():
    def loss_fn(model, _):
        return Loss(torch.zeros(()), penalties={"dpo": 6 * model.weight.sum()})

    engine, batch = tiny_engine(), Batch([{}], tokens=100, examples=2, input_tokens=100)
    assert engine.evaluate_terms({1: batch}, loss_fn) == {"loss": 3, "dpo": 3}
    engine.accumulate(batch, loss_fn)
    assert engine.update() == {"loss": 3, "dpo": 3, "lr": 0.25, "grad_norm": 3}


def test_each_update_on_the_same_batch_starts_from_a_zero_gradient():
    engine, losses = tiny_engine(), []
    for _ in range(3):
        engine.accumulate(Batch([{}], 1, 1, 1), lambda model, _: model.weight.square().sum())
        losses.append(engine.update()["loss"])
    assert losses == [1, 0.25, 0.0625]


def test_a_term_that_does_not_say_what_it_is_averaged_over_is_refused():
    with pytest.raises(ValueError, match=r"accuracy has shape \[3\]. Wrap it in per_token\(\) or per_example\(\)"):
        tiny_engine().accumulate(
            Batch([{}], 1, 1, 1), lambda model, _: Loss(model.weight.sum(), metrics={"accuracy": torch.ones(3)})
        )


def test_each_validation_file_has_its_own_loss_and_the_whole_is_their_weighted_mean():
    class Files(dict):
        parts = {"a": {1: Batch([{"x": 2.0}], 1, 1, 1)}, "b": {1: Batch([{"x": 18.0}], 3, 1, 3)}}

    terms = tiny_engine().evaluate_terms(Files(), lambda _, micro_batch: torch.tensor(micro_batch["x"]))
    assert terms == {"loss": 5, "loss/a": 2, "loss/b": 6}

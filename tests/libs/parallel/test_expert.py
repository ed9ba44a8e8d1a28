"""Several optimizer steps on each layout, against stock transformers in a plain loop."""

import pytest
import torch

from libs.data import Batch, Forest
from libs.models import balance_loss, score_experts
from libs.parallel import ExpertParallel, Mesh, optimize_blocks
from libs.training import Loss, TorchEngine, TrainSettings, build_optimizer
from tests.launch import on_ranks
from tests.tiny_models import assert_near, load_reference, random_branches, reference_loss
from tests.tiny_moe import counterpart, load_moe, reference_balance, save_tiny_moe

# The clip is low enough to act, and the epsilon high enough that rounding noise is no update.
SETTINGS = TrainSettings(dtype="float32", learning_rate=1e-2, weight_decay=0.1, grad_clip=0.05, adam_eps=1e-5)
BALANCE_WEIGHT = 0.1
# The last step has one example of two tokens: all ranks but one have no data, and most experts no token.
STEPS = [random_branches(0, 7), random_branches(1, 5), random_branches(2, 6)]
STEPS.append([STEPS[0][0]._replace(ids=STEPS[0][0].ids[:2], trained=[False, True])])
CASES = {
    "experts on every rank": ({"experts": {1: [5, 0, 2], 2: [3, 7]}}, False),
    "a rank with nothing to train": ({"experts": {1: [1], 2: [0, 1]}}, False),
    "another rank in each layer, recomputed": ({"experts": {1: [6], 2: [1]}}, True),
    "routers and shared experts too, recomputed": (
        {"experts": {2: [4]}, "shared_experts": True, "non_expert_modules": True},
        True,
    ),
}


def batch_on(mesh, branches):
    """Uneven on purpose: the first rank has every other example, and rows hold one or two."""
    shares = [branches[0::2], *(branches[1::2][rank :: mesh.dp.size - 1] for rank in range(mesh.dp.size - 1))]
    mine = shares[mesh.rank] if mesh.dp.size > 1 else branches
    rows = [Forest.of(mine[2 * row : 2 * row + 2]) for row in range(2 if mesh.dp.size > 1 else 4)]
    tokens = sum(sum(branch.trained[1:]) for branch in branches)
    return Batch([{"forest": row} for row in rows], int(tokens), len(branches), 0)


def with_balance(model, micro_batch):
    with model.recording() as routes:
        total = model(**micro_batch)
    return Loss(total, {"balance_loss": BALANCE_WEIGHT * balance_loss(routes, micro_batch["forest"])})


def train_cases(folder, ep):
    mesh, results = Mesh.from_env("cpu", ep=ep), {}
    for case, (selection, recompute) in CASES.items():
        model = load_moe(folder, selection, ep=mesh.ep)
        results["scores"] = results.get("scores") or score_experts(model, batch_on(mesh, STEPS[0]), mesh)
        optimize_blocks(model.blocks, activation_checkpointing=recompute)
        parallel = ExpertParallel(model, mesh, model.expert_names)
        engine, rows = TorchEngine(parallel, build_optimizer(model, SETTINGS), SETTINGS, mesh), []
        for branches in STEPS:
            engine.accumulate(batch_on(mesh, branches), *[with_balance] * model.routers_train)
            rows.append(engine.update())
        results[case] = rows, dict(engine.weights()), sum(p.numel() for p in model.parameters())
    return results


def plain_loop(folder, selection):
    model = load_reference(folder)
    places = {name: counterpart(model, name) for name in load_moe(folder, selection).trained_shapes()}
    weights = {name: whole[part].detach().clone().requires_grad_() for name, (whole, part) in places.items()}
    groups = [
        {"params": [w for w in weights.values() if (w.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer, rows = torch.optim.AdamW(groups, 1e-2, betas=(0.9, 0.95), eps=1e-5), []
    for branches in STEPS:
        terms = {"loss": reference_loss(model, branches) / sum(sum(branch.trained[1:]) for branch in branches)}
        if selection.get("non_expert_modules"):
            terms["balance_loss"] = BALANCE_WEIGHT * reference_balance(model, branches) / len(branches)
        model.zero_grad()
        sum(terms.values()).backward()
        for name, (whole, part) in places.items():
            weights[name].grad = whole.grad[part].clone()
        terms["grad_norm"] = torch.nn.utils.clip_grad_norm_(weights.values(), SETTINGS.grad_clip)
        optimizer.step()
        for name, (whole, part) in places.items():
            whole.data[part] = weights[name].detach()
        rows.append({name: value.item() for name, value in terms.items()})
    return rows, weights


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_moe(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected(folder):
    return {case: plain_loop(folder, selection) for case, (selection, _) in CASES.items()}


@pytest.mark.parametrize(
    ("ranks", "ep"),
    [(1, 1), (2, 2), (4, 2), pytest.param(2, 1, marks=pytest.mark.slow), pytest.param(4, 4, marks=pytest.mark.slow)],
)
def test_every_layout_takes_the_steps_of_a_plain_loop_and_replicas_stay_identical(ranks, ep, folder, expected):
    results = on_ranks(ranks, train_cases, folder, ep) if ranks > 1 else [train_cases(folder, 1)]
    alone = Mesh(torch.device("cpu"))
    whole = load_moe(folder)
    assert all(result["scores"] == score_experts(whole, batch_on(alone, STEPS[0]), alone) for result in results)
    routed = sum(whole.get_parameter(name).numel() for name in whole.expert_names)

    for case, (wanted_rows, wanted_weights) in expected.items():
        seen = {}
        for rows, weights, held in (result[case] for result in results):
            assert held == sum(p.numel() for p in whole.parameters()) - routed + routed // ep
            for row, wanted in zip(rows, wanted_rows, strict=True):
                assert {name: row[name] for name in wanted} == pytest.approx(wanted, rel=1e-5), case
            for name, weight in weights.items():
                assert torch.equal(seen.setdefault(name, weight), weight), (case, name)
        assert seen.keys() == wanted_weights.keys()
        for name, weight in seen.items():
            assert_near(weight, wanted_weights[name], 1e-5, f"{case}: {name}")
    assert ep == 1 or not results[-1]["a rank with nothing to train"][1]

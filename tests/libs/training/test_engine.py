"""The step, against a plain loop that takes one example at a time."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from libs.data import Batch
from libs.errors import UserError
from libs.kernels import matmul
from libs.parallel import Mesh, data_parallel, optimize_blocks, whole
from libs.training import Loss, TorchEngine, TrainSettings, WholeMatrices, build_optimizer
from libs.training.engine import NotFiniteError
from libs.training.muon import Muon
from tests.launch import on_ranks

VOCAB, WIDTH = 11, 10
LAYOUTS = ["replicate", "no_shard", "shard_grad_op", "full_shard", "hybrid_shard"]


class Toy(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 7), nn.Tanh(), nn.Dropout(dropout), nn.Linear(7, WIDTH))
            for _ in range(2)
        )
        self.lm_head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.lm_head.weight = self.embedding.weight

    def forward(self, ids, targets):
        x = self.embedding(ids)
        for block in self.blocks:
            x = x + block(x)
        return F.cross_entropy(self.lm_head(x).float(), targets, reduction="sum")


def make_steps():
    """Examples of unequal length; the last step is so short that some ranks get none."""
    generator = torch.Generator().manual_seed(1)
    lengths = [[3, 9, 1, 5, 14, 2, 7], [8, 2, 2, 11, 4, 6, 1], [5]]
    return [[torch.randint(VOCAB, (2, length), generator=generator) for length in step] for step in lengths]


def share(examples, mesh, per_pass):
    padding = torch.tensor([[0], [-100]])
    mine, passes = examples[mesh.dp.rank :: mesh.dp.size], math.ceil(len(examples) / mesh.dp.size / per_pass)
    rows = [torch.cat(mine[i * per_pass : (i + 1) * per_pass] or [padding], dim=1) for i in range(passes)]
    tokens = sum(example.shape[1] for example in examples)
    return Batch([{"ids": row[0], "targets": row[1]} for row in rows], tokens, len(examples), tokens)


def make_engine(mesh, sharding="replicate", offload=False, recompute=False, model=None, **flags):
    settings = TrainSettings(**{"dtype": "float32", "learning_rate": 0.01, "weight_decay": 0.1} | flags)
    model = model or Toy()
    optimize_blocks(model.blocks, activation_checkpointing=recompute)
    parallel = data_parallel(model, model.blocks, mesh, sharding, settings.compute_dtype, offload=offload)
    return TorchEngine(parallel, build_optimizer(model, settings), settings, mesh)


def train(per_pass=2, **options):
    mesh = Mesh.from_env("cpu")
    engine, rows = make_engine(mesh, **options), []
    for examples in make_steps():
        engine.accumulate(share(examples, mesh, per_pass))
        metrics = engine.update()
        rows.append((metrics["loss"], metrics["grad_norm"]))
    assert engine.module.lm_head.weight is engine.module.embedding.weight
    return torch.tensor(rows), dict(engine.weights())


def muon_step(parameter, momentum, lr):
    """Muon from its definition, in fp64."""
    momentum.lerp_(parameter.grad, 0.05)
    x = parameter.grad.lerp(momentum, 0.95).double()
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x - 4.7750 * gram @ x + 2.0315 * gram @ gram @ x
    parameter.data.mul_(1 - lr * 0.1).sub_(lr * 0.2 * max(x.shape) ** 0.5 * x.float())


def plain_loop(optimizer="adamw"):
    model, rows = Toy(), []
    hidden = {p: torch.zeros_like(p) for p in model.blocks.parameters() if p.ndim == 2 and optimizer == "muon"}
    rest = [p for p in model.parameters() if p not in hidden]
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim == 2)} for p in rest]
    stepper = (
        torch.optim.Adafactor(groups, 0.01)
        if optimizer == "adafactor"
        else torch.optim.AdamW(groups, 0.01, (0.9, 0.95))
    )
    for examples in make_steps():
        model.zero_grad()
        loss = sum(model(*example) for example in examples) / sum(example.shape[1] for example in examples)
        loss.backward()
        rows.append((loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()))
        stepper.step()
        for parameter, momentum in hidden.items():
            muon_step(parameter, momentum, 0.01)
    assert all(norm > 1 for _, norm in rows), "clipping must be at work"
    return torch.tensor(rows), {name: p.detach() for name, p in model.named_parameters()}


def assert_same(found, expected, label=""):
    torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=0, msg=lambda text: f"{label}: {text}")
    for name, weight in expected[1].items():
        assert (found[1][name] - weight).norm() <= 1e-5 * weight.norm(), (label, name)


@pytest.mark.parametrize("options", [{"per_pass": 1}, {"per_pass": 3}, {"per_pass": 7}, {"recompute": True}])
def test_any_micro_batch_gives_the_plain_loops_loss_norm_and_weights(options):
    assert_same(train(**options), plain_loop())


def test_forward_backward_update_and_evaluation_all_use_the_chosen_matmul_library(monkeypatch):
    for name in ("_onednn_is_faster", "_onednn_keeps_fp32"):
        monkeypatch.setattr(matmul, name, lambda: True)
    monkeypatch.setattr(matmul, "_MIN_PARAMETERS", 0)
    mesh, seen = Mesh.from_env("cpu"), []
    engine, batch = make_engine(mesh), share(make_steps()[0], mesh, per_pass=7)

    def note(*_):
        seen.append(matmul.uses_onednn(torch.ones(1)))

    engine.module.register_forward_hook(note)
    engine.module.embedding.weight.register_hook(note)
    engine.optimizer.register_step_pre_hook(note)
    engine.accumulate(batch)
    engine.update()
    engine.evaluate({1: batch})
    note()
    assert seen == [True, True, True, True, False]


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_sharding_and_optimizer_gives_the_plain_loops_result_with_ranks_left_empty(ranks):
    cases = [{"sharding": sharding} for sharding in LAYOUTS]
    cases += [{"sharding": "full_shard", "offload": True}, {"sharding": "shard_grad_op", "recompute": True}]
    cases += [{"sharding": s, "optimizer": o} for s in ("replicate", "full_shard") for o in ("adafactor", "muon")]
    for results in on_ranks(ranks, lambda: [train(**case) for case in cases]):
        for case, result in zip(cases, results, strict=True):
            assert_same(result, plain_loop(case.get("optimizer", "adamw")), case)


def test_hybrid_sharding_over_two_nodes_counts_each_weight_once():
    for result in on_ranks(4, lambda: train(sharding="hybrid_shard"), env={"LOCAL_WORLD_SIZE": 2}):
        assert_same(result, plain_loop())


def test_the_wrapper_makes_any_whole_matrix_optimizer_right_on_shards():
    class Normalised(torch.optim.SGD):
        def step(self):
            for parameter in (p for group in self.param_groups for p in group["params"]):
                parameter.grad /= parameter.grad.norm()
            super().step()

    def run(wrap):
        mesh, model = Mesh.from_env("cpu"), Toy()
        parallel = data_parallel(model, model.blocks, mesh, "full_shard")
        optimizer = wrap(Normalised(model.parameters(), 0.1, momentum=0.9))
        engine = TorchEngine(parallel, optimizer, TrainSettings(dtype="float32"), mesh)
        for examples in make_steps():
            engine.accumulate(share(examples, mesh, 2))
            engine.update()
        return {name: whole(parameter) for name, parameter in model.named_parameters()}

    torch.testing.assert_close(
        on_ranks(2, run, WholeMatrices)[0], run(lambda optimizer: optimizer), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor", "muon"])
def test_a_rate_ratio_scales_the_step_of_its_parameter_and_no_other(optimizer):
    mesh, ratios = Mesh.from_env("cpu"), {"embedding.weight": 3.0, "blocks.0.1.weight": 0.5, "blocks.1.4.bias": 2.0}
    settings = TrainSettings(dtype="float32", optimizer=optimizer, learning_rate=0.01, weight_decay=0.1)
    moves = []
    for given in (None, ratios):
        model = Toy().double()
        before = copy.deepcopy(model.state_dict())
        engine = TorchEngine(data_parallel(model, [], mesh), build_optimizer(model, settings, given), settings, mesh)
        engine.accumulate(share(make_steps()[0], mesh, 7))
        assert engine.update(0.5)["lr"] == 0.005
        moves.append({name: weight - before[name] for name, weight in engine.weights()})
    torch.testing.assert_close(moves[1], {name: move * ratios.get(name, 1) for name, move in moves[0].items()})


def test_a_rate_ratio_for_no_parameter_is_refused():
    with pytest.raises(ValueError, match="names embeding"):
        build_optimizer(Toy(), TrainSettings(), {"embeding": 2})


def test_muon_in_bf16_is_torchs_muon():
    ours = nn.Parameter(torch.zeros(6, 9))
    theirs = copy.deepcopy(ours)
    optimizers = (
        Muon([ours], 0.1, dtype=torch.bfloat16),
        torch.optim.Muon([theirs], 0.1, 0, adjust_lr_fn="match_rms_adamw"),
    )
    for seed in range(3):
        ours.grad = torch.randn(6, 9, generator=torch.Generator().manual_seed(seed))
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()  # Each rounds to bf16, in its own order.


def test_small_updates_in_bf16_move_the_weights_as_in_fp32():
    mesh, moves = Mesh.from_env("cpu"), []
    batch = share(make_steps()[0], mesh, 7)
    for dtype in ("float32", "bfloat16"):
        engine = make_engine(mesh, dtype=dtype, learning_rate=1e-5)
        before = nn.utils.parameters_to_vector(engine.module.parameters()).detach()
        for _ in range(100):
            engine.accumulate(batch)
            engine.update()
        moves.append(nn.utils.parameters_to_vector(engine.module.parameters()).detach() - before)
    assert moves[1].dtype == torch.float32
    assert moves[1].norm().item() == pytest.approx(moves[0].norm().item(), rel=0.01)
    assert F.cosine_similarity(*moves, dim=0) > 0.98


def test_a_step_with_no_trained_token_has_loss_zero():
    engine = make_engine(Mesh.from_env("cpu"))
    engine.accumulate(Batch([{"ids": torch.tensor([1]), "targets": torch.tensor([-100])}], 0, 1, 1))
    assert engine.update() == {"loss": 0, "lr": 0.01, "grad_norm": 0}


def test_one_ranks_nan_stops_every_rank_before_the_weights_change():
    def run():
        mesh = Mesh.from_env("cpu")
        engine = make_engine(mesh, "full_shard")
        before = {name: weight.clone() for name, weight in engine.weights()}
        poison = math.nan if mesh.rank == 1 else 0.0
        engine.accumulate(share(make_steps()[0], mesh, 2), lambda model, micro_batch: model(**micro_batch) + poison)
        with pytest.raises(NotFiniteError):
            engine.update()
        return (
            all(torch.equal(weight, before[name]) for name, weight in engine.weights()) and not engine.optimizer.state
        )

    assert on_ranks(2, run) == [True, True]


def test_float16_skips_a_step_that_overflows_and_then_follows_fp32():
    mesh = Mesh.from_env("cpu")
    engine, batch = make_engine(mesh, dtype="float16"), share(make_steps()[0], mesh, 2)

    def steep(model, micro_batch):
        return 1000 * model(**micro_batch)

    scales = []
    while not engine.optimizer.state:
        assert torch.equal(engine.module.embedding.weight, Toy().embedding.weight)
        engine.accumulate(batch, steep)
        metrics = engine.update()
        scales.append(metrics["loss_scale"])
    assert len(scales) > 1 and scales == [2**16 / 2**i for i in range(len(scales))]
    assert metrics["grad_norm"] == pytest.approx(1000 * plain_loop()[0][0, 1].item(), rel=5e-3)


def test_penalties_are_averaged_over_examples_and_metrics_only_logged():
    mesh = Mesh.from_env("cpu")
    engine, examples = make_engine(mesh, grad_clip=0), make_steps()[0]

    def loss_fn(model, micro_batch):
        total = model(**micro_batch)
        return Loss(total, {"size": model.embedding.weight.square().sum()}, {"twice": 2 * total})

    engine.accumulate(share(examples, mesh, 1), loss_fn)
    model = Toy()
    loss = sum(model(*example) for example in examples) / sum(example.shape[1] for example in examples)
    size = model.embedding.weight.square().sum()
    (loss + size).backward()
    torch.testing.assert_close(engine.module.embedding.weight.grad, model.embedding.weight.grad)
    metrics = engine.update()
    assert [metrics[key] for key in ("loss", "size", "twice")] == pytest.approx(
        [loss.item(), size.item(), 2 * loss.item()]
    )


def test_evaluation_has_dropout_off_and_counts_each_example_once_on_any_ranks():
    def run(sharding):
        mesh = Mesh.from_env("cpu")
        engine = make_engine(mesh, sharding, model=Toy(dropout=0.5))
        steps = {step: share(examples, mesh, 2) for step, examples in enumerate(make_steps(), 1)}
        return engine.evaluate(steps), engine.module.training

    examples = [example for step in make_steps() for example in step]
    expected = sum(Toy()(*example) for example in examples).item() / sum(example.shape[1] for example in examples)
    for loss, training in [run("replicate"), *on_ranks(3, lambda: [run("replicate"), run("full_shard")])[2]]:
        assert loss == pytest.approx(expected, rel=1e-5) and training


def test_an_optimizer_that_misses_a_trained_parameter_is_refused():
    mesh, model = Mesh.from_env("cpu"), Toy()
    optimizer = torch.optim.SGD(model.blocks.parameters())
    with pytest.raises(UserError, match=r"embedding\.weight"):
        TorchEngine(data_parallel(model, [], mesh), optimizer, TrainSettings(), mesh)


def test_the_norm_of_a_huge_gradient_keeps_its_digits():
    mesh, model = Mesh.from_env("cpu"), nn.Linear(4096, 4096, bias=False)
    engine = TorchEngine(
        data_parallel(model, [], mesh), torch.optim.SGD(model.parameters()), TrainSettings(dtype="float32"), mesh
    )
    engine.accumulate(Batch([{}], 1, 1, 1), lambda model, _: 0.1 * model.weight.sum())
    assert engine.update()["grad_norm"] == pytest.approx(409.6, rel=1e-5)

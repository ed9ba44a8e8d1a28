"""ESFT on today's model families, from scoring to the merged model, against transformers in a plain loop."""

import pytest
import torch

from libs.data import Forest
from libs.models import ExpertAdapter, Pretrained, score_experts, write_adapter_weights
from libs.parallel import ExpertParallel, Mesh
from libs.training import TorchEngine, TrainSettings
from tests.launch import on_ranks
from tests.libs.parallel.test_expert import batch_on
from tests.tiny_families import load_family, save_family
from tests.tiny_models import assert_near, random_branches, reference_loss
from tests.tiny_moe import load_moe, routing_of
from tests.tiny_quantized import save_mxfp4

BRANCHES = random_branches(count=5, length=12)
RATE = 0.5
slow = pytest.mark.slow


def score_and_step(base, folder, ep):
    """Scores and selects experts, takes one step of plain gradient descent, and writes the adapter."""
    mesh = Mesh.from_env("cpu", ep=ep)
    model, batch = load_moe(base, ep=mesh.ep), batch_on(mesh, BRANCHES)
    scores = score_experts(model, batch, mesh)
    model.select(scores.select("token", 0.3))
    model.load(Pretrained(base), mesh.device)
    optimizer = torch.optim.SGD([{"params": [p for p in model.parameters() if p.requires_grad]}], RATE)
    settings = TrainSettings(dtype="float32", grad_clip=0)
    engine = TorchEngine(ExpertParallel(model, mesh, model.expert_names), optimizer, settings, mesh)
    engine.accumulate(batch)
    loss = engine.update()["loss"]
    write_adapter_weights(model, folder, mesh)
    return scores, loss


@pytest.mark.parametrize(
    ("family", "ep"),
    [
        pytest.param(family, ep, marks=[slow] * ((family, ep) != ("gpt_oss", 1)))
        for family in ("qwen3_5_moe", "qwen3_next", "gpt_oss", "glm4_moe", "deepseek_v3")
        for ep in (1, 2)
    ],
)
def test_selected_experts_take_the_plain_loops_step_and_nothing_else_changes(family, ep, tmp_path):
    base, folder = Pretrained(save_family(tmp_path / "base", family)), tmp_path / "adapter"
    folder.mkdir()
    scores, loss = (
        on_ranks(ep, score_and_step, base.folder, folder, ep)[0] if ep > 1 else score_and_step(base.folder, folder, 1)
    )
    adapter = ExpertAdapter.find(folder)
    adapter.export(base, tmp_path / "merged")

    reference, merged = load_family(base.folder), load_family(tmp_path / "merged")
    routes = [routing_of(reference, branch.ids) for branch in BRANCHES]
    for layer, row in scores.token_scores.items():
        chosen = torch.cat([route[layer][2] for route in routes])
        assert row == {expert: round(int((chosen == expert).sum()) / chosen.numel(), 4) for expert in row}
    expected = reference_loss(reference, BRANCHES) / sum(branch.trained[1:].sum() for branch in BRANCHES)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    expected.backward()

    assert Pretrained(tmp_path / "merged").shapes == base.shapes
    for name, before in reference.state_dict(keep_vars=True).items():
        after = merged.state_dict()[name].clone()
        if ".mlp.experts." in name:
            ids = adapter.config.experts[int(name.partition(".layers.")[2].partition(".")[0])]
            assert 0 < len(ids) < len(before)
            step, rounding = RATE * before.grad[ids], torch.finfo().eps * before[ids].norm()
            assert (before[ids] - after[ids] - step).norm() <= 1e-5 * step.norm() + rounding < 1e-2 * step.norm(), name
            after[ids] = before[ids].detach()
        assert torch.equal(after, before), name


@slow
def test_an_mxfp4_base_trains_and_merges_as_its_dequantized_weights(tmp_path):
    save_mxfp4(tmp_path / "base")
    base, forest = Pretrained(tmp_path / "base"), Forest.of(BRANCHES)
    model = load_moe(base.folder, {"experts": {1: [2]}})
    write_adapter_weights(model, tmp_path, Mesh(torch.device("cpu")))
    ExpertAdapter.find(tmp_path).export(base, tmp_path / "merged")
    merged = Pretrained(tmp_path / "merged")
    assert all(torch.equal(merged.read(name), base.read(name)) for name in base.shapes)
    assert_near(model(forest), reference_loss(load_family(merged.folder), BRANCHES))

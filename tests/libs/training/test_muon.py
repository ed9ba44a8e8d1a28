"""Muon over several ranks: each matrix has one owner, and the result is that of one process."""

import copy

import pytest
import torch
from torch import nn

from libs.parallel import Mesh, data_parallel, owners, whole
from libs.training import TorchEngine, TrainSettings, WholeMatrices, build_optimizer, muon
from libs.training.muon import Muon
from libs.training.run.file import write_run_file
from tests.launch import on_ranks

SHAPES = [(6, 4), (6, 4), (6, 4), (4, 6), (1, 5), (5, 3, 4)]


def weights():
    generator = torch.Generator().manual_seed(0)
    return nn.ParameterList(torch.randn(shape, generator=generator) for shape in SHAPES)


def step(model, optimizer, skipped=()):
    for index, parameter in enumerate(model):
        parameter.grad = None if index in skipped else parameter.detach().sin()
    optimizer.step()


def one_matrix_at_a_time():
    results = []
    for index, parameter in enumerate(weights()):
        matrices = nn.ParameterList(matrix.detach().clone() for matrix in parameter.view(-1, *parameter.shape[-2:]))
        optimizer = Muon(matrices, 0.1, weight_decay=0.1)
        for _ in range(1 if index == 1 else 2):
            step(matrices, optimizer)
        results.append(torch.stack(list(matrices)).view_as(parameter).detach())
    return results


def on_shards(sharding, at_a_time, most_replicas):
    """The weights after two steps, and how many matrices this rank orthogonalised in the first."""
    owners.ELEMENTS_AT_A_TIME, owners.MOST_REPLICAS = at_a_time, most_replicas
    mesh, model, counts, orthogonalize = Mesh.from_env("cpu"), nn.Module(), [], muon._orthogonalize
    model.weights = weights()
    parallel = data_parallel(model, [], mesh, sharding)
    optimizer = Muon(model.parameters(), 0.1, weight_decay=0.1)
    TorchEngine(parallel, optimizer, TrainSettings(dtype="float32"), mesh)
    muon._orthogonalize = lambda matrices: counts.append(len(matrices)) or orthogonalize(matrices)
    step(model.weights, optimizer)
    muon._orthogonalize = orthogonalize
    step(model.weights, optimizer, skipped=[1])
    return [whole(parameter) for parameter in model.weights], sum(counts)


def test_each_matrix_has_one_owner_and_gets_the_update_of_one_process():
    # The last number is how often the ten matrices are orthogonalised: once for each team of replicas.
    cases = [("replicate", 2**26, 8, 1), ("full_shard", 20, 8, 1), ("hybrid_shard", 20, 8, 1), ("replicate", 20, 2, 2)]
    results = on_ranks(4, lambda: [on_shards(*case[:3]) for case in cases], env={"LOCAL_WORLD_SIZE": 2})
    for case, by_rank in zip(cases, zip(*results, strict=True), strict=True):
        counts = [count for _, count in by_rank]
        assert sum(counts) == 10 * case[3], case
        assert case[0] != "replicate" or max(counts) <= 3 * case[3], case  # Shards leave some ranks fewer to own.
        torch.testing.assert_close(by_rank[0][0], one_matrix_at_a_time())
        for found, _ in by_rank:
            assert all(map(torch.equal, found, by_rank[0][0])), case


def test_muon_still_trains_inside_the_wrapper_for_whole_matrices():
    def run():
        mesh, model = Mesh.from_env("cpu"), nn.Module()
        model.weights = weights()
        parallel = data_parallel(model, [], mesh, "full_shard")
        optimizer = WholeMatrices(Muon(model.parameters(), 0.1, weight_decay=0.1))
        TorchEngine(parallel, optimizer, TrainSettings(dtype="float32"), mesh)
        for skipped in ([], [1]):
            step(model.weights, optimizer, skipped)
        return [whole(parameter) for parameter in model.weights]

    torch.testing.assert_close(on_ranks(2, run)[0], one_matrix_at_a_time())


def test_outside_an_engine_a_stack_is_also_updated_matrix_by_matrix():
    model = weights()
    optimizer = Muon(model, 0.1, weight_decay=0.1)
    step(model, optimizer)
    step(model, optimizer, skipped=[1])
    torch.testing.assert_close([parameter.detach() for parameter in model], one_matrix_at_a_time())


@pytest.mark.parametrize(("stored", "key"), [(None, "momentum_buffer"), ({"optimizer": "muon"}, "exp_avg")])
def test_muon_trains_stacked_experts_unless_the_run_began_without_that(tmp_path, stored, key):
    if stored:
        write_run_file(tmp_path, stored, {})
    experts = nn.ParameterDict({"down_proj": copy.deepcopy(weights()[-1])})
    model = nn.ModuleDict({"mlp": nn.ModuleDict({"experts": experts}), "convolution": nn.Conv1d(2, 2, 3)})
    optimizer = build_optimizer(model, TrainSettings(optimizer="muon", output_dir=str(tmp_path)))
    step(model.parameters(), optimizer)
    assert key in optimizer.state[experts["down_proj"]] and "exp_avg" in optimizer.state[model.convolution.weight]

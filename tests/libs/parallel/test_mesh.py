import os

import pytest
import torch
from torch import nn

from libs.errors import UserError
from libs.parallel import Mesh, choose_device, data_parallel, initialize, local, whole
from libs.parallel.shards import seeded_normal
from tests.launch import on_ranks


def tied_model():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(7, 6), nn.Linear(6, 6), nn.Linear(6, 7, bias=False))
    model[2].weight = model[0].weight
    model.register_buffer("table", torch.arange(3.0))
    return model


def test_tp_is_the_fastest_axis_and_expert_groups_are_consecutive():
    def look():
        grid, experts = Mesh.from_env("cpu", tp=2, pp=2), Mesh.from_env("cpu", ep=2)
        return grid.tp.ranks, grid.pp.ranks, grid.dp.size, experts.ep.ranks, experts.ep_replicas.ranks

    assert on_ranks(4, look)[1] == ((0, 1), (1, 3), 1, (0, 1), (1, 3))


def test_initial_weights_and_ties_are_the_same_under_every_sharding():
    def build(shardings):
        mesh, found = Mesh.from_env("cpu"), {}
        for sharding in shardings:
            model = tied_model()
            data_parallel(model, [model[1]], mesh, sharding)
            initialize(model, 3, lambda name: 0.1)
            assert model[2].weight is model[0].weight and model.table.tolist() == [0, 1, 2]
            found[sharding] = [whole(p) for p in model.parameters()], len(local(model[0].weight))
        return found

    expected, _ = build(["replicate"])["replicate"]
    rows = {"replicate": 7, "no_shard": 7, "shard_grad_op": 1, "full_shard": 1, "hybrid_shard": 1}
    for sharding, (weights, held) in on_ranks(3, build, list(rows))[2].items():
        assert held == rows[sharding]
        assert all(map(torch.equal, weights, expected)), sharding


def test_a_slice_of_random_weights_is_that_slice_of_the_whole():
    shape = torch.Size([5000, 512])
    full = seeded_normal(1, "w", shape, (slice(0, 5000), slice(0, 512)))
    part = (slice(2000, 4100), slice(100, 300))
    assert torch.equal(seeded_normal(1, "w", shape, part), full[part])
    assert not torch.equal(seeded_normal(1, "v", shape, part), full[part])
    assert not torch.equal(full[:100], full[2048:2148])


@pytest.mark.parametrize("name", ["gpu", "cuda:x", "cuda:99"])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(UserError, match="--device"):
        choose_device(name)


def test_fsdp_over_unequal_tensor_parallel_rows_gathers_the_right_weight_or_is_refused():
    def build(width):
        from torch.distributed.tensor import Shard, distribute_tensor

        mesh, model = Mesh.from_env("cpu", tp=2), nn.Linear(width, 9, bias=False, device="meta")
        model.weight = nn.Parameter(distribute_tensor(model.weight, mesh.device_mesh("tp"), [Shard(0)]))
        data_parallel(model, [], mesh, "full_shard")
        initialize(model, 0, lambda name: 1.0)
        return whole(model.weight)

    def run():
        with pytest.raises(UserError, match="divides 9"):
            build(7)
        return build(8)

    # Rows of 5 and 4 are cut again, into 2, 2, 1, 0 and 1, 1, 1, 1.
    assert torch.equal(on_ranks(8, run)[7], seeded_normal(0, "weight", torch.Size([9, 8]), (slice(0, 9), slice(0, 8))))


def test_ranks_meet_after_a_restart_that_their_nodes_count_differently():
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)  # torchrun's, which outlives the ranks.

    def meet(restarts):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = restarts[int(os.environ["RANK"])]
        return Mesh.from_env("cpu").dp.sum(torch.ones(())).item()

    env = {"TORCHELASTIC_USE_AGENT_STORE": True, "MASTER_PORT": store.port}
    assert on_ranks(2, meet, "00", env=env) == [2, 2]
    store.add("tickets", 1)  # A rank of a later attempt died while it was waiting for the others.
    assert on_ranks(2, meet, "01", env=env) == [2, 2]


def hybrid_groups():
    mesh = Mesh.from_env("cpu", fsdp=2).device_mesh("dp_cp")
    return mesh.mesh_dim_names, mesh.mesh.tolist()


def test_fsdp_groups_are_neighbours_and_replicate_each_other():
    assert on_ranks(4, hybrid_groups)[0] == (("replicate", "shard"), [[0, 1], [2, 3]])

"""What ranks that hold the same weights must not do more than once, and what they cost the host."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from libs.parallel import Mesh, data_parallel, local
from libs.training import open_checkpoint
from libs.training.checkpoints.saver import Saver
from libs.training.checkpoints.stored_weights import read_metadata
from tests.launch import ROOT, Job, on_ranks
from tests.libs.training.test_any_model import STEPS, assert_same, batch_of, loss_fn, plain_loop, start, train
from tests.tiny_models import assert_near

ROWS = [*STEPS[0], *STEPS[1], *STEPS[2], *STEPS[0]]  # Three passes on four ranks, which use different experts.
LAYOUTS = ("replicate", "no_shard", "hybrid_shard")


def gradients(mesh, layout):
    """After two calls of `accumulate`, the second of which ends with a pass that has no backward."""
    engine, batch = start(mesh, layout), batch_of(ROWS, mesh)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        engine.accumulate(batch, loss_fn)
    batch.micro_batches.append({})
    engine.accumulate(batch, lambda model, micro_batch: loss_fn(model, micro_batch) if micro_batch else torch.zeros(()))
    return all_reduce.call_count, engine.update(), {name: weight.clone() for name, weight in engine.weights()}


def save(mesh, layout, folder):
    import torch.distributed.checkpoint as dcp

    engine = start(mesh, layout)
    trained = train(engine)
    saver = Saver(engine, folder, None)
    with mock.patch.object(dcp, "async_save", wraps=dcp.async_save) as async_save:
        saver.start(1, None)
    saver.wait()
    mesh.barrier()
    (state,), options = async_save.call_args
    assert options["storage_writer"].per_thread_copy_ahead == 0
    resumed = start(mesh, layout)
    resumed.load(open_checkpoint(folder))
    assert train(resumed)[0] == train(engine)[0]
    return trained, sum(local(tensor).numel() for key, tensor in state.items() if not key.endswith("/step"))


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")

    def run():
        mesh = Mesh.from_env("cpu")
        return {layout: (gradients(mesh, layout), save(mesh, layout, folder / layout)) for layout in LAYOUTS}

    job = Job(run, 4, env={"LOCAL_WORLD_SIZE": 2})
    return job.returned(), job.stderr, folder


@pytest.mark.parametrize("layout", ["no_shard", "hybrid_shard"])
def test_replicas_all_reduce_each_unit_once_however_many_passes_there_are(two_nodes, layout):
    _, expected, weights = gradients(Mesh.from_env("cpu"), "replicate")
    for results in two_nodes[0]:
        all_reduces, metrics, found = results[layout][0]
        assert all_reduces == 3  # Two blocks and the root.
        assert metrics == pytest.approx(expected, rel=1e-5)
        for name, weight in found.items():
            assert_near(weight, weights[name], name=name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_save_copies_each_element_to_the_host_on_one_rank_only(two_nodes, layout):
    results, _, folder = two_nodes
    trained, _ = results[0][layout][1]
    assert_same(trained, plain_loop(), layout)
    stored = read_metadata(folder / layout / "checkpoints/step-1").state_dict_metadata
    total = sum(entry.size.numel() for key, entry in stored.items() if not key.endswith("/step"))
    copied = [of_rank[layout][1][1] for of_rank in results]
    assert sum(copied) == total and max(copied) < 0.3 * total


def test_ddp_on_three_ranks_prints_nothing():
    def run():
        parallel = data_parallel(torch.nn.Linear(2, 1), [], Mesh.from_env("cpu"))
        parallel.forward_backward([{}], lambda model, _: model(torch.ones(2)).sum(), lambda loss: loss)
        return parallel.module.bias.grad.item()

    job = Job(run, 3)
    assert job.returned() == [1, 1, 1] and not job.stderr


def test_gpu_ranks_join_over_nccl_alone_and_may_open_many_sockets():
    def run():
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 2048))
        with (
            mock.patch("libs.parallel.mesh.choose_device", return_value=torch.device("cuda", 0)),
            mock.patch.object(dist, "init_process_group") as init,
        ):
            Mesh.from_env("cuda")
        return init.call_args.args[0], resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    assert on_ranks(2, run) == [("nccl", 2048)] * 2


def test_ranks_join_where_the_limit_on_open_files_cannot_be_raised():
    def run():
        with (
            mock.patch("resource.getrlimit", return_value=(256, 2**63 - 1)),
            mock.patch("resource.setrlimit", side_effect=ValueError("current limit exceeds maximum limit")),
        ):
            return Mesh.from_env("cpu").world_size

    assert on_ranks(2, run) == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("env", "threads"), [({}, "4"), ({"OMP_NUM_THREADS": "1"}, "1")])
def test_offloading_under_torchrun_uses_a_share_of_the_cores_unless_told_otherwise(tmp_path, env, threads):
    (script := tmp_path / "offload.py").write_text(
        "import os, psutil, torch\n"
        "from libs.parallel import Mesh, data_parallel\n"
        "os.sched_getaffinity, psutil.cpu_count = lambda _: range(16), lambda logical: 8\n"
        "data_parallel(torch.nn.Linear(2, 2), [], Mesh.from_env('cpu'), 'full_shard', offload=True)\n"
        "os.write(1, b'%d ' % torch.get_num_threads())\n"
    )
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    env = inherited | env | {"PYTHONPATH": str(ROOT)}
    assert (
        subprocess.check_output([*torchrun, "--nproc-per-node=2", script], env=env, text=True).split() == [threads] * 2
    )

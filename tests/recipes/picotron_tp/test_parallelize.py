"""What ranks hold and compute, seen from inside one step."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from libs.data import Batch
from libs.kernels import Kernels
from libs.parallel import Mesh, fill, local
from libs.parallel.shards import local_slices
from libs.training import Loss, TorchEngine, TrainSettings
from tests.launch import load_recipe, on_ranks
from tests.tiny_models import assert_near, tiny_model

SEQ_LEN = 16


def spread(reference, dtype=torch.float32, kernels="torch", **sizes):
    recipe = load_recipe("picotron_tp", "parallelize")
    layout = recipe.Layout(**sizes)
    mesh = Mesh.from_env("cpu", tp=layout.tp, pp=layout.pp, cp=layout.cp)
    model = recipe.parallelize(reference.config, layout, mesh, Kernels(kernels), SEQ_LEN, dtype)
    fill(model.module, lambda name, slices: reference.get_parameter(name).detach()[slices])
    return model


def engine_and_batch(model, rows, dtype="float32"):
    """One row to a micro-batch."""
    mesh, settings = model.mesh, TrainSettings(dtype=dtype, grad_clip=0)
    ours = rows.chunk(mesh.dp.size)[mesh.dp.rank].split(1)
    micro_batches = [{"input_ids": row[:, :-1], "targets": row[:, 1:]} for row in ours]
    tokens = len(rows) * SEQ_LEN
    optimizer = torch.optim.SGD(model.module.parameters(), lr=0.1)
    return TorchEngine(model, optimizer, settings, mesh), Batch(micro_batches, tokens, len(rows), tokens)


def random_rows(count, vocab_size):
    return torch.randint(vocab_size, (count, SEQ_LEN + 1), generator=torch.Generator().manual_seed(0))


def gradient_errors(model, reference, scale=1.0):
    """Relative to the norm of each whole gradient."""
    return [
        float((local(p.grad) * scale - expected[local_slices(p)]).norm() / expected.norm())
        for name, p in model.module.named_parameters()
        for expected in [reference.get_parameter(name).grad]
    ]


def bytes_held(layouts):
    reference = tiny_model(
        hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_key_value_heads=4, tie_word_embeddings=False
    )
    whole = sum(parameter.nbytes for parameter in reference.parameters())
    shares = []
    for sizes in layouts:
        model = spread(reference, **sizes)
        engine, batch = engine_and_batch(model, random_rows(2, 320))
        engine.accumulate(batch)
        parameters = list(model.module.parameters())
        # Storage, not shape: a slice that is a view would keep the whole tensor alive.
        for tensors in parameters, [parameter.grad for parameter in parameters]:
            storages = {s.data_ptr(): s.nbytes() for s in (local(tensor).untyped_storage() for tensor in tensors)}
            shares.append(sum(storages.values()) / whole)
    return shares


def test_each_rank_holds_only_its_share_of_the_weights_and_gradients():
    layouts = [{"tp": 4}, {"tp": 2, "pp": 2}, {"dp": 2, "cp": 2, "fsdp": True}, {"dp": 2, "tp": 2, "fsdp": True}]
    layouts.append({"dp": 2, "pp": 2, "fsdp": True, "pp_engine": "interleaved"})
    for shares in on_ranks(4, bytes_held, layouts):
        assert shares == pytest.approx([1 / 4] * 2 * len(layouts), abs=0.003)  # Only the norms are replicated.


class WidestTensor(TorchDispatchMode):
    widest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # Unwrap DTensors first, and come back with the local tensors.
        result = function(*args, **(kwargs or {}))
        real = [x for x in tree_leaves(result) if type(x) is torch.Tensor and x.ndim > 1 and not x.is_meta]
        self.widest = max([self.widest, *(max(x.shape) for x in real)])
        return result


def step_on_a_large_vocabulary():
    reference, rows = tiny_model(vocab_size=49155, hidden_size=16, num_hidden_layers=1), random_rows(1, 49155)
    rows[0, :4] = torch.tensor([24577, 24578, 0, 49154])  # Both ends of both shards.
    model = spread(reference, tp=2)
    engine, batch = engine_and_batch(model, rows)
    with WidestTensor() as seen:
        engine.accumulate(batch)
    F.cross_entropy(reference(rows[:, :-1]).logits[0], rows[0, 1:]).backward()
    return seen.widest, max(gradient_errors(model, reference))


def test_an_odd_vocabulary_gets_its_gradient_and_no_rank_holds_whole_logits():
    (widest, error), (other_widest, other_error) = on_ranks(2, step_on_a_large_vocabulary)
    assert (widest, other_widest) == (24578, 24577)
    assert max(error, other_error) < 1e-5


def with_z_loss(logits, targets):
    total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    return Loss(total, penalties={"z_loss": 0.01 * logits.logsumexp(-1).square().sum()})


def step_with_own_loss(layouts):
    reference, rows, results = tiny_model(vocab_size=257, attention_bias=True), random_rows(2, 257), []
    loss = with_z_loss(reference(rows[:, :-1]).logits, rows[:, 1:])
    expected = torch.stack([loss.total / (2 * SEQ_LEN), loss.penalties["z_loss"] / 2])
    expected.sum().backward()

    def loss_fn(model, micro_batch):
        logits = model(micro_batch["input_ids"], position_ids=micro_batch.get("position_ids"))
        return with_z_loss(logits, micro_batch["targets"])

    for sizes in layouts:
        model = spread(reference, **sizes)
        engine, batch = engine_and_batch(model, rows)
        engine.accumulate(batch, loss_fn)
        results += gradient_errors(model, reference)
        metrics = engine.update()
        assert_near(torch.tensor([metrics["loss"], metrics["z_loss"]]), expected)
    return max(results)


def test_a_loss_of_ones_own_gets_logits_and_the_right_gradient_on_every_axis():
    assert max(on_ranks(4, step_with_own_loss, [{"tp": 2, "pp": 2}, {"tp": 2, "cp": 2}])) < 1e-5


def step_in(dtype, kernels, layouts):
    reference, rows, errors = tiny_model(), random_rows(2, 320), []
    F.cross_entropy(reference(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten()).backward()
    for sizes in layouts:
        model = spread(reference, getattr(torch, dtype), kernels, **sizes)
        engine, batch = engine_and_batch(model, rows, dtype)
        engine.accumulate(batch)
        engine.update()  # It takes float16's loss scale out of the gradients.
        assert all(p.dtype == p.grad.dtype == torch.float32 for p in model.module.parameters())
        errors += gradient_errors(model, reference)
    return max(errors)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("bfloat16", 5e-2), pytest.param("float16", 6e-3, marks=pytest.mark.slow)]
)
def test_sixteen_bit_gradients_are_off_by_rounding_only(dtype, tolerance):
    layouts = [{"tp": 2, "pp": 2}, {"pp": 2, "cp": 2, "fsdp": True}, {"tp": 2, "cp": 2, "fsdp": True}]
    assert max(on_ranks(4, step_in, dtype, "torch", layouts)) < tolerance


@pytest.mark.slow
def test_triton_kernels_run_on_the_local_shards():
    assert max(on_ranks(4, step_in, "float32", "triton", [{"tp": 2, "cp": 2}])) < 1e-5

"""Every path of a model generates transformers' tokens, and its decode step could be captured as a CUDA graph."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from libs.errors import UserError
from libs.generation import Sampling, complete, generate, layers, runner
from libs.generation.batching import batch
from libs.kernels import Kernels
from libs.kernels.likeliest import op as likeliest
from libs.models import MoeLM, Pretrained
from tests.generating import branching_prompts, completed, greedy
from tests.tiny_families import FAMILIES, MIXTURES, load_family, save_family
from tests.tiny_models import load_patched, load_reference, save_tiny_model

PROMPTS = branching_prompts()
STOPS = tuple(range(3, 400, 9))
_QUICK = ("gemma2", "qwen3_5")


@pytest.fixture(autouse=True)
def small_batches(limit):
    """Sequences then enter beside running ones, and prompts take several passes."""
    limit(rows=4, prefill_tokens=30)


def assert_generates_as(reference, model, mesh, prompts=PROMPTS):
    expected = [greedy(reference, prompt, 6, STOPS) for prompt in prompts]
    assert completed(model, prompts, mesh, Sampling(6, stop_ids=STOPS)) == expected
    return expected


@pytest.fixture
def as_on_a_gpu(monkeypatch, limit):
    """Generate with static shapes. Returns the operations of each decode step, by what its graph would be for."""
    steps, start, step = {}, runner.Runner.__init__, batch.Batch._step

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            shapes = [getattr(leaf, "shape", leaf) for leaf in tree_leaves((args, kwargs, result))]
            by_mask = "index" in str(function) and any(getattr(x, "dtype", 0) == torch.bool for x in tree_leaves(args))
            self.calls.append(("by_mask" if by_mask else function.overloadpacket.__name__, shapes))
            return result

    def recorded(self, *inputs):
        with Recorder() as recorder, monkeypatch.context() as patch:
            recorder.calls = []
            for name in ("tolist", "numpy"):  # These do not go through the dispatcher.
                patch.setattr(torch.Tensor, name, lambda *_, name=name, **__: pytest.fail(f"the step calls {name}"))
            outputs = step(self, *inputs)
        steps.setdefault((self, *(getattr(x, "shape", x) for x in inputs)), []).append(recorder.calls)
        return outputs

    monkeypatch.setattr(likeliest, "OP", replace(likeliest.OP, pytorch=likeliest.reference))  # A CPU's path waits.
    monkeypatch.setattr(
        runner.Runner, "__init__", lambda self, model: start(self, model) or vars(self).update(static=True)
    )
    monkeypatch.setattr(batch.Batch, "_step", recorded)
    limit(steps=2)
    return steps


def assert_capturable(steps):
    """Steps of one size run the same operations on the same shapes and constants, and none needs the host."""
    waits = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select", "by_mask", "lift_fresh"}
    assert max(map(len, steps.values())) > 2
    for first, *others in steps.values():
        assert not waits & {name for name, _ in first}
        assert all(calls == first for calls in others)


@pytest.mark.parametrize("family", [f if f in _QUICK else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES])
def test_every_popular_family_generates_transformers_tokens(tmp_path, mesh, monkeypatch, family):
    monkeypatch.setattr(layers, "_MIN_PACKED_ELEMENTS", 0)
    folder = save_family(tmp_path, family, text_only=True)
    model = load_patched(folder, seq_len=64)
    assert model.path != "stock" and all(mixer.continues for mixer in model.mixers)
    assert_generates_as(load_family(folder), model, mesh)


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in MIXTURES])
def test_the_step_of_a_dense_family_never_needs_the_host(tmp_path, mesh, as_on_a_gpu, family):
    folder = save_family(tmp_path, family, text_only=True)
    assert_generates_as(load_family(folder), load_patched(folder, seq_len=64), mesh)
    assert_capturable(as_on_a_gpu)


def test_a_decode_step_has_static_shapes_and_never_needs_the_host(llama, mesh, as_on_a_gpu):
    model = load_patched(llama)
    assert_generates_as(load_reference(llama), model, mesh)
    list(complete(model, PROMPTS[:3], mesh, Sampling(4, 1.0, top_p=0.9, banned_ids=[5], vocab_size=200), num_samples=2))
    assert_capturable(as_on_a_gpu)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gpt2"])
def test_packed_layers_keep_biases_windows_and_head_norms(tmp_path, mesh, monkeypatch, family):
    monkeypatch.setattr(layers, "_MIN_PACKED_ELEMENTS", 0)
    folder = save_tiny_model(tmp_path, family, initializer_range=0.3)
    assert_generates_as(load_reference(folder), load_patched(folder), mesh, PROMPTS[:5])


@pytest.mark.slow
def test_the_triton_kernels_generate_the_same_tokens(llama, mesh):
    assert_generates_as(load_reference(llama), load_patched(llama, kernels="triton"), mesh, PROMPTS[:5])


def test_a_mixture_of_experts_generates_transformers_tokens(tmp_path, mesh):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    base = Pretrained(save_tiny_model(tmp_path, "qwen3_moe", initializer_range=0.3, **sizes))
    model = MoeLM(base.config, Kernels("torch"))
    model.load(base, mesh.device)
    assert_generates_as(load_reference(tmp_path), model, mesh, PROMPTS[:5])


@pytest.mark.parametrize(
    "family", ["bloom", *(pytest.param(f, marks=pytest.mark.slow) for f in ("mpt", "rwkv", "mamba"))]
)
def test_the_stock_path_and_pure_recurrences_generate_transformers_tokens(tmp_path, mesh, family):
    folder = save_tiny_model(tmp_path, family, initializer_range=0.3)
    model = load_patched(folder, seq_len=64)
    expected = assert_generates_as(load_reference(folder), model, mesh, PROMPTS[:3])
    assert list(generate(model, PROMPTS[0], mesh, max_new_tokens=len(expected[0]))) == expected[0]


def test_no_sequence_gets_so_long_that_rope_would_be_rescaled_for_the_batch(tmp_path, mesh):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    model = load_patched(save_tiny_model(tmp_path, max_position_embeddings=32, rope_parameters=rope), seq_len=32)
    assert completed(model, [[5] * 30], mesh, Sampling(9)) == [greedy(load_reference(tmp_path), [5] * 30, 3)]
    with pytest.raises(UserError, match="only 32 positions"):
        complete(model, [[5] * 33], mesh, Sampling(9))

import pytest
import torch

from libs.generation import Generator, Sampling, graphs, runner
from libs.generation.batching import batch
from libs.models.lora import Lora
from tests.generating import branching_prompts, completed, greedy
from tests.tiny_families import load_family, save_family
from tests.tiny_models import load_patched, load_reference

pytestmark = pytest.mark.gpu
PROMPTS = branching_prompts()
STOPS = tuple(range(3, 400, 19))


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(0) or replay(graph))
    return calls


@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize("family", ["gemma2", "gemma4", "phi3", "qwen3_5", "lfm2"])
def test_graphs_give_transformers_tokens(tmp_path, limit, replays, family, kernels):
    limit(rows=4)
    folder = save_family(tmp_path, family, text_only=True)
    model, reference = load_patched(folder, device="cuda", kernels=kernels, seq_len=64), load_family(folder)
    expected = [greedy(reference, prompt, 12, STOPS) for prompt in PROMPTS]
    assert completed(model, PROMPTS, None, Sampling(12, stop_ids=STOPS)) == expected
    assert replays


def test_a_gpu_draws_the_samples_of_a_cpu_and_leaves_its_random_state_alone(llama):
    sampling, before = Sampling(12, 1.0, top_p=0.9, stop_ids=STOPS), torch.cuda.get_rng_state()
    on_gpu = completed(load_patched(llama, device="cuda", kernels="auto"), PROMPTS, None, sampling, num_samples=3)
    assert on_gpu == completed(load_patched(llama), PROMPTS, None, sampling, num_samples=3)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_in_bf16_with_lora_graphs_give_the_tokens_of_ordinary_calls(llama, monkeypatch, replays):
    model = load_patched(llama, Lora(4, 8), "cuda", "auto", dtype=torch.bfloat16)
    captured = completed(model, PROMPTS, None, Sampling(20, 1.0), num_samples=2)
    assert replays
    monkeypatch.setattr(runner, "Graphs", lambda enabled: graphs.Graphs(False))
    assert completed(model, PROMPTS, None, Sampling(20, 1.0), num_samples=2) == captured


def test_graphs_follow_weights_that_are_loaded_in_place(llama):
    model, sampling = load_patched(llama, Lora(4, 8), "cuda", "auto", dtype=torch.bfloat16), Sampling(20, 1.0)
    generator = Generator(model)
    before, graphs_before = completed(generator, PROMPTS, None, sampling), generator._runner.graphs
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data.normal_(0, 0.3)
    generator.load()
    assert before != completed(generator, PROMPTS, None, sampling) == completed(model, PROMPTS, None, sampling)
    assert generator._runner.graphs is graphs_before


def test_a_step_that_waits_for_the_host_runs_without_a_graph(llama, monkeypatch, replays):
    step = batch.Batch._step
    monkeypatch.setattr(batch.Batch, "_step", lambda self, ids, *rest: step(self, ids + 0 * ids.sum().item(), *rest))
    model, expected = load_patched(llama, device="cuda"), greedy(load_reference(llama), PROMPTS[0], 12)
    assert completed(model, PROMPTS[:1], None, Sampling(12)) == [expected]
    assert not replays

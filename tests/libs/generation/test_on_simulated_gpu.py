import torch

from libs.finetuning import FinetuneSettings, build_engine
from libs.generation import Generator, Sampling, complete
from libs.kernels import Kernels
from libs.models import CausalLM
from libs.models.lora import Lora, add_lora
from libs.parallel import Mesh
from tests.simulated_gpu import on_simulated_gpu, recording
from tests.tiny_models import tiny_config


def steps_of_a_run():
    """Three times: take the weights and sample. Before the third, a weight that the graphs read is replaced."""
    mesh, traces = Mesh.from_env("cuda"), []
    model = CausalLM(tiny_config(num_hidden_layers=1), Kernels("auto", mesh.device), dtype=torch.bfloat16)
    add_lora(model, Lora(4, 8))
    build_engine(model, lambda *_: torch.zeros(()), FinetuneSettings(dtype="bfloat16"), mesh)
    generator, prompts = Generator(model, mesh), [[5, 6, 7, n] for n in range(5)]
    for step in range(3):
        if step == 2:
            model.body.norm.weight = torch.nn.Parameter(model.body.norm.weight.clone(), requires_grad=False)
        with recording() as trace, generator.loaded():
            list(complete(generator, prompts, mesh, Sampling(16, temperature=1.0, top_p=0.9), num_samples=4))
        traces.append(trace)
    return traces


def test_graphs_are_captured_once_for_a_run_and_top_p_sorts_nothing():
    traces = on_simulated_gpu(steps_of_a_run)
    assert [(trace.captures, trace.replays) for trace in traces] == [(1, 15), (0, 16), (1, 15)]
    assert len(traces[1].waits) == 4, "the host reads ids and log-probabilities after every 8 steps, and nothing else"
    assert not {"sort", "topk"} & {launch.name for launch in traces[1].launches}

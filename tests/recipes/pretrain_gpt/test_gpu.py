"""The recipe on a CUDA card, on the built-in text."""

import math
import warnings

import pytest
import torch

from libs.data import TokenData
from libs.data.batches import prefetch
from libs.kernels import Kernels
from libs.parallel import Mesh, data_parallel, initialize
from libs.training import TorchEngine, build_optimizer
from libs.training.flags.parsing import parse_flags
from tests.launch import load_recipe, read_metrics, run_script

pytestmark = pytest.mark.gpu

FLAGS = ["--device", "cuda", "--train_steps", "20", "--d_model", "256", "--num_layers", "2", "--learning_rate", "2e-3"]


def train(folder, *flags):
    run_script("recipes/pretrain_gpt/train.py", *FLAGS, "--output_dir", folder, *flags).ok()
    return read_metrics(folder)


def test_triton_kernels_give_the_pytorch_paths_losses_and_the_cpus(tmp_path):
    losses = train(tmp_path / "triton", "--kernels", "triton", "--sample_tokens", 20)
    assert losses == pytest.approx(train(tmp_path / "torch", "--kernels", "torch", "--sample_tokens", 0), rel=1e-4)
    assert losses[:5] == pytest.approx(train(tmp_path / "cpu", "--device", "cpu", "--stop_after_steps", 5), rel=1e-4)


@pytest.mark.parametrize(
    "flags", ["bfloat16 --compile --activation_checkpointing --profile", "float16 --optimizer adafactor"]
)
def test_sixteen_bit_training_learns_and_resumes(tmp_path, flags):
    for _ in range(2):
        losses = train(tmp_path, "--dtype", *flags.split(), "--stop_after_steps", 10, "--sample_tokens", 5)
    assert len(losses) == 20 and all(map(math.isfinite, losses)) and losses[-1] < losses[0]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_waits_for_the_gpu_once(optimizer):
    config, gpt = load_recipe("pretrain_gpt", "config"), load_recipe("pretrain_gpt", "model")
    settings = parse_flags(
        config.Settings, [*FLAGS, "--dtype", "bfloat16", "--optimizer", optimizer, "--micro_batch_size", "4"]
    )
    mesh = Mesh.from_env("cuda")
    model = gpt.GPT(settings.gpt_config(257), Kernels("triton", mesh.device), torch.bfloat16)
    parallel = data_parallel(model, model.blocks, mesh)
    initialize(model, 0, model.init_std)
    engine = TorchEngine(parallel, build_optimizer(model, settings), settings, mesh)
    waits = []
    for batch in prefetch(TokenData(None).batches(settings.batching(mesh))[0], range(1, 4), mesh.device):
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            engine.accumulate(batch)
            engine.update()
        torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchronizing CUDA operation" in str(warning.message) for warning in caught))
    assert waits[1:] == [1, 1]  # The first step also checks the kernels.

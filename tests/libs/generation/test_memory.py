"""What generating allocated is freed at once, and does not wait for the cyclic collector."""

import gc

import pytest
import torch

from libs.finetuning import FinetuneSettings, build_engine
from libs.generation import Sampling, complete, generate
from libs.kernels import Kernels
from libs.models import CausalLM, Pretrained
from libs.models.lora import Lora, add_lora
from libs.models.weights import weight_reader
from libs.parallel import Mesh
from tests.launch import on_ranks
from tests.tiny_models import save_tiny_model


def tensors_left(folder, layouts):
    mesh, base, left = Mesh.from_env("cpu"), Pretrained(folder), []
    for flags in layouts:
        model = CausalLM(base.config, Kernels("torch"))
        if "lora_rank" in flags:
            add_lora(model, Lora(4, 8, targets=("all-linear",)))
        settings = FinetuneSettings(base_model=str(folder), dtype="float32", **flags)
        build_engine(model, weight_reader(model, base), settings, mesh)
        list(generate(model, [1], mesh, max_new_tokens=2))  # The first call imports modules and fills caches.
        gc.collect()
        gc.disable()
        gc.set_debug(gc.DEBUG_SAVEALL)  # The collector now lists what it finds, and frees nothing.
        try:
            list(complete(model, [[1, 2, 3], [1, 4]], mesh, Sampling(3, temperature=1), num_samples=2))
            next(generate(model, [1, 2], mesh))  # This one is abandoned half-way.
            gc.collect()
            left.append(sum(issubclass(type(each), torch.Tensor) for each in gc.garbage))
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
            gc.enable()
    return left


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_generating_leaves_no_tensor_for_the_collector(tmp_path, family):
    layouts = [{"fsdp": None}, {"fsdp": None, "activation_checkpointing": True, "lora_rank": 4}]
    layouts += [{"fsdp": None, "activation_checkpointing": True, "activation_offload": family == "llama"}]
    assert tensors_left(save_tiny_model(tmp_path, family), layouts) == [0, 0, 0]


def test_nor_does_it_under_fsdp(llama):
    layouts = [{"fsdp": "full_shard", "lora_rank": 4}, {"fsdp": "full_shard", "activation_checkpointing": True}]
    assert on_ranks(2, tensors_left, llama, layouts) == [[0, 0], [0, 0]]

"""The planned memory against the live tensors of real fine-tuning steps, and against the one figure from a GPU."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from libs.data import Batch, Branch, Forest
from libs.finetuning import build_engine
from libs.kernels import Kernels
from libs.models import CausalLM
from libs.models.lora import add_lora
from libs.models.nf4.model import quantize_frozen
from libs.parallel import Mesh
from libs.training.flags.parsing import parse_flags
from libs.training.planning import memory, speed
from libs.training.planning.job import Planner, planned_device
from tests.launch import load_recipe, on_ranks
from tests.tiny_families import family_config
from tests.tiny_models import tiny_config

_SIZES = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 768, "head_dim": 64}
_SEQ_LEN = 512
_QLORA = "--lora_rank 16 --quantize nf4"
_LONG = "--activation_checkpointing --activation_offload"


class LiveTensors(TorchDispatchMode):
    """The most bytes that tensors have held at once. Unlike the heap, this leaves out the scratch space of
    the CPU's matmul library, which a GPU does not have."""

    def __init__(self):
        super().__init__()
        self.bytes, self._storages = 0, weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
                if storage not in self._storages:
                    self._storages.add(storage)
                    if storage.nbytes() >= 2**17:  # Adding up after every small tensor would take most of the time.
                        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self._storages))
        return result


def _config(family):
    if family in ("llama", "qwen3"):
        return tiny_config(family, **_SIZES, num_hidden_layers=4)
    wider = {"linear_key_head_dim": 64, "linear_value_head_dim": 64} if family == "qwen3_5" else {}
    wider |= {"moe_intermediate_size": 256} if family == "glm4_moe" else {}
    return family_config(family, text_only=True, **_SIZES | wider)


def _planned_and_measured(family, flags, seq_len=_SEQ_LEN):
    mesh = Mesh.from_env("cpu")
    flags = f"--device cpu --dtype float32 --seq_len {seq_len} --global_batch_size {2 * mesh.world_size} {flags}"
    settings = parse_flags(load_recipe("sft_llama_fsdp", "config").Settings, flags.split())
    model = CausalLM(_config(family), Kernels("torch"), dtype=settings.compute_dtype, seq_len=seq_len)
    if settings.lora:
        add_lora(model, settings.lora)
    job = Planner(model, planned_device(settings)).job(settings)
    forest = Forest.of([Branch(np.random.default_rng(0).integers(4096, size=seq_len), np.ones(seq_len, bool))])
    batch = Batch([{"forest": forest}] * 2, 2 * seq_len, 2, 2 * seq_len)
    short = Batch([{"forest": Forest.of([Branch(np.arange(8), np.ones(8, bool))])}], 8, 1, 8)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def read(name, slices):
        return 0.02 * torch.randn(shapes[name])[slices]

    with LiveTensors() as peak:
        engine = build_engine(model, quantize_frozen(model, read) if settings.quantize else read, settings, mesh)
        for step in (short, batch):  # The first step only makes the optimizer's state.
            engine.accumulate(step)
            engine.update()
    return memory.peak(job), peak.bytes


def _measure(cases):
    return [_planned_and_measured(*case) for case in cases]


def _slow(nproc, *cases):
    return pytest.param(nproc, cases, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("nproc", "cases"),
    [
        (1, [("llama", ""), ("llama", "--lora_rank 16")]),
        _slow(1, ("qwen3", ""), ("llama", "--activation_checkpointing"), ("llama", "--optimizer adafactor")),
        _slow(1, ("llama", "--dtype bfloat16", 256), ("llama", "--dtype bfloat16 --lora_rank 16", 256)),
        _slow(1, ("llama", _QLORA, 64), ("glm4_moe", _QLORA, 64), ("llama", "--optimizer adamw_8bit", 256)),
        _slow(2, ("llama", _QLORA, 128)),
        _slow(1, ("llama", _LONG, 8192), ("llama", f"{_LONG} {_QLORA}", 8192), ("glm4_moe", _LONG, 4096)),
        _slow(1, ("gemma3", ""), ("qwen3_5", ""), ("lfm2", ""), ("glm4_moe", "")),
        _slow(2, *(("llama", f"--fsdp {name}") for name in ("none", "full_shard", "shard_grad_op", "no_shard"))),
        _slow(2, *(("llama", f"--deepspeed_config zero{stage}") for stage in (1, 2, 3))),
    ],
)
def test_planned_memory_is_what_a_step_allocates(nproc, cases):
    results = on_ranks(nproc, _measure, cases)[0]
    for case, (planned, measured) in zip(cases, results, strict=True):
        print(*case, f"planned {planned / 2**20:.0f} MiB, measured {measured / 2**20:.0f} MiB")
    assert [planned for planned, _ in results] == pytest.approx([measured for _, measured in results], rel=0.15)


def test_the_plan_for_gpt2_is_what_an_h200_measured():
    recipe = load_recipe("pretrain_gpt", "train")
    settings = parse_flags(
        recipe.Settings, ["--config", "gpt2", "--micro_batch_size", "64", "--dry_run", "--plan_gpu", "H200"]
    )
    job = Planner(recipe.GPT(settings.gpt_config(50_304), Kernels("torch")), planned_device(settings)).job(settings)
    # The figures of docs/performance.md, "GPT-2 124M".
    assert memory.peak(job) / 2**30 == pytest.approx(22.4, rel=0.05)
    assert speed.step_seconds(job, 512 * 1024, 1024, passes=8)[0] == pytest.approx(0.929, rel=0.2)

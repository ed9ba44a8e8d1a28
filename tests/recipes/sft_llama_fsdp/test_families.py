"""Each popular model family trains through train.py as in a plain transformers loop, and exports as its base."""

import warnings

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from libs.data import ChatData, ChatOptions
from libs.finetuning import ModelSource
from libs.kernels import Kernels
from libs.models import Pretrained
from tests.launch import read_metrics
from tests.recipes.sft_llama_fsdp.cases import COMMON, call, conversations, train_each, write_records
from tests.tiny_families import FAMILIES, HYBRIDS, load_family, save_family
from tests.tiny_models import assert_near, reference_loss

# With so large an epsilon, Adam's first step subtracts the gradient itself, which can then be read from the export.
EPSILON = 1e7
ONE_STEP = {"learning_rate": EPSILON, "adam_eps": EPSILON, "weight_decay": 0, "grad_clip": 0, "train_steps": 1}
FLAGS = COMMON | ONE_STEP | {"seq_len": 1024}
QUICK = {("qwen3_5", 1, "whole"), ("gemma3", 1, "lora")}
CASES = [(family, ranks, kind) for family in FAMILIES for ranks in (1, 2) for kind in ("whole", "lora")]


def write_chats(folder, family):
    """Mistral's template has a very long default system message, and Gemma 2's allows none."""
    chats = [record["messages"] for record in conversations(COMMON["global_batch_size"])]
    system = [] if family == "gemma2" else [{"role": "system", "content": "Answer in the style of a sailor."}]
    records = [{"messages": system + [message for message in chat if message["role"] != "system"]} for chat in chats]
    return write_records(folder / "chats.jsonl", records)


def load_with_adapter(base, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return PeftModel.from_pretrained(load_family(base), adapter, is_trainable=True).eval()


def assert_takes_the_plain_loops_step(run, model, load, base, data_path):
    """`model` is where `run` started. Afterwards it has the weights with which `run` should have ended."""
    examples = ChatData(ChatOptions(str(data_path), seq_len=FLAGS["seq_len"]), Pretrained(base).tokenizer()).train
    branches = [branch for index in range(len(examples)) for branch in examples[index]]
    loss = reference_loss(model, branches) / sum(branch.trained[1:].sum() for branch in branches)
    loss.backward()
    assert read_metrics(run) == pytest.approx([loss.item()], rel=1e-5)

    exported = load(run)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            step = parameter - exported.get_parameter(name)
            if parameter.grad is None:
                assert not step.any(), name
                continue
            rounding = torch.finfo().eps * parameter.norm()  # Of the subtraction from the weight.
            assert (step - parameter.grad).norm() <= 1e-4 * parameter.grad.norm() + rounding, name
            parameter -= parameter.grad
        ids = torch.arange(3, 43)[None]
        assert_near(exported(ids, use_cache=False).logits, model(ids, use_cache=False).logits, 1e-4)


@pytest.mark.parametrize(
    ("family", "ranks", "kind"), [pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in CASES]
)
def test_a_family_trains_as_in_the_plain_loop_and_exports_as_its_base(tmp_path, family, ranks, kind):
    base, data_path, run = save_family(tmp_path / "base", family), write_chats(tmp_path, family), tmp_path / "run"
    flags = FLAGS | {"base_model": base, "data_path": data_path}
    load = load_family if kind == "whole" else lambda adapter: load_with_adapter(base, adapter)
    start = base
    if kind == "lora":  # A new adapter's B is zero, which leaves A without a gradient. So take a step first.
        start = tmp_path / "start"
        call("train", **flags, lora_rank=4, output_dir=start)
        flags["lora_adapter"] = start
    if ranks == 1:
        call("train", **flags, output_dir=run)
    else:
        train_each([flags | {"output_dir": run, "fsdp": "full_shard"}], ranks)
    model = load(start)
    assert_takes_the_plain_loops_step(run, model, load, base, data_path)

    if ranks == 1:
        trained = ModelSource.open(str(run)).load(Kernels("torch"), torch.float32, FLAGS["seq_len"])
        assert trained.path == ("mixers" if family in HYBRIDS else "forest")
        assert all(mixer.is_delta_net == family.startswith("qwen3") for mixer in trained.mixers)
    if kind == "lora":
        call("export", checkpoint=run, output_dir=tmp_path / "merged", merge=True)
        run, ids = tmp_path / "merged", torch.arange(3, 43)[None]
        assert_near(load_family(run)(ids, use_cache=False).logits, model(ids, use_cache=False).logits, 1e-4)
    assert load_file(run / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert (run / "config.json").read_bytes() == (base / "config.json").read_bytes()


@pytest.mark.slow
def test_the_delta_rule_trains_in_bf16_with_recomputation_and_zero(tmp_path):
    flags = {"base_model": save_family(tmp_path / "base", "qwen3_5"), "data_path": write_chats(tmp_path, "qwen3_5")}
    flags |= {"train_steps": 2, "seq_len": 1024}
    call("train", **COMMON | flags, output_dir=tmp_path / "fp32")
    engines = {"fsdp": {"activation_checkpointing": True}, "zero": {"deepspeed_config": "zero3"}}
    train_each([flags | how | {"dtype": "bfloat16", "output_dir": tmp_path / name} for name, how in engines.items()], 2)
    for name in engines:
        for key in ("loss", "grad_norm"):
            assert read_metrics(tmp_path / name, key) == pytest.approx(read_metrics(tmp_path / "fp32", key), rel=0.05)

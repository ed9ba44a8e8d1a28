"""A mixture of experts with the balance loss takes the plain loop's steps on every engine, whole and with LoRA."""

import pytest
import torch
from peft import PeftModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from libs.data import Branch
from libs.errors import UserError
from tests.launch import read_metrics
from tests.recipes.sft_llama_fsdp import cases
from tests.recipes.sft_llama_fsdp.cases import BATCH, COMMON, call, conversations, encode, train_each, write_records
from tests.tiny_models import assert_near, load_reference, save_tiny_model
from tests.tiny_moe import reference_balance, save_tiny_moe

RECORDS = conversations(7)  # The second step has one example, so one rank runs only padding.
WEIGHT = 0.05
FAMILIES = {"deepseek_v3": {}, "gpt_oss": {"num_local_experts": 4, "head_dim": 8, "swiglu_limit": 1.0}}
LORA = {"lora_rank": 2, "lora_targets": "all-linear,experts"}
RECOMPUTED = {"activation_checkpointing": True}
slow = pytest.mark.slow


def branch_of(record):
    """The template's newline after the last stop token is not part of an example, so it is not routed either."""
    ids, trained = encode(record)
    return Branch(ids[:-1], trained[:-1])


def plain_loop(model):
    """Trains `model`, and returns each step's loss, balance loss and gradient norm."""
    history = {"loss": [], "balance_loss": []}

    def objective(model, records):
        balance = reference_balance(model, [branch_of(record) for record in records])
        terms = {"loss": cases.mean_loss(model, records), "balance_loss": WEIGHT * balance / len(records)}
        for name, value in terms.items():
            history[name].append(value.item())
        return sum(terms.values())

    return cases.train_reference(model, RECORDS, loss_of=objective) | history


@pytest.mark.parametrize(
    ("family", "ranks", "layouts"),
    [
        ("deepseek_v3", 2, [{"fsdp": "full_shard"} | RECOMPUTED]),
        *(
            pytest.param(family, ranks, layouts, marks=slow)
            for family in FAMILIES
            for ranks, layouts in [
                (1, [{"micro_batch_size": BATCH, "share_prefixes": False}, {"micro_batch_size": 1}]),
                (2, [{"fsdp": "none"}, {"fsdp": "full_shard"}]),
                (2, [{"deepspeed_config": "zero2"}, {"deepspeed_config": "zero3"} | RECOMPUTED]),
            ]
        ),
    ],
)
def test_every_engine_takes_the_plain_loops_steps(tmp_path, family, ranks, layouts):
    base = save_tiny_moe(tmp_path / "base", family, num_hidden_layers=2, **FAMILIES[family])
    flags = COMMON | {"base_model": base, "data_path": write_records(tmp_path / "chats.jsonl", RECORDS)}
    call("train", **flags, **LORA, train_steps=1, output_dir=tmp_path / "start")  # After this, no factor is zero.
    flags |= {"balance_loss_weight": WEIGHT, "num_epochs": 1}
    kinds = {"whole": {}, "lora": {"lora_adapter": tmp_path / "start"}}
    runs = {(kind, index): flags | kinds[kind] | layout for kind in kinds for index, layout in enumerate(layouts)}
    train_each([run | {"output_dir": tmp_path / f"{kind}{index}"} for (kind, index), run in runs.items()], ranks)

    def load(kind, folder):
        if kind == "whole":
            return load_reference(folder)
        return PeftModel.from_pretrained(load_reference(base), folder, is_trainable=True)

    for kind, start in (("whole", base), ("lora", tmp_path / "start")):
        reference, ids = load(kind, start), torch.arange(3, 43)[None]
        expected = plain_loop(reference)
        for run in (tmp_path / f"{kind}{index}" for index in range(len(layouts))):
            for name, values in expected.items():
                assert read_metrics(run, name) == pytest.approx(values, rel=1e-5), (run.name, name)
            assert_near(load(kind, run)(ids).logits, reference(ids).logits, 1e-4, run.name)


def test_auto_takes_the_configs_weight_and_a_dense_model_is_refused(tmp_path):
    base = save_tiny_moe(tmp_path / "base", "mixtral", num_hidden_layers=2, router_aux_loss_coef=0.3)
    flags = COMMON | {"data_path": write_records(tmp_path / "chats.jsonl", RECORDS[:1]), "train_steps": 1}
    call("train", **flags, base_model=base, balance_loss_weight="auto", output_dir=tmp_path / "run")
    # For one layer and one example, this is transformers' own auxiliary loss. Over layers, it is their mean.
    layers = load_reference(base)(torch.tensor([branch_of(RECORDS[0]).ids]), output_router_logits=True).router_logits
    expected = 0.3 * sum(load_balancing_loss_func((logits,), 8, 2).item() for logits in layers) / len(layers)
    assert read_metrics(tmp_path / "run", "balance_loss") == pytest.approx([expected], rel=1e-5)

    with pytest.raises(UserError, match="--balance_loss_weight would have no effect"):
        dense = save_tiny_model(tmp_path / "dense")
        call("train", **flags, base_model=dense, balance_loss_weight=0.1, output_dir=tmp_path / "refused")

import json

import pytest
import torch

from libs.errors import UserError
from libs.parallel import Mesh
from libs.training import TrainSettings
from libs.training.zero.config import zero_config

# As the Hugging Face Trainer's documentation has people write it.
ALL_AUTO = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 12},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {"type": "WarmupLR", "params": dict.fromkeys(["warmup_min_lr", "warmup_num_steps"], "auto")},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none"},
        "reduce_bucket_size": "auto",
    },
    **dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping", "train_batch_size"], "auto"),
}
FLAGS = {"dtype": "bfloat16", "lr_scheduler": "constant", "grad_clip": 0.3, "global_batch_size": 8}


@pytest.fixture
def resolve(tmp_path):
    def resolve(config, encoding="utf-8", **flags):
        (tmp_path / "zero.json").write_text(json.dumps(config), encoding)
        return zero_config(tmp_path / "zero.json", TrainSettings(**FLAGS | flags), Mesh(torch.device("cpu")))

    return resolve


@pytest.mark.parametrize("config", [ALL_AUTO, {"zero_optimization": {"stage": 2}}])
def test_flags_fill_what_is_auto_or_left_out(resolve, config):
    found = resolve(config)
    assert (found["gradient_clipping"], found["bf16"]["enabled"], found["fp16"]["enabled"]) == (0.3, True, False)
    assert '"auto"' not in json.dumps(found)


def test_what_only_the_file_can_say_is_kept(resolve):
    found = resolve(ALL_AUTO)
    assert found["fp16"]["initial_scale_power"] == 12
    assert found["zero_optimization"] == {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": False}}


def test_letter_case_quotes_and_encoding_do_not_matter(resolve):
    loose = {"Zero_Optimization": {"Stage": "2"}, "BF16": {"enabled": "True"}, "gradient_clipping": " AUTO", "_note": 1}
    assert resolve(loose, "utf-16") == resolve({"zero_optimization": {"stage": 2}})


def test_values_that_agree_with_the_flags_are_accepted(resolve):
    same = {"gradient_clipping": 0.3, "train_batch_size": 8, "gradient_accumulation_steps": 4}
    same["optimizer"] = {"type": "Adam", "params": {"lr": 3e-4, "betas": [0.9, 0.95]}}
    assert resolve(ALL_AUTO | same, micro_batch_size=2) == resolve(ALL_AUTO, micro_batch_size=2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"gradient_clipping": 1.0}, "gradient_clipping is 1.0, but --grad_clip is 0.3"),
        ({"gradient_clipping": "high"}, "must be a number"),
        ({"train_batch_size": 16}, "train_batch_size is 16, but --global_batch_size is 8"),
        ({"train_micro_batch_size_per_gpu": 2}, "--micro_batch_size is 1"),
        ({"gradient_accumulation_steps": 2}, "gradient_accumulation_steps is 2, but .* makes 8"),
        ({"fp16": {"enabled": True}}, "fp16.enabled is true, but --dtype is bfloat16"),
        ({"bf16": {"enabled": False}}, "bf16.enabled is false"),
        ({"bf16": True}, "must be an object"),
        ({"optimizer": {"type": "Lamb"}}, "AdamW only"),
        ({"optimizer": {"params": {"lr": 1}}}, "optimizer.params.lr is 1, but --learning_rate"),
        ({"optimizer": {"params": {"betas": [0.9, 0.999]}}}, "--adam_beta2 is 0.95"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "Pass --lr_scheduler linear"),
        ({"scheduler": {"params": {"warmup_num_steps": 5}}}, "--warmup_steps is 0"),
        ({"scheduler": {"params": {"warmup_type": "log"}}}, "warm-up is linear"),
        ({"gradient_cliping": 0.3}, "Write gradient_clipping"),
        ({"data_types": {"buffer_dtype": "bf16"}}, "buffer_dtype would round"),
        ({"amp": {"enabled": True}}, '"amp" is not supported'),
        ({"zero_optimization": {}}, "stage is missing"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "nvme is not supported"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_gradients": True}}, "zero_quantized_gradients"),
    ],
)
def test_a_conflict_is_refused_by_name(resolve, change, cause):
    with pytest.raises(UserError, match=rf"zero\.json: .*{cause}"):
        resolve(ALL_AUTO | change)


def test_zero_takes_adamw_only(resolve):
    with pytest.raises(UserError, match="--optimizer muon"):
        resolve(ALL_AUTO, optimizer="muon")


def test_a_section_without_effect_gets_one_warning_however_often_the_file_is_read(resolve, caplog):
    for rows in (1, 2):
        resolve(ALL_AUTO | {"wandb": {"enabled": True}}, micro_batch_size=rows)
    assert caplog.text.count("wandb has no effect. Use --wandb_project.") == 1

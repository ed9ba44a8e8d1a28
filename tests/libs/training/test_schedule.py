import pytest
import torch
from transformers import get_scheduler

from libs.errors import UserError
from libs.training import Schedule, TrainSettings


@pytest.mark.parametrize(
    ("flags", "name", "options"),
    [
        ({"lr_scheduler": "constant"}, "constant_with_warmup", {}),
        ({"lr_scheduler": "linear"}, "linear", {}),
        ({"lr_scheduler": "cosine"}, "cosine", {}),
        ({"lr_scheduler": "cosine", "min_lr_ratio": 0.1}, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        (
            {"lr_scheduler": "wsd", "decay_steps": 7},
            "warmup_stable_decay",
            {"num_decay_steps": 7, "decay_type": "linear"},
        ),
        (
            {"lr_scheduler": "wsd", "decay_ratio": 0.4},
            "warmup_stable_decay",
            {"num_decay_steps": 12, "decay_type": "linear"},
        ),
    ],
)
def test_each_schedule_is_transformers_own(flags, name, options):
    theirs = get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), 4, 30, options).lr_lambdas[0]
    ours = Schedule.of(TrainSettings(warmup_ratio=0.15, **flags), 30)
    assert [ours(step) for step in range(1, 31)] == pytest.approx([theirs(done) for done in range(30)])


def test_a_decay_longer_than_the_run_is_refused():
    with pytest.raises(UserError, match="at most 8"):
        Schedule.of(TrainSettings(lr_scheduler="wsd", decay_steps=9, warmup_steps=2), 10)

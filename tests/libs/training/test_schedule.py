from itertools import pairwise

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


@pytest.mark.parametrize(
    ("flags", "step", "longer"),
    [
        ({"lr_scheduler": "wsd", "warmup_ratio": 0.1}, 80, 2000),  # It would be warming up again.
        ({"lr_scheduler": "wsd", "decay_ratio": 0.5}, 50, 70),  # It would be halfway through its decay.
        ({"lr_scheduler": "cosine", "warmup_steps": 20}, 100, 400),  # It would go from 0 to near the peak.
        ({"lr_scheduler": "linear", "warmup_steps": 20}, 10, 400),
    ],
)
def test_a_branch_has_no_jump_in_its_rate_and_ends_on_its_own_curve(flags, step, longer):
    settings = TrainSettings(**flags)
    first, branch, plain = (Schedule.of(settings, steps) for steps in (100, longer, longer))
    branch.continue_from(step, first(step), 1.0)
    rates = [first(step), *map(branch, range(step + 1, longer + 1))]
    assert max(abs(after - before) for before, after in pairwise(rates)) <= 0.0501
    assert 0 <= min(rates) <= max(rates) <= 1 + 1e-9 and rates[-1] == pytest.approx(plain(longer), abs=0.03)


@pytest.mark.parametrize(("factor", "peak_ratio"), [(1.0, 3.0), (1.0, 0.5), (0.5, 2.0)])
def test_a_branch_keeps_the_change_of_rate_that_was_asked_for(factor, peak_ratio):
    branch = Schedule.of(TrainSettings(lr_scheduler="constant"), 100)
    branch.continue_from(50, factor, peak_ratio)
    assert branch(51) == 1

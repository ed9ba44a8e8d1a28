import contextlib

import pytest
import torch

from benchmarks.esft import deepseek_config, ladle_deepseek, transformers_deepseek


def first_losses(side, *args, steps=3):
    losses = []

    def report(loss):
        losses.append(float(loss))
        if len(losses) == steps:
            raise InterruptedError

    with contextlib.suppress(InterruptedError):
        side(*args, report)
    return losses


@pytest.mark.gpu
def test_steps_at_deepseek_v2_lite_sizes_lower_the_loss_as_transformers_does(monkeypatch):
    monkeypatch.setattr("benchmarks.esft._LEARNING_RATE", 5e-4)  # Large enough to show in the peer's bfloat16 weights.
    ids = torch.randint(102400, (1, 4, 1024), generator=torch.Generator().manual_seed(0))
    arguments = deepseek_config(layers=3), ids, torch.device("cuda")
    ours, theirs = (first_losses(side, *arguments) for side in (ladle_deepseek, transformers_deepseek))
    assert ours[0] == pytest.approx(theirs[0], rel=1e-3)
    assert ours[0] - ours[-1] == pytest.approx(theirs[0] - theirs[-1], rel=0.1)
    assert ours[0] > ours[1] > ours[2]

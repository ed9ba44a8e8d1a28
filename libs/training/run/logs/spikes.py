"""Noticing a spike in the training loss."""

import logging
from collections import deque
from statistics import median
from typing import Any

logger = logging.getLogger(__name__)

_WINDOW, _FEWEST = 50, 20
# A spike exceeds the recent median by both of these: a share of that median, and a number of median deviations.
_SHARE, _DEVIATIONS = 0.15, 10


class Spikes:
    """`stored` is the `run_state` of the checkpoint that the run continues from."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self._steps: list[int] = list(stored.get("spikes", ()))
        self._recent = deque(stored.get("recent_losses", ()), _WINDOW)

    def add(self, step: int, loss: float) -> None:
        if len(self._recent) >= _FEWEST and not (self._steps and step - self._steps[-1] < _WINDOW):
            usual = median(self._recent)
            if loss - usual > max(_SHARE * usual, _DEVIATIONS * median(abs(one - usual) for one in self._recent)):
                self._steps.append(step)
                logger.warning(
                    f"Loss spike at step {step}: {loss:.3f}, after about {usual:.3f}. Any last checkpoint before it is "
                    f"kept. inspect_data.py --step {step} shows its data. To go back and leave that out, stop the run, "
                    f"and run the same command with --skip_steps {step}."
                )
        self._recent.append(loss)

    def state(self) -> dict[str, Any]:
        return {"spikes": list(self._steps), "recent_losses": list(self._recent)}

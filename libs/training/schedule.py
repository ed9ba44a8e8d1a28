"""Learning-rate schedules, as factors on each parameter group's own rate."""

import math
from dataclasses import dataclass

from libs.errors import UserError
from libs.training.flags.settings import TrainSettings


@dataclass
class Schedule:
    """A linear rise from 0, then a constant or a decay. It depends on the step alone, so resuming cannot shift it."""

    kind: str
    total_steps: int
    warmup_steps: int = 0
    decay_steps: int = 0
    """The decay covers this many steps, at the end."""
    min_ratio: float = 0.0
    bridge: tuple[int, int, float] = (0, 1, 0.0)
    """From the first of these steps to the second, the gap that `continue_from` found fades to nothing."""

    @classmethod
    def of(cls, settings: TrainSettings, total_steps: int) -> "Schedule":
        warmup = settings.warmup_steps or int(total_steps * (settings.warmup_ratio or 0))
        decay = 0 if settings.lr_scheduler == "constant" else max(0, total_steps - warmup)
        if settings.lr_scheduler == "wsd":
            if (settings.decay_steps or 0) > decay:
                raise UserError(
                    f"--decay_steps {settings.decay_steps} and {warmup} warm-up steps do not fit in the run's "
                    f"{total_steps} steps. Use at most {decay}."
                )
            share = round(total_steps * settings.decay_ratio) if settings.decay_ratio else total_steps // 5
            decay = settings.decay_steps or min(decay, share)
        return cls(settings.lr_scheduler, total_steps, warmup, decay, settings.min_lr_ratio)

    @property
    def last_stable_step(self) -> int | None:
        """The last step before wsd's decay: the checkpoint from which a longer run goes on at full rate."""
        return self.total_steps - self.decay_steps if self.kind == "wsd" else None

    def continue_from(self, step: int, factor: float, peak_ratio: float) -> None:
        """Start without a jump from another run, whose factor at `step` was `factor`, and join this curve later.

        `peak_ratio` is that run's peak rate over this one's. A jump as far as the user has changed the peak stays.
        """
        own, left = self._curve(step), self.total_steps - step
        low, high = sorted((factor, factor * peak_ratio))
        gap = min(max(own, low), high) - own
        if gap < 0:  # The other run had decayed further, so warm up again.
            steps = max(1, min(max(self.warmup_steps, left // 10), left // 2))
        else:  # This curve is still warming up, or its decay has begun already.
            steps = 1 + (min(self.warmup_steps - step, left) if step <= self.warmup_steps else left)
        self.bridge = step, step + steps, gap

    def __call__(self, step: int) -> float:
        """The factor for `step`, counted from 1."""
        first, last, gap = self.bridge
        return self._curve(step) + gap * max(0, last - step) / (last - first)

    def _curve(self, step: int) -> float:
        done = step - 1
        if done < self.warmup_steps:
            return done / self.warmup_steps
        progress = max(0, done - (self.total_steps - self.decay_steps)) / max(1, self.decay_steps)
        left = (1 + math.cos(math.pi * progress)) / 2 if self.kind == "cosine" else 1 - progress
        return self.min_ratio + (1 - self.min_ratio) * left

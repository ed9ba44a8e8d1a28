"""Which steps a run trains, and what is due after each. What falls on a skipped step is due after the next one."""

from collections.abc import Iterator

from libs.errors import UserError
from libs.training.flags.settings import TrainSettings
from libs.training.schedule import Schedule


class Timetable:
    def __init__(self, settings: TrainSettings, schedule: Schedule) -> None:
        self.schedule, self.last_step = schedule, schedule.total_steps
        self._settings, self._skipped = settings, settings.skipped_steps
        if max(self._skipped, default=0) >= self.last_step:
            raise UserError(f"--skip_steps must end before the run's last step, which is {self.last_step}.")
        self.stable_step = schedule.last_stable_step and self._trained_before(schedule.last_stable_step + 1)
        """The last step that is trained before wsd's decay."""

    def after(self, step: int) -> Iterator[int]:
        """The steps that are left to train after `step`."""
        return (later for later in range(step + 1, self.last_step + 1) if later not in self._skipped)

    def is_due(self, step: int, interval: int) -> bool:
        return step == self.last_step or self._reaches_multiple(step, interval)

    def is_kept(self, step: int) -> bool:
        return self._reaches_multiple(step, self._settings.keep_every)

    def is_saved(self, step: int) -> bool:
        return self.is_due(step, self._settings.save_interval) or step == self.stable_step or self.is_kept(step)

    def _reaches_multiple(self, step: int, interval: int | None) -> bool:
        return step // interval > self._trained_before(step) // interval if interval else False

    def _trained_before(self, step: int) -> int:
        return next(earlier for earlier in range(step - 1, -2, -1) if earlier not in self._skipped)

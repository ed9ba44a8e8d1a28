"""Turning a signal into a request to stop at the end of the step."""

import os
import signal
import threading
from types import FrameType
from typing import Any


class StopSignals:
    """Signals that only set `received`, for the loop to act on."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._previous: dict[signal.Signals, Any] = {}
        self._speaks = False

    def catch_warning(self) -> None:
        """Slurm's warning may come while the model loads. The job must then still end as one to requeue."""
        self._catch(signal.SIGUSR1)

    def catch_all(self, speaks: bool) -> None:
        """Until there are steps to save, SIGTERM and Ctrl-C end the process as they usually do."""
        self._speaks = speaks
        self._catch(signal.SIGTERM, signal.SIGINT)

    def _catch(self, *numbers: signal.Signals) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous |= {number: signal.signal(number, self._handle) for number in numbers}

    def restore(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._previous = {}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # torchrun passes a second Ctrl-C on as SIGTERM, so any signal after a Ctrl-C counts as one.
        if self.received == signal.SIGINT:
            os.write(2, b"\x1b[?25h\n" if os.isatty(2) else b"")  # The progress bar had hidden the cursor.
            os._exit(128 + signal.SIGINT)
        self.received = signal.Signals(number)
        if self._speaks and number == signal.SIGINT:
            os.write(2, b"\nSaving after this step. Ctrl-C again exits at once.\n")

"""Turning a signal into a request to stop at the end of the step."""

import os
import signal
import threading
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class StopSignals:
    """While installed, SIGTERM, SIGUSR1 and a first Ctrl-C only set `received`."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def install(self, speaks: bool) -> None:
        self._speaks = speaks
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in _SIGNALS}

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

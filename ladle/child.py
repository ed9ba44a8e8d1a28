"""Runs `ladle run` in a child process for a Python caller, and shows its output there.

Whatever the run holds (memory, CUDA, locks, threads, signal handlers, the recipe's modules) ends with that process.
"""

import html
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from ladle.recipes import IN_CHECKOUT, ROOT
from libs.caller import FACTS_VARIABLE, PROGRESS_VARIABLE
from libs.errors import UserError

_PROGRESS_LINE = re.compile(r"step (\d+)/(\d+)  ")


def run_child(words: Sequence[str], scratch: Path) -> dict[str, str]:
    """Returns what the child told its caller, or raises its error. It can import the modules in `scratch`."""
    told, log = scratch / "told.jsonl", scratch / "output"
    told.touch()
    folders = filter(None, [str(ROOT) if IN_CHECKOUT else None, str(scratch), os.environ.get("PYTHONPATH")])
    variables = {FACTS_VARIABLE: str(told), "PYTHONPATH": os.pathsep.join(folders), "PYTHONUNBUFFERED": "1"}
    # A file and not a pipe, so that the child can still log and save after this process has been killed.
    with log.open("ab") as writer, log.open("rb") as reader:
        output = _Output(reader)
        variables |= {PROGRESS_VARIABLE: "0.5"} if output.in_notebook else {}
        sink = None if sys.stderr.isatty() else writer  # On a terminal, the child draws its own bar.
        command = [sys.executable, "-P", "-m", "ladle", "run", *words]
        # In its own session the child hears Ctrl-C only from us. A second one would end it without saving.
        child = subprocess.Popen(
            command, env=os.environ | variables, stdin=subprocess.PIPE, stdout=sink, stderr=sink, start_new_session=True
        )
        try:
            output.follow(child)
        except BaseException:
            child.send_signal(signal.SIGINT)
            output.follow(child)
            raise
        finally:
            child.communicate()  # This closes its standard input, which ends it after a second Ctrl-C.

    facts = {name: fact for line in told.read_text().splitlines() for name, fact in json.loads(line).items()}
    if child.returncode == 2 and "error" in facts:
        raise UserError(facts["error"].removeprefix("error: "))
    if child.returncode:
        hint = " The system does that when it runs out of memory." if child.returncode == -signal.SIGKILL else ""
        ending = f"was killed by signal {-child.returncode}." if child.returncode < 0 else "failed."
        raise RuntimeError(f"{words[0]} {ending}{hint}\n{facts.get('error', 'Its output is above.')}")
    return facts


class _Output:
    """Copies the child's lines to standard error. A notebook gets them as plain output, with one progress bar."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._unfinished = file, b""
        self._bar: Any = None
        self.in_notebook = "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")

    def follow(self, child: subprocess.Popen[bytes]) -> None:
        running = True
        while running:
            time.sleep(0.1)
            running = child.poll() is None
            lines = (self._unfinished + self._file.read()).splitlines(keepends=True)
            self._unfinished = lines.pop() if running and lines and not lines[-1].endswith(b"\n") else b""
            for line in lines:
                self._show(line.decode(errors="replace"))

    def _show(self, line: str) -> None:
        if not (self.in_notebook and (step := _PROGRESS_LINE.match(line))):
            print(line, end="", file=sys.stdout if self.in_notebook else sys.stderr, flush=True)
            return
        from IPython.display import display

        bar = f'<progress value="{step[1]}" max="{step[2]}"></progress> <code>{html.escape(line.strip())}</code>'
        forms = {"text/plain": line.strip(), "text/html": bar}
        if self._bar:
            self._bar.update(forms, raw=True)
        else:
            self._bar = display(forms, raw=True, display_id=True)

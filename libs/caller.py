"""A script's side of `ladle.train`, which runs the script in a child process. Under the command, this does nothing."""

import json
import os
import signal
import stat
import sys
import threading

FACTS_VARIABLE = "LADLE_CALLER"
"""Names a file to which the script appends what its caller needs to know, as JSON lines."""
PROGRESS_VARIABLE = "LADLE_PROGRESS_SECONDS"


def tell_caller(**facts: str) -> bool:
    """Returns whether there is a caller to tell."""
    if path := os.environ.get(FACTS_VARIABLE):
        with open(path, "a") as file:
            file.write(json.dumps(facts) + "\n")
    return bool(path)


def show_error(message: str) -> None:
    """Hand the message to the caller, which raises it, or else print it."""
    if not tell_caller(error=message):
        print(message, file=sys.stderr, flush=True)


def stop_with_caller() -> None:
    """Save and exit if the caller dies, as when a notebook's kernel restarts. Our standard input then closes."""

    def watch(pipe: int) -> None:
        os.read(pipe, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    if FACTS_VARIABLE in os.environ and stat.S_ISFIFO(os.fstat(0).st_mode):
        threading.Thread(target=watch, args=(os.dup(0),), name="caller", daemon=True).start()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Code that asks for input must not wait on that pipe.

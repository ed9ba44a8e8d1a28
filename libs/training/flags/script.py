"""A script's entry point: it parses the flags, sets up logging, and turns errors into short messages.

When several ranks run, the user sees one message: the first error, and not the broken connections that follow it.
"""

import atexit
import gc
import logging
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

from libs.arguments import HELP_FLAGS
from libs.caller import show_error, stop_with_caller
from libs.errors import UserError, error_report, explain, printable
from libs.parallel import launched_world_size
from libs.training.flags.help import help_text
from libs.training.flags.parsing import Flags, parse_flags

F = TypeVar("F", bound=Flags)

FIRST_ERROR = "first-error"
"""The key, in the ranks' store, under which the first rank to fail leaves its number."""

# torchrun kills all ranks as soon as one fails. So the other ranks wait this long for one rank to print the error.
_QUIET_EXIT_SECONDS = 1.0
_SLOWEST_IMPORT_SECONDS = 15.0

_WAYS_TO_SAVE_MEMORY = (
    "Lower --micro_batch_size (the result stays the same), add --activation_checkpointing, use "
    "--dtype bfloat16, or shard the model over more ranks. In fine-tuning, --activation_offload, --lora_rank 16 and "
    "--quantize nf4 save more. --dry_run estimates the memory that a setting needs."
)


def main(
    function: Callable[[F], object], flags: type[F], argv: Sequence[str] | None = None, *, name: str | None = None
) -> None:
    """Parse the command line into an instance of `flags`, and call `function` with it.

    A problem that the user can fix is printed as one message, and the exit status is 2. `--help` shows the docstring of
    `function`'s file, and calls the script `name` if that is given.
    """
    argv = sys.argv[1:] if argv is None else argv
    prints = int(os.environ.get("LOCAL_RANK", 0)) == 0
    _start_log(function)
    stop_with_caller()
    # torch's modules are never freed, so keep the garbage collector from scanning them. That saves seconds.
    gc.freeze()
    atexit.register(_skip_last_collection)
    try:
        if HELP_FLAGS & set(argv):
            text = help_text(flags, argv, name or Path(sys.argv[0]).name, function.__globals__.get("__doc__") or "")
            if prints:
                signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly when piped into `head`.
                print(text)
            return
        settings = parse_flags(flags, argv, launched_world_size())
    except UserError as error:
        if not prints:  # All ranks find the same error. Exit with 0, so that torchrun lets the first rank print it.
            return
        _fail(f"error: {error}", 2)

    try:
        function(settings)
    except (Exception, KeyboardInterrupt) as error:
        if is_out_of_memory(error):  # `Run` adds a note with flags that would help this job.
            notes = getattr(error, "__notes__", None)
            _fail(f"error: out of memory. {notes[-1] if notes else _WAYS_TO_SAVE_MEMORY}", 2)
        if known := explain(error):
            _fail(*known)
        if system := re.search(r"I/O error: (.*) \(os error \d+\)", str(error)):  # The wording of safetensors.
            _fail(f"error: a model file could not be read or written: {system[1]}.", 2)
        _exit(printable(traceback.format_exc().rstrip()), 1)
    except SystemExit as stop:
        if stop.code:
            raise
    if dist.is_initialized():
        # Do this only after success: destroying a process group hangs if one of its ranks has failed.
        dist.all_reduce(torch.zeros(1, device="cpu" if "gloo" in dist.get_backend() else "cuda"))
        dist.destroy_process_group()


def is_out_of_memory(error: BaseException | None) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def claim_first_error() -> bool:
    """Whether this rank is the first to fail, and so should print the error. A second call gives the same answer."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return True
    try:
        rank = str(dist.get_rank())
        return dist.distributed_c10d._get_default_store().compare_set(FIRST_ERROR, "", rank).decode() == rank
    except dist.DistError:  # Rank 0 holds the store, so it has already printed its error and exited.
        return False


def _skip_last_collection() -> None:
    """That saves a second. But a newer Triton prints a page of leaks at exit unless its objects were collected."""
    triton = TorchVersion(getattr(sys.modules.get("triton"), "__version__", "0"))
    gc.unfreeze() if triton >= "3.8" else gc.freeze()


def _fail(message: str, status: int) -> NoReturn:
    _exit(error_report(message), status)


def _exit(message: str, status: int) -> NoReturn:
    if launched_world_size() == 1:
        show_error(message)
        raise SystemExit(status)
    if not dist.is_initialized() and int(os.environ.get("LOCAL_RANK", 0)):
        # There is no process group yet. If the first rank has the same error, it prints it and torchrun ends this wait.
        time.sleep(_SLOWEST_IMPORT_SECONDS if "TORCHELASTIC_RUN_ID" in os.environ else _QUIET_EXIT_SECONDS)
    if claim_first_error():
        show_error(message)
    else:
        time.sleep(_QUIET_EXIT_SECONDS)
    sys.stdout.flush()
    os._exit(status)  # A normal exit would wait for collectives that the other ranks will never join.


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up for each message, because the progress bar replaces it while the bar is shown.
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def _start_log(function: Callable[..., object]) -> None:
    """Send the log messages of Ladle and of the recipe's files to standard error. Only rank 0 logs, except errors."""
    script = Path(function.__code__.co_filename)
    siblings = [file.stem for file in script.parent.glob("*.py")]
    for name in {"libs", function.__module__, *siblings}:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_StandardError()], False
        logger.setLevel(logging.INFO if int(os.environ.get("RANK", 0)) == 0 else logging.ERROR)

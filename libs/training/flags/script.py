"""A script's entry point: its flags, its log, and how it ends when something is wrong.

However many ranks there are, the user sees one message: the first error, not the broken connections after it.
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

from libs.errors import UserError
from libs.parallel import launched_world_size
from libs.training.flags.help import HELP_FLAGS, help_text
from libs.training.flags.parsing import Flags, parse_flags

F = TypeVar("F", bound=Flags)

# torchrun ends every rank as soon as one has failed, so the quiet ranks must outlive the one that speaks.
_QUIET_EXIT_SECONDS = 1.0
_SLOWEST_IMPORT_SECONDS = 15.0

_OUT_OF_MEMORY = (
    "out of memory. Lower --micro_batch_size (the result stays the same), add --activation_checkpointing, use "
    "--dtype bfloat16, or shard the model over more ranks. --dry_run estimates the memory that a setting needs."
)


def main(function: Callable[[F], object], flags: type[F], argv: Sequence[str] | None = None) -> None:
    """Call `function` with the settings on the command line. A fault that the user can fix exits with 2."""
    argv = sys.argv[1:] if argv is None else argv
    speaks = int(os.environ.get("LOCAL_RANK", 0)) == 0
    _start_log(function)
    # torch's modules never become garbage. Searching them costs a short run seconds.
    gc.freeze()
    atexit.register(gc.freeze)
    try:
        if set(HELP_FLAGS) & set(argv):
            text = help_text(flags, argv, Path(sys.argv[0]).name, function.__globals__.get("__doc__") or "")
            if speaks:
                signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly when piped into `head`.
                print(text)
            return
        settings = parse_flags(flags, argv, launched_world_size())
    except UserError as error:
        if not speaks:  # Every rank finds the same fault. Leaving with 0 lets the first one finish saying so.
            return
        _fail(f"error: {error}", 2)

    try:
        function(settings)
    except UserError as error:
        _fail(f"error: {error}", 2)
    except KeyboardInterrupt:
        _fail("interrupted", 130)
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            _fail(f"error: {_OUT_OF_MEMORY}", 2)
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            _fail(f"error: {error.filename or 'a file'}: {error.strerror}.", 2)
        if system := re.search(r"I/O error: (.*) \(os error \d+\)", str(error)):  # How safetensors reports one.
            _fail(f"error: a model file could not be read or written: {system[1]}.", 2)
        _fail(traceback.format_exc().rstrip(), 1)
    except SystemExit as stop:
        if stop.code:
            raise
    if dist.is_initialized():
        # Only after success: tearing down a group with a failed rank in it hangs.
        dist.all_reduce(torch.zeros(1, device="cpu" if "gloo" in dist.get_backend() else "cuda"))
        dist.destroy_process_group()


def claim_first_error() -> bool:
    """Whether this rank is the first to fail. Asking again gives the same answer."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return True
    try:
        rank = str(dist.get_rank())
        return dist.distributed_c10d._get_default_store().compare_set("first-error", "", rank).decode() == rank
    except dist.DistError:  # The store went with rank 0, which has spoken.
        return False


def _fail(message: str, status: int) -> NoReturn:
    if launched_world_size() == 1:
        print(message, file=sys.stderr)
        raise SystemExit(status)
    if not dist.is_initialized() and int(os.environ.get("LOCAL_RANK", 0)):
        # The ranks have not met. If the first has the same fault, the launcher ends this wait.
        time.sleep(_SLOWEST_IMPORT_SECONDS if "TORCHELASTIC_RUN_ID" in os.environ else _QUIET_EXIT_SECONDS)
    if claim_first_error():
        print(message, file=sys.stderr, flush=True)
    else:
        time.sleep(_QUIET_EXIT_SECONDS)
    sys.stdout.flush()
    os._exit(status)  # An orderly exit would wait for collectives that the other ranks never join.


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since the progress bar replaces the stream while it is drawn.
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def _start_log(function: Callable[..., object]) -> None:
    """Ladle's and the recipe's messages go to standard error, from rank 0 alone."""
    script = Path(function.__code__.co_filename)
    siblings = [file.stem for file in script.parent.glob("*.py")]
    for name in {"libs", function.__module__, *siblings}:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_StandardError()], False
        logger.setLevel(logging.INFO if int(os.environ.get("RANK", 0)) == 0 else logging.ERROR)

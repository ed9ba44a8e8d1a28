"""Starts a recipe's script for `ladle run`: in place of this process, or on several ranks under torchrun.

torchrun treats a signal as a failure. It kills ranks that are still saving after 30 seconds, and prints a traceback. So
this launcher catches the stop signals itself and forwards them to the ranks. The ranks take as long as they need to
save and exit with status 0, and torchrun sees a job that ended normally.
"""

import contextlib
import logging
import os
import pkgutil
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import NoReturn

from ladle.recipes import IN_CHECKOUT, ROOT
from libs.arguments import HELP_FLAGS
from libs.caller import show_error
from libs.errors import UserError

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_JOINS_RANKS = re.compile(rb"Mesh\.from_env|init_process_group")


def launch(script: Path, flags: Sequence[str], nproc: int) -> NoReturn:
    _set_import_path(script)
    if nproc == 1 or HELP_FLAGS & set(flags):
        os.execv(sys.executable, [sys.executable, str(script.absolute()), *flags])
    if script.stem != "train" and not _JOINS_RANKS.search(script.read_bytes()):
        raise UserError(f"{script.name} runs on one process, so each rank would repeat it. Leave --nproc out.")
    sys.exit(run_ranks([str(script.absolute())], flags, nproc))


def _set_import_path(script: Path) -> None:
    """Lets the script import Ladle's `libs`, and the user's own modules in ./libs or in a libs/ beside the script."""
    if conflict := _conflict_with_ladle(script.parent / "libs"):
        raise UserError(conflict)
    # A checkout's script gets that checkout's libraries, even if another version of Ladle is installed.
    folders = [str(ROOT) if IN_CHECKOUT else None, os.environ.get("PYTHONPATH")]
    own = Path("libs").absolute()
    if conflict := _conflict_with_ladle(own):
        print(f"warning: the script cannot import from ./libs. {conflict}", file=sys.stderr)
    elif any(own.rglob("*.py")) and not _is_ladle(own):
        folders.append(str(own.parent))
    if any(folders):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def _is_ladle(libs: Path) -> bool:
    return (libs / "errors.py").is_file() and (libs / "training/engine.py").is_file()


def _conflict_with_ladle(libs: Path) -> str | None:
    """Why Python could not import both from this `libs` folder of the user's and from Ladle's."""
    if _is_ladle(libs):
        return None
    if (libs / "__init__.py").is_file():
        return f"{libs / '__init__.py'} would hide Ladle's libs package. Delete that file, and Python finds both."
    ladles = {module.name for module in pkgutil.iter_modules([str(ROOT / "libs")])}
    for module in pkgutil.iter_modules([str(libs)]):
        if module.name in ladles:
            return f"{module.name} in {libs} has the same name as Ladle's libs.{module.name}. Rename yours."
    return None


def run_ranks(program: Sequence[str], flags: Sequence[str], nproc: int) -> int:
    """Runs torchrun in this process. Returns the exit status of the first rank that fails, or 0."""
    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # By default torchrun gives each rank one thread, however many cores there are.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // nproc)))
    # The host's own name often does not resolve on a laptop or in a container.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={nproc}", "--signals-to-handle=SIGQUIT"]
    arguments = torchrun.parse_args([*options, *program])
    arguments.training_script_args = list(flags)  # torchrun's parser would take flags that look like its own.

    passed_on = _pass_signals_on()
    logging.disable(logging.ERROR)  # The failing rank prints the cause. torchrun's report would bury it.
    try:
        torchrun.run(arguments)
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        rank, failure = next(iter(error.failures.items()))  # The later failures are ranks that torchrun killed.
        if failure.exitcode >= 0:
            return failure.exitcode
        if -failure.exitcode not in passed_on:
            hint = " The system does that when it runs out of memory." if failure.exitcode == -signal.SIGKILL else ""
            show_error(f"error: rank {rank} was killed by {failure.signal_name()}.{hint}")
        return 128 - failure.exitcode
    return 0


def _pass_signals_on() -> set[int]:
    """Forwards this process's signals to its children. Returns a set to which each forwarded signal is added."""
    import psutil

    sent: set[int] = set()

    def pass_on(number: int, frame: FrameType | None) -> None:
        ranks = psutil.Process().children()
        if not ranks and not sent:  # The ranks have not started yet.
            os._exit(128 + number)
        sent.add(number)
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.send_signal(number)

    for number in _PASSED_ON:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
            signal.signal(number, pass_on)
    return sent

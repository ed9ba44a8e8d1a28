"""Starting a script: in place of this process, or on several ranks under torchrun.

Left alone, torchrun takes a signal as a failure: it kills ranks that are still saving after 30 seconds, and prints
a traceback either way. So it is not told of the signals that mean "stop". They go straight to the ranks, which
save for as long as that takes and exit with 0, and torchrun sees a job that ended well.
"""

import contextlib
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import NoReturn

from libs.cli.recipes import IN_CHECKOUT, ROOT
from libs.errors import UserError

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_JOINS_RANKS = re.compile(rb"Mesh\.from_env|init_process_group")


def launch(script: Path, flags: Sequence[str], nproc: int) -> NoReturn:
    if IN_CHECKOUT:  # The script gets these libraries, whether or not they are the ones installed.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    if nproc == 1 or {"--help", "-h"} & set(flags):
        os.execv(sys.executable, [sys.executable, str(script.absolute()), *flags])
    if script.stem != "train" and not _JOINS_RANKS.search(script.read_bytes()):
        raise UserError(f"{script.name} runs on one process, so each rank would repeat it. Leave --nproc out.")
    sys.exit(_run_ranks(script.absolute(), flags, nproc))


def _run_ranks(script: Path, flags: Sequence[str], nproc: int) -> int:
    """Become torchrun, and return the status of the first rank that fails."""
    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # torchrun would give each rank one thread, however many cores there are.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // nproc)))
    # The host's own name often does not resolve on a laptop or in a container.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={nproc}", "--signals-to-handle=SIGQUIT"]
    arguments = torchrun.parse_args([*options, str(script)])
    arguments.training_script_args = list(flags)  # Its parser would claim those that abbreviate one of its own.

    passed_on = _pass_signals_on()
    logging.disable(logging.ERROR)  # The rank that fails says why. torchrun would only bury that.
    try:
        torchrun.run(arguments)
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        rank, failure = next(iter(error.failures.items()))  # The later ones are torchrun's own clearing up.
        if failure.exitcode >= 0:
            return failure.exitcode
        if -failure.exitcode not in passed_on:
            hint = " The system does that when it runs out of memory." if failure.exitcode == -signal.SIGKILL else ""
            print(f"error: rank {rank} was killed by {failure.signal_name()}.{hint}", file=sys.stderr)
        return 128 - failure.exitcode
    return 0


def _pass_signals_on() -> set[int]:
    """Send the signals that this process gets to its children. The set fills with those that were sent."""
    import psutil

    sent: set[int] = set()

    def pass_on(number: int, frame: FrameType | None) -> None:
        ranks = psutil.Process().children()
        if not ranks and not sent:  # They have not started yet.
            os._exit(128 + number)
        sent.add(number)
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.send_signal(number)

    for number in _PASSED_ON:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup keeps working.
            signal.signal(number, pass_on)
    return sent

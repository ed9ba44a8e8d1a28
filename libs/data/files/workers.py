"""A parallel `map` that keeps the order and reads only a few items ahead, so that memory use stays constant."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_AHEAD_PER_WORKER = 2
_in_worker = threading.local()


def usable_cores() -> int:
    """The number of cores that this process may use. Under Slurm, that can be fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def chunked(items: Iterable[Item], size_of: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """`items` in lists, each of which ends with the item that brings its size to `limit`. Nothing is read ahead."""
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        if (size := size + size_of(item)) >= limit:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def map_in_order(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Iterator[Result]:
    """`map(function, items)` on processes or, where those cannot be forked, on threads.

    Each item should take tens of milliseconds, to outweigh the overhead. Processes are forked, so `function` may be a
    closure, but items and results must be picklable. If there is only one item, no worker is started.
    """
    workers = workers or usable_cores()
    items = iter(items)
    first = list(itertools.islice(items, 2))
    if workers == 1 or len(first) < 2:
        yield from map(function, itertools.chain(first, items))
        return
    pool: Executor
    if sys.platform == "linux" and not multiprocessing.current_process().daemon:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
        function = _work
    else:
        pool = ThreadPoolExecutor(workers, thread_name_prefix="map")
    yield from map_ahead(pool, function, itertools.chain(first, items), _AHEAD_PER_WORKER * workers)


def map_ahead(
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Generator[Result, None, None]:
    """`pool.map`, but only `ahead` items ahead of the caller. Closing it drops those, and shuts the pool down."""
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    _in_worker.function = function
    # The tokenizers library's own threads do not survive a fork, and each core has a worker already.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):  # Nor do torch's, which an image processor uses.
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Ends this worker when its parent dies. Otherwise it would hold the parent's file locks forever."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _work(item: Any) -> Any:
    return _in_worker.function(item)

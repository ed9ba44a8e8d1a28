import itertools
import multiprocessing
import os
import signal
import sys
import time

import pytest

from libs.data.files.cache import locked
from libs.data.files.workers import map_in_order
from libs.errors import UserError
from tests.launch import Job


@pytest.fixture(params=["threads", "processes"])
def pool(request, monkeypatch):
    if request.param == "threads":  # A daemon may not have children.
        monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)


def test_results_keep_their_order_and_few_items_are_read_ahead(pool):
    items = itertools.count()

    def slower_when_even(item):
        time.sleep(0.01 * (item % 2 == 0))
        return -item

    results = map_in_order(slower_when_even, items, workers=3)
    assert list(itertools.islice(results, 10)) == [-item for item in range(10)]
    assert next(items) <= 17
    results.close()


def test_a_workers_refusal_reaches_the_caller(pool):
    def refuse(item):
        raise UserError(f"item {item}")

    with pytest.raises(UserError, match="item 0"):
        list(map_in_order(refuse, range(5), workers=2))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the workers are threads")
@pytest.mark.timeout(120)
def test_workers_do_not_keep_a_killed_parents_lock(tmp_path):
    def work_until_killed():
        with locked(tmp_path / "lock"):
            for pid in map_in_order(lambda _: os.getpid(), range(99), workers=2):
                assert pid != os.getpid()
                os.kill(os.getpid(), signal.SIGKILL)

    assert Job(work_until_killed, 1).wait().status == -signal.SIGKILL
    with locked(tmp_path / "lock"):
        pass

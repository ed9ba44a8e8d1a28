"""How a script, and `ladle`, show errors and log messages."""

import logging
import sys

import cloudpickle
import pytest

from libs.errors import UserError
from libs.training import ComputeFlags, main
from tests.launch import Job

ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b\r."


def refuse(flags):
    logging.getLogger("libs.data").warning("a record says %s", ESCAPES)
    try:
        {}["the first cause"]
    except KeyError:
        raise UserError(f"bad.jsonl:3: {ESCAPES}") from None


def run_out_of_memory(flags):
    raise MemoryError


def crash(flags):
    raise ValueError(ESCAPES)


def script(function, nproc=1, traceback=""):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    return Job(lambda: main(function, ComputeFlags, []), nproc, {"LADLE_TRACEBACK": traceback}).wait()


def ladle(*words, traceback=""):
    def run():
        from ladle.commands import main

        main(words)

    return Job(run, 1, {"LADLE_TRACEBACK": traceback}).wait()


@pytest.mark.parametrize("off", ["", "0"])
def test_a_user_error_has_no_traceback_by_default(off):
    assert "bad.jsonl:3" in script(refuse, traceback=off).refusal()


@pytest.mark.parametrize(("function", "cause"), [(refuse, "the first cause"), (run_out_of_memory, "MemoryError")])
def test_ladle_traceback_shows_the_cause_before_the_message_and_keeps_the_status(function, cause):
    result = script(function, traceback="1")
    assert result.status == 2 and f"in {function.__name__}" in result.stderr and cause in result.stderr
    assert result.stderr.splitlines()[-1].startswith("error: ")


def test_ladle_traceback_works_for_the_command_too():
    result = ladle("run", "no_such_recipe", traceback="1")
    assert result.status == 2 and "in find_recipe" in result.stderr


def test_control_characters_never_reach_the_terminal_in_a_log_line_an_error_or_a_traceback():
    results = [script(refuse), script(refuse, traceback="1"), script(crash), ladle("run", ESCAPES)]
    for result in results:
        assert r"\x1b[2J\x1b]0;title\x07\x9b\r" in result.stderr
        assert not set(result.stderr) & set("\x1b\x07\x9b")

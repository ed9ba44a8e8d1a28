"""Episodes that advance in the background, while the thread that began them does something else."""

import signal
import threading
from contextlib import closing

import pytest

from libs.data import ChatTemplate
from libs.generation import Episodes, Sampling
from libs.generation.episodes.scheduler import finish, meanwhile
from tests.libs.generation.episodes.scripted import END, Scripted, call, in_turn, prompt
from tests.tiny_tokenizer import tiny_tokenizer


def begin(tool):
    tool.__doc__, template = "A tool.", ChatTemplate(tiny_tokenizer(), "chatml")
    generator = Scripted(template.tokenizer, in_turn(call(tool.__name__), f"Done{END}"))
    sampling = Sampling(400, 1.0, stop_ids=template.stop_token_ids)
    return Episodes([tool]).answering(generator, template, [prompt()], None, sampling, 1, 4000)


def test_a_tool_runs_during_the_block_and_one_that_needs_the_main_thread_runs_again_after_it():
    tried, before = threading.Event(), signal.getsignal(signal.SIGALRM)

    def alarm():
        tried.set()
        signal.signal(signal.SIGALRM, lambda *_: None)
        return threading.current_thread().name

    with meanwhile(work := begin(alarm)):
        assert tried.wait(30)
        threading.Event().wait(0.2)
    [[answer]] = finish(work)
    assert answer.episode.messages[1]["content"] == "MainThread" and signal.getsignal(signal.SIGALRM) == before


def test_an_error_in_the_block_does_not_wait_for_the_episodes():
    started, release, ended = threading.Event(), threading.Event(), threading.Event()

    def slow():
        started.set()
        release.wait(30)
        ended.set()

    with pytest.raises(MemoryError), closing(begin(slow)) as work, meanwhile(work):
        assert started.wait(30)
        raise MemoryError
    assert not ended.is_set()
    release.set()

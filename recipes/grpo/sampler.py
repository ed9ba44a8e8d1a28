"""Where the samples come from: the model that trains, or a server that works one step ahead of it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from config import Settings
from libs.data import ChatData, GroupBatches, Prompt
from libs.errors import UserError
from libs.finetuning import Finetuning, Server, sampling_for
from libs.generation import Answer, Episodes, Generator, Sampling, Work, finish, meanwhile
from libs.parallel import derive_seed
from libs.training import Engine, Run


def open_server(run: Run[Settings], job: Finetuning) -> AbstractContextManager[Server | None]:
    """Gives the checked server of --sampler_url, or None."""
    settings = run.settings
    if not settings.sampler_url:
        return nullcontext()
    sampling = Sampling(1, settings.temperature, top_p=settings.top_p)
    return Server(run, job, settings.sampler_url, settings.sampler_timeout, sampling)


class Sampler:
    """Make the same calls on every rank. Each gets all the answers. `order` says which prompts are in which step."""

    def __init__(
        self,
        run: Run[Settings],
        job: Finetuning,
        engine: Engine,
        data: ChatData,
        order: GroupBatches,
        episodes: Episodes,
        server: Server | None,
    ) -> None:
        self._settings, self._mesh, self._episodes, self._server = run.settings, run.mesh, episodes, server
        self._template, self._prompts, self._order = data.template, data.prompts(data.train), order
        self._greedy = sampling_for(job.source, data, run.settings.max_new_tokens)
        self._generator = server or Generator(job.model, run.mesh)
        self._next: Any = None
        """The next step's samples, or the error that sampling them ended with."""
        if server:
            server.follow(engine)

    def greedy(self, prompts: Sequence[Prompt]) -> list[list[Answer]]:
        with self._generator.loaded():
            return finish(self._answering(prompts, self._greedy, 1))

    def for_step(self, step: int) -> tuple[list[Prompt], list[list[Answer]], dict[str, float]]:
        """The step's prompts, their answers, and what those cost."""
        ready, self._next = self._next, None
        if isinstance(ready, UserError):
            raise ready
        if ready:
            return ready
        started = time.perf_counter()
        with self._generator.loaded():  # It takes the weights as they are now.
            return self._collect(self._drawing(step), started)

    @contextmanager
    def working_ahead(self, step: int) -> Iterator[None]:
        """While the block trains on `step`, a server samples the next step, with the weights from before the block."""
        steps = range(step + 1, self._settings.total_steps(self._order) + 1) if self._server else ()
        if not (following := next((each for each in steps if each not in self._settings.skipped_steps), None)):
            yield
            return
        with self._generator.loaded(), closing(self._drawing(following)) as work:
            with meanwhile(work):
                yield
            try:
                self._next = self._collect(work, time.perf_counter())
            except UserError as error:  # This step is whole, so it is logged and can be saved first.
                self._next = error

    def _drawing(self, step: int) -> Work[tuple[list[Prompt], list[list[Answer]]]]:
        """The draws depend only on the seed and the step, so a run that continues repeats them."""
        settings = self._settings
        prompts, seed = [self._prompts[index] for index in self._order.indices(step)], derive_seed(settings.seed, step)
        sampling = replace(self._greedy, temperature=settings.temperature, top_p=settings.top_p, seed=seed)
        answers = yield from self._answering(prompts, sampling, settings.num_generations)
        return prompts, answers

    def _collect(self, work: Work[Any], started: float) -> tuple[list[Prompt], list[list[Answer]], dict[str, float]]:
        prompts, answers = finish(work)
        cost = {"prefilled_tokens": self._episodes.prefilled_tokens, "generate_s": time.perf_counter() - started}
        return prompts, answers, cost

    def _answering(self, prompts: Sequence[Prompt], sampling: Sampling, count: int) -> Work[list[list[Answer]]]:
        arguments = (self._template, prompts, self._mesh, sampling, count, self._settings.seq_len)
        return self._episodes.answering(self._generator, *arguments)

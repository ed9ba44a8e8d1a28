"""One model's pass over the records: generating in batches, scoring, and showing progress."""

import gc
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from libs.data import ChatOptions, ChatTemplate, Prompt
from libs.data.chat.conversation import Message, image_keys
from libs.data.chat.items import Item, Skipped
from libs.data.chat.rendering.renderer import in_parts
from libs.errors import UserError, printable
from libs.finetuning.answering.flags import GenerateFlags
from libs.finetuning.answering.records import prompts_of
from libs.finetuning.positions import max_positions
from libs.finetuning.rewarding import completion_rows, sampling_for
from libs.finetuning.source import ModelSource
from libs.generation import Answer, Episodes, Generator, Rewards
from libs.generation.messages import for_history
from libs.parallel import Mesh
from libs.training.run.metrics import Row

logger = logging.getLogger(__name__)

# The sequences in one batch. Rows are written after each batch, so an interruption loses at most this many on a rank.
_CPU_BATCH, _GPU_BATCH = 64, 2048
_LONGEST = 2**19  # For a model whose config sets no limit.
_SECONDS_BETWEEN_LINES = 10
SAMPLING_FLAGS = {"max_new_tokens", "temperature", "top_k", "top_p", "seed"}
CONTEXT_KEYS = ("messages", "tools", "chat_template_kwargs", "plain_text")


class Respondent:
    """A model whose weights are not loaded, and its prompt for each record."""

    def __init__(
        self,
        name: str,
        source: ModelSource,
        records: list[Item | Skipped],
        options: ChatOptions,
        flags: GenerateFlags,
        episodes: Episodes,
    ) -> None:
        self.name, self.source, self.episodes = name, source, episodes
        self._flags, self._plain_text, self._template = flags, options.plain_text, source.template
        if flags.chat_template or flags.chat_template_kwargs:
            self._template = ChatTemplate(source.tokenizer, flags.chat_template, options.chat_template_kwargs)
        self._max_tokens = max_positions(source.base) or _LONGEST
        reading = replace(options, seq_len=self._max_tokens)
        self.prompts, columns_seen = prompts_of(records, reading, source, self._template, name)
        if missing := {key.strip().lower() for key in dict(flags.columns).values()} - columns_seen:  # type: ignore[arg-type]
            raise UserError(f'--columns: no record has the key "{min(missing)}". Check its spelling.')
        self.sampling = sampling_for(source, self._template, **flags.model_dump(include=SAMPLING_FLAGS))
        episodes.check(self._template, [each for each in self.prompts if isinstance(each, Prompt)], self._max_tokens)
        self.new_tokens, self.seconds = 0, 0.0
        """The time that `rows` has taken to generate its `new_tokens`, without loading the model or scoring."""

    def rows(self, done: int, rewards: Rewards, mesh: Mesh) -> Iterator[list[Row]]:
        """The rows after the first `done`, a few at a time. Every rank must iterate to the end, and gets them all.

        The weights are in memory only during this iteration.
        """
        flags = self._flags
        wanted = [index for index, prompt in enumerate(self.prompts) if isinstance(prompt, Prompt)]
        # Rounding depends on what else is in a batch. So the batches do not depend on where an earlier launch stopped
        # nor, on a CPU, on the number of ranks. GPUs share the prompts evenly, because they need large batches.
        size = max(1, (_CPU_BATCH if mesh.device.type == "cpu" else _GPU_BATCH) // flags.num_samples)
        if mesh.device.type != "cpu":
            size = min(size, -(-len(wanted) // mesh.world_size))
        batches = [wanted[start : start + size] for start in range(0, len(wanted), size)]
        batches = [batch for batch in batches if batch[-1] >= done]
        generator = None
        if mesh.rank < len(batches):
            generator = Generator(self.source.load(flags.kernels_on(mesh.device), flags.dtype_on(mesh.device)))

        answered, total = (len(wanted) - sum(map(len, batches))) * flags.num_samples, len(wanted) * flags.num_samples
        with _progress(self.name, answered, total, mesh) as advance:
            for first in range(0, len(batches), mesh.world_size):
                together = batches[first : first + mesh.world_size]
                mine: tuple[dict[int, Row], float] = {}, 0.0
                if generator is not None and mesh.rank < len(together):
                    share = sum(map(len, together)) / len(together[mesh.rank])  # The other ranks keep pace.
                    mine = self._answer(generator, together[mesh.rank], rewards, partial(advance, share))
                results = mesh.gather(mine)
                found = {index: row for rows, _ in results for index, row in rows.items()}
                self.new_tokens += sum(sum(row["new_tokens"]) for row in found.values())
                self.seconds += max(seconds for _, seconds in results)
                yield [found.get(index) or self._skipped(index) for index in range(done, together[-1][-1] + 1)]
                done = together[-1][-1] + 1
        yield [self._skipped(index) for index in range(done, len(self.prompts))]
        del generator
        gc.collect()
        torch.cuda.empty_cache()

    def _answer(
        self, generator: Generator, batch: list[int], rewards: Rewards, advance: Callable[[], None]
    ) -> tuple[dict[int, Row], float]:
        """The rows of the records in `batch`, and the seconds that generating took."""
        prompts = [prompt for index in batch if isinstance(prompt := self.prompts[index], Prompt)]
        samples, started = self._flags.num_samples, time.perf_counter()
        generator.clear()  # What an earlier batch left would change the rounding too.
        answers = self.episodes.answer(
            generator, self._template, prompts, None, self.sampling, samples, self._max_tokens, batch, advance
        )
        seconds = time.perf_counter() - started
        rows = completion_rows(prompts, answers, rewards.score(prompts, answers).groups)
        for row, prompt, group in zip(rows, prompts, answers, strict=True):
            row |= {"new_tokens": [len(answer.ids) for answer in group]} | self._for_training(prompt, group)
        return dict(zip(batch, rows, strict=True)), seconds

    def _for_training(self, prompt: Prompt, group: list[Answer]) -> Row:
        """What else a row needs to become a training record: its whole context, and what the texts leave out."""
        if self._plain_text and prompt.text is not None:
            return {"plain_text": True}
        variables = prompt.template_kwargs or self._template.kwargs
        if episodes := [answer.episode.records for answer in group if answer.episode]:
            episodes = [[each | {"messages": self._stored(each["messages"])} for each in own] for own in episodes]
            return {"episodes": episodes} | ({"chat_template_kwargs": variables} if variables else {})
        row: Row = {"messages": self._stored(prompt.messages), "tools": prompt.tools, "chat_template_kwargs": variables}
        if any(answer.message != {"role": "assistant", "content": answer.text} for answer in group):
            row["answers"] = [for_history(dict(answer.message or {}), prompt.messages) for answer in group]
        return {key: value for key, value in row.items() if value}

    def _stored(self, messages: list[Message]) -> list[Message]:
        """In a file, an image is named by its path."""
        return [in_parts(each, self.source.images) if image_keys([each]) else each for each in messages]

    def _skipped(self, index: int) -> Row:
        skipped = self.prompts[index]
        assert isinstance(skipped, Skipped)
        empty: Row = {name: [] for name in ("completions", "rewards", "stopped", "new_tokens")}
        return {"record": skipped.where, "skipped": skipped.cause} | empty


@contextmanager
def _progress(name: str, done: float, total: int, mesh: Mesh) -> Iterator[Callable[[float], None]]:
    """Gives a function that counts answers. They are shown as a bar on a terminal, and otherwise as plain lines."""
    console, last_line = Console(stderr=True), time.monotonic()
    columns = TextColumn("{task.description}", markup=False), BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, redirect_stdout=False)
    task = bar.add_task(printable(name), total=total, completed=int(done))
    is_live = mesh.is_main and console.is_terminal

    def advance(count: float) -> None:
        nonlocal done, last_line
        done += count
        bar.update(task, completed=round(done))
        if not is_live and (round(done) == total or time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES):
            logger.info("%s: %d/%d answers", name, round(done), total)
            last_line = time.monotonic()

    with bar if is_live else nullcontext():
        yield advance

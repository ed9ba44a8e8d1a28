"""Answers prompts with whole episodes, or with single turns where there is no tool, environment or agent."""

import copy
import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from libs.data import ChatTemplate, Prompt, RecordError
from libs.errors import UserError
from libs.generation.answers import Answer, answer_of, answer_prompts
from libs.generation.decoding import completion_of
from libs.generation.episodes.scheduler import Scheduler, Seat, Work, finish
from libs.generation.episodes.tools import Toolbox, require_tool_template
from libs.generation.episodes.turns import Turns
from libs.generation.generator import Generator
from libs.generation.messages import with_variables
from libs.generation.ranks import failing_together, in_order, own_places
from libs.generation.sampling import Request, Sampling
from libs.generation.user_code import FAILURES, UserCode, describe_failure
from libs.parallel import Mesh, derive_seed

logger = logging.getLogger(__name__)

Spec = str | Callable[..., Any]


class Episodes:
    """What `--tools`, `--environment` and `--agent` name. It is false if they name nothing.

    Creating this imports the files and describes the tools, so that a mistake in one shows early.
    """

    def __init__(
        self,
        tools: Sequence[Spec] = (),
        environments: Sequence[Spec] = (),
        agent: Spec | None = None,
        *,
        max_turns: int = 10,
        tool_timeout: float = 60,
        timeout_minutes: float = 30,
    ) -> None:
        self._max_turns, self._tool_seconds, self._minutes = max_turns, tool_timeout, timeout_minutes
        self._code = UserCode("--agent" if agent else "--environment" if environments else "--tools", timeout_minutes)
        self._agent = self._code.load(agent) if agent else None
        functions, makers = dict(map(self._code.load, tools)), dict(map(self._code.load, environments))
        if len(functions) < len(tools) or len(makers) < len(environments):
            raise UserError("Two tools or two environments have the same name. Rename one.")
        kinds: dict[str, Any] = makers or dict.fromkeys([""] * bool(tools))
        self._boxes = {name: Toolbox(functions, name, make, self._code) for name, make in kinds.items()}
        self.has_environment = bool(makers)
        self.has_reward = bool(agent) or any(box.has_reward for box in self._boxes.values())
        self.prefilled_tokens = 0
        """The tokens of prompts that all ranks together computed for the last `answering`."""
        if self._agent:
            from libs.generation.episodes.agent import play_agent  # Importing openai takes a second.

            self._play_agent = play_agent
            if not inspect.iscoroutinefunction(self._agent[1]):
                raise UserError(f"--agent {self._agent[0]} must be `async def {self._agent[0]}(client, **record)`.")

    def __bool__(self) -> bool:
        return bool(self._agent or self._boxes)

    def source_files(self) -> list[Path]:
        return list(self._code.files)

    def check(self, template: ChatTemplate, prompts: Sequence[Prompt], max_tokens: int) -> None:
        """Refuse a template or a record that no episode could start with."""
        if any(box.schemas for box in self._boxes.values()):
            require_tool_template(template)
        for at, prompt in enumerate(prompts if self._boxes else ()):
            schemas = self._box_of(prompt).schemas_for(prompt)
            if prompt.messages[-1]["role"] == "assistant":
                raise UserError(f"{prompt.where}: an episode's prompt cannot end with the assistant's words.")
            if at == 0:  # Rendering them all would take long.
                try:
                    length = len(template.ids_of(template.render(prompt.messages, schemas, prompt=True)))
                except RecordError as error:
                    raise UserError(f"{prompt.where}: with the tools, {error}.") from None
                if length >= max_tokens:
                    raise UserError(
                        f"{prompt.where} has {length:,} tokens with the tools, and an episode ends at {max_tokens:,}. "
                        "Shorten the prompt or the tools' descriptions or, in training, raise --seq_len."
                    )

    def answer(self, *arguments: Any, **options: Any) -> list[list[Answer]]:
        """The result of `answering`."""
        return finish(self.answering(*arguments, **options))

    def answering(
        self,
        generator: Any,
        template: ChatTemplate,
        prompts: Sequence[Prompt],
        mesh: Mesh | None,
        sampling: Sampling,
        count: int,
        max_tokens: int,
        indices: Sequence[int] | None = None,
        advance: Callable[[], None] = lambda: None,
    ) -> Work[list[list[Answer]]]:
        """`count` answers to each prompt. All ranks of `mesh` pass the same prompts, and all get every answer.

        No sequence of an episode has over `max_tokens`. Without a `mesh`, `indices` are the prompts' places in a
        longer list, which the draws depend on. `advance` is called after each episode. `generator` may be remote.
        """
        is_local, prefilled_before = isinstance(generator, Generator), generator.prefilled_tokens
        places = own_places(len(prompts), mesh)
        own, own_indices = [prompts[at] for at in places], [indices[at] if indices else at for at in places]
        if is_local and not self:
            ids, tools = [prompt.ids for prompt in own], [prompt.tools for prompt in own]
            options: dict[str, Any] = {"prompt_indices": own_indices, "advance": advance}
            try:
                mine: Any = answer_prompts(generator, template.tokenizer, ids, None, sampling, count, tools, **options)
            except UserError as error:
                mine = error
        else:
            plays, max_tokens = [], min(max_tokens, generator.max_tokens)
            for prompt, index in zip(own, own_indices, strict=True):
                own_template = with_variables(template, prompt.template_kwargs)
                for sample in range(count):
                    seed = derive_seed(sampling.seed, index, sample)
                    start = partial(Turns, own_template, replace(sampling, seed=seed), self._max_turns, max_tokens)
                    single = partial(_play_one_turn, prompt, template, Request(prompt.ids, sampling, index, sample))
                    play = partial(self._play, prompt, start) if self else single
                    plays.append((Seat(f"An episode of {prompt.where}", seed), play))
            with self._code.isolated(sampling.seed, beside_ours=True):
                yield False
                try:
                    played = yield from self._scheduler.run(generator, plays, advance)
                    mine = [played[first : first + count] for first in range(0, len(played), count)]
                except Exception as error:
                    mine = error
                yield True  # The rest restores signal handlers, and talks to the other ranks.
        if is_local and (self or isinstance(mine, Exception)):  # `answer_prompts` does this itself, unless it fails.
            list(generator.run([]))  # This rank's experts serve the ranks that are still generating.
        with failing_together(mesh) as shares:
            if isinstance(mine, Exception):
                raise mine
            portable = [list(map(_portable, group)) for group in mine]
            shares.append((portable, generator.prefilled_tokens - prefilled_before))
        self.prefilled_tokens = sum(tokens for _, tokens in shares)
        groups = in_order([share for share, _ in shares])
        groups[places.start :: places.step] = mine
        if self and not any(answer.ids for group in groups for answer in group):
            raise UserError(
                f"No episode of {prompts[0].where} or the records that came with it got an answer from the model. A "
                f"prompt must have under {max_tokens:,} tokens, and an agent must call the client that it is given."
            )
        return groups

    @cached_property
    def _scheduler(self) -> Scheduler:
        return Scheduler(self._minutes)

    def _box_of(self, prompt: Prompt) -> Toolbox:
        name = prompt.record.get("environment") if len(self._boxes) > 1 else next(iter(self._boxes))
        if not (isinstance(name, str) and name in self._boxes):
            raise UserError(f'{prompt.where}: "environment" must be one of {", ".join(self._boxes)}.')
        return self._boxes[name]

    async def _play(self, prompt: Prompt, start: Callable[[], Turns], seat: Seat, again: bool = True) -> Answer:
        """A failure outside a tool starts the episode once more, with the same draws."""
        own = copy.deepcopy(prompt)  # The user's code may change its arguments.
        try:
            if self._agent:
                return await self._play_agent(seat, own, start(), *self._agent)
            return await self._box_of(prompt).play(seat, own, start(), 60 * self._minutes, self._tool_seconds)
        except UserError:
            raise
        except FAILURES as error:
            if not again:
                advice = " If the model's answer can cause this, catch it and return a low reward." * bool(self._agent)
                raise UserError(f"{seat.name} raised {describe_failure(error)}.{advice}") from error
            cause = describe_failure(error)
        answer = await self._play(prompt, start, seat, again=False)
        logger.warning("%s raised %s, and worked when tried again.", seat.name, cause)
        return answer


async def _play_one_turn(prompt: Prompt, template: ChatTemplate, request: Request, seat: Seat) -> Answer:
    return answer_of(completion_of(await seat.finish(request), 0), template.tokenizer, prompt.ids, prompt.tools)


def episode_metrics(answers: Sequence[Sequence[Answer]]) -> dict[str, float]:
    """The means of `turns`, `tool_calls` and `tool_errors` in an episode."""
    counts = [answer.episode.counts for group in answers for answer in group if answer.episode]
    return {name: fmean(each[name] for each in counts) for name in (counts[0] if counts else ())}


def _portable(answer: Answer) -> Answer:
    """An environment stays on its own rank, which also scores it."""
    return answer._replace(episode=answer.episode._replace(environment=None)) if answer.episode else answer

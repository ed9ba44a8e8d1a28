"""Calls reward functions on generated answers, and checks what they return."""

import asyncio
import copy
import inspect
import math
from collections.abc import Awaitable, Sequence
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

from libs.data import Prompt
from libs.errors import UserError
from libs.generation.answers import Answer
from libs.generation.rewards.builtin import BUILTIN
from libs.generation.rewards.loading import RewardFunction, describe_failure, load_reward
from libs.parallel import Mesh

_CHECKED_PROMPTS = 1000
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_Item = tuple[Prompt, Answer]


class Score(NamedTuple):
    """What the reward functions gave one answer."""

    total: float | None
    """The weighted sum of the rewards that are not None. None if all are."""
    by_name: dict[str, float | None]
    extra: dict[str, Any]
    """What the functions passed to `log_extra` for this answer."""


class Scores(NamedTuple):
    groups: list[list[Score]]
    """For each prompt, the score of each of its answers."""
    metrics: dict[str, float]
    """`reward`, `reward/NAME` for each function, and what they passed to `log_metric`. Means that leave out None."""


class Rewards:
    """The functions that `--reward` names. Each is called as TRL calls it, with one entry for each completion:

        f(prompts=..., completions=..., completion_ids=..., **columns) -> list[float | None]

    The columns are the records' own keys, and `reference` and `reference_calls` as in `Prompt`. A function may be
    async. Creating this imports the files, so that a mistake in one shows before any long work.
    """

    def __init__(self, specs: Sequence[str], weights: Sequence[float] | None = None) -> None:
        if weights and len(weights) != len(specs):
            raise UserError(f"--reward_weights has {len(weights)} number(s) for {len(specs)} reward function(s).")
        self._functions: dict[str, RewardFunction] = {}
        for name, function in map(load_reward, specs):
            if name in self._functions:
                raise UserError(f'--reward has two functions called "{name}". Their metrics need different names.')
            self._functions[name] = function
        self._weights = dict(zip(self._functions, weights or [1.0] * len(specs), strict=True))
        self._columns: dict[str, None] = {}
        # One event loop for the whole run, because an async client is tied to the loop that it was first used on.
        self._event_loop = asyncio.Runner()

    def source_files(self) -> list[Path]:
        """The files that define the functions, apart from the built-in ones."""
        own = (function for name, function in self._functions.items() if function is not BUILTIN.get(name))
        files = (getattr(inspect.getmodule(function), "__file__", None) for function in own)
        return [Path(file) for file in files if file]

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Raise a `UserError` if a function needs something that these records do not have."""
        if not prompts:
            return
        columns = [_columns_of(prompt, builtin=True) for prompt in prompts[:_CHECKED_PROMPTS]]
        self._columns |= {name: None for each in columns for name in each}
        for name, function in self._functions.items():
            given = _accepted(function, dict.fromkeys([*_ALWAYS_GIVEN, *self._columns]))
            try:
                inspect.signature(function).bind(**given)
            except TypeError as error:
                raise UserError(
                    f"The reward function {name} cannot be called: {error}. Its arguments can be prompts, "
                    f"completions, completion_ids, and the data's keys: {', '.join(self._columns)}."
                ) from None
            if function is BUILTIN.get(name) and all(each["reference"] is None for each in columns):
                raise UserError(
                    f"--reward {name} compares with the record's own answer, and {prompts[0].where} has none. If a "
                    "key holds the answer, name it with --columns completion=KEY."
                )

    def score(
        self,
        prompts: Sequence[Prompt],
        answers: Sequence[Sequence[Answer]],
        mesh: Mesh | None = None,
        *,
        step: int = 0,
        total_steps: int = 0,
    ) -> Scores:
        """Score each prompt's answers. With a `mesh`, all ranks must pass the same answers, and share the work.

        `step` and `total_steps` reach the functions as `trainer_state.global_step`, which counts from 0 as in TRL, and
        `trainer_state.max_steps`. If a function fails, every rank raises a `UserError` that names it and the record.
        """
        rank, ranks = (mesh.rank, mesh.world_size) if mesh else (0, 1)
        items = [(prompts[index], answer) for index in range(rank, len(prompts), ranks) for answer in answers[index]]
        state = SimpleNamespace(global_step=max(step - 1, 0), max_steps=total_steps)
        try:
            mine: Any = self._score(items, state) if items else ([], [])
        except UserError as error:
            if ranks == 1:
                raise
            mine = str(error)
        results = mesh.gather(mine) if mesh else [mine]
        if failures := [result for result in results if isinstance(result, str)]:
            raise UserError(failures[0])

        of_rank = [iter(scores) for scores, _ in results]
        groups = [[next(of_rank[index % ranks]) for _ in group] for index, group in enumerate(answers)]
        values: dict[str, list[float]] = {}
        named = [pair for _, logged in results for pair in logged]
        for score in (score for group in groups for score in group):
            named += [("reward", score.total), *((f"reward/{name}", value) for name, value in score.by_name.items())]
        for name, value in named:
            if value is not None:
                values.setdefault(name, []).append(value)
        return Scores(groups, {name: fmean(each) for name, each in sorted(values.items())})

    def _score(self, items: list[_Item], state: Any) -> tuple[list[Score], list[tuple[str, float]]]:
        extra: dict[str, list[Any]] = {}
        logged: list[tuple[str, float]] = []
        hooks = {
            "trainer_state": state,
            "log_extra": lambda column, values: extra.update({column: list(values)}),
            "log_metric": lambda name, value: logged.append((name, float(value))),
        }
        returned = self._call(list(self._functions), items, hooks)
        for name, result in returned.items():
            if isinstance(result, BaseException):
                self._raise_for(name, result, items, hooks)
        rewards = {name: _checked(name, result, items) for name, result in returned.items()}
        scores = []
        for index in range(len(items)):
            by_name = {name: values[index] for name, values in rewards.items()}
            given = [self._weights[name] * value for name, value in by_name.items() if value is not None]
            own = {column: values[index] for column, values in extra.items() if len(values) == len(items)}
            scores.append(Score(math.fsum(given) if given else None, by_name, own))
        return scores, logged

    def _call(self, names: list[str], items: list[_Item], hooks: dict[str, Any]) -> dict[str, Any]:
        """What each function returns, or the exception that it raises. The async ones run at the same time."""
        results: dict[str, Any] = {}
        for name in names:
            function = self._functions[name]
            try:
                results[name] = function(
                    **_accepted(function, self._arguments(items, function is BUILTIN.get(name)) | hooks)
                )
            except (Exception, SystemExit) as error:  # A function that runs generated code can fail in any way.
                results[name] = error
        if waiting := {name: result for name, result in results.items() if inspect.isawaitable(result)}:
            results |= zip(waiting, self._event_loop.run(_gather(list(waiting.values()))), strict=True)
        return results

    def _arguments(self, items: list[_Item], builtin: bool) -> dict[str, Any]:
        """A record that wrote its prompt as a string gets strings. One that wrote messages gets lists of messages."""
        columns = [_columns_of(prompt, builtin) for prompt, _ in items]
        names = self._columns | {name: None for each in columns for name in each}
        arguments = {name: [each.get(name) for each in columns] for name in names}
        arguments["prompts"] = [prompt.messages if prompt.text is None else prompt.text for prompt, _ in items]
        arguments["completions"] = [
            [{"role": "assistant", "content": answer.text}] if prompt.text is None else answer.text
            for prompt, answer in items
        ]
        arguments["completion_ids"] = [answer.ids for _, answer in items]
        # Each entry is copied, so that a function that changes its arguments cannot change what is trained on.
        return {name: list(map(copy.deepcopy, values)) for name, values in arguments.items()}

    def _raise_for(self, name: str, error: BaseException, items: list[_Item], hooks: dict[str, Any]) -> None:
        """Finds the record that the function fails on, by calling it on one answer at a time."""
        place = f"the {len(items)} answers to {items[0][0].where} and the records that came with it"
        for prompt, answer in items:
            alone = self._call([name], [(prompt, answer)], hooks)[name]
            if type(alone) is type(error):
                error, place = alone, f"{prompt.where}, with the answer {answer.text[:200]!r}"
                break
        raise UserError(f"The reward function {name} raised {describe_failure(error)} on {place}.") from error


def _columns_of(prompt: Prompt, builtin: bool) -> dict[str, Any]:
    """A user's function gets the record's own key `reference`, if it has one. A built-in one gets the parsed answer."""
    own = {key: value for key, value in prompt.record.items() if key not in ("prompt", *_ALWAYS_GIVEN)}
    parsed = {"reference": prompt.reference, "reference_calls": prompt.reference_calls}
    return own | parsed if builtin and prompt.reference is not None else parsed | own


def _accepted(function: RewardFunction, arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


async def _gather(waiting: list[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*waiting, return_exceptions=True)


def _checked(name: str, result: Any, items: list[_Item]) -> list[float | None]:
    result = result.tolist() if hasattr(result, "tolist") else result  # An array or a tensor, of any shape.
    if isinstance(result, str | dict) or not hasattr(result, "__len__") or len(result) != len(items):
        what = f"{len(result)} value(s)" if isinstance(result, list | tuple) else repr(result)[:60]
        raise UserError(
            f"The reward function {name} returned {what} for {len(items)} completions, the first of them to "
            f"{items[0][0].where}. Return a list with one number, or None, for each."
        )
    for value, (prompt, _) in zip(result, items, strict=True):
        if value is not None and not _is_finite_number(value):
            raise UserError(
                f"The reward function {name} returned {repr(value)[:60]} for an answer to {prompt.where}. Return a "
                "finite number, or None to leave that answer out."
            )
    return [None if value is None else float(value) for value in result]


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError):  # The last two are for a tensor of several numbers.
        return False

"""Calls reward functions on generated answers, and checks what they return."""

import copy
import inspect
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

from libs.data import Prompt
from libs.data.chat.conversation import image_keys
from libs.errors import UserError
from libs.generation.answers import Answer
from libs.generation.ranks import failing_together, own_places
from libs.generation.rewards.builtin import BUILTIN
from libs.generation.user_code import UserCode, accepted, describe_failure
from libs.parallel import Mesh, derive_seed

logger = logging.getLogger(__name__)

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_SAMPLE_ANSWER = Answer([0], "A", True, 0.0, [True])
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


class Scorer(NamedTuple):
    """A reward of Ladle's own that takes whole prompts and answers: a reward model."""

    name: str
    files: Sequence[Path]
    score: Callable[[Sequence[_Item]], list[float]]


class Rewards:
    """The functions that `--reward` names. Each is called as TRL calls it, with one entry for each completion:

        f(prompts=..., completions=..., completion_ids=..., **columns) -> list[float | None]

    Each of `specs` is a function, a built-in name, FILE.py:FUNCTION, MODULE:FUNCTION or a `Scorer`. A function may be
    async, and one call may take `timeout_minutes`. The columns are the records' own keys, and `reference` and
    `reference_calls` as in `Prompt`. Creating this imports the files, so that a mistake in one shows early.
    """

    def __init__(
        self,
        specs: Sequence[str | Callable[..., Any] | Scorer],
        weights: Sequence[float] | None = None,
        timeout_minutes: float = 30,
    ) -> None:
        if weights and len(weights) != len(specs):
            raise UserError(f"--reward_weights has {len(weights)} number(s) for {len(specs)} reward function(s).")
        self._code = UserCode("--reward", timeout_minutes)
        self._functions: dict[str, Callable[..., Any]] = {}
        self._models: dict[str, Scorer] = {}
        self._weights: dict[str, float] = {}
        for at, spec in enumerate(specs):
            if isinstance(spec, Scorer):
                name, self._models[spec.name] = spec.name, spec
            else:
                name, function = self._load(spec)
                name = f"lambda_{at + 1}" if name == "<lambda>" else name
                self._functions[name] = function
            if name in self._weights:
                raise UserError(f'--reward has two functions called "{name}". Their metrics need different names.')
            self._weights[name] = weights[at] if weights else 1.0
        self._builtin = {name: each for name, each in self._functions.items() if each in BUILTIN.values()}
        self._need_messages = set(self._builtin)
        self._columns: dict[str, None] = {}
        self._has_declined: set[str] = set()

    def source_files(self) -> list[Path]:
        """The files that define the functions, apart from the built-in ones, and the models' weights."""
        code = [file for file in self._code.files if file.parent != Path(__file__).parent]
        return [*code, *(file for model in self._models.values() for file in model.files)]

    def check(self, prompts: Sequence[Prompt], has_environments: bool = False) -> None:
        """Refuse records that lack what a function needs, and warn of references that a built-in one cannot read."""
        for model in self._models.values() if prompts else ():  # This loads it, so that a fault shows now.
            with_image = (prompt for prompt in prompts if image_keys(prompt.messages))
            model.score([(next(with_image, prompts[0]), _SAMPLE_ANSWER)])
        if not (prompts and self._functions):
            return
        unread: dict[str, list[tuple[str, str | None]]] = {name: [] for name in self._builtin}
        for prompt in prompts:
            self._columns |= dict.fromkeys(columns := _columns_of(prompt, builtin=True))
            for name, function in self._builtin.items():
                if not _reads_reference(function, prompt):
                    unread[name].append((prompt.where, columns["reference"]))
        for name, function in self._functions.items():
            given = accepted(
                function, dict.fromkeys([*_ALWAYS_GIVEN, *self._columns, *["environments"] * has_environments])
            )
            try:
                inspect.signature(function).bind(**given)
            except TypeError as error:
                raise UserError(
                    f"The reward function {name} cannot be called: {error}. Its arguments can be prompts, "
                    f"completions, completion_ids, and the data's keys: {', '.join(self._columns)}."
                ) from None
        for name, records in unread.items():
            if not records:
                continue
            where, reference = records[0]
            found = "none" if reference is None else repr(str(reference)[-80:])
            advice = "If another key holds the answer, name it with --columns completion=KEY."
            advice += " For formulas, use --reward math." if name == "last_number" and reference else ""
            report = (
                f"--reward {name} compares with the record's own answer, and cannot read that of {len(records):,} of "
                f"the {len(prompts):,} record(s), so it gives them no score: {where} has {found}. {advice}"
            )
            if len(records) == len(prompts):
                raise UserError(report)
            logger.warning("%s", report)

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
        items = [(prompts[index], answer) for index in own_places(len(prompts), mesh) for answer in answers[index]]
        state = SimpleNamespace(global_step=max(step - 1, 0), max_steps=total_steps)
        with failing_together(mesh) as results:
            results.append(self._score(items, state) if items else ([], []))
        of_rank = [iter(scores) for scores, _ in results]
        groups = [[next(of_rank[index % len(results)]) for _ in group] for index, group in enumerate(answers)]
        values: dict[str, list[float]] = {}
        named: list[tuple[str, float | None]] = [pair for _, logged in results for pair in logged]
        for score in (score for group in groups for score in group):
            named += [("reward", score.total), *((f"reward/{name}", value) for name, value in score.by_name.items())]
        for name, value in named:
            if value is not None:
                values.setdefault(name, []).append(value)
        return Scores(groups, {name: fmean(each) for name, each in sorted(values.items())})

    def _load(self, spec: str | Callable[..., Any]) -> tuple[str, Callable[..., Any]]:
        if not isinstance(spec, str) or ":" in spec or spec.endswith(".py"):
            return self._code.load(spec)
        if spec not in BUILTIN:
            raise UserError(
                f"--reward {spec} is not one of {', '.join(BUILTIN)}. For your own, write FILE.py:FUNCTION, or give a "
                "reward model's folder."
            )
        return spec, BUILTIN[spec]

    def _score(self, items: list[_Item], state: Any) -> tuple[list[Score], list[tuple[str, float]]]:
        logs: dict[str, SimpleNamespace] = {}
        calls = {name: partial(self._call, name, items, state, logs) for name in self._functions}
        # Every input of the call is in the seed, so a run that continues draws the same numbers.
        seed = derive_seed(state.global_step, *(token for _, answer in items for token in answer.ids))
        rewards = {name: _checked(name, model.score(items), items) for name, model in self._models.items()}
        for name, result in self._code.run(calls, seed).items():
            if isinstance(result, BaseException) and self._fails_on_strings(name, items, state):
                logger.info("The reward function %s reads messages, so it gets each string as a message.", name)
                self._need_messages.add(name)
                result = self._code.run({name: calls[name]}, seed)[name]
            if isinstance(result, BaseException):
                self._raise_for(name, result, items, state)
            rewards[name] = _checked(name, result, items)
        for name in self._builtin:
            rewards[name] = [self._settled(name, *each) for each in zip(rewards[name], items, strict=True)]
        own = [answer.episode.rewards if answer.episode else {} for _, answer in items]
        for name in dict.fromkeys(name for each in own for name in each):  # An environment's or an agent's.
            if name in self._weights:
                raise UserError(
                    f'A reward function and the episodes\' own reward are both called "{name}". Rename one.'
                )
            rewards[name] = _checked(name, [each.get(name) for each in own], items)
        weights = self._weights | dict.fromkeys([name for name in rewards if name not in self._weights], 1.0)

        extra = {column: values for log in logs.values() for column, values in log.extra.items()}
        scores = []
        for index in range(len(items)):
            by_name = {name: rewards[name][index] for name in weights}
            given = [weights[name] * value for name, value in by_name.items() if value is not None]
            logged = {column: values[index] for column, values in extra.items() if len(values) == len(items)}
            scores.append(Score(math.fsum(given) if given else None, by_name, logged))
        return scores, [pair for log in logs.values() for pair in log.metrics]

    def _call(self, name: str, items: list[_Item], state: Any, logs: dict[str, SimpleNamespace]) -> Any:
        """A record that wrote its prompt as a string gets strings. One that wrote messages gets lists of messages."""
        columns = [_columns_of(prompt, name in self._builtin) for prompt, _ in items]
        names = self._columns | {column: None for each in columns for column in each}
        arguments = {column: [each.get(column) for each in columns] for column in names}
        arguments |= {"prompts": [], "completions": [], "completion_ids": [answer.ids for _, answer in items]}
        for prompt, answer in items:
            if episode := answer.episode:
                arguments["prompts"].append(episode.prompt or prompt.messages)  # It may have had no room for a turn.
                arguments["completions"].append(episode.messages)
                continue
            message = answer.message or {"role": "assistant", "content": answer.text}
            as_messages = prompt.text is None or name in self._need_messages
            arguments["prompts"].append(prompt.messages if as_messages else prompt.text)
            arguments["completions"].append([message] if as_messages else message["content"])
        if name in self._builtin:
            arguments["stopped"] = [answer.stopped for _, answer in items]
        function, log = self._functions[name], SimpleNamespace(extra={}, metrics=[])
        logs[name] = log  # This replaces what a failed attempt has logged.
        # Each entry is copied, so that a function that changes its arguments cannot change what is trained on.
        copies = {column: list(map(copy.deepcopy, values)) for column, values in accepted(function, arguments).items()}
        hooks: dict[str, Any] = {
            "trainer_state": copy.copy(state),
            "log_extra": lambda column, values: log.extra.update({column: list(values)}),
            "log_metric": lambda metric, value: log.metrics.append((metric, float(value))),
        }
        environments = [answer.episode and answer.episode.environment for _, answer in items]
        hooks |= {"environments": environments} if any(each is not None for each in environments) else {}
        return function(**copies | accepted(function, hooks))

    def _alone(self, name: str, item: _Item, state: Any) -> Any:
        return self._code.run({name: partial(self._call, name, [item], state, {})}, 0, retry=False)[name]

    def _fails_on_strings(self, name: str, items: list[_Item], state: Any) -> bool:
        """Whether the function reads a string as messages, as in `completion[0]["content"]`."""
        prompt = next((prompt for prompt, answer in items if prompt.text is not None and not answer.episode), None)
        if prompt is None or name in self._need_messages:
            return False
        error = self._alone(name, (prompt, _SAMPLE_ANSWER), state)
        signs = ("string indices must be integers", "'str' object has no attribute 'get'")
        return isinstance(error, TypeError | AttributeError) and str(error).startswith(signs)

    def _settled(self, name: str, reward: float | None, item: _Item) -> float | None:
        """An answer that a built-in function declines gets 0. Left out of its group, it would beat the wrong ones."""
        prompt, answer = item
        if reward is not None or not _reads_reference(self._functions[name], prompt):
            return reward
        if name not in self._has_declined:
            self._has_declined.add(name)
            logger.warning(
                "--reward %s cannot read an answer to %s, which ends with %r. Such answers get 0, as wrong ones do.",
                *(name, prompt.where, answer.text[-80:]),
            )
        return 0.0

    def _raise_for(self, name: str, error: BaseException, items: list[_Item], state: Any) -> None:
        """Finds the record that the function fails on, by calling it on one answer at a time."""
        place = f"the {len(items)} answers to {items[0][0].where} and the records that came with it"
        for prompt, answer in items:
            if type(alone := self._alone(name, (prompt, answer), state)) is type(error):
                error, place = alone, f"{prompt.where}, with the answer {answer.text[:200]!r}"
                break
        forms = " A prompt that is a string gives strings, and a list of messages gives lists of messages."
        advice = forms if isinstance(error, TypeError | AttributeError) else ""
        raise UserError(f"The reward function {name} raised {describe_failure(error)} on {place}.{advice}") from error


def _reads_reference(function: Callable[..., Any], prompt: Prompt) -> bool:
    """A built-in function gives an empty answer 0, unless it declines the reference."""
    reference = _columns_of(prompt, builtin=True)["reference"]
    return function([""], reference=[reference], reference_calls=[prompt.reference_calls]) != [None]


def _columns_of(prompt: Prompt, builtin: bool) -> dict[str, Any]:
    """A user's function gets the record's own key `reference`, if it has one. A built-in one gets the parsed answer."""
    own = {key: value for key, value in prompt.record.items() if key not in ("prompt", *_ALWAYS_GIVEN)}
    parsed = {"reference": prompt.reference, "reference_calls": prompt.reference_calls}
    return own | parsed if builtin and prompt.reference is not None else parsed | own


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

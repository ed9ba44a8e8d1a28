"""What a script needs to score a model's answers: the flags, the sampling settings, the prompts and the log."""

import logging
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from libs.data import ChatData, ChatTemplate, Prompt
from libs.data.chat.tokenizing import NO_PROMPT
from libs.errors import UserError
from libs.finetuning.positions import too_long_to_answer
from libs.finetuning.source import ModelSource
from libs.generation import Answer, Episodes, Rewards, Sampling, answer_prompts
from libs.generation.rewards.scoring import Score
from libs.models import CausalLM
from libs.parallel import Mesh
from libs.training import Flags

logger = logging.getLogger(__name__)


class RewardFlags(Flags):
    """The flags that name reward functions, for any script that scores answers."""

    reward: list[str] = []
    """The reward functions, as a,b. Each is exact, last_number, math, tool_calls, FILE.py:FUNCTION, or a reward
    model's folder or Hub name."""
    reward_weights: list[float] = []
    """The weight of each reward function in the sum, as 1,0.5. By default each has weight 1."""
    max_new_tokens: Annotated[int, Field(ge=1, le=2**20)] = 256
    """The most tokens in a generated answer."""


class EpisodeFlags(Flags):
    """The flags that turn an answer into an episode of several turns."""

    tools: list[str] = []
    """Functions that the model may call, as FILE.py:f,FILE.py:g. Their type hints and docstrings describe them."""
    environment: list[str] = []
    """FILE.py:CLASS. Each episode gets a new instance: reset(**record) starts it, get_reward() may score it, and the
    other public methods are tools. With several classes, a record's "environment" key names one."""
    agent: str | None = None
    """FILE.py:FUNCTION, an `async def f(client, **record) -> float`. It gets an openai.AsyncOpenAI whose calls are
    the episode, and returns the reward."""
    max_turns: PositiveInt = 10
    """The most model calls in an episode. Each may have --max_new_tokens."""
    tool_timeout: PositiveFloat = 60
    """The seconds that a tool may take. After that, the model gets an error as the result."""

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment or self.agent)

    @property
    def writes_prompts(self) -> bool:
        """Whether the user's code can give the prompt and the reward, so that the records and flags need not."""
        return bool(self.environment or self.agent)

    def open_episodes(self, timeout_minutes: float) -> Episodes:
        limits = {"max_turns": self.max_turns, "tool_timeout": self.tool_timeout, "timeout_minutes": timeout_minutes}
        return Episodes(self.tools, self.environment, self.agent, **limits)  # type: ignore[arg-type]

    def unused(self) -> dict[str, str]:
        rules = [
            (not (self.tools or self.environment), ["tool_timeout"], "add --tools or --environment"),
            (not self.has_episodes, ["max_turns"], "add --tools, --environment or --agent"),
            (bool(self.agent), ["tools", "environment", "system"], "an --agent brings its own tools and messages"),
            (self.has_episodes, ["plain_text"], "an episode needs the chat template"),
        ]
        return super().unused() | {name: why for applies, names, why in rules if applies for name in names}


def sampling_for(source: ModelSource, data: ChatData | ChatTemplate, max_new_tokens: int, **options: Any) -> Sampling:
    """A `Sampling` that stops where this model's answers end. The base's generation_config.json sets nothing else."""
    stop_ids = sorted({*data.stop_token_ids, *source.stop_token_ids})
    return Sampling(max_new_tokens, stop_ids=stop_ids, vocab_size=len(source.tokenizer), **options)


def held_out_prompts(data: ChatData, settings: Any) -> Sequence[Prompt]:
    """The prompts of the validation examples, or of each file's first --eval_iters batches."""
    if not (data.dev and settings.eval_iters):
        return data.prompts(data.dev) if data.dev else []
    count, parts = settings.eval_iters * settings.global_batch_size, data.dev.parts().values() or [data.dev]
    return [prompt for part in parts for prompt in data.prompts(part)[:count]]


def held_out_reward(
    rewards: Rewards, source: ModelSource, model: CausalLM, data: ChatData, settings: Any, mesh: Mesh
) -> Callable[[int], dict[str, float]]:
    """A function for `run.add_to_evaluations`, which scores the model's greedy answers to the validation examples.

    The examples are checked now, before any weights load. `data` needs `keep_prompts`.
    """
    prompts = list(held_out_prompts(data, settings))
    for prompt in prompts:
        if fault := too_long_to_answer(source.base, len(prompt.ids)) if prompt.ids else NO_PROMPT:
            raise UserError(
                f"{prompt.where}: --reward cannot score this validation example: {fault}. Give a --dev_path without "
                "such records."
            )
    if data.options.answer_turn == "tool_call":
        prompts = [prompt for prompt in prompts if prompt.reference_calls]
        if not prompts:
            raise UserError("--answer_turn tool_call: no validation example calls a tool. Hold out more of them.")
    rewards.check(prompts)
    logger.info("Each evaluation generates and scores %d answer(s).", len(prompts))
    greedy = sampling_for(source, data, settings.max_new_tokens)
    total_steps = settings.total_steps(data.train.batches(settings.batching(mesh)))

    def measure(step: int) -> dict[str, float]:
        ids, tools = [prompt.ids for prompt in prompts], [prompt.tools for prompt in prompts]
        answers = answer_prompts(model, source.tokenizer, ids, mesh, greedy, tools=tools)
        return rewards.score(prompts, answers, mesh, step=step, total_steps=total_steps).metrics

    return measure


def completion_rows(
    prompts: Sequence[Prompt], answers: Sequence[Sequence[Answer]], scores: Sequence[Sequence[Score]]
) -> list[dict[str, Any]]:
    """What `run.log_completions` takes: for each prompt its last message, its answers and their rewards."""
    rows = []
    for prompt, group, scored in zip(prompts, answers, scores, strict=True):
        row: dict[str, Any] = {"record": prompt.where, "prompt": prompt.messages[-1]["content"]}
        row |= {"reference": prompt.reference, "completions": [answer.text for answer in group]}
        row |= {"rewards": [score.total for score in scored], "stopped": [answer.stopped for answer in group]}
        names = dict.fromkeys(name for score in scored for name in score.by_name)
        row |= {f"rewards/{name}": [score.by_name.get(name) for score in scored] for name in names}
        row |= episode_columns(group)
        rows.append({name: [score.extra.get(name) for score in scored] for name in scored[0].extra} | row)
    return rows


def episode_columns(group: Sequence[Answer]) -> dict[str, Any]:
    """For each episode of a group, its conversations and its counts. Empty for answers of one turn."""
    if not (episodes := [answer.episode for answer in group if answer.episode]):
        return {}
    columns: dict[str, Any] = {"episodes": [each.records for each in episodes]}
    columns |= {name: [each.counts[name] for each in episodes] for name in episodes[0].counts}
    return columns | ({"prompt": opening[-1]["content"]} if (opening := episodes[0].prompt) else {})

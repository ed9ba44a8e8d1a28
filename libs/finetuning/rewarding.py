"""What a script needs to score a model's answers: the flags, the sampling settings, the prompts and the log."""

from collections.abc import Sequence
from typing import Any

from pydantic import PositiveInt

from libs.data import ChatData, Prompt
from libs.finetuning.source import ModelSource
from libs.generation import Answer, Sampling, Score
from libs.training import Flags


class RewardFlags(Flags):
    """The flags that name reward functions, for any script that scores answers."""

    reward: list[str] = []
    """The reward functions, as a,b. Each is exact, last_number, tool_calls, or your own as FILE.py:FUNCTION."""
    reward_weights: list[float] = []
    """The weight of each reward function in the sum, as 1,0.5. By default each has weight 1."""
    max_new_tokens: PositiveInt = 256
    """The most tokens in a generated answer."""


def sampling_for(source: ModelSource, data: ChatData, max_new_tokens: int, **options: Any) -> Sampling:
    """A `Sampling` that stops where this model's answers end. The base's generation_config.json sets nothing else."""
    stop_ids = sorted({*data.stop_token_ids, *source.stop_token_ids})
    return Sampling(max_new_tokens, stop_ids=stop_ids, vocab_size=len(source.tokenizer), **options)


def held_out_prompts(data: ChatData, settings: Any) -> Sequence[Prompt]:
    """The prompts of the validation examples, or of the first --eval_iters batches of them."""
    count = settings.eval_iters and settings.eval_iters * settings.global_batch_size
    return data.prompts(data.dev)[:count] if data.dev else []


def completion_rows(
    prompts: Sequence[Prompt], answers: Sequence[Sequence[Answer]], scores: Sequence[Sequence[Score]]
) -> list[dict[str, Any]]:
    """What `run.log_completions` takes: for each prompt its last message, its answers and their rewards."""
    rows = []
    for prompt, group, scored in zip(prompts, answers, scores, strict=True):
        row: dict[str, Any] = {"record": prompt.where, "prompt": prompt.messages[-1]["content"]}
        row |= {"reference": prompt.reference, "completions": [answer.text for answer in group]}
        row |= {"rewards": [score.total for score in scored], "stopped": [answer.stopped for answer in group]}
        row |= {f"rewards/{name}": [score.by_name[name] for score in scored] for name in scored[0].by_name}
        rows.append({name: [score.extra.get(name) for score in scored] for name in scored[0].extra} | row)
    return rows

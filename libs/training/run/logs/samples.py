"""completions.jsonl: the answers that a run sampled and their rewards, with one prompt on each line."""

from typing import NamedTuple

from libs.training.run.metrics import Row

COMPLETIONS_FILE = "completions.jsonl"
_SHOWN_CHARS = 300


class BestAndWorst(NamedTuple):
    """The two ends of one prompt's group of answers."""

    step: int
    prompt: str
    best: str
    best_reward: float
    worst: str
    worst_reward: float

    def __str__(self) -> str:
        prompt = self.prompt if len(self.prompt) <= _SHOWN_CHARS else f"...{self.prompt[-_SHOWN_CHARS:]}"
        best, worst = (text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}..." for text in self[2::2])
        return (
            f"step {self.step}  prompt: {prompt!r}\n"
            f"  best  {self.best_reward:>6.3g}  {best!r}\n  worst {self.worst_reward:>6.3g}  {worst!r}"
        )


def best_and_worst(rows: list[Row]) -> BestAndWorst | None:
    """Of the group in `rows` whose rewards differ most, since that one teaches the model most. None without rewards."""
    ends = []
    for row in rows:
        scored = [pair for pair in zip(row["completions"], row["rewards"], strict=True) if pair[1] is not None]
        if scored := sorted(scored, key=lambda pair: pair[1]):
            ends.append(BestAndWorst(row["step"], row["prompt"], *scored[-1], *scored[0]))
    return max(ends, key=lambda each: each.best_reward - each.worst_reward, default=None)

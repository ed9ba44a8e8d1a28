"""completions.jsonl: the answers that a run sampled and their rewards, with one prompt on each line."""

import json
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


def answer_texts(row: Row, side: str = "") -> list[str]:
    """Each sample as it is shown. An episode is shown turn by turn, without the row's prompt."""
    if not row.get(f"{side}episodes"):
        return row[f"{side}completions"]
    return ["\n\n".join(_transcript(each, row["prompt"]) for each in records) for records in row[f"{side}episodes"]]


def _transcript(record: Row, prompt: str) -> str:
    messages, lines = record["messages"], []
    start = next((at + 1 for at, message in enumerate(messages[:-1]) if message["content"] == prompt), 0)
    for message in messages[start:]:
        functions = (call["function"] for call in message.get("tool_calls", ()))
        calls = (f"{each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})" for each in functions)
        content = message["content"]
        texts = (
            [part.get("text") or f"⟨{part['type']}⟩" for part in content] if isinstance(content, list) else [content]
        )
        parts = (message.get("reasoning_content"), *texts, *calls)
        lines.append(f"{message['role']}: {' '.join(filter(None, parts))}")
    return "\n".join(lines)


def best_and_worst(rows: list[Row]) -> BestAndWorst | None:
    """Of the group in `rows` whose rewards differ most, since that one teaches the model most. None without rewards."""
    ends = []
    for row in rows:
        scored = [pair for pair in zip(answer_texts(row), row["rewards"], strict=True) if pair[1] is not None]
        if scored := sorted(scored, key=lambda pair: pair[1]):
            ends.append(BestAndWorst(row["step"], row["prompt"], *scored[-1], *scored[0]))
    return max(ends, key=lambda each: each.best_reward - each.worst_reward, default=None)

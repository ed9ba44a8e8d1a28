"""What `ladle report` plots for a sweep: each finished run's final loss, against its settings, tokens and FLOPs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ladle.runs import RunRecord, as_text
from libs.training import TrainSettings

_MOST_SETTINGS = 4


class Sweep(NamedTuple):
    title: str
    axis: str
    points: dict[int, tuple[Any, float]]
    """x and the final loss, by the run's index."""
    lines: dict[str, list[int]]
    """The runs that differ only in x, by a label with their other settings."""


def sweeps_of(runs: Sequence[RunRecord]) -> list[Sweep]:
    done = {at: run for at, run in enumerate(runs) if run.status.startswith("finished") and "loss" in run.curves}
    if len(done) < 2:
        return []
    # A loss per token cannot compare two tokenizers.
    tokenizers = {(str(run.settings.get("tokenizer")), str(run.settings.get("vocab_size"))) for run in done.values()}
    wanted = ["eval_bpb"] * (len(tokenizers) > 1) + ["eval_loss", "loss"]
    metric = next(name for name in wanted if all(name in run.curves for run in done.values()))
    title, losses = f"Final {metric}", {at: run.final(metric) for at, run in done.items()}

    varied, sweeps = _varied(done), []
    for name, values in list(varied.items())[:_MOST_SETTINGS]:
        lines: dict[str, list[int]] = {}
        for at in done:
            others = (f"{other.split()[0]} {as_text(varied[other][at])}" for other in varied if other != name)
            lines.setdefault(", ".join(others), []).append(at)
        is_number = all(type(value) in (int, float) for value in values.values())
        points = {at: (value if is_number else as_text(value), losses[at]) for at, value in values.items()}
        sweeps.append(Sweep(title, name, points, lines))

    tokens = {at: _tokens(run) for at, run in done.items() if "tokens" in run.curves}
    flops = {at: count * done[at].stamp.get("flops_per_token", 0) for at, count in tokens.items()}
    for axis, amounts in ("trained tokens", tokens), ("FLOPs", flops):
        points = {at: (amount, losses[at]) for at, amount in amounts.items() if amount}
        if len({amount for amount, _ in points.values()}) > 1:
            sweeps.append(Sweep(title, axis, points, {}))
    return sweeps


def _varied(runs: dict[int, RunRecord]) -> dict[str, dict[int, Any]]:
    """Each run's value of the settings that change the result. Those that follow from another only add to its name."""
    found: dict[tuple[str, ...], dict[int, Any]] = {}
    for name in next(iter(runs.values())).settings:
        values = {at: run.settings.get(name) for at, run in runs.items()}
        if name in TrainSettings.free_on_resume or len(set(map(as_text, values.values()))) == 1:
            continue
        for names, others in found.items():
            pairs = {(as_text(others[at]), as_text(values[at])) for at in runs}
            if len(pairs) == len(dict(pairs)):  # Each value of the other setting comes with one value of this.
                found = {(*key, name) if key == names else key: value for key, value in found.items()}
                break
        else:
            found[name,] = values
    return {f"{first} (with {', '.join(rest)})" if rest else first: found[first, *rest] for first, *rest in found}


def _tokens(run: RunRecord) -> float:
    """A branch's earlier steps are in another run's log. They count as steps of its own size."""
    steps, tokens = run.curves["tokens"]
    return float(tokens.sum() + (steps[0] - 1) * tokens[0])

"""The pictures of `ladle report`: an SVG of each chart for the page, and one PNG with the main charts."""

import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ladle.runs import Experts, RunRecord
from ladle.sweeps import Sweep, sweeps_of
from libs.errors import printable
from libs.models.esft.heat_map import heat_map_height, plot_scores


class Chart(NamedTuple):
    metric: str
    title: str
    smoothed: bool = True
    from_zero: bool = False


_MAIN_CHARTS = (
    Chart("loss", "Loss"),
    Chart("eval_loss", "Evaluation loss", smoothed=False),
    Chart("reward", "Reward"),
    Chart("eval_reward", "Evaluation reward", smoothed=False),
    Chart("grad_norm", "Gradient norm"),
    Chart("lr", "Learning rate", smoothed=False, from_zero=True),
    Chart("tokens_per_s", "Tokens per second", from_zero=True),
)
_OTHER_CHARTS = (
    Chart("peak_memory_gib", "Peak memory (GiB)", smoothed=False, from_zero=True),
    Chart("mfu", "Model FLOPs utilisation", from_zero=True),
)
_NOT_CHARTED = re.compile(r"tokens|step_s|(grad|weight)_norm/.*")
_CHARTS_IN_A_ROW = 3
_MOST_EXTRA_CHARTS_IN_PNG = 9
_LONGEST_TITLE = 36
_LONGEST_STATUS = 70

# Okabe and Ito's palette, which colour-blind readers can tell apart. Its yellow is left out: it is too faint on white.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
_DASHES = ("solid", "dashed", "dotted")
_MARKERS = {"solid": "o", "dashed": "s", "dotted": "^"}
_MOST_POINTS = 800
_FEW_POINTS = 40

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A run or a metric may have $ in its name.
    "font.size": 9.5,
    "text.color": "#1f2933",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.labelcolor": "#616e7c",
    "axes.edgecolor": "#cbd2d9",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.formatter.useoffset": False,
    "grid.color": "#e9edf1",
    "xtick.color": "#cbd2d9",
    "xtick.labelcolor": "#616e7c",
    "ytick.labelcolor": "#616e7c",
    "ytick.major.size": 0,
    "ytick.minor.size": 0,
    "figure.constrained_layout.w_pad": 0.08,
    "figure.constrained_layout.h_pad": 0.06,
    "svg.hashsalt": "ladle",  # Without this, an SVG has random ids, and the same runs give a different page.
}


def line_style(index: int) -> tuple[str, str]:
    """The colour and the dashes of the run at `index`."""
    return _COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)]


def charts_of(runs: Sequence[RunRecord]) -> list[Chart]:
    """A chart for each metric that any run logged: the losses, the other standard metrics, and a recipe's own."""
    logged = dict.fromkeys(metric for run in runs for metric in run.curves if not _NOT_CHARTED.fullmatch(metric))
    known = {chart.metric: chart for chart in (*_MAIN_CHARTS, *_OTHER_CHARTS)}
    standard = [chart for chart in known.values() if chart.metric in logged]
    # Each evaluation is already a mean over many batches, so its curve is not smoothed.
    evaluated = {metric for run in runs for metric in run.evaluation_metrics}
    own = [Chart(metric, _title(metric), smoothed=metric not in evaluated) for metric in logged if metric not in known]
    per_file = [chart for chart in own if chart.metric.startswith("eval_loss/")]
    # Sorted so that a term is followed by its evaluation: reward, eval_reward.
    terms = sorted(set(own) - set(per_file), key=lambda chart: (chart.metric.removeprefix("eval_"), len(chart.metric)))
    losses = [chart for chart in standard if chart.metric.endswith("loss")]
    return [*losses, *per_file, *standard[len(losses) :], *terms]


def chart_svg(chart: Chart | Sweep, runs: Sequence[RunRecord]) -> bytes:
    with _figure(4.6, 3.1) as figure:
        _draw_chart(figure.add_subplot(), chart, runs)
        return _encode(figure, "svg", metadata={"Date": None})


def layers_svg(run: RunRecord) -> bytes | None:
    """Each layer's gradient and weight norm, coloured by depth. None if they were not logged."""
    if not (layers := [metric.partition("/")[2] for metric in run.curves if metric.startswith("weight_norm/")]):
        return None
    blocks = sorted((layer for layer in layers if layer[-1:].isdigit()), key=lambda layer: (len(layer), layer))
    shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(blocks)))
    looks = {layer: (shade, "solid") for layer, shade in zip(blocks, shades, strict=True)}
    others = [layer for layer in layers if layer not in looks]
    looks |= {layer: (colour, "dashed") for layer, colour in zip(others, cycle(("#d55e00", "#cc79a7", "#333333")))}
    named = {*blocks[:: max(1, len(blocks) // 4)], *blocks[-1:], *others[:5]}
    with _figure(12, 3.3) as figure:
        for axes, kind in zip(figure.subplots(1, 2), ("grad_norm", "weight_norm"), strict=True):
            for layer, (colour, dashes) in looks.items():
                label = _shorten(layer, _LONGEST_TITLE) if layer in named and kind == "weight_norm" else None
                if (curve := run.curves.get(f"{kind}/{layer}")) is not None:
                    axes.plot(*thin_out(*curve), color=colour, linestyle=dashes, linewidth=1, label=label)
            axes.set(yscale="log", xlabel="step")
            low, high = axes.get_ylim()
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 1e3 * low else (1,)))
            axes.yaxis.set_minor_locator(ticker.NullLocator())
            axes.yaxis.set_major_formatter(_tick_label)
            axes.set_title(kind, loc="left")
        figure.legend(loc="outside right center", frameon=False)
        return _encode(figure, "svg", metadata={"Date": None})


def heat_map_svg(experts: Experts) -> bytes:
    with _figure(14, heat_map_height(experts.scores, experts.function)) as figure:
        plot_scores(figure.add_subplot(), *experts)
        return _encode(figure, "svg", metadata={"Date": None})


def overview_png(runs: Sequence[RunRecord]) -> bytes:
    """From top to bottom: the legend, the losses, a sweep, a recipe's own metrics, other main charts, a heat map."""
    charts = charts_of(runs)
    main = [chart for chart in charts if chart in _MAIN_CHARTS]
    losses = [chart for chart in main if chart.metric.endswith("loss")]
    own = [chart for chart in charts if chart not in (*_MAIN_CHARTS, *_OTHER_CHARTS)][:_MOST_EXTRA_CHARTS_IN_PNG]
    rows = [row for row in (losses, *_in_rows(sweeps_of(runs)), *_in_rows(own), main[len(losses) :]) if row]
    labels = [f"{run.name} ({_shorten(run.status, _LONGEST_STATUS)})" for run in runs]
    name, experts = next(((run.name, run.experts) for run in runs if run.experts), ("", None))
    columns = max(1, min(len(runs), 130 // (max(map(len, labels)) + 10)))
    heights = [0.1 + 0.24 * math.ceil(len(runs) / columns), *(3.3 if row is losses else 2.4 for row in rows)]
    heights += [heat_map_height(experts.scores, experts.function)] if experts else []
    with _figure(11, sum(heights)) as figure:
        legend, *bands = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        styles = map(line_style, range(len(runs)))
        lines = [Line2D([], [], color=colour, ls=dashes, lw=2.5) for colour, dashes in styles]
        legend.legend(lines, labels, loc="center", ncols=columns, frameon=False, fontsize=10)
        for band, row in zip(bands, rows, strict=False):
            for axes, chart in zip(band.subplots(1, len(row), squeeze=False)[0], row, strict=True):
                _draw_chart(axes, chart, runs)
        if experts:
            axes = bands[-1].add_subplot()
            plot_scores(axes, *experts)
            axes.set_title(name if len(runs) > 1 else "", loc="right", fontsize=9.5, fontweight="normal")
        return _encode(figure, "png", dpi=150)


def _in_rows(charts: list[Any]) -> list[list[Any]]:
    width = 2 if len(charts) == 4 else _CHARTS_IN_A_ROW  # Two rows of two, not three and one.
    return [charts[first : first + width] for first in range(0, len(charts), width)]


def _title(metric: str) -> str:
    return f"Evaluation loss: {metric.removeprefix('eval_loss/')}" if metric.startswith("eval_loss/") else metric


def _shorten(text: str, length: int) -> str:
    text = printable(" ".join(text.split()))
    return text if len(text) <= length else f"{text[: length - 1]}…"


@contextmanager
def _figure(width: float, height: float) -> Iterator[Figure]:
    """A figure to draw and encode within the block, in Ladle's style and not that of the user's matplotlibrc."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The page shows names in the browser's fonts.
        yield Figure(figsize=(width, height), layout="constrained")


def _encode(figure: Figure, kind: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, **options)
    return buffer.getvalue()


def _draw_sweep(axes: Axes, sweep: Sweep) -> None:
    """A dot in each run's colour. Grey lines join the runs whose other settings are the same."""
    values = sorted({x for x, _ in sweep.points.values()})
    is_text = isinstance(values[0], str)
    points = {at: (values.index(x) if is_text else x, y) for at, (x, y) in sweep.points.items()}
    for at, point in points.items():
        axes.plot(*point, color=line_style(at)[0], marker=_MARKERS[line_style(at)[1]], zorder=3)
    joined = {label: sorted(points[at] for at in members) for label, members in sweep.lines.items() if len(members) > 1}
    for (label, line), dashes in zip(joined.items(), cycle(("solid", "dashed", "dotted", "dashdot"))):
        axes.plot(*zip(*line, strict=True), color="#9aa5b1", ls=dashes, lw=1, label=_shorten(label, _LONGEST_TITLE))
    if 0 < len(joined) <= 4 and len(sweep.lines) > 1:
        axes.legend(frameon=False, fontsize=8)
    if is_text:  # The values may be paths, which differ at their ends.
        labels = [_shorten(value[::-1], 48 // len(values) + 4)[::-1] for value in values]
        axes.set_xticks(range(len(values)), labels, rotation=30 * (len(values) > 3))
        axes.margins(x=0.2)
    else:
        axes.set_xscale("log" if 0 < 4 * values[0] <= values[-1] else "linear")
        if len(values) <= 7 and sweep.lines:
            axes.set_xticks(values)
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep="") if values[-1] >= 1e4 else "{x:.3g}")
        if axes.get_xscale() == "log" and not (len(values) <= 7 and sweep.lines):
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if values[-1] < 100 * values[0] else (1,)))
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set_title(sweep.title, loc="left")
    axes.set_xlabel(_shorten(sweep.axis, 48))


def _draw_chart(axes: Axes, chart: Chart | Sweep, runs: Sequence[RunRecord]) -> None:
    if isinstance(chart, Sweep):
        return _draw_sweep(axes, chart)
    for index, run in enumerate(runs):
        if chart.metric not in run.curves:
            continue
        (steps, values), (colour, dashes) = run.curves[chart.metric], line_style(index)
        if chart.smoothed and len(steps) > _FEW_POINTS:
            axes.plot(*thin_out(steps, values), color=colour, linewidth=0.6, alpha=0.25, zorder=2)
            values = moving_average(values)
        marker = "o" if len(steps) <= _FEW_POINTS else ""
        axes.plot(*thin_out(steps, values), color=colour, linestyle=dashes, marker=marker, markersize=3, zorder=3)

    every = np.concatenate([run.values(chart.metric) for run in runs])
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    logarithmic = not chart.from_zero and every.min() > 0 and every.max() > 10 * every.min()
    if logarithmic:  # On a linear scale, the large values of the first steps would flatten the rest of the curve.
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if every.max() < 1e3 * every.min() else (1,)))
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    elif chart.from_zero and every.max() > 0:
        axes.set_ylim(0, 1.06 * every.max())
    last_step = max(1, *(run.last_step for run in runs))
    axes.set_xlim(-0.01 * last_step, 1.02 * last_step)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(_tick_label)
    axes.yaxis.set_major_formatter(_small_tick_label if 0 < every.max() < 1e-3 else _tick_label)
    axes.set_title(_shorten(chart.title, _LONGEST_TITLE), loc="left")
    axes.set_ylabel("log scale" if logarithmic else "")
    axes.set_xlabel("step")


def _tick_label(value: float, position: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= unit:
            return f"{value / unit:g}{suffix}"
    return f"{value:g}"


def _small_tick_label(value: float, position: float) -> str:
    return np.format_float_scientific(float(f"{value:g}"), trim="-", exp_digits=1) if value else "0"


def moving_average(values: np.ndarray) -> np.ndarray:
    """A centred average over about 3% of the run. The window is narrower at the start, where a loss falls fastest."""
    index = np.arange(len(values))
    reach = np.minimum(index // 4, max(1, len(values) // 60))
    start, stop = index - reach, np.minimum(index + reach + 1, len(values))
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[stop] - sums[start]) / (stop - start)


def thin_out(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reduce a long curve to its ends and the lowest and highest point of each short stretch, so that spikes stay."""
    if len(steps) <= _MOST_POINTS:
        return steps, values
    kept = {0, len(steps) - 1}
    for stretch in np.array_split(np.arange(len(steps)), _MOST_POINTS // 2):
        kept |= {stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]}
    return steps[sorted(kept)], values[sorted(kept)]

"""A heat map of expert scores, with a row for each layer and a dot on each selected expert."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from libs.models.esft.selection import ExpertConfig, ExpertScores, ScoreFunction

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MEANINGS = {"token": "share of the routing choices", "gate": "mean gate weight"}


def draw_heat_map(scores: ExpertScores, function: ScoreFunction, config: ExpertConfig, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, heat_map_height(scores, function)), layout="constrained")
    plot_scores(figure.add_subplot(), scores, function, config)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def heat_map_height(scores: ExpertScores, function: ScoreFunction) -> float:
    """The figure's height in inches, such that each layer's row is legible."""
    return max(2.8, 1.0 + 0.14 * len(scores.table(function)))


def plot_scores(axes: "Axes", scores: ExpertScores, function: ScoreFunction, config: ExpertConfig) -> None:
    from matplotlib.ticker import MaxNLocator

    table = scores.table(function)
    layers, experts = sorted(table), 1 + max(max(row) for row in table.values())
    grid = np.array([[table[layer].get(expert, np.nan) for expert in range(experts)] for layer in layers])
    chosen = np.array([[expert in config.experts.get(layer, []) for expert in range(experts)] for layer in layers])

    image = axes.imshow(grid, cmap="Blues", vmin=0, aspect="auto", interpolation="none")
    rows, columns = chosen.nonzero()
    axes.scatter(columns, rows, s=min(6, 400 / experts) ** 2, color="#f28e2b", edgecolors="white", linewidths=0.6)
    axes.set_title(f"{chosen.sum():,} of {np.isfinite(grid).sum():,} experts are chosen (dots)", loc="left")
    axes.set(xlabel="expert", ylabel="layer")
    axes.set_yticks(range(len(layers)), [str(layer) for layer in layers], fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(16, integer=True, steps=[1, 2, 4, 8]))
    axes.tick_params(length=0)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    bar = axes.figure.colorbar(image, ax=axes, pad=0.015, fraction=0.03, label=_MEANINGS[function])
    bar.ax.spines[:].set_visible(False)

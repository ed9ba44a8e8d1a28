"""`ladle report`: runs side by side, as one HTML page and a PNG.

The page has no JavaScript and needs no other file. The template escapes all text that comes from a run.
"""

import base64
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ladle.pages import render_page
from ladle.pages.answers import render_answers
from ladle.plots import chart_svg, charts_of, heat_map_svg, layers_svg, line_style, overview_png
from ladle.runs import RunRecord, as_text, read_runs
from ladle.sweeps import sweeps_of
from libs.errors import UserError

_ABSENT = "–"
_MOST_LAYER_CHARTS = 6


def write_report(paths: Sequence[Path], page: Path) -> list[Path]:
    """Write the page of some runs, with a PNG beside it, or of one file of answers. Returns what was written."""
    if page.suffix.lower() not in (".html", ".htm") or page.resolve() == paths[0].resolve():
        raise UserError(f"--output {page} should end in .html, and be another file than {paths[0]}.")
    if len(paths) == 1 and paths[0].is_file():
        files = {page: render_answers(paths[0])}
    else:
        runs = read_runs(paths)
        files = {page: _render(runs), page.with_suffix(".png"): overview_png(runs)}
    page.parent.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        file.write_bytes(content)
    return list(files)


def _render(runs: list[RunRecord]) -> bytes:
    settings = _side_by_side([_settings_of(run) for run in runs])
    # Flags that only some of the runs' recipes have go last. There can be many, and they say little.
    in_order = sorted(settings.items(), key=lambda setting: _ABSENT in setting[1])
    differing = {name: values for name, values in in_order if len(set(values)) > 1}
    logged = dict.fromkeys(metric for run in runs for metric in run.curves)
    # Of a step's metrics, only the plain ones: a recipe may log each reward, and their spread.
    scores = [name for name in logged if re.fullmatch(r"eval_.*(reward|accuracy).*|reward|(reward_)?accuracy", name)]
    return render_page(
        "runs.html",
        runs=runs,
        styles=[line_style(index) for index in range(len(runs))],
        sweeps=[(f"{s.title}, by {s.axis}", _data_url(chart_svg(s, runs))) for s in sweeps_of(runs)],
        layers=[(run.name, _data_url(svg)) for run in runs[:_MOST_LAYER_CHARTS] if (svg := layers_svg(run))],
        summaries=[_summary(run, scores) for run in runs],
        charts=[(chart.title, _data_url(chart_svg(chart, runs))) for chart in charts_of(runs)],
        heat_maps=[(run.name, _data_url(heat_map_svg(run.experts))) for run in runs if run.experts],
        differing=differing,
        shared={name: values for name, values in settings.items() if name not in differing},
    )


def _data_url(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def _summary(run: RunRecord, scores: list[str]) -> dict[str, str]:
    loss, speeds = run.values("loss"), run.values("tokens_per_s")
    memory, seconds = run.values("peak_memory_gib"), round(run.values("step_s").sum())
    return {
        "Steps": f"{run.last_step:,}",
        "Trained tokens": f"{run.values('tokens').sum():,.0f}",
        "Last loss": f"{loss[-1]:.4f}" if len(loss) else _ABSENT,
        "Best evaluation": _best_evaluation(run),
        **{name: f"{run.final(name):.4f}" if name in run.curves else _ABSENT for name in scores},
        "Median tokens/s": f"{np.median(speeds):,.0f}" if len(speeds) else _ABSENT,
        "Peak GiB": f"{memory.max():.2f}" if len(memory) else _ABSENT,
        "Time in steps": f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}",
    }


def _best_evaluation(run: RunRecord) -> str:
    """If the validation data changed during the run, only the losses on the newest data are compared."""
    metric = "eval_loss" if "eval_loss" in run.curves else "eval_reward"
    curve = run.curves.get(metric, np.empty((2, 0)))
    steps, values = curve[:, curve[0] >= run.stamp.get("validation_changed_at", 0)]
    if not len(values):
        return _ABSENT
    best, label = (values.argmin(), "") if metric == "eval_loss" else (values.argmax(), "reward ")
    return f"{label}{values[best]:.4f} at {steps[best]:,.0f}"


def _settings_of(run: RunRecord) -> dict[str, Any]:
    """The run's flags, and other facts that may explain a difference. `output_dir` always differs, so is left out."""
    flags = {name: value for name, value in run.settings.items() if name != "output_dir"}
    stamp = {name.replace("_", " "): run.stamp.get(name) for name in ("data_parallel_ranks", "data_fingerprint")}
    stamp["ran on"] = run.stamp.get("device")
    return flags | stamp | {f"{name} version": version for name, version in run.stamp.get("versions", {}).items()}


def _side_by_side(tables: list[dict[str, Any]]) -> dict[str, list[str]]:
    names = dict.fromkeys(name for table in tables for name in table)
    return {name: [as_text(table.get(name, _ABSENT)) for table in tables] for name in names}

import base64
import json
import shutil
import signal
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.image import imread

from ladle.commands import main
from ladle.plots import charts_of, moving_average, thin_out
from ladle.runs import read_runs
from ladle.sweeps import sweeps_of
from libs.errors import UserError
from libs.training.run.file import write_run_file
from tests.libs.training.run.toy import fail_at, train

MARKUP = '_<img src=x onerror="alert(1)"> $\\frac$ {{ 7*7 }} 模型'


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.tables, self.texts, self._in_cell = [], [], [], False
        self.feed(file.read_text(encoding="utf-8"))
        self.images = {attributes["alt"]: attributes["src"] for tag, attributes in self.tags if tag == "img"}

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, text):
        self.texts.append(text)
        if self._in_cell:
            self.tables[-1][-1][-1] += text


def write_run(folder, rows=(), **settings):
    folder.mkdir(parents=True)
    write_run_file(folder, {"output_dir": str(folder), "seed": 0} | settings, {"recipe": "mine"})
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def steps(count):
    fixed = {"lr": 1e-4, "grad_norm": 1.0, "tokens": 1000, "step_s": 61.0, "tokens_per_s": 2500.0}
    return [{"step": step, "loss": 6 / step} | fixed for step in range(1, count + 1)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A finished run, and a live one with experts, a skipped float16 step, half a line and markup everywhere."""
    folder = tmp_path_factory.mktemp("report")
    evaluations = [{"step": 30, "eval_loss": 0.5}, {"step": 60, "eval_loss": 0.75}]
    (write_run(folder / "runs/Done", steps(60) + evaluations, learning_rate=1e-4, prompt="plain") / "finished").touch()
    rows = [*steps(2), {"step": 3, "loss": 2.0, "grad_norm": None, MARKUP: 1.0}]
    live = write_run(folder / "runs" / MARKUP, rows, learning_rate=2e-4, prompt=MARKUP)
    with (live / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 4, "loss": 1')
    (live / "expert_scores.json").write_text('{"token_scores": {"1": {"0": 0.75, "1": 0.25}}}')
    (live / "sample.txt").write_text(f"</pre>{MARKUP}", "utf-8")
    (live / "expert_cfg.json").write_text('{"experts": {"1": [0]}}')
    main(["report", str(folder / "runs"), "--output", str(folder / "out/page.html")])
    return folder


@pytest.fixture(scope="module")
def page(folder):
    return Page(folder / "out/page.html")


def test_the_summary_has_each_runs_figures_up_to_its_last_whole_line(page):
    _, done, live = page.tables[0]
    assert done == ["Done", "mine", "finished", "60", "60,000", "0.1000", "0.5000 at 30", "2,500", "–", "1:01:00"]
    assert live[2:7] == ["not finished", "3", "2,000", "2.0000", "–"]


def test_only_settings_that_differ_are_listed_as_differing(page):
    assert page.tables[1][1:] == [["learning_rate", "0.0001", "0.0002"], ["prompt", "plain", MARKUP]]
    assert ["seed", "0", "0"] in page.tables[2]


def test_every_metric_has_a_chart_and_the_experts_a_heat_map(page):
    titles = ["Loss", "Evaluation loss", "Gradient norm", "Learning rate", "Tokens per second", MARKUP]
    assert list(page.images)[:-1] == [f"{title}, by step" for title in titles]
    pictures = [base64.b64decode(url.partition(",")[2]) for url in page.images.values()]
    assert all(ElementTree.fromstring(picture).tag.endswith("svg") for picture in pictures)
    assert b"#0072b2" in pictures[0] and b"#d55e00" in pictures[0] and b"1 of 2 experts" in pictures[-1]


def test_names_and_samples_stay_text_and_the_page_needs_no_other_file(page):
    assert f"</pre>{MARKUP}" in page.texts
    assert page.tables[0][2][0] == page.tables[1][0][2] == MARKUP
    for tag, attributes in page.tags:
        assert tag not in ("script", "link", "iframe") and not {"onerror", "href"} & set(attributes)
        assert attributes.get("src", "data:").startswith("data:")


def test_the_png_shows_each_run_in_its_colour(folder):
    pixels = (imread(folder / "out/page.png")[100:600, :, :3] * 255).round()
    for colour in ((0x00, 0x72, 0xB2), (0xD5, 0x5E, 0x00)):
        assert (pixels == colour).all(-1).sum() > 100


def test_a_run_that_has_logged_nothing_yet_gets_a_page(tmp_path):
    main(["report", str(write_run(tmp_path / "run")), "--output", str(tmp_path / "page.html")])
    assert "No step has been logged yet." in (tmp_path / "page.html").read_text()


def test_runs_of_one_name_are_told_apart_and_one_given_twice_counts_once(tmp_path):
    first, second = write_run(tmp_path / "a/run"), write_run(tmp_path / "b/run")
    assert [run.name for run in read_runs([first, second, second / "../run"])] == ["a/run", "b/run"]


def test_a_run_in_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.yaml").write_text("ladle: {format_version: 99}")
    with pytest.raises(UserError, match="format version 99"):
        read_runs([tmp_path])


def test_a_long_run_is_thinned_out_and_keeps_its_spike():
    values = np.ones(1_000_000)
    values[123_456] = 50
    kept_steps, kept_values = thin_out(np.arange(len(values)), values)
    assert len(kept_steps) < 1000 and kept_steps[kept_values.argmax()] == 123_456 and kept_steps[-1] == 999_999


def test_the_moving_average_does_not_lag():
    line = np.linspace(5, 1, 600)
    assert moving_average(line)[:-10] == pytest.approx(line[:-10])


def status_of(folder):
    return read_runs([folder])[0].status


def test_the_report_says_why_a_run_ended(tmp_path):
    seen = []
    train(tmp_path / "whole", during=lambda run, step: seen.append(status_of(run.folder)))
    assert set(seen) == {"still running"} and status_of(tmp_path / "whole") == "finished"

    train(tmp_path / "patient", [9, 1, 2, 3], patience=1)
    assert status_of(tmp_path / "patient") == "finished early by --patience 1 after step 2; exported the best step, 1"

    run = tmp_path / "run"
    train(run, train_steps=9, stop_after_steps=1)
    assert status_of(run) == "stopped by --stop_after_steps after step 1"
    train(run, train_steps=9, stop_after_minutes=1e-9)
    assert status_of(run) == "stopped by --stop_after_minutes after step 2"
    train(run, train_steps=9, during=lambda run, step: signal.raise_signal(signal.SIGTERM))
    assert status_of(run) == "stopped by SIGTERM after step 4"
    with pytest.raises(UserError, match="other settings"):
        train(run, train_steps=8)
    assert status_of(run) == "stopped by SIGTERM after step 4"

    with pytest.raises(KeyError):
        train(run, train_steps=9, during=fail_at(5, KeyError("labels")))
    assert status_of(run) == "failed at step 5: KeyError: 'labels'"
    with pytest.raises(UserError, match="Stopped at step 7"):
        train(run, train_steps=9, during=lambda run, step: run._engine.module.weight.data.fill_(float("nan")))
    assert status_of(run).startswith("stopped by a non-finite loss or gradient at step 7")

    # A copy of a live run's folder is what a kill leaves: the same files, and no lock.
    train(run, train_steps=9, during=lambda run, step: step == 6 and shutil.copytree(run.folder, tmp_path / "killed"))
    assert status_of(tmp_path / "killed") == "killed"


def test_each_files_loss_is_charted_after_the_total_and_no_evaluation_is_smoothed(tmp_path):
    rows = [{"step": 0, "eval_loss": 2, "eval_reward": 0, "eval_loss/code": 3}, {"step": 1, "loss": 1, "reward": 1}]
    charts = charts_of(read_runs([write_run(tmp_path / "run", rows)]))
    assert [(chart.title, chart.smoothed) for chart in charts] == [
        *(("Loss", True), ("Evaluation loss", False), ("Evaluation loss: code", False)),
        *(("Reward", True), ("Evaluation reward", False)),
    ]


def test_the_best_evaluation_is_among_those_on_the_newest_validation_data(tmp_path):
    train(tmp_path / "run", [9, 1, 0, 0], stop_after_steps=1)
    train(tmp_path / "run", [0, 0, 5, 6])
    main(["report", str(tmp_path / "run"), "--output", str(tmp_path / "page.html")])
    assert "5.0000 at 2" in Page(tmp_path / "page.html").tables[0][1]


def test_a_sweep_has_final_losses_by_setting_tokens_and_flops_and_scores_in_its_table(tmp_path):
    for name, (rate, layers, count) in {
        "a": (0.1, 2, 40),
        "b": (0.4, 2, 40),
        "c": (0.1, 6, 80),
        "d": (0.4, 6, 9),
    }.items():
        last = {"step": count, "eval_loss": rate + layers, "eval_accuracy/arc": rate, "eval_reward": 1 - rate}
        rows = [row | {"grad_norm/blocks.0": 1.0, "weight_norm/blocks.0": 2.0} for row in steps(count)]
        settings = {"learning_rate": rate, "num_layers": layers, "d_model": 64 * layers, "wandb_run_name": name}
        run = write_run(tmp_path / name, [{"step": 0, "eval_loss": 0.0}, *rows, last])
        write_run_file(run, settings | {"train_path": MARKUP * layers}, {"recipe": "mine", "flops_per_token": layers})
        if name != "d":
            (run / "finished").touch()
    by_rate, by_size, by_tokens, by_flops = sweeps_of(read_runs([tmp_path]))
    assert (by_rate.axis, by_rate.points) == ("learning_rate", {0: (0.1, 2.1), 1: (0.4, 2.4), 2: (0.1, 6.1)})
    assert by_rate.lines == {"num_layers 2": [0, 1], "num_layers 6": [2]}
    assert by_size.axis == "num_layers (with d_model, train_path)"
    assert by_tokens.points[2] == (80_000, 6.1) and by_flops.points[2] == (480_000, 6.1)

    main(["report", str(tmp_path), "--output", str(tmp_path / "page.html")])
    page = Page(tmp_path / "page.html")
    row = dict(zip(*page.tables[0][:2], strict=True))
    assert (row["eval_accuracy/arc"], row["eval_reward"]) == ("0.1000", "0.9000")
    assert {"Final eval_loss, by FLOPs", "Gradient and weight norms of each layer, by step"} <= page.images.keys()
    assert not any("blocks.0" in title for title in page.images)

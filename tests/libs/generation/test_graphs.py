from types import SimpleNamespace

from libs.generation import graphs


def test_each_size_runs_once_as_it_is_and_is_then_captured_once(monkeypatch):
    events = []

    def capture(self, step, rows):
        events.append(f"capture {rows}")
        return SimpleNamespace(replay=lambda: events.append(f"replay {rows}"))

    monkeypatch.setattr(graphs.Graphs, "_capture", capture)
    runner = graphs.Graphs(enabled=True)
    for rows in (4, 4, 2, 4):
        runner.run(events.append, rows)
    assert events == [4, "capture 4", "replay 4", 2, "replay 4"]


def test_after_a_failed_capture_every_step_still_runs_and_the_log_says_why(monkeypatch):
    def capture(*_):
        raise RuntimeError("operation not permitted\nwhen stream is capturing")

    steps, warnings, runner = [], [], graphs.Graphs(enabled=True)
    monkeypatch.setattr(graphs.Graphs, "_capture", capture)
    monkeypatch.setattr(graphs, "_warn_once", warnings.append)
    for _ in range(4):
        runner.run(steps.append, 2)
    assert steps == [2] * 4 and warnings == ["operation not permitted"]

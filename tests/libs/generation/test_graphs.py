from types import SimpleNamespace

import torch

from libs.generation import graphs


def test_each_size_runs_once_as_it_is_and_is_then_captured_once_and_gets_new_inputs(monkeypatch):
    events = []

    def capture(self, step, inputs):
        events.append(f"capture {len(inputs[0])}")
        buffer, output = inputs[0].clone(), inputs[0].clone()
        return graphs._Captured(
            SimpleNamespace(replay=lambda: output.copy_(2 * buffer)), [buffer], (output,), [*inputs]
        )

    monkeypatch.setattr(graphs.Graphs, "_capture", capture)
    runner, inputs = graphs.Graphs(enabled=True), [torch.rand(rows) for rows in (4, 4, 2, 4)]
    outputs = [runner.run(lambda x: events.append(len(x)) or (2 * x,), x)[0] for x in inputs]
    assert events == [4, "capture 4", 2] and all(map(torch.equal, outputs, (2 * x for x in inputs)))


def test_a_failed_capture_is_tried_again_ever_more_rarely_and_every_step_still_runs(monkeypatch):
    def capture(*_):
        raise RuntimeError("operation not permitted\nwhen stream is capturing")

    steps, warnings, runner = [], [], graphs.Graphs(enabled=True)
    monkeypatch.setattr(graphs.Graphs, "_capture", capture)
    monkeypatch.setattr(graphs, "_warn_once", lambda cause: warnings.append((len(steps), cause)))
    for _ in range(200):
        runner.run(steps.append, 2)
    assert steps == [2] * 200 and warnings == [(n, "operation not permitted") for n in (1, 15, 127)]

"""A training script with one weight, which rises by 1 in each step. So a weight says which step it is from."""

from contextlib import suppress

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from libs.data import Batch
from libs.parallel import Mesh, data_parallel
from libs.training import Run, Schedule, TorchEngine, TrainSettings


class Steps:
    """As validation data, its loss after step k is `losses[k]`."""

    def __init__(self, losses=()):
        self.losses, self.fingerprint = losses, str(losses).replace(",", "")

    def __len__(self):
        return 1

    def __getitem__(self, step):
        return Batch([{"losses": self.losses}], 1, 1, 1)


def scripted_loss(model, micro_batch):
    return torch.tensor(float(micro_batch["losses"][round(model.weight.item())]))


def train(folder, losses=None, *, during=None, export=None, before=True, kind=TrainSettings, code=(), **flags):
    """`during(run, step)` runs after each step, and `export(folder)` in `finish`. `before` evaluates at the start."""
    defaults = {"train_steps": len(losses) - 1, "eval_interval": 1} if losses else {"train_steps": 3}
    settings = kind(**defaults | {"output_dir": str(folder), "dtype": "float32", "lr_scheduler": "constant"} | flags)
    mesh, model, dev = Mesh.from_env("cpu"), nn.Linear(1, 1, bias=False), Steps(losses) if losses else None
    nn.init.zeros_(model.weight)
    with suppress(SystemExit), Run(settings.model_copy(update={"grad_clip": 0}), mesh, code=code) as run:
        engine = TorchEngine(data_parallel(model, [], mesh), torch.optim.SGD(model.parameters(), 1), run.settings, mesh)
        schedule = Schedule.of(run.settings, run.settings.train_steps)
        run.start(engine, Steps(), schedule)
        if before:
            run.evaluate_before_training(dev, scripted_loss)
        for step, batch in run.steps():
            engine.accumulate(batch, lambda model, _: -model(torch.ones(1)).sum())
            run.log(step, **engine.update())
            if dev and run.is_due(step, settings.eval_interval):
                run.log_evaluation(step, engine.evaluate_terms(dev, scripted_loss)["loss"], batches=dev)
            run.save_if_due(step)
            if during:
                run._saver.wait()
                during(run, step)
        with run.finish() as staging:
            save_file(dict(engine.weights()), staging / "model.safetensors")
            if export:
                export(staging)


def exported_step(folder):
    return load_file(folder / "model.safetensors")["weight"].item()


def fail_at(when, error):
    def during(run, step):
        if step == when:
            raise error

    return during

"""Tune a model on preference pairs with DPO, IPO, SimPO or ORPO, or on thumbs up and down with KTO.

A pair is one prompt with two answers. The prompt is computed once for both, and there is no padding. The reference
model's log-probabilities are computed once, before training, so there is never a second model in memory.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import libs.startup  # noqa: F401 (It prints a first line while torch loads.)
from config import Settings
from libs.data import Batch, PairBatches
from libs.finetuning import Finetuning, plan_finetuning, with_balance_loss, with_reference
from libs.parallel import Mesh
from libs.training import Run, Schedule, evaluated_batches, main
from losses import kto_loss, kto_totals, preference_loss


def train(settings: Settings) -> None:
    if settings.dry_run:
        return plan_finetuning(settings, settings.load_data)
    mesh = Mesh.from_env(settings.device)
    with Run(settings, mesh) as run:
        job = Finetuning(run, dropout=False)
        source, model = job.source, job.model
        objective = partial(kto_loss if settings.loss == "kto" else preference_loss, settings=settings)
        balanced: Callable[..., Any] = with_balance_loss(objective, model, settings)

        data = job.check(run.settings.load_data(source.tokenizer))
        batches, dev_batches = PairBatches.of(data, run.batching, run.settings.dev_batching(mesh))
        if settings.has_reference:  # This adds micro_batch["reference"], and stores it in the run's folder.
            batches, dev_batches = with_reference(run, source, batches, dev_batches, settings.reference_model)

        engine = job.build_engine()
        schedule = Schedule.of(settings, settings.total_steps(batches))
        run.start(engine, batches, schedule, flops_per_token=model.flops_per_token())

        def loss_for(together: Iterable[Batch]) -> Callable[..., Any]:
            """KTO's KL term is one number for a whole step, or for a whole evaluation, so it is computed first."""
            return partial(balanced, totals=kto_totals(engine, together)) if settings.loss == "kto" else balanced

        held_out = partial(evaluated_batches, dev_batches, settings.eval_iters)
        if run.needs_evaluation:  # Logged as step 0.
            run.evaluate_before_training(dev_batches, loss_for(held_out()) if dev_batches else balanced)

        for step, batch in run.steps():
            engine.accumulate(batch, loss_for([batch]))
            run.log(step, **engine.update(schedule(step)))
            if dev_batches and run.is_due(step, settings.eval_interval):
                run.evaluate(step, dev_batches, loss_for(held_out()))
            run.save_if_due(step)

        with run.finish() as folder:
            job.export(engine, folder, data.stop_token_ids)


if __name__ == "__main__":
    main(train, Settings)

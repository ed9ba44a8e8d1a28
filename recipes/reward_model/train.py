"""Train a reward model on preference pairs, thumbs up and down, or scores, whole or with LoRA.

The model's head gives one number for a conversation. A pair's prompt is computed once for both answers, there is no
padding, and no logits are computed. The result is a transformers sequence classifier, and works as --reward in grpo.
"""

from functools import partial

import libs.startup  # noqa: F401 (It prints a first line while torch loads.)
from config import Settings
from libs.data import PairBatches
from libs.finetuning import Finetuning, plan_finetuning, with_balance_loss
from libs.parallel import Mesh
from libs.training import Run, Schedule, main
from losses import reward_loss


def train(settings: Settings) -> None:
    if settings.dry_run:
        return plan_finetuning(settings, settings.load_data)
    mesh = Mesh.from_env(settings.device)
    with Run(settings, mesh) as run:
        job = Finetuning(run, dropout=False)
        data = job.check(run.settings.load_data(job.source.tokenizer))
        batches, dev_batches = PairBatches.of(data, run.batching, run.settings.dev_batching(mesh))
        (form,) = data.forms
        objective = partial(reward_loss, form=form, center_weight=settings.center_weight)
        loss_fn = with_balance_loss(objective, job.model, settings)

        engine = job.build_engine()
        schedule = Schedule.of(settings, settings.total_steps(batches))
        run.start(engine, batches, schedule, flops_per_token=job.model.flops_per_token())
        run.evaluate_before_training(dev_batches, loss_fn)  # Logged as step 0.

        for step, batch in run.steps():
            engine.accumulate(batch, loss_fn)
            run.log(step, **engine.update(schedule(step)))
            if dev_batches and run.is_due(step, settings.eval_interval):
                run.evaluate(step, dev_batches, loss_fn)
            run.save_if_due(step)

        with run.finish() as folder:
            job.export(engine, folder, data.stop_token_ids)


if __name__ == "__main__":
    main(train, Settings)

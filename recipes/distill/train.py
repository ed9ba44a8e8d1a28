"""Teach a small model to predict as a larger one does, on its own answers or on the data's, whole or with LoRA.

In each step the student answers the prompts, and both models read the same packed rows. The loss is the divergence
between their distributions over the whole vocabulary, at every token of the answers.
"""

import logging
from functools import partial

import libs.startup  # noqa: F401 (It prints a first line while torch loads.)
from config import Settings
from libs.data import GroupBatches
from libs.finetuning import Finetuning, held_out_prompts, plan_finetuning, with_balance_loss
from libs.parallel import Mesh
from libs.training import Run, Schedule, main
from losses import distillation_loss
from rollouts import Rollouts

logger = logging.getLogger(__name__)


def train(settings: Settings) -> None:
    episodes = settings.open_episodes(settings.timeout_minutes)
    if settings.dry_run:
        settings.check_teacher()
        if settings.on_policy:
            logger.info("The plan is for the update. Sampling also needs the whole student on each rank, and a cache.")
        return plan_finetuning(settings, settings.load_data)
    mesh = Mesh.from_env(settings.device)
    with Run(settings, mesh, code=episodes.source_files()) as run:
        job = Finetuning(run, dropout=False)
        source, student = job.source, job.model
        data = job.check(run.settings.load_data(source.tokenizer))
        if episodes:
            for prompts in (data.prompts(data.train), held_out_prompts(data, run.settings)):
                episodes.check(data.template, prompts, settings.seq_len)
        batches, dev_batches = GroupBatches.of(data, run.batching, run.settings.dev_batching(mesh))

        teacher = run.settings.load_teacher(source, mesh)
        logger.info("teacher: %s", teacher.describe())
        vocab_size = min(len(source.tokenizer), student.config.vocab_size)  # Models pad theirs to different sizes.
        loss = partial(distillation_loss, student=student, teacher=teacher, vocab_size=vocab_size, settings=settings)
        loss_fn = with_balance_loss(loss, student, settings)

        engine = job.build_engine()
        schedule = Schedule.of(settings, settings.total_steps(batches))
        steps_done = run.start(engine, batches, schedule)
        rollouts = Rollouts(job, data, episodes, run.settings, mesh) if settings.on_policy else None

        def evaluate(step: int, held_out: GroupBatches) -> None:
            run.evaluate(step, rollouts.held_out(held_out) if rollouts else held_out, loss_fn)

        if dev_batches and run.needs_evaluation:
            evaluate(steps_done, dev_batches)

        for step, batch in run.steps():
            metrics: dict[str, float] = {}
            if rollouts:  # The student's answers take the place of the data's.
                batch, (_, rows, metrics) = rollouts.step(batches, step)
                run.log_completions(step, rows)
            engine.accumulate(batch, loss_fn)
            run.log(step, **engine.update(schedule(step)), **metrics)
            if dev_batches and run.is_due(step, settings.eval_interval):
                evaluate(step, dev_batches)
            run.save_if_due(step)

        with run.finish() as folder:
            job.export(engine, folder, data.stop_token_ids)


if __name__ == "__main__":
    main(train, Settings)

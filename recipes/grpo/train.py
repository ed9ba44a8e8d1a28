"""Train a model against reward functions with GRPO, DAPO, Dr. GRPO, CISPO or GSPO, whole or with LoRA.

Each step samples several answers to each prompt, scores them, and moves the model towards the better answers of each
group. An answer may be an episode of several turns, with tools. One copy of the model both samples and trains, unless
--sampler_url names a server. In both, a prompt is computed once for its whole group.
"""

import logging
from contextlib import ExitStack
from functools import partial

import libs.startup  # noqa: F401 (It prints a first line while torch loads.)
from config import Settings
from libs.errors import UserError
from libs.finetuning import (
    Finetuning,
    InitialWeights,
    completion_rows,
    held_out_prompts,
    open_rewards,
    plan_finetuning,
    with_balance_loss,
)
from libs.generation import episode_metrics
from libs.parallel import Mesh
from libs.training import Run, Schedule, main
from losses import advantages_of, policy_loss, token_log_probs
from rollouts import Monitor, training_batch
from sampler import Sampler, open_server

logger = logging.getLogger(__name__)


def train(settings: Settings) -> None:
    rewards = open_rewards(settings, weights=not settings.dry_run)
    episodes = settings.open_episodes(settings.timeout_minutes)
    if not (settings.reward or episodes.has_reward):
        raise UserError("--reward is needed, since the environment has no get_reward().")
    if settings.dry_run:
        if not settings.sampler_url:
            logger.info("The plan is for the update. Sampling also needs the whole model on each rank, and its cache.")
        return plan_finetuning(settings, settings.load_data)
    mesh = Mesh.from_env(settings.device)
    with Run(settings, mesh, code=rewards.source_files() + episodes.source_files()) as run, ExitStack() as stack:
        job = Finetuning(run, dropout=False)
        server = stack.enter_context(open_server(run, job))
        source, model, tokenizer = job.source, job.model, job.source.tokenizer
        loss_fn = with_balance_loss(partial(policy_loss, settings=settings), model, settings)

        data = job.check(run.settings.load_data(tokenizer))
        if server and data.images:
            raise UserError("--sampler_url sends the server token ids, and so cannot sample from prompts with images.")
        dev_prompts = held_out_prompts(data, run.settings)
        for each in (data.prompts(data.train), dev_prompts):
            rewards.check(each, episodes.has_environment)
            episodes.check(data.template, each, settings.seq_len)
        order = data.train.batches(run.batching)

        engine = job.build_engine()
        initial = InitialWeights(engine) if settings.beta else None
        if initial:  # Checkpoints do not hold the reference, so a run that continues reads it again.
            run.require_same("the base model", source.base.fingerprint())
        schedule = Schedule.of(settings, settings.total_steps(order))
        steps_done = run.start(engine, order, schedule)

        score = partial(rewards.score, mesh=mesh, total_steps=schedule.total_steps)
        sampler, monitor = Sampler(run, job, engine, data, order, episodes, server), Monitor(settings)

        def evaluate(step: int) -> None:
            answers = sampler.greedy(dev_prompts)
            metrics = score(dev_prompts, answers, step=step).metrics | episode_metrics(answers)
            run.log_evaluation(step, batches=None, **{f"eval_{name}": value for name, value in metrics.items()})

        if dev_prompts and run.needs_evaluation:
            evaluate(steps_done)

        for step, _ in run.steps():
            # Sample.
            prompts, answers, cost = sampler.for_step(step)

            # Score.
            scores = score(prompts, answers, step=step)
            totals = [[each.total for each in group] for group in scores.groups]

            # Compute advantages: compare each answer with the others to the same prompt.
            batch = training_batch(prompts, answers, list(map(advantages_of, totals)), run.settings, mesh)

            # Update. Meanwhile the server, if there is one, samples the next step.
            with sampler.working_ahead(step):
                if initial:
                    with initial.swapped_in():
                        references = engine.predict(batch, partial(token_log_probs, settings=settings))
                    for micro_batch, reference in zip(batch.micro_batches, references, strict=True):
                        micro_batch["reference"] = reference
                updates = []
                for _ in range(settings.updates_per_batch):
                    engine.accumulate(batch, loss_fn)
                    updates.append(engine.update(schedule(step)))

            run.log(step, **scores.metrics | monitor.metrics(answers, totals, updates) | cost)
            run.log_completions(step, completion_rows(prompts, answers, scores.groups))
            if dev_prompts and run.is_due(step, settings.eval_interval):
                evaluate(step)
            run.save_if_due(step)

        with run.finish() as folder:
            job.export(engine, folder, data.stop_token_ids)


if __name__ == "__main__":
    main(train, Settings)

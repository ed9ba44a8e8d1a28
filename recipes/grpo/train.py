"""Train a model against reward functions with GRPO, DAPO, Dr. GRPO, CISPO or GSPO, whole or with LoRA.

Each step samples several answers to each prompt, scores them, and moves the model towards the better answers of each
group. An answer may be an episode of several turns, with tools. One copy of the model both samples and trains. In both,
a prompt is computed once for its whole group.
"""

import logging
import time
from dataclasses import replace
from functools import partial
from statistics import fmean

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
    sampling_for,
    with_balance_loss,
)
from libs.generation import Generator, episode_metrics
from libs.parallel import Mesh, derive_seed
from libs.training import Run, Schedule, main
from losses import advantages_of, policy_loss, token_log_probs
from rollouts import Monitor, training_batch

logger = logging.getLogger(__name__)


def train(settings: Settings) -> None:
    rewards = open_rewards(settings, weights=not settings.dry_run)
    episodes = settings.open_episodes(settings.timeout_minutes)
    if not (settings.reward or episodes.has_reward):
        raise UserError("--reward is needed, since the environment has no get_reward().")
    if settings.dry_run:
        logger.info("The plan is for the update. Sampling also needs the whole model on each rank, and its cache.")
        return plan_finetuning(settings, settings.load_data)
    mesh = Mesh.from_env(settings.device)
    with Run(settings, mesh, code=rewards.source_files() + episodes.source_files()) as run:
        job = Finetuning(run, dropout=False)
        source, model, tokenizer = job.source, job.model, job.source.tokenizer
        loss_fn = with_balance_loss(partial(policy_loss, settings=settings), model, settings)

        data = job.check(run.settings.load_data(tokenizer))
        train_prompts, dev_prompts = data.prompts(data.train), held_out_prompts(data, run.settings)
        for each in (train_prompts, dev_prompts):
            rewards.check(each, episodes.has_environment)
            episodes.check(data.template, each, settings.seq_len)
        order = data.train.batches(run.batching)  # Which prompts are in which step.

        engine = job.build_engine()
        initial = InitialWeights(engine) if settings.beta else None
        if initial:  # Checkpoints do not hold the reference, so a run that continues reads it again.
            run.require_same("the base model", source.base.fingerprint())
        schedule = Schedule.of(settings, settings.total_steps(order))
        steps_done = run.start(engine, order, schedule)

        greedy = sampling_for(source, data, settings.max_new_tokens)
        drawing = replace(greedy, temperature=settings.temperature, top_p=settings.top_p)
        score = partial(rewards.score, mesh=mesh, total_steps=schedule.total_steps)
        generator, monitor = Generator(model, mesh), Monitor(settings)
        sample = partial(episodes.answer, generator, data.template, mesh=mesh, max_tokens=settings.seq_len)

        def evaluate(step: int) -> None:
            with generator.loaded():
                answers = sample(dev_prompts, sampling=greedy, count=1)
            metrics = score(dev_prompts, answers, step=step).metrics | episode_metrics(answers)
            run.log_evaluation(step, batches=None, **{f"eval_{name}": value for name, value in metrics.items()})

        if dev_prompts and run.needs_evaluation:
            evaluate(steps_done)

        for step, _ in run.steps():
            # Sample. The draws depend only on the seed and the step, so a run that continues repeats them.
            prompts, started = [train_prompts[index] for index in order.indices(step)], time.perf_counter()
            sampling, prefilled = replace(drawing, seed=derive_seed(settings.seed, step)), generator.prefilled_tokens
            with generator.loaded():  # It takes the weights as they are now.
                answers = sample(prompts, sampling=sampling, count=settings.num_generations)
            prefilled = sum(mesh.gather(generator.prefilled_tokens - prefilled))
            cost = {"prefilled_tokens": prefilled, "generate_s": time.perf_counter() - started}

            # Score, and compare each answer with the others to the same prompt.
            scores = score(prompts, answers, step=step)
            totals = [[each.total for each in group] for group in scores.groups]
            batch = training_batch(prompts, answers, list(map(advantages_of, totals)), run.settings, mesh)

            if initial:
                with initial.swapped_in():
                    references = engine.predict(batch, partial(token_log_probs, settings=settings))
                for micro_batch, reference in zip(batch.micro_batches, references, strict=True):
                    micro_batch["reference"] = reference

            # Update.
            updates = []
            for _ in range(settings.updates_per_batch):
                engine.accumulate(batch, loss_fn)
                updates.append(engine.update(schedule(step)))

            means = {name: fmean(update[name] for update in updates) for name in updates[0]}
            run.log(step, **scores.metrics | monitor.metrics(answers, totals) | means | cost)
            run.log_completions(step, completion_rows(prompts, answers, scores.groups))
            if dev_prompts and run.is_due(step, settings.eval_interval):
                evaluate(step)
            run.save_if_due(step)

        with run.finish() as folder:
            job.export(engine, folder, data.stop_token_ids)


if __name__ == "__main__":
    main(train, Settings)

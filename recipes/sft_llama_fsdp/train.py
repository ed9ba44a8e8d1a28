"""Fine-tune a Llama-like model, whole or with LoRA, on one process, FSDP2 or DeepSpeed ZeRO.

The examples of a step are packed together without padding. Examples that start with the same tokens (a system prompt,
say) share them, so those tokens are computed once, and logits are computed only where there is a loss. The gradient is
the same as if each example were run alone.
"""

import libs.startup  # noqa: F401 (It prints a first line while torch loads.)
from config import Settings
from data import load_data
from evaluate import evaluate_held_out
from libs.finetuning import Finetuning, held_out_reward, open_rewards, plan_finetuning, preview, with_balance_loss
from libs.parallel import Mesh
from libs.training import Run, Schedule, main, model_loss


def train(settings: Settings) -> None:
    rewards = open_rewards(settings, weights=not settings.dry_run)
    if settings.dry_run and not settings.eval_only:
        return plan_finetuning(settings, lambda tokenizer: load_data(settings, tokenizer)[0])
    mesh = Mesh.from_env(settings.device)
    if settings.eval_only:
        return evaluate_held_out(settings, mesh)

    with Run(settings, mesh, code=rewards.source_files()) as run:
        job = Finetuning(run)  # The model has no weights until build_engine has sharded it.
        source, model = job.source, job.model
        # For another objective, replace model_loss with a function of your own: loss_fn(model, micro_batch).
        # To evaluate with it too, pass it to run.evaluate_before_training and run.evaluate.
        loss_fn = with_balance_loss(model_loss, model, settings)

        data, task = load_data(run.settings, source.tokenizer)
        job.check(data)
        batches, _ = data.batches(run.batching)
        dev_batches = data.dev.batches(run.settings.dev_batching(mesh)) if data.dev else None
        if settings.reward:  # Each evaluation then also generates answers, and logs their score as eval_reward.
            run.add_to_evaluations(held_out_reward(rewards, source, model, data, run.settings, mesh))

        engine = job.build_engine()
        schedule = Schedule.of(settings, settings.total_steps(batches))
        steps_done = run.start(engine, batches, schedule, flops_per_token=model.flops_per_token())
        if steps_done == 0 and settings.preview_tokens:
            preview("Before training", source, model, data, mesh, settings.preview_tokens)
        run.evaluate_before_training(dev_batches)  # Logged as step 0.

        for step, batch in run.steps():
            engine.accumulate(batch, loss_fn)
            run.log(step, **engine.update(schedule(step)))
            if dev_batches and run.is_due(step, settings.eval_interval):
                run.evaluate(step, dev_batches)
            run.save_if_due(step)

        with run.finish() as folder:
            if settings.preview_tokens:
                run.save_sample(preview("After training", source, model, data, mesh, settings.preview_tokens))
            job.export(engine, folder, data.stop_token_ids)
            if task and mesh.is_main:
                task.save(folder)


if __name__ == "__main__":
    main(train, Settings)

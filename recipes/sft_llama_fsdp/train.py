"""Fine-tune a Llama-like model, whole or with LoRA, on one process, FSDP2 or DeepSpeed ZeRO.

The examples of a step are packed together without padding. Examples that start with the same tokens (a system prompt,
say) share them, so those tokens are computed once, and logits are computed only where there is a loss. The gradient is
the same as if each example were run alone.
"""

import logging

from config import Settings
from data import load_data
from evaluate import evaluate_held_out
from libs.finetuning import ModelSource, build_engine, held_out_reward, plan_finetuning, preview, with_balance_loss
from libs.generation import Rewards
from libs.kernels import Kernels
from libs.parallel import Mesh
from libs.training import Run, Schedule, main, model_loss

logger = logging.getLogger(__name__)


def train(settings: Settings) -> None:
    rewards = Rewards(settings.reward, settings.reward_weights, settings.timeout_minutes)
    if settings.dry_run and not settings.eval_only:
        return plan_finetuning(settings, lambda tokenizer: load_data(settings, tokenizer)[0])
    mesh = Mesh.from_env(settings.device)
    if settings.eval_only:
        return evaluate_held_out(settings, mesh)

    with Run(settings, mesh) as run:
        source = ModelSource.of_run(run)
        settings = run.settings
        kernels = Kernels(settings.kernels, mesh.device)
        logger.info("kernels: %s", kernels.describe())

        # The model has no weights yet. build_engine shards it, and each rank then reads only its own slices.
        model, read = source.build(kernels, settings.compute_dtype, settings.seq_len)
        logger.info("model: %s", model.describe())
        settings = run.plan(model)  # This chooses --micro_batch_size auto.
        # For another objective, replace model_loss with a function of your own: loss_fn(model, micro_batch).
        # To evaluate with it too, pass it to run.evaluate_before_training and run.evaluate.
        loss_fn = with_balance_loss(model_loss, model, settings)

        data, task = load_data(settings, source.tokenizer)
        logger.info("%s", data.summary())
        batches, _ = data.batches(settings.batching(mesh))
        dev_batches = data.dev.batches(settings.dev_batching(mesh)) if data.dev else None
        source.check_tokens(model, data)
        if settings.reward:  # Each evaluation then also generates answers, and logs their score as eval_reward.
            run.add_to_evaluations(held_out_reward(rewards, source, model, data, settings, mesh))

        engine = build_engine(model, read, settings, mesh)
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
            weights = engine.weights()  # An iterator: the shards are gathered one tensor at a time.
            source.export(model, weights, folder, mesh, stop_token_ids=data.stop_token_ids, dtype=settings.export_dtype)
            if task and mesh.is_main:
                task.save(folder)


if __name__ == "__main__":
    main(train, Settings)

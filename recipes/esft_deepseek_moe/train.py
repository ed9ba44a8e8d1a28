"""Expert-specialized fine-tuning (ESFT): train only the experts that a task routes to most.

One command scores the experts on the task, selects the best, and trains them. It reports the loss on the task and on
general data, before and after. Frozen experts need no gradients and no optimizer state, and the result is a small
adapter that holds only the trained weights.
"""

import json
import logging
from functools import partial
from pathlib import Path
from typing import Any, cast

import libs.startup  # noqa: F401 (It prints a first line while torch loads.)
from config import Settings
from libs.data import MicroBatch
from libs.errors import UserError
from libs.finetuning import Finetuning, ModelSource
from libs.models import (
    AdapterOrigin,
    ExpertAdapter,
    ExpertConfig,
    MoeLM,
    balance_loss,
    draw_heat_map,
    write_adapter_weights,
    write_model_card,
)
from libs.parallel import Mesh
from libs.training import Loss, Run, Schedule, count_parameters, main, model_loss
from plan import dry_run
from select_experts import choose, earlier_run, given_selection, score
from task import Task, with_batch_in_examples
from toy import open_base

logger = logging.getLogger(__name__)


def train(settings: Settings) -> None:
    if settings.dry_run:
        return dry_run(settings)
    mesh = Mesh.from_env(settings.device, ep=settings.ep_size)
    with Run(with_batch_in_examples(settings, mesh), mesh) as run:
        source = open_base(settings.base_model_path, mesh, settings.toy_steps)
        task = Task(run.settings, source.tokenizer, run.batching)
        task.require_vocabulary(source.base.config.vocab_size)
        # The model starts on the meta device, so that each rank reads its own experts and no others.
        job = Finetuning(run, source, choose_experts=partial(select, source=source, task=task, run=run))
        model = cast(MoeLM, job.model)
        if task.settings != run.settings:  # The micro-batch that the plan chooses depends on which experts train.
            task = Task(run.settings, source.tokenizer, run.batching)

        engine = job.build_engine()
        schedule = Schedule.of(settings, settings.total_steps(task.batches))
        weight = model.balance_weight if settings.balance_loss_weight is None else settings.balance_loss_weight
        loss_fn: Any = partial(loss_with_balance, weight=weight) if model.routers_train else model_loss
        dev_batches = task.held_out.get("task")

        def evaluate() -> dict[str, float]:
            """eval_loss on the task (and eval_loss/FILE for each of several --dev_path files), and general_loss."""
            terms = engine.evaluate_terms(dev_batches) if dev_batches else {}
            general_loss = engine.evaluate_terms(task.held_out["general"])["loss"]
            return {f"eval_{name}": value for name, value in terms.items()} | {"general_loss": general_loss}

        # Until run.start() loads a checkpoint, the weights are the base model's, even in a run that resumes.
        before, after = evaluate(), None
        done = run.start(engine, task.batches, schedule, flops_per_token=model.flops_per_token())
        if not dev_batches:
            run.evaluate_before_training(None)  # This refuses --patience, which needs validation data.
        elif run.needs_evaluation:
            is_base = run.fresh and not settings.init_from
            run.log_evaluation(done, batches=dev_batches, **(before if is_base else evaluate()))

        for step, batch in run.steps():
            engine.accumulate(batch, loss_fn)
            run.log(step, **engine.update(schedule(step)))
            if dev_batches and run.is_due(step, settings.eval_interval):
                after = evaluate()
                run.log_evaluation(step, batches=dev_batches, **after)
            run.save_if_due(step)

        if (settings.export_best or settings.patience) and (best := run.restore_best(engine)):
            logger.info("The adapter is made from step %d, which has the lowest evaluation loss.", best.step)
            after = None
        after = after or evaluate()
        parameters, trained = count_parameters(engine)
        with run.finish() as folder:
            size = write_adapter_weights(model, folder, mesh)
            result = {"parameters": parameters, "trained_parameters": trained, "adapter_bytes": size}
            report = json.dumps(result | compare(before, after))
            logger.info(
                f"Trained {trained:,} parameters ({trained / parameters:.1%}); the adapter is {size / 2**20:,.1f} MiB."
            )
            if mesh.is_main:
                (folder / "result.json").write_text(report + "\n")
                write_model_card(folder, source.base)
        if mesh.is_main:
            print(report)


def loss_with_balance(model: MoeLM, micro_batch: MicroBatch, weight: float) -> Loss:
    """Without the balance loss, a router that trains would learn to send every token to the experts that train."""
    with model.recording() as routes:
        total = model(**micro_batch)
    return Loss(total, penalties={"balance_loss": weight * balance_loss(routes, micro_batch["forest"])})


def select(model: MoeLM, source: ModelSource, task: Task, run: Run[Settings]) -> None:
    """Decide which experts train, and record that in the run's folder. A resumed run keeps its earlier choice."""
    settings, base, scores = run.settings, source.base, None
    earlier = earlier_run(run, base)
    file = settings.expert_config or (earlier and earlier / ExpertAdapter.CONFIG_FILE)
    if config := model.selection:  # --base_model_path is an ESFT adapter, which trains further.
        if run.fresh and (flags := given_selection(settings, "expert_config")):
            raise UserError(f"--{min(flags)} would have no effect: {settings.base_model_path} keeps its experts.")
    elif file:
        model.select(config := ExpertConfig.read(file), str(file))
    else:
        scores = score(model, source, task.data.train, settings, run.mesh)
        model.select(config := choose(scores, model.expert_counts, settings, settings.seed), "The selection")
    logger.info("%s", model.describe_selection())
    if settings.balance_loss_weight is not None and not model.routers_train:
        raise UserError('--balance_loss_weight would have no effect: the expert config has "non_expert_modules" off.')

    def write(folder: Path) -> None:
        (model.selection or config).write(folder / ExpertAdapter.CONFIG_FILE)
        AdapterOrigin.of(base, task.data.template.tokenizer.chat_template, task.data.stop_token_ids).write(folder)
        if scores:
            scores.write(folder / "expert_scores.json")
            draw_heat_map(scores, settings.score_function, config, folder / "expert_scores.png")

    if run.fresh:
        run.write_files(write)


def compare(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    """Log and return the losses before and after training. A rise in the general loss means forgetting."""
    losses: dict[str, float] = {}
    for name in ("task", "general") if "eval_loss" in before else ("general",):
        old, new = (values["eval_loss" if name == "task" else "general_loss"] for values in (before, after))
        logger.info("%s loss: %.4f before, %.4f after", name, old, new)
        losses |= {f"{name}_loss_before": old, f"{name}_loss_after": new}
    return losses


if __name__ == "__main__":
    main(train, Settings)

"""Expert-specialized fine-tuning (ESFT): train only the experts that a task routes to most.

One command scores the experts, selects, trains, and reports the loss on the task and on general data, before and
after. Frozen experts cost no gradient and no optimizer state, and the result is an adapter of what trained.
"""

import json
import logging
from functools import partial
from typing import Any

from config import Settings
from libs.data import MicroBatch
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import (
    AdapterOrigin,
    ExpertAdapter,
    ExpertConfig,
    ExpertScores,
    MoeLM,
    Pretrained,
    balance_loss,
    draw_heat_map,
    write_adapter_weights,
)
from libs.parallel import ExpertParallel, Mesh, optimize_blocks
from libs.training import Loss, Run, Schedule, TorchEngine, build_optimizer, count_parameters, main, model_loss
from model import earlier_run, open_base
from select_experts import choose, score
from task import Task, with_batch_in_examples

logger = logging.getLogger(__name__)


def train(settings: Settings) -> None:
    mesh = Mesh.from_env(settings.device, ep=settings.ep_size)
    if settings.full_micro_batches:
        tokenizer = open_base(settings.base_model_path, mesh, toy_steps=0).tokenizer()
        settings = with_batch_in_examples(settings, tokenizer)

    with Run(settings, mesh) as run:
        settings = run.settings
        kernels = Kernels(settings.kernels, mesh.device)
        logger.info("kernels: %s", kernels.describe())
        shapes_only = settings.dry_run and run.fresh and not settings.init_from
        base = open_base(settings.base_model_path, mesh, 0 if shapes_only else settings.toy_steps)
        # Only shapes so far. Each rank will read its own experts and no others.
        model = MoeLM(base.config, kernels, ep=mesh.ep, dtype=settings.compute_dtype, seq_len=settings.seq_len)
        logger.info("model: %s", model.describe())
        task = Task(settings, base.tokenizer(), mesh)

        select(model, base, task, run)
        logger.info("%s", model.describe_selection())
        if not settings.dry_run:
            model.load(base, mesh.device)
        optimize_blocks(
            model.blocks, activation_checkpointing=settings.activation_checkpointing, compile=settings.compile
        )
        parallel = ExpertParallel(model, mesh, model.expert_names)
        engine = TorchEngine(parallel, build_optimizer(model, settings), settings, mesh)
        schedule = Schedule.of(settings, settings.total_steps(task.batches))
        weight = model.balance_weight if settings.balance_loss_weight is None else settings.balance_loss_weight
        loss_fn: Any = partial(loss_with_balance, weight=weight) if model.routers_train else model_loss

        def evaluate() -> dict[str, float]:
            return {name: engine.evaluate(batches) for name, batches in task.held_out.items()}

        # The weights are still the base's here, also in a run that is about to continue.
        before, after = {} if settings.dry_run else evaluate(), None
        for step, batch in run.steps(engine, task.batches, schedule, flops_per_token=model.flops_per_token()):
            engine.accumulate(batch, loss_fn)
            run.log(step, **engine.update(schedule(step)))
            if "task" in task.held_out and run.is_due(step, settings.eval_interval):
                after = evaluate()
                run.log_evaluation(step, eval_loss=after["task"], general_loss=after["general"])
            run.save_if_due(step)

        if settings.export_best and (best := run.restore_best(engine)):
            logger.info("The adapter is step %d's, the checkpoint with the lowest evaluation loss.", best.step)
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
        if mesh.is_main:
            print(report)


def loss_with_balance(model: MoeLM, micro_batch: MicroBatch, weight: float) -> Loss:
    """A router that trains would otherwise learn to send everything to the experts that train with it."""
    with model.recording() as routes:
        total = model(**micro_batch)
    return Loss(total, penalties={"balance_loss": weight * balance_loss(routes, micro_batch["forest"])})


def select(model: MoeLM, base: Pretrained, task: Task, run: Run[Settings]) -> None:
    """Decides what trains, and records it in the run's folder. A run that continues another keeps its choice."""
    settings, mesh, scores = run.settings, run.mesh, None
    earlier = earlier_run(run, base)
    if file := settings.expert_config or (earlier and earlier / ExpertAdapter.CONFIG_FILE):
        config = ExpertConfig.read(file)
    elif settings.dry_run:
        logger.info("A dry run scores nothing. It plans for even routing, which selects the most experts.")
        config = choose(ExpertScores.even(model.expert_counts), model.expert_counts, settings, settings.seed)
    else:
        scores = score(model, base, task.data.train, settings, mesh)
        config = choose(scores, model.expert_counts, settings, settings.seed)
    model.select(config, str(file or "The selection"))
    if settings.balance_loss_weight is not None and not model.routers_train:
        raise UserError(f'--balance_loss_weight would have no effect: {file} has "non_expert_modules" off.')

    if mesh.is_main and run.fresh and not settings.dry_run:
        config.write(run.folder / ExpertAdapter.CONFIG_FILE)
        AdapterOrigin.of(base, task.data.template.tokenizer.chat_template, task.data.stop_token_id).write(run.folder)
        if scores:
            scores.write(run.folder / "expert_scores.json")
            draw_heat_map(scores, settings.score_function, config, run.folder / "expert_scores.png")


def compare(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    """A general loss that rises is forgetting."""
    losses: dict[str, float] = {}
    for name in sorted(before, reverse=True):
        logger.info("%s loss: %.4f before, %.4f after", name, before[name], after[name])
        losses |= {f"{name}_loss_before": before[name], f"{name}_loss_after": after[name]}
    return losses


if __name__ == "__main__":
    main(train, Settings)

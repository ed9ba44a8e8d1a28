"""Fine-tune a Llama-like model, whole or with LoRA, on one process, FSDP2 or DeepSpeed ZeRO.

Each step's examples are packed as a forest of token tries. So no compute goes on padding, on a prompt that
several examples share, or on logits that are not trained, and the gradient is still that of the separate examples.
"""

import logging

from config import Settings
from data import load_data
from evaluate import evaluate_held_out
from libs.data import ChatData
from libs.finetuning import ModelSource, build_engine
from libs.generation import generate
from libs.kernels import Kernels
from libs.models import CausalLM
from libs.parallel import Mesh
from libs.training import Run, Schedule, main

logger = logging.getLogger(__name__)


def train(settings: Settings) -> None:
    mesh = Mesh.from_env(settings.device)
    if settings.eval_only:
        return evaluate_held_out(settings, mesh)

    with Run(settings, mesh) as run:
        source = ModelSource.of_run(run)
        settings = run.settings
        kernels = Kernels(settings.kernels, mesh.device)
        logger.info("kernels: %s", kernels.describe())

        # Only shapes so far. Each rank reads its own slices once the engine has decided what they are.
        model, read = source.build(kernels, settings.compute_dtype, settings.seq_len)
        logger.info("model: %s", model.describe())

        data, task = load_data(settings, source.tokenizer)
        logger.info("%s", data.summary())
        batches, _ = data.batches(settings.batching(mesh))
        dev_batches = data.dev.batches(settings.dev_batching(mesh)) if data.dev else None
        source.check_tokens(model, data)

        flops_per_token = model.flops_per_token()
        engine = build_engine(model, read, settings, mesh)
        schedule = Schedule.of(settings, settings.total_steps(batches))
        if settings.preview_tokens and run.fresh and not (settings.init_from or settings.dry_run):
            preview("Before", model, data, settings.preview_tokens, mesh)
            if dev_batches:
                logger.info("step 0  eval_loss %.4f", engine.evaluate(dev_batches))

        for step, batch in run.steps(engine, batches, schedule, flops_per_token=flops_per_token):
            # For another loss, pass a function of (model, micro_batch). model(forest, output="logits") has a row
            # for each of forest.target_ids, which counts forest.target_counts times.
            engine.accumulate(batch)
            run.log(step, **engine.update(schedule(step)))
            if dev_batches and run.is_due(step, settings.eval_interval):
                run.log_evaluation(step, eval_loss=engine.evaluate(dev_batches))
            run.save_if_due(step)

        with run.finish() as folder:
            if settings.preview_tokens:
                run.save_sample(preview("After", model, data, settings.preview_tokens, mesh))
            weights = engine.weights()  # Gathered one tensor at a time.
            source.export(model, weights, folder, mesh, stop_token_id=data.stop_token_id, dtype=settings.export_dtype)
            if task and mesh.is_main:
                task.save(folder)


def preview(when: str, model: CausalLM, data: ChatData, length: int, mesh: Mesh) -> str:
    """Logs and returns the model's answer to one example: the shortest of the first few, held out if any are."""
    examples, tokenizer = data.dev or data.train, data.template.tokenizer
    prompt, wanted = examples.prompt(int(examples.lengths[:8].argmin()))
    stop_ids = {data.stop_token_id, tokenizer.eos_token_id}
    answer = generate(model, prompt, mesh, stop_ids=stop_ids, max_new_tokens=length, vocab_size=len(tokenizer))
    texts = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt[-100:], wanted[:length], list(answer)))
    shown = "{} training\n  prompt: {!r}\n  wanted: {!r}\n  answer: {!r}".format(when, *texts)
    logger.info("%s", shown)
    return shown


if __name__ == "__main__":
    main(train, Settings)

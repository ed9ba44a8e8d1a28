"""Pretrain a GPT on text or token files, in one process or, with torchrun, in many.

With no flags it trains a small model on Python's documentation and source code, and prints a sample of its output.
"""

import logging
from itertools import chain
from pathlib import Path

import libs.startup  # noqa: F401 (It prints a first line while torch loads.)
from config import Settings
from libs.data import TokenData, prepare_lightgpt
from libs.errors import UserError, printable
from libs.kernels import Kernels
from libs.parallel import Mesh, data_parallel, initialize, optimize_blocks
from libs.pretraining import Choices, sample_text
from libs.training import Run, Schedule, TorchEngine, build_optimizer, main, print_plan, use_fp8
from model import GPT
from originals import import_original
from storage import open_model, save_model

logger = logging.getLogger(__name__)


def train(settings: Settings) -> None:
    choices = Choices(settings.choice_path)
    if settings.dry_run:
        return dry_run(settings)
    mesh = Mesh.from_env(settings.device)

    with Run(settings, mesh) as run:  # Locks --output_dir. If the folder holds this run already, it will continue.
        kernels = Kernels(settings.kernels, mesh.device)
        logger.info("kernels: %s", kernels.describe())

        with mesh.main_first():  # Rank 0 tokenizes first, and the other ranks then find the result in the cache.
            data = load_data(run.settings)
        if run.fresh:
            settings.require_same_tokenizer(data.tokenizer)
        logger.info("data: %s", data.summary())
        run.resolve(vocab_size=data.vocab_size)

        # The model is built on the meta device and sharded there, so no rank needs memory for the whole of it.
        # Each rank then initializes its own shards. The weights are the same on any number of ranks.
        model = GPT(settings.gpt_config(data.vocab_size), kernels, run.dtype)
        run.plan(model)  # This chooses --micro_batch_size auto.
        batches, dev_batches = data.batches(run.batching, random_windows=settings.random_windows)
        if settings.fp8:
            use_fp8(model.blocks, mesh.device)
        optimize_blocks(
            model.blocks, activation_checkpointing=settings.activation_checkpointing, compile=settings.compile
        )
        optimize_blocks([model.norm], compile=settings.compile)
        parallel = data_parallel(model, model.blocks, mesh, settings.sharding, run.dtype)
        if run.fresh:
            initialize(model, settings.seed, model.init_std)
            if data.tokenizer and mesh.is_main:
                data.tokenizer.save(run.folder)  # Saved now, so that sample.py works on any checkpoint.

        optimizer = build_optimizer(model, run.settings.with_scaled_rate(), settings.lr_ratios)
        engine = TorchEngine(parallel, optimizer, run.settings, mesh, layer_norms=True)
        choices.add_to(run, engine, data.tokenizer, dev_batches)
        schedule = Schedule.of(settings, settings.total_steps(batches))

        def import_checkpoint(file: Path) -> int:
            """Load an --init_from that is a CS336 or LightGPT file."""
            resumed_optimizer = optimizer if settings.init_mode == "full" else None
            return import_original(file, model, resumed_optimizer, settings.lightgpt_epoch_steps)

        # This loads the newest checkpoint or --init_from, and opens the logs.
        flops = model.flops_per_token()
        run.start(
            engine, batches, schedule, flops_per_token=flops, import_checkpoint=import_checkpoint, watch_spikes=True
        )
        if settings.eval_interval or settings.init_from or not run.fresh:  # Random weights' loss only starts a curve.
            run.evaluate_before_training(dev_batches)

        for step, batch in run.steps():
            engine.accumulate(batch)  # For another loss, also pass loss_fn(model, micro_batch), summed over tokens.
            run.log(step, **engine.update(schedule(step)))
            if dev_batches and run.is_due(step, settings.eval_interval):
                run.evaluate(step, dev_batches)
            run.save_if_due(step)  # After a signal, or at --stop_after_steps, this saves and exits.

        with run.finish() as folder:
            save_model(model.config, chain(engine.weights(), engine.buffers()), folder, mesh, settings.export_dtype)
            sample = None
            if mesh.is_main and data.tokenizer and (length := settings.sample_tokens):
                trained = open_model(folder).build(kernels, run.dtype)
                try:
                    sample = sample_text(trained, data.tokenizer, "\n", max_new_tokens=length, seed=settings.seed)
                    run.save_sample(sample)
                except UserError as error:  # A changed model that cannot be sampled is still worth keeping.
                    logger.warning("There is no sample. %s", error)
    if sample:
        print(printable(sample))


def dry_run(settings: Settings) -> None:
    data = load_data(settings)
    logger.info("data: %s", data.summary())
    settings.require_same_tokenizer(data.tokenizer)
    sized = settings.model_copy(update={"vocab_size": data.vocab_size})
    model = GPT(settings.gpt_config(data.vocab_size), Kernels("torch"))
    print_plan(sized, model, lambda batching: settings.planned_batches(data, batching))


def load_data(settings: Settings) -> TokenData:
    paths = {}
    if settings.fineweb_subset:
        train_path, test_path = prepare_lightgpt(
            settings.fineweb_dir,
            None if settings.fineweb_subset == "all" else settings.fineweb_subset,
            settings.tokenizer or "r50k_base",
            settings.fineweb_test_documents,
            settings.fineweb_workers,
        )
        paths = {"train_path": train_path, "dev_path": settings.dev_path or test_path}
    return settings.token_data(
        tokenizer=settings.tokenizer, text_tokenizer=settings.text_tokenizer, vocab_size=settings.vocab_size, **paths
    )


if __name__ == "__main__":
    main(train, Settings)

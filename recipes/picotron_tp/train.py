"""Train a Llama or a Qwen3-MoE on any mix of five kinds of parallelism. The loss is the same however it is split.

    python train.py
    torchrun --nproc_per_node 8 train.py --tp_size 2 --pp_size 2 --cp_size 2
    torchrun --nproc_per_node 4 train.py --config moe --ep_size 2 --tp_size 2
    python train.py --config llama3_8b --dp_size 64 --dry_run

The training loop is the same as for one process. model.py defines the model, and parallelize.py splits it over the
ranks. A layout is one choice of --tp_size, --pp_size, --cp_size, --dp_size and --ep_size.
"""

import logging

import libs.startup  # noqa: F401 (It prints a first line while torch loads.)

# isort: split
import torch

from config import Settings
from layout import flops_per_token
from libs.kernels import Kernels
from libs.parallel import Mesh
from libs.pretraining import Choices
from libs.training import Run, Schedule, TorchEngine, build_optimizer, main
from parallelize import parallelize
from plan import dry_run, fit
from source import CANNOT_EXPORT, Source

logger = logging.getLogger(__name__)


def train(settings: Settings) -> None:
    choices = Choices(settings.choice_path)
    if settings.dry_run:  # No ranks have been joined yet, so one process can plan for a cluster of any size.
        return dry_run(settings)
    layout = settings.layout()
    if settings.cpu_threads:
        torch.set_num_threads(settings.cpu_threads)
    mesh = Mesh.from_env(settings.device, tp=layout.tp, pp=layout.pp, cp=layout.cp, ep=layout.ep, fsdp=layout.fsdp_size)

    with Run(settings, mesh) as run:
        kernels = Kernels(settings.kernels, mesh.device)
        with mesh.main_first():  # Rank 0 downloads and tokenizes first, and the other ranks use its cache.
            source = Source(run.settings, layout)
            data = source.read_data()
        if run.fresh:
            settings.require_same_tokenizer(data.tokenizer)
        fit(run, source.config)  # This chooses --micro_batch_size auto.
        # Only data-parallel ranks read different rows. A pipeline sends activations through buffers of a fixed
        # shape, so its micro-batches are padded to the same size.
        batches, dev_batches = data.batches(run.batching, same_shape=layout.pp > 1)
        logger.info("layout: %s", layout)
        logger.info("kernels: %s", kernels.describe())
        logger.info("data: %s", data.summary())
        if settings.balance_bias_rate:
            logger.warning("%s", CANNOT_EXPORT)

        balance = source.balance(mesh)
        model = parallelize(
            source.config,
            layout,
            mesh,
            kernels,
            settings.seq_len,
            run.dtype,
            activation_checkpointing=settings.activation_checkpointing,
            compile=settings.compile,
            fp8=settings.fp8,
            balance=balance,
        )
        if run.fresh and data.tokenizer and mesh.is_main:
            data.tokenizer.save(run.folder)  # Saved now, so that any checkpoint can be exported without the data.
        if run.fresh and not settings.init_from:
            source.load_weights(model.module)
        engine = TorchEngine(model, build_optimizer(model.module, run.settings), run.settings, mesh, layer_norms=True)
        choices.add_to(run, engine, data.tokenizer, dev_batches)
        schedule = Schedule.of(settings, settings.total_steps(batches))
        flops = flops_per_token(source.config, settings.seq_len)

        # This loads the newest checkpoint or --init_from, and opens the logs.
        run.start(engine, batches, schedule, flops_per_token=flops, watch_spikes=True)
        # The loss of random weights is of use only to start a curve.
        if settings.eval_interval or settings.init_from or settings.pretrained or not run.fresh:
            run.evaluate_before_training(dev_batches)

        for step, batch in run.steps():
            engine.accumulate(batch)
            run.log(step, **engine.update(schedule(step)), **balance.after_step() if balance else {})
            if dev_batches and run.is_due(step, settings.eval_interval):
                run.evaluate(step, dev_batches)
            run.save_if_due(step)  # After a signal, or at --stop_after_steps, this saves and exits.

        with run.finish() as folder:
            if not settings.balance_bias_rate:
                source.export(model.whole_parameters(), folder, mesh)


if __name__ == "__main__":
    main(train, Settings)

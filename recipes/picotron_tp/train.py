"""Train a Llama with tensor, pipeline, context and data parallelism. Every layout gives the same loss.

    python train.py
    torchrun --nproc_per_node 8 train.py --tp_size 2 --pp_size 2 --cp_size 2
    python train.py --config llama3_8b --dp_size 64 --dry_run

The loop below is that of one process. model.py is the model, and parallelize.py spreads it over the ranks.
"""

import logging

import torch

from config import Settings
from layout import flops_per_token
from libs.kernels import Kernels
from libs.parallel import Mesh
from libs.training import Run, Schedule, TorchEngine, build_optimizer, main
from parallelize import parallelize
from plan import print_plan
from source import Source

logger = logging.getLogger(__name__)


def train(settings: Settings) -> None:
    layout = settings.layout()
    if settings.dry_run:  # Before the mesh, so that one process can plan for any number.
        print_plan(settings, layout)
        return
    if settings.cpu_threads:
        torch.set_num_threads(settings.cpu_threads)
    mesh = Mesh.from_env(settings.device, tp=layout.tp, pp=layout.pp, cp=layout.cp)

    with Run(settings, mesh) as run:
        settings = run.settings
        kernels = Kernels(settings.kernels, mesh.device)
        with mesh.main_first():  # One rank downloads and tokenizes.
            source = Source(settings, layout)
            data = source.read_data()
        # Ranks that differ only in tp, cp or pp read the same rows. A pipeline's buffers have one shape.
        batches, dev_batches = data.batches(settings.batching(mesh), same_shape=layout.pp > 1)
        logger.info("layout: %s", layout)
        logger.info("kernels: %s", kernels.describe())
        logger.info("data: %s", data.summary())

        model = parallelize(
            source.config,
            layout,
            mesh,
            kernels,
            settings.seq_len,
            settings.compute_dtype,
            activation_checkpointing=settings.activation_checkpointing,
            compile=settings.compile,
        )
        if run.fresh and data.tokenizer and mesh.is_main:
            data.tokenizer.save(run.folder)  # So that any checkpoint can be exported without the data.
        if run.fresh and not settings.init_from:
            source.load_weights(model.module)
        engine = TorchEngine(model, build_optimizer(model.module, settings), settings, mesh)
        schedule = Schedule.of(settings, settings.total_steps(batches))
        flops = flops_per_token(source.config, settings.seq_len)

        for step, batch in run.steps(engine, batches, schedule, flops_per_token=flops):
            engine.accumulate(batch)
            run.log(step, **engine.update(schedule(step)))
            if dev_batches and run.is_due(step, settings.eval_interval):
                run.log_evaluation(step, eval_loss=engine.evaluate(dev_batches))
            run.save_if_due(step)

        with run.finish() as folder:
            source.export(model.whole_parameters(), folder, mesh)


if __name__ == "__main__":
    main(train, Settings)

"""The reference model's log-probabilities of preference pairs: computed once before training, and stored."""

import gc
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from libs.data import Group, PairBatches, pack_groups
from libs.data.files.atomic import write_atomically
from libs.errors import UserError
from libs.finetuning.frozen import frozen_source, hash_weights, load_weights
from libs.finetuning.reference.file import FILE_NAME, LogProbs, append, header_of, key_of, read_file
from libs.finetuning.source import ModelSource
from libs.kernels import Kernels
from libs.kernels.matmul import fastest_matmuls
from libs.models import CausalLM
from libs.training import Run, with_progress

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


def with_reference(
    run: Run[Any], source: ModelSource, train: PairBatches, dev: PairBatches | None, name: str | None = None
) -> tuple[PairBatches, PairBatches | None]:
    """The same batches, with `micro_batch["reference"]`: [branches], the reference model's summed log-probabilities.

    The reference is the model as the run began, or the model, adapter or run called `name`. Every rank must call this,
    before `build_engine`: the reference model is loaded, run on the pairs that the run will use, and freed before the
    trained model takes any memory. The results go to a file in the run's folder as they come. A run that continues
    reads them from there, and does not load the reference model at all.
    """
    settings, mesh, path = run.settings, run.mesh, run.folder / FILE_NAME
    if settings.dry_run:
        return train, dev
    run.origin.require_same_data(train.fingerprint)
    run.origin.place(train)
    wanted = train.used(settings.total_steps(train))
    for each in [] if dev is None else dev.parts.values() or [dev]:
        part = PairBatches(each.examples, each.batching)
        wanted += part.used(min(len(part), settings.eval_iters or len(part)))
    pairs = {key_of(read_pair()): read_pair for read_pair in wanted}

    stored_model, known = mesh.broadcast(read_file(path) if mesh.is_main else (None, {}))
    if run.fresh or not known.keys() >= pairs.keys():
        kernels = Kernels(settings.kernels, mesh.device)
        model, read = frozen_source(source, mesh, name).build(kernels, settings.compute_dtype, settings.seq_len)
        if (identity := hash_weights(model.named_parameters(), read, settings.dtype)) != stored_model:
            if stored_model and not run.fresh:
                raise UserError(
                    f"The reference model is not the one that {run.folder} was trained with so far, and {path} lacks "
                    "some of the pairs that are needed now. Restore that model, or the earlier --dev_path."
                )
            known = {}
            if mesh.is_main:
                write_atomically(path, header_of(identity))
        if missing := [pair for key, pair in pairs.items() if key not in known]:
            load_weights(model, read, settings, mesh, shard=settings.sharding != "replicate")
            known |= _compute(run, model, missing)
        del model, read
        gc.collect()  # A module with hooks refers to itself, so `del` alone would not free its weights.

    def add_reference(group: Group) -> Group:
        return replace(group, values={**group.values, "reference": known[key_of(group)]})

    return train.with_values(add_reference), None if dev is None else dev.with_values(add_reference)


@torch.no_grad()
def _compute(run: Run[Any], model: CausalLM, pairs: Sequence[Callable[[], Group]]) -> LogProbs:
    mesh, dtype, batching = run.mesh, run.settings.compute_dtype, run.settings.batching(run.mesh)
    logger.info("Computing the reference model's log-probabilities for %s examples.", f"{len(pairs):,}")
    results: LogProbs = {}
    size, reported = max(batching.global_batch_size, batching.ranks), time.monotonic()
    for start in with_progress(range(0, len(pairs), size), "Reference", mesh):
        groups = [read_pair() for read_pair in pairs[start : start + size]]
        mine: list[tuple[int, float]] = []
        with fastest_matmuls(mesh.device, model), torch.autocast(mesh.device.type, dtype, dtype != torch.float32):
            for micro_batch in pack_groups(groups, batching, run.settings.share_prefixes).micro_batches:
                forest = micro_batch["forest"].to(mesh.device)
                sums = forest.sum_per_branch(model(forest, output="log_probs"))
                mine += zip(micro_batch["group_ids"].tolist(), sums.tolist(), strict=True)
        by_group: list[list[float]] = [[] for _ in groups]
        for group, value in (branch for of_rank in mesh.gather(mine) for branch in of_rank):
            by_group[group].append(value)
        if not np.isfinite(np.concatenate(by_group)).all():
            raise UserError("The reference model gives a log-probability that is not finite. Try --dtype float32.")
        found = dict(zip(map(key_of, groups), by_group, strict=True))
        if mesh.is_main:
            append(run.folder / FILE_NAME, found)
        results |= found
        if time.monotonic() - reported > _SECONDS_BETWEEN_LINES:
            reported = time.monotonic()
            logger.info("reference: %s of %s examples", f"{len(results):,}", f"{len(pairs):,}")
    return results

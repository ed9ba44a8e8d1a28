"""A pretraining recipe's inspect_data.py, apart from loading the data."""

import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from libs.data import Batching, TokenData
from libs.data.order import Position
from libs.errors import UserError, printable
from libs.pretraining.settings import PretrainSettings
from libs.training import Schedule, open_checkpoint, read_run_file
from libs.training.run.origin import branch_point

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=PretrainSettings)


def show_step(settings: S, step: int, load: Callable[[S], TokenData]) -> None:
    """Print the rows of `step`, each under its source and its place there. `load(settings)` gives the data."""
    stamp: dict[str, Any] = {}
    if settings.output_dir:
        logger.info("Using the settings of the run in %s.", settings.output_dir)
        stored, stamp = read_run_file(Path(settings.output_dir))
        moved = {"output_dir", "train_path", "anneal_path", "trust_remote_code"}
        settings = type(settings).model_construct(**stored | settings.model_dump(include=moved, exclude_none=True))
    size = settings.batch_size_on(1)
    batches, _ = load(settings).batches(
        Batching(size, size, settings.seq_len, settings.seed, settings.shuffle), **settings.window_options()
    )
    if stamp and stamp["data_fingerprint"] != batches.fingerprint:
        raise UserError(f"The training data is not what {settings.output_dir} was trained on. Restore it.")
    start = stamp.get("start", {})
    if not stamp and settings.init_from and settings.init_mode == "full":
        start = branch_point(open_checkpoint(settings.init_from), settings, batches)
    position, schedule = Position(**start.get("position", {})), Schedule.of(settings, settings.total_steps(batches))
    if not position.step < step <= schedule.total_steps:
        raise UserError(f"--step {step}: this run has the steps {position.step + 1} to {schedule.total_steps}.")
    batches.order.seek(position, schedule.last_stable_step)

    rows, tokenizer = batches.rows(step), batches.tokenizer
    for number, (source, places, ids) in enumerate(zip(rows.sources, rows.positions, rows.input_ids, strict=True), 1):
        runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
        print(f"--- row {number}: {source}, tokens {', '.join(f'{run[0]}-{run[-1]}' for run in runs)}")
        print(printable(tokenizer.decode(ids.tolist())) if tokenizer else " ".join(map(str, ids)))
    counts = ", ".join(f"{count} from {name}" for name, count in Counter(rows.sources).most_common())
    skipped = ". --skip_steps leaves it out" if step in settings.skipped_steps else ""
    print(f"--- step {step} has {len(rows.sources)} row(s): {counts}{skipped}")

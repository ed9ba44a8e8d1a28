"""--keep_best: each prompt's best answer, written as fine-tuning records. This is rejection sampling."""

import filecmp
import json
import logging
from collections.abc import Iterable
from pathlib import Path

from libs.data.chat.parsing.generated import answers_of, training_record
from libs.data.files.atomic import drafting, make_folder
from libs.errors import UserError
from libs.training.run.metrics import Row

logger = logging.getLogger(__name__)


def require_free(path: Path) -> None:
    """Call this before generating."""
    if path.exists():
        raise UserError(f"--keep_best {path} already exists. Name another file, or delete it.")
    make_folder(path.parent)


def write_best(rows: Iterable[Row], path: Path, min_reward: float | None) -> int:
    """Returns the number of records. Of equally good answers the first is kept, and one that was cut off never is."""
    make_folder(path.parent)
    kept, lowest, prompts = [], float("inf"), 0
    with drafting(path) as draft:
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for row in rows:
                prompts += bool(row["completions"])
                scored = [pair for pair in zip(row["rewards"], answers_of(row), strict=True) if pair[0] is not None]
                lowest = min([lowest, *(reward for reward, _ in scored)])
                ended = (pair for pair in scored if pair[1] is not None)
                best = max(ended, key=lambda pair: pair[0], default=None)
                if best and (min_reward is None or best[0] >= min_reward):
                    kept.append(best[0])
                    for answer in best[1] if row.get("episodes") else [best[1]]:
                        print(json.dumps(training_record(row, answer), ensure_ascii=False), file=file)
        if not kept:
            raise UserError(
                "--keep_best has nothing to write: every answer was cut off, got no reward, or is below --min_reward."
            )
        if path.exists() and not filecmp.cmp(draft, path, shallow=False):  # The same command may be run again.
            require_free(path)
    logger.info("%s has the best answers to %s of the %s prompts.", path, f"{len(kept):,}", f"{prompts:,}")
    if min_reward is None and lowest in kept:
        logger.warning(
            "%s of them have the lowest reward that any answer got, %g. To leave those out, run this again with "
            "--min_reward and a new --keep_best. With the same --output_path, nothing is generated again.",
            *(f"{kept.count(lowest):,}", lowest),
        )
    return len(kept)

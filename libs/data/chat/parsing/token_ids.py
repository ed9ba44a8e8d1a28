"""Records that are already tokenized: "input_ids", with "labels" or a mask that says which ids are trained."""

from typing import Any

import numpy as np

from libs.data.chat.conversation import RecordError
from libs.data.chat.parsing.values import as_list, brief
from libs.data.forest import Branch

TRAINED_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
"""Lists of 0 and 1 that TRL, transformers and others write beside "input_ids". 1 means trained."""

_IGNORE_INDEX = -100
_ID_LIMIT = 2**30


def parse_token_ids(keys: dict[str, Any]) -> Branch:
    """Removes the keys that it uses from `keys`. Without "labels" or a mask, every id is trained."""
    ids = _integers(keys.pop("input_ids"), "input_ids")
    if len(ids) < 2:
        raise RecordError('"input_ids" needs at least two ids: one to read and one to predict')
    if not 0 <= ids.min() <= ids.max() < _ID_LIMIT:
        raise RecordError(f'"input_ids" has {ids.min() if ids.min() < 0 else ids.max()}, which is not a token id')

    def column(key: str) -> np.ndarray:
        values = _integers(keys.pop(key), key)
        if len(values) != len(ids):
            raise RecordError(f'"{key}" has {len(values):,} values, but "input_ids" has {len(ids):,}')
        return values

    trained = np.ones(len(ids), bool)
    present = column("attention_mask") != 0 if "attention_mask" in keys else trained.copy()
    if "labels" in keys:
        labels = column("labels")
        trained = labels != _IGNORE_INDEX
        if len(differing := np.flatnonzero(present & trained & (labels != ids))):
            at = differing[0]
            raise RecordError(
                f'"labels" has {labels[at]} at position {at}, where "input_ids" has {ids[at]}. As in transformers, '
                f"a label must be the id at the same position (not shifted), or {_IGNORE_INDEX} if it is not trained"
            )
    for key in TRAINED_MASKS:
        if key in keys:
            trained &= column(key) != 0
    ids, trained = ids[present], trained[present]  # Padding goes: packed rows need none.
    trained[:1] = False  # Nothing comes before the first id to predict it from.
    return Branch(ids, trained)


def _integers(value: Any, key: str) -> np.ndarray:
    values = as_list(value, key)
    if not all(isinstance(item, int | float) and abs(item) < 2**63 and item % 1 == 0 for item in values):
        raise RecordError(f'"{key}" must be a list of whole numbers, not {brief(values[:20])}')
    return np.array(values, np.int64)

"""Checking that transformers finds every tensor that it needs in an export, in the right shape, and no other."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from libs.errors import UserError, first_line
from libs.models.classifier import classifier_skeleton, is_classifier
from libs.models.pretrained import Pretrained
from libs.models.probe.findings import probing
from libs.models.stored.multimodal import build_whole


def check_keys(export: Pretrained, base: Pretrained) -> None:
    """Raises a UserError unless transformers would load the export with no missing, unexpected or misshapen key.

    Tensors that the base also has and transformers ignores, such as DeepSeek-V3's extra prediction layer, are allowed.
    """
    class_name, report = _load_shapes(export)
    unexpected = set(report["unexpected_keys"])
    if unexpected and base.shapes:
        unexpected -= set(_load_shapes(base)[1]["unexpected_keys"])
    mismatched = {name: (found, wanted) for name, found, wanted in report["mismatched_keys"]}
    refuse_wrong_keys(class_name, report["missing_keys"], unexpected, mismatched)


def refuse_wrong_keys(
    class_name: str, missing: Collection[str], unexpected: Collection[str], mismatched: Mapping[str, tuple[Any, Any]]
) -> None:
    """`mismatched` has the shape in the export and the shape that the class expects."""
    faults = []
    if unexpected:
        faults.append(f"has no place for {_some(unexpected)}")
    if missing:
        faults.append(f"needs {_some(missing)}, which the model lacks")
    if mismatched:
        name = min(mismatched)
        found, wanted = mismatched[name]
        faults.append(f"expects {name} to have shape {list(wanted)}, not {list(found)}")
    if faults:
        raise UserError(f"transformers' {class_name} {', and '.join(faults)}.")


def _load_shapes(model: Pretrained) -> tuple[str, dict[str, Any]]:
    """Runs transformers' real loader, with its renaming and its fusing of experts, on tensors that have no data."""
    tensors = {name: torch.empty(shape, device="meta") for name, shape in model.shapes.items()}
    options = {"device_map": "meta", "use_kernels": False, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        with probing():
            build = classifier_skeleton if is_classifier(model.whole_config.architectures) else build_whole
            built = build(model.whole_config, model.trust_remote_code)
            _, report = type(built).from_pretrained(None, config=model.whole_config, state_dict=tensors, **options)
    except Exception as error:  # Each model class has its own ways to fail.
        raise UserError(f"transformers cannot load it ({first_line(error)}).") from None
    return type(built).__name__, report


def _some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
